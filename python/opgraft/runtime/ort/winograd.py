"""Gives a detector's 3x3 convolutions to our Winograd kernel, in a session on the CPU.

They are most of a detector's work, and ONNX Runtime computes them term by term. Only the session's
copy of the graph changes: no file holds a WinogradConv.
"""

import collections
import os

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.onnx_model.editing import NamePool
from opgraft.onnx_model.io import loading, serde
from opgraft.onnx_model.metadata import detector
from opgraft.operators.base import nodes

OP_TYPE = "WinogradConv"
SWITCH = "OPGRAFT_WINOGRAD"

# With fewer, transforming the pixels costs more than the products save.
_LEAST_CHANNELS = 64
# The transformed filters take four times the weights' memory: 600 MB at this size.
_MOST_CHANNELS = 2048
_NEEDED = {"group": [1], "strides": [1, 1], "dilations": [1, 1], "pads": [1, 1, 1, 1]}
_DEFAULTS = _NEEDED | {"pads": [0, 0, 0, 0]}


def _is_wanted(model: onnx.ModelProto) -> bool:
    if choice := os.environ.get(SWITCH, "").strip():
        if choice not in ("0", "1"):
            raise ArgumentError(f"{SWITCH} must be 0 or 1, got {choice!r}; correct it or unset it")
        return choice == "1"
    is_detector = any(entry.key == detector.KEY for entry in model.metadata_props)
    # The portable kernel's speed beside ONNX Runtime's has not been measured.
    return is_detector and _native.cpu_level() != "portable"


def _suits(node: onnx.NodeProto, weights: onnx.TensorProto) -> bool:
    given = _DEFAULTS | nodes.attribute_values(node)
    return (
        weights.data_type == onnx.TensorProto.FLOAT
        and weights.dims[2:] == given.get("kernel_shape", [3, 3]) == [3, 3]
        and all(_LEAST_CHANNELS <= channels <= _MOST_CHANNELS for channels in weights.dims[:2])
        and given.get("auto_pad", "NOTSET") == "NOTSET"
        and all(given[name] == value for name, value in _NEEDED.items())
    )


def convolutions(model: onnx.ModelProto) -> dict[int, onnx.TensorProto]:
    """Return the main graph's nodes that the kernel is to compute: their places and weights."""
    if not _is_wanted(model):
        return {}
    graph = model.graph
    # One that is also an input is only a default.
    fed = {value.name for value in graph.input}
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in fed}
    return {
        place: weights
        for place, node in enumerate(graph.node)
        if node.op_type == "Conv" and node.domain in nodes.STANDARD_DOMAINS
        if len(node.input) in (2, 3) and len(node.output) == 1
        if (weights := constants.get(node.input[1])) and _suits(node, weights)
    }


def substituted(model: onnx.ModelProto, chosen: dict[int, onnx.TensorProto]) -> onnx.ModelProto:
    """Return a copy with the kernel in those places. It takes in a Relu that is its only reader."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, graphs = result.graph, list(nodes.graphs(result.graph))
    reads = collections.Counter(name for node in nodes.all_nodes(result) for name in node.input)
    reads.update(value.name for each in graphs for value in each.output)
    names = NamePool(
        [
            *(name for node in nodes.all_nodes(result) for name in node.output),
            *(value.name for each in graphs for value in each.input),
            *(tensor.name for each in graphs for tensor in each.initializer),
        ]
    )
    relus = {
        node.input[0]: place
        for place, node in enumerate(graph.node)
        if node.op_type == "Relu" and node.domain in nodes.STANDARD_DOMAINS
        if len(node.input) == 1 and reads[node.input[0]] == 1
    }
    absorbed = []
    for place, weights in chosen.items():
        node = graph.node[place]
        if not any(node.input[2:]):
            node.input[2:] = [names.fresh("no_bias")]
            zeros = np.zeros(weights.dims[0], np.float32)
            graph.initializer.append(numpy_helper.from_array(zeros, node.input[2]))
        node.op_type, node.domain = OP_TYPE, nodes.DOMAIN
        del node.attribute[:]
        if (relu := relus.get(node.output[0])) is not None:
            node.attribute.append(helper.make_attribute("relu", 1))
            node.output[:] = graph.node[relu].output
            absorbed.append(relu)
    for place in sorted(absorbed, reverse=True):
        del graph.node[place]
    if all(opset.domain != nodes.DOMAIN for opset in result.opset_import):
        result.opset_import.append(helper.make_opsetid(nodes.DOMAIN, nodes.VERSION))
    return result


def optimized(model: ir.Model) -> tuple[ir.Model, list[str]]:
    if not os.environ.get(SWITCH) and detector.KEY not in model.metadata_props:
        return model, []
    proto = serde.to_proto(model)
    if not (chosen := convolutions(proto)):
        return model, []
    labels = [nodes.label(proto.graph.node[place]) for place in chosen]
    return serde.from_proto(substituted(proto, chosen), loading.path_of(model)), labels
