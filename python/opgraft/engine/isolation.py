"""Runs a build in a forked process, because some graphs crash NVIDIA's builder."""

import faulthandler
import logging
import os
import resource
import signal
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

from opgraft.engine.backend import LOG
from opgraft.engine.progress import Progress

T = TypeVar("T")
Work = Callable[[Progress | None], tuple[memoryview, T]]


class CrashError(Exception):
    """The process ended without an answer. The message says how."""


class _Forwarder(logging.Handler):
    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(("log", record.getMessage()))


def _serve(work: Work[T], parent: Connection, printed: int) -> NoReturn:
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for descriptor in (1, 2):
            os.dup2(printed, descriptor)
        LOG.handlers, LOG.propagate = [_Forwarder(parent)], False
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: parent.send(("warning", message))
        try:
            plan, facts = work(lambda *step: parent.send(("progress", step)))
        except Exception as error:
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            parent.send(("error", error))
        else:
            parent.send(("done", (facts, plan.nbytes)))
            # A connection's own messages would take half a second for each 100 MB.
            with os.fdopen(parent.fileno(), "wb", closefd=False) as pipe:
                pipe.write(plan)
        status = 0
    finally:
        os._exit(status)


def _follow(child: Connection, progress: Progress | None) -> tuple[memoryview, object]:
    while True:
        kind, content = child.recv()
        if kind == "done":
            facts, size = content
            with os.fdopen(child.fileno(), "rb", closefd=False) as pipe:
                if len(plan := pipe.read(size)) < size:
                    raise EOFError
            return memoryview(plan), facts
        if kind == "error":
            LOG.debug("%s", content.__notes__.pop())
            raise content
        if kind == "warning":
            warnings.warn(content, stacklevel=2)
        elif kind == "log":
            LOG.debug("%s", content)
        elif progress:
            progress(*content)


def _end(process: int) -> str:
    """Stop the process if it still runs, and say how it ended."""
    try:
        os.kill(process, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    except (ProcessLookupError, ChildProcessError):  # a host that ignores SIGCHLD
        return "no status"
    return signal.Signals(-code).name if code < 0 else f"exit status {code}"


def isolated(work: Work[T], progress: Progress | None) -> tuple[memoryview, T]:
    """Return `work(progress)`, with its warnings and errors. What it prints goes to the log."""
    reader, writer = Pipe(duplex=False)
    with reader, writer, os.fdopen(os.memfd_create("build"), "rb") as printed:
        if not (process := os.fork()):
            reader.close()
            _serve(work, writer, printed.fileno())
        try:
            writer.close()
            return _follow(reader, progress)  # type: ignore[return-value]
        except EOFError:
            pass
        finally:
            ending = _end(process)
            if text := os.pread(printed.fileno(), 1 << 16, 0):
                LOG.debug("%s", text.decode(errors="replace"))
    raise CrashError(ending)
