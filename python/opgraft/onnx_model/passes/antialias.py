"""Antialiased resizing in operators that every runtime takes. TensorRT refuses that Resize.

An output pixel is a weighted sum of the input pixels in a window, one axis after the other. A loop
adds one pixel of the window in each turn, so no tensor is larger than the image.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.operators.base.writer import FLOAT, INT64, Carried, Value, Writer

_INT32 = ir.DataType.INT32
_POWERS = 1 << np.arange(22)[:, None]


def _weighted_sum(
    op: Writer, images: Value, axis: int, rank: int, places: Value, weights: Value, dtype: int
) -> Value:
    """`places` and `weights` are (window, outputs). A place outside the image reads its edge."""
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
    before, after = (editing.inferred_shape(v) for v in (node.inputs[0], node.outputs[0]))
    dtype, rank = images.raw.dtype, len(before)
    axes = [axis % rank for axis in node.attributes.get_ints("axes", range(rank))]
    olds = op.Gather(op.Shape(images), axes).to(FLOAT)
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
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
            images = _resize_axis(
                op, images, axis, rank, sizes[index], scales[index], node.attributes
            )
    return [images.to(dtype)]
