"""ThresholdedRelu for PyTorch: `torch.ops.opgraft.*`, the function and the module."""

from math import copysign
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import register_decomposition
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting

from opgraft import _native
from opgraft.operators.base import torch_dispatch
from opgraft.operators.base.torch_dispatch import Emit, Function, define, fx_call, is_direct
from opgraft.operators.base.torch_kernels import Kernels, check_tensors, launch
from opgraft.operators.thresholded_relu import function
from opgraft.operators.thresholded_relu.function import DESCRIPTION, relu_node, relu_options
from opgraft.support.numbers import real_number

_kernels = Kernels(DESCRIPTION)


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


def _gradient(x: Tensor, dy: Tensor, threshold: float) -> Tensor:
    """Autograd has given `dy` the shape, type and device of `x`."""
    code, dx = _kernels.type_code(0, x), torch.empty_like(x)
    if not (x.is_contiguous() and dy.is_contiguous()):
        x, dy = _laid_out_as(dx, x), _laid_out_as(dx, dy, spare=dx)
    flat = (x.numel(),)
    inputs = (code, flat, x.data_ptr()), (code, flat, dy.data_ptr())
    launch(function.gradient_node(threshold), inputs, (dx,), (dx.data_ptr(),))
    return dx


def _select(x: Tensor, kept: Tensor, threshold: float, value: float = 0.0) -> Tensor:
    """Both kernels' rule in PyTorch's own operators."""
    code = _kernels.type_code(0, x)
    # Compiled code compares in float32, so it would not round the options to x's type.
    threshold, value = (_native.round_to_type(n, code) for n in relu_options(threshold, value))
    return torch.where(x > threshold, kept, value)


def _pointwise(x: Tensor, threshold: float, value: float) -> Tensor:
    """Compilers can fuse this, and forward mode and `torch.func` can differentiate it."""
    return _select(x, x, threshold, value)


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
        gate = _gradient if is_direct((x, dy)) and not torch.is_grad_enabled() else _select_grad
        return None, gate(x, dy, ctx.threshold), None, None


# Function.apply only adds support for torch.func, whose calls never come here.
_record = super(torch.autograd.Function, _Function).apply


def _with_autograd(run: Function, x: Tensor, threshold: float, value: float) -> Any:
    backward = x.requires_grad and torch.is_grad_enabled()
    transformed = backward and torch._C._are_functorch_transforms_active()
    if transformed or forward_ad._current_level >= 0:
        return _pointwise(x, threshold, value)
    return _record(run, x, threshold, value) if backward else run(x, threshold, value)


_SIGNATURE = "(Tensor x, float threshold, float value) -> Tensor"
_operator = define("thresholded_relu", _SIGNATURE, _relu, _relu_fake, _export, _with_autograd)
torch.library.register_vmap(_operator, lambda _, axes, *given: (_operator(*given), axes[0]))
# For PyTorch's own ONNX exporter. Ours has a node for the operator, which wins.
register_decomposition(_operator)(_pointwise)
# As operators of their own, these are expanded only once their options are plain numbers.
_fusible = torch_dispatch.define_composite("thresholded_relu_pointwise", _SIGNATURE, _pointwise)
_select_grad = torch_dispatch.define_composite(
    "thresholded_relu_grad", "(Tensor x, Tensor dy, float threshold) -> Tensor", _select
)


def _call(x: Tensor, threshold: float, value: float) -> Any:
    if is_direct((x,)):
        backward = x.requires_grad and torch.is_grad_enabled()
        return _record(_relu, x, threshold, value) if backward else _relu(x, threshold, value)
    if is_compiling():
        return (_operator if is_exporting() else _fusible)(x, threshold, value)
    # The TorchScript exporter, and nested and distributed tensors, know only PyTorch's operators.
    if torch._C._is_tracing():
        is_known = torch_dispatch.LEGACY_EXPORTS or not torch.onnx.is_in_onnx_export()
    else:
        is_known = not (x.is_nested or hasattr(type(x), "placements"))
    return (_operator if is_known else _pointwise)(x, threshold, value)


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


torch_dispatch.script_as(thresholded_relu, _in_script)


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
