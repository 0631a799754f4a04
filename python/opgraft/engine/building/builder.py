"""`opgraft.build`: one path from ONNX to an engine for TensorRT 10.16, 11 and TensorRT-RTX."""

import dataclasses
import hashlib
import importlib.metadata
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from opgraft import _native
from opgraft.engine import profiles
from opgraft.engine.backend import LOG, REMEDIES, Backend, choose_builder
from opgraft.engine.building import interface, parsing, plugin_nodes
from opgraft.engine.building import settings as caches
from opgraft.engine.building.compiling import Built, Progress, Request, compile_model
from opgraft.engine.building.failures import BuildError
from opgraft.engine.building.settings import Settings, read_level, read_workspace
from opgraft.engine.file import manifest
from opgraft.engine.file.manifest import Manifest
from opgraft.engine.file.plan import write_plan
from opgraft.errors import ArgumentError, FileError, OpgraftWarning
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io import external_data, loading
from opgraft.onnx_model.metadata.detector import read_detections
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.support import files, gpu, protection
from opgraft.support.plugin_libraries import Plugins, tensorrt_plugins
from opgraft.support.version import VERSION

RECIPE_VERSION = 1


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def recipe(request: Request) -> dict[str, Any]:
    """Return all that decides a plan, beyond the model, the versions and the GPU."""
    ours = [Path(request.ours.plugin_library)] if request.ours.plugin_library else []
    return {
        "version": RECIPE_VERSION,
        **dataclasses.asdict(request.settings),
        "shapes": [{name: str(span) for name, span in p.items()} for p in request.profiles],
        "allow_standard": request.ours.allow_standard,
        "plugin_sha256": [_sha256(library) for library in (*ours, *request.libraries)],
        "timing_cache": request.timing_cache and ascii(request.timing_cache.name)[1:-1],
        "onnx": onnx.__version__,  # whose definitions of operators the mending uses
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
    }


def _intact(engine: Path) -> Manifest | None:
    """Not `read_plan`, which would make the files inputs that this job may not replace."""
    path = manifest.manifest_path(engine)
    try:
        if path.stat().st_size > manifest.MAX_BYTES:
            return None
        found = manifest.parse_manifest(path.read_bytes(), str(path))
        whole = engine.stat().st_size == found.plan.bytes and _sha256(engine) == found.plan.sha256
    except (OSError, FileError):
        return None
    return found if whole else None


def up_to_date(engine: Path, digest: str, facts: Mapping[str, Any]) -> Manifest | None:
    """Return the engine's manifest, if it shows the model with this digest, and these facts."""
    found = _intact(engine)
    if found is None or found.source.sha256 != digest:
        return None
    return found if all(getattr(found, key) == value for key, value in facts.items()) else None


def _cuda_version(backend: Backend) -> str | None:
    """The driver's CUDA or, with no driver, the one that the builder's package is made for."""
    if version := gpu.driver().cuda_version:
        return version
    for major in ("13", "12"):
        package = f"{backend.trt.__name__}_cu{major}"
        if any(importlib.metadata.distributions(name=package)):
            return major
    return None


def _versions(backend: Backend, with_plugins: bool) -> manifest.Versions:
    return manifest.Versions(
        opgraft=VERSION,
        builder=backend.version,
        # The parser ships inside the builder's package and shares its version.
        parser=backend.version,
        cuda=_cuda_version(backend),
        plugins=f"{VERSION} for TensorRT {_native.TENSORRT_HEADERS_VERSION}"
        if with_plugins
        else None,
    )


def _target(backend: Backend, settings: Settings) -> manifest.Target:
    card = gpu.driver().gpus[0] if backend.name == "tensorrt" else None
    return manifest.Target(
        gpu=card.name if card else None,
        capability=card.capability if card else None,
        hardware_compatible=settings.hardware_compatible or card is None,
        version_compatible=settings.version_compatible,
    )


def _warn(message: str) -> None:
    warnings.warn(message, OpgraftWarning, stacklevel=4)


def _ready_backend(name: str, libraries: Sequence[Path]) -> Backend:
    backend = choose_builder(name)
    if libraries and backend.name == "rtx":
        raise ArgumentError("TensorRT-RTX takes no plugin libraries; use --backend tensorrt")
    if reason := backend.unsupported_card():
        _warn(
            f"this engine will run only on other cards: {reason}; {REMEDIES['tensorrt']}, and "
            "build with --backend tensorrt"
        )
    for library in libraries:
        backend.load_library(library)
    return backend


def _source_record(source: loading.Source, digest: str, engine: Path) -> manifest.SourceModel:
    path = source.path and source.path.parent.resolve() / source.path.name
    relative = os.path.relpath(path, engine.resolve().parent) if path else None
    return manifest.SourceModel(sha256=digest, path=relative)


def _compile(
    request: Request, source: loading.Source, impossible: Sequence[str], progress: Progress | None
) -> tuple[memoryview, Built]:
    try:
        with external_data.links_followed(source.model, source.path) as weights:
            beside_weights = source.path and weights / source.path.name
            return compile_model(request, replace(source, path=beside_weights), progress)
    except BuildError as error:
        raise BuildError("\n".join([str(error), *impossible])) from None


