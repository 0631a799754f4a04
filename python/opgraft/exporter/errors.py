"""Hides what torch prints, and turns its long errors into a cause, a place and a remedy."""

import contextlib
import logging
import os
import re
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import onnx_ir as ir
import torch

from opgraft.errors import ArgumentError, FileError, MissingKernelError, OpgraftError

Frame = tuple[str, int | None]  # a file and a line

_NOISY = ("torch", "onnxscript", "onnx_ir")
_TOOLS = (*_NOISY, "sympy", "numpy")
_NOT_THE_MODEL = (
    *(f"{Path(torch.__file__).parents[1] / tool}{os.sep}" for tool in _TOOLS),
    f"{Path(__file__).parents[1]}{os.sep}",
    "<",
)

_USUAL_REMEDY = "rewrite that with plain tensor operations. `opgraft --debug` shows the traceback"
_REMEDIES = {
    r"data-dependent|DataDependent|Data-dependent": (
        "Python code there depends on a tensor's values; use torch.where or torch.cond for a "
        "branch, and tensors in place of .item(), int() or .tolist()"
    ),
    r"\.numpy\(\)|NumPy|numpy": "NumPy cannot be traced; use torch's own functions there",
    r"data pointer|data_ptr|fake impl|abstract impl|Meta kernel": (
        "compiled code cannot be traced; use torch's own functions, or register it with "
        "torch.library.custom_op and give it a fake kernel"
    ),
    r"[Mm]utat|assigned during export": (
        "a file holds no state; pass it in as an input, and return its new value"
    ),
    r"SymInt|SymFloat": "a dynamic size is not a Python number; compute with it, or make it fixed",
}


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
    """Hide the graphs and the advice that torch prints. Our errors summarise them."""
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
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # A log handler that is made meanwhile keeps this stream, so it must be unmuted later.
        muted = _Muted(sys.stderr)
        stack.callback(setattr, muted, "thread", None)
        stack.enter_context(contextlib.redirect_stderr(muted))
        yield


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def first_line(error: BaseException) -> str:
    """The deepest cause's first line is the one that matters."""
    error = _chain(error)[-1]
    lines = str(error).strip().splitlines() or [""]
    # TorchScript's errors begin with a traceback, and end with the cause.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return f"{type(error).__name__}: {line[:300].rstrip('. ')}"


def _printed(text: str) -> list[Frame]:
    return [(file, int(line)) for file, line in re.findall(r'File "([^"]+)", line (\d+)', text)]


def place(frames: Iterable[Frame]) -> str:
    """Name the innermost line of the user's own code, or else of the model's library."""
    standard = sysconfig.get_path("stdlib")
    places = [f" at {file}:{line}" for file, line in frames if not file.startswith(_NOT_THE_MODEL)]
    installed = [found for found in places if re.search("(site|dist)-packages", found)]
    own = [found for found in places if found not in installed and standard not in found]
    return (own or installed or [""])[-1]


def place_of(error: BaseException) -> str:
    """Look only below our own frames, since above them is the code that called `export`."""
    for link in reversed(_chain(error)):
        frames = [(f.filename, f.lineno) for f in traceback.extract_tb(link.__traceback__)]
        if found := place([*frames, *_printed(str(link))]):
            return found
    return ""


def summary(error: BaseException) -> str:
    """Return " at FILE:LINE (CAUSE)", to follow the words that say what failed."""
    return f"{place_of(error)} ({first_line(error)})"


def _place_in(program: torch.export.ExportedProgram | None, operator: str) -> str:
    """The operator that failed may be the inner form of the one that the user called."""
    wanted = operator.partition(".")[2].strip("_")[:10]
    for node in program.graph.nodes if program else ():
        called = getattr(node.target, "__name__", "").partition(".")[0].strip("_")[:10]
        if called == wanted and (found := place(_printed(node.meta.get("stack_trace") or ""))):
            return found
    return ""


def export_error(error: Exception, program: torch.export.ExportedProgram | None) -> OpgraftError:
    """Explain why PyTorch's exporter failed. `program` is the module's trace, if it has one."""
    if ours := [link for link in _chain(error) if isinstance(link, OpgraftError)]:
        return type(ours[0])(str(ours[0]))
    cause = re.sub(r" \(unhinted.*", "", first_line(error))
    if missing := re.search(r"No ONNX function found for <OpOverload\(op='([^']+)'", cause):
        return OpgraftError(
            f"the module uses {missing[1]}{_place_in(program, missing[1])}, an operator that ONNX "
            "lacks; compute it with other operators or outside the model, or give it a node with "
            "`translations` and `standard_forms`"
        )
    if type(error).__name__ == "TorchExportError":
        what = f"torch.export cannot trace the module{place_of(error)}"
    else:
        named = re.search(r"target=torch\.ops\.(\w+\.\w+)", " ".join(map(str, _chain(error))))
        what = "the module cannot be translated to ONNX"
        what += _place_in(program, named[1]) if named else ""
    known = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, first_line(error)))
    return OpgraftError(f"{what} ({cause}); {next(known, _USUAL_REMEDY)}")


@contextlib.contextmanager
def naming_unusual_types(traced: set[ir.DataType | None]) -> Iterator[None]:
    """ONNX Runtime lacks many operators in these types, and says so in its own terms."""
    try:
        yield
    except (ArgumentError, FileError):
        raise
    except OpgraftError as error:
        lacks_kernel = MissingKernelError in map(type, (error, error.__cause__))
        name = "bfloat16" if ir.DataType.BFLOAT16 in traced else "float64"
        if name == "float64" and not (lacks_kernel and ir.DataType.DOUBLE in traced):
            raise
        raise type(error)(
            f"{error}\nThe module computes in {name}, which runtimes support only in part; export "
            "module.float() on float32 inputs, with no torch.autocast and no casts to that type. "
            'precision="fp16" then gives half precision'
        ) from error
