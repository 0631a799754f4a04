"""Configures and runs TensorRT's builder. If it refuses a model, workarounds are tried."""

import contextlib
import faulthandler
import logging
import os
import resource
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import onnx_ir as ir

from opgraft.engine import workarounds
from opgraft.engine.backend import LOG, Backend
from opgraft.engine.building import failures, parsing
from opgraft.engine.plan import Node, ShapeRange
from opgraft.engine.profiles import Profile, complete_profile, profile_points
from opgraft.errors import ArgumentError, FileError
from opgraft.onnx_model import tensors
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.support import files, gpu

# Called with the phase, the steps done and the steps in all.
Progress = Callable[[str, int, int], None]


@contextlib.contextmanager
def _monitoring(trt: Any, config: Any, progress: Progress | None) -> Iterator[None]:
    """TensorRT swallows exceptions from its callbacks, so they are held and raised afterwards."""
    stopped_by: list[BaseException] = []
    totals: dict[str, int] = {}

    def report(phase: str, done: int) -> None:
        try:
            if progress and not stopped_by:
                progress(phase, done, totals.get(phase, done))
        except BaseException as error:
            stopped_by.append(error)

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            totals[phase] = steps
            report(phase, 0)

        def step_complete(self, phase: str, step: int) -> bool:
            report(phase, step + 1)
            return not stopped_by

        def phase_finish(self, phase: str) -> None:
            report(phase, totals.get(phase, 0))

    config.progress_monitor = Monitor()
    handles_ctrl_c = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if handles_ctrl_c:
        signal.signal(signal.SIGINT, lambda *_: stopped_by.append(KeyboardInterrupt()))
    try:
        yield
    finally:
        if handles_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if stopped_by:
        raise stopped_by[0]


@dataclass
class Settings:
    workspace: int | None
    optimization_level: int | None
    tf32: bool
    hardware_compatible: bool
    version_compatible: bool
    layer_details: bool
    allow_standard: bool
    turing: bool = False  # TensorRT-RTX leaves that architecture out unless it is named
    capturable: bool = False  # TensorRT-RTX may allocate in mid-run unless it is told not to


@dataclass(frozen=True)
class BuildRequest:
    backend: Backend
    settings: Settings
    inputs: Sequence[tensors.TensorSpec]
    outputs: Sequence[tensors.TensorSpec]
    profiles: Sequence[Profile]
    limits: Limits
    nodes: list[Node]  # ours, with the implementations that are intended
    libraries: Sequence[Path]  # all plugin libraries, ours first
    timing_cache: Path | None


class BuildResult(NamedTuple):
    plan: bytes | memoryview
    fields: dict[str, Any]  # those of the manifest that only the build can tell
    timed_config: Any  # holds the new timings, if there is a cache for them


def _read_cache(config: Any, path: Path, use: Callable[[Any], bool]) -> Any:
    """Return the file's timings, once `use` has accepted them."""
    with files.explaining_write_errors(path):
        cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if cache is None or not use(cache):
        raise FileError(
            f"{path} is not a timing cache for this TensorRT version and GPU; delete it or name "
            "another"
        )
    return cache


def save_timing_cache(config: Any, path: Path) -> None:
    """Merge this build's timings with what other builds have written meanwhile."""
    folder = files.real_path(path).parent
    with files.explaining_write_errors(path):
        folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder):
        merged = _read_cache(config, path, lambda c: c.combine(config.get_timing_cache(), False))
        files.write_bytes(path, memoryview(merged.serialize()))


