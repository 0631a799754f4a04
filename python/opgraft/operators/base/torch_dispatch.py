"""Registers PyTorch operators, and chooses whether a call goes through PyTorch's dispatcher.

The dispatcher costs a Python kernel several times as much as a small call does. It is needed only
when something watches or transforms the call, or a tensor is not plain memory.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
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
from torch.autograd import forward_ad
from torch.compiler import is_compiling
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


class _NoGradientError(ArgumentError, RuntimeError):
    """A gradient was asked of an operator that is for inference."""


def _refuse(name: str) -> NoReturn:
    raise _NoGradientError(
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


def needs_gradient(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def refuse_gradient(name: str, run: Function, *arguments: Any) -> Any:
    """An inference operator's kernel for autograd."""
    if forward_ad._current_level >= 0 and any(
        isinstance(given, Tensor) and forward_ad.unpack_dual(given).tangent is not None
        for given in arguments
    ):
        _refuse(name)
    if not needs_gradient(arguments):
        return run(*arguments)
    if _are_functorch_transforms_active():
        _refuse(name)
    return _Refusing.apply(name, run, *arguments)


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


def define(
    name: str,
    signature: str,
    kernel: Function,
    fake: Function,
    export: Function,
    autograd: Function | None = None,
) -> Any:
    """Register `torch.ops.opgraft.NAME`, and return it.

    `autograd` takes a function that runs the operator, and then the operator's arguments. Without
    it, the outputs carry no gradient.
    """
    _library.define(name + signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opgraft::{name}", fake, lib=_library)
    operator = getattr(torch.ops.opgraft, name).default
    EXPORTS[operator] = export

    def run(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    recording = functools.partial(autograd, run) if autograd else torch.library.fallthrough_kernel
    _library.impl(name, recording, "Autograd")
    return operator


def define_composite(name: str, signature: str, function: Function) -> Any:
    """Register an operator that PyTorch expands into `function`, and return it."""
    _library.define(name + signature)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl(name, function, key)
    return getattr(torch.ops.opgraft, name).default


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
