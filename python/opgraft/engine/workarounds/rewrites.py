"""Chooses the rewrites for a model that TensorRT has refused."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from onnx import inliner
from onnx_ir.passes.common import RemoveUnusedNodesPass

from opgraft.engine.workarounds import integers
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import loading, serde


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
    """Turns a quantised int32 bias into a float constant, which is what TensorRT takes."""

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


def with_definitions(model: ir.Model, op_types: Collection[str]) -> list[str]:
    """Return those of the model's operators that ONNX defines by simpler ones."""
    used = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    opset = model.opset_imports.get("", 1)
    return sorted(op_type for op_type in used & set(op_types) if _has_definition(op_type, opset))


def expand(model: ir.Model, op_types: Collection[str]) -> ir.Model | None:
    """Return the model with these operators' definitions in their place, or None if none fits."""

    def count(graph: ir.Graph) -> int:
        return sum(node.op_type in op_types and not node.domain for node in graph.all_nodes())

    if not op_types:
        return None
    editing.infer_types(model)  # a definition may depend on its inputs' types
    chosen = [("", op_type) for op_type in op_types]
    try:
        proto = inliner.inline_selected_functions(
            serde.to_proto(model), chosen, inline_schema_functions=True
        )
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    expanded = serde.from_proto(proto, loading.path_of(model))
    return expanded if count(expanded.graph) < count(model.graph) else None


def apply_workarounds(model: ir.Model) -> ir.Model | None:
    """Return a copy with every rewrite that loses no fused layer, or None if none changes it."""
    has_narrow_integers = integers.occur_in(model)
    model = editing.normalized(model, keep_plugins=True)
    before = _outline(model)
    widening = [integers.WidenIntegers(model)] if has_narrow_integers else []
    passes = DequantizeBiases(), AddLoopConditions(), *widening, RemoveUnusedNodesPass()
    ir.passes.Sequential(*passes)(model)
    return model if has_narrow_integers or _outline(model) != before else None


def _outline(model: ir.Model) -> list[tuple[str, int]]:
    return [(node.op_type, len(editing.outputs(node))) for node in model.graph.all_nodes()]
