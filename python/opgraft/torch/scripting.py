"""Lets torch.fx and TorchScript record a public function as one call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.jit._builtins import _register_builtin

from opgraft.errors import require
from opgraft.torch.dispatch import Function

_library = torch.library.Library("opgraft", "FRAGMENT")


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
