"""Takes a graph down to an older opset, or names the node that cannot go.

ONNX's own converter stops at the first Resize, Pad or Split of opset 18, and leaves attributes
behind that the older operators do not have.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema, SchemaError, get_schema

from opgraft.errors import ArgumentError

MODULE_KEY = "opgraft.module"  # in a node's metadata: the PyTorch module that it came from

OLDEST = 11
NEWEST = onnx.defs.onnx_opset_version()


class _TooOldError(Exception):
    """Says what of a node the older opset lacks."""


def _constant(value: ir.Value | None) -> Any:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().tolist()


def _insert(before: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    graph = before.graph
    assert graph is not None
    # Within a graph, the count of nodes only grows.
    name = f"{before.outputs[0].name}_{op_type.lower()}_{len(graph)}"
    node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
    node.metadata_props.update(before.metadata_props)
    graph.insert_before(before, node)
    return node.outputs[0]


def _integers(before: ir.Node, values: list[int]) -> ir.Value:
    return _insert(before, "Constant", value=ir.tensor(np.array(values, np.int64)))


def _set_inputs(node: ir.Node, inputs: list[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for slot, value in enumerate(inputs):
        node.replace_input_with(slot, value)


def _shape(node: ir.Node) -> ir.Shape | None:
    return node.inputs[0].shape if node.inputs[0] else None


def _split(node: ir.Node) -> None:
    if node.attributes.pop("num_outputs", None) is None:
        return
    shape, count = _shape(node), len(node.outputs)
    size = shape[node.attributes.get_int("axis", 0)] if shape else None
    if not isinstance(size, int):
        raise _TooOldError("splits an axis of unknown size")
    part = -(-size // count)
    sizes = [part] * (count - 1) + [size - part * (count - 1)]
    _set_inputs(node, [node.inputs[0], _integers(node, sizes)])


def _sliced_shape(node: ir.Node) -> None:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**31)
    node.attributes.clear()
    if (start, end) != (0, 2**31):
        whole = _insert(node, "Shape", node.inputs[0])
        node.op_type = "Slice"
        _set_inputs(node, [whole, _integers(node, [start]), _integers(node, [end])])


def _reshape(node: ir.Node) -> None:
    # PyTorch sets this on every Reshape. It matters only where a size is 0.
    if 0 not in (_constant(node.inputs[1]) or ()):
        node.attributes.pop("allowzero", None)


def _softmax(node: ir.Node) -> None:
    """It used to work on all the axes from this one on."""
    axis, shape = node.attributes.get_int("axis", -1), _shape(node)
    if axis != -1 and (shape is None or axis != len(shape) - 1):
        raise _TooOldError("works along an inner axis")
    node.attributes["axis"] = ir.AttrInt64("axis", axis)


def _resize(node: ir.Node) -> None:
    """Its region and its scales used to be required."""
    nothing = _insert(node, "Constant", value=ir.tensor(np.zeros(0, np.float32)))
    _set_inputs(node, [nothing if value is None else value for value in node.inputs])


def _roi_align(node: ir.Node) -> None:
    mode = node.attributes.pop("coordinate_transformation_mode", None)
    if mode is None or mode.value != "output_half_pixel":
        raise _TooOldError("is aligned to half pixels")


def _scatter(node: ir.Node) -> None:
    if (reduction := node.attributes.get_string("reduction")) in ("max", "min"):
        raise _TooOldError(f"has reduction={reduction!r}")


def _grid_sample(node: ir.Node) -> None:
    if (mode := node.attributes.get_string("mode")) in ("linear", "cubic"):
        node.attributes["mode"] = ir.AttrString("mode", f"bi{mode}")


# What the schemas do not tell, by operator and by the opset that brought the change.
_CHANGES: dict[str, tuple[int, Callable[[ir.Node], None]]] = {
    "GridSample": (20, _grid_sample),
    "Hardmax": (13, _softmax),
    "LogSoftmax": (13, _softmax),
    "Reshape": (14, _reshape),
    "Resize": (13, _resize),
    "RoiAlign": (16, _roi_align),
    "ScatterElements": (18, _scatter),
    "ScatterND": (18, _scatter),
    "Shape": (15, _sliced_shape),
    "Softmax": (13, _softmax),
    "Split": (18, _split),
}


def _fit(node: ir.Node, new: OpSchema, old: OpSchema) -> None:
    """Later inputs used to be attributes, and later attributes default to the earlier behaviour."""
    for name in [name for name in node.attributes if name not in old.attributes]:
        given, default = node.attributes.pop(name), new.attributes[name].default_value
        if not default.name or given.value != ir.serde.deserialize_attribute(default).value:
            raise _TooOldError(f"has {name}={given.value!r}")
    for formal, value in list(zip(new.inputs, node.inputs, strict=False))[old.max_input :]:
        if value is None:
            continue
        if formal.name not in old.attributes or (held := _constant(value)) is None:
            raise _TooOldError(f"has the input {formal.name!r}")
        if held != []:
            node.attributes.add(ir.convenience.convert_attribute(formal.name, held))
    node.resize_inputs(min(len(node.inputs), old.max_input))


def _check_types(node: ir.Node, old: OpSchema) -> None:
    newest = get_schema(node.op_type)
    for before, now, value in zip(old.inputs, newest.inputs, node.inputs, strict=False):
        if value is not None and value.dtype is not None:
            kind = f"tensor({value.dtype.name.lower()})"
            if kind in now.types and kind not in before.types:
                raise _TooOldError(f"takes {value.dtype.numpy().name}")


def _lower_node(node: ir.Node, source: int, target: int) -> None:
    try:
        old = get_schema(node.op_type, target)
    except SchemaError:
        raise _TooOldError("is a newer operator") from None
    _check_types(node, old)
    if source > target:
        new = get_schema(node.op_type, source)
        since, change = _CHANGES.get(node.op_type, (0, None))
        if change and target < since <= source:
            change(node)
        if node.op_type == new.name and new.since_version != old.since_version:
            _fit(node, new, old)
    node.version = None


def _first_opset(node: ir.Node, attributes: list[ir.Attr], source: int, target: int) -> int | None:
    """Find the oldest opset above `target` that can hold the node, by trying copies of it."""
    for version in range(target + 1, NEWEST + 1):
        inputs = [value and _stand_in(value) for value in node.inputs]
        trial = ir.Node("", node.op_type, inputs, attributes, num_outputs=len(node.outputs))
        ir.Graph([], [], nodes=[trial])
        with contextlib.suppress(_TooOldError):
            _lower_node(trial, source, version)
            return version
    return None


def _stand_in(value: ir.Value) -> ir.Value:
    held = ir.convenience.get_const_tensor(value)
    return ir.Value(type=value.type, shape=value.shape, const_value=held)


def too_old(what: str, target: int, needed: int | None) -> ArgumentError:
    remedy = f"choose opset {needed} or later" if needed else "compute it with other operators"
    return ArgumentError(f"opset {target} cannot hold {what}; {remedy}")


def describe(node: ir.Node) -> str:
    module = node.metadata_props.get(MODULE_KEY)
    return f"node {node.name!r} ({node.op_type}{f', in the module {module}' if module else ''})"


def lower(graph: ir.Graph, source: int, target: int) -> None:
    """Rewrite a graph of the opset `source`, in place. With equal opsets this only checks it."""
    for node in list(graph.all_nodes()):
        if not node.domain:
            attributes = list(node.attributes.values())
            try:
                _lower_node(node, source, target)
            except _TooOldError as reason:
                needed = _first_opset(node, attributes, source, target)
                raise too_old(f"{describe(node)}, which {reason}", target, needed) from None
    graph.opset_imports[""] = target
    remove_unused_constants(graph)  # those that have become attributes


def remove_unused_constants(graph: ir.Graph) -> None:
    for node in list(graph.all_nodes()):
        unused = not (node.outputs[0].uses() or node.outputs[0].is_graph_output())
        if node.op_type == "Constant" and unused and node.graph is not None:
            node.graph.remove(node, safe=True)
    for name, weight in list(graph.initializers.items()):
        if not (weight.uses() or weight.is_graph_output() or weight.is_graph_input()):
            del graph.initializers[name]
