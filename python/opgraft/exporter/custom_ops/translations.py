"""The table that turns our PyTorch operators into our nodes, for PyTorch's ONNX exporter."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir
import torch
from onnx.defs import OpSchema
from torch import Tensor, nn

from opgraft.errors import install_extra, require
from opgraft.operators import records
from opgraft.operators.base import nodes
from opgraft.operators.base.record import Use
from opgraft.operators.base.torch_dispatch import EXPORTS, Function

# From opset 19, Resize, Pad and Equal have no CUDA kernels in the ONNX Runtime of Triton 26.04.
OPSET = 18
LATER_OPSET = 20  # for a model that does not fit OPSET
BFLOAT16_OPSET = 22  # the first in which Conv and the pools take that type
_ATTRIBUTE_TYPES = {
    getattr(onnx.AttributeProto, name): getattr(OpSchema.AttrType, name)
    for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS", "TENSOR")
}


def usual_opset(module: nn.Module, tensors: Sequence[Tensor]) -> int:
    held = (*tensors, *module.parameters())
    narrow = torch.is_autocast_enabled("cpu") or any(t.dtype == torch.bfloat16 for t in held)
    return BFLOAT16_OPSET if narrow else OPSET


def record_node(
    domain: str, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
) -> Any:
    """Add a node that ONNX does not know to the graph that the exporter is recording."""
    values = require("onnxscript.values", install_extra("torch"))
    declared = [onnx.helper.make_attribute(name, value) for name, value in attributes.items()]
    any_type = sorted(onnx.defs.get_schema("Shape").inputs[0].types)
    names = [f"tensor_{slot}" for slot in range(len(inputs) + outputs)]
    formals = [OpSchema.FormalParameter(name, f"T_{name}") for name in names]
    schema = OpSchema(
        op_type,
        domain,
        nodes.VERSION,
        inputs=formals[: len(inputs)],
        outputs=formals[len(inputs) :],
        type_constraints=[(f"T_{name}", any_type, "") for name in names],
        attributes=[OpSchema.Attribute(a.name, _ATTRIBUTE_TYPES[a.type], "") for a in declared],
    )
    operator = values.Op(values.Opset(domain, nodes.VERSION), op_type, schema)
    return operator(*inputs, **{a.name: onnx_ir.from_proto(a).value for a in declared})


def node_attributes(op_type: str, use: Use) -> dict[str, Any]:
    return records()[op_type].attributes(use) | nodes.plugin_attributes(op_type)


def _as_tensor(sizes: Sequence[Any]) -> Any:
    """Join a list of sizes, each a number or a traced scalar."""
    op = require("onnxscript", install_extra("torch")).opset18
    parts = [
        op.Constant(value_ints=[size])
        if isinstance(size, int)
        else op.Reshape(size, op.Constant(value_ints=[1]))
        for size in sizes
    ]
    return op.Concat(*parts, axis=0)


def _emit(op_type: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    description = records()[op_type].description
    inputs = [
        _as_tensor(v) if rule.sizes and isinstance(v, Sequence) else v
        for v, rule in zip(inputs, description.inputs, strict=True)
    ]
    use = Use(options, lambda: inputs[description.typed_by or 0].dtype.numpy())
    attributes = node_attributes(op_type, use)
    return record_node(nodes.DOMAIN, op_type, inputs, attributes, len(description.outputs))


def _translation(export: Function) -> Function:
    return lambda *arguments: export(_emit, *arguments)


def translations() -> dict[Any, Function]:
    """Return the `custom_translation_table` with which `torch.onnx.export` writes our nodes.

    Call `add_standard_forms` on the result, so that the file also runs without our library.
    """
    return {operator: _translation(export) for operator, export in EXPORTS.items()}
