"""Replaces the integer types that TensorRT's layers lack by wider ones that hold every value."""

import functools

import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.io import external_data
from opgraft.operators.base.writer import INT64, Value, Writer

_Type = ir.DataType

# uint8 is a type of an engine's inputs and outputs only, and they cast only to and from floats.
WIDER: dict[int, ir.DataType] = {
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


def occur_in(model: ir.Model) -> bool:
    found: set[object] = {value.dtype for value in model.graph.inputs}
    found |= {tensor.dtype for tensor in external_data.stored_tensors(model)}
    found |= {node.attributes.get_int("to") for node in model.graph.all_nodes() if not node.domain}
    return not found.isdisjoint(WIDER)


def _can_be_wide(node: ir.Node) -> bool:
    """Say whether a node gives the same values in a wider type."""
    if node.op_type == "Resize":
        cropped = "crop" in node.attributes.get_string("coordinate_transformation_mode", "")
        return node.attributes.get_string("mode", "nearest") == "nearest" and not cropped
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
    whole = (
        op.Mod(whole + span // 2, span) - span // 2 if dtype.is_signed() else op.Mod(whole, span)
    )
    return [whole.to(WIDER[dtype])]


def _widen_constant(value: ir.Value, wide: ir.DataType) -> None:
    if (node := value.producer()) and node.op_type in _CONSTANTS:
        array = node.attributes["value"].as_tensor().numpy().astype(wide.numpy())
        node.attributes.add(ir.AttrTensor("value", ir.tensor(array)))
    elif value.const_value is not None:
        value.const_value = ir.tensor(value.const_value.numpy().astype(wide.numpy()))


def _widen(editor: editing.Editor, value: ir.Value, dtype: ir.DataType, main: ir.Graph) -> None:
    """Other nodes keep the narrow type. TensorRT refuses those, and so computes nothing wrongly."""
    uses, producer = value.uses(), value.producer()
    is_at_the_edge = value.graph is main and dtype == _Type.UINT8
    if (is_at_the_edge and value.is_graph_input()) or (producer and not _can_be_wide(producer)):
        narrow, wide = value, editor.cast(value, WIDER[dtype])
    else:
        _widen_constant(value, WIDER[dtype])
        editing.retype(value, WIDER[dtype])
        narrow, wide = editor.cast(value, dtype), value
    for node, slot in uses:
        node.replace_input_with(slot, wide if _can_be_wide(node) else narrow)
    if value.is_graph_output() and value is not (result := narrow if is_at_the_edge else wide):
        editing.take_over_output(value, result)


def widen(model: ir.Model) -> None:
    """Works in place. It needs every value's type and a unique name, and leaves unused nodes."""
    editor, values = editing.Editor(model), filter(editing.is_tensor, editing.all_values(model))
    types = {value.name: value.dtype for value in values if value.dtype in WIDER}
    for node in list(model.graph.all_nodes()):
        can_overflow = node.op_type in (*_CASTS, *_ARITHMETIC) and not node.domain
        if can_overflow and (dtype := types.get(node.outputs[0].name)):
            editing.replace_node(editor, node, functools.partial(_write_overflow, node, dtype))
    for value in list(editing.all_values(model)):
        if dtype := types.get(value.name):
            _widen(editor, value, dtype, model.graph)
