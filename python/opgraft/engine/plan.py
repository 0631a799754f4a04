"""An engine's two files: the plan, and the manifest that says what it is and where it came from."""

import hashlib
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_serializer, model_validator

from opgraft.engine.profiles import Profile, make_range
from opgraft.errors import FileError
from opgraft.onnx_model.analysis.precisions import Precision
from opgraft.onnx_model.io import storage
from opgraft.onnx_model.metadata import versioned
from opgraft.onnx_model.metadata.detector import Detections
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base.arrays import TYPE_CODES
from opgraft.support import files

_REBUILD = "rebuild the engine, or delete the manifest to run the plan without it"
_SUFFIXES = (".engine", ".plan", ".trt")

# The magic, the size and the builder's version. NVIDIA does not document this header, so nothing
# that TensorRT could load is refused on its word alone.
_HEADER = struct.Struct("<4s12xQ4B")
_FIRST_TENSORRT_MAJOR = 8  # TensorRT-RTX counts from 1

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
BackendName = Literal["tensorrt", "rtx"]
Float = Annotated[float, Field(strict=False)]  # which may be the text "inf"


def _file_name(name: object) -> str:
    """Unlike pydantic's own strings, a file's name need not be valid Unicode."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise ValueError("not a file name")
    return name


FileName = Annotated[str, PlainValidator(_file_name)]


class _Record(BaseModel):
    # Unknown keys are ignored, so that adding one needs no new format version.
    model_config = ConfigDict(strict=True, frozen=True, ser_json_inf_nan="constants")


class Tensor(_Record):
    name: str
    dtype: Annotated[str, Field(pattern=f"^(int8|{'|'.join(TYPE_CODES)})$")]
    shape: list[Annotated[int, Field(ge=0)] | str | None]
    decides_shapes: bool = False  # its profile holds values, not shapes

    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, np.dtype(self.dtype), tuple(self.shape))


class ShapeRange(_Record):
    min: list[int]
    opt: list[int]
    max: list[int]


class Node(_Record):
    name: str
    op_type: str
    implementation: Literal["plugin", "standard"]
    options: dict[str, int | Float | list[int] | list[Float]]


class PlanDigest(_Record):
    sha256: Digest
    bytes: int


class SourceModel(_Record):
    sha256: Digest
    path: FileName | None  # relative to the manifest


class Versions(_Record):
    opgraft: str
    builder: str
    parser: str
    cuda: str | None
    plugins: str | None


class Target(_Record):
    gpu: str | None  # None: TensorRT-RTX finishes compiling on the GPU that loads the engine
    capability: str | None
    hardware_compatible: bool
    version_compatible: bool


class Manifest(_Record):
    """The record of a build, which is stored beside its engine."""

    format_version: Literal[1, 2]  # 2 added the precisions int8 and fp8, and the size limits
    backend: BackendName  # which TensorRT built it
    plan: PlanDigest  # the engine file's digest and size
    source: SourceModel  # the ONNX model's digest and path
    precision: Precision  # of the model, such as "fp16"
    tf32: bool  # whether float32 products may round to 10 bits
    inputs: list[Tensor]  # the engine's inputs
    outputs: list[Tensor]  # the engine's outputs
    profiles: Annotated[list[dict[str, ShapeRange]], Field(min_length=1)]  # shapes per input
    nodes: list[Node]  # ours, each with its implementation: "plugin" or "standard"
    plugin_libraries: list[FileName]  # other people's, by file name
    versions: Versions  # of the software that built it
    target: Target  # the GPUs and TensorRT versions that it runs on
    size_limits: dict[str, Any] | None = None  # the model's, which may exclude sizes in a profile
    # Not strict, since JSON gives a list for its tuple.
    detections: Annotated[Detections | None, Field(strict=False)] = None  # its boxes and labels
    recipe: dict[str, Any] | None = None  # the build's options; if None, it is never up to date
    renamed_outputs: dict[str, str] | None = None  # the model's name for an output of the engine

    @model_validator(mode="after")
    def _check_profiles(self) -> "Manifest":
        for profile in self.shape_profiles():
            if profile.keys() != {tensor.name for tensor in self.inputs}:
                raise ValueError("a profile does not list the inputs")
        return self

    @model_serializer(mode="wrap")
    def _drop_unused_keys(self, serialize: Callable[[Any], Any]) -> Any:
        document = serialize(self)
        if self.format_version == 1:
            document.pop("size_limits", None)
        for key in ("detections", "recipe", "renamed_outputs"):
            if getattr(self, key) is None:
                document.pop(key, None)
        return document

    def encode(self) -> bytes:
        """Return the file's content. json, unlike pydantic, can write any file name."""
        # JSON has no infinity, and other programs read manifests too.
        document = json.loads(json.dumps(self.model_dump()), parse_constant=lambda c: str(float(c)))
        return json.dumps(document, indent=2).encode() + b"\n"

    def limits(self, name: str = "the manifest") -> Limits:
        return Limits.from_json(self.size_limits, name)

    def shape_profiles(self) -> list[Profile]:
        return [
            {name: make_range(name, [r.min, r.opt, r.max]) for name, r in profile.items()}
            for profile in self.profiles
        ]

    @property
    def uses_plugins(self) -> bool:
        return any(node.implementation == "plugin" for node in self.nodes)


