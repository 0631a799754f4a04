"""`opgraft.build`: one path from ONNX to an engine for TensorRT 10.16, 11 and TensorRT-RTX."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opgraft import _native
from opgraft.engine import plan, profiles
from opgraft.engine.backend import LOG, REMEDIES, TURING, Backend, choose_builder, has_plugins
from opgraft.engine.building import compiling, failures, parsing
from opgraft.engine.building.compiling import BuildRequest, Progress, Settings
from opgraft.engine.plan import Manifest, manifest_path
from opgraft.errors import ArgumentError, FileError, warn
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io import storage
from opgraft.onnx_model.metadata.detector import read_detections
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.passes.cpu import undo_cpu_passes
from opgraft.operators.base import nodes
from opgraft.support import files, gpu
from opgraft.support.libraries import Plugins, reinstall_advice, tensorrt_plugins
from opgraft.support.numbers import whole_number
from opgraft.support.version import VERSION

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])(?:I?B)?|B)")


def read_workspace(size: int | str | None) -> int | None:
    """Read bytes, or a size such as "2G". Text with no unit is refused: trtexec means MiB by it."""
    if size is None:
        return None
    count: object = size
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size.strip().upper())):
            raise ArgumentError(
                f"cannot read the workspace {size!r:.80}; give a size with its unit, such as 512M "
                "or 2G"
            )
        count = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    if (count := whole_number("workspace", count)) <= 0:
        raise ArgumentError(f"workspace must be a positive number of bytes, got {size}")
    return count


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _recipe(request: BuildRequest) -> dict[str, Any]:
    """Return all that decides a plan, beyond the model, the versions and the GPU."""
    return {
        "version": 1,
        **dataclasses.asdict(request.settings),
        "shapes": [{name: str(span) for name, span in p.items()} for p in request.profiles],
        "plugin_sha256": [_sha256(library) for library in request.libraries],
        "timing_cache": request.timing_cache and ascii(request.timing_cache.name)[1:-1],
        "onnx": onnx.__version__,  # whose definitions of operators the workarounds use
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
    }


def _up_to_date(engine: Path, digest: str, facts: Mapping[str, Any]) -> Manifest | None:
    """Return the manifest of an intact engine that was built from this model, with these facts."""
    # Not `read_plan`, which would make the files inputs that this job may not replace.
    with contextlib.suppress(OSError, FileError):
        found = plan.parse_manifest(manifest_path(engine).read_bytes(), str(engine))
        is_same = all(getattr(found, key) == value for key, value in facts.items())
        if is_same and found.source.sha256 == digest and _sha256(engine) == found.plan.sha256:
            return found
    return None


def _versions(backend: Backend, with_plugins: bool) -> plan.Versions:
    # With no driver, the CUDA version is the one that the builder's package is made for.
    packages = {major: f"{backend.trt.__name__}_cu{major}" for major in ("13", "12")}
    made_for = (n for n in packages if any(importlib.metadata.distributions(name=packages[n])))
    built = _native.TENSORRT_HEADERS_VERSION.split(",")
    major = backend.version.partition(".")[0]
    headers = next((version for version in built if version.startswith(f"{major}.")), built[0])
    return plan.Versions(
        opgraft=VERSION,
        builder=backend.version,
        parser=backend.version,  # it ships inside the builder's package
        cuda=gpu.driver().cuda_version or next(made_for, None),
        plugins=f"{VERSION} for TensorRT {headers}" if with_plugins else None,
    )


def _target(backend: Backend, settings: Settings) -> plan.Target:
    card = gpu.driver().gpus[0] if backend.name == "tensorrt" or settings.turing else None
    return plan.Target(
        gpu=card.name if card else None,
        capability=card.capability if card else None,
        hardware_compatible=settings.hardware_compatible or card is None,
        version_compatible=settings.version_compatible,
    )


def _choose_backend(
    name: str, model: ir.Model, settings: Settings, libraries: Sequence[Path]
) -> tuple[Backend, list[Path]]:
    """Return the builder, and our plugin library if it is used. Adjust the settings to them."""
    cards, has_ours = gpu.driver().gpus, bool(nodes.custom_nodes(model))
    is_turing = bool(cards) and cards[0].capability == TURING
    lacks_plugins = name != "rtx" and bool(cards) and not has_plugins()
    op_types = {node.op_type for node in model.graph.all_nodes()}
    needs_full = libraries or settings.version_compatible or op_types & set(failures.RTX_LACKS)
    backend = choose_builder(name, has_ours and lacks_plugins and not (needs_full or is_turing))
    if backend.name == "rtx" and (libraries or settings.version_compatible):
        lack = "takes no plugin libraries" if libraries else "has no version-compatible mode"
        raise ArgumentError(f'TensorRT-RTX {lack}; use `backend="tensorrt"`')
    if reason := backend.unsupported_card():
        warn(f"this engine will run only on other cards: {reason}; {REMEDIES['tensorrt']}")
    for library in libraries:
        backend.load_library(library)
    if backend.name == "rtx":
        settings.turing, settings.capturable = is_turing and not settings.hardware_compatible, True
    settings.allow_standard |= lacks_plugins and name == "auto"
    ours = parsing.load_our_plugins(backend, model, settings.allow_standard)
    if lacks_plugins and has_ours and not ours:
        warn(
            "this machine has a GPU, but opgraft was built without plugins for its TensorRT, so "
            f"the engine gets the slower standard forms; {reinstall_advice(plugins=True)}"
        )
    return backend, ours


@files.job()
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
) -> Manifest:
    """Build a strongly typed engine, write it with its manifest, and return the manifest.

    The work is skipped if the engine is intact, and its manifest shows the same model, options,
    plugin libraries, versions and GPU.

    Args:
        onnx_path: an ONNX file, or a model in memory.
        engine_path: the engine file to write. Its manifest goes beside it.
        shapes: `{name: (min, opt, max)}` for each dynamic input, a list of such profiles, or
            text as for `--shape`. A detector takes one image of up to 4096 a side by default. An
            input with a default becomes a constant unless named here.
        backend: "tensorrt", "rtx", or "auto" for the better one that can build the model.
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
    if optimization_level is not None:
        optimization_level = whole_number("optimization_level", optimization_level)
        if not 0 <= optimization_level <= 5:
            raise ArgumentError(f"optimization_level must be from 0 to 5, got {optimization_level}")
    settings = Settings(
        workspace=read_workspace(workspace),
        optimization_level=optimization_level,
        tf32=bool(tf32),
        hardware_compatible=bool(hardware_compatible),
        version_compatible=bool(version_compatible),
        layer_details=bool(layer_details),
        allow_standard=bool(allow_standard),
    )
    wanted = profiles.read_profiles(shapes)
    model = storage.load_model(onnx_path)
    libraries = tensorrt_plugins(plugins)
    cache = Path(timing_cache) if timing_cache else None
    files.check_outputs(engine_path, manifest_path(engine_path), *filter(None, [cache]))
    engine, digest = Path(engine_path), storage.digest(model)
    limits, examples = read_limits(model, storage.name_of(model)), tensors.example_shapes(model)

    undo_cpu_passes(model)
    renamed = parsing.declare(model, wanted)
    inputs, outputs = tensors.input_specs(model), tensors.output_specs(model)
    detections = read_detections(model.metadata_props, [spec.name for spec in outputs])
    default = profiles.default_profile(model, detections, limits)
    wanted = [default | profile for profile in wanted]
    profiles.check_names({name for profile in wanted for name in profile}, inputs)
    if any(spec.shape is None for spec in inputs):
        profiles.complete_profile(wanted[0], inputs, examples)  # raises, and suggests a shape
    profiles.check_limits(limits, wanted, inputs)

    chosen, ours = _choose_backend(backend, model, settings, libraries)
    if cache and chosen.name == "rtx":
        cache = None
        warn("TensorRT-RTX times nothing while it builds, so the timing cache is left as it is")
    parsing.resolve_functions(model, chosen, bool(libraries))
    precision = precisions.precision(model)
    shape_errors = profiles.find_shape_errors(model, wanted)
    advice = [*shape_errors, *filter(None, [failures.advise_on_nms(model)])]
    listed, loaded = parsing.prepare_our_nodes(model, bool(ours)), [*ours, *libraries]
    request = BuildRequest(chosen, settings, inputs, outputs, wanted, limits, listed, loaded, cache)
    facts: dict[str, Any] = {
        "backend": chosen.name,
        "precision": precision,
        "tf32": settings.tf32,
        "versions": _versions(chosen, bool(ours)),
        "target": _target(chosen, settings),
        "size_limits": limits.to_json() if limits else None,
        "detections": detections,
        "recipe": _recipe(request),
        "renamed_outputs": renamed or None,
    }
    # These may differ for one plan, since files can be moved and renamed.
    source = files.relative_to_file(storage.path_of(model), engine)
    names: dict[str, Any] = {
        "source": plan.SourceModel(sha256=digest, path=source),
        "plugin_libraries": [library.name for library in libraries],
    }
    must_build = force or (cache and not cache.is_file())  # only a build writes the cache
    if not must_build and (earlier := _up_to_date(engine, digest, facts)):
        if (record := earlier.model_copy(update=names)) != earlier:
            files.write_bytes(manifest_path(engine), record.encode())
        LOG.info("%s is up to date, so it was not built again", engine)
        if on_skip:
            on_skip()
    else:
        try:
            data, fields, timed_config = compiling.compile_model(request, model, progress)
        except failures.BuildError as error:
            raise failures.BuildError("\n".join([str(error), *advice])) from None
        hashed = plan.PlanDigest(sha256=hashlib.sha256(data).hexdigest(), bytes=len(data))
        record = Manifest(format_version=2, plan=hashed, **(fields | facts | names))
        plan.write_plan(engine, data, record)
        if cache:
            compiling.save_timing_cache(timed_config, cache)
    for error_text in shape_errors:
        warn(f"{error_text}. The engine will fail or be wrong at that size; narrow the profile")
    return record
