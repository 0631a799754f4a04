"""PyramidRoiAlign in ONNX: its standard form, its record, and its public node and model.

In the standard form, all levels go into one table with a row per pixel, so one Gather serves boxes
of every level. Boxes are pooled a chunk at a time, which bounds the memory.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from opgraft.operators.base import sampling
from opgraft.operators.base.arrays import Array, type_name
from opgraft.operators.base.nodes import make_model, node_proto, tensor
from opgraft.operators.base.record import FormOptions, Maker, Options, Record, Shape, uniform
from opgraft.operators.base.sampling import Sides
from opgraft.operators.base.writer import FLOAT, INT64, Carried, Value, Writer
from opgraft.operators.pyramid_roi_align import function
from opgraft.operators.pyramid_roi_align.function import DESCRIPTION

# A chunk gathers about this many elements at once.
_GATHERED_ELEMENTS = 2**22
# TensorRT sizes its memory for the largest chunk with the most channels.
_MOST_BOXES = 256
# With many samples, each bin's pixels are read in squares of this side.
_TILE = 4
_OUTSIDE = -8.0  # no sample of a box at this point is inside


@dataclass(frozen=True)
class _Boxes(Sides):
    origin: Value  # int (R, 1, 1): the table's row for the first pixel of its image and level
    table: Value  # (pixels + 1, C), whose last row holds zeros


def _levels(op: Writer, ends: Value, options: FormOptions) -> Value:
    """Return each box's level, from 0, in the float32 steps of the kernels."""
    sides = op.Gather(ends, 1, axis=1) - op.Gather(ends, 0, axis=1)
    area = op.Gather(sides, 0, axis=1) * op.Gather(sides, 1, axis=1)
    size = op.Sqrt(op.Where(area > 0.0, area, 0.0)) / options["canonical_size"].to(FLOAT)
    numbers = op.Round(op.Log(options["scales"]) / -math.log(2))
    canonical = options["canonical_level"].to(FLOAT)
    # Next to a power of two, a logarithm equals its tangent there.
    tangent = (size * op.Pow(2.0, canonical - numbers) - 1.0) * math.log2(math.e)
    reached = canonical + (numbers - canonical + tangent) + 1e-6 >= numbers
    return op.Max(reached.to(FLOAT).sum(1).to(INT64) - 1, 0)


def _table(op: Writer, features: Sequence[Value]) -> Value:
    parts = [op.Flatten(op.Transpose(level, perm=[0, 2, 3, 1]), axis=3) for level in features]
    channels = op.Concat([1], op.Shape(features[0], start=1, end=2), axis=0)
    return op.Concat(*parts, op.Expand(op.CastLike(0.0, features[0]), channels), axis=0)


def _blend(op: Writer, b: _Boxes, chosen: Value, pixels: Value, weights: Value) -> Value:
    """Return (r, bins, 1, C) from the pixels and weights along each axis, (r, 2, bins, taps)."""
    cuts = [([a, 0], op.Concat([a + 1], b.bins[a], axis=0), [1, 2]) for a in (0, 1)]

    def by_axis(both: Value) -> tuple[Value, Value]:
        across, down = (op.Slice(both, *cut) for cut in cuts)
        return across.unsqueeze(3), op.Transpose(down, perm=[0, 2, 1, 3]).unsqueeze(4)

    columns, rows = by_axis(pixels)
    across, down = by_axis(weights / op.Gather(b.count, chosen).unsqueeze(3))
    width = op.Gather(op.Slice(b.size, [0], [1], [1]), chosen).unsqueeze(3, 4)
    places = op.Gather(b.origin, chosen).unsqueeze(3, 4) + rows * width + columns
    weights = down * across
    # A pixel with no weight might be infinite, so the zeros are read in its place.
    places = op.Where(weights > 0.0, places, op.Shape(b.table)[0] - 1)
    bins = op.ReduceProd(b.bins, keepdims=0).unsqueeze(0)
    values = op.Gather(b.table, op.Reshape(places, op.Concat([0], bins, [-1], axis=0)))
    weights = op.Reshape(weights, op.Concat([0], bins, [-1, 1], axis=0))
    # Not a MatMul, which a GPU may round to TF32.
    return op.ReduceSum(values.to(FLOAT) * weights, [2])


