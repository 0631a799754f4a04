"""The precision of a model and of its values, and a float32 twin of a half-precision model."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import custom_nodes, editing
from opgraft.onnx_model.analysis.dataflow import EXACT_OPS, Flow
from opgraft.onnx_model.io import serde

FLOAT = ir.DataType.FLOAT
HALVES = custom_nodes.HALVES
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")

_ROUNDED_ALREADY = EXACT_OPS | {"Constant", "If", "Loop", "Scan"}


@dataclass(frozen=True)
class HalfFormat:
    type: ir.DataType
    opset: int  # the first in which Conv takes it
    refused: tuple[str, ...] = ()  # operators that ONNX allows it in, and TensorRT does not

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.numpy()

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    @property
    def whole_up_to(self) -> int:
        """Beyond this it skips whole numbers."""
        return int(2 << ml_dtypes.finfo(self.dtype).nmant)

    @property
    def has_short_range(self) -> bool:
        """Whether values that are ordinary in float32 can overflow or underflow it."""
        return self.type == ir.DataType.FLOAT16


FLOAT16 = HalfFormat(ir.DataType.FLOAT16, 1)
BFLOAT16 = HalfFormat(
    ir.DataType.BFLOAT16, 22, ("ConvTranspose", "GRU", "LSTM", "LpNormalization", "RNN")
)
BY_PRECISION = {"fp16": FLOAT16, "bf16": BFLOAT16}


Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
FINEST_FIRST: tuple[Precision, ...] = get_args(Precision)

_OF_TYPE: dict[int, Precision] = {
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
    **{dtype: "fp8" for dtype in ir.DataType if re.match(r"FLOAT\dE", dtype.name)},
}
_QUANTISED = ("Quantize", "Dequantize", "DynamicQuantize", "QLinear", "QGemm", "QAttention")


def is_quantised(op_type: str) -> bool:
    return op_type.startswith(_QUANTISED) or "Integer" in op_type or op_type.endswith("NBits")


def precision(model: ir.Model) -> Precision:
    """Name the narrowest number format that the model's weights, tensors or casts have."""
    weights = (weight for graph in model.graphs() for weight in graph.initializers.values())
    types: set[Any] = {v.dtype for v in (*model.graph.inputs, *model.graph.outputs, *weights)}
    found: set[Precision] = {"fp32"}
    for node in custom_nodes.all_nodes(model):
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                types.add(attribute.value.dtype)
            elif attribute.type == ir.AttributeType.INT and name in ("to", "output_dtype"):
                types.add(attribute.value)
        if is_quantised(node.op_type):
            found.add("int8")
    found |= {_OF_TYPE[code] for code in types if code in _OF_TYPE}
    return max(found, key=FINEST_FIRST.index)


def _own(value: ir.Value) -> Precision:
    producer = value.producer()
    # An input is exact: it has no other value than the one that it is given.
    if value.is_graph_input():
        return "fp32"
    if value.dtype is not None and value.dtype in _OF_TYPE:
        return _OF_TYPE[value.dtype]
    if producer is not None and is_quantised(producer.op_type):
        read = {_OF_TYPE.get(operand.dtype or 0) for operand in editing.inputs(producer)}
        return "fp8" if "fp8" in read else "int8"
    return "fp32"


def of_values(model: ir.Model, flow: Flow) -> dict[ir.Value, Precision]:
    """Give each value the lowest precision on the way to it."""
    own = {value: _own(value) for value in editing.all_values(model)}
    lowest = dict(own)
    for level in FINEST_FIRST[1:]:
        lowest |= dict.fromkeys(flow.downstream(v for v in own if own[v] == level), level)
    return lowest


def has_halves(model: ir.Model) -> bool:
    return any(value.dtype in HALVES for value in editing.all_values(model))


def has_bfloat16(model: ir.Model) -> bool:
    return any(value.dtype == ir.DataType.BFLOAT16 for value in editing.all_values(model))


def _widen_attributes(node: ir.Node) -> None:
    for key, attribute in list(node.attributes.items()):
        kind, value = attribute.type, attribute.value
        if key in TYPE_ATTRIBUTES and kind == ir.AttributeType.INT and value in HALVES:
            node.attributes[key] = ir.AttrInt64(key, int(FLOAT))
        elif kind == ir.AttributeType.TENSOR and value.dtype in HALVES:
            node.attributes[key] = ir.AttrTensor(key, ir.Tensor(value.numpy().astype(np.float32)))
        elif kind == ir.AttributeType.TYPE_PROTO and value.type.dtype in HALVES:
            typed = ir.Value(type=value.type)
            editing.retype(typed, FLOAT)
            node.attributes[key] = ir.Attr(key, kind, ir.TypeAndShape(typed.type, value.shape))


def _widen_value(editor: editing.Editor, value: ir.Value, rounded: bool, fed: bool) -> None:
    producer, half, uses = value.producer(), value.dtype, value.uses()
    assert half is not None
    stored = fed or value.is_initializer()
    if editing.is_tensor(value) and (stored or (producer and producer.op_type == "BitCast")):
        result = editor.cast(value, FLOAT)
    else:
        editing.retype(value, FLOAT)
        rounds = producer and producer.op_type not in _ROUNDED_ALREADY and editing.is_tensor(value)
        result = editor.cast(editor.cast(value, half), FLOAT) if rounded and rounds else value
    for node, slot in uses:
        reads_bits = node.op_type == "BitCast"
        node.replace_input_with(slot, editor.cast(result, half) if reads_bits else result)
    if result is value or fed:
        return
    if value.is_graph_output():
        editing.take_over_output(value, result)
    elif not stored:
        value.name, result.name = result.name, value.name


def widened(model: ir.Model, *, rounded: bool) -> ir.Model:
    """Return a copy in float32. With `rounded`, each node's result is rounded to its own type.

    Values keep their names, and inputs their types. Half outputs become float32.

    ONNX Runtime's CPU provider runs most float16 nodes in float32 and drops the casts between them,
    and it has hardly any bfloat16 kernels. It does keep a Cast to either type and back.
    """
    model = serde.copy(model)
    editor, fed = editing.Editor(model), set(model.graph.inputs)
    for node in model.graph.all_nodes():
        if node.op_type != "BitCast":
            _widen_attributes(node)
    for value in list(editing.all_values(model)):
        if value.dtype in HALVES:
            _widen_value(editor, value, rounded, value in fed)
    return model
