"""Chooses the rewrites for a model that TensorRT has refused."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
from onnx import inliner

from opgraft.engine.workarounds import integers
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.shapes import ShapeWalker
from opgraft.onnx_model.io import loading, serde
from opgraft.onnx_model.passes import opset, portable
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base.writer import OPSET, Value


def split_large_top_k(model: ir.Model, sizes: Sequence[Mapping[str, Shape]]) -> None:
    """Rewrite each TopK that passes TensorRT's limit at one of these input shapes, in place.

    This cannot wait for a refusal: the builder takes a `k` that varies, however large it may get.
    """
    found = [n for n in model.graph.all_nodes() if n.op_type == "TopK" and len(n.inputs) == 2]
    walkers, largest = [ShapeWalker(model, shapes) for shapes in sizes], dict[ir.Node, int]()
    for node, walker in itertools.product(found, walkers):
        k = walker.known_value(editing.inputs(node)[1])
        if k is not None and k.max() > largest.get(node, portable.LARGEST_TOP_K):
            largest[node] = int(k.max())
    if largest and model.opset_imports[""] < OPSET:
        opset.raise_opset(model, OPSET)
        return split_large_top_k(model, sizes)
    if largest:
        editing.infer_types(model)
    for node, most in largest.items():
        editing.replace_node(editing.Editor(model), node, partial(portable.write_top_k, node, most))


def _float_bias(node: ir.Node) -> Callable[..., list[Value]] | None:
    """TensorRT takes a quantised int32 bias only as a float constant."""
    held = [t for value in editing.inputs(node) if (t := editing.constant(value)) is not None]
    is_plain = node.attributes.keys().isdisjoint(("block_size", "output_dtype"))
    if not is_plain or len(held) < len(editing.inputs(node)):
        return None
    if held[0].dtype != ir.DataType.INT32 or len(held[0].shape) > 1:
        return None
    bias, scale, *zero = (tensor.numpy() for tensor in held)
    values = (bias - sum(zero)).astype(np.float32) * scale.astype(np.float32)
    return lambda op, *_: [op.value(np.asarray(values, scale.dtype).reshape(bias.shape))]


def _replacement(node: ir.Node) -> Callable[..., list[Value]] | None:
    """Return what writes a node in operators that TensorRT takes, if it needs that."""
    match "" if node.domain else node.op_type:
        case "DequantizeLinear":
            return _float_bias(node)
        case "DeformConv" if len(editing.inferred_shape(node.outputs[0]) or "NCHW") == 4:
            return partial(portable.write_deform_conv, node)
        case "Resize" if node.attributes.get_int("antialias"):
            modes = node.attributes.get_string
            if modes("mode") != "nearest" and "crop" not in modes(
                "coordinate_transformation_mode", ""
            ):
                return partial(portable.write_antialiased_resize, node)
    return None


def _add_condition(editor: editing.Editor, loop: ir.Node) -> None:
    name = editor.fresh(f"{loop.name}_condition")
    true = ir.node("Constant", [], {"value": ir.tensor(np.array(True))}, name=name)
    true.outputs[0].name = name
    loop.prepend(true)
    loop.replace_input_with(1, true.outputs[0])


def _has_definition(op_type: str, version: int) -> bool:
    if not onnx.defs.has(op_type, version):
        return False
    schema = onnx.defs.get_schema(op_type, version)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def with_definitions(model: ir.Model, op_types: Collection[str]) -> list[str]:
    """Return those of the model's operators that ONNX defines by simpler ones."""
    used = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    version = model.opset_imports.get("", 1)
    return sorted(op_type for op_type in used & set(op_types) if _has_definition(op_type, version))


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
    model = editing.normalized(model, keep_plugins=True)
    before, editor = _outline(model), editing.Editor(model)
    for node in list(model.graph.all_nodes()):
        if write := _replacement(node):
            editing.replace_node(editor, node, write)
        elif node.op_type == "Loop" and not node.domain and node.inputs[1:2] == (None,):
            _add_condition(editor, node)
    editing.remove_unused(model)
    if not integers.occur_in(model):
        return model if _outline(model) != before else None
    editing.infer_types(model)
    integers.widen(model)
    editing.remove_unused(model)
    return model


def _outline(model: ir.Model) -> list[tuple[str, int]]:
    return [(node.op_type, len(editing.outputs(node))) for node in model.graph.all_nodes()]
