"""Rewrites a half-precision graph to compute in float32, with or without its rounding.

ONNX Runtime's CPU provider runs most float16 nodes in float32 and drops the casts between them, and
it has hardly any bfloat16 kernels. It does keep a Cast to either type and back.
"""

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import EXACT_OPS
from opgraft.onnx_model.io import serde

FLOAT = ir.DataType.FLOAT
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")

_ROUNDED_ALREADY = EXACT_OPS | {"Constant", "If", "Loop", "Scan"}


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
        if (
            not (rounded and producer and editing.is_tensor(value))
            or producer.op_type in _ROUNDED_ALREADY
        ):
            result = value
        else:
            result = editor.cast(editor.cast(value, half), FLOAT)
    for node, slot in uses:
        node.replace_input_with(
            slot, editor.cast(result, half) if node.op_type == "BitCast" else result
        )
    if result is value or fed:
        return
    if value.is_graph_output():
        editing.take_over_output(value, result)
    elif not stored:
        value.name, result.name = result.name, value.name


def widened(model: ir.Model, *, rounded: bool) -> ir.Model:
    """Return a copy in float32. With `rounded`, each node's result is rounded to its own type.

    Values keep their names, and inputs their types. Half outputs become float32.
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
