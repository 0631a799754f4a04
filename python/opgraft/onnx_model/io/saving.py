"""Writes ONNX files whole or not at all."""

import itertools
import os
import re
import secrets
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from opgraft.errors import OpgraftWarning
from opgraft.onnx_model.io import external_data, serde
from opgraft.onnx_model.io.external_data import FileTensor
from opgraft.onnx_model.io.loading import used_by
from opgraft.support import files

# Protobuf cannot write 2 GiB. The margin is for the graph itself.
EXTERNAL_FROM_BYTES = 2**31 - 2**27

_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096


def weight_bytes(model: ir.Model) -> int:
    tensors = external_data.stored_tensors(model)
    return sum(tensor.nbytes for tensor in tensors if tensor.dtype != ir.DataType.STRING)


def _data_path(model: Path) -> Path:
    """Return a new name, so that an earlier model keeps its weights until it is replaced."""
    name = os.fsencode(model.name).decode(errors="replace")  # ONNX stores names as UTF-8
    return model.with_name(f"{name}.{secrets.token_hex(4)}.data")


def _move_weights_out(model: ir.Model, path: Path, data_path: Path) -> None:
    """Write the weights one at a time, and make the model refer to them."""

    def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING or tensor.nbytes < _SMALLEST_EXTERNAL:
            return tensor.in_memory() if isinstance(tensor, FileTensor) else tensor
        file.write(bytes(-file.tell() % _ALIGNMENT))
        place = data_path.name, file.tell(), file.write(tensor.tobytes())
        shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
        return FileTensor(ir.ExternalTensor(*place, tensor.dtype, shape=shape, name=name), path)

    with files.writing(data_path) as (file,):
        external_data.replace_tensors(model, moved)


def _earlier_weights(path: Path) -> list[Path]:
    """Return the data files that `save_model` wrote for the model that is now at `path`."""
    ours = re.compile(r".+\.[0-9a-f]{8}\.data")
    if not (path.is_file() and any(ours.fullmatch(other.name) for other in path.parent.iterdir())):
        return []
    return [data for data in used_by(path) if ours.fullmatch(data.name)]


def place_for_original(source: files.PathLike | None, path: files.PathLike) -> Path | None:
    """Check a conversion's destination. If it is the source, return where to keep the original.

    That is a free name beside the source, from where its external weights are still found.
    """
    path = files.as_path(path, "output")
    if source is None or not files.same_file(Path(source), path):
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
    model: ir.Model,
    path: files.PathLike,
    check: Callable[[ir.Model], object] | None = None,
    *,
    keep_original_as: Path | None = None,
) -> None:
    """Write a model with all its weights. Above 2 GB they go into a data file beside it.

    `check` gets the model as it will be stored. If it raises, an earlier file stays as it was.
    `keep_original_as` is the answer of `place_for_original`. The data file of a replaced model is
    never deleted, because a copy of that model, anywhere, may still use it.
    """
    path = Path(path)
    (files.check_place if keep_original_as else files.check_writable)(path)
    model, data_path = serde.copy(model), _data_path(path)
    model.meta[serde.PATH] = path
    earlier = [] if keep_original_as else _earlier_weights(path)
    try:
        if weight_bytes(model) >= EXTERNAL_FROM_BYTES:
            _move_weights_out(model, path, data_path)
        else:
            external_data.load_weights(model)
        if check:
            check(serde.copy(model))
        content = serde.to_proto(model).SerializeToString()
        if keep_original_as:
            files.replace_input(path, content, keep_original_as)
        else:
            files.write_bytes(path, content)
    except BaseException:
        # An interruption may come just after the model was named, and it then needs its weights.
        if data_path.exists() and data_path not in used_by(path):
            data_path.unlink()
        raise
    for data in earlier:
        warnings.warn(
            f"{data} holds the weights of the model that was replaced. It was kept, since a copy "
            "of that model may use it; delete it if none does",
            OpgraftWarning,
            stacklevel=2,
        )
