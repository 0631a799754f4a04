"""In-place rewrites of the nodes of a model."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, inliner

from opgraft.errors import OpgraftError
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import custom_nodes
from opgraft.onnx_model.editing import NamePool
from opgraft.operators import records
from opgraft.operators.base import nodes, standard_forms
from opgraft.operators.base.record import Options, Record, Use
from opgraft.operators.base.writer import Value, Writer

Replacement = Callable[[onnx.NodeProto], Iterable[onnx.NodeProto] | None]


class Names(NamePool):
    """Hands out names that no value or node of a model has, or starts with."""

    def __init__(self, model: onnx.ModelProto) -> None:
        taken: set[str] = set()
        for graph in nodes.graphs(model.graph):
            taken.update(nodes.given_names(graph))
            taken.update(name for node in graph.node for name in (node.name, *node.output))
        super().__init__(taken | {name.rpartition("/")[0] for name in taken})


def replace_nodes(model: onnx.ModelProto, replacement: Replacement) -> None:
    """Put what `replacement` returns in each node's place. `None` keeps the node."""
    # Inner graphs first, since replacing a graph's nodes copies their subgraphs.
    for graph in reversed(list(nodes.graphs(model.graph))):
        changes = [(node, replacement(node)) for node in graph.node]
        if any(new is not None for _, new in changes):
            body = onnx.GraphProto(
                node=[n for old, new in changes for n in ([old] if new is None else new)]
            )
            del graph.node[:]
            graph.node.extend(body.node)


def _use(record: Record, node: onnx.NodeProto, options: Options, types: dict[str, int]) -> Use:
    def float_type() -> np.dtype[Any]:
        position = record.description.typed_by or 0
        element = types.get(node.input[position]) or types.get(node.output[0])
        dtype = helper.tensor_dtype_to_np_dtype(element) if element else None
        if dtype is None or dtype.name not in record.description.inputs[position].types:
            raise OpgraftError(
                f"the input of node {nodes.label(node)!r} must be of a float type, and it is "
                f"{dtype or 'unknown'}; cast it, or declare its type in the model"
            )
        return dtype

    return Use(options, float_type)


