"""MaskTarget in ONNX: its standard form, its record, and its public node and model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from opgraft.operators.base import record, sampling
from opgraft.operators.base.arrays import type_name
from opgraft.operators.base.nodes import make_model, node_proto, tensor
from opgraft.operators.base.record import FormOptions, Maker, Options, Record, Shape
from opgraft.operators.base.sampling import Sides
from opgraft.operators.base.writer import FLOAT, INT64, LARGEST, Value, Writer
from opgraft.operators.mask_target.function import (
    DESCRIPTION,
    INPUT_NAMES,
    OUTPUT_NAMES,
    MaskTargetOptions,
)

# A chunk's largest tensor has about this many elements.
_GATHERED_ELEMENTS, _MATRIX_ELEMENTS = 2**22, 2**24
# TensorRT sizes its memory for the largest chunk of the largest masks.
_MOST_MASKS = 16


@dataclass(frozen=True)
class Boxes(Sides):
    mask: Value  # int (R,): which of all the images' masks
    masks: Value  # float (B, M, H, W)


def _one_axis(op: Writer, both: Value, axis: int, *ends: Value) -> Value:
    """Take one axis of (R, 2, ...), and cut the later dimensions to that axis's lengths."""
    limits = op.Concat([axis + 1], *(end[axis] for end in ends), axis=0)
    return op.Slice(both, [axis] + [0] * len(ends), limits, list(range(1, len(ends) + 2)))


def crop_by_gathering(op: Writer, boxes: Boxes, ratio: Value) -> Value:
    """Read only the pixels that are sampled. For a small, fixed `sample_ratio`."""
    b = boxes.inside(op)
    # The ratio may be 0 in a branch that is not taken, which a runtime still loads.
    taps = op.Max(ratio, 1) * 2
    lengths = b.bins * taps
    index, weight = sampling.sample_taps(op, b, taps)

    columns, across = (_one_axis(op, both, 0, lengths) for both in (index, weight))
    rows, down = (_one_axis(op, both, 1, lengths) for both in (index, weight))
    rows = (b.mask.unsqueeze(1, 2) * b.size[1] + rows) * b.size[0]
    by_row = op.Concat([-1], b.bins[1], taps.unsqueeze(0), [1], axis=0)
    by_column = op.Concat([0, 0], b.bins[0], [-1], axis=0)
    rows, down, columns = op.Reshape(rows, by_row), op.Reshape(down, by_row), columns.unsqueeze(1)
    flat = op.Reshape(b.masks, [-1])

    def crop(body: Writer, chosen: Value) -> Value:
        pixels = body.Gather(flat, body.Gather(rows, chosen) + body.Gather(columns, chosen))
        blended = (pixels * body.Gather(down, chosen)).sum(2) * body.Gather(across, chosen)
        return body.Reshape(blended, by_column).sum(3).unsqueeze(1)

    most = op.Max(op.Div(_GATHERED_ELEMENTS, op.ReduceProd(lengths, keepdims=0)), 1)
    return sampling.in_chunks(op, b, b.masks, 1, most, crop)


def crop_by_matrices(op: Writer, boxes: Boxes) -> Value:
    """Compute Wy · mask · Wxᵀ densely. Right for every option, but copies a mask per box."""
    b = boxes.inside(op)
    tables = [table.unsqueeze(3) for table in sampling.bin_samples(op, b)]
    limit = b.size.to(FLOAT).unsqueeze(2)
    edges = op.Range(-1, op.ReduceMax(b.size, keepdims=0) + 1, 1).to(FLOAT)
    planes = op.ReduceProd(op.Shape(b.masks, end=2))
    stacked = op.Concat(planes, [1], op.Shape(b.masks, start=2), axis=0)
    stack = op.Reshape(b.masks, stacked, allowzero=1)

    def crop(body: Writer, chosen: Value) -> Value:
        lowest, inside, step = (body.Gather(table, chosen) for table in tables)
        weights = sampling.pixel_weights(op, lowest, inside, step, edges, limit)
        across, down = (body.Slice(weights, *cut) for cut in cuts)
        blended = body.MatMul(down, body.Gather(stack, body.Gather(b.mask, chosen)))
        return body.MatMul(blended, body.Transpose(across, perm=[0, 1, 3, 2]))

    cuts = [
        ([a, 0, 0], op.Concat([a + 1], b.bins[a], b.size[a], axis=0), [1, 2, 3]) for a in (0, 1)
    ]
    # A mask, or about five tensors of weights.
    weights = op.Size(edges) * op.ReduceMax(b.bins, keepdims=0) * 5
    per_box = op.Max(op.ReduceProd(b.size, keepdims=0), weights)
    most = op.Div(_MATRIX_ELEMENTS, per_box).clamp(1, _MOST_MASKS)
    return sampling.in_chunks(op, b, b.masks, 1, most, crop)