def _configure(config: Any, request: BuildRequest, parser: Any) -> None:
    trt, settings = request.backend.trt, request.settings
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    (config.set_flag if settings.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if settings.layer_details:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if settings.turing:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    if settings.capturable:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    # So that a run needs memory for its own shapes, and not for the profile's largest.
    config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    # A TensorRT-RTX engine runs on every later GPU that it supports anyway.
    if settings.hardware_compatible and request.backend.name == "tensorrt":
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
    if settings.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        # Such an engine runs on its own embedded runtime, which has no other source of plugins.
        if libraries := [*map(str, request.libraries), *parser.get_used_vc_plugin_libraries()]:
            config.plugins_to_serialize = libraries


def _add_profile(builder: Any, config: Any, profile: Profile, value_inputs: list[str]) -> None:
    native = builder.create_optimization_profile()
    for name, shapes in profile.items():
        try:
            (native.set_shape_input if name in value_inputs else native.set_shape)(name, *shapes)
        except (ValueError, RuntimeError) as error:
            raise ArgumentError(
                f"TensorRT refused the range {shapes} of {name!r}: {error}"
            ) from error
    if config.add_optimization_profile(native) < 0:
        raise ArgumentError("TensorRT refused a shape profile; check its ranges against the model")


def _build(request: BuildRequest, model: ir.Model, progress: Progress | None) -> BuildResult:
    backend, settings = request.backend, request.settings
    builder = backend.trt.Builder(backend.logger)
    network, parser = parsing.parse(backend, builder, model)
    nodes = parsing.implementations(backend, network, model, request.nodes, settings.allow_standard)
    inputs = list(map(network.get_input, range(network.num_inputs)))
    value_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    examples = tensors.example_shapes(model)
    complete = [
        complete_profile(profile, request.inputs, examples, value_inputs, request.limits)
        for profile in request.profiles
    ]

    config = builder.create_builder_config()
    _configure(config, request, parser)
    for profile in complete:
        _add_profile(builder, config, profile, value_inputs)
    cache = None
    if path := request.timing_cache:  # whose writes are atomic, so this takes no lock
        cache = _read_cache(config, path, lambda timings: config.set_timing_cache(timings, False))
    with backend.errors() as errors, _monitoring(backend.trt, config, progress):
        plan = builder.build_serialized_network(network, config)
        if plan is None and any("REQUIRE_USER_ALLOCATION" in error for error in errors):
            errors.clear()  # this model cannot be a CUDA graph anyway
            config.clear_flag(backend.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise failures.explain_builder(backend, parser, network, model, list(errors))
    outputs = map(network.get_output, range(network.num_outputs))
    fields = {
        "inputs": [parsing.describe(tensor, request.inputs, True) for tensor in inputs],
        "outputs": [parsing.describe(tensor, request.outputs, False) for tensor in outputs],
        "profiles": [
            {n: ShapeRange(min=[*r.min], opt=[*r.opt], max=[*r.max]) for n, r in profile.items()}
            for profile in complete
        ],
        "nodes": nodes,
    }
    return BuildResult(memoryview(plan), fields, None if cache is None else config)


def _run_child(
    request: BuildRequest, model: ir.Model, parent: Connection, printed: int
) -> NoReturn:
    def forward(record: logging.LogRecord) -> bool:
        parent.send(("log", record.getMessage()))
        return False

    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for descriptor in (1, 2):
            os.dup2(printed, descriptor)
        LOG.addFilter(forward)
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: parent.send(("warning", message))
        try:
            with request.backend.showing_warnings():
                plan, fields, _ = _build(request, model, lambda *at: parent.send(("progress", at)))
        except Exception as error:
            LOG.debug("%s", traceback.format_exc())
            parent.send(("error", error))
        else:
            parent.send(("done", fields, len(plan)))
            # A connection's own messages would take half a second for each 100 MB.
            with os.fdopen(parent.fileno(), "wb", closefd=False) as pipe:
                pipe.write(plan)
    finally:
        os._exit(1)  # the status counts only if nothing was sent


def _read_child(child: Connection, progress: Progress | None) -> BuildResult:
    while True:
        match child.recv():
            case "done", fields, size:
                with os.fdopen(child.fileno(), "rb", closefd=False) as pipe:
                    if len(plan := pipe.read(size)) < size:
                        raise EOFError
                return BuildResult(plan, fields, None)
            case "error", error:
                raise error
            case "warning", warning:
                warnings.warn(warning, stacklevel=2)
            case "log", text:
                LOG.debug("%s", text)
            case "progress", position if progress:
                progress(*position)


def _stop_child(process: int) -> str:
    """Stop the process if it still runs, and say how it ended."""
    try:
        os.kill(process, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    except (ProcessLookupError, ChildProcessError):  # a host that ignores SIGCHLD
        return "no status"
    return signal.Signals(-code).name if code < 0 else f"exit status {code}"


def _build_safely(request: BuildRequest, model: ir.Model, progress: Progress | None) -> BuildResult:
    """Build in a child process where that is possible, so that a crash becomes an error."""
    # A forked process cannot use a GPU that its parent has found.
    if gpu.driver().gpus:
        with request.backend.showing_warnings():
            return _build(request, model, progress)
    reader, writer = Pipe(duplex=False)
    with reader, writer, os.fdopen(os.memfd_create("build"), "rb") as printed:
        if not (process := os.fork()):
            reader.close()
            _run_child(request, model, writer, printed.fileno())
        try:
            writer.close()
            return _read_child(reader, progress)
        except EOFError:
            pass
        finally:
            ending = _stop_child(process)
            if text := os.pread(printed.fileno(), 1 << 16, 0):
                LOG.debug("%s", text.decode(errors="replace"))
    raise failures.explain_crash(request.backend, ending)


def compile_model(request: BuildRequest, model: ir.Model, progress: Progress | None) -> BuildResult:
    """A model that builds as it is stays as it is, so that TensorRT's fused layers are used."""
    original = {node.op_type for node in model.graph.all_nodes()}
    points = profile_points(request.profiles, request.inputs)
    largest = [sizes for name, sizes in points if name.endswith("maximum")]
    workarounds.split_large_top_k(model, largest or [{}])
    expanded_types: list[str] = []
    is_rewritten = False
    while True:
        try:
            return _build_safely(request, model, progress)
        except failures.BuildError as error:
            LOG.debug("refused: %s", error)
            refusal = error
        # An error that names no operator is about shapes or memory, unless it is about types.
        changed = None if is_rewritten else workarounds.rewrite(model, not refusal.op_types)
        if changed is None:
            expanded, op_types = workarounds.expand(model, refusal.op_types - set(expanded_types))
            if not op_types:
                break
            LOG.debug("expanding %s", ", ".join(op_types))
            changed = workarounds.rewrite(expanded) or expanded
            expanded_types += op_types
        model, is_rewritten = changed, True
    if not expanded_types or (refusal.op_types and refusal.op_types <= original):
        raise refusal
    # The nodes that it names come from a definition, and not from the user's model.
    raise failures.BuildError(
        f"{refusal}\nThat is after {' and '.join(expanded_types)}, which it refused, was replaced "
        "by the simpler operators that define it in ONNX"
    )
