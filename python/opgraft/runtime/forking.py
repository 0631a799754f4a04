"""What a forked child does with models. It inherits their memory, but none of their threads."""

import ctypes
import os
import weakref
from typing import Protocol

from opgraft.errors import OpgraftError


class Inherited(Protocol):
    def after_fork(self) -> None: ...


_watched: "weakref.WeakSet[Inherited]" = weakref.WeakSet()


def watch(inherited: Inherited) -> None:
    _watched.add(inherited)


def never_destroy(inherited: object) -> None:
    """A runtime's destructor would wait for threads that the child lacks, even as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def no_gpu() -> OpgraftError:
    return OpgraftError(
        "CUDA does not work in a process that was forked after its parent used the GPU; start the "
        "workers with multiprocessing's 'spawn' or 'forkserver'"
    )


def _tell_all() -> None:
    for inherited in list(_watched):
        inherited.after_fork()


os.register_at_fork(after_in_child=_tell_all)