def _manifest(plan: memoryview, built: Built, **facts: Any) -> manifest.Manifest:
    digest = hashlib.sha256(plan).hexdigest()
    return manifest.Manifest(
        format_version=manifest.FORMAT_VERSION,
        plan=manifest.PlanDigest(sha256=digest, bytes=plan.nbytes),
        inputs=built.inputs,
        outputs=built.outputs,
        profiles=[
            {
                name: manifest.ShapeRange(min=list(r.min), opt=list(r.opt), max=list(r.max))
                for name, r in p.items()
            }
            for p in built.profiles
        ],
        nodes=built.nodes,
        **facts,
    )


@protection.job()
def build(
    onnx_path: files.PathLike | onnx.ModelProto,
    engine_path: files.PathLike,
    *,
    shapes: profiles.Shapes = None,
    backend: str = "auto",
    workspace: int | str | None = None,
    optimization_level: int | None = None,
    timing_cache: files.PathLike | None = None,
    tf32: bool = True,
    hardware_compatible: bool = False,
    version_compatible: bool = False,
    plugins: Plugins = (),
    allow_standard: bool = False,
    layer_details: bool = False,
    force: bool = False,
    progress: Progress | None = None,
    on_skip: Callable[[], None] | None = None,
) -> manifest.Manifest:
    """Build a strongly typed engine, write it with its manifest, and return the manifest.

    The work is skipped if the engine is intact, and its manifest shows the same model, options,
    plugin libraries, versions and GPU.

    Args:
        onnx_path: an ONNX file, or a model in memory.
        engine_path: the engine file to write. Its manifest goes beside it.
        shapes: `{name: (min, opt, max)}` for each dynamic input, a list of such profiles, or
            text as for `--shape`. An input with a default becomes a constant unless named here.
        backend: "tensorrt", "rtx", or "auto" for TensorRT where it can run.
        workspace: the most scratch memory that a layer may use, in bytes or such as "2G".
        optimization_level: from 0, the quickest build, to 5, the fastest engine.
        timing_cache: a file that makes later builds quicker. Processes may share it.
        tf32: let float32 convolutions and products round to 10 bits, as TensorRT does by default.
        hardware_compatible: run on every GPU from Ampere on.
        version_compatible: run on later TensorRT versions. The engine then holds host code.
        plugins: other people's TensorRT plugin libraries.
        allow_standard: on full TensorRT, accept a standard form in place of one of our plugins.
        layer_details: keep each layer's nodes, types and shapes, for `bench --layers`.
        force: build even if the engine is up to date.
        progress: called with (phase, steps done, steps in all).
        on_skip: called if the engine is up to date, and so is not built.
    """
    settings = Settings(
        read_workspace(workspace),
        read_level(optimization_level),
        bool(tf32),
        bool(hardware_compatible),
        bool(version_compatible),
        bool(layer_details),
    )
    wanted = profiles.read_profiles(shapes)
    source = loading.read_model(onnx_path)
    libraries = tensorrt_plugins(plugins)
    caching = [timing_cache] if timing_cache else []
    files.check_outputs(engine_path, manifest.manifest_path(engine_path), *caching)
    digest, limits = source.digest(), read_limits(source.model, source.name)

    examples = tensors.example_shapes(source.model)
    interface.declare(source.model, wanted)
    inputs, outputs = tensors.input_specs(source.model), tensors.output_specs(source.model)
    notes = {entry.key: entry.value for entry in source.model.metadata_props}
    detections = read_detections(notes, [spec.name for spec in outputs])
    profiles.check_names({name for profile in wanted for name in profile}, inputs)
    if any(spec.shape is None for spec in inputs):
        profiles.complete_profile(wanted[0], inputs, examples)  # raises, with the flag to add
    interface.enforce(limits, wanted, inputs)

    chosen = _ready_backend(backend, libraries)
    if timing_cache and chosen.name == "rtx":
        timing_cache = None
        _warn("TensorRT-RTX times nothing while it builds, so the timing cache is left as it is")
    source = replace(source, model=plugin_nodes.resolve(source.model, chosen, bool(libraries)))
    precision = precisions.precision(source.model)
    impossible = interface.impossible(source, wanted)
    ours = parsing.prepare_our_nodes(chosen, source.model, allow_standard)
    cache = Path(timing_cache) if timing_cache else None
    request = Request(
        chosen, settings, inputs, outputs, wanted, examples, limits, ours, libraries, cache
    )
    engine = Path(engine_path)
    facts = {
        "backend": chosen.name,
        "precision": precision,
        "tf32": settings.tf32,
        "versions": _versions(chosen, bool(ours.plugin_library)),
        "target": _target(chosen, settings),
        "size_limits": limits.to_json() if limits else None,
        "detections": detections,
        "recipe": recipe(request),
    }
    # These may differ for one plan, since files can be moved and renamed.
    names = {
        "source": _source_record(source, digest, engine),
        "plugin_libraries": [library.name for library in libraries],
    }
    must_build = force or (cache and not cache.is_file())  # only a build writes the cache
    if earlier := None if must_build else up_to_date(engine, digest, facts):
        if (record := earlier.model_copy(update=names)) != earlier:
            files.write_bytes(manifest.manifest_path(engine), record.encode())
        LOG.info("%s is up to date, so it was not built again", engine)
        if on_skip:
            on_skip()
    else:
        plan, built = _compile(request, source, impossible, progress)
        write_plan(engine, plan, record := _manifest(plan, built, **facts, **names))
        if cache:
            caches.save(built.timed_config, cache)
    for fault in impossible:
        _warn(f"{fault}. The engine will fail or be wrong at that size; narrow the profile")
    return record
