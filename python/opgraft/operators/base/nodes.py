"""Our ONNX nodes: making them, finding them and reading them."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opgraft.errors import ArgumentError, choices
from opgraft.operators import records
from opgraft.operators.base.opsets import MODULE_KEY as MODULE_KEY
from opgraft.operators.base.record import Record, Use

DOMAIN = "opgraft"
VERSION = 1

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
    node.attributes.clear()
    for attribute in ir.convenience.convert_attributes(
        {**attributes, **plugin_attributes(node.op_type)}
    ):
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
