"""Operators that some runtime refuses, written in simpler ones that all of them take.

Each function has the arguments that `editing.replace_node` passes, after the node itself.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.operators.base import nodes
from opgraft.operators.base.writer import FLOAT, INT64, Carried, Value, Writer

LARGEST_TOP_K = 3840  # TensorRT's limit

_INT32 = ir.DataType.INT32
_POWERS = 1 << np.arange(22)[:, None]


def _shape(node: ir.Node, value: Value) -> ir.Shape:
    shape = editing.inferred_shape(value.raw) or value.raw.shape
    if shape is None:
        raise OpgraftError(
            f"cannot rewrite node {nodes.label(node)!r} ({node.op_type}), because the shape of "
            f"{value.raw.name!r} is unknown; declare it in the model's value_info"
        )
    return shape


def _without(op: Writer, places: Value, shape: Value, axis: int) -> Value:
    """Return the positions along the last axis that are not among `places`, in rising order."""
    zeros, length = op.Expand(np.array(0, np.int32), shape), shape[axis]
    ones = op.Expand(np.array(1, np.int32), op.Shape(places))
    is_taken = op.ScatterElements(zeros, places, ones, axis=axis)
    positions = zeros + op.Range(0, length, 1).to(_INT32)
    taken_so_far = op.CumSum(is_taken, axis)
    remaining = length - op.Shape(places)[axis]
    # The taken positions go to the end, so that no two are written to one place.
    targets = op.Where(
        is_taken > zeros, taken_so_far + (remaining - 1).to(_INT32), positions - taken_so_far
    )
    order = op.ScatterElements(zeros, targets, positions, axis=axis)
    return op.Slice(order, [0], op.Max(remaining, 1).unsqueeze(0), [axis])


def write_top_k(node: ir.Node, largest_k: int, op: Writer, x: Value, k: Value) -> list[Value]:
    """Take the best 3840, remove them, and repeat. `k` may vary from run to run, up to `largest_k`.

    Masking them with -inf in place of removing them would go wrong where the input holds -inf.
    """
    rank, largest = len(_shape(node, x)), node.attributes.get_int("largest", 1)
    last, swap = rank - 1, list(range(rank))
    axis = node.attributes.get_int("axis", -1) % rank
    swap[axis], swap[last] = last, axis
    x = op.Transpose(x, perm=swap)
    positions = op.Expand(op.Range(0, op.Shape(x)[last], 1), op.Shape(x))
    values, indices = [], []
    for done in range(0, largest_k, LARGEST_TOP_K):
        # With a smaller k, a turn takes one element that is cut off below.
        count = (k - done).clamp(op.Min(k, 1), LARGEST_TOP_K)
        best, places = op.several(2, "TopK", x, count, axis=last, largest=largest)
        values.append(best)
        indices.append(op.GatherElements(positions, places, axis=last))
        if done + LARGEST_TOP_K < largest_k:
            rest = _without(op, places, op.Shape(x), last)
            x, positions = (op.GatherElements(each, rest, axis=last) for each in (x, positions))
    joined = (op.Concat(*parts, axis=last) for parts in (values, indices))
    return [op.Transpose(op.Slice(each, [0], k, [last]), perm=swap) for each in joined]


def _sample_positions(
    node: ir.Node, op: Writer, kernel: list[int], x: Value, offsets: Value, axis: int
) -> tuple[list[Value], list[Value]]:
    """Return the two pixels around each sample along one axis, and their weights.

    Pixels are counted in an image with a border of one zero, which all that lie outside read.
    """
    stride = node.attributes.get_ints("strides", (1, 1))[axis]
    dilation = node.attributes.get_ints("dilations", (1, 1))[axis]
    pads = node.attributes.get_ints("pads", (0, 0, 0, 0))
    size = op.Shape(x)[2 + axis]
    # A larger offset is outside the image anyway, and may not fit an integer.
    limit = op.CastLike(size + (max(pads) + 2), offsets)
    shift = op.Gather(offsets, axis, axis=3).clamp(op.Neg(limit), limit)
    whole = op.Floor(shift)
    taps = np.indices(kernel)[axis].reshape(-1, 1, 1) * dilation - pads[axis] + 1
    starts = op.Range(0, op.Shape(offsets)[4 + axis], 1).unsqueeze(1 - axis) * stride
    first, fraction = whole.to(INT64) + (starts + taps), shift - whole
    pixels = [pixel.clamp(0, size + 1) for pixel in (first, first + 1)]
    return pixels, [op.CastLike(1.0, fraction) - fraction, fraction]


def write_deform_conv(
    node: ir.Node,
    op: Writer,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> list[Value]:
    """Gather the four pixels around each sample, and multiply the samples by the weights.

    GridSample would be shorter, but its normalised coordinates lose whole pixels in float16.
    """
    outputs, per_group, *kernel = _shape(node, weight).numpy()
    groups = node.attributes.get_int("group", 1)
    offset_groups = node.attributes.get_int("offset_group", 1)
    taps, channels = math.prod(kernel), per_group * groups // offset_groups
    batch, plane = op.Shape(x, end=1), op.Shape(offsets, start=2)

    def reshaped(value: Value, *parts: Value | list[int]) -> Value:
        return op.Reshape(value, op.Concat(*parts, axis=0))

    # One row for each pixel of each offset group, so that a Gather copies whole rows.
    padded = op.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1])
    height, width = op.Shape(padded)[2], op.Shape(padded)[3]
    planes = reshaped(padded, [-1, channels], (height * width).unsqueeze(0))
    table = op.Reshape(op.Transpose(planes, perm=[0, 2, 1]), [-1, channels])
    first_rows = op.Range(0, batch[0] * offset_groups, 1) * height
    first_rows = op.Reshape(first_rows, [-1, offset_groups, 1, 1, 1])

    offsets = reshaped(offsets, batch, [offset_groups, taps, 2], plane)
    rows, down = _sample_positions(node, op, kernel, x, offsets, 0)
    columns, across = _sample_positions(node, op, kernel, x, offsets, 1)
    if mask is not None:
        down = [each * reshaped(mask, batch, [offset_groups, taps], plane) for each in down]
    corners = [
        op.Gather(table, (first_rows + rows[i]) * width + columns[j])
        * (down[i] * across[j]).unsqueeze(5)
        for i, j in np.ndindex(2, 2)
    ]
    samples = corners[0] + corners[1] + corners[2] + corners[3]
    samples = op.Transpose(samples, perm=[0, 1, 5, 2, 3, 4])
    samples = reshaped(samples, batch, [groups, per_group * taps], op.ReduceProd(plane))
    result = op.MatMul(op.Reshape(weight, [1, groups, outputs // groups, -1]), samples)
    result = reshaped(result, batch, [outputs], plane)
    return [result if bias is None else result + op.Reshape(bias, [1, -1, 1, 1])]


def _windows(op: Writer, old: Value, new: Value) -> tuple[Value, Value, Value]:
    """Return the positions in PyTorch's adaptive windows, which are real, and the windows' lengths.

    The first two are (longest, new). A shorter window repeats its last position.
    """
    numbers = op.Range(0, new, 1)
    starts, ends = numbers * old / new, ((numbers + 1) * old + new - 1) / new
    positions = starts + op.Range(0, (old + new - 1) / new + 1, 1).unsqueeze(1)
    is_real = positions < ends
    return op.Where(is_real, positions, ends - 1), is_real, ends - starts


def _pooled_axes(node: ir.Node, x: Value) -> tuple[range, list[int] | None]:
    """Return the axes, and the window's size if it is fixed and the same everywhere."""
    shape = _shape(node, x)
    axes = range(len(shape) - node.attributes["axes"].as_int(), len(shape))
    if (sizes := editing.constant(node.inputs[1])) is None or axes.start != 2:
        return axes, None
    pairs = list(zip(shape[axes.start :], sizes.numpy().tolist(), strict=True))
    window = [old // new for old, new in pairs if isinstance(old, int) and old % new == 0]
    return axes, window if len(window) == len(pairs) else None


def write_adaptive_average(node: ir.Node, op: Writer, x: Value, sizes: Value) -> list[Value]:
    """Pool the last axes to `sizes`, one after the other. The attribute `axes` counts them."""
    axes, window = _pooled_axes(node, x)
    if window:
        return [op.AveragePool(x, kernel_shape=window, strides=window)]
    dtype = x.raw.dtype or FLOAT
    wide = dtype if dtype == ir.DataType.DOUBLE else FLOAT
    for number, axis in enumerate(axes):
        positions, is_real, lengths = _windows(op, op.Shape(x)[axis], sizes[number])
        later = [1] * (axes.stop - axis - 1)
        gathered = op.Gather(x, positions, axis=axis)
        gathered = op.Where(op.Reshape(is_real, [0, 0, *later]), gathered, op.value(0).to(dtype))
        # A mean, unlike a sum, cannot overflow in float16.
        scale = op.Shape(positions)[0].to(wide) / lengths.to(wide)
        x = op.ReduceMean(gathered, [axis], keepdims=0) * op.Reshape(scale.to(dtype), [0, *later])
    return [x]


def write_adaptive_max(node: ir.Node, op: Writer, x: Value, sizes: Value) -> list[Value]:
    """Also return where each maximum lies in its plane, which the caller drops if it is unused."""
    axes, window = _pooled_axes(node, x)
    plane = op.Shape(x, start=axes.start)
    places = op.Reshape(op.Range(0, op.ReduceProd(plane, keepdims=0), 1), plane)
    best, places = x, op.Expand(places, op.Shape(x))
    # With the last axis first, the first of equal values wins, as in PyTorch.
    for number, axis in reversed(list(enumerate(axes))):
        positions, _, _ = _windows(op, op.Shape(best)[axis], sizes[number])
        best, places = (op.Gather(each, positions, axis=axis) for each in (best, places))
        winners = op.ArgMax(best, axis=axis)
        places = op.Squeeze(op.GatherElements(places, winners, axis=axis), [axis])
        best = op.ReduceMax(best, [axis], keepdims=0)
    return [op.MaxPool(x, kernel_shape=window, strides=window) if window else best, places]


def _weighted_sum(
    op: Writer, images: Value, axis: int, rank: int, places: Value, weights: Value, dtype: int
) -> Value:
    """Resize one axis with antialiasing. A loop keeps every tensor as small as the image.

    `places` and `weights` are (window, outputs). A place outside the image reads its edge.
    """
    places = places.clamp(0, op.Shape(images)[axis] - 1)
    weights = op.Reshape(weights.to(dtype), [0, 0, *[1] * (rank - axis - 1)])

    def term(writer: Writer, turn: Value | int) -> Value:
        pixels = writer.Gather(images, writer.Gather(places, turn), axis=axis)
        return pixels.to(dtype) * writer.Gather(weights, turn)

    turns, first = op.Shape(places)[0] - 1, Carried(term(op, 0), dtype, rank)
    return op.repeat(turns, [first], lambda w, turn, total: (True, total + term(w, turn + 1)))[0]


def resize_bytes(op: Writer, images: Value, axis: int, new: Value) -> Value:
    """Resize one axis of 4-D whole numbers to int32, exactly as PyTorch resizes uint8 bilinearly.

    It is all integer arithmetic, so half precision and TF32 leave it alone.
    """
    old = op.Shape(images)[axis]
    # Distances are counted in steps of 1 / (2 * new) of an input pixel.
    radius, centres = op.Max(old, new) * 2, (op.Range(0, new, 1) * 2 + 1) * old
    window = op.Range(0, (radius + new - 1) / new, 1).unsqueeze(1)
    places = op.Max(centres - radius + new, 0) / (new * 2) + window
    heights = op.Max(radius - op.Abs((places * 2 + 1) * new - centres), 0)
    heights = heights * (places < old).to(INT64)
    totals, peaks = heights.sum(0), op.ReduceMax(heights.to(_INT32), [0]).to(INT64)
    # PyTorch scales the weights by the largest power of two at which all of them fit an int16.
    fits = peaks * (4 * _POWERS) < totals * 65535
    one = op.ReduceMin(((fits.to(INT64) * _POWERS).sum(0) + 1).to(_INT32), keepdims=0)
    weights = (heights * one.to(INT64) * 2 + totals) / (totals * 2)
    total = _weighted_sum(op, images, axis, 4, places, weights, _INT32)
    return (total + one / np.array(2, np.int32)) / one


def _centres(op: Writer, mode: str, old: Value, new: Value, scale: Value) -> Value:
    """Return where each output pixel lies in the input, by ONNX's coordinate transformation."""
    pixels, old, new = op.Range(0, new, 1).to(FLOAT), old.to(FLOAT), new.to(FLOAT)
    if mode == "asymmetric":
        return pixels / scale
    if mode == "align_corners":
        return pixels * (old - 1.0) / op.Max(new - 1.0, 1.0)
    centres = (pixels + 0.5) / scale - 0.5
    if mode == "half_pixel_symmetric":
        return centres + (old - new / scale) / 2.0
    return op.Where(new > 1.0, centres, 0.0) if mode == "pytorch_half_pixel" else centres


def _resize_axis(
    op: Writer, images: Value, axis: int, rank: int, new: Value, scale: Value, options: Any
) -> Value:
    old, cubic = op.Shape(images)[axis], options.get_string("mode") == "cubic"
    mode = options.get_string("coordinate_transformation_mode", "half_pixel")
    centres, shrink = _centres(op, mode, old, new, scale), op.Min(scale, 1.0)
    radius = op.Div(2.0 if cubic else 1.0, shrink)
    window = op.Range(0, op.Ceil(radius * 2.0).to(INT64), 1).unsqueeze(1)
    places = op.Floor(centres - radius).to(INT64) + 1 + window
    x = op.Abs(places.to(FLOAT) - centres) * shrink
    if cubic:
        a = options.get_float("cubic_coeff_a", -0.75)
        near, far = (x * (a + 2) - (a + 3)) * x * x + 1.0, (((x - 5.0) * x + 8.0) * x - 4.0) * a
        weights = op.Where(x < 1.0, near, op.Where(x < 2.0, far, 0.0))
    else:
        weights = op.Max(1.0 - x, 0.0)
    if options.get_int("exclude_outside", 0):
        weights = weights * ((places >= 0) & (places < old)).to(FLOAT)
    return _weighted_sum(op, images, axis, rank, places, weights / weights.sum(0), FLOAT)


def write_antialiased_resize(
    node: ir.Node, op: Writer, images: Value, _: Any, scales: Any = None, sizes: Any = None
) -> list[Value]:
    """Resize one axis after the other, but not those whose size is known to stay."""
    before, after = _shape(node, images), editing.inferred_shape(node.outputs[0])
    dtype, rank, options = images.raw.dtype or FLOAT, len(before), node.attributes
    axes = [axis % rank for axis in options.get_ints("axes", range(rank))]
    olds = op.Gather(op.Shape(images), axes).to(FLOAT)
    policy = options.get_string("keep_aspect_ratio_policy", "stretch")
    if sizes is None:
        sizes = op.Floor(olds * scales).to(INT64)
    elif policy == "stretch":
        scales = sizes.to(FLOAT) / olds
    else:
        choose = op.ReduceMin if policy == "not_larger" else op.ReduceMax
        scales = op.Expand(choose(sizes.to(FLOAT) / olds), [len(axes)])
        sizes = op.Floor(olds * scales + 0.5).to(INT64)
    for index, axis in reversed(list(enumerate(axes))):
        if not (after and before[axis] == after[axis]):
            images = _resize_axis(op, images, axis, rank, sizes[index], scales[index], options)
    return [images.to(dtype)]
