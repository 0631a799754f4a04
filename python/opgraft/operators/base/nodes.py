"""Our ONNX nodes: making them, finding them and reading them."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import onnx
from onnx import AttributeProto, helper, numpy_helper

from opgraft.errors import ArgumentError, choices
from opgraft.operators import records
from opgraft.operators.base.record import Record

STANDARD_DOMAINS = ("", "ai.onnx")
DOMAIN = "opgraft"
VERSION = 1

# In a function's metadata: it stands in for a kernel, and is more than a way to group nodes.
FORM_KEY = "opgraft.standard_form"
FORM_VERSION = 1

# ONNX's checker demands a shape on every input and output, so a tensor of any rank is declared
# with an empty one, which ONNX Runtime does not enforce, and has this as its doc string.
ANY_RANK = "any rank"

MODULE_KEY = "opgraft.module"  # in a node's metadata: the PyTorch module that it came from

Body = TypeVar("Body", onnx.GraphProto, onnx.FunctionProto)


def plugin_attributes(op_type: str) -> dict[str, Any]:
    """Return what TensorRT needs on a node, beside its options."""
    attributes: dict[str, Any] = {"plugin_namespace": DOMAIN, "plugin_version": str(VERSION)}
    if sizes := records()[op_type].description.size_inputs:
        attributes["tensorrt_plugin_shape_input_indices"] = sizes
    return attributes


def make_node(
    op_type: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    name: str | None,
    attributes: dict[str, Any],
) -> onnx.NodeProto:
    """With no name, it is named after its first output."""
    return helper.make_node(
        op_type,
        records()[op_type].description.completed(inputs),
        outputs,
        f"{op_type}_{outputs[0]}" if name is None else name,
        domain=DOMAIN,
        **attributes | plugin_attributes(op_type),
    )


def graphs(graph: Body) -> Iterator[Body | onnx.GraphProto]:
    """Yield a graph or a function, and all of its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                for inner in attribute.graphs or [attribute.g]:
                    yield from graphs(inner)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in graphs(model.graph):
        yield from graph.node


def custom_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in all_nodes(model) if node.domain == DOMAIN]


def label(node: onnx.NodeProto) -> str:
    return node.name or f"{node.op_type}_{node.output[0] if node.output else ''}"


def attribute_values(node: onnx.NodeProto) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for attribute in node.attribute:
        kind, name = attribute.type, attribute.name
        if kind in (AttributeProto.INT, AttributeProto.FLOAT):
            values[name] = [helper.get_attribute_value(attribute)]
        elif kind in (AttributeProto.INTS, AttributeProto.FLOATS):
            values[name] = helper.get_attribute_value(attribute)
        elif kind == AttributeProto.TENSOR and attribute.t.data_type == onnx.TensorProto.DOUBLE:
            values[name] = numpy_helper.to_array(attribute.t).ravel().tolist()
        else:
            values[name] = attribute.s.decode(errors="replace")
    return values


def record_of(node: onnx.NodeProto) -> Record:
    if node.op_type not in records():
        raise ArgumentError(
            f"node {label(node)!r} ({node.op_type}): unknown operator; "
            f"{choices(node.op_type, records())}"
        )
    return records()[node.op_type]


def node_options(node: onnx.NodeProto) -> dict[str, Any]:
    """Check one of our nodes, and return its options with the defaults filled in."""
    record = record_of(node)
    inputs, outputs = record.description.input_names, record.description.output_names
    try:
        counts = sum(map(bool, node.input)), sum(map(bool, node.output))
        if counts != (len(inputs), len(outputs)) or counts != (len(node.input), len(node.output)):
            raise ArgumentError(
                f"it must have the inputs {', '.join(inputs)} and the outputs {', '.join(outputs)}"
            )
        return record.options(attribute_values(node))
    except ArgumentError as error:
        raise ArgumentError(f"node {label(node)!r} ({node.op_type}): {error}") from None


def given_names(graph: onnx.GraphProto) -> set[str]:
    """Return the values that no node computes."""
    return {value.name for value in graph.input} | {weight.name for weight in graph.initializer}
