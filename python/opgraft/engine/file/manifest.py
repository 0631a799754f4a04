"""The JSON file beside an engine that says what it is and where it came from."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from opgraft.engine.profiles import Profile, Range, make_range
from opgraft.errors import FileError
from opgraft.onnx_model.analysis.precisions import Precision
from opgraft.onnx_model.metadata import versioned
from opgraft.onnx_model.metadata.detector import Detections
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base.arrays import TYPE_CODES
from opgraft.support import files

FORMAT_VERSION: Literal[2] = 2
MAX_BYTES = 16 << 20

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
BackendName = Literal["tensorrt", "rtx"]
Implementation = Literal["plugin", "standard"]


def _known_dtype(name: str) -> str:
    if name not in (*TYPE_CODES, "int8"):
        raise ValueError("not a tensor type")
    return name


def _file_name(name: object) -> str:
    """Unlike pydantic's own strings, a file's name need not be valid Unicode."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise ValueError("not a file name")
    return name


FileName = Annotated[str, PlainValidator(_file_name)]


def _parse_infinities(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_parse_infinities, value))
    return float(value) if value in ("inf", "-inf", "nan") else value


def _spell_infinities(value: Any) -> Any:
    """JSON has no infinity, and other programs read manifests too."""
    if isinstance(value, dict):
        return {key: _spell_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_spell_infinities, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class _Record(BaseModel):
    # Unknown keys are ignored, so that adding one needs no new format version.
    model_config = ConfigDict(strict=True, frozen=True, ser_json_inf_nan="constants")


class Tensor(_Record):
    name: str
    dtype: Annotated[str, AfterValidator(_known_dtype)]
    shape: list[Annotated[int, Field(ge=0)] | str | None]
    decides_shapes: bool = False  # its profile holds values, not shapes

    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, np.dtype(self.dtype), tuple(self.shape))


class ShapeRange(_Record):
    min: list[int]
    opt: list[int]
    max: list[int]

    @classmethod
    def of(cls, shapes: Range) -> "ShapeRange":
        return cls(min=list(shapes.min), opt=list(shapes.opt), max=list(shapes.max))


class Node(_Record):
    name: str
    op_type: str
    implementation: Implementation
    options: dict[
        str, Annotated[int | float | list[int] | list[float], BeforeValidator(_parse_infinities)]
    ]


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
    def _drop_unused_keys(self, serialize: SerializerFunctionWrapHandler) -> Any:
        document = serialize(self)
        if self.format_version == 1:
            document.pop("size_limits", None)
        for key in ("detections", "recipe", "renamed_outputs"):
            if getattr(self, key) is None:
                document.pop(key, None)
        return document

    def encode(self) -> bytes:
        """Return the file's content. json, unlike pydantic, can write any file name."""
        return json.dumps(_spell_infinities(self.model_dump()), indent=2).encode() + b"\n"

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
    remedy = "rebuild the engine, or delete the manifest to run the plan without it"
    manifest = versioned.parse(Manifest, data, f"the manifest {name}", remedy)
    manifest.limits(f"the manifest {name}")
    return manifest


def read_manifest(engine: files.PathLike) -> Manifest | None:
    path = manifest_path(engine)
    if not path.exists():
        return None
    if files.check_readable(path, "manifest").stat().st_size > MAX_BYTES:
        raise FileError(f"{path} is too large to be a manifest; move it away")
    return parse_manifest(path.read_bytes(), str(path))
