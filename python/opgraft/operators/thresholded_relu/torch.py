"""ThresholdedRelu for PyTorch: `torch.ops.opgraft.*`, the function and the module."""

from math import copysign
from typing import Any

import torch
from torch import Tensor, nn

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.operators.base.torch_dispatch import (
    Derivative,
    Emit,
    Function,
    define,
    fx_call,
    is_direct,
    script_as,
)
from opgraft.operators.base.torch_kernels import Kernels, check_tensors, launch
from opgraft.operators.thresholded_relu.function import (
    DESCRIPTION,
    GRADIENT,
    gradient_node,
    relu_node,
    relu_options,
)
from opgraft.support.numbers import real_number

# The gradient's inputs begin with the operator's.
_kernels = Kernels(GRADIENT)


def _laid_out_as(result: Tensor, tensor: Tensor, spare: Tensor | None = None) -> Tensor:
    """The kernel walks memory in order, which suits any dense layout that its tensors share."""
    if tensor.stride() == result.stride():
        return tensor
    return (torch.empty_like(result) if spare is None else spare).copy_(tensor)


def _relu_fake(x: Tensor, threshold: float, value: float) -> Tensor:
    _kernels.type_code(0, x)
    relu_options(threshold, value)
    return torch.empty_like(x)


def _relu(x: Tensor, threshold: float, value: float) -> Tensor:
    code, y = _kernels.type_code(0, x), torch.empty_like(x)
    if not x.is_contiguous():
        x = _laid_out_as(y, x, spare=y)
    node = relu_node(threshold, value, copysign(1, value))
    launch(node, ((code, (x.numel(),), x.data_ptr()),), (y,), (y.data_ptr(),))
    return y


def _check_gradient(x: Tensor, dy: Tensor) -> None:
    if dy.device != x.device or dy.dtype != x.dtype or dy.shape != x.shape:
        _kernels.check_devices((x, dy))
        raise ArgumentError(
            f"dy must be {x.dtype} {tuple(x.shape)} as x is, got {dy.dtype} {tuple(dy.shape)}"
        )


def _gradient_fake(x: Tensor, dy: Tensor, threshold: float) -> Tensor:
    _check_gradient(x, dy)
    return _relu_fake(x, threshold, 0.0)


def _gradient(x: Tensor, dy: Tensor, threshold: float) -> Tensor:
    _check_gradient(x, dy)
    code, dx = _kernels.type_code(0, x), torch.empty_like(x)
    if not (x.is_contiguous() and dy.is_contiguous()):
        x, dy = _laid_out_as(dx, x), _laid_out_as(dx, dy, spare=dx)
    flat = (x.numel(),)
    inputs = (code, flat, x.data_ptr()), (code, flat, dy.data_ptr())
    launch(gradient_node(threshold), inputs, (dx,), (dx.data_ptr(),))
    return dx


def _select(x: Tensor, kept: Tensor, threshold: float, value: float = 0.0) -> Tensor:
    """Both kernels' rule in PyTorch's own operators."""
    code = _kernels.type_code(0, x)
    # Compiled code compares in float32, so it would not round the options to x's type.
    threshold, value = (_native.round_to_type(n, code) for n in relu_options(threshold, value))
    return torch.where(x > threshold, kept, value)


def _export(emit: Emit, x: Any, threshold: float, value: float) -> Any:
    return emit(DESCRIPTION.op_type, [x], {"threshold": threshold, "value": value})


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, x: Tensor, threshold: float, value: float) -> Any:
        ctx.save_for_backward(x)
        ctx.threshold = threshold
        return run(x, threshold, value)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (x,) = ctx.saved_tensors
        gate = _gradient if is_direct((x, dy)) and not torch.is_grad_enabled() else _call_gradient
        return None, gate(x, dy, ctx.threshold), None, None


class _GradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, x: Tensor, dy: Tensor, threshold: float) -> Any:
        ctx.save_for_backward(x)
        ctx.threshold = threshold
        return run(x, dy, threshold)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> tuple[Any, ...]:
        return None, None, _call_gradient(ctx.saved_tensors[0], ddx, ctx.threshold), None


_, _call_gradient = define(
    "thresholded_relu_grad",
    "(Tensor x, Tensor dy, float threshold) -> Tensor",
    _gradient,
    _gradient_fake,
    derivative=Derivative(_GradientFunction, pointwise=_select),
)
_, _call = define(
    "thresholded_relu",
    "(Tensor x, float threshold, float value) -> Tensor",
    _relu,
    _relu_fake,
    _export,
    Derivative(
        _Function,
        pointwise=lambda x, threshold, value: _select(x, x, threshold, value),
    ),
)


def thresholded_relu(x: Tensor, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    """Return `x` where it is above `threshold`, and `value` elsewhere, NaN included."""
    if type(x) is not Tensor or type(threshold) is not float or type(value) is not float:
        traced: Tensor | None = fx_call(thresholded_relu, (x, threshold, value))
        if traced is not None:
            return traced
        check_tensors(("x",), (x,))
        threshold, value = real_number("threshold", threshold), real_number("value", value)
    y: Tensor = _call(x, threshold, value)
    return y


def _in_script(x: Tensor, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    y: Tensor = torch.ops.opgraft.thresholded_relu(x, threshold, value)
    return y


script_as(thresholded_relu, _in_script)


class ThresholdedRelu(nn.Module):
    """A module that gives `x` where it is above `threshold`, and `value` elsewhere."""

    __module__ = "opgraft.torch"  # the path that a pickle holds
    opgraft_output_names = DESCRIPTION.output_names

    def __init__(self, threshold: float = 1.0, value: float = 0.0) -> None:
        super().__init__()
        self.threshold, self.value = relu_options(threshold, value)

    def forward(self, x: Tensor) -> Tensor:
        """Return a new tensor of the shape and type of `x`."""
        return thresholded_relu(x, self.threshold, self.value)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}, value={self.value}"
