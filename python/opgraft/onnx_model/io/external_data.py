"""Weights that a model keeps in other files: finding them, checking them and reading them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import FileError, MissingFileError
from opgraft.operators.base.arrays import Array
from opgraft.support import files

Change = Callable[[ir.TensorProtocol], ir.TensorProtocol]


class FileTensor(ir.ExternalTensor):
    """A tensor in a data file, which is read each time that its values are needed.

    The base class refuses links, which model caches use, and keeps a file open for each tensor.
    """

    def __init__(self, stored: ir.ExternalTensor, model_path: Path | None) -> None:
        location = os.fsdecode(stored.location)
        if not location or "\0" in location:
            raise FileError(
                f"the model does not say where the weight {stored.name!r} is; export it again"
            )
        place = location, stored.offset, stored.length
        super().__init__(*place, stored.dtype, shape=stored.shape, name=stored.name or "")
        self.base_dir = model_path.parent if model_path else Path()
        self.model_path, self.file = model_path, Path(self.path)

    def real_file(self) -> Path:
        """Follow links, but only into the model's folder or the folder that the model links to.

        That is ONNX Runtime's rule. It keeps a stranger's model from reading any other file.
        """
        allowed = {Path(self.base_dir).resolve()}
        if self.model_path:
            allowed.add(self.model_path.resolve().parent)
        real = self.file.resolve()
        if allowed.isdisjoint(real.parents):
            raise FileError(
                f"the external data of {self.model_path or 'the model'} lies outside the model's "
                "folder, where ONNX allows no reading; copy the data beside the model, or make the "
                "model a link to the same folder"
            )
        return real

    def tobytes(self) -> bytes:
        real, wanted = self.real_file(), self.length or self.nbytes
        try:
            with real.open("rb") as file:
                file.seek(self.offset or 0)
                data = file.read(wanted)
        except (OSError, ValueError) as error:
            raise FileError(f"cannot load the external data {real}: {error}") from error
        if len(data) < max(wanted, self.nbytes):
            raise _truncated(real)
        return data

    def tofile(self, file: Any) -> None:
        file.write(self.tobytes())

    def in_memory(self) -> ir.TensorProtocol:
        data = np.frombuffer(self.tobytes(), np.uint8, self.nbytes)
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(data, self.dtype, shape=self.shape, name=self.name)
        values = data.view(self.dtype.numpy()).reshape(self.shape.numpy())
        return ir.Tensor(values, self.dtype, name=self.name)

    def numpy(self) -> Array:
        return self.in_memory().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)


def _truncated(file: Path) -> FileError:
    return FileError(f"the external data file {file} is truncated; copy it again")


def _replace_in_attributes(attributes: Any, change: Change) -> None:
    for name, attribute in list(attributes.items()):
        kind, held = attribute.type, attribute.value
        if held is None:  # it refers to an attribute of the function
            continue
        if kind == ir.AttributeType.TENSOR and (changed := change(held)) is not held:
            attributes[name] = ir.AttrTensor(name, changed)
        elif kind == ir.AttributeType.TENSORS:
            attributes[name] = ir.AttrTensors(name, [change(tensor) for tensor in held])
        elif kind in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            for graph in [held] if kind == ir.AttributeType.GRAPH else held:
                _replace_in_graph(graph, change)


def _replace_in_graph(graph: ir.Graph, change: Change) -> None:
    for weight in graph.initializers.values():
        if weight.const_value is not None:
            weight.const_value = change(weight.const_value)
    for node in graph:
        if node.attributes:
            _replace_in_attributes(node.attributes, change)


def replace_tensors(model: ir.Model, change: Change) -> None:
    """Apply `change` to every tensor of a model, in place and in the order of its file."""
    _replace_in_graph(model.graph, change)
    for function in model.functions.values():
        _replace_in_attributes(function.attributes, change)
        _replace_in_graph(function.graph, change)


def stored_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """Return the weights and the tensors in attributes, in the order of the model's file."""
    found = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace_tensors(model, note)
    return found


def file_tensors(model: ir.Model) -> list[FileTensor]:
    return [tensor for tensor in stored_tensors(model) if isinstance(tensor, FileTensor)]


def data_files(model: ir.Model) -> list[Path]:
    """Return the files that hold the model's external weights."""
    return list(dict.fromkeys(tensor.file for tensor in file_tensors(model)))


def check_files(model: ir.Model, name: str) -> None:
    """Refuse a model whose data files are missing or too short."""
    needed: dict[Path, int] = {}
    for tensor in file_tensors(model):
        end = (tensor.offset or 0) + (tensor.length or tensor.nbytes)
        needed[tensor.file] = max(needed.get(tensor.file, 0), end)
    for file, size in needed.items():
        if not file.exists():
            raise MissingFileError(
                f"{name} keeps its weights in the external data file {file}, which is missing; "
                "copy it together with the model"
            )
        if not size and file.is_file():
            files.protect(file)
        elif files.check_readable(file, "external data").stat().st_size < size:
            raise _truncated(file)
