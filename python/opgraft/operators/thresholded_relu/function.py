"""ThresholdedRelu and its gradient on NumPy arrays."""

import functools
import math

from numpy.typing import ArrayLike

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.operators.base import arrays, calling
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.record import Description
from opgraft.support.numbers import real_number

DESCRIPTION, GRADIENT = Description("ThresholdedReluEx"), Description("ThresholdedReluGrad")
FLOAT_TYPES = DESCRIPTION.inputs[0].types


def relu_options(threshold: object, value: object) -> tuple[float, float]:
    pair = real_number("threshold", threshold), real_number("value", value)
    if math.isnan(pair[0]):
        raise ArgumentError("threshold must be a number, got NaN")
    return pair


@functools.lru_cache(maxsize=256)
def relu_node(threshold: float, value: float, _sign_of_value: float) -> _native.Node:
    """Without the sign, the cache would take -0.0 for 0.0."""
    return DESCRIPTION.node({"threshold": threshold, "value": value})


@functools.lru_cache(maxsize=256)
def gradient_node(threshold: float) -> _native.Node:
    return GRADIENT.node({"threshold": threshold})


def thresholded_relu(
    x: ArrayLike, threshold: float = 1.0, value: float = 0.0, *, out: Array | None = None
) -> Array:
    """Return `x` where it is above `threshold`, and `value` elsewhere, NaN included.

    Both numbers are first rounded to x's type. `out` may be `x` itself.
    """
    threshold, value = relu_options(threshold, value)
    node = relu_node(threshold, value, math.copysign(1, value))
    inputs = [calling.typed_array(DESCRIPTION.inputs[0], x)]
    outputs = None if out is None else [out]
    return calling.run(DESCRIPTION, node, inputs, outputs, in_place=out is x)[0]


def thresholded_relu_grad(x: ArrayLike, dy: ArrayLike, threshold: float = 1.0) -> Array:
    """Return `dy` where `x` is above `threshold`, and 0 elsewhere, in x's type."""
    node = gradient_node(real_number("threshold", threshold))
    x, dy = calling.typed_array(GRADIENT.inputs[0], x), arrays.as_array("dy", dy)
    if dy.shape != x.shape:
        raise ArgumentError(f"dy must have x's shape {x.shape}, got {dy.shape}")
    return calling.run(GRADIENT, node, [x, arrays.convert("dy", dy, x.dtype)])[0]
