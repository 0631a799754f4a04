"""Small models around our nodes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx
from onnx import helper

import opgraft
from opgraft.graph import functions, nodes
from opgraft.moved import earlier_names
from opgraft.ops import calling
from opgraft.ops.arrays import TYPE_CODES, Array
from opgraft.ops.record import Record, Use


def tensor(name: str, dtype: str, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TYPE_CODES[dtype], shape)


def make_model(
    body: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    model = helper.make_model(
        helper.make_graph(body, "opgraft", inputs, outputs),
        opset_imports=[helper.make_opsetid("", functions.OPSET)],
        ir_version=functions.MIN_IR_VERSION,
        producer_name="opgraft",
        producer_version=opgraft.__version__,
    )
    return functions.add_standard_forms(model)


def example_model(
    record: Record, attributes: Mapping[str, Any], inputs: Sequence[Array]
) -> onnx.ModelProto:
    """Return a model of one node, for inputs of these types and ranks."""
    description = record.description
    planned, _ = description.node(attributes).plan(calling.layouts(inputs), False)
    use = Use(record.options(attributes), lambda: inputs[description.typed_by or 0].dtype)
    names = description.input_names, description.output_names
    return make_model(
        [nodes.make_node(description.op_type, *names, None, record.attributes(use))],
        [
            tensor(rule.name, array.dtype.name, array.shape if rule.sizes else [None] * array.ndim)
            for rule, array in zip(description.inputs, inputs, strict=True)
        ],
        [
            helper.make_tensor_value_info(name, code, [None] * len(shape))
            for name, (code, shape) in zip(description.output_names, planned, strict=True)
        ],
    )


if not TYPE_CHECKING:  # which would then accept any name
    __getattr__ = earlier_names(__name__)
