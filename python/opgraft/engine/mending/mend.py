"""Chooses the rewrites for a model that TensorRT has refused."""

from collections.abc import Collection
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import helper, inliner
from onnx_ir.passes.common import RemoveUnusedNodesPass

from opgraft.engine.mending import narrow_integers
from opgraft.engine.mending.biases import DequantizeBiases
from opgraft.engine.mending.loops import AddLoopConditions
from opgraft.graph import editing, functions, nodes, tensors


def _has_definition(op_type: str, opset: int) -> bool:
    if not onnx.defs.has(op_type, opset):
        return False
    schema = onnx.defs.get_schema(op_type, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def with_definitions(model: onnx.ModelProto, op_types: Collection[str]) -> list[str]:
    """Return those of the model's operators that ONNX defines by simpler ones."""
    opset = functions.opset_version(model)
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
    return narrow_integers.occur_in(model) or bool(model.graph.sparse_initializer)


def tidy(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto | None:
    """Apply every rewrite that loses no fused layer. Return None if none changes the model."""
    odd = has_odd_tensors(model)
    loaded = editing.from_proto(model, keep_plugins=True)
    ir.external_data.set_base_dir(loaded.graph, folder)
    before = _outline(loaded)
    widening = [narrow_integers.WidenIntegers(loaded)] if odd else []
    passes = DequantizeBiases(), AddLoopConditions(), *widening, RemoveUnusedNodesPass()
    ir.passes.Sequential(*passes)(loaded)
    return editing.to_proto(loaded) if odd or _outline(loaded) != before else None


def _outline(model: ir.Model) -> list[tuple[str, int]]:
    return [(node.op_type, len(editing.outputs(node))) for node in model.graph.all_nodes()]
