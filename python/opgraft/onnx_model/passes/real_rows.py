"""Skips the rows whose results are thrown away, such as a detector's rows of padding.

A graph with fixed shapes computes every row, and then masks some with `Where(keep, result, 0)`.
If the nodes before that treat each row on its own, they can run on the kept rows only.
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, RESHAPING_OPS
from opgraft.onnx_model.editing import known_shape
from opgraft.operators.base import nodes
from opgraft.operators.base.writer import INT64, Value, Writer

# In a node's metadata: it picks the kept rows, or puts their results back.
_KEY = "opgraft.real_rows"

# Each input has rows, or is broadcast along them.
_ELEMENTWISE = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "DequantizeLinear", "Div", "Elu"),
    *("Equal", "Erf", "Exp", "Floor", "GatherElements", "Gelu", "Greater", "GreaterOrEqual"),
    *("HardSigmoid", "HardSwish", "Identity", "LayerNormalization", "LeakyRelu", "Less", "Log"),
    *("LessOrEqual", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "QuantizeLinear"),
    *("Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh", "Where"),
}
# The first input has rows. The others are weights or settings.
_LAYERS = {
    *("ArgMax", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Flatten", "Gather"),
    *("GlobalAveragePool", "InstanceNormalization", "MaxPool", "Pad", "ReduceMax", "ReduceMean"),
    *("ReduceSum", "Reshape", "Resize", "Slice", "Softmax", "Split", "Squeeze", "TopK"),
    *("Transpose", "Unsqueeze"),
}

Rows = int | ir.SymbolicDim


def _has_rows(value: ir.Value | None, rows: Rows) -> bool:
    return (known_shape(value) or ())[:1] == (rows,)


def _setting(node: ir.Node, schema: onnx.defs.OpSchema, name: str) -> list[float] | None:
    """Read an attribute, its default or a constant input. None: it is not known."""
    if formal := schema.attributes.get(name):
        default = formal.default_value.name and ir.serde.deserialize_attribute(formal.default_value)
        given = node.attributes.get(name, default)
        return np.ravel(given.value).tolist() if given else None
    inputs = dict(zip((formal.name for formal in schema.inputs), node.inputs, strict=False))
    held = editing.constant(inputs.get(name))
    return None if held is None else held.numpy().ravel().tolist()


def _leaves_rows_alone(node: ir.Node, opset: int) -> bool:
    """Say whether the settings keep the node from working along the first axis."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    counted = node.outputs[0] if node.op_type == "Unsqueeze" else node.inputs[0]
    rank = len(known_shape(counted) or [1])
    names = {*schema.attributes, *(formal.name for formal in schema.inputs)}

    def holds(name: str, rule: Callable[[list[float]], bool]) -> bool:
        return bool((values := _setting(node, schema, name)) and rule(values))

    match node.op_type:
        case "Pad":
            is_plain = not any(node.inputs[3:])
            return is_plain and holds("pads", lambda pads: not any(pads[::rank]))
        case "Resize":
            is_plain = "axes" not in node.attributes and not any(node.inputs[1:2])
            return is_plain and holds("scales", lambda scales: scales[0] == 1)
        case "Transpose":
            return holds("perm", lambda order: order[0] == 0)
        case "Reshape":
            return all(isinstance(n, int) and n for n in (known_shape(node.outputs[0]) or ())[1:])
        case "BatchNormalization" | "MaxPool":  # statistics and indices count across the rows
            return len(node.outputs) == 1
    return all(holds(n, lambda axes: all(a % rank for a in axes)) for n in names & {"axis", "axes"})


def _inputs_with_rows(node: ir.Node, rows: Rows, opset: int) -> list[int]:
    """Return the slots from which each row of the results is computed on its own, or else none."""
    shapes = {slot: s for slot, s in enumerate(map(known_shape, node.inputs)) if s is not None}
    is_known = len(shapes) == len(editing.inputs(node)) and not node.domain
    if not is_known or not all(_has_rows(value, rows) for value in node.outputs):
        return []
    rank = len(known_shape(node.outputs[0]) or ())
    if node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0:
        return [1] if _has_rows(node.inputs[1], rows) else []
    if node.op_type in ("Gemm", "MatMul"):
        if node.attributes.get_int("transA") or min(len(shapes[0]), len(shapes[1])) < 2:
            return []
        if len(shapes[1]) == 2:
            del shapes[1]
    elif node.op_type not in _ELEMENTWISE | _LAYERS or not _leaves_rows_alone(node, opset):
        return []
    elif node.op_type in _LAYERS:
        return [0] if _has_rows(node.inputs[0], rows) else []
    slots = [slot for slot, shape in shapes.items() if len(shape) == rank and shape[0] != 1]
    return slots if all(shapes[slot][0] == rows for slot in slots) else []


