"""Turns torch's errors, which can be many pages long, into a cause, a place and a remedy."""

import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

from opgraft.errors import OpgraftError

Frame = tuple[str, int | None]  # a file and a line

_TOOLS = ("torch", "sympy", "numpy", "onnxscript", "onnx_ir")
_NOT_THE_MODEL = (
    *(f"{Path(torch.__file__).parents[1] / tool}{os.sep}" for tool in _TOOLS),
    f"{Path(__file__).parents[1]}{os.sep}",
    "<",
)
_PRINTED_FRAME = re.compile(r'File "([^"]+)", line (\d+)')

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


def printed_frames(text: str) -> list[Frame]:
    return [(file, int(line)) for file, line in _PRINTED_FRAME.findall(text)]


def place(frames: Iterable[Frame]) -> str:
    """Name the innermost line of the user's own code, or else of the model's library."""
    standard, packages = sysconfig.get_path("stdlib"), ("site-packages", "dist-packages")
    installed, own = [], []
    for file, line in frames:
        if not file.startswith(_NOT_THE_MODEL):
            if any(folder in file for folder in packages):
                installed.append(f" at {file}:{line}")
            elif not file.startswith(standard):
                own.append(f" at {file}:{line}")
    return (own or installed or [""])[-1]


def place_of(error: BaseException) -> str:
    """Look only below our own frames, since above them is the code that called `export`."""
    for link in reversed(_chain(error)):
        frames = [(f.filename, f.lineno) for f in traceback.extract_tb(link.__traceback__)]
        if found := place([*frames, *printed_frames(str(link))]):
            return found
    return ""


def summary(error: BaseException) -> str:
    """Return " at FILE:LINE (CAUSE)", to follow the words that say what failed."""
    return f"{place_of(error)} ({first_line(error)})"


def _remedy(cause: str, otherwise: str) -> str:
    known = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, cause))
    return next(known, f"{otherwise}. `opgraft --debug` shows the traceback")


def tracing_error(error: BaseException) -> OpgraftError:
    if ours := [link for link in _chain(error) if isinstance(link, OpgraftError)]:
        return type(ours[0])(str(ours[0]))
    remedy = _remedy(first_line(error), "rewrite that code with plain tensor operations")
    cause = re.sub(r" \(unhinted.*", ")", summary(error))
    return OpgraftError(f"torch.export cannot trace the module{cause}; {remedy}")


def translation_error(
    error: BaseException, program: torch.export.ExportedProgram | None
) -> OpgraftError:
    if any(isinstance(link, OpgraftError) for link in _chain(error)):
        return tracing_error(error)  # it returns our own error unchanged
    cause = first_line(error)
    missing = re.search(r"No ONNX function found for <OpOverload\(op='([^']+)'", cause)
    named = missing or re.search(
        r"target=torch\.ops\.(\w+\.\w+)", " ".join(map(str, _chain(error)))
    )
    where = ""
    if named and program:
        # The operator that failed may be the inner form of the one that the user called.
        wanted = named[1].partition(".")[2].strip("_")
        for node in program.graph.nodes:
            called = getattr(node.target, "__name__", "").partition(".")[0].strip("_")
            if not where and called and called[:10] == wanted[:10]:
                where = place(printed_frames(node.meta.get("stack_trace") or ""))
    if missing:
        return OpgraftError(
            f"the module uses {missing[1]}{where}, an operator that ONNX lacks; compute it with "
            "other operators or outside the model, or give it a node with `translations` and "
            "`standard_forms`"
        )
    remedy = _remedy(cause, "compute that step with other operators")
    return OpgraftError(f"the module cannot be translated to ONNX{where} ({cause}); {remedy}")
