"""Makes a model fit for TensorRT's parser, and finds out what the parser has made of it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opgraft.engine.backend import Backend, numpy_dtype
from opgraft.engine.building import failures
from opgraft.engine.plan import Node, Tensor
from opgraft.engine.profiles import MAX_RANK, Profile
from opgraft.errors import DependencyError, OpgraftError, warn
from opgraft.onnx_model import custom_nodes, editing, tensors
from opgraft.onnx_model.io import serde, storage
from opgraft.onnx_model.passes import rewrites
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import BFLOAT16

_ALLOW = "pass `allow_standard=True` to build the slower standard form instead"
# Booleans, signed integers, unsigned ones of up to 32 bits, and floats.
_ENGINE_TYPES = {BFLOAT16, *map(np.dtype, "?bhiqBHIefd")}


def _check_types(model: ir.Model) -> None:
    faults = []
    for role, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for spec in map(tensors.spec_of, values):
            is_inferred = role == "output" and spec.dtype == tensors.UNKNOWN
            is_tensor = spec.kind == "tensor" and not spec.optional
            if not (is_tensor and (is_inferred or spec.dtype in _ENGINE_TYPES)):
                faults.append(f"{role} {spec.name!r} is of type {spec.type_text}")
            elif len(spec.shape or ()) > MAX_RANK:
                faults.append(f"{role} {spec.name!r} is of rank {len(spec.shape or ())}")
    if faults:
        raise OpgraftError(
            f"{', and '.join(faults)}. An engine takes and gives only tensors of up to {MAX_RANK} "
            "dimensions that hold bool, signed integers, uint8, or floats of 16 bits or more; "
            "change the model's interface, or run it in ONNX Runtime"
        )


def _copy_passed_through(model: ir.Model) -> dict[str, str]:
    """An engine's tensors need different names, so an output that is an input becomes a copy."""
    graph, editor, renamed = model.graph, editing.Editor(model), {}
    outputs = list(dict.fromkeys(graph.outputs))
    graph.outputs.clear()
    for value in outputs:
        if value.is_graph_input():
            name = editor.fresh(f"{value.name}_output")
            renamed[name] = editing.name(value)
            copy = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=name))
            value = copy
        graph.outputs.append(value)
    return renamed


def declare(model: ir.Model, profiles: Sequence[Profile]) -> dict[str, str]:
    """Fix, in place, all that ONNX Runtime lets a model leave open and TensorRT does not.

    Returns the model's own name for each output that had to be renamed.
    """
    graph = model.graph
    # An engine has no optional inputs. One with a default is a constant, unless a profile names it.
    for value in [value for value in graph.inputs if value.is_initializer()]:
        if any(value.name in profile for profile in profiles):
            del graph.initializers[editing.name(value)]
            value.const_value = None
        else:
            graph.inputs.remove(value)
    serde.check_nodes(model)  # the parser can crash on a broken graph
    _check_types(model)
    for value in graph.inputs:
        if value.shape is None and (shapes := profiles[0].get(editing.name(value))):
            value.shape, value.doc_string = ir.Shape([None] * len(shapes.min)), None
    return _copy_passed_through(model)


def describe(tensor: Any, specs: Sequence[TensorSpec], is_input: bool) -> Tensor:
    """Describe a network tensor, with the model's names for its dynamic dimensions."""
    spec = next((spec for spec in specs if spec.name == tensor.name), None)
    dtype = numpy_dtype(tensor.name, tensor.dtype)
    if spec and spec.dtype not in (dtype, tensors.UNKNOWN):
        warn(f"{tensor.name!r} is {spec.dtype} in the model, and TensorRT makes it {dtype}")
    extents = list(tensor.shape)
    declared = spec.shape if spec and spec.shape and len(spec.shape) == len(extents) else ()
    names = {axis: name for axis, name in enumerate(declared) if isinstance(name, str)}
    shape = [extent if extent >= 0 else names.get(axis) for axis, extent in enumerate(extents)]
    decides_shapes = is_input and tensor.is_shape_tensor
    return Tensor(name=tensor.name, dtype=dtype.name, shape=shape, decides_shapes=decides_shapes)


