"""Tells loaded models that the process has forked, since their sessions do not survive that."""

import ctypes
import os
import weakref
from typing import Any

_watched: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch(owner: object) -> None:
    """Call `owner.after_fork()` in every child process."""
    _watched.add(owner)


def never_destroy(inherited: object) -> None:
    """A runtime's destructor would wait for threads that the child lacks, even as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _notify() -> None:
    for owner in list(_watched):
        owner.after_fork()


os.register_at_fork(after_in_child=_notify)
