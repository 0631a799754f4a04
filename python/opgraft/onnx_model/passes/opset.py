"""Raises a model's opset, and gives it the standard forms that need a recent one."""

import onnx
import onnx_ir as ir
from onnx import helper
from onnx.version_converter import convert_version

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import serde
from opgraft.operators.base import nodes

_HIDDEN = "opgraft.hidden"  # a domain that ONNX's converter does not know, and so leaves alone


def _converted(graph: ir.Graph, version: int) -> ir.Graph:
    """Run ONNX's converter on a graph, and put back what it drops."""
    model, weights = serde.without_weights(ir.Model(graph, ir_version=onnx.IR_VERSION))
    model.opset_imports[_HIDDEN] = 1
    for node in model.graph.all_nodes():
        # The converter knows neither a function's overloads nor references to its attributes.
        if node.overload or any(attribute.is_ref() for attribute in node.attributes.values()):
            node.domain = _HIDDEN
            node.attributes.clear()
    try:
        proto = convert_version(serde.to_proto(model, for_a_file=False), version)
    except Exception as error:  # its C++ code raises many types
        raise OpgraftError(
            f"the model needs opset {version}, and cannot be raised to it ({error}); export it "
            "again at that opset"
        ) from error
    result = serde.from_proto(proto).graph
    _restore_nodes(graph, result)
    _restore_values(graph, result, weights)
    result.opset_imports.pop(_HIDDEN, None)
    result.doc_string = graph.doc_string
    result.metadata_props.update(graph.metadata_props)
    return result


def _restore_nodes(graph: ir.Graph, result: ir.Graph) -> None:
    def key(node: ir.Node) -> tuple[str | None, ...]:
        return tuple(value.name for value in editing.outputs(node))

    originals = {key(node): node for node in graph.all_nodes()}
    for node in result.all_nodes():
        if (original := originals.get(key(node))) is None:
            continue
        node.metadata_props.update(original.metadata_props)
        if node.domain == _HIDDEN:
            node.domain, node.overload = original.domain, original.overload
            node.attributes.update(original.attributes)
        for name, attribute in original.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR and name in node.attributes:
                node.attributes[name] = attribute  # it may lie in a file


def _restore_values(graph: ir.Graph, result: ir.Graph, weights: serde.Weights) -> None:
    """Put back the weights, and declare only what the model declared before."""
    given = {value.name for value in graph.inputs}
    for value in [value for value in result.inputs if value.name in weights]:
        value.const_value = weights[editing.name(value)]
        result.register_initializer(value)
        if value.name not in given:
            result.inputs.remove(value)
    originals = ir.convenience.create_value_mapping(graph)
    for name, value in ir.convenience.create_value_mapping(result).items():
        if (original := originals.get(name)) is None:
            continue
        if isinstance(original.const_value, ir.ExternalTensor):
            value.const_value = original.const_value
        if value.graph is result and not value.is_initializer():
            value.type, value.shape = original.type, original.shape
            value.doc_string = original.doc_string
            value.meta.update(original.meta)
            value.metadata_props.update(original.metadata_props)


def weights_to_constants(body: ir.Graph) -> None:
    """A function cannot have initializers."""
    for name, weight in list(body.initializers.items()):
        constant = ir.node("Constant", [], {"value": weight.const_value})
        del body.initializers[name]
        weight.replace_all_uses_with(constant.outputs[0])
        assert weight.const_value is not None
        constant.outputs[0].name, weight.const_value.name = name, None
        body.insert_before(body[0], constant)


def _raised_function(function: ir.Function, version: int) -> ir.Function:
    body = _converted(function.graph, version)
    weights_to_constants(body)
    return ir.Function(*function.identifier(), graph=body, attributes=function.attributes)


def raise_opset(model: ir.Model, version: int) -> None:
    """Bring a model, in place, to at least this opset. It gets a new graph with new nodes."""
    if model.opset_imports.get("", version) >= version:
        return
    model.graph = _converted(model.graph, version)
    for key, function in model.functions.items():
        if key[0] != nodes.DOMAIN and function.opset_imports.get("", version) < version:
            model.functions[key] = _raised_function(function, version)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
    model.ir_version = max(model.ir_version, needed)
    if version >= nodes.MIN_OPSET:
        nodes.write_standard_forms(model)


def at_opset(model: ir.Model, version: int) -> ir.Model:
    """Return the model itself if its opset is that new, and otherwise a raised, normalized copy."""
    if model.opset_imports.get("", version) >= version:
        return model
    raise_opset(model := serde.copy(model), version)
    return editing.normalized(model, keep_plugins=True)


def add_standard_forms(model: ir.Model) -> None:
    """Give the model, in place, the functions and the opset that its opgraft nodes need."""
    if nodes.used_operators(model):
        model.opset_imports[nodes.DOMAIN] = nodes.VERSION
        raise_opset(model, nodes.MIN_OPSET)
    nodes.write_standard_forms(model)


def add_missing_forms(model: ir.Model) -> None:
    """Keep a file's own functions if it has them all: they are what other runtimes will run."""
    present = {name for domain, name, _ in model.functions if domain == nodes.DOMAIN}
    if any(node.op_type not in present for node in nodes.custom_nodes(model)):
        add_standard_forms(model)


def add_standard_forms_to_proto(model: onnx.ModelProto) -> onnx.ModelProto:
    """Give the model, in place, the functions and the import that its opgraft nodes need.

    Args:
        model: an ONNX model in memory, which is also returned.
    """
    if not isinstance(model, onnx.ModelProto):
        raise ArgumentError(
            f"model must be an onnx.ModelProto, got {type(model).__name__}; "
            "opgraft.torch.add_standard_forms also takes a path"
        )
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), None)
    graphs = (graph for body in (model.graph, *model.functions) for graph in serde.graphs(body))
    ours = [node for graph in graphs for node in graph.node if node.domain == nodes.DOMAIN]
    if ours and opset and opset < nodes.MIN_OPSET:
        add_standard_forms(edited := serde.from_proto(model))
        model.CopyFrom(serde.to_proto(edited))
        return model
    # Otherwise the user's graph stays as it is, and no weight is copied.
    calls = [ir.Node(nodes.DOMAIN, node.op_type, []) for node in ours]
    graph = ir.Graph([], [], nodes=calls, opset_imports={"": opset} if opset else {})
    nodes.write_standard_forms(forms := ir.Model(graph, ir_version=model.ir_version))
    for entries in (model.functions, model.opset_import):
        for index in reversed(range(len(entries))):
            if entries[index].domain == nodes.DOMAIN:
                del entries[index]
    model.functions.extend(map(ir.serde.serialize_function, forms.functions.values()))
    added = ((name, v) for name, v in forms.opset_imports.items() if name or not opset)
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in added)
    model.ir_version = forms.ir_version
    return model
