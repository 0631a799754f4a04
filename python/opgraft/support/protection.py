"""The rule that no output replaces an input.

A job remembers every file that `files.check_readable` passes, and `files.writing` refuses them all.
So a writer never lists its inputs, and cannot leave one out.
"""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, this leaves a loop of links for the next system call to report."""
    return Path(os.path.realpath(path))


def identity(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None for no file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def same_file(a: Path, b: Path) -> bool:
    return real_path(a) == real_path(b) or identity(a) == (identity(b) or ())


class _Job:
    def __init__(self) -> None:
        self.written: set[Path] = set()
        self.searches: list[Callable[[], Iterable[Path]]] = []
        self._inputs: dict[Path | tuple[int, int] | None, Path] = {}

    def add(self, path: Path) -> None:
        if (real := real_path(path)) not in self.written:
            self._inputs.setdefault(real, path)
            self._inputs[identity(path) or real] = path

    def input_at(self, path: Path) -> Path | None:
        if (found := identity(path)) is None:
            return None
        while self.searches:
            for referred in self.searches.pop()():
                self.add(referred)
        # Compare again, because the inode of a deleted file is soon reused.
        candidates = self._inputs.get(real_path(path)), self._inputs.get(found)
        return next((known for known in candidates if known and same_file(known, path)), None)


_current: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


@contextlib.contextmanager
def job() -> Iterator[None]:
    """Forbid overwriting any file that is read inside. A nested job is part of the outer one."""
    token = _current.set(_current.get() or _Job())
    try:
        yield
    finally:
        _current.reset(token)


def protect(*paths: str | os.PathLike[str]) -> None:
    """Count files among the job's inputs although it may never open them."""
    if current := _current.get():
        for path in paths:
            current.add(Path(path))


def protect_found(search: Callable[[], Iterable[Path]]) -> None:
    """Protect files that are costly to list. `search` runs only if a file is to be replaced."""
    if current := _current.get():
        current.searches.append(search)


def note_written(path: Path) -> None:
    """A file that the job wrote is not an input, even if the job reads it back."""
    if current := _current.get():
        current.written.add(real_path(path))


def input_at(path: Path) -> Path | None:
    """Return the input that writing or deleting `path` would destroy."""
    current = _current.get()
    return current.input_at(path) if current else None
