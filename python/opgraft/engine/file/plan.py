"""An engine file with its manifest, and all that can be checked about them without a GPU."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path

from opgraft.engine.file.manifest import BackendName, Manifest, manifest_path, read_manifest
from opgraft.errors import FileError
from opgraft.onnx_model.io import loading
from opgraft.support import files

SUFFIXES = (".engine", ".plan", ".trt")

# The magic, the size and the builder's version. NVIDIA does not document this header, so nothing
# that TensorRT could load is refused on its word alone.
_HEADER = struct.Struct("<4s12xQ4B")
_FIRST_TENSORRT_MAJOR = 8  # TensorRT-RTX counts from 1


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
    return start[1:] == b"trt" or (path.suffix.lower() in SUFFIXES and start[:1] != b"\x08")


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
        files.protect_found(lambda: [source, *loading.referred_to(source)])
    return plan


def _read_plan(path: Path) -> PlanFile:
    data, manifest = path.read_bytes(), read_manifest(path)
    magic, size, *numbers = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size, b"\0"))
    if manifest is None:
        if magic[1:] != b"trt":
            raise FileError(f"{path} is not a TensorRT engine; `opgraft build` makes one from ONNX")
        if len(data) < _HEADER.size:
            raise FileError(f"the engine {path} is truncated; copy or build it again")
        backend: BackendName = "tensorrt" if numbers[0] >= _FIRST_TENSORRT_MAJOR else "rtx"
        plan = PlanFile(path, data, None, ".".join(map(str, numbers)), backend, size)
        if backend == "rtx" and (error := plan.truncation()):
            raise error
        return plan

    plan = PlanFile(
        path, data, manifest, manifest.versions.builder, manifest.backend, manifest.plan.bytes
    )
    if hashlib.sha256(data).hexdigest() == manifest.plan.sha256:
        return plan
    # A whole plan that is merely shorter than the manifest's states its own size.
    if size != len(data) and (error := plan.truncation()):
        raise error
    raise FileError(
        f"the manifest {manifest_path(path)} belongs to another plan than {path}, or the plan is "
        "damaged; rebuild the engine, or delete the manifest to run the plan without it"
    )


def write_plan(path: files.PathLike, data: bytes | memoryview, manifest: Manifest) -> None:
    # The manifest goes first. Were the process killed in between, the hash would give it away,
    # whereas a new plan with no manifest would look like any plain one.
    with files.writing(manifest_path(path), path) as (manifest_file, plan_file):
        manifest_file.write(manifest.encode())
        plan_file.write(data)
