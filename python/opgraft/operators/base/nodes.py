"""Our ONNX nodes, small models of them, and the standard forms that run without our library.

A standard form is a function, which TensorRT's parser knows by its name alone. So each operator has
one function, which reads every option from the node's attributes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from opgraft.errors import ArgumentError, choices
from opgraft.operators import records
from opgraft.operators.base import writer
from opgraft.operators.base.arrays import TYPE_CODES
from opgraft.operators.base.opsets import MODULE_KEY as MODULE_KEY
from opgraft.operators.base.record import FormOptions, OptionRule, Record, Use
from opgraft.support import version

DOMAIN = "opgraft"
VERSION = 1

MIN_OPSET = 16
MIN_IR_VERSION = 9  # the first with defaults for a function's attributes

# TensorRT's parser confuses a function's tensors with the graph's when they share a name.
_PREFIX = "opgraft_form_"

# In a function's metadata: it stands in for a kernel, and is more than a way to group nodes.
FORM_KEY = "opgraft.standard_form"
FORM_VERSION = 1

# ONNX's checker demands a shape on every input and output, so a tensor of any rank is declared
# with an empty one, which ONNX Runtime does not enforce, and has this as its doc string.
ANY_RANK = "any rank"


def plugin_attributes(op_type: str) -> dict[str, Any]:
    """Return what TensorRT needs on a node, beside its options."""
    attributes: dict[str, Any] = {"plugin_namespace": DOMAIN, "plugin_version": str(VERSION)}
    if sizes := records()[op_type].description.size_inputs:
        attributes["tensorrt_plugin_shape_input_indices"] = sizes
    return attributes


def set_attributes(node: ir.Node, attributes: Mapping[str, Any]) -> None:
    """Give one of our nodes these attributes, and those that TensorRT needs."""
    complete = {**attributes, **plugin_attributes(node.op_type)}
    node.attributes.clear()
    for attribute in ir.convenience.convert_attributes(complete):
        node.attributes.add(attribute)


def set_options(node: ir.Node, use: Use) -> None:
    set_attributes(node, record_of(node).attributes(use))


def make_node(
    op_type: str,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    name: str | None,
    attributes: Mapping[str, Any],
) -> ir.Node:
    """Without a name, the node is named after its first output."""
    inputs = records()[op_type].description.completed(inputs)
    node = ir.Node(DOMAIN, op_type, inputs, outputs=outputs, name=name)
    node.name = label(node)
    set_attributes(node, attributes)
    return node


def custom_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain == DOMAIN]


def label(node: ir.Node) -> str:
    return node.name or f"{node.op_type}_{node.outputs[0].name if node.outputs else ''}"


def attribute_values(node: ir.Node) -> dict[str, Any]:
    """Return each attribute as the core reads it: a list of numbers, or else a string."""
    values: dict[str, Any] = {}
    for name, attribute in node.attributes.items():
        kind, value = attribute.type, attribute.value
        if kind in (ir.AttributeType.INT, ir.AttributeType.FLOAT):
            values[name] = [value]
        elif kind in (ir.AttributeType.INTS, ir.AttributeType.FLOATS):
            values[name] = list(value)
        elif kind == ir.AttributeType.TENSOR and value.dtype == ir.DataType.DOUBLE:
            values[name] = value.numpy().ravel().tolist()
        else:
            values[name] = value if isinstance(value, str) else ""
    return values


def record_of(node: ir.Node) -> Record:
    if node.op_type not in records():
        raise ArgumentError(
            f"node {label(node)!r} ({node.op_type}): unknown operator; "
            f"{choices(node.op_type, records())}"
        )
    return records()[node.op_type]


def node_options(node: ir.Node) -> dict[str, Any]:
    """Check one of our nodes, and return its options with the defaults filled in."""
    record = record_of(node)
    inputs, outputs = record.description.input_names, record.description.output_names
    try:
        is_complete = all(node.inputs) and all(value.name for value in node.outputs)
        if not is_complete or (len(node.inputs), len(node.outputs)) != (len(inputs), len(outputs)):
            raise ArgumentError(
                f"it must have the inputs {', '.join(inputs)} and the outputs {', '.join(outputs)}"
            )
        return record.options(attribute_values(node))
    except ArgumentError as error:
        raise ArgumentError(f"node {label(node)!r} ({node.op_type}): {error}") from None


def _declared(rule: OptionRule) -> ir.Attr:
    default = rule.unwrap(rule.fallback)
    if rule.kind == "float64":  # ONNX's float attributes are float32
        return ir.AttrTensor(rule.name, ir.tensor(np.array(default, np.float64)))
    kind = ("INT" if rule.kind == "int64" else "FLOAT") + "S" * rule.is_list
    return ir.Attr(rule.name, ir.AttributeType[kind], None if rule.required else default)


def standard_function(op_type: str, opset: int) -> ir.Function:
    op, record = writer.Writer(f"{_PREFIX}{op_type}_"), records()[op_type]
    description = record.description
    inputs = [op.input(_PREFIX + name) for name in description.input_names]
    declared = [_declared(rule) for rule in description.options]
    options = {option.name: op.attribute(option.name, option.type) for option in declared}
    results = record.standard_form(op, inputs, FormOptions(options))
    body = op.finish(results, [_PREFIX + name for name in description.output_names], opset)
    declared += map(_without_default, plugin_attributes(op_type))
    return ir.Function(DOMAIN, op_type, graph=body, attributes=declared)


def _without_default(name: str) -> ir.Attr:
    return ir.Attr(name, ir.AttributeType.UNDEFINED, None)


def used_operators(model: ir.Model) -> set[str]:
    """Return the types of our nodes, those inside other people's functions too."""
    graphs = model.graph, *(function.graph for function in model.functions.values())
    return {n.op_type for graph in graphs for n in graph.all_nodes() if n.domain == DOMAIN}