def manifest_path(engine: files.PathLike) -> Path:
    return Path(f"{Path(engine)}.json")


def parse_manifest(data: bytes, name: str) -> Manifest:
    manifest = versioned.parse(Manifest, data, f"the manifest {name}", _REBUILD)
    manifest.limits(f"the manifest {name}")
    return manifest


@dataclass(frozen=True)
class PlanFile:
    path: Path
    data: bytes
    manifest: Manifest | None
    version: str
    backend: BackendName
    declared_bytes: int

    def truncation(self) -> FileError | None:
        if len(self.data) >= self.declared_bytes:
            return None
        return FileError(
            f"the engine {self.path} is truncated: it has {len(self.data)} of "
            f"{self.declared_bytes} bytes; copy or build it again"
        )


def is_engine(path: Path) -> bool:
    """Go by content where it is clear, and by name otherwise."""
    with path.open("rb") as file:
        start = file.read(4)
    return start[1:] == b"trt" or (path.suffix.lower() in _SUFFIXES and start[:1] != b"\x08")


def read_plan(path: files.PathLike) -> PlanFile:
    path = files.check_readable(path, "engine")
    try:
        plan = _read_plan(path)
    except FileError:
        # A build may be between naming the manifest and naming the plan.
        with files.locked(files.real_path(path).parent):
            plan = _read_plan(path)
    if plan.manifest and plan.manifest.source.path:
        source = files.real_path(path).parent / plan.manifest.source.path
        files.protect_found(lambda: [source, *storage.referred_to(source)])
    return plan


def _read_plan(path: Path) -> PlanFile:
    data, beside = path.read_bytes(), manifest_path(path)
    magic, size, *numbers = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size, b"\0"))
    if not beside.exists():
        if magic[1:] != b"trt":
            raise FileError(f"{path} is not a TensorRT engine; `opgraft build` makes one from ONNX")
        if len(data) < _HEADER.size:
            raise FileError(f"the engine {path} is truncated; copy or build it again")
        backend: BackendName = "tensorrt" if numbers[0] >= _FIRST_TENSORRT_MAJOR else "rtx"
        plan = PlanFile(path, data, None, ".".join(map(str, numbers)), backend, size)
        if backend == "rtx" and (error := plan.truncation()):
            raise error
        return plan

    found = parse_manifest(files.check_readable(beside, "manifest").read_bytes(), str(beside))
    plan = PlanFile(path, data, found, found.versions.builder, found.backend, found.plan.bytes)
    if hashlib.sha256(data).hexdigest() == found.plan.sha256:
        return plan
    # A whole plan that is merely shorter than the manifest's states its own size.
    if size != len(data) and (error := plan.truncation()):
        raise error
    raise FileError(
        f"the manifest {beside} belongs to another plan than {path}, or the plan is damaged; "
        f"{_REBUILD}"
    )


def write_plan(path: files.PathLike, data: bytes | memoryview, manifest: Manifest) -> None:
    # The manifest goes first. Were the process killed in between, the hash would give it away,
    # whereas a new plan with no manifest would look like any plain one.
    with files.writing(manifest_path(path), path) as (manifest_file, plan_file):
        manifest_file.write(manifest.encode())
        plan_file.write(data)
