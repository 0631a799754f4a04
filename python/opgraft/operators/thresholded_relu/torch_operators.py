"""ThresholdedRelu and its gradient as `torch.ops.opgraft.*`."""

from math import copysign
from typing import Any

import torch
from torch import Tensor

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.operators.base.torch_dispatch import Derivative, Emit, Function, define, is_direct
from opgraft.operators.base.torch_kernels import Kernels, launch
from opgraft.operators.thresholded_relu.function import (
    DESCRIPTION,
    GRADIENT,
    gradient_node,
    relu_node,
    relu_options,
)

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


class ThresholdedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, x: Tensor, threshold: float, value: float) -> Any:
        ctx.save_for_backward(x)
        ctx.threshold = threshold
        return run(x, threshold, value)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (x,) = ctx.saved_tensors
        gate = _gradient if is_direct((x, dy)) and not torch.is_grad_enabled() else call_gradient
        return None, gate(x, dy, ctx.threshold), None, None


class ThresholdedReluGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, x: Tensor, dy: Tensor, threshold: float) -> Any:
        ctx.save_for_backward(x)
        ctx.threshold = threshold
        return run(x, dy, threshold)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> tuple[Any, ...]:
        return None, None, call_gradient(ctx.saved_tensors[0], ddx, ctx.threshold), None


thresholded_relu_grad, call_gradient = define(
    "thresholded_relu_grad",
    "(Tensor x, Tensor dy, float threshold) -> Tensor",
    _gradient,
    _gradient_fake,
    derivative=Derivative(
        ThresholdedReluGrad,
        pointwise=_select,
    ),
)
thresholded_relu, call = define(
    "thresholded_relu",
    "(Tensor x, float threshold, float value) -> Tensor",
    _relu,
    _relu_fake,
    _export,
    Derivative(
        ThresholdedRelu,
        pointwise=lambda x, threshold, value: _select(x, x, threshold, value),
    ),
)