def remove_standard_forms(model: ir.Model) -> None:
    """Remove our functions and our domain's import, in place."""
    for key in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[key]
    model.opset_imports.pop(DOMAIN, None)


def write_standard_forms(model: ir.Model) -> None:
    """Replace our functions by those that the nodes need. The opset is at least `MIN_OPSET`."""
    remove_standard_forms(model)
    if used := used_operators(model):
        opset = model.opset_imports.setdefault("", writer.OPSET)
        model.opset_imports[DOMAIN] = VERSION
        model.ir_version = max(model.ir_version, MIN_IR_VERSION)
        for op_type in sorted(op_type for op_type in used if op_type in records()):
            function = standard_function(op_type, opset)
            model.functions[function.identifier()] = function


def node_proto(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any]
) -> onnx.NodeProto:
    given, results = ([ir.Value(name=name) for name in names] for names in (inputs, outputs))
    return ir.serde.serialize_node(make_node(op_type, given, results, None, attributes))


def tensor(name: str, dtype: str, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TYPE_CODES[dtype], shape)


def make_model(
    body: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    model = ir.Model(
        ir.serde.deserialize_graph(helper.make_graph(body, "opgraft", inputs, outputs)),
        ir_version=MIN_IR_VERSION,
        producer_name="opgraft",
        producer_version=version.VERSION,
    )
    model.opset_imports[""] = writer.OPSET
    write_standard_forms(model)
    return ir.serde.serialize_model(model)


Call = tuple[ir.Node, ir.Function]  # a node of the user's, and the form that was traced for it

_OVERLOAD_IR_VERSION = 10  # the first in which a function has an overload and metadata


def _constants(function: ir.Function) -> Iterator[tuple[ir.Node, ir.Attr]]:
    """Yield the attributes of the function's nodes that hold values."""
    for node in function.all_nodes():
        for attribute in list(node.attributes.values()):
            if not attribute.is_ref() and attribute.type != ir.AttributeType.GRAPH:
                yield node, attribute


def _structure(function: ir.Function) -> bytes:
    """Return what two functions share if they differ in their constants alone."""
    blank = function.clone()
    blank.attributes.clear()
    for node, attribute in _constants(blank):
        node.attributes.add(ir.RefAttr(attribute.name, "constant", attribute.type))
    return bytes(ir.serde.serialize_function(blank).SerializeToString())


def _merged(calls: Sequence[Call]) -> ir.Function:
    """Each constant in which the functions differ becomes a further attribute of the nodes."""
    merged = calls[0][1].clone()
    columns = zip(_constants(merged), *(_constants(form) for _, form in calls), strict=True)
    for number, ((holder, shared), *own) in enumerate(columns):
        if any(ir.to_proto(attribute) != ir.to_proto(shared) for _, attribute in own):
            name = f"standard_form_{number}"
            for (node, _), (_, attribute) in zip(calls, own, strict=True):
                node.attributes.add(ir.Attr(name, attribute.type, attribute.value))
            holder.attributes.add(ir.RefAttr(shared.name, name, shared.type))
    merged.attributes.clear()
    for name in sorted({name for node, _ in calls for name in node.attributes}):
        merged.attributes.add(_without_default(name))
    return merged


def attach(model: ir.Model, calls: Sequence[Call]) -> int:
    """Give the user's nodes of one type as few functions as serve them all, and count those."""
    kind = calls[0][0].op_identifier()[:2]
    for earlier in [key for key in model.functions if key[:2] == kind]:
        del model.functions[earlier]
    groups: dict[bytes, list[Call]] = {}
    for node, form in calls:
        groups.setdefault(_structure(form), []).append((node, form))
    for number, group in enumerate(groups.values()):
        function = _merged(group)
        function.overload = f"variant_{number}" if number else ""
        function.metadata_props[FORM_KEY] = str(FORM_VERSION)
        model.functions[function.identifier()] = function
        for node, _ in group:
            node.overload = function.overload
    model.ir_version = max(model.ir_version, _OVERLOAD_IR_VERSION)
    return len(groups)
