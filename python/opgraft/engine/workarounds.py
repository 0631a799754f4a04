"""Rewrites that let TensorRT build a model, and do not change its results."""

import collections
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
from onnx import inliner

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.shapes import ShapeWalker
from opgraft.onnx_model.io import serde, storage
from opgraft.onnx_model.passes import opset, portable
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base.writer import INT64, OPSET, Value, Writer

_Type = ir.DataType

# uint8 is a type of an engine's inputs and outputs only, and they cast only to and from floats.
_WIDER: dict[int, ir.DataType] = {
    _Type.UINT8: _Type.FLOAT16,
    _Type.INT16: _Type.INT32,
    _Type.UINT16: _Type.INT32,
    _Type.UINT32: _Type.INT64,
}
# These only move, pick or compare values.
_SELECTING = frozenset(
    """ArgMax ArgMin Clip Concat DepthToSpace Equal Expand Flatten Gather GatherElements GatherND
    Greater GreaterOrEqual Identity If Less LessOrEqual Loop Max MaxPool Min Pad ReduceMax ReduceMin
    Reshape ReverseSequence Scan Shape Size Slice SpaceToDepth Split Squeeze Tile TopK Transpose
    Trilu Unsqueeze Where""".split()  # noqa: SIM905
)
_CASTS = ("Cast", "CastLike")
_CONSTANTS = ("Constant", "ConstantOfShape")
_ARITHMETIC = ("Abs", "Add", "Div", "Mod", "Mul", "Neg", "Sub")


def _resize_mode(node: ir.Node) -> str:
    is_cropped = "crop" in node.attributes.get_string("coordinate_transformation_mode", "")
    return "crop" if is_cropped else node.attributes.get_string("mode", "nearest")


def _can_be_wide(node: ir.Node) -> bool:
    """Say whether a node gives the same values in a wider type."""
    if node.op_type == "Resize":
        return _resize_mode(node) == "nearest"
    if node.op_type in ("ScatterElements", "ScatterND"):
        return node.attributes.get_string("reduction", "none") == "none"
    return not node.domain and node.op_type in (*_SELECTING, *_CASTS, *_CONSTANTS)


def _write_overflow(node: ir.Node, dtype: ir.DataType, op: Writer, *inputs: Value) -> list[Value]:
    """Compute in int64, overflow as `dtype` does, and return the result in the wider type."""
    if node.op_type in _CASTS:
        whole = inputs[0].to(INT64)
    else:
        options = {name: attribute.value for name, attribute in node.attributes.items()}
        whole = op.node(node.op_type, *(value.to(INT64) for value in inputs), **options)
    span = 1 << dtype.bitwidth
    if dtype.is_signed():
        return [(op.Mod(whole + span // 2, span) - span // 2).to(_WIDER[dtype])]
    return [op.Mod(whole, span).to(_WIDER[dtype])]


def _widen(editor: editing.Editor, value: ir.Value, dtype: ir.DataType, main: ir.Graph) -> None:
    """Other nodes keep the narrow type. TensorRT refuses those, and so computes nothing wrongly."""
    uses, producer = value.uses(), value.producer()
    is_at_the_edge = value.graph is main and dtype == _Type.UINT8
    if (is_at_the_edge and value.is_graph_input()) or (producer and not _can_be_wide(producer)):
        narrow, wide = value, editor.cast(value, _WIDER[dtype])
    else:
        wider = _WIDER[dtype].numpy()
        if producer and producer.op_type in _CONSTANTS:
            array = producer.attributes["value"].as_tensor().numpy()
            producer.attributes.add(ir.AttrTensor("value", ir.tensor(array.astype(wider))))
        elif value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype(wider))
        editing.retype(value, _WIDER[dtype])
        narrow, wide = editor.cast(value, dtype), value
    for node, slot in uses:
        node.replace_input_with(slot, wide if _can_be_wide(node) else narrow)
    if value.is_graph_output() and value is not (result := narrow if is_at_the_edge else wide):
        editing.take_over_output(value, result)


def _widen_integers(model: ir.Model) -> None:
    """Replace the integer types that TensorRT's layers lack by ones that hold every value."""
    editing.infer_types(model)
    editor, values = editing.Editor(model), filter(editing.is_tensor, editing.all_values(model))
    types = {value.name: value.dtype for value in values if value.dtype in _WIDER}
    for node in list(model.graph.all_nodes()):
        can_overflow = node.op_type in (*_CASTS, *_ARITHMETIC) and not node.domain
        if can_overflow and (dtype := types.get(node.outputs[0].name)):
            editing.replace_node(editor, node, partial(_write_overflow, node, dtype))
    for value in list(editing.all_values(model)):
        if dtype := types.get(value.name):
            _widen(editor, value, dtype, model.graph)
    editing.remove_unused(model)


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
            if _resize_mode(node) in ("linear", "cubic"):
                return partial(portable.write_antialiased_resize, node)
    return None


def _has_definition(node: ir.Node, version: int) -> bool:
    if node.domain or not onnx.defs.has(node.op_type, version):
        return False
    schema = onnx.defs.get_schema(node.op_type, version)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def expand(model: ir.Model, op_types: Collection[str]) -> tuple[ir.Model, list[str]]:
    """Replace these operators by ONNX's definitions of them. Also return those that were."""

    def counts(graph: ir.Graph) -> collections.Counter[str]:
        found = (node for node in graph.all_nodes() if node.op_type in op_types)
        return collections.Counter(n.op_type for n in found if _has_definition(n, version))

    version = model.opset_imports.get("", 1)
    if not (before := counts(model.graph)):
        return model, []
    editing.infer_types(model)  # a definition may depend on its inputs' types
    proto, chosen = serde.to_proto(model, for_a_file=False), [("", name) for name in before]
    try:
        proto = inliner.inline_selected_functions(proto, chosen, inline_schema_functions=True)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return model, []
    expanded = serde.from_proto(proto, storage.path_of(model))
    return expanded, sorted(before - counts(expanded.graph))


def rewrite(model: ir.Model, only_for_types: bool = False) -> ir.Model | None:
    """Return a copy with every rewrite that loses no fused layer, or None if none can help."""

    def outline() -> list[tuple[str, int]]:
        return [(node.op_type, len(editing.outputs(node))) for node in model.graph.all_nodes()]

    model = editing.normalized(model, keep_plugins=True)
    before, editor = outline(), editing.Editor(model)
    has_narrow_types = any(value.dtype in _WIDER for value in editing.all_values(model))
    if only_for_types and not has_narrow_types:
        return None
    for node in list(model.graph.all_nodes()):
        if write := _replacement(node):
            editing.replace_node(editor, node, write)
        elif node.op_type == "Loop" and not node.domain and node.inputs[1:2] == (None,):
            true = ir.Value(name=editor.fresh(f"{node.name}_condition"))
            node.prepend(ir.node("Constant", [], {"value": ir.tensor(True)}, outputs=[true]))
            node.replace_input_with(1, true)
    editing.remove_unused(model)
    if has_narrow_types:
        _widen_integers(model)
    return model if has_narrow_types or outline() != before else None
