"""Reading ONNX files with clear errors."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from opgraft.errors import FileError, OpgraftError
from opgraft.onnx_model.io import external_data
from opgraft.onnx_model.metadata import conversion
from opgraft.onnx_model.passes import cleanup
from opgraft.operators import records
from opgraft.operators.base import nodes
from opgraft.support import files, protection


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
        return [folder / location for location in external_data.least_sizes(self.model)]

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
        external_data.load(self.model, self.path)
        return self.model


def _not_a_model(path: Path, start: bytes) -> FileError:
    if start[:1] == b"\x08":  # the IR version, which every writer puts first
        return FileError(f"{path} is a truncated or damaged ONNX model; copy or export it again")
    if start[:2] == b"PK" or start[:1] == b"\x80":
        hint = "it looks like a PyTorch checkpoint or an archive. `opgraft export` writes ONNX"
    elif start[4:8] == b"ORTM":
        hint = "it is in ONNX Runtime's own format. Give the .onnx file that it was made from"
    elif start[1:4] == b"trt":
        hint = "it is a TensorRT engine. Give the ONNX model that it was built from"
    else:
        hint = "give a .onnx file"
    return FileError(f"{path} is not an ONNX model; {hint}")


def parse_model(path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    with path.open("rb") as file:
        start = file.read(8)
        file.seek(0)
        try:
            if path.stat().st_size < 2**31:
                model.ParseFromString(file.read())
        except DecodeError:
            model.Clear()
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        raise _not_a_model(path, start)
    return model


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with every local function but ours inlined. With none, that is `model`."""
    return _inline(model, {(f.domain, f.name) for f in model.functions})


def _inline(model: onnx.ModelProto, wanted: set[tuple[str, str]]) -> onnx.ModelProto:
    if not (wanted := wanted - {(nodes.DOMAIN, op_type) for op_type in records()}):
        return model
    from onnx import inliner

    try:
        return inliner.inline_selected_functions(model, sorted(wanted))
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise OpgraftError(
            f"cannot inline the model's local functions: {error}; export it again"
        ) from error


def _functions_around_our_nodes(model: onnx.ModelProto) -> set[tuple[str, str]]:
    callers: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for function in model.functions:
        inner = (a.graphs or [a.g] for node in function.node for a in node.attribute)
        bodies = [body for graphs in inner for graph in graphs for body in nodes.graphs(graph)]
        for node in (*function.node, *(node for body in bodies for node in body.node)):
            callers.setdefault((node.domain, node.op_type), []).append(
                (function.domain, function.name)
            )
    found, waiting = set(), [key for key in callers if key[0] == nodes.DOMAIN]
    while waiting:
        if (key := waiting.pop()) not in found:
            found.add(key)
            waiting += callers.get(key, ())
    return found & {(function.domain, function.name) for function in model.functions}


def _beside_its_data(model: onnx.ModelProto, path: Path) -> Path:
    """A link to a model, such as `latest.onnx`, often leaves the data where the model really is."""
    names = external_data.least_sizes(model) if path.is_symlink() else {}
    return (
        path.resolve()
        if names and not any(os.path.lexists(path.parent / n) for n in names)
        else path
    )


def _protect_original(model: onnx.ModelProto, path: Path) -> None:
    from opgraft.onnx_model.io.saving import referred_to  # which reads models through this module

    if any(entry.key == conversion.SOURCE_KEY for entry in model.metadata_props):
        protection.protect_found(lambda: referred_to(path))


def read_model(model: files.PathLike | onnx.ModelProto) -> Source:
    """Return a checked copy of a model, in which every one of our nodes is in plain sight.

    Other people's local functions stay, unless they hold one of those.
    """
    path = None
    if isinstance(model, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
    else:
        path = files.check_readable(model, "model")
        proto = parse_model(path)
        path = _beside_its_data(proto, path)
        _protect_original(proto, path)
    cleanup.decode_names(proto)
    proto = _inline(proto, _functions_around_our_nodes(proto))
    source = Source(proto, path)
    for opset in proto.opset_import:
        if opset.domain == nodes.DOMAIN and opset.version > nodes.VERSION:
            raise FileError(
                f"{source.name} uses version {opset.version} of opgraft's operators, and this "
                f"release has version {nodes.VERSION}; upgrade opgraft"
            )
    for node in nodes.custom_nodes(proto):
        nodes.node_options(node)
    external_data.check_files(proto, path)
    cleanup.clear_placeholders(proto)
    cleanup.declare_output_types(proto)
    return source
