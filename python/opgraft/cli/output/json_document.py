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

from opgraft.cli.output.flags import with_flags
from opgraft.errors import DependencyError, FileError, MissingFileError, OpgraftError

INTERRUPTED = 128 + signal.SIGINT
_USAGE = 2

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


CRASH = Failure(
    "crash",
    "the process was killed, or crashed in compiled code; see its exit status and standard error",
)


def _kind(error: BaseException | None) -> str | None:
    """An error of no particular kind has that of its cause."""
    if isinstance(error, OpgraftError):
        own = error.kind != OpgraftError.kind
        return error.kind if own else _kind(error.__cause__) or error.kind
    return next((kind for t, kind in _KINDS_OF_BUILT_INS.items() if isinstance(error, t)), None)


def _of_exit(stop: SystemExit) -> Failure:
    if stop.code == INTERRUPTED:
        return of_error(KeyboardInterrupt())
    # Typer shows a usage error, and exits while it is handling it.
    if stop.code == _USAGE and (word := getattr(stop.__context__, "format_message", None)):
        return Failure("usage", word())
    return Failure(OpgraftError.kind, f"the command stopped with {stop!r}; see standard error")


def of_error(error: BaseException) -> Failure:
    if isinstance(error, SystemExit):
        return _of_exit(error)
    if isinstance(error, KeyboardInterrupt):
        return Failure("interrupted", "the command was interrupted")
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


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
        return _jsonable(value) if isinstance(value, list | float) else value
    # JSON has no NaN or infinity.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _text(document: object) -> str:
    return json.dumps(_jsonable(document), indent=2, default=str)


_documents: list[dict[str, Any]] = []  # that of the running command, if it has one


def print_json(report: object, failure: Failure | None = None) -> None:
    """Give the command's report. It is printed when the command ends."""
    document = _jsonable(report) | ({"error": failure} if failure else {})
    if _documents:
        _documents[-1].update(document)
    else:
        print(_text(document))


@contextlib.contextmanager
def _reporting_a_crash() -> Iterator[None]:
    """A process that is killed can print nothing, so a shell waits to do that for it."""
    command = ["/bin/sh", "-c", 'read -r _ || printf "%s\\n" "$0"', _text({"error": CRASH})]
    # In a session of its own, signals for the whole group pass it by.
    shell = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    owner = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner:
            shell.communicate(b"\n")


@contextlib.contextmanager
def one_document(*, until_exit: bool) -> Iterator[dict[str, Any]]:
    """Send all output to standard error, and print the yielded document at the end.

    Native libraries and child processes write to the descriptor, so that is what moves. With
    `until_exit` it stays moved, for threads and exit handlers that print later.
    """
    stream, owner = sys.stdout, os.getpid()
    stream.flush()
    real = os.dup(1)
    _documents.append(document := dict[str, Any]())
    try:
        with _reporting_a_crash(), contextlib.redirect_stdout(sys.stderr):
            os.dup2(2, 1)
            yield document
    finally:
        _documents.pop()
        if not until_exit:
            stream.flush()
            ctypes.CDLL(None).fflush(None)
            os.dup2(real, 1)
        # The user's code may have forked a child that ends here too.
        with contextlib.suppress(BrokenPipeError), os.fdopen(real, "w") as original:
            if os.getpid() == owner:
                print(_text(document), file=original if until_exit else stream, flush=True)
