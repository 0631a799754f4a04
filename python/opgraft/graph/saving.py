"""Writes ONNX files whole or not at all."""

import re
import secrets
from collections.abc import Callable
from pathlib import Path

import onnx
from onnx import external_data_helper

from opgraft import files
from opgraft.errors import FileError
from opgraft.graph.storage import Source, parse_model, stored_tensors

# Protobuf cannot write 2 GiB. The margin is for the graph itself.
EXTERNAL_FROM_BYTES = 2**31 - 2**27

_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096


def _own_data_files(path: Path) -> list[Path]:
    """Return the data files that an earlier `save_model` wrote for the model now at `path`."""
    ours = re.compile(re.escape(path.name) + r"\.[0-9a-f]{8}\.data")
    if not path.is_file() or not any(ours.fullmatch(p.name) for p in path.parent.iterdir()):
        return []
    try:
        return [p for p in Source(parse_model(path), path).data_files() if ours.fullmatch(p.name)]
    except FileError:
        return []


def _move_weights_out(model: onnx.ModelProto, path: Path) -> None:
    with files.writing(path) as (file,):
        for tensor in stored_tensors(model):
            if len(data := tensor.raw_data) >= _SMALLEST_EXTERNAL:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                external_data_helper.set_external_data(tensor, path.name, file.tell(), len(data))
                file.write(data)
                tensor.ClearField("raw_data")


def save_model(
    model: onnx.ModelProto, path: files.PathLike, check: Callable[[Source], object] | None = None
) -> None:
    """Write a model with its weights loaded. If `check` raises, an earlier file stays as it was.

    Large weights move out of `model` into a file with a new name, so that the earlier model keeps
    its own weights until the moment it is replaced.
    """
    path = Path(path)
    files.check_writable(path)
    outdated = _own_data_files(path)
    data_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    try:
        if sum(len(tensor.raw_data) for tensor in stored_tensors(model)) >= EXTERNAL_FROM_BYTES:
            _move_weights_out(model, data_path)
        if check:
            check(Source(model, path))
        files.write_bytes(path, model.SerializeToString())
    except BaseException:
        data_path.unlink(missing_ok=True)
        raise
    for old in outdated:
        old.unlink(missing_ok=True)
