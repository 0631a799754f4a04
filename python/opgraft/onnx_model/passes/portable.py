"""Operators that some runtime refuses, written in simpler ones that all of them take.

Each function has the arguments that `editing.replace_node` passes, after the node itself.
"""

import math

import numpy as np
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.operators.base import nodes
from opgraft.operators.base.writer import FLOAT, INT64, Value, Writer

LARGEST_TOP_K = 3840  # TensorRT's limit

_INT32 = ir.DataType.INT32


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


def write_top_k(
    node: ir.Node, largest_k: int, op: Writer, x: Value, k: Value | None = None
) -> list[Value]:
    """Take the best 3840, remove them, and repeat. `k` may vary from run to run, up to `largest_k`.

    Masking them with -inf in place of removing them would go wrong where the input holds -inf.
    """
    rank, largest = len(_shape(node, x)), node.attributes.get_int("largest", 1)
    k = op.value([largest_k]) if k is None else k  # before opset 10, it was an attribute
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
    samples = op.Transpose(
        corners[0] + corners[1] + corners[2] + corners[3], perm=[0, 1, 5, 2, 3, 4]
    )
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
        places = op.Squeeze(
            op.GatherElements(places, op.ArgMax(best, axis=axis), axis=axis), [axis]
        )
        best = op.ReduceMax(best, [axis], keepdims=0)
    return [op.MaxPool(x, kernel_shape=window, strides=window) if window else best, places]
