"""The files that a model refers to: naming them, finding them, and removing unused ones."""

import contextlib
import itertools
import mmap
import os
import re
import secrets
import warnings
from collections.abc import Iterator
from pathlib import Path

from opgraft import files, protection
from opgraft.errors import OpgraftError, OpgraftWarning
from opgraft.graph import provenance
from opgraft.graph.storage import Source, parse_model

MOST_FILES_SEARCHED = 20_000

# The forms that `onnx.save` writes besides the binary one, which starts with this byte.
_TEXT_SUFFIXES = (".json", ".onnxjson", ".onnxtxt", ".pbtxt", ".prototxt", ".textproto", ".txtpb")
_BINARY_START = b"\x08"


def _stem(model: Path) -> str:
    return os.fsencode(model.name).decode(errors="replace")  # ONNX stores names as UTF-8


def new_name(model: Path) -> Path:
    return model.with_name(f"{_stem(model)}.{secrets.token_hex(4)}.data")


def used_by(model: Path) -> list[Path]:
    """Return a model's data files, or none if it is no model."""
    try:
        return Source(parse_model(model), model).data_files() if model.is_file() else []
    except (OpgraftError, OSError):
        return []


def referred_to(model: Path) -> list[Path]:
    """Return a model's data files, the original that it was converted from, and so on back."""
    found: list[Path] = []
    seen, current = set[Path](), model
    with contextlib.suppress(OpgraftError, OSError):
        while (real := protection.real_path(current)) not in seen and real.is_file():
            seen.add(real)
            proto = parse_model(real)
            # The data of a linked model may lie beside the link or beside its target.
            found += [*Source(proto, current).data_files(), *Source(proto, real).data_files()]
            origin = provenance.read_origin(proto, str(current))
            current = (origin and origin.find(current)) or current
            found.append(current)
    return found


def _mentions(other: Path, data: Path) -> bool:
    if other.is_symlink() and protection.same_file(other, data):
        return True
    if not other.is_file() or other == data:
        return False
    if data.parent in other.parent.parents and other.with_name(data.name).is_file():
        return False  # it has its own copy, or a link that is looked at in its turn
    with other.open("rb") as file:
        start = file.read(1)
        if not start or (start != _BINARY_START and other.suffix not in _TEXT_SUFFIXES):
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(".".join(data.name.split(".")[-2:]).encode()) >= 0


def _neighbours(folder: Path) -> Iterator[Path]:
    """A model's data lies in its own folder or below, and links to it may lie in any."""

    def fail(error: OSError) -> None:
        raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        yield from (Path(parent, name) for name in names)
    for above in folder.parents:
        yield from above.glob("*.onnx")


def _remove_if_unused(data: Path) -> None:
    data = protection.real_path(data.parent) / data.name
    try:
        if data.is_symlink() or protection.input_at(data) or files.is_write_protected(data):
            return
        others = _neighbours(data.parent)
        if any(_mentions(other, data) for other in itertools.islice(others, MOST_FILES_SEARCHED)):
            return
        if next(others, None) is None:
            return data.unlink()
        doubt = "its folder holds too many files to search"
    except FileNotFoundError:
        if not data.exists():
            return
        doubt = "its folder is being changed"
    except OSError as error:
        doubt = f"{error.filename}: {error.strerror}"
    warnings.warn(
        f"kept {data}, the replaced model's weights, since another model may use them ({doubt}); "
        "delete the file if none does",
        OpgraftWarning,
        stacklevel=2,
    )


@contextlib.contextmanager
def removing_outdated(model: Path, *, any_stem: bool = False) -> Iterator[None]:
    """Once `model` is replaced, remove the data files that `new_name` named for it earlier.

    `any_stem` is for a copy, whose data files were named after the model that it was copied from.
    """
    ours = re.compile((".+" if any_stem else re.escape(_stem(model))) + r"\.[0-9a-f]{8}\.data")
    if not model.is_file() or not any(ours.fullmatch(p.name) for p in model.parent.iterdir()):
        yield
        return
    with files.locked(model.parent):
        # A second hard link is a second model, which may be anywhere.
        earlier = used_by(model) if model.stat().st_nlink == 1 else []
        yield
        for data in earlier:
            if ours.fullmatch(data.name) and data.parent == model.parent:
                _remove_if_unused(data)
