"""Decides which nodes of a graph may run in float16."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from opgraft.graph import functions, nodes

FLOAT16_MAX = float(np.finfo(np.float16).max)

# Where the speed comes from. These take float16 even from a float32 neighbour.
HEAVY_OPS = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
# These overflow float16 on ordinary data.
_GROWING = {
    "CumSum",
    "Exp",
    "Pow",
    "ReduceL1",
    "ReduceL2",
    "ReduceProd",
    "ReduceSum",
    "ReduceSumSquare",
}
# The inputs that hold boxes or positions. float16 is a whole pixel out beyond 2048.
_COORDINATES = {
    "GridSample": (1,),
    "MaxRoiPool": (1,),
    "NonMaxSuppression": (0,),
    "Range": (0, 1, 2),
    "Resize": (2,),
    "RoiAlign": (1,),
    "Upsample": (1,),
}
# A product with a matrix this small moves boxes around; a larger one predicts them.
_LARGEST_TRANSFORM = 64
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)


@dataclass(frozen=True)
class Float16Plan:
    half: list[bool]  # for each node
    exact: set[str]  # values that must reach their consumers in float32
    overflowing: dict[str, float]  # weights, with their largest magnitudes


Plan = Float16Plan


def _coordinates(node: onnx.NodeProto) -> tuple[int, ...]:
    if node.domain != nodes.DOMAIN:
        return _COORDINATES.get(node.op_type, ())
    record = nodes.record_of(node)
    return tuple(map(record.description.input_names.index, record.float32_inputs))


def used_values(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and every name that its subgraphs read."""
    for graph in nodes.graphs(
        onnx.GraphProto(node=[node]) if _has_subgraph(node) else onnx.GraphProto()
    ):
        yield from (name for inner in graph.node for name in inner.input)
        yield from (value.name for value in graph.output)
    yield from node.input


def _has_subgraph(node: onnx.NodeProto) -> bool:
    return any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute)


def _largest(tensor: TensorProto) -> float:
    if tensor.data_type != TensorProto.FLOAT:
        return 0.0
    values = np.abs(numpy_helper.to_array(tensor))
    return float(values.max(initial=0.0, where=np.isfinite(values)))


def _overflowing(graph: onnx.GraphProto) -> dict[str, float]:
    peaks = {weight.name: _largest(weight) for weight in graph.initializer}
    for node in graph.node:
        if node.domain == nodes.DOMAIN:
            held = nodes.record_of(node).magnitudes(nodes.node_options(node))
            numbers = [abs(n) for n in held if np.isfinite(n)]
        else:
            numbers = [_largest(attribute.t) for attribute in node.attribute]
        peaks[node.output[0]] = max(numbers, default=0.0)
    return {name: peak for name, peak in peaks.items() if peak > FLOAT16_MAX}


def _takes_float16(node: onnx.NodeProto, types: Mapping[str, int], opset: int) -> bool:
    if any(name and name not in types for name in (*node.input, *node.output)):
        return False
    if node.domain == nodes.DOMAIN:
        # The rewriter changes all of a node's floats together.
        description = nodes.record_of(node).description
        inputs = zip(node.input, description.inputs, strict=True)
        outputs = zip(node.output, description.outputs, strict=True)
        return all(
            "float16" in rule.types for n, rule in inputs if types[n] == TensorProto.FLOAT
        ) and all(
            rule.like_input is not None for n, rule in outputs if types[n] == TensorProto.FLOAT
        )
    if node.domain or _has_subgraph(node) or not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    for names, formals in ((node.input, schema.inputs), (node.output, schema.outputs)):
        for index, name in enumerate(names):
            scales = node.op_type == "Resize" and index == 2  # stay float32 beside a float16 image
            allowed = formals[min(index, len(formals) - 1)].types
            if (
                types.get(name) == TensorProto.FLOAT
                and "tensor(float16)" not in allowed
                and not scales
            ):
                return False
    return True


def _exact_values(graph: onnx.GraphProto, types: Mapping[str, int]) -> set[str]:
    """Find the floats that become coordinates or indices, back to the last learned layer."""
    learned = {w.name for w in graph.initializer if math.prod(w.dims) > _LARGEST_TRANSFORM}
    exact: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in ("Cast", "CastLike") and types.get(node.output[0]) in _INDEX_TYPES:
            exact.add(node.input[0])
        exact.update(name for i, name in enumerate(node.input) if i in _coordinates(node))
        is_layer = node.op_type in HEAVY_OPS and (
            node.op_type not in ("MatMul", "Einsum") or not learned.isdisjoint(node.input)
        )
        if not is_layer and exact.intersection(node.output):
            exact.update(node.input)
        exact = {name for name in exact if types.get(name) == TensorProto.FLOAT}
    return exact


def plan_float16(model: onnx.ModelProto, types: Mapping[str, int]) -> Float16Plan:
    """Like torch's autocast: once a value needs float32, it keeps it until a heavy node."""
    graph, opset = model.graph, functions.opset_version(model)
    exact, overflowing = _exact_values(graph, types), _overflowing(graph)
    weights = {weight.name for weight in graph.initializer}
    wide, half = exact - weights, []
    for node in graph.node:
        inputs = node.input[:1] if node.op_type == "Resize" else node.input
        from_index = node.op_type in ("Cast", "CastLike") and types.get(inputs[0]) in _INDEX_TYPES
        keep = (
            not _takes_float16(node, types, opset)
            or node.op_type in _GROWING
            or (bool(_coordinates(node)) and node.op_type != "Resize")
            or from_index
            or not exact.isdisjoint(node.output)
            or any(name in overflowing for name in (*node.input, *node.output))
            or (node.op_type not in HEAVY_OPS and not wide.isdisjoint((*inputs, *node.output)))
        )
        half.append(not keep)
        # Probabilities fit float16, and TensorRT's attention fusion fails on a later cast.
        if keep and node.op_type != "Softmax":
            wide.update(name for name in node.output if types.get(name) == TensorProto.FLOAT)
    return Float16Plan(half, exact, overflowing)
