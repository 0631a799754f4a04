"""Raises a model's opset with ONNX's converter, and keeps what that would drop or copy."""

import math
from collections.abc import Sequence

import onnx
from onnx import OperatorSetIdProto, helper

from opgraft.errors import OpgraftError
from opgraft.operators.base import nodes

_LARGE = 1024  # elements. The converter reads only weights that hold axes, scales and the like.
_ASIDE = "opgraft.aside"


def _converted(
    graph: onnx.GraphProto, imports: Sequence[OperatorSetIdProto], version: int
) -> onnx.GraphProto:
    originals: dict[str, onnx.NodeProto] = {}
    for node in (node for inner in nodes.graphs(graph) for node in inner.node):
        kept = originals[",".join(node.output)] = onnx.NodeProto(metadata_props=node.metadata_props)
        # The converter knows neither a function's overloads nor references to its attributes.
        if node.overload or any(attribute.ref_attr_name for attribute in node.attribute):
            kept.CopyFrom(node)
            node.domain = _ASIDE
            del node.attribute[:]
    domains = [*imports, helper.make_opsetid(_ASIDE, 1)]
    outline = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=domains, graph=graph)
    try:
        result = onnx.version_converter.convert_version(outline, version).graph
    except Exception as error:
        raise OpgraftError(
            f"the model needs opset {version}, and cannot be raised to it ({error}); export it "
            "again at that opset"
        ) from error
    for node in (node for inner in nodes.graphs(result) for node in inner.node):
        if node.domain == _ASIDE:
            node.CopyFrom(originals[",".join(node.output)])
        elif (original := originals.get(",".join(node.output))) and not node.metadata_props:
            node.metadata_props.extend(original.metadata_props)
    return result


def _upgrade_graph(model: onnx.ModelProto, version: int) -> None:
    graph = model.graph
    small = [weight for weight in graph.initializer if math.prod(weight.dims) < _LARGE]
    outline = onnx.GraphProto(
        node=graph.node,
        input=graph.input,
        output=graph.output,
        value_info=graph.value_info,
        initializer=[weight for weight in small if weight.data_location != weight.EXTERNAL],
    )
    declared = nodes.given_names(outline)
    weights = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    outline.input.extend(
        helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        for weight in weights
        if weight.name not in declared
    )
    result, held = _converted(outline, model.opset_import, version), {w.name for w in weights}
    del graph.node[:]
    graph.node.extend(result.node)
    graph.initializer.extend(weight for weight in result.initializer if weight.name not in held)


def _upgrade_function(function: onnx.FunctionProto, version: int) -> None:
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names]
        for names in (function.input, function.output)
    )
    body = onnx.GraphProto(node=function.node, input=inputs, output=outputs)
    result = _converted(body, function.opset_import, version)
    del function.node[:]
    function.node.extend(
        helper.make_node("Constant", [], [weight.name], value=weight)
        for weight in result.initializer
    )
    function.node.extend(result.node)


def _older(imports: Sequence[OperatorSetIdProto], version: int) -> list[OperatorSetIdProto]:
    return [o for o in imports if o.domain in nodes.STANDARD_DOMAINS and o.version < version]


def upgrade(model: onnx.ModelProto, version: int) -> None:
    """Rewrite a model and other people's functions in place. Ours must be written anew."""
    for opset in _older(model.opset_import, version):
        _upgrade_graph(model, version)
        opset.version = version
    for function in (f for f in model.functions if f.domain != nodes.DOMAIN):
        for opset in _older(function.opset_import, version):
            _upgrade_function(function, version)
            opset.version = version
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", version)])
    if model.ir_version < 4:  # until then, every weight had to be an input too
        weights = {weight.name for weight in model.graph.initializer}
        fed = [value for value in model.graph.input if value.name not in weights]
        del model.graph.input[:]
        model.graph.input.extend(fed)
    model.ir_version = max(model.ir_version, needed)
