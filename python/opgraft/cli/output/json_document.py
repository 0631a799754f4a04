"""With `--json`, standard output is one JSON document, whatever else is printed or goes wrong."""

import contextlib
import ctypes
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opgraft.cli.output.display import note, with_flags
from opgraft.errors import DependencyError, FileError, MissingFileError, OpgraftError

INTERRUPTED = 128 + signal.SIGINT
_USAGE = 2

report: dict[str, Any] = {}  # of the running command

_KINDS_OF_BUILT_INS = {
    FileNotFoundError: MissingFileError.kind,
    OSError: FileError.kind,
    ImportError: DependencyError.kind,
    MemoryError: "memory",
}


@dataclass(frozen=True)
class Failure:
    """The `error` of a JSON report. Scripts rely on `kind`; `message` is for people."""

    kind: str
    message: str


_CRASH = Failure(
    "crash",
    "the process was killed, or crashed in compiled code; see its exit status and standard error",
)


def _kind(error: BaseException | None) -> str | None:
    """An error of no particular kind has that of its cause."""
    if isinstance(error, OpgraftError):
        own = error.kind != OpgraftError.kind
        return error.kind if own else _kind(error.__cause__) or error.kind
    return next((kind for t, kind in _KINDS_OF_BUILT_INS.items() if isinstance(error, t)), None)


def of_error(error: BaseException) -> Failure:
    code = error.code if isinstance(error, SystemExit) else None
    if isinstance(error, KeyboardInterrupt) or code == INTERRUPTED:
        return Failure("interrupted", "the command was interrupted")
    # Typer shows a usage error, and exits while it is handling it.
    if code == _USAGE and (word := getattr(error.__context__, "format_message", None)):
        return Failure("usage", word())
    if isinstance(error, SystemExit):
        return Failure(OpgraftError.kind, f"the command stopped with {error!r}; see standard error")
    if isinstance(error, OpgraftError):
        message = with_flags(str(error))
    elif isinstance(error, MemoryError):
        message = "out of memory; use smaller inputs or shapes"
    elif isinstance(error, OSError):
        message = f"{error}; check the path and its permissions"
    else:
        message = (
            f"unexpected {type(error).__name__}: {error}\n"
            "Run it again with --debug, and report the traceback"
        )
    return Failure(_kind(error) or "unexpected", message)


def fail(failure: Failure) -> None:
    """Show a failure that does not stop the command. The first one goes into its report."""
    note(f"error: {failure.message}")
    report.setdefault("error", failure)


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = fields_of(value)
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return _jsonable(value.tolist())
    # JSON has no NaN or infinity.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _text(document: object) -> str:
    return json.dumps(_jsonable(document), indent=2, default=str)


@contextlib.contextmanager
def one_document(*, until_exit: bool) -> Iterator[None]:
    """Send all output to standard error, and print the report at the end.

    Native libraries and child processes write to the descriptor, so that is what moves. With
    `until_exit` it stays moved, for threads and exit handlers that print later.
    """
    stream, owner = sys.stdout, os.getpid()
    stream.flush()
    # A process that is killed can print nothing, so a shell waits to do that for it. In a session
    # of its own, signals for the whole group pass it by.
    command = ["/bin/sh", "-c", 'read -r _ || printf "%s\\n" "$0"', _text({"error": _CRASH})]
    shell = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    real = os.dup(1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            os.dup2(2, 1)
            yield
    finally:
        if not until_exit:
            stream.flush()
            ctypes.CDLL(None).fflush(None)
            os.dup2(real, 1)
        with contextlib.suppress(BrokenPipeError), os.fdopen(real, "w") as original:
            # The user's code may have forked a child that ends here too.
            if os.getpid() == owner:
                shell.communicate(b"\n")
                print(_text(report), file=original if until_exit else stream, flush=True)
