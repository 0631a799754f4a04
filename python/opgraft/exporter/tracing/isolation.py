"""Keeps an export's use of torch from reaching the rest of the process."""

import contextlib
import inspect
import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, TextIO

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from opgraft.exporter.module.state import evaluating, same_random_numbers
from opgraft.exporter.tracing import errors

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
            frames: list[errors.Frame] = []
            for frame, line in traceback.walk_stack(inspect.currentframe()):
                if frame.f_code is self._entry:
                    break
                frames.insert(0, (frame.f_code.co_filename, line))
            self._places += filter(None, [errors.place(frames)])
        return function(*args, **kwargs)


_NOISY = ("torch", "onnxscript", "onnx_ir")
# torch's tracer keeps its state in globals.
_ONE_AT_A_TIME = threading.RLock()


class _Muted:
    """A stream that drops what one thread writes, and passes on the rest."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self.thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch prints whole graphs and pages of advice, which our errors sum up."""
    if logging.getLogger("opgraft").isEnabledFor(logging.DEBUG):
        yield
        return
    with contextlib.ExitStack() as stack:
        for name in {*_NOISY, *logging.root.manager.loggerDict}:
            if name.partition(".")[0] in _NOISY:
                logger = logging.getLogger(name)
                if logger.level or name in _NOISY:
                    stack.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # A log handler that is made meanwhile keeps this stream, so it has to open again.
        muted = _Muted(sys.stderr)
        stack.callback(setattr, muted, "thread", None)
        stack.enter_context(contextlib.redirect_stderr(muted))
        yield


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        fast = torch.backends.mha.get_fastpath_enabled()
        # The fused attention layers have no ONNX form, and they alone zero padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)


@contextlib.contextmanager
def as_when_exported(module: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    """For a later call of the module, which leaves it and torch as they were."""
    with exclusive(), evaluating(module), same_random_numbers(tensors), quiet():
        yield
