"""`opgraft.build`: one path from ONNX to an engine for TensorRT 10.16, 11 and TensorRT-RTX."""

import hashlib
import importlib.metadata
import os
import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx

import opgraft
from opgraft import _native, files, gpu
from opgraft.engine import manifest, parsing, profiles
from opgraft.engine import timing_cache as caches
from opgraft.engine.backend import REMEDIES, Backend, choose_builder, numpy_dtype, quote
from opgraft.engine.plan import write_plan
from opgraft.engine.progress import Progress, monitoring
from opgraft.engine.settings import Settings, add_profile
from opgraft.errors import ArgumentError, OpgraftError, OpgraftWarning
from opgraft.graph import storage, tensors
from opgraft.graph.limits import read_limits
from opgraft.graph.tensors import TensorSpec


def _describe(tensor: Any, specs: Sequence[TensorSpec], is_input: bool) -> manifest.Tensor:
    """Describe a network tensor, with the model's names for its dynamic dimensions."""
    spec = next(spec for spec in specs if spec.name == tensor.name)
    dtype = numpy_dtype(tensor.name, tensor.dtype)
    if dtype != spec.dtype:
        warnings.warn(
            f"{tensor.name!r} is {spec.dtype} in the model, and TensorRT makes it {dtype}",
            OpgraftWarning,
            stacklevel=2,
        )
    extents = list(tensor.shape)
    declared = (
        spec.shape if spec.shape and len(spec.shape) == len(extents) else [None] * len(extents)
    )
    return manifest.Tensor(
        name=tensor.name,
        dtype=dtype.name,
        shape=[
            extent if extent >= 0 else name if isinstance(name, str) else None
            for extent, name in zip(extents, declared, strict=True)
        ],
        decides_shapes=is_input and tensor.is_shape_tensor,
    )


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


def _compile(
    backend: Backend, builder: Any, network: Any, config: Any, progress: Progress | None
) -> memoryview:
    with backend.errors() as errors, monitoring(backend.trt, config, progress):
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        memory = re.search("workspace|memory", " ".join(errors), re.IGNORECASE)
        remedy = (
            "raise --workspace or lower the maximum shapes"
            if memory
            else "check that the model works at the profile's min, opt and max shapes"
        )
        raise OpgraftError(f"{backend.title} could not build the engine{quote(errors)}; {remedy}")
    return memoryview(plan)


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
    sources = [source.path, *source.data_files()] if source.path else []
    files.check_writable(engine_path, *sources, *([timing_cache] if timing_cache else []))
    files.check_writable(manifest.manifest_path(engine_path), *sources)
    libraries = files.check_all_readable(plugins, "plugin library")

    model, examples = source.model, tensors.example_shapes(source.model)
    limits = read_limits(model, source.name)
    profiles.check_names(
        {name for profile in wanted for name in profile}, tensors.input_specs(model)
    )
    # A model given in memory is hashed before it is rewritten. A file is hashed during the build.
    digest = None if source.path else source.digest()
    parsing.fix_ranks(model, wanted[0])
    inputs, outputs, precision = (
        tensors.input_specs(model),
        tensors.output_specs(model),
        tensors.precision(model),
    )
    if any(spec.shape is None for spec in inputs):
        profiles.complete_profile(wanted[0], inputs, examples)  # raises, with the flag to add

    chosen = choose_builder(backend)
    if libraries and chosen.name == "rtx":
        raise ArgumentError("TensorRT-RTX takes no plugin libraries; use --backend tensorrt")
    if reason := chosen.unsupported_card():
        warnings.warn(
            f"this engine will run only on other cards: {reason}; {REMEDIES['tensorrt']}, and "
            "build with --backend tensorrt",
            OpgraftWarning,
            stacklevel=2,
        )
    if timing_cache and chosen.name == "rtx":
        timing_cache = None
        warnings.warn(
            "TensorRT-RTX times nothing while it builds, so the timing cache is left as it is",
            OpgraftWarning,
            stacklevel=2,
        )
    for library in libraries:
        chosen.load_library(library)
    builder = chosen.trt.Builder(chosen.logger)
    parsed = parsing.parse(chosen, builder, source, allow_standard)
    network = parsed.network
    described = [_describe(network.get_input(i), inputs, True) for i in range(network.num_inputs)]
    value_inputs = [tensor.name for tensor in described if tensor.decides_shapes]
    complete = [profiles.complete_profile(p, inputs, examples, value_inputs) for p in wanted]

    config = builder.create_builder_config()
    ours = [parsed.plugin_library] if parsed.plugin_library else []
    nvidia = parsed.parser.get_used_vc_plugin_libraries() if settings.version_compatible else []
    settings.apply(chosen, config, [*ours, *map(str, libraries), *nvidia])
    for profile in complete:
        add_profile(builder, config, profile, value_inputs)
    cache = caches.attach(config, Path(timing_cache)) if timing_cache else None
    with ThreadPoolExecutor(1) as background:
        hashing = background.submit(lambda: digest or source.digest())
        plan = _compile(chosen, builder, network, config, progress)

    folder = Path(engine_path).resolve().parent
    record = manifest.Manifest(
        format_version=manifest.FORMAT_VERSION,
        backend="rtx" if chosen.name == "rtx" else "tensorrt",
        plan=manifest.PlanDigest(sha256=hashlib.sha256(plan).hexdigest(), bytes=plan.nbytes),
        source=manifest.SourceModel(
            sha256=hashing.result(),
            path=os.path.relpath(source.path.parent.resolve() / source.path.name, folder)
            if source.path
            else None,
        ),
        precision=precision,
        tf32=settings.tf32,
        inputs=described,
        outputs=[
            _describe(network.get_output(i), outputs, False) for i in range(network.num_outputs)
        ],
        profiles=[
            {
                name: manifest.ShapeRange(min=list(r.min), opt=list(r.opt), max=list(r.max))
                for name, r in p.items()
            }
            for p in complete
        ],
        nodes=parsed.nodes,
        plugin_libraries=[library.name for library in libraries],
        versions=_versions(chosen, bool(ours)),
        target=_target(chosen, settings),
        size_limits=limits.to_json() if limits else None,
    )
    write_plan(engine_path, plan, record)
    if timing_cache and cache is not None:
        caches.save(config, Path(timing_cache))
    return record
