"""Gives the sixty small nodes after a YOLO head to one CPU kernel, and takes them back."""

import functools
import itertools

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.operators import yolo_head
from opgraft.operators.base import nodes
from opgraft.operators.base.record import Options
from opgraft.operators.base.writer import Writer

_OP_TYPE = "YoloDetections"


def _is_like(
    wanted: ir.Value | None, found: ir.Value | None, pairs: dict[ir.Value, ir.Value]
) -> bool:
    """Whether the same nodes compute both. `pairs` collects what each wanted value stands for."""
    if wanted is None or found is None:
        return wanted is found
    if pairs.get(wanted) is found:
        return True
    if wanted.is_graph_input():
        return pairs.setdefault(wanted, found) is found
    if (constant := editing.constant(wanted)) is not None:
        held = None if found.is_graph_input() else editing.constant(found)
        return held is not None and held.dtype == constant.dtype and np.array_equal(held, constant)
    pairs[wanted] = found
    one, other = wanted.producer(), found.producer()
    return (
        one is not None
        and other is not None
        and (one.domain, one.op_type, wanted.index())
        == (other.domain, other.op_type, found.index())
        and nodes.attribute_values(one) == nodes.attribute_values(other)
        and len(one.inputs) == len(other.inputs)
        and all(_is_like(*pair, pairs) for pair in zip(one.inputs, other.inputs, strict=True))
    )


def _inputs_of_steps(model: ir.Model, options: Options) -> list[ir.Value] | None:
    """Return the kernel's inputs if exactly these steps compute the model's outputs."""
    op, description, pairs = Writer(""), yolo_head.RECORD.description, dict[ir.Value, ir.Value]()
    inputs = [op.input(name) for name in description.input_names]
    results = yolo_head.around_fixed_nms(options, op, *inputs)
    steps = op.finish(results, description.output_names, model.opset_imports[""])
    if all(_is_like(*pair, pairs) for pair in zip(steps.outputs, model.graph.outputs, strict=True)):
        return [pairs[value] for value in steps.inputs]
    return None


def fuse_yolo_head(model: ir.Model) -> bool:
    outputs = list(model.graph.outputs)
    nms = outputs[3].producer() if len(outputs) == 4 else None
    if not nms or (nms.domain, nms.op_type) != (nodes.DOMAIN, "FixedNms"):
        return False
    for axis, first_class in itertools.product((1, 2), (4, 5)):
        options = nodes.node_options(nms) | {"axis": axis, "first_class": first_class}
        if options["max_outputs"] > 0 and (inputs := _inputs_of_steps(model, options)):
            results = [ir.Value(name=value.name) for value in outputs]
            model.graph.append(nodes.make_node(_OP_TYPE, inputs, results, None, options))
            for old, new in zip(outputs, results, strict=True):
                new.type = old.type
                editing.take_over_output(old, new)
            editing.remove_unused(model)
            return True
    return False


def unfuse_yolo_head(model: ir.Model) -> bool:
    found = [node for node in nodes.custom_nodes(model) if node.op_type == _OP_TYPE]
    for node in found:
        steps = functools.partial(yolo_head.around_fixed_nms, nodes.node_options(node))
        editing.replace_node(editing.Editor(model), node, steps)
    return bool(found)
