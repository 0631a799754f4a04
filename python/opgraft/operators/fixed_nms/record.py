"""FixedNms in ONNX: its standard form, its record, and its public node and model.

NonMaxSuppression would give shapes that depend on the data, which TensorRT-RTX cannot build. So a
Loop takes the best block of the remaining boxes, drops those that kept boxes suppress, and then
resolves the overlaps inside the block. No tensor is larger than the inputs, the outputs or a block
squared.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from opgraft.operators.base import record
from opgraft.operators.base.arrays import type_name
from opgraft.operators.base.nodes import make_model, node_proto, tensor
from opgraft.operators.base.record import FormOptions, Maker, Options, Record, Shape
from opgraft.operators.base.writer import BOOL, FLOAT, INT64, LARGEST, Carried, Value, Writer
from opgraft.operators.fixed_nms.function import ALL_BOXES, DESCRIPTION, nms_options

_BLOCK = 256
_GONE = -math.inf  # the score of a box that is no candidate, or has had its turn


class _Boxes(NamedTuple):
    x1: Value
    y1: Value
    x2: Value
    y2: Value
    area: Value
    group: Value

    def unsqueeze(self, axis: int) -> "_Boxes":
        return _Boxes(*(part.unsqueeze(axis) for part in self))


class _Images:
    """The inputs, with a block of empty boxes after each image's own."""

    def __init__(self, op: Writer, boxes: Value, groups: Value, iou_threshold: Value) -> None:
        self._op, self._iou_threshold = op, iou_threshold
        batch, self.nobody = op.Shape(boxes)[0], op.Shape(boxes)[1]  # the first empty box
        self._starts = op.Range(0, batch, 1).unsqueeze(1) * (self.nobody + _BLOCK)
        self._corners = op.Reshape(op.Pad(boxes, [0, 0, 0, 0, _BLOCK, 0]), [-1, 4])
        self._groups = op.Pad(groups.to(INT64), [0, 0, 0, _BLOCK])

    def read(self, indices: Value) -> _Boxes:
        corners = self._op.Gather(self._corners, indices + self._starts)
        x1, y1, x2, y2 = (self._op.Gather(corners, i, axis=2) for i in range(4))
        group = self._op.GatherElements(self._groups, indices, axis=1)
        return _Boxes(x1, y1, x2, y2, (x2 - x1) * (y2 - y1), group)

    def suppression(self, first: _Boxes, second: _Boxes) -> Value:
        """Return (B, first, second): whether the one would suppress the other."""
        op, a, b = self._op, first.unsqueeze(2), second.unsqueeze(1)
        width = op.Relu(op.Min(a.x2, b.x2) - op.Max(a.x1, b.x1))
        shared = width * op.Relu(op.Min(a.y2, b.y2) - op.Max(a.y1, b.y1))
        return (shared / (a.area + b.area - shared) > self._iou_threshold) & a.group.equals(b.group)


def _best_block(op: Writer, scores: Value, lateness: Value) -> tuple[Value, Value]:
    """Return the block's indices, in any order, and its lowest score.

    TensorRT does not say which of equal values TopK takes. So one TopK finds only the lowest score,
    and another takes all above it and then the earliest that equal it.
    """
    best, _ = op.several(2, "TopK", scores, [_BLOCK], axis=1)
    lowest = op.Gather(best, [_BLOCK - 1], axis=1)
    claims = op.Where(scores < lowest, -LARGEST, op.Where(scores > lowest, 1.0, lateness))
    return op.several(2, "TopK", claims, [_BLOCK], axis=1)[1], lowest


def _meet_kept(
    op: Writer, images: _Images, block: _Boxes, alive: Value, kept: Value, counts: Value
) -> Value:
    """Return which of the block are still alive after the kept boxes, taken a block at a time."""
    places = np.arange(_BLOCK)

    def meet(body: Writer, turn: Value, alive: Value) -> tuple[Value, Value]:
        some = images.read(body.Gather(kept, turn * _BLOCK + places, axis=1))
        hits = images.suppression(some, block).to(FLOAT).sum(1)
        return (counts > (turn + 1) * _BLOCK).any(), alive & (hits < 0.5)

    turns = op.Shape(kept)[1] / _BLOCK
    return op.repeat(turns, [Carried(alive, BOOL, 2)], meet, (counts > 0).any())[0]


def _settle(op: Writer, alive: Value, beats: Value) -> Value:
    """Return (B, 1, block), 1 where kept. Each round settles one more at least, and mostly all."""
    hopeful = alive.to(FLOAT).unsqueeze(1)

    def vote(body: Writer, _: Value, chosen: Value) -> tuple[Value, Value]:
        following = hopeful * (body.MatMul(chosen, beats) < 0.5).to(FLOAT)
        return (~following.equals(chosen)).any(), following

    return op.repeat(_BLOCK, [Carried(hopeful, FLOAT, 3)], vote)[0]


