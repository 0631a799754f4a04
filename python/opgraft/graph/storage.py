"""Reading ONNX files with clear errors."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from opgraft import files
from opgraft.errors import FileError
from opgraft.graph import nodes
from opgraft.moved import earlier_names
from opgraft.operators import records


@dataclass(frozen=True)
class Source:
    """A model whose external weights, if any, are still in their files beside `path`."""

    model: onnx.ModelProto
    path: Path | None = None

    @property
    def name(self) -> str:
        return str(self.path or "the model")

    def data_files(self) -> list[Path]:
        folder = self.path.parent if self.path else Path()
        return [folder / location for location in _external_sizes(self.model)]

    def digest(self) -> str:
        """Return the SHA-256 of the model, followed by its external data."""
        digest = hashlib.sha256(b"" if self.path else self.model.SerializeToString())
        for path in [*([self.path] if self.path else []), *self.data_files()]:
            with path.open("rb") as file:
                while block := file.read(1 << 24):
                    digest.update(block)
        return digest.hexdigest()

    def with_weights(self) -> onnx.ModelProto:
        """Load the external weights into `model`, and return it."""
        folder = self.path.parent if self.path else Path()
        try:
            external_data_helper.load_external_data_for_model(self.model, str(folder))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise FileError(f"cannot load the external data of {self.name}: {error}") from error
        return self.model


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in nodes.graphs(model.graph):
        yield from graph.initializer
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def _external_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """Return the least size of each external file."""
    sizes: dict[str, int] = {}
    for tensor in filter(external_data_helper.uses_external_data, stored_tensors(model)):
        entry = {pair.key: pair.value for pair in tensor.external_data}
        end = sum(int(entry[key]) for key in ("offset", "length") if entry.get(key, "").isdecimal())
        location = entry.get("location", "")
        sizes[location] = max(sizes.get(location, 0), end)
    return sizes


def _check_external_data(source: Source) -> None:
    for path, size in zip(source.data_files(), _external_sizes(source.model).values(), strict=True):
        if not path.exists():
            raise FileError(
                f"{source.name} keeps its weights in the external data file {path}, which is "
                "missing; copy it together with the model"
            )
        if files.check_readable(path, "external data").stat().st_size < size:
            raise FileError(f"the external data file {path} is truncated; copy it again")


def _not_a_model(path: Path, start: bytes) -> FileError:
    if start[:1] == b"\x08":  # the IR version, which every writer puts first
        return FileError(f"{path} is a truncated or damaged ONNX model; copy or export it again")
    if start[:2] == b"PK" or start[:1] == b"\x80":
        hint = "it looks like a PyTorch checkpoint or an archive. `opgraft export` writes ONNX"
    elif start[1:4] == b"trt":
        hint = "it is a TensorRT engine. Give the ONNX model that it was built from"
    else:
        hint = "give a .onnx file"
    return FileError(f"{path} is not an ONNX model; {hint}")


def parse_model(path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(0)
        try:
            if path.stat().st_size < 2**31:
                model.ParseFromString(file.read())
        except DecodeError:
            model.Clear()
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        raise _not_a_model(path, start)
    return model


def _inline_other_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnx import inliner

    ours = [(nodes.DOMAIN, op_type) for op_type in records()]
    return inliner.inline_selected_functions(model, ours, exclude=True)


def read_model(model: files.PathLike | onnx.ModelProto) -> Source:
    """Return a checked copy of a model, in which every one of our nodes is in plain sight."""
    path = None
    if isinstance(model, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
    else:
        path = files.check_readable(model, "model")
        proto = parse_model(path)
    if any(f.domain != nodes.DOMAIN for f in proto.functions):
        proto = _inline_other_functions(proto)
    source = Source(proto, path)
    for opset in proto.opset_import:
        if opset.domain == nodes.DOMAIN and opset.version > nodes.VERSION:
            raise FileError(
                f"{source.name} uses version {opset.version} of opgraft's operators, and this "
                f"release has version {nodes.VERSION}; upgrade opgraft"
            )
    for node in nodes.custom_nodes(proto):
        nodes.node_options(node)
    _check_external_data(source)
    return source


if not TYPE_CHECKING:  # which would then accept any name
    __getattr__ = earlier_names(__name__)