def _is_masking(node: ir.Node) -> bool:
    """A first test that needs no shapes, which take long to infer."""
    if node.domain or node.op_type != "Where" or len(editing.inputs(node)) != 3:
        return False
    source = editing.inputs(node)[0].producer()
    return bool(source and source.op_type in RESHAPING_OPS and editing.constant(node.inputs[2]))


def _nodes_before(where: ir.Node, model: ir.Model) -> dict[ir.Node, list[int]]:
    """Find the nodes that work row by row, and only for `where`. Give their inputs with rows."""
    keep, result = (known_shape(value) or () for value in where.inputs[:2])
    if not keep or keep != (*result[:1], *[1] * (len(result) - 1)):
        return {}
    rows, is_masked, found = keep[0], {(where, 1)}, {}
    masked = known_shape(where.outputs[0]) or keep
    if rows in (0, 1, ir.SymbolicDim(None)) or len(masked) != len(keep):
        return {}
    for node in reversed(model.graph):
        uses = [use for value in node.outputs for use in value.uses()]
        if not uses or not is_masked.issuperset(uses):
            continue
        is_output = any(value.is_graph_output() for value in node.outputs)
        if not is_output and (slots := _inputs_with_rows(node, rows, model.opset_imports[""])):
            found[node] = slots
            is_masked.update((node, slot) for slot in slots)
    return found


def _skip_rows(where: ir.Node, before: dict[ir.Node, list[int]], model: ir.Model) -> None:
    graph, editor = model.graph, editing.Editor(model)
    op = Writer(editor.fresh(f"{nodes.label(where)}_rows") + "/")
    keep = op.Reshape(op.value(editing.inputs(where)[0]), [-1])
    every = op.Range(0, op.Size(keep), 1)
    wanted = keep | every.equals(0)  # since not every kernel takes an empty tensor
    # The rows to compute, and each row's place among those.
    chosen, places = op.Compress(every, wanted, axis=0), op.CumSum(wanted.to(INT64), 0) - 1
    picked: dict[ir.Value, ir.Value] = {}

    def pick(node: ir.Node, slot: int, numbers: Value) -> None:
        if (value := node.inputs[slot]) and value not in picked:
            picked[value] = op.Gather(value, numbers).raw
            picked[value].type = value.type
        node.replace_input_with(slot, value and picked[value])

    for node, slots in before.items():
        for slot in slots:
            if (value := node.inputs[slot]) and value.producer() not in before:
                pick(node, slot, chosen)
        if node.op_type == "Reshape":
            sizes = np.array([-1, *(known_shape(node.outputs[0]) or ())[1:]], np.int64)
            node.replace_input_with(1, op.value(sizes).raw)
    pick(where, 1, places)
    editing.inputs(where)[1].shape = where.outputs[0].shape
    for value in (value for node in before for value in node.outputs):
        # Under its old name, it would be compared with a value that has every row.
        value.name = editor.fresh(f"{value.name}_real_rows")
        value.shape = ir.Shape([None, *(known_shape(value) or ())[1:]])
    written = op.take([places], editor.opset)
    for node in written:
        node.metadata_props.update({_KEY: "1"} if node.op_type == "Gather" else {})
    graph.insert_before(where, written)
    graph.sort()


def skip_masked_rows(model: ir.Model) -> bool:
    masking, changed = list(filter(_is_masking, model.graph)), False
    # Before opset 13, Softmax joins axes, and a Writer cannot write every node.
    if not masking or model.opset_imports.get("", 0) < 13:
        return False
    if not all(known_shape(value) for where in masking for value in where.inputs[:2]):
        editing.infer_types(model)
    for where in masking:
        before = _nodes_before(where, model)
        if any(node.op_type in HEAVY_OPS for node in before):
            _skip_rows(where, before, model)
            changed = True
    if changed:
        editing.remove_unused(model)
    return changed


def restore_masked_rows(model: ir.Model) -> bool:
    """Compute every row again, so that no shape depends on the data."""
    marked = [node for node in model.graph if _KEY in node.metadata_props]
    for node in marked:
        node.outputs[0].replace_all_uses_with(editing.inputs(node)[0])
    if marked:
        editing.remove_unused(model)
    return bool(marked)
