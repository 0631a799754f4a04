"""Weights that a model keeps in other files: finding them, checking them and reading them."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import external_data_helper

from opgraft.errors import FileError, MissingFileError
from opgraft.support import files, protection


class _Place(NamedTuple):
    location: str
    offset: int
    length: int | None


def _in_sparse(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[onnx.TensorProto]:
    for sparse in tensors:
        yield from (sparse.values, sparse.indices)


def _in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        match attribute.type:
            case onnx.AttributeProto.TENSOR if attribute.HasField("t"):
                yield attribute.t
            case onnx.AttributeProto.TENSORS:
                yield from attribute.tensors
            case onnx.AttributeProto.SPARSE_TENSOR | onnx.AttributeProto.SPARSE_TENSORS:
                yield from _in_sparse(attribute.sparse_tensors or [attribute.sparse_tensor])
            case onnx.AttributeProto.GRAPH | onnx.AttributeProto.GRAPHS:
                for graph in attribute.graphs or [attribute.g]:
                    yield from _in_graph(graph)


def _in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from _in_sparse(graph.sparse_initializer)
    yield from _in_attributes(a for node in graph.node for a in node.attribute)


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        yield from _in_attributes(a for node in function.node for a in node.attribute)


def _external(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, _Place]]:
    for tensor in filter(external_data_helper.uses_external_data, stored_tensors(model)):
        entry = {pair.key: os.fsdecode(pair.value) for pair in tensor.external_data}
        location, offset, length = (
            entry.get("location"),
            entry.get("offset") or "0",
            entry.get("length"),
        )
        if not location or "\0" in location or not f"{offset}{length or ''}".isdecimal():
            raise FileError(
                f"the model does not say where the weight {tensor.name!r} is ({entry!r:.200}); "
                "export it again"
            )
        yield tensor, _Place(location, int(offset), int(length) if length else None)


def least_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """Return the least size of each external file, by the name that the model has for it."""
    sizes: dict[str, int] = {}
    for tensor, (location, offset, length) in _external(model):
        end = offset + (min(math.prod(tensor.dims), 1) if length is None else length)
        sizes[location] = max(sizes.get(location, 0), end)
    return sizes


def _folder(path: Path | None) -> Path:
    return path.parent if path else Path()


def check_files(model: onnx.ModelProto, path: Path | None) -> None:
    for location, size in least_sizes(model).items():
        file = _folder(path) / location
        if not file.exists():
            raise MissingFileError(
                f"{path or 'the model'} keeps its weights in the external data file {file}, which "
                "is missing; copy it together with the model"
            )
        if not size and file.is_file():
            protection.protect(file)
        elif files.check_readable(file, "external data").stat().st_size < size:
            raise FileError(f"the external data file {file} is truncated; copy it again")


def _real_files(model: onnx.ModelProto, path: Path | None) -> dict[str, Path | None]:
    """Follow links. A file is None if it lies outside both the model's folder and its real one.

    That is ONNX Runtime's rule. It admits a cache in which the model and its data are both links,
    and keeps a stranger's model from taking in any other file of this machine.
    """
    homes = {_folder(path).resolve(), *([path.resolve().parent] if path else [])}
    real = {name: (_folder(path) / name).resolve() for name in least_sizes(model)}
    return {name: file if homes & set(file.parents) else None for name, file in real.items()}


def outside(name: object) -> FileError:
    return FileError(
        f"the external data of {name} lies outside the model's folder, where ONNX allows no "
        "reading; copy the data beside the model, or make the model a link to the same folder"
    )


def _length(tensor: onnx.TensorProto) -> int:
    import onnx_ir

    return -(-math.prod(tensor.dims) * onnx_ir.DataType(tensor.data_type).bitwidth // 8)


def load(model: onnx.ModelProto, path: Path | None) -> None:
    """Read the weights into the model. onnx's own reader refuses links and names not in UTF-8."""
    real = _real_files(model, path)
    for tensor, (location, offset, length) in _external(model):
        if (real_file := real[location]) is None:
            raise outside(path or "the model")
        try:
            with real_file.open("rb") as file:
                file.seek(offset)
                wanted = length or _length(tensor)
                data = file.read(wanted)
        except (OSError, ValueError, TypeError) as error:
            raise FileError(f"cannot load the external data {real_file}: {error}") from error
        if len(data) < wanted:
            raise FileError(f"the external data file {real_file} is truncated; copy it again")
        tensor.raw_data = data
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


@contextlib.contextmanager
def links_followed(model: onnx.ModelProto, path: Path | None) -> Iterator[Path]:
    """Yield a folder that really holds the data. Meanwhile the model's locations start from it."""
    folder, real = _folder(path).resolve(), _real_files(model, path)
    found = {name: file for name, file in real.items() if file}
    if len(found) < len(real) or all(folder in file.parents for file in found.values()):
        yield folder
        return
    folder = Path(os.path.commonpath([file.parent for file in found.values()]))
    entries = [
        (pair, pair.value)
        for tensor, _ in _external(model)
        for pair in tensor.external_data
        if pair.key == "location"
    ]
    try:
        for pair, name in entries:
            pair.value = str(found[name].relative_to(folder))
        yield folder
    finally:
        for pair, name in entries:
            pair.value = name
