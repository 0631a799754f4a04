"""Writes ONNX files whole or not at all."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper

from opgraft import files, protection
from opgraft.errors import ArgumentError, FileError
from opgraft.graph import data_files
from opgraft.graph.storage import Source, parse_model, stored_tensors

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


@contextlib.contextmanager
def sparing_what_is_read(path: files.PathLike) -> Iterator[None]:
    """Run the user's code, and refuse `path` as the model's destination if that code reads it."""
    files.check_writable(path)
    path = protection.real_path(Path(path))
    if not path.exists():
        yield
        return
    # Compiled readers, such as that of safetensors, cannot be watched.
    if path.suffix.lower() != ".onnx" and path.stat().st_size:
        try:
            parse_model(path)
        except FileError:
            raise ArgumentError(
                f"{path} is not an ONNX model and may be an input, such as the module's weights or "
                "code, which would be lost; choose another output"
            ) from None
    with files.job():
        with protection.protecting_what_is_opened():
            yield
        files.check_writable(path)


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
    data_path = data_files.new_name(path)
    try:
        if sum(len(tensor.raw_data) for tensor in stored_tensors(model)) >= EXTERNAL_FROM_BYTES:
            _move_weights_out(model, data_path)
        if check:
            check(Source(model, path))
        if keep_original_as:
            files.replace_input(path, model.SerializeToString(), keep_original_as)
        else:
            with data_files.removing_outdated(path):
                files.write_bytes(path, model.SerializeToString())
    except BaseException:
        # An interruption may come just after the model was named, and it then needs its weights.
        if data_path.exists() and data_path not in data_files.used_by(path):
            data_path.unlink()
        raise