class _MaskTarget(Record):
    description = DESCRIPTION
    tolerance = 2e-4
    least_scale = 1.0  # a crop's error follows its mask's values, however faint the crop is
    float32_inputs = ("rois",)

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        # TensorRT can do nothing with a uint8 tensor but cast it.
        rois, masks = inputs[0], inputs[1].to(FLOAT)
        matches, classes = op.Max(inputs[2].to(INT64), 0), inputs[3].to(INT64)
        shape, sample_ratio = op.Shape(masks), options["sample_ratio"]
        size = op.Gather(shape, np.array([[3], [2]]))
        bins = op.Gather(options["mask_size"], np.array([[-1], [0]]))

        valid = sampling.are_finite(op, rois) & (matches < shape[1])
        mask = op.Range(0, shape[0], 1).unsqueeze(1) * shape[1] + op.Where(valid, matches, 0)
        valid = valid.unsqueeze(2)
        clip = options["clip"] > 0
        ends = op.Reshape(op.Where(valid, rois, 0.0), [-1, 2, 2, 1])
        ends = ends.clamp(op.Where(clip, 0.0, -LARGEST), op.Where(clip, size.to(FLOAT), LARGEST))
        start, side, count = sampling.measure(op, ends, bins, options)
        boxes = Boxes(start, side, count, bins, size, op.Reshape(mask, [-1]), masks)

        sums = sampling.by_ratio(
            op,
            options,
            lambda inner: crop_by_gathering(inner, boxes, sample_ratio),
            lambda inner: crop_by_matrices(inner, boxes),
        )
        front, plane = op.Shape(rois, end=2), op.Gather(options["mask_size"], [0, -1])
        samples = op.Gather(count, 0, axis=1) * op.Gather(count, 1, axis=1)
        crop = op.Reshape(sums, op.Concat([-1], op.ReduceProd(plane), axis=0)) / samples
        crop = op.Reshape(crop, op.Concat(front, [1], plane, axis=0), allowzero=1)
        binary = (crop >= options["binarize_threshold"]).to(FLOAT)
        crop = op.Where(options["binarize"] > 0, binary, crop)
        crop = op.Where(valid.unsqueeze(3, 4), crop, 0.0)

        channels = op.Max(options["num_classes"], 1)
        labels, first = classes.unsqueeze(2), options["first_class"]
        hot = labels.equals(op.Range(0, channels, 1) + first)
        hot = hot | (options["num_classes"].equals(0) & (labels >= first))
        weights = (hot & valid).to(FLOAT).unsqueeze(3, 4)
        full = op.Concat(front, channels.unsqueeze(0), plane, axis=0)
        return [op.Expand(crop, full), op.Expand(weights, full)]

    def makers(self, options: Options, shapes: Sequence[Shape]) -> Mapping[str, Maker]:
        instances, *size = (1, 64, 64, *shapes[1])[-3:]
        first, channels = options["first_class"], max(options["num_classes"], 1)
        return {
            "rois": record.boxes(size),
            "gt_masks": record.masks,
            "matches": record.indices(0, instances),
            "cls_targets": record.indices(max(first - 1, 0), first + channels),
        }

    def options(self, attributes: Mapping[str, Any]) -> Options:
        full = DESCRIPTION.read(attributes)
        return full | {"mask_size": [full["mask_size"][0], full["mask_size"][-1]]}

    def shifted(self, options: Options, amount: float, computed_input: bool) -> Options | None:
        if not options["binarize"]:
            return None
        threshold = options["binarize_threshold"]
        shift = float(np.sign(amount)) * self.tolerance * max(1, abs(threshold))
        return options | {"binarize_threshold": threshold + shift}


RECORD = _MaskTarget()


def mask_target_node(
    inputs: Sequence[str] = INPUT_NAMES,
    outputs: Sequence[str] = OUTPUT_NAMES,
    **options: Any,
) -> onnx.NodeProto:
    """Return a node for a graph of your own. Then call `add_standard_forms` on the model.

    `inputs` and `outputs` name its values. The `options` are those of `opgraft.mask_target`.
    """
    attributes = MaskTargetOptions.resolve(**options).attributes()
    return node_proto(DESCRIPTION.op_type, inputs, outputs, attributes)


def mask_target_model(
    *, mask_dtype: Any = "uint8", index_dtype: Any = "int64", num_classes: int, **options: Any
) -> onnx.ModelProto:
    """Return a model of one MaskTarget. B, N, M, H and W are dynamic.

    `mask_dtype` is uint8, bool, float16 or float32, and `index_dtype` is int32 or int64. The other
    `options` are those of `opgraft.mask_target`.
    """
    node = mask_target_node(num_classes=num_classes, **options)
    resolved = MaskTargetOptions.read(num_classes=num_classes, **options)
    index = type_name("index_dtype", index_dtype, DESCRIPTION.inputs[2].types)
    mask_type = type_name("mask_dtype", mask_dtype, DESCRIPTION.inputs[1].types)
    inputs = [
        tensor("rois", "float32", ["B", "N", 4]),
        tensor("gt_masks", mask_type, list("BMHW")),
        tensor("matches", index, ["B", "N"]),
        tensor("cls_targets", index, ["B", "N"]),
    ]
    shape: list[int | str] = ["B", "N", resolved.channels, *resolved.mask_size]
    return make_model([node], inputs, [tensor(name, "float32", shape) for name in node.output])
