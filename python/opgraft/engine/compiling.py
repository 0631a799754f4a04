"""Parses and compiles a model. What TensorRT refuses is mended, if it can be, and tried again."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opgraft import gpu
from opgraft.engine import interface, isolation, manifest, parsing, profiles, refusals
from opgraft.engine import timing_cache as caches
from opgraft.engine.backend import LOG, Backend
from opgraft.engine.mending import mend
from opgraft.engine.progress import Progress, monitoring
from opgraft.engine.refusals import BuildError
from opgraft.engine.settings import Settings, add_profile
from opgraft.graph.limits import Limits
from opgraft.graph.nodes import all_nodes
from opgraft.graph.storage import Source
from opgraft.graph.tensors import Shape, TensorSpec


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
        raise refusals.of_the_builder(backend, parser, network, source.model, list(errors))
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
        return isolation.isolated(functools.partial(_attempt, request, source), progress)
    except isolation.CrashError as crash:
        raise refusals.of_a_crash(request.backend, str(crash)) from None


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
        worth_tidying = not is_tidy and (refusal.op_types or mend.has_odd_tensors(source.model))
        model = mend.tidy(source.model, folder) if worth_tidying else None
        if model is None:
            expandable = mend.with_definitions(source.model, refusal.op_types - set(replaced))
            if (expanded := mend.expand(source.model, expandable)) is None:
                break
            LOG.debug("expanding %s", ", ".join(expandable))
            model, replaced = mend.tidy(expanded, folder) or expanded, [*replaced, *expandable]
        source, is_tidy = replace(source, model=model), True
    if refusal.op_types and refusal.op_types <= original:
        raise refusal
    raise refusals.after_replacing(refusal, replaced)
