"""Registers PyTorch operators, and chooses whether a call goes through PyTorch's dispatcher.

The dispatcher costs a Python kernel several times as much as a small call does. It is needed only
when something watches or transforms the call, or a tensor is not plain memory.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._decomp import register_decomposition
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_exporting
from torch.jit._builtins import _register_builtin

from opgraft.errors import ArgumentError, require

Function = Callable[..., Any]
# Adds one of our nodes, given its op type, inputs and options, and returns its outputs.
Emit = Callable[[str, Sequence[Any], dict[str, Any]], Any]

# For each operator that has a node: a function of an Emit and the operator's arguments.
EXPORTS: dict[Any, Function] = {}
# Those for which the TorchScript exporter, too, has been given our nodes for the moment.
LEGACY_EXPORTS: set[Any] = set()

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("opgraft", "DEF")


class NoGradientError(ArgumentError, RuntimeError):
    """A gradient was asked of an operator that is for inference."""


def _refuse(name: str) -> NoReturn:
    raise NoGradientError(
        f"{name} is for inference and has no gradient; call it under torch.no_grad() or detach "
        "its inputs, and train with the model's own layers"
    )


# torch.compile traces every backward pass in advance. As an operator, this raises only once run.
_library.define("refuse_gradient(Tensor gradient, str name) -> Tensor")
_library.impl("refuse_gradient", lambda _, name: _refuse(name), "CompositeExplicitAutograd")
torch.library.register_fake(
    "opgraft::refuse_gradient", lambda gradient, _: gradient.new_empty(()), lib=_library
)


class _Refusing(torch.autograd.Function):
    """Raises in `backward`, so a model also runs outside `torch.no_grad()`, but never trains."""

    @staticmethod
    def forward(ctx: Any, name: str, run: Function, *arguments: Any) -> Any:
        ctx.operator_name = name
        ctx.shapes = [getattr(argument, "shape", None) for argument in (name, run, *arguments)]
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        given = next(g for g in gradients if g is not None and g.is_floating_point())
        refusal = torch.ops.opgraft.refuse_gradient(given, ctx.operator_name)
        needs = zip(ctx.needs_input_grad, ctx.shapes, strict=True)
        return tuple(refusal.expand(shape) if needed else None for needed, shape in needs)


def _refusing_kernel(name: str, run: Function) -> Function:
    """Return the operator's kernel for autograd. `run` calls the operator below that."""

    def kernel(*arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if forward_ad._current_level >= 0 and any(
            forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
        ):
            _refuse(name)
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return run(*arguments)
        if _are_functorch_transforms_active():
            _refuse(name)
        return _Refusing.apply(name, run, *arguments)

    return kernel


def is_direct(tensors: Sequence[Any]) -> bool:
    """Whether a kernel may be called on these tensors without the dispatcher."""
    if (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or _profiler_enabled()
    ):
        return False
    try:
        for tensor in tensors:
            # Meta, lazily zero and functional tensors have no address.
            if type(tensor) not in _PLAIN_TYPES or not tensor.data_ptr():
                return False
            if tensor.is_neg() or tensor.is_nested:
                return False
    except RuntimeError:  # sparse and batched tensors have no storage
        return False
    return True


@dataclass(frozen=True)
class Derivative:
    """`recorded` is an autograd function of (run, *arguments) that calls `run` for its result.

    `pointwise` is the operator in PyTorch's own. Compilers fuse that with its neighbours, and
    forward mode and `torch.func` differentiate it.
    """

    recorded: type[torch.autograd.Function]
    pointwise: Function


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def _needs_pytorchs_operators(tensor: Tensor) -> bool:
    """Nested and distributed tensors, and the TorchScript exporter, know no others."""
    if is_compiling():
        return False
    if _is_tracing():
        return torch.onnx.is_in_onnx_export() and not LEGACY_EXPORTS
    return tensor.is_nested or hasattr(type(tensor), "placements")


def _below_autograd(operator: Any) -> Function:
    def run(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    return run


def _register_derivative(
    name: str, operator: Any, count: int, derivative: Derivative, record: Function
) -> None:
    below_autograd = _below_autograd(operator)

    def with_autograd(*arguments: Any) -> Any:
        backward = _needs_gradient(arguments[:count])
        if forward_ad._current_level >= 0 or (backward and _are_functorch_transforms_active()):
            return derivative.pointwise(*arguments)
        return record(below_autograd, *arguments) if backward else below_autograd(*arguments)

    def batched(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, int]:
        tensors = [
            tensor.expand(info.batch_size, *tensor.shape)
            if axis is None
            else tensor.movedim(axis, 0)
            for tensor, axis in zip(arguments[:count], axes, strict=False)
        ]
        return operator(*tensors, *arguments[count:]), 0

    _library.impl(name, with_autograd, "Autograd")
    torch.library.register_vmap(operator, batched, lib=_library)


def define(
    name: str,
    signature: str,
    kernel: Function,
    fake: Function,
    export: Function | None = None,
    derivative: Derivative | None = None,
    *,
    refuses_gradient: bool = False,
) -> tuple[Any, Function]:
    """Register `torch.ops.opgraft.NAME`. Return it, and a function that takes the quickest way.

    The tensors come first in `signature`. With no `derivative`, the outputs carry no gradient,
    or else, with `refuses_gradient`, asking for one is an error.
    """
    count = signature.partition("->")[0].count("Tensor")
    _library.define(name + signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opgraft::{name}", fake, lib=_library)
    operator = fusible = getattr(torch.ops.opgraft, name).default
    if export:
        EXPORTS[operator] = export
    record = None
    if derivative:
        # Function.apply only adds support for torch.func, whose calls never come here.
        record = super(torch.autograd.Function, derivative.recorded).apply  # type: ignore[misc]
        _register_derivative(name, operator, count, derivative, record)
        # As an operator of its own, it is expanded only once its options are plain numbers.
        _library.define(f"{name}_pointwise{signature}")
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            _library.impl(f"{name}_pointwise", derivative.pointwise, key)
        if export:
            # For PyTorch's own ONNX exporter. Ours has a node for the operator, which wins.
            register_decomposition(operator)(derivative.pointwise)
        fusible = getattr(torch.ops.opgraft, f"{name}_pointwise").default
    elif refuses_gradient:
        _library.impl(name, _refusing_kernel(name, _below_autograd(operator)), "Autograd")
    else:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")

    def call(*arguments: Any) -> Any:
        tensors = arguments[:count]
        if not is_direct(tensors):
            if is_compiling() and not is_exporting():
                return fusible(*arguments)
            if derivative and _needs_pytorchs_operators(tensors[0]):
                return derivative.pointwise(*arguments)
            return operator(*arguments)
        if (record or refuses_gradient) and _needs_gradient(tensors):
            return record(kernel, *arguments) if record else operator(*arguments)
        return kernel(*arguments)

    return operator, call


def fx_call(
    function: Function, arguments: Sequence[Any], keywords: Mapping[str, Any] | None = None
) -> Any:
    """Add the call to the graph that torch.fx is tracing. None: no argument is being traced."""
    for given in (*arguments, *(keywords or {}).values()):
        for value in given if isinstance(given, (list, tuple)) else (given,):
            if isinstance(value, fx.Proxy):
                return value.tracer.create_proxy(
                    "call_function", function, tuple(arguments), dict(keywords or {})
                )
    return None


def script_as(function: Function, twin: Function, *, needs: str | None = None) -> None:
    """Have TorchScript compile `twin` in the function's place, at no cost to plain calls.

    `needs` is a package that registers operators which the twin calls.
    """

    def prepare() -> Function:
        if needs:
            require(needs, f"scripting {function.__name__} needs it, so `pip install {needs}`")
        return twin

    function.__prepare_scriptable__ = prepare  # type: ignore[attr-defined]


def script_as_operator(function: Function, signatures: Mapping[str, str]) -> None:
    """Make a function with keywords, which TorchScript cannot compile, an operator to it.

    `signatures` has one schema for each overload's name.
    """
    name = f"{function.__name__}_function"
    for overload, signature in signatures.items():
        _library.define(f"{name}.{overload}{signature}")
        _library.impl(f"{name}.{overload}", function, "CompositeImplicitAutograd")
    _register_builtin(function, f"opgraft::{name}")
