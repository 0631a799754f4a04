"""Parses a model into a TensorRT network, and finds out which custom nodes became plugins."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opgraft.engine.backend import Backend
from opgraft.engine.building import failures
from opgraft.engine.plan import Node
from opgraft.errors import DependencyError, OpgraftError, warn
from opgraft.onnx_model.editing import name_nodes as name_nodes
from opgraft.onnx_model.io import loading, serde
from opgraft.onnx_model.passes import rewrites
from opgraft.operators.base import nodes

_ALLOW = "pass `allow_standard=True` to build the slower standard form instead"


def resolve_functions(model: ir.Model, backend: Backend, with_libraries: bool) -> None:
    """Inline other people's local functions, except where a plugin computes the node.

    TensorRT would match a function by its name alone, whatever its domain and overload.
    """
    theirs = {key: f for key, f in model.functions.items() if f.domain != nodes.DOMAIN}
    plugins = set()
    graphs = [model.graph, *(function.graph for function in theirs.values())]
    for graph in graphs if backend.name == "tensorrt" else ():
        for node in (node for node in graph.all_nodes() if node.op_identifier() in theirs):
            is_marked = "plugin_namespace" in node.attributes
            if (with_libraries or is_marked) and backend.plugin_namespace(node) is not None:
                plugins.add(node.op_identifier())
            elif with_libraries and is_marked:
                warn(
                    f"no plugin library has {node.domain}::{node.op_type}, so it is built from its "
                    "local function; check the plugin's name, version and namespace"
                )
    loading.inline(model, lambda f: loading.fits_opsets(f, model) and f.identifier() not in plugins)
    for node in (node for node in model.graph.all_nodes() if node.op_identifier() in plugins):
        namespace = ir.AttrString("plugin_namespace", backend.plugin_namespace(node) or "")
        for default in (*theirs[node.op_identifier()].attributes.values(), namespace):
            if default.value is not None and default.name not in node.attributes:
                node.attributes.add(default)
    # Without its function, the parser cannot silently build such a node from it.
    for key in plugins:
        del model.functions[key]


@dataclass(frozen=True)
class CustomNodes:
    """opgraft's nodes in a model."""

    listed: list[Node]  # as if each were built from its standard form
    plugin_library: str | None  # ours, if it is in use
    allow_standard: bool


def prepare_custom_nodes(backend: Backend, model: ir.Model, allow_standard: bool) -> CustomNodes:
    """Make our nodes ready for their plugins, or else replace them, in place."""
    library = None
    if backend.name == "tensorrt" and nodes.custom_nodes(model):  # TensorRT-RTX takes no plugins
        try:
            library = backend.load_opgraft_plugins()
        except DependencyError as error:
            if not allow_standard:
                raise DependencyError(f"{error}. Or {_ALLOW}") from None
        else:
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
    return CustomNodes(listed, library, allow_standard)


def parse(backend: Backend, builder: Any, model: ir.Model) -> tuple[Any, Any]:
    """Return a strongly typed network, and the parser, which owns its weights."""
    # Where TensorRT is always strongly typed, the flag may be gone.
    flag = getattr(backend.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = backend.trt.OnnxParser(network, backend.logger)
    name_nodes(model)
    serialized, folder = serde.to_bytes(model)
    # The parser looks for weights beside this path. As bytes, it need not be UTF-8.
    if not parser.parse(serialized, os.fsencode(Path(folder or "", "model.onnx"))):
        raise failures.explain_parser(backend, parser, model)
    return network, parser


def implementations(
    backend: Backend, network: Any, model: ir.Model, ours: CustomNodes
) -> list[Node]:
    """Find out which of our nodes became plugins. The parser is silent where it finds none."""
    layers = map(network.get_layer, range(network.num_layers))
    plugin_layers = (layer for layer in layers if layer.type.name.startswith("PLUGIN"))
    plugins = {name for layer in plugin_layers for name in failures.node_names(layer)}
    # The parser matches built-in operators by name, whatever the domain.
    others = [n for n in model.graph.all_nodes() if n.domain and n.name not in plugins]
    for name in sorted({f"{n.domain}::{n.op_type}" for n in others if onnx.defs.has(n.op_type)}):
        warn(
            f"{backend.title} built {name} as the standard operator of that name; if the two "
            "differ, give yours another name"
        )
    if not ours.plugin_library:
        return ours.listed
    records, present = [], {node.name for node in nodes.custom_nodes(model)}
    for record in ours.listed:
        if record.name in plugins:
            records.append(record.model_copy(update={"implementation": "plugin"}))
        elif record.name in present:  # otherwise no output needed it
            records.append(record)
            subject = f"node {record.name!r} ({record.op_type})"
            fact = f"{subject} was built from its standard form, not the plugin"
            if not ours.allow_standard:
                raise OpgraftError(f"{fact}; `opgraft doctor` checks the versions, or {_ALLOW}")
            warn(fact)
    return records
