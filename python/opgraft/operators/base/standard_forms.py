"""Small models around our nodes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto, helper, numpy_helper

from opgraft.errors import ArgumentError
from opgraft.operators import records
from opgraft.operators.base import calling, nodes, opsets, upgrading
from opgraft.operators.base.arrays import TYPE_CODES, Array
from opgraft.operators.base.record import Record, Use
from opgraft.operators.base.writer import Value, Writer
from opgraft.support.version import VERSION

# Gives nodes of one type as few local functions as will serve them all.  Each node's standard form
# is traced for that node. But TensorRT's parser knows a function by its name alone, so one function
# for all is worth some trouble.


Call = tuple[ir.Node, onnx.FunctionProto]

_IR_VERSION = 10  # the first in which a function has an overload and metadata


def _constants(function: onnx.FunctionProto) -> Iterator[AttributeProto]:
    """Yield the attributes of the function's nodes that hold values."""
    for graph in nodes.graphs(function):
        for node in graph.node:
            yield from (a for a in node.attribute if not (a.ref_attr_name or a.HasField("g")))


def _copy(function: onnx.FunctionProto) -> onnx.FunctionProto:
    return onnx.FunctionProto.FromString(function.SerializeToString())


def _steps(function: onnx.FunctionProto) -> bytes:
    """Return what two functions share if they differ in their constants alone."""
    blank = _copy(function)
    del blank.attribute[:]
    for attribute in _constants(blank):
        attribute.CopyFrom(AttributeProto(name=attribute.name, type=attribute.type))
    return bytes(blank.SerializeToString())


def _merged(calls: Sequence[Call]) -> onnx.FunctionProto:
    """Each constant in which the functions differ becomes a further attribute of the nodes."""
    merged = _copy(calls[0][1])
    columns = zip(_constants(merged), *(_constants(form) for _, form in calls), strict=True)
    for number, (shared, *own) in enumerate(columns):
        if any(attribute != shared for attribute in own):
            name = f"standard_form_{number}"
            for (node, _), attribute in zip(calls, own, strict=True):
                held = ir.serde.deserialize_attribute(attribute)
                node.attributes[name] = ir.Attr(name, held.type, held.value)
            shared.CopyFrom(AttributeProto(name=shared.name, type=shared.type, ref_attr_name=name))
    merged.attribute[:] = sorted({name for node, _ in calls for name in node.attributes})
    return merged


def attach(model: ir.Model, calls: Sequence[Call]) -> int:
    """Add the functions for nodes of one type, in place of any others, and count them."""
    kind = calls[0][0].op_identifier()[:2]
    for earlier in [key for key in model.functions if key[:2] == kind]:
        del model.functions[earlier]
    groups: dict[bytes, list[Call]] = {}
    for node, form in calls:
        groups.setdefault(_steps(form), []).append((node, form))
    for number, group in enumerate(groups.values()):
        function = ir.serde.deserialize_function(_merged(group))
        function.overload = f"variant_{number}" if number else ""
        function.metadata_props[nodes.FORM_KEY] = str(nodes.FORM_VERSION)
        model.functions[function.identifier()] = function
        for node, _ in group:
            node.overload = function.overload
    model.ir_version = max(model.ir_version, _IR_VERSION)
    return len(groups)


# The model-local functions that runtimes without our library run instead.  There is one function
# per operator, and it reads every option from the node's attributes. A body per set of options
# would be simpler, but TensorRT matches functions by op type alone and would silently give two
# different nodes the same one.


OPSET = 18
MIN_OPSET = 16
MIN_IR_VERSION = 9  # the first with defaults for a function's attributes

# TensorRT's parser confuses a function's tensors with the graph's when they share a name.
_PREFIX = "opgraft_form_"


def at_opset(
    body: list[onnx.NodeProto], inputs: Sequence[str], outputs: Sequence[str], opset: int
) -> list[onnx.NodeProto]:
    """A form is written for `OPSET`, and means the same in the later ones."""
    if opset >= OPSET:
        return body
    written = onnx.FunctionProto(node=body, input=dict.fromkeys(inputs), output=outputs)
    function = ir.serde.deserialize_function(written)
    opsets.lower(function.graph, OPSET, opset)
    return [ir.serde.serialize_node(node) for node in function]


