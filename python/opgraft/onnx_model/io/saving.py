"""Writes ONNX files whole or not at all."""

import contextlib
import itertools
import mmap
import os
import re
import secrets
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from opgraft.errors import OpgraftError, OpgraftWarning
from opgraft.onnx_model.io.external_data import stored_tensors
from opgraft.onnx_model.io.loading import Source, parse_model
from opgraft.onnx_model.metadata import conversion
from opgraft.support import files, protection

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
            origin = conversion.read_origin(proto, str(current))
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


# Protobuf cannot write 2 GiB. The margin is for the graph itself.
EXTERNAL_FROM_BYTES = 2**31 - 2**27

_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096


def _move_weights_out(model: onnx.ModelProto, path: Path) -> None:
    with files.writing(path) as (file,):
        for tensor in stored_tensors(model):
            if len(data := tensor.raw_data) >= _SMALLEST_EXTERNAL:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                external_data_helper.set_external_data(tensor, path.name, file.tell(), len(data))
                file.write(data)
                tensor.ClearField("raw_data")


def place_for_original(source: files.PathLike | None, path: files.PathLike) -> Path | None:
    """Check a conversion's destination. If it is the source, return where to keep the original.

    That is a free name beside the source, from where its external weights are still found.
    """
    path = files.as_path(path, "output")
    if source is None or not protection.same_file(Path(source), path):
        files.check_writable(path)
        return None
    files.check_place(path)
    marks = itertools.chain(["original"], (f"original-{n}" for n in itertools.count(2)))
    model = Path(source)
    names = (model.with_name(f"{model.stem}.{mark}{model.suffix}") for mark in marks)
    kept = next(name for name in names if not os.path.lexists(name))
    files.check_writable(kept)
    return kept


def save_model(
    model: onnx.ModelProto,
    path: files.PathLike,
    check: Callable[[Source], object] | None = None,
    *,
    keep_original_as: Path | None = None,
) -> None:
    """Write a model with its weights loaded. If `check` raises, an earlier file stays as it was.

    Large weights move out of `model` into a file with a new name, so that the earlier model keeps
    its own weights until the moment it is replaced. `keep_original_as` is the answer of
    `place_for_original`.
    """
    path = Path(path)
    (files.check_place if keep_original_as else files.check_writable)(path)
    data_path = new_name(path)
    try:
        if sum(len(tensor.raw_data) for tensor in stored_tensors(model)) >= EXTERNAL_FROM_BYTES:
            _move_weights_out(model, data_path)
        if check:
            check(Source(model, path))
        if keep_original_as:
            files.replace_input(path, model.SerializeToString(), keep_original_as)
        else:
            with removing_outdated(path):
                files.write_bytes(path, model.SerializeToString())
    except BaseException:
        # An interruption may come just after the model was named, and it then needs its weights.
        if data_path.exists() and data_path not in used_by(path):
            data_path.unlink()
        raise
