"""Compiles a model. If TensorRT refuses it, workarounds are applied and it is tried again."""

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

from opgraft.engine import profiles, workarounds
from opgraft.engine.backend import LOG, Backend
from opgraft.engine.building import failures, parsing
from opgraft.engine.building.failures import BuildError
from opgraft.engine.building.settings import Settings, add_profile, attach_timing_cache
from opgraft.engine.plan import Node, ShapeRange
from opgraft.onnx_model import tensors
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.support import gpu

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


@dataclass(frozen=True)
class BuildRequest:
    backend: Backend
    settings: Settings
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    profiles: Sequence[profiles.Profile]
    limits: Limits
    nodes: list[Node]  # ours, with the implementations that are intended
    libraries: Sequence[Path]  # all plugin libraries, ours first
    timing_cache: Path | None


class BuildResult(NamedTuple):
    plan: bytes | memoryview
    fields: dict[str, Any]  # those of the manifest that only the build can tell
    timed_config: Any  # holds the new timings, if there is a cache for them


def _build(request: BuildRequest, model: ir.Model, progress: Progress | None) -> BuildResult:
    backend, settings = request.backend, request.settings
    builder = backend.trt.Builder(backend.logger)
    network, parser = parsing.parse(backend, builder, model)
    nodes = parsing.implementations(backend, network, model, request.nodes, settings.allow_standard)
    inputs = list(map(network.get_input, range(network.num_inputs)))
    value_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    examples = tensors.example_shapes(model)
    complete = [
        profiles.complete_profile(profile, request.inputs, examples, value_inputs, request.limits)
        for profile in request.profiles
    ]

    config = builder.create_builder_config()
    nvidia = parser.get_used_vc_plugin_libraries() if settings.version_compatible else []
    settings.apply(backend, config, [*map(str, request.libraries), *nvidia])
    for profile in complete:
        add_profile(builder, config, profile, value_inputs)
    cache = attach_timing_cache(config, request.timing_cache) if request.timing_cache else None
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
    points = profiles.profile_points(request.profiles, request.inputs)
    largest = [sizes for name, sizes in points if name.endswith("maximum")]
    workarounds.split_large_top_k(model, largest or [{}])
    expanded_types: list[str] = []
    is_rewritten = False
    while True:
        try:
            return _build_safely(request, model, progress)
        except BuildError as error:
            LOG.debug("refused: %s", error)
            refusal = error
        # An error that names no operator is about shapes or memory, unless it is about types.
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
    raise BuildError(
        f"{refusal}\nThat is after {' and '.join(expanded_types)}, which it refused, was replaced "
        "by the simpler operators that define it in ONNX"
    )
