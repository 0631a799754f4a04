"""Watches or replaces the torch functions that a module calls."""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opgraft.torch import causes

DATA_ACCESS = ("data.__get__", "data.__set__")


class Mode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.call(func, *args, **(kwargs or {}))

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _name(function: Any) -> str:
    name = str(getattr(function, "__name__", ""))
    return f"{function.__self__.__name__}.{name}" if name in ("__get__", "__set__") else name


class Steps(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.names.append(_name(function))
        return function(*args, **kwargs)


class WithoutData(Mode):
    """Reads `x.data` as `x`. torch cannot trace a write to it, and may even crash on one."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _name(function) not in DATA_ACCESS:
            return function(*args, **kwargs)
        if args[1:]:
            args[0].copy_(args[1])
            return None
        return args[0]


class FixingLine(Mode):
    """Notes the last line below `entry` that began while a size was still dynamic."""

    def __init__(self, size: Any, entry: CodeType, places: list[str]) -> None:
        super().__init__()
        self._size, self._entry, self._places = size, entry, places

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._size, torch.SymInt) and not self._size.node.expr.is_number:
            frames: list[causes.Frame] = []
            for frame, line in traceback.walk_stack(inspect.currentframe()):
                if frame.f_code is self._entry:
                    break
                frames.insert(0, (frame.f_code.co_filename, line))
            self._places += filter(None, [causes.place(frames)])
        return function(*args, **kwargs)