def resolve_functions(model: ir.Model, backend: Backend, with_libraries: bool) -> None:
    """Inline other people's local functions, except where a plugin computes the node.

    TensorRT would match a function by its name alone, whatever its domain and overload.
    """
    plugins: dict[ir.OperatorIdentifier, ir.Function] = {}
    for node in custom_nodes.all_nodes(model) if backend.name == "tensorrt" else ():
        if node.domain == nodes.DOMAIN or (kind := node.op_identifier()) not in model.functions:
            continue
        is_marked = "plugin_namespace" in node.attributes
        if (with_libraries or is_marked) and backend.plugin_namespace(node) is not None:
            plugins[kind] = model.functions[kind]
        elif with_libraries and is_marked:
            warn(
                f"no plugin library has {node.domain}::{node.op_type}, so it is built from its "
                "local function; check the plugin's name, version and namespace"
            )
    # Without its function, the parser cannot silently build such a node from it.
    for kind in plugins:
        del model.functions[kind]
    storage.inline(model, lambda function: storage.fits_opsets(function, model))
    for node in (node for node in model.graph.all_nodes() if node.op_identifier() in plugins):
        namespace = ir.AttrString("plugin_namespace", backend.plugin_namespace(node) or "")
        for default in (*plugins[node.op_identifier()].attributes.values(), namespace):
            if default.value is not None and default.name not in node.attributes:
                node.attributes.add(default)


def load_our_plugins(backend: Backend, model: ir.Model, allow_standard: bool) -> list[Path]:
    """Return our plugin library, if the model needs it and can have it."""
    if backend.name == "tensorrt" and nodes.custom_nodes(model):  # TensorRT-RTX takes no plugins
        try:
            return [Path(backend.load_opgraft_plugins())]
        except DependencyError as error:
            if not allow_standard:
                raise DependencyError(f"{error}. Or {_ALLOW}") from None
    return []


def prepare_our_nodes(model: ir.Model, with_plugins: bool) -> list[Node]:
    """Make our nodes ready for their plugins, or else replace them, in place. List them."""
    if with_plugins:
        rewrites.prepare_for_plugins(model)
    listed = [
        Node(
            name=nodes.label(node),
            op_type=node.op_type,
            implementation="plugin" if with_plugins else "standard",
            options=nodes.node_options(node),
        )
        for node in nodes.custom_nodes(model)
    ]
    if not with_plugins:
        rewrites.inline_standard_forms(model)
    return listed


def parse(backend: Backend, builder: Any, model: ir.Model) -> tuple[Any, Any]:
    """Return a strongly typed network, and the parser, which owns its weights."""
    # Where TensorRT is always strongly typed, the flag may be gone.
    flag = getattr(backend.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = backend.trt.OnnxParser(network, backend.logger)
    editing.name_nodes(model)
    serialized, folder = serde.to_bytes(model)
    # The parser looks for weights beside this path. As bytes, it need not be UTF-8.
    if not parser.parse(serialized, os.fsencode(Path(folder or "", "model.onnx"))):
        raise failures.explain_parser(backend, parser, model)
    return network, parser


def implementations(
    backend: Backend, network: Any, model: ir.Model, intended: list[Node], allow_standard: bool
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
    records, present = [], {node.name for node in nodes.custom_nodes(model)}
    for record in intended:
        if record.implementation == "standard" or record.name in plugins:
            records.append(record)
        elif record.name in present:  # otherwise no output needed it
            records.append(record.model_copy(update={"implementation": "standard"}))
            subject = f"node {record.name!r} ({record.op_type})"
            fact = f"{subject} was built from its standard form, not the plugin"
            if not allow_standard:
                raise OpgraftError(f"{fact}; `opgraft doctor` checks the versions, or {_ALLOW}")
            warn(fact)
    return records
