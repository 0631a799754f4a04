"""From a raw YOLO head to detections, and the record of the operator that does that on a CPU.

A file holds these steps as ONNX's own nodes around a FixedNms, which is what a GPU runs fastest.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opgraft.operators.base import nodes
from opgraft.operators.base.record import (
    Description,
    FormOptions,
    Maker,
    Options,
    Record,
    Shape,
)
from opgraft.operators.base.writer import FLOAT, INT64, Value, Writer
from opgraft.operators.fixed_nms.record import RECORD as FIXED_NMS

_Nms = Callable[[list[Value]], list[Value]]


def letterbox(op: Writer, frame: Value, canvas: Value) -> tuple[Value, Value, Value]:
    """Fit a frame into the middle of a canvas. Return its new size, the margins and the scale.

    Every pair is (height, width).
    """
    given = op.Max(frame, 1)
    by_height = given[1] * canvas[0] <= given[0] * canvas[1]
    target, source = (op.Where(by_height, size[0], size[1]) for size in (canvas, given))
    doubled = given * target * 2 + source
    sides, is_tie = doubled / (source * 2), op.Mod(doubled, source * 2).equals(0)
    sides = (sides - is_tie.to(INT64) * op.Mod(sides, 2)).clamp(1, canvas)  # a tie rounds to even
    return sides, (canvas - sides) / 2, target.to(FLOAT) / source.to(FLOAT)


def _detections(
    op: Writer, inputs: Sequence[Value], axis: int, first_class: int | Value, nms: _Nms
) -> list[Value]:
    """Give each box its best class, run NMS within each class, and undo the letterbox."""
    head, frame, canvas = inputs
    start = first_class.unsqueeze(0) if isinstance(first_class, Value) else [first_class]
    best = op.several(2, "TopK", op.Slice(head, start, [2**31 - 1], [axis]), [1], axis=axis)
    scores, labels = (op.Squeeze(values, [axis]) for values in best)
    if isinstance(first_class, Value):
        scores = scores * op.Where(first_class > 4, op.Gather(head, 4, axis=axis), 1.0)
    elif first_class > 4:
        scores = scores * op.Gather(head, 4, axis=axis)
    centres, halves = op.Slice(head, [0], [2], [axis]), op.Slice(head, [2], [4], [axis]) * 0.5
    boxes = op.Concat(centres - halves, centres + halves, axis=axis)
    boxes = op.Transpose(boxes, perm=[0, 2, 1]) if axis == 1 else boxes

    kept, counts = nms([boxes, scores, labels])
    padding, rows = kept < 0, op.Max(kept, 0)
    boxes = op.GatherElements(boxes, op.Expand(rows.unsqueeze(2), [1, 1, 4]), axis=1)
    _, margins, scale = letterbox(op, frame, canvas)
    boxes = (boxes - op.Gather(margins, [1, 0, 1, 0]).to(FLOAT)) / scale
    boxes = boxes.clamp(0.0, op.Gather(frame, [1, 0, 1, 0]).to(FLOAT))
    return [
        op.Where(padding.unsqueeze(2), 0.0, boxes),
        op.Where(padding, 0.0, op.GatherElements(scores, rows, axis=1)),
        op.Where(padding, 0, op.GatherElements(labels, rows, axis=1)),
        counts,
    ]


def around_fixed_nms(options: Options, op: Writer, *inputs: Value) -> list[Value]:
    """Write the steps as a file holds them."""
    limits = {name: options[name] for name in FIXED_NMS.description.defaults}

    def nms(operands: Sequence[Value]) -> list[Value]:
        attributes = limits | nodes.plugin_attributes("FixedNms")
        kept, counts = op.several(2, "FixedNms", *operands, **attributes)
        kept.raw.producer().domain = nodes.DOMAIN  # type: ignore[union-attr]
        return [kept, counts]

    return _detections(op, inputs, options["axis"], options["first_class"], nms)


class _YoloDetections(Record):
    description = Description("YoloDetections")
    cpu_only, tolerance = True, 1e-4

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        nms = functools.partial(FIXED_NMS.standard_form, op, options=options)
        if known := options.known:
            return _detections(op, inputs, known["axis"], known["first_class"], nms)
        head, *sizes = inputs
        rows = op.choose(
            options["axis"] < 2,
            lambda inner: inner.Transpose(head.raw, perm=[0, 2, 1]),
            lambda inner: inner.Identity(head.raw),
        )
        return _detections(op, [rows, *sizes], 2, options["first_class"], nms)

    def makers(self, options: Options, shapes: Sequence[Shape]) -> Mapping[str, Maker]:
        def head(rng: np.random.Generator, shape: Shape) -> np.ndarray:
            values = rng.uniform(0, 1, shape)
            np.moveaxis(values, options["axis"], 0)[:4] *= 64
            return values

        sides = dict.fromkeys(("frame", "canvas"), lambda rng, shape: rng.integers(32, 96, shape))
        return {"head": head, **sides}


RECORD = _YoloDetections()
