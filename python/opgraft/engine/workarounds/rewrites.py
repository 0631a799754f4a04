"""Chooses the rewrites for a model that TensorRT has refused."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, inliner
from onnx_ir.passes.common import RemoveUnusedNodesPass

from opgraft.engine.workarounds import integers
from opgraft.onnx_model import editing, tensors
from opgraft.operators.base import nodes, standard_forms


def _is_integer_bias(node: ir.Node) -> bool:
    if node.op_type != "DequantizeLinear" or node.domain:
        return False
    bias, *others = (ir.convenience.get_const_tensor(v) for v in node.inputs if v is not None)
    return (
        bias is not None
        and bias.dtype == ir.DataType.INT32
        and len(bias.shape) <= 1
        and all(tensor is not None for tensor in others)
        and not any(name in node.attributes for name in ("block_size", "output_dtype"))
    )


class DequantizeBiases(ir.passes.InPlacePass):
    """Leaves the integers behind, unused."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        biases = list(filter(_is_integer_bias, model.graph.all_nodes()))
        for node in biases:
            tensors = (ir.convenience.get_const_tensor(v) for v in node.inputs if v is not None)
            bias, scale, *zero = (tensor.numpy() for tensor in tensors if tensor is not None)
            whole = (bias - zero[0] if zero else bias).astype("float32")
            values = (whole * scale.astype("float32")).astype(scale.dtype).reshape(bias.shape)
            constant = ir.node("Constant", [], {"value": ir.tensor(values)}, name=node.name)
            assert node.graph is not None
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], [constant], node.outputs, constant.outputs
            )
        return ir.passes.PassResult(model, modified=bool(biases))


class AddLoopConditions(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = editing.Editor(model)
        loops = [
            node
            for node in model.graph.all_nodes()
            if node.op_type == "Loop" and not node.domain and node.inputs[1:2] == (None,)
        ]
        for loop in loops:
            name = editor.fresh(f"{loop.name}_condition")
            true = ir.node("Constant", [], {"value": ir.tensor(np.array(True))}, name=name)
            true.outputs[0].name = name
            loop.prepend(true)
            loop.replace_input_with(1, true.outputs[0])
        return ir.passes.PassResult(model, modified=bool(loops))


def _has_definition(op_type: str, opset: int) -> bool:
    if not onnx.defs.has(op_type, opset):
        return False
    schema = onnx.defs.get_schema(op_type, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def with_definitions(model: onnx.ModelProto, op_types: Collection[str]) -> list[str]:
    """Return those of the model's operators that ONNX defines by simpler ones."""
    opset = standard_forms.opset_version(model)
    used = {node.op_type for node in nodes.all_nodes(model) if not node.domain}
    return sorted(op_type for op_type in used & set(op_types) if _has_definition(op_type, opset))


def expand(model: onnx.ModelProto, chosen: Collection[str]) -> onnx.ModelProto | None:
    """Return the model with these operators' definitions in their place, or None if none fits."""
    users = [n for n in nodes.all_nodes(model) if n.op_type in chosen and not n.domain]
    if not users:
        return None
    # A definition may depend on its inputs' types.
    types = tensors.value_types(model)
    declared = {value.name for value in (*model.graph.input, *model.graph.value_info)}
    model.graph.value_info.extend(
        helper.make_value_info(name, types[name])
        for name in sorted({name for node in users for name in node.input} - declared)
        if name in types
    )
    try:
        expanded = inliner.inline_selected_functions(
            model, [("", op_type) for op_type in chosen], inline_schema_functions=True
        )
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    left = sum(n.op_type in chosen and not n.domain for n in nodes.all_nodes(expanded))
    return expanded if left < len(users) else None


def has_odd_tensors(model: onnx.ModelProto) -> bool:
    return integers.occur_in(model) or bool(model.graph.sparse_initializer)


def tidy(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto | None:
    """Apply every rewrite that loses no fused layer. Return None if none changes the model."""
    odd = has_odd_tensors(model)
    loaded = editing.from_proto(model, keep_plugins=True)
    ir.external_data.set_base_dir(loaded.graph, folder)
    before = _outline(loaded)
    widening = [integers.WidenIntegers(loaded)] if odd else []
    passes = DequantizeBiases(), AddLoopConditions(), *widening, RemoveUnusedNodesPass()
    ir.passes.Sequential(*passes)(loaded)
    return editing.to_proto(loaded) if odd or _outline(loaded) != before else None


def _outline(model: ir.Model) -> list[tuple[str, int]]:
    return [(node.op_type, len(editing.outputs(node))) for node in model.graph.all_nodes()]
