"""Lets a loaded model outlive what happens to its process: Ctrl-C, and a fork.

Python handles a signal only on its main thread, between its own instructions. So inside
`interruptible()` a run moves to a second thread, and the main one is free to tell it to stop.
"""

import contextlib
import contextvars
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from opgraft.support.libraries import import_ort

Result = TypeVar("Result")

# ONNX Runtime stops between nodes. A node that takes longer than this is left running.
_GRACE_SECONDS = 0.5
# The system may hand the signal to another thread, which does not end the main one's wait.
_POLL_SECONDS = 0.1


class _Job:
    def __init__(self) -> None:
        self.running = self.stopped = False
        self.options: Any = None
        # A bare lock, since a signal can leave the locks inside an event or a future held.
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def stop(self) -> None:
        self.stopped = True
        if self.options is not None:
            self.options.terminate = True


class _ThisThread(threading.local):
    worker: futures.ThreadPoolExecutor | None = None  # on the main thread
    job: _Job | None = None  # on the worker


_here = _ThisThread()
_abandoned: list[_Job] = []
_watched: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Make the runs inside stop at Ctrl-C. Each then costs two switches between threads."""
    if _here.worker or threading.current_thread() is not threading.main_thread():
        yield
        return
    _here.worker = worker = futures.ThreadPoolExecutor(1, "opgraft")
    try:
        yield
    finally:
        _here.worker = None
        worker.shutdown(wait=not is_still_running())


def _work(job: _Job, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    _here.job, job.running = job, True
    try:
        if job.stopped:
            raise futures.CancelledError
        return function(*arguments)
    finally:
        job.running = False
        job.unfinished.release()


def call(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that runs models, so that Ctrl-C stops it if that was asked for."""
    if (worker := _here.worker) is None:
        return function(*arguments)
    job = _Job()
    try:
        future = worker.submit(contextvars.copy_context().run, _work, job, function, arguments)
        while not job.unfinished.acquire(timeout=_POLL_SECONDS):
            pass
    except BaseException:
        # The signal may come while the job is being submitted, so only the job knows its state.
        job.stop()
        _abandoned[:] = [*(other for other in _abandoned if other.running), job]
        if job.running:
            job.unfinished.acquire(timeout=_GRACE_SECONDS)
        raise
    return future.result()


def run_options() -> Any:
    """Return the `RunOptions` through which this thread's run is stopped, or None."""
    if (job := _here.job) is None:
        return None
    if job.options is None:
        job.options = import_ort().RunOptions()
        if job.stopped:
            job.stop()
    return job.options


def is_stopped() -> bool:
    """Whether this thread's work has been interrupted."""
    return _here.job is not None and _here.job.stopped


def is_still_running() -> bool:
    """Whether an interrupted run is still inside a node. Python would wait for it at exit."""
    return any(job.running for job in _abandoned)


def watch_forks(owner: object) -> None:
    """Call `owner.after_fork()` in every child process. No session survives a fork."""
    _watched.add(owner)


def never_destroy(inherited: object) -> None:
    """A runtime's destructor would wait for threads that the child lacks, even as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _after_fork() -> None:
    vars(_here).clear()
    _abandoned.clear()
    for owner in list(_watched):
        owner.after_fork()


os.register_at_fork(after_in_child=_after_fork)