class _FixedNms(Record):
    description = DESCRIPTION
    tolerance = 0.0
    float32_inputs = ("boxes", "scores")  # in float16, scores that differ would tie

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        boxes, scores, groups = inputs
        images, most = _Images(op, boxes, groups, options["iou_threshold"]), options["max_outputs"]
        most = op.Where(most < 0, images.nobody, most)
        scores = op.Where(scores > options["score_threshold"], scores, _GONE)
        scores = op.Pad(scores, [0, 0, 0, _BLOCK], _GONE)
        batch, padded = op.Shape(scores, end=1), op.Shape(scores)[1]
        lateness = op.Sub(0, op.Range(0, padded, 1)).to(FLOAT)
        # A scatter writes all of a block, so those that are not kept go to spare places at the end.
        spare = most + np.arange(_BLOCK)

        def take_block(
            body: Writer, _: Value, left: Value, kept: Value, counts: Value
        ) -> list[Value]:
            indices, lowest = _best_block(body, left, lateness)
            block, score = images.read(indices), body.GatherElements(left, indices, axis=1)
            alive = score > _GONE
            for coordinate in block[:4]:
                alive = alive & (body.Abs(coordinate) <= LARGEST)
            alive = _meet_kept(body, images, block, alive, kept, counts)

            one, other = score.unsqueeze(2), score.unsqueeze(1)
            is_earlier = indices.unsqueeze(2) < indices.unsqueeze(1)
            ahead = (one > other) | (one.equals(other) & is_earlier)
            chosen = _settle(body, alive, (ahead & images.suppression(block, block)).to(FLOAT))
            places = body.MatMul(chosen, ahead.to(FLOAT)).sum(1).to(INT64) + counts
            fits = (chosen.sum(1) > 0.5) & (places < most)
            places = body.Where(fits, places, spare)
            entries = body.Where(fits, indices, images.nobody)
            kept = body.ScatterElements(kept, places, entries, axis=1)
            counts = body.Min(counts + chosen.sum(2).to(INT64), most)
            left = body.ScatterElements(left, indices, body.Min(score, _GONE), axis=1)
            return [((lowest > _GONE) & (counts < most)).any(), left, kept, counts]

        nothing = op.Expand(images.nobody, op.Concat(batch, (most + _BLOCK).unsqueeze(0), axis=0))
        carried = [
            Carried(scores, FLOAT, 2),
            Carried(nothing, INT64, 2),
            Carried(op.Expand(0, op.Concat(batch, [1], axis=0)), INT64, 2),
        ]
        _, kept, counts = op.repeat(padded / _BLOCK, carried, take_block, (scores > _GONE).any())
        kept = op.Slice(kept, [0], most.unsqueeze(0), [1])
        return [op.Where(kept < images.nobody, kept, -1), op.Squeeze(counts, [1])]

    def makers(self, options: Options, shapes: Sequence[Shape]) -> Mapping[str, Maker]:
        lowest = max(options["score_threshold"] - 0.25, 0)
        return {
            "boxes": record.boxes((480, 640)),
            "scores": record.uniform(lowest, lowest + 1),
            "groups": record.indices(0, 5),
        }


RECORD = _FixedNms()


def fixed_nms_node(
    inputs: Sequence[str] = DESCRIPTION.input_names,
    outputs: Sequence[str] = DESCRIPTION.output_names,
    *,
    iou_threshold: float,
    max_outputs: int,
    score_threshold: float = -math.inf,
) -> onnx.NodeProto:
    """Return a node for a graph of your own. Then call `add_standard_forms` on the model.

    `inputs` and `outputs` name its values. The options are those of `opgraft.fixed_nms`.
    """
    attributes = DESCRIPTION.read(nms_options(iou_threshold, max_outputs, score_threshold))
    return node_proto(DESCRIPTION.op_type, inputs, outputs, attributes)


def fixed_nms_model(
    *, group_dtype: Any = "int64", max_outputs: int, **options: Any
) -> onnx.ModelProto:
    """Return a model of one FixedNms. B and N are dynamic.

    `group_dtype` is int32 or int64. The other `options` are those of `opgraft.fixed_nms`.
    """
    node = fixed_nms_node(max_outputs=max_outputs, **options)
    group_type = type_name("group_dtype", group_dtype, DESCRIPTION.inputs[2].types)
    inputs = [
        tensor("boxes", "float32", ["B", "N", 4]),
        tensor("scores", "float32", ["B", "N"]),
        tensor("groups", group_type, ["B", "N"]),
    ]
    width = onnx.helper.get_node_attr_value(node, "max_outputs")
    indices = tensor("indices", "int64", ["B", "N" if width == ALL_BOXES else width])
    return make_model([node], inputs, [indices, tensor("counts", "int64", ["B"])])