def inline_standard_forms(model: onnx.ModelProto) -> None:
    """Replace each of our nodes with standard operators, specialised to its options."""
    if not nodes.custom_nodes(model):
        return standard_forms.remove_standard_forms(model)
    standard_forms.add_standard_forms(model)
    names, types = Names(model), tensors.element_types(model)
    opset = standard_forms.opset_version(model)

    def inline(node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        if node.domain != nodes.DOMAIN:
            return None
        op = Writer(names.fresh(f"{nodes.label(node)}_standard") + "/")
        inputs = [Value(op, name) for name in node.input]
        record, options = nodes.record_of(node), nodes.node_options(node)
        constants = {
            rule.name: op.value(np.array(options[rule.name], rule.kind))
            for rule in record.description.options
            if rule.name in options
        }
        results = record.standard_form(op, inputs, constants, _use(record, node, options, types))
        body = op.finish(results, node.output)
        written = onnx.GraphProto(
            node=standard_forms.at_opset(body, node.input, node.output, opset)
        )
        # A form may take an option from `use` instead, and runtimes warn of an unused constant.
        read = {name for graph in nodes.graphs(written) for n in graph.node for name in n.input}
        unused = {constant.name for constant in constants.values()} - read
        return [n for n in written.node if n.output[0] not in unused]

    replace_nodes(model, inline)
    standard_forms.remove_standard_forms(model)


def inline_own_forms(model: onnx.ModelProto) -> int:
    """Replace the user's own nodes with their standard forms, and return how many there were."""
    own = [operator for operator in custom_nodes.own_operators(model) if operator.has_function]
    if not own:
        return 0
    count = sum(len(operator.calls) for operator in own)
    model.CopyFrom(inliner.inline_selected_functions(model, [(o.domain, o.op_type) for o in own]))
    gone = {o.domain for o in own} - {o.domain for o in custom_nodes.operators(model)}
    kept = [opset for opset in model.opset_import if opset.domain not in gone]
    del model.opset_import[:]
    model.opset_import.extend(kept)
    return count


def adopt_standard_nodes(model: onnx.ModelProto) -> int:
    """Turn ONNX's own nodes into ours where one stands in, and return how many there were."""
    types, replaced = tensors.element_types(model), []
    stand_ins = {record.replaces: record for record in records().values()}

    def convert(node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        if node.op_type not in stand_ins or node.domain not in nodes.STANDARD_DOMAINS:
            return None
        record = stand_ins[node.op_type]
        use = _use(record, node, record.adopt(nodes.attribute_values(node)), types)
        replaced.append(node.name)
        return [
            nodes.make_node(
                record.description.op_type,
                node.input,
                node.output,
                node.name,
                record.attributes(use),
            )
        ]

    replace_nodes(model, convert)
    standard_forms.add_standard_forms(model)
    return len(replaced)


use_custom_relu = adopt_standard_nodes  # its earlier name


def prepare_for_plugins(model: onnx.ModelProto) -> None:
    """Give our nodes what TensorRT's plugins need: unique names, every field, and no bytes."""
    standard_forms.add_standard_forms(model)
    names, types = Names(model), tensors.element_types(model)
    uses = [node.name for node in nodes.all_nodes(model)]

    def prepare(node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        if node.domain != nodes.DOMAIN:
            return None
        name = (
            node.name
            if node.name and uses.count(node.name) == 1
            else names.fresh(nodes.label(node))
        )
        options, description = nodes.node_options(node), nodes.record_of(node).description
        inputs, outputs, before, after = list(node.input), list(node.output), [], []
        # TensorRT takes neither type at a plugin. float16 holds all of their values exactly.
        for slot, value in enumerate(node.input):
            if types.get(value) in (TensorProto.UINT8, TensorProto.BOOL):
                half = inputs[slot] = names.fresh(f"{value}_float16")
                before.append(
                    helper.make_node("Cast", [value], [half], half, to=TensorProto.FLOAT16)
                )
        for slot, (value, rule) in enumerate(zip(node.output, description.outputs, strict=True)):
            if rule.type == "bool" or options.get(rule.type_option or "") == TensorProto.BOOL:
                half = outputs[slot] = names.fresh(f"{value}_float16")
                after.append(helper.make_node("Cast", [half], [value], half, to=TensorProto.BOOL))
        return [*before, nodes.make_node(node.op_type, inputs, outputs, name, options), *after]

    replace_nodes(model, prepare)


def move_to_domain(model: onnx.ModelProto, domain: str) -> None:
    """Hand our nodes to a runtime that offers the plugins under a domain of its own."""
    for node in nodes.custom_nodes(model):
        node.domain = domain
    standard_forms.remove_standard_forms(model)
    if all(opset.domain != domain for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(domain, 1))


def set_options(node: onnx.NodeProto, use: Use) -> None:
    attributes = nodes.record_of(node).attributes(use)
    node.CopyFrom(nodes.make_node(node.op_type, node.input, node.output, node.name, attributes))


def shift_thresholds(model: onnx.ModelProto, amount: float, rounds_inputs: bool = False) -> int:
    """Move every threshold that is applied to a computed value, and return how many there are.

    An output that changes under a tiny shift rests on a tie, which rounding may break either way.
    """
    types, given = tensors.element_types(model), {value.name for value in model.graph.input}
    shifted = 0
    for node in nodes.custom_nodes(model):
        record = nodes.record_of(node)
        computed = rounds_inputs or node.input[0] not in given
        options = record.shifted(nodes.node_options(node), amount, computed)
        if options is not None:
            set_options(node, _use(record, node, options, types))
            shifted += 1
    return shifted
