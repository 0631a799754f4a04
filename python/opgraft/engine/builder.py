"""`opgraft.build`: one path from ONNX to an engine for TensorRT 10.16, 11 and TensorRT-RTX."""

import hashlib
import importlib.metadata
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

import opgraft
from opgraft import _native, files, gpu
from opgraft.engine import foreign_nodes, interface, manifest, parsing, profile_ends, profiles
from opgraft.engine import timing_cache as caches
from opgraft.engine.backend import REMEDIES, Backend, choose_builder
from opgraft.engine.compiling import Request, compile_model
from opgraft.engine.plan import write_plan
from opgraft.engine.progress import Progress
from opgraft.engine.refusals import BuildError
from opgraft.engine.settings import Settings
from opgraft.errors import ArgumentError, OpgraftWarning
from opgraft.graph import external_data, precisions, storage, tensors
from opgraft.graph.limits import read_limits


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
        opgraft=opgraft.__version__,
        builder=backend.version,
        # The parser ships inside the builder's package and shares its version.
        parser=backend.version,
        cuda=_cuda_version(backend),
        plugins=f"{opgraft.__version__} for TensorRT {_native.TENSORRT_HEADERS_VERSION}"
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


@files.job()
def build(
    onnx_path: files.PathLike | onnx.ModelProto,
    engine_path: files.PathLike,
    *,
    shapes: profiles.Shapes = None,
    backend: str = "auto",
    workspace: int | None = None,
    optimization_level: int | None = None,
    timing_cache: files.PathLike | None = None,
    tf32: bool = True,
    hardware_compatible: bool = False,
    version_compatible: bool = False,
    plugins: Sequence[files.PathLike] = (),
    allow_standard: bool = False,
    progress: Progress | None = None,
) -> manifest.Manifest:
    """Build a strongly typed engine, write it with its manifest, and return the manifest.

    Args:
        shapes: `{name: (min, opt, max)}` for each dynamic input, or a list of such profiles.
            An input with a default value becomes a constant unless it is named here.
        backend: "tensorrt", "rtx", or "auto" for TensorRT where it can run.
        workspace: the most scratch memory that a layer may use, in bytes.
        optimization_level: from 0, the quickest build, to 5, the fastest engine.
        timing_cache: a file that makes later builds quicker. Processes may share it.
        tf32: let float32 convolutions and products round to 10 bits, as TensorRT does by default.
        hardware_compatible: run on every GPU from Ampere on.
        version_compatible: run on later TensorRT versions. The engine then holds host code.
        plugins: other people's plugin libraries.
        allow_standard: on full TensorRT, accept a standard form in place of one of our plugins.
        progress: called with (phase, steps done, steps in all).
    """
    settings = Settings(
        workspace,
        optimization_level,
        bool(tf32),
        bool(hardware_compatible),
        bool(version_compatible),
    )
    wanted = profiles.read_profiles(shapes)
    source = storage.read_model(onnx_path)
    libraries = files.check_all_readable(plugins, "plugin library")
    caching = [timing_cache] if timing_cache else []
    files.check_outputs(engine_path, manifest.manifest_path(engine_path), *caching)
    digest, limits = source.digest(), read_limits(source.model, source.name)

    examples = tensors.example_shapes(source.model)
    interface.declare(source.model, wanted)
    inputs, outputs = tensors.input_specs(source.model), tensors.output_specs(source.model)
    profiles.check_names({name for profile in wanted for name in profile}, inputs)
    if any(spec.shape is None for spec in inputs):
        profiles.complete_profile(wanted[0], inputs, examples)  # raises, with the flag to add
    profile_ends.enforce(limits, wanted, inputs)

    chosen = _ready_backend(backend, libraries)
    if timing_cache and chosen.name == "rtx":
        timing_cache = None
        _warn("TensorRT-RTX times nothing while it builds, so the timing cache is left as it is")
    source = replace(source, model=foreign_nodes.resolve(source.model, chosen, bool(libraries)))
    precision = precisions.precision(source.model)
    impossible = profile_ends.impossible(source, wanted)
    ours = parsing.prepare_our_nodes(chosen, source.model, allow_standard)
    cache = Path(timing_cache) if timing_cache else None
    request = Request(
        chosen, settings, inputs, outputs, wanted, examples, limits, ours, libraries, cache
    )
    try:
        with external_data.links_followed(source.model, source.path) as weights:
            beside_weights = source.path and weights / source.path.name
            plan, built = compile_model(request, replace(source, path=beside_weights), progress)
    except BuildError as error:
        raise BuildError("\n".join([str(error), *impossible])) from None
    for fault in impossible:
        _warn(f"{fault}. The engine will fail or be wrong at that size; narrow the profile")

    folder = Path(engine_path).resolve().parent
    record = manifest.Manifest(
        format_version=manifest.FORMAT_VERSION,
        backend="rtx" if chosen.name == "rtx" else "tensorrt",
        plan=manifest.PlanDigest(sha256=hashlib.sha256(plan).hexdigest(), bytes=plan.nbytes),
        source=manifest.SourceModel(
            sha256=digest,
            path=os.path.relpath(source.path.parent.resolve() / source.path.name, folder)
            if source.path
            else None,
        ),
        precision=precision,
        tf32=settings.tf32,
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
        plugin_libraries=[library.name for library in libraries],
        versions=_versions(chosen, bool(ours.plugin_library)),
        target=_target(chosen, settings),
        size_limits=limits.to_json() if limits else None,
    )
    write_plan(engine_path, plan, record)
    if cache:
        caches.save(built.timed_config, cache)
    return record