def _by_samples(op: Writer, b: _Boxes, chosen: Value, taps: Value) -> Value:
    """Read each sample's four pixels. For a small, fixed `sample_ratio`."""
    by_bin = op.Concat([0, 2, -1], taps.unsqueeze(0), axis=0)
    tables = sampling.sample_taps(op, b, taps)
    pixels, weights = (op.Reshape(op.Gather(table, chosen), by_bin) for table in tables)
    return _blend(op, b, chosen, pixels, weights)


def _by_tiles(op: Writer, b: _Boxes, chosen: Value, sums: Value, skip: Value) -> Value:
    """Add each pixel under a bin once, so that its level's size bounds the time of any box."""
    lowest, inside, step = sampling.bin_samples(op, b)
    size = b.size.to(FLOAT)
    first = op.Floor(lowest.clamp(0.0, size - 1.0))
    reach = op.Min(op.Ceil(step * (b.count - 1.0)) + 2.0, size)
    tiles = op.Ceil(reach / float(_TILE)).to(INT64)
    lowest, inside, step, size, first, tiles = (
        op.Gather(table.unsqueeze(3), chosen)
        for table in (lowest, inside, step, size, first, tiles)
    )
    across, down = (op.Slice(tiles, [a], [a + 1], [1]) for a in (0, 1))

    def add_tile(body: Writer, turn: Value, sums: Value) -> tuple[bool, Value]:
        row = turn / across
        tile = body.Concat(turn - row * across, row, axis=1).to(FLOAT)
        around = first + tile * float(_TILE) + np.arange(-1, _TILE + 1, dtype=np.float32)
        weights = sampling.pixel_weights(op, lowest, inside, step, around, size)
        pixels = body.Min(body.Slice(around, [1], [-1], [3]), size - 1.0).to(INT64)
        return True, sums + _blend(op, b, chosen, pixels, weights)

    turns = op.Where(skip, 0, op.ReduceMax(across * down, keepdims=0))
    return chosen.op.repeat(turns, [Carried(sums, FLOAT, 4)], add_tile)[0]


def _pool(op: Writer, b: _Boxes, options: FormOptions) -> Value:
    """Return the result, flat."""
    channels, bins = op.Shape(b.table)[1], op.ReduceProd(b.bins, keepdims=0)
    ratio = options["sample_ratio"]
    few = sampling.has_few_samples(ratio)
    taps = op.Where(few, ratio * 2, _TILE)
    per_box = bins * op.Max(channels, 1) * taps * taps
    most = op.Div(_GATHERED_ELEMENTS, per_box).clamp(1, _MOST_BOXES)

    def zeros(body: Writer, chosen: Value) -> Value:
        shape = body.Shape(chosen), bins.unsqueeze(0), [1], channels.unsqueeze(0)
        return body.Expand(0.0, body.Concat(*shape, axis=0))

    def planes(body: Writer, chosen: Value) -> Value:
        sums = sampling.by_ratio(
            body,
            options,
            lambda inner: _by_samples(op, b, inner.value(chosen), taps),
            lambda inner: zeros(inner, chosen),
        )
        # TensorRT cannot build this inner loop in a branch of an If, so it follows the If.
        if not (options.known and sampling.has_few_samples(options.known["sample_ratio"])):
            sums = _by_tiles(op, b, chosen, sums, few)
        return body.Transpose(sums, perm=[0, 3, 1, 2])

    return sampling.in_chunks(op, b, b.table, channels, most, planes)


def _proposals(image: Array) -> Maker:
    """Boxes inside an image of this width and height, as often small as large."""

    def make(rng: np.random.Generator, shape: Shape) -> Array | None:
        if shape[-1:] != (4,):
            return None
        front = shape[:-1]
        side = math.sqrt(image.prod()) * 2 ** rng.uniform(-5, -0.5, (*front, 1))
        sides = np.minimum(side * 2 ** (rng.uniform(-0.5, 0.5, (*front, 1)) * [1, -1]), image)
        corner = rng.uniform(0, 1, (*front, 2)) * (image - sides)
        return np.concatenate([corner, corner + sides], -1)

    return make