def standard_function(op_type: str, opset: int) -> onnx.FunctionProto:
    op, record = Writer(f"{_PREFIX}{op_type}_"), records()[op_type]
    description = record.description
    input_names, output_names = (
        [_PREFIX + n for n in names]
        for names in (description.input_names, description.output_names)
    )
    options, required, optional = {}, [], []
    for rule in description.options:
        default = description.defaults[rule.name]
        # ONNX's float attributes are float32.
        exact = numpy_helper.from_array(np.array(default)) if rule.kind == "float64" else default
        declared = helper.make_attribute(rule.name, exact)
        options[rule.name] = op.attribute(rule.name, declared.type)
        if rule.required:
            required.append(rule.name)
        else:
            optional.append(declared)
    results = record.standard_form(op, [Value(op, name) for name in input_names], options, None)
    return helper.make_function(
        nodes.DOMAIN,
        op_type,
        input_names,
        output_names,
        at_opset(op.finish(results, output_names), input_names, output_names, opset),
        [helper.make_opsetid("", opset)],
        attributes=[*required, *nodes.plugin_attributes(op_type)],
        attribute_protos=optional,
    )


def opset_version(model: onnx.ModelProto) -> int:
    return next((o.version for o in model.opset_import if o.domain in nodes.STANDARD_DOMAINS), 0)


def require_opset(model: onnx.ModelProto) -> None:
    """Raise the model's opset, in place, if it is too old for the standard forms."""
    version = opset_version(model)
    if version == 0:
        model.opset_import.append(helper.make_opsetid("", OPSET))
    elif version < MIN_OPSET:
        upgrading.upgrade(model, MIN_OPSET)


def raise_opset(model: onnx.ModelProto, version: int) -> None:
    """Bring a model, in place, to at least this opset."""
    if 0 < opset_version(model) < version:
        upgrading.upgrade(model, version)
        add_standard_forms(model)


def remove_standard_forms(model: onnx.ModelProto) -> None:
    """Remove our functions and our domain's import, in place."""
    for entries in (model.functions, model.opset_import):
        for index in reversed(range(len(entries))):
            if entries[index].domain == nodes.DOMAIN:
                del entries[index]


def add_standard_forms(model: onnx.ModelProto) -> onnx.ModelProto:
    """Give the model, in place, the functions and the import that its opgraft nodes need.

    Args:
        model: an ONNX model in memory, which is also returned.
    """
    if not isinstance(model, onnx.ModelProto):
        raise ArgumentError(
            f"model must be an onnx.ModelProto, got {type(model).__name__}; "
            "opgraft.torch.add_standard_forms also takes a path"
        )
    inside_functions = [node for function in model.functions for node in function.node]
    used = {
        n.op_type for n in (*nodes.all_nodes(model), *inside_functions) if n.domain == nodes.DOMAIN
    }
    remove_standard_forms(model)
    if used:
        model.opset_import.append(helper.make_opsetid(nodes.DOMAIN, nodes.VERSION))
        require_opset(model)
        model.ir_version = max(model.ir_version, MIN_IR_VERSION)
    for op_type in sorted(used & records().keys()):
        model.functions.append(standard_function(op_type, opset_version(model)))
    return model


def add_missing_forms(model: onnx.ModelProto) -> None:
    """Leave a file's own functions if it has them all: they are what other runtimes will run."""
    present = {function.name for function in model.functions if function.domain == nodes.DOMAIN}
    if any(node.op_type not in present for node in nodes.custom_nodes(model)):
        add_standard_forms(model)


def tensor(name: str, dtype: str, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TYPE_CODES[dtype], shape)


def make_model(
    body: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    model = helper.make_model(
        helper.make_graph(body, "opgraft", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=MIN_IR_VERSION,
        producer_name="opgraft",
        producer_version=VERSION,
    )
    return add_standard_forms(model)


def example_model(
    record: Record, attributes: Mapping[str, Any], inputs: Sequence[Array]
) -> onnx.ModelProto:
    """Return a model of one node, for inputs of these types and ranks."""
    description = record.description
    planned, _ = description.node(attributes).plan(calling.layouts(inputs), False)
    use = Use(record.options(attributes), lambda: inputs[description.typed_by or 0].dtype)
    names = description.input_names, description.output_names
    return make_model(
        [nodes.make_node(description.op_type, *names, None, record.attributes(use))],
        [
            tensor(rule.name, array.dtype.name, array.shape if rule.sizes else [None] * array.ndim)
            for rule, array in zip(description.inputs, inputs, strict=True)
        ],
        [
            helper.make_tensor_value_info(name, code, [None] * len(shape))
            for name, (code, shape) in zip(description.output_names, planned, strict=True)
        ],
    )
