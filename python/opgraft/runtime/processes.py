"""A pickled model refers to its large files, so it must notice when they have changed."""

import ctypes
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from opgraft.errors import FileError, OpgraftError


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


VERSION = 1

Stamps = dict[Path, tuple[int, int]]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def stamp(paths: Iterable[Path]) -> Stamps:
    return {path.resolve(): _stamp(path) for path in paths if path.exists()}


def check_unchanged(stamps: Stamps) -> None:
    for path, earlier in stamps.items():
        if not path.exists() or _stamp(path) != earlier:
            raise FileError(
                f"{path} has changed or gone since the model was loaded, and this copy of the "
                "model needs it; call opgraft.load in this process"
            )


def check_version(version: int) -> None:
    if version != VERSION:
        raise FileError("the model was pickled by another release of opgraft; load its file again")
