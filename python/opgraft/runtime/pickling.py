"""A pickled model refers to its large files, so it must notice when they have changed."""

from collections.abc import Iterable
from pathlib import Path

from opgraft.errors import FileError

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
