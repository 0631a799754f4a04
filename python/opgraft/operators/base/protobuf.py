"""Our nodes, and small models around them, in protobuf: what `opgraft.graph` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from opgraft.operators.base import nodes, writer
from opgraft.operators.base.arrays import TYPE_CODES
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
        ir_version=nodes.MIN_IR_VERSION,
        producer_name="opgraft",
        producer_version=VERSION,
    )
    model.opset_imports[""] = writer.OPSET
    nodes.write_standard_forms(model)
    return ir.serde.serialize_model(model)
