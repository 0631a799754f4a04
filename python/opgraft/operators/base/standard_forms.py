"""Standard forms: the local functions that a runtime without our library runs for a node.

TensorRT's parser knows a function by its name alone. So each operator has one function, which
reads every option from the node's attributes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from opgraft.operators import records
from opgraft.operators.base import nodes, writer
from opgraft.operators.base.description import OptionRule

MIN_OPSET = 16
MIN_IR_VERSION = 9  # the first with defaults for a function's attributes

# TensorRT's parser confuses a function's tensors with the graph's when they share a name.
_PREFIX = "opgraft_form_"


def _declared(rule: OptionRule) -> ir.Attr:
    default = rule.unwrap(rule.fallback)
    if rule.kind == "float64":  # ONNX's float attributes are float32
        return ir.AttrTensor(rule.name, ir.tensor(np.array(default, np.float64)))
    kind = ("INT" if rule.kind == "int64" else "FLOAT") + "S" * rule.is_list
    return ir.Attr(rule.name, ir.AttributeType[kind], None if rule.required else default)


def standard_function(op_type: str, opset: int) -> ir.Function:
    op, record = writer.Writer(f"{_PREFIX}{op_type}_"), records()[op_type]
    description = record.description
    inputs = [op.input(_PREFIX + name) for name in description.input_names]
    declared = [_declared(rule) for rule in description.options]
    options = {option.name: op.attribute(option.name, option.type) for option in declared}
    results = record.standard_form(op, inputs, options, None)
    body = op.finish(results, [_PREFIX + name for name in description.output_names], opset)
    declared += map(_without_default, nodes.plugin_attributes(op_type))
    return ir.Function(nodes.DOMAIN, op_type, graph=body, attributes=declared)


def _without_default(name: str) -> ir.Attr:
    return ir.Attr(name, ir.AttributeType.UNDEFINED, None)


def used_operators(model: ir.Model) -> set[str]:
    """Return the types of our nodes, those inside other people's functions too."""
    graphs = model.graph, *(function.graph for function in model.functions.values())
    return {n.op_type for graph in graphs for n in graph.all_nodes() if n.domain == nodes.DOMAIN}


def remove_standard_forms(model: ir.Model) -> None:
    """Remove our functions and our domain's import, in place."""
    for key in [key for key in model.functions if key[0] == nodes.DOMAIN]:
        del model.functions[key]
    model.opset_imports.pop(nodes.DOMAIN, None)


def write_standard_forms(model: ir.Model) -> None:
    """Replace our functions by those that the nodes need. The opset is at least `MIN_OPSET`."""
    remove_standard_forms(model)
    if used := used_operators(model):
        opset = model.opset_imports.setdefault("", writer.OPSET)
        model.opset_imports[nodes.DOMAIN] = nodes.VERSION
        model.ir_version = max(model.ir_version, MIN_IR_VERSION)
        for op_type in sorted(op_type for op_type in used if op_type in records()):
            function = standard_function(op_type, opset)
            model.functions[function.identifier()] = function


Call = tuple[ir.Node, ir.Function]  # a node of the user's, and the form that was traced for it

_OVERLOAD_IR_VERSION = 10  # the first in which a function has an overload and metadata


def _constants(function: ir.Function) -> Iterator[tuple[ir.Node, ir.Attr]]:
    """Yield the attributes of the function's nodes that hold values."""
    for node in function.all_nodes():
        for attribute in list(node.attributes.values()):
            if not attribute.is_ref() and attribute.type != ir.AttributeType.GRAPH:
                yield node, attribute


def _structure(function: ir.Function) -> bytes:
    """Return what two functions share if they differ in their constants alone."""
    blank = function.clone()
    blank.attributes.clear()
    for node, attribute in _constants(blank):
        node.attributes.add(ir.RefAttr(attribute.name, "constant", attribute.type))
    return bytes(ir.serde.serialize_function(blank).SerializeToString())


def _merged(calls: Sequence[Call]) -> ir.Function:
    """Each constant in which the functions differ becomes a further attribute of the nodes."""
    merged = calls[0][1].clone()
    columns = zip(_constants(merged), *(_constants(form) for _, form in calls), strict=True)
    for number, ((holder, shared), *own) in enumerate(columns):
        if any(ir.to_proto(attribute) != ir.to_proto(shared) for _, attribute in own):
            name = f"standard_form_{number}"
            for (node, _), (_, attribute) in zip(calls, own, strict=True):
                node.attributes.add(ir.Attr(name, attribute.type, attribute.value))
            holder.attributes.add(ir.RefAttr(shared.name, name, shared.type))
    merged.attributes.clear()
    for name in sorted({name for node, _ in calls for name in node.attributes}):
        merged.attributes.add(_without_default(name))
    return merged


def attach(model: ir.Model, calls: Sequence[Call]) -> int:
    """Give the user's nodes of one type as few functions as serve them all, and count those."""
    kind = calls[0][0].op_identifier()[:2]
    for earlier in [key for key in model.functions if key[:2] == kind]:
        del model.functions[earlier]
    groups: dict[bytes, list[Call]] = {}
    for node, form in calls:
        groups.setdefault(_structure(form), []).append((node, form))
    for number, group in enumerate(groups.values()):
        function = _merged(group)
        function.overload = f"variant_{number}" if number else ""
        function.metadata_props[nodes.FORM_KEY] = str(nodes.FORM_VERSION)
        model.functions[function.identifier()] = function
        for node, _ in group:
            node.overload = function.overload
    model.ir_version = max(model.ir_version, _OVERLOAD_IR_VERSION)
    return len(groups)
