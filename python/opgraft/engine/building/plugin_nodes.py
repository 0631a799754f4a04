"""Other people's operators: each becomes their plugin, or else the body of its local function."""

import warnings
from typing import Any

import onnx
from onnx import helper, inliner

from opgraft.engine.backend import Backend
from opgraft.errors import OpgraftError, OpgraftWarning
from opgraft.operators.base import nodes


def _text(node: onnx.NodeProto, name: str) -> str | None:
    return next((a.s.decode(errors="replace") for a in node.attribute if a.name == name), None)


def plugin_namespace(backend: Backend, node: onnx.NodeProto) -> str | None:
    """Return the namespace in which a plugin for the node is registered, if one is."""
    registry: Any = backend.trt.get_plugin_registry()
    version, stated = _text(node, "plugin_version") or "1", _text(node, "plugin_namespace")
    namespaces = ["", node.domain] if stated is None else [stated]
    return next((n for n in namespaces if registry.get_creator(node.op_type, version, n)), None)


def _is_foreign(item: onnx.NodeProto | onnx.FunctionProto) -> bool:
    return item.domain != nodes.DOMAIN


def _calls(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    defined = {(f.domain, f.name) for f in model.functions if _is_foreign(f)}
    inner = onnx.GraphProto(node=[n for f in model.functions if _is_foreign(f) for n in f.node])
    found = [*nodes.all_nodes(model), *(n for graph in nodes.graphs(inner) for n in graph.node)]
    return [node for node in found if (node.domain, node.op_type) in defined]


def _hand_to_plugins(model: onnx.ModelProto, backend: Backend, kept: set[tuple[str, str]]) -> None:
    """Without their functions, the parser cannot silently build these nodes from them."""
    functions = {
        (f.domain, f.name, f.overload): f for f in model.functions if (f.domain, f.name) in kept
    }
    for node in nodes.all_nodes(model):
        if function := functions.get((node.domain, node.op_type, node.overload)):
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
            if _text(node, "plugin_namespace") is None:
                namespace = plugin_namespace(backend, node) or ""
                node.attribute.append(helper.make_attribute("plugin_namespace", namespace))
    for index in reversed(range(len(model.functions))):
        if (model.functions[index].domain, model.functions[index].name) in kept:
            del model.functions[index]


def resolve(model: onnx.ModelProto, backend: Backend, with_libraries: bool) -> onnx.ModelProto:
    """Return the model with other people's functions inlined, or dropped for their plugins.

    TensorRT would match a function by its name alone, whatever its domain and overload.
    """
    if not any(map(_is_foreign, model.functions)):
        return model
    calls = _calls(model) if backend.name == "tensorrt" else []
    asked_for = [n for n in calls if with_libraries or _text(n, "plugin_namespace") is not None]
    kept = {(n.domain, n.op_type) for n in asked_for if plugin_namespace(backend, n) is not None}
    if with_libraries:
        meant = {(n.domain, n.op_type) for n in calls if _text(n, "plugin_namespace") is not None}
        for domain, op_type in sorted(meant - kept):
            warnings.warn(
                f"no plugin library has {domain}::{op_type}, so it is built from its local "
                "function; check the plugin's name, version and namespace",
                OpgraftWarning,
                stacklevel=2,
            )
    ours = [(f.domain, f.name) for f in model.functions if not _is_foreign(f)]
    try:
        model = inliner.inline_selected_functions(model, [*ours, *kept], exclude=True)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise OpgraftError(
            f"the model's local functions are invalid: {error}; export it again"
        ) from error
    _hand_to_plugins(model, backend, kept)
    return model
