"""From a module to ONNX, with our operators as our nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir
import torch
from onnx.defs import OpSchema
from torch import Tensor, nn

from opgraft.errors import install_extra, require
from opgraft.graph import nodes
from opgraft.operators import records
from opgraft.ops.record import Use
from opgraft.torch.dispatch import EXPORTS

OPSET = 20
_BFLOAT16_OPSET = 22  # the first in which Conv and the pools take that type

_ATTRIBUTE_TYPES = {
    getattr(onnx.AttributeProto, name): getattr(OpSchema.AttrType, name)
    for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "TENSOR")
}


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
    """Add one of our nodes to the graph that the exporter is recording."""
    values = require("onnxscript.values", install_extra("torch"))
    record = records()[op_type]
    description = record.description
    inputs = [
        _as_tensor(v) if rule.sizes else v
        for v, rule in zip(inputs, description.inputs, strict=True)
    ]
    use = Use(options, lambda: inputs[description.typed_by or 0].dtype.numpy())
    attributes = record.attributes(use) | nodes.plugin_attributes(op_type)
    declared = [onnx.helper.make_attribute(name, value) for name, value in attributes.items()]
    input_names, output_names = description.input_names, description.output_names
    any_type = [
        f"tensor({name})"
        for name in ("float", "double", "float16", "bfloat16", "uint8", "bool", "int32", "int64")
    ]
    schema = OpSchema(
        op_type,
        nodes.DOMAIN,
        nodes.VERSION,
        inputs=[OpSchema.FormalParameter(name, f"T_{name}") for name in input_names],
        outputs=[OpSchema.FormalParameter(name, f"T_{name}") for name in output_names],
        type_constraints=[(f"T_{name}", any_type, "") for name in (*input_names, *output_names)],
        attributes=[OpSchema.Attribute(a.name, _ATTRIBUTE_TYPES[a.type], "") for a in declared],
    )
    operator = values.Op(values.Opset(nodes.DOMAIN, nodes.VERSION), op_type, schema)
    return operator(
        *inputs,
        **{
            n: onnx_ir.tensor(v) if isinstance(v, onnx.TensorProto) else v
            for n, v in attributes.items()
        },
    )


def _translation(export: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: export(_emit, *arguments)


def to_onnx(
    module: nn.Module,
    tensors: Sequence[Tensor],
    dynamic_shapes: Any,
    program: torch.export.ExportedProgram | None = None,
) -> tuple[onnx_ir.Model, torch.export.ExportedProgram | None]:
    """Run PyTorch's own exporter, with all its ways to trace, or on a finished trace."""
    held = (*tensors, *module.parameters())
    narrow = torch.is_autocast_enabled("cpu") or any(t.dtype == torch.bfloat16 for t in held)
    exported = torch.onnx.export(
        program or module,
        tuple(tensors),
        dynamo=True,
        dynamic_shapes=dynamic_shapes,
        opset_version=_BFLOAT16_OPSET if narrow else OPSET,
        custom_translation_table={op: _translation(export) for op, export in EXPORTS.items()},
        verbose=False,
    )
    assert exported is not None
    return exported.model, exported.exported_program
