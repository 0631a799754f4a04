"""Our nodes, and small models around them, in protobuf: what `opgraft.graph` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from opgraft.operators.base import calling, nodes, standard_forms, writer
from opgraft.operators.base.arrays import TYPE_CODES, Array
from opgraft.operators.base.record import Record, Use
from opgraft.support.version import VERSION


def make_node(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any]
) -> onnx.NodeProto:
    given, results = ([ir.Value(name=name) for name in names] for names in (inputs, outputs))
    return ir.serde.serialize_node(nodes.make_node(op_type, given, results, None, attributes))


def tensor(name: str, dtype: str, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TYPE_CODES[dtype], shape)


def make_model(
    body: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    model = ir.Model(
        ir.serde.deserialize_graph(helper.make_graph(body, "opgraft", inputs, outputs)),
        ir_version=standard_forms.MIN_IR_VERSION,
        producer_name="opgraft",
        producer_version=VERSION,
    )
    model.opset_imports[""] = writer.OPSET
    standard_forms.write_standard_forms(model)
    return ir.serde.serialize_model(model)


def example_model(
    record: Record, attributes: Mapping[str, Any], inputs: Sequence[Array]
) -> onnx.ModelProto:
    """Return a model of one node, for inputs of these types and ranks."""
    description = record.description
    planned, _ = description.node(attributes).plan(calling.layouts(inputs), False)
    use = Use(record.options(attributes), lambda: inputs[description.typed_by or 0].dtype)
    names = description.input_names, description.output_names
    return make_model(
        [make_node(description.op_type, *names, record.attributes(use))],
        [
            tensor(rule.name, array.dtype.name, array.shape if rule.sizes else [None] * array.ndim)
            for rule, array in zip(description.inputs, inputs, strict=True)
        ],
        [
            helper.make_tensor_value_info(name, code, [None] * len(shape))
            for name, (code, shape) in zip(description.output_names, planned, strict=True)
        ],
    )
