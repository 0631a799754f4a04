"""In-place rewrites of opgraft's nodes, and of the user's own."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import custom_nodes, editing
from opgraft.onnx_model.io import storage
from opgraft.onnx_model.passes.opset import add_standard_forms
from opgraft.operators import records
from opgraft.operators.base import nodes
from opgraft.operators.base.record import FormOptions, Options, Record, Use
from opgraft.operators.base.writer import Value, Writer


def _use(record: Record, node: ir.Node, options: Options) -> Use:
    def float_type() -> np.dtype[Any]:
        position = record.description.typed_by or 0
        element = editing.inputs(node)[position].dtype or node.outputs[0].dtype
        dtype = element.numpy() if element else None
        if dtype is None or dtype.name not in record.description.inputs[position].types:
            raise OpgraftError(
                f"the input of node {nodes.label(node)!r} must be of a float type, and it is "
                f"{dtype or 'unknown'}; cast it, or declare its type in the model"
            )
        return dtype

    return Use(options, float_type)


def _typed_nodes(model: ir.Model) -> list[ir.Node]:
    """Return our nodes, with the types of their tensors inferred."""
    if nodes.custom_nodes(model):
        add_standard_forms(model)  # inference sees our nodes through these
        editing.infer_types(model)
    return nodes.custom_nodes(model)


def _specialised_form(node: ir.Node, op: Writer, *inputs: Value) -> list[Value]:
    record, options = nodes.record_of(node), nodes.node_options(node)
    constants = {
        rule.name: op.value(np.array(options[rule.name], rule.kind))
        for rule in record.description.options
        if rule.name in options
    }
    use = _use(record, node, options)
    return record.standard_form(op, list(inputs), FormOptions(constants, use))


def inline_standard_forms(model: ir.Model) -> None:
    """Replace each of our nodes with standard operators, specialised to its options."""
    inline_nodes(model, _typed_nodes(model))
    nodes.remove_standard_forms(model)


def inline_nodes(model: ir.Model, chosen: list[ir.Node]) -> None:
    if chosen:
        editor = editing.Editor(model)
        for node in chosen:
            editing.replace_node(editor, node, functools.partial(_specialised_form, node))


def inline_own_forms(model: ir.Model) -> int:
    """Replace the user's own nodes with their standard forms, and return how many there were."""
    own = [operator for operator in custom_nodes.own_operators(model) if operator.has_function]
    kinds = {(operator.domain, operator.op_type) for operator in own}
    storage.inline(model, lambda function: (function.domain, function.name) in kinds)
    remaining = {operator.domain for operator in custom_nodes.operators(model)}
    for domain in {operator.domain for operator in own} - remaining:
        model.opset_imports.pop(domain, None)
    return sum(len(operator.calls) for operator in own)


def adopt_standard_nodes(model: ir.Model) -> int:
    """Turn ONNX's own nodes into ours where we have the same operator, and count them."""
    by_type = {record.replaces: record for record in records().values()}
    found = [n for n in model.graph.all_nodes() if n.op_type in by_type and not n.domain]
    if found:
        editing.infer_types(model)
    for node in found:
        record = by_type[node.op_type]
        use = _use(record, node, record.adopt(nodes.attribute_values(node)))
        node.domain, node.op_type, node.version = nodes.DOMAIN, record.description.op_type, None
        nodes.set_options(node, use)
    add_standard_forms(model)
    return len(found)


def prepare_for_plugins(model: ir.Model) -> None:
    """Give our nodes what TensorRT's plugins need: unique names, every field, and no bytes."""
    ours, editor = _typed_nodes(model), editing.Editor(model)
    editing.name_nodes(model)
    for node in ours:
        options, description = nodes.node_options(node), nodes.record_of(node).description
        nodes.set_attributes(node, options)
        # TensorRT takes neither type at a plugin. float16 holds all of their values exactly.
        for slot, value in enumerate(editing.inputs(node)):
            if value.dtype in (ir.DataType.UINT8, ir.DataType.BOOL):
                node.replace_input_with(slot, editor.cast(value, ir.DataType.FLOAT16))
        for value, rule in zip(node.outputs, description.outputs, strict=True):
            if rule.type == "bool" or options.get(rule.type_option or "") == ir.DataType.BOOL:
                _pass_through_float16(editor, value)


def _pass_through_float16(editor: editing.Editor, value: ir.Value) -> None:
    """Make a node return float16 in place of the bool `value`, and cast that back."""
    uses, name = value.uses(), editing.name(value)
    flags = editor.cast(value, ir.DataType.BOOL)
    for reader, slot in uses:
        reader.replace_input_with(slot, flags)
    if value.is_graph_output():
        editing.take_over_output(value, flags)
    value.name, flags.name = editor.fresh(f"{name}_float16"), name
    # ONNX Runtime infers no type for the output of a plugin, so this one is declared.
    editing.retype(value, ir.DataType.FLOAT16)


def move_to_domain(model: ir.Model, domain: str) -> None:
    """Hand our nodes to a runtime that offers the plugins under a domain of its own."""
    for node in nodes.custom_nodes(model):
        node.domain = domain
    nodes.remove_standard_forms(model)
    model.opset_imports.setdefault(domain, 1)


def shift_thresholds(model: ir.Model, amount: float, rounds_inputs: bool = False) -> int:
    """Move every threshold that is applied to a computed value, and return how many there are.

    An output that changes under a tiny shift rests on a tie, which rounding may break either way.
    """
    editing.infer_types(model)
    shifted = 0
    for node in nodes.custom_nodes(model):
        record = nodes.record_of(node)
        is_computed = rounds_inputs or node.inputs[0] not in model.graph.inputs
        options = record.shifted(nodes.node_options(node), amount, is_computed)
        if options is not None:
            nodes.set_options(node, _use(record, node, options))
            shifted += 1
    return shifted
