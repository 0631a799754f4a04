"""From an ONNX model to a TensorRT network, and what became of our nodes in it."""

import collections
import os
import warnings
from dataclasses import dataclass
from typing import Any

import onnx

from opgraft.engine.backend import Backend
from opgraft.engine.building import failures
from opgraft.engine.file.manifest import Node
from opgraft.errors import DependencyError, OpgraftError, OpgraftWarning
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.passes import rewrites
from opgraft.operators.base import nodes

_ALLOW = "pass --allow-standard to build the slower standard form instead"


@dataclass(frozen=True)
class OurNodes:
    listed: list[Node]  # as if each were built from its standard form
    plugin_library: str | None  # ours, if it is in use
    allow_standard: bool


def _load_plugins(backend: Backend, allow_standard: bool) -> str | None:
    # TensorRT-RTX takes no custom plugins.
    if backend.name == "rtx":
        return None
    try:
        return backend.load_opgraft_plugins()
    except DependencyError as error:
        if not allow_standard:
            raise DependencyError(f"{error}. Or {_ALLOW}") from None
        return None


def prepare_our_nodes(backend: Backend, model: onnx.ModelProto, allow_standard: bool) -> OurNodes:
    """Make our nodes, in place, ready for their plugins, or else replace them."""
    library = _load_plugins(backend, allow_standard) if nodes.custom_nodes(model) else None
    if library:
        rewrites.prepare_for_plugins(model)
    listed = [
        Node(
            name=nodes.label(node),
            op_type=node.op_type,
            implementation="standard",
            options=nodes.node_options(node),
        )
        for node in nodes.custom_nodes(model)
    ]
    if not library:
        rewrites.inline_standard_forms(model)
    return OurNodes(listed, library, allow_standard)


def name_nodes(model: onnx.ModelProto) -> None:
    """TensorRT reports a node by its name alone."""
    seen: collections.Counter[str] = collections.Counter()
    for node in nodes.all_nodes(model):
        name = nodes.label(node)
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name} #{seen[name]}"


def parse(backend: Backend, builder: Any, source: Source) -> tuple[Any, Any]:
    """Return a strongly typed network, and the parser, which owns its weights."""
    # Where TensorRT is always strongly typed, the flag may be gone.
    flag = getattr(backend.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = backend.trt.OnnxParser(network, backend.logger)
    name_nodes(source.model)
    # As bytes, since a folder's name need not be UTF-8.
    path = os.fsencode(source.path.absolute()) if source.path else b""
    if not parser.parse(source.model.SerializeToString(), path):
        raise failures.of_the_parser(backend, parser, source.model, source.name)
    return network, parser


def _warn_of_namesakes(backend: Backend, model: onnx.ModelProto, plugins: set[str]) -> None:
    """The parser matches built-in operators by name, whatever the domain."""
    namesakes = {
        f"{node.domain}::{node.op_type}"
        for node in nodes.all_nodes(model)
        if node.domain not in nodes.STANDARD_DOMAINS
        and onnx.defs.has(node.op_type)
        and node.name not in plugins
    }
    for name in sorted(namesakes):
        warnings.warn(
            f"{backend.title} built {name} as the standard operator of that name; if the two "
            "differ, give yours another name",
            OpgraftWarning,
            stacklevel=3,
        )


def implementations(
    backend: Backend, network: Any, model: onnx.ModelProto, ours: OurNodes
) -> list[Node]:
    """Find out which of our nodes became plugins. With none to hand, the parser says nothing."""
    layers = map(network.get_layer, range(network.num_layers))
    plugins = {
        name
        for layer in layers
        if layer.type.name.startswith("PLUGIN")
        for name in failures.node_names(layer)
    }
    _warn_of_namesakes(backend, model, plugins)
    present, records = {node.name for node in nodes.custom_nodes(model)}, []
    for node in ours.listed:
        if node.name in plugins:
            records.append(node.model_copy(update={"implementation": "plugin"}))
        elif node.name in present or not ours.plugin_library:  # otherwise no output needed it
            records.append(node)
            if backend.name == "tensorrt":
                subject = f"node {node.name!r} ({node.op_type})"
                fact = f"{subject} was built from its standard form, not the plugin"
                if not ours.allow_standard:
                    raise OpgraftError(f"{fact}; `opgraft doctor` checks the versions, or {_ALLOW}")
                warnings.warn(fact, OpgraftWarning, stacklevel=2)
    return records
