"""Gives the search for the best of many scores to our CPU kernel, which uses vectors."""

import math

import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.operators.base import nodes

# With fewer, there is little time to save. A size that can vary counts as 1.
_LEAST_VALUES = 100_000
_MOST_AXES = 8


def _number(value: ir.Value | None) -> int | None:
    held = editing.constant(value)
    return int(held.numpy().item()) if held is not None and held.size == 1 else None


def use_fast_top_k(model: ir.Model) -> bool:
    found = {
        node: count
        for node in model.graph
        if node.op_type == "TopK" and not node.domain and node.attributes.get_int("largest") != 0
        if len(node.inputs) == len(editing.outputs(node)) == 2
        and (count := _number(node.inputs[1]))
    }
    if any(editing.known_shape(node.inputs[0]) is None for node in found):
        editing.infer_types(model)
    changed = False
    for node, count in found.items():
        scores, shape = editing.inputs(node)[0], editing.known_shape(node.inputs[0]) or ()
        is_large = math.prod(n for n in shape if isinstance(n, int)) >= _LEAST_VALUES
        if not is_large or scores.dtype != ir.DataType.FLOAT or len(shape) > _MOST_AXES:
            continue
        axis = range(len(shape))[node.attributes.get_int("axis", -1)]
        node.domain, node.op_type, node.version = nodes.DOMAIN, "FastTopK", None
        node.resize_inputs(1)
        nodes.set_attributes(node, {"k": count, "axis": axis})
        model.opset_imports[nodes.DOMAIN], changed = nodes.VERSION, True
    if changed:
        editing.remove_unused(model)
    return changed
