"""Parses and compiles a model. What TensorRT refuses is mended, if it can be, and tried again."""

import contextlib
import faulthandler
import functools
import logging
import os
import resource
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from opgraft.engine import profiles
from opgraft.engine.backend import LOG, Backend
from opgraft.engine.building import failures, interface, parsing
from opgraft.engine.building import settings as caches
from opgraft.engine.building.failures import BuildError
from opgraft.engine.building.settings import Settings, add_profile
from opgraft.engine.file import manifest
from opgraft.engine.workarounds import rewrites
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base.nodes import all_nodes
from opgraft.support import gpu

# Called with the phase, the steps done and the steps in all.
Progress = Callable[[str, int, int], None]


@contextlib.contextmanager
def monitoring(trt: Any, config: Any, progress: Progress | None) -> Iterator[None]:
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
    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if ours:
        signal.signal(signal.SIGINT, lambda *_: stopped_by.append(KeyboardInterrupt()))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if stopped_by:
        raise stopped_by[0]


T = TypeVar("T")
Work = Callable[[Progress | None], tuple[memoryview, T]]


class CrashError(Exception):
    """The process ended without an answer. The message says how."""


class _Forwarder(logging.Handler):
    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(("log", record.getMessage()))


def _serve(work: Work[T], parent: Connection, printed: int) -> NoReturn:
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for descriptor in (1, 2):
            os.dup2(printed, descriptor)
        LOG.handlers, LOG.propagate = [_Forwarder(parent)], False
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: parent.send(("warning", message))
        try:
            plan, facts = work(lambda *step: parent.send(("progress", step)))
        except Exception as error:
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            parent.send(("error", error))
        else:
            parent.send(("done", (facts, plan.nbytes)))
            # A connection's own messages would take half a second for each 100 MB.
            with os.fdopen(parent.fileno(), "wb", closefd=False) as pipe:
                pipe.write(plan)
        status = 0
    finally:
        os._exit(status)


def _follow(child: Connection, progress: Progress | None) -> tuple[memoryview, object]:
    while True:
        kind, content = child.recv()
        if kind == "done":
            facts, size = content
            with os.fdopen(child.fileno(), "rb", closefd=False) as pipe:
                if len(plan := pipe.read(size)) < size:
                    raise EOFError
            return memoryview(plan), facts
        if kind == "error":
            LOG.debug("%s", content.__notes__.pop())
            raise content
        if kind == "warning":
            warnings.warn(content, stacklevel=2)
        elif kind == "log":
            LOG.debug("%s", content)
        elif progress:
            progress(*content)


def _end(process: int) -> str:
    """Stop the process if it still runs, and say how it ended."""
    try:
        os.kill(process, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    except (ProcessLookupError, ChildProcessError):  # a host that ignores SIGCHLD
        return "no status"
    return signal.Signals(-code).name if code < 0 else f"exit status {code}"


def isolated(work: Work[T], progress: Progress | None) -> tuple[memoryview, T]:
    """Return `work(progress)`, with its warnings and errors. What it prints goes to the log."""
    reader, writer = Pipe(duplex=False)
    with reader, writer, os.fdopen(os.memfd_create("build"), "rb") as printed:
        if not (process := os.fork()):
            reader.close()
            _serve(work, writer, printed.fileno())
        try:
            writer.close()
            return _follow(reader, progress)  # type: ignore[return-value]
        except EOFError:
            pass
        finally:
            ending = _end(process)
            if text := os.pread(printed.fileno(), 1 << 16, 0):
                LOG.debug("%s", text.decode(errors="replace"))
    raise CrashError(ending)


@dataclass(frozen=True)
class Request:
    backend: Backend
    settings: Settings
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    profiles: Sequence[profiles.Profile]
    examples: Mapping[str, Shape]
    limits: Limits
    ours: parsing.OurNodes
    libraries: Sequence[Path]
    timing_cache: Path | None


@dataclass(frozen=True)
class Built:
    inputs: list[manifest.Tensor]
    outputs: list[manifest.Tensor]
    profiles: list[profiles.Profile]
    nodes: list[manifest.Node]
    timed_config: Any  # holds the new timings, if there is a cache for them


def _attempt(
    request: Request, source: Source, progress: Progress | None
) -> tuple[memoryview, Built]:
    backend, settings = request.backend, request.settings
    builder = backend.trt.Builder(backend.logger)
    network, parser = parsing.parse(backend, builder, source)
    nodes = parsing.implementations(backend, network, source.model, request.ours)
    inputs = list(map(network.get_input, range(network.num_inputs)))
    value_inputs = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
    complete = [
        profiles.complete_profile(p, request.inputs, request.examples, value_inputs, request.limits)
        for p in request.profiles
    ]

    config = builder.create_builder_config()
    ours = [request.ours.plugin_library] if request.ours.plugin_library else []
    nvidia = parser.get_used_vc_plugin_libraries() if settings.version_compatible else []
    settings.apply(backend, config, [*ours, *map(str, request.libraries), *nvidia])
    for profile in complete:
        add_profile(builder, config, profile, value_inputs)
    cache = caches.attach(config, request.timing_cache) if request.timing_cache else None
    with backend.errors() as errors, monitoring(backend.trt, config, progress):
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise failures.of_the_builder(backend, parser, network, source.model, list(errors))
    outputs = map(network.get_output, range(network.num_outputs))
    return memoryview(plan), Built(
        [interface.describe(tensor, request.inputs, True) for tensor in inputs],
        [interface.describe(tensor, request.outputs, False) for tensor in outputs],
        complete,
        nodes,
        None if cache is None else config,
    )


def _guarded(
    request: Request, source: Source, progress: Progress | None
) -> tuple[memoryview, Built]:
    # A forked process cannot use a GPU that its parent has found.
    if gpu.driver().gpus:
        return _attempt(request, source, progress)
    try:
        return isolated(functools.partial(_attempt, request, source), progress)
    except CrashError as crash:
        raise failures.of_a_crash(request.backend, str(crash)) from None


def compile_model(
    request: Request, source: Source, progress: Progress | None
) -> tuple[memoryview, Built]:
    """A model that builds as it is stays as it is, so that TensorRT's fused layers are used."""
    folder = source.path.parent if source.path else Path()
    original = {node.op_type for node in all_nodes(source.model)}
    replaced: list[str] = []
    is_tidy = False
    while True:
        try:
            return _guarded(request, source, progress)
        except BuildError as error:
            LOG.debug("refused: %s", error)
            refusal = error
        # An error that blames no operator is about shapes or memory, unless it is about types.
        worth_tidying = not is_tidy and (refusal.op_types or rewrites.has_odd_tensors(source.model))
        model = rewrites.tidy(source.model, folder) if worth_tidying else None
        if model is None:
            expandable = rewrites.with_definitions(source.model, refusal.op_types - set(replaced))
            if (expanded := rewrites.expand(source.model, expandable)) is None:
                break
            LOG.debug("expanding %s", ", ".join(expandable))
            model, replaced = rewrites.tidy(expanded, folder) or expanded, [*replaced, *expandable]
        source, is_tidy = replace(source, model=model), True
    if refusal.op_types and refusal.op_types <= original:
        raise refusal
    raise failures.after_replacing(refusal, replaced)