class _PyramidRoiAlign(Record):
    description = DESCRIPTION
    tolerance = 3e-4  # for features up to 1, where float16 rounds by 2.4e-4
    float32_inputs = ("rois",)

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        rois, *features = inputs
        if options.known:
            features = features[: len(options.known["scales"])]
        else:
            # A level that only fills an input is cut to one row, so that it takes no memory.
            count = op.Shape(options["scales"])
            for i in range(1, len(features)):
                features[i] = op.Slice(features[i], [0], op.Where(count > i, 2**31 - 1, 1), [2])

        valid = sampling.are_finite(op, rois).unsqueeze(2)
        ends = op.Reshape(op.Where(valid, rois, 0.0), [-1, 2, 2, 1])
        level = _levels(op, ends, options)
        ends = ends * op.Gather(options["scales"], level).unsqueeze(1, 2, 3)
        ends = op.Where(op.Reshape(valid, [-1, 1, 1, 1]), ends, _OUTSIDE)

        front = op.Shape(rois, end=2)
        shapes = [op.Shape(planes) for planes in features]
        sizes = op.Concat(*(op.Gather(shape, np.array([[[3], [2]]])) for shape in shapes), axis=0)
        size = op.Gather(sizes, level)
        origins = [op.value([0])]
        for shape in shapes[:-1]:
            origins.append(origins[-1] + shape[0] * shape[2] * shape[3])
        images = op.Reshape(op.Expand(op.Range(0, front[0], 1).unsqueeze(1), front), [-1, 1])
        origin = op.Gather(op.Concat(*origins, axis=0), level).unsqueeze(1)
        origin = origin + images * op.Gather(size, 0, axis=1) * op.Gather(size, 1, axis=1)

        bins = op.Gather(options["output_size"], np.array([[-1], [0]]))
        sides = sampling.measure(op, ends, bins, options)
        boxes = _Boxes(*sides, bins, size, origin.unsqueeze(2), _table(op, features))
        pooled = _pool(op, boxes, options)
        rest = op.Shape(features[0], start=1, end=2), op.Gather(options["output_size"], [0, -1])
        pooled = op.Reshape(pooled, op.Concat(front, *rest, axis=0), allowzero=1)
        return [op.CastLike(pooled, features[0])]

    def makers(self, options: Options, shapes: Sequence[Shape]) -> Mapping[str, Maker]:
        height, width = (64, 64, *shapes[1])[-2:]
        levels = dict.fromkeys(DESCRIPTION.input_names[1:], uniform(-1, 1))
        return {"rois": _proposals(np.array([width, height]) / options["scales"][0]), **levels}


RECORD = _PyramidRoiAlign()


def pyramid_roi_align_node(
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] = DESCRIPTION.output_names,
    *,
    scales: Sequence[float],
    **options: Any,
) -> onnx.NodeProto:
    """Return a node for a graph of your own. Then call `add_standard_forms` on the model.

    `inputs` names the boxes and then one level for each scale, by default `rois`, `features_0` and
    so on. `outputs` names the result. The `options` are those of `opgraft.pyramid_roi_align`.
    """
    if inputs is None:
        inputs = DESCRIPTION.input_names[
            : 1 + len(function.as_levels(function.read_scales(scales)))
        ]
    checked = DESCRIPTION.read(function.attributes_of(len(inputs) - 1, scales, **options))
    return node_proto(DESCRIPTION.op_type, inputs, outputs, checked)


def pyramid_roi_align_model(
    *, scales: Sequence[float], dtype: Any = "float32", **options: Any
) -> onnx.ModelProto:
    """Return a model of one PyramidRoiAlign. B, N, C and every level's H and W are dynamic.

    It takes `rois`, and `features_0` and so on, one for each scale, in `dtype`. It gives `pooled`.
    The `options` are those of `opgraft.pyramid_roi_align`.
    """
    node = pyramid_roi_align_node(scales=scales, **options)
    dtype = type_name("dtype", dtype, DESCRIPTION.inputs[1].types)
    levels = [
        tensor(name, dtype, ["B", "C", f"H{i}", f"W{i}"])
        for i, name in enumerate(dict.fromkeys(node.input[1:]))
    ]
    shape = ["B", "N", "C", *onnx.helper.get_node_attr_value(node, "output_size")]
    rois = tensor("rois", "float32", ["B", "N", 4])
    return make_model([node], [rois, *levels], [tensor(node.output[0], dtype, shape)])
