"""What one node makes of known shapes and values, beyond what ONNX's inference says."""

import math
from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

import numpy as np
import onnx

from opgraft.graph.tensors import Shape, describe_shape
from opgraft.ops.arrays import Array

_WINDOWED = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool")

Extents = tuple[int | None, ...]


class Scope(NamedTuple):
    types: MutableMapping[str, onnx.TypeProto]
    weights: MutableMapping[str, onnx.TensorProto]  # read only if a node needs their values
    values: MutableMapping[str, Array]
    # What values would be for input with no padding. They are checked as indices, and no more.
    unpadded: MutableMapping[str, Array]

    def shape(self, name: str) -> Extents | None:
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        dimensions = self.types[name].tensor_type.shape.dim
        return tuple(d.dim_value if d.HasField("dim_value") else None for d in dimensions)

    def fixed_shape(self, name: str) -> Shape | None:
        shape = self.shape(name)
        return None if shape is None or None in shape else tuple(n or 0 for n in shape)

    def describe(self, name: str) -> str:
        """Show a list of sizes by its values, and any other tensor by its shape."""
        value = self.values.get(name)
        if value is not None and value.dtype.kind == "i" and value.ndim <= 1 and value.size <= 8:
            return str(value.tolist())
        return describe_shape(self.shape(name))


def _option(node: onnx.NodeProto, name: str) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), None)


def size_fault(node: onnx.NodeProto, scope: Scope) -> str | None:
    given = scope.fixed_shape(node.input[0]) if node.input else None
    result = scope.fixed_shape(node.output[0])
    if given is None or result is None:
        return None
    if node.op_type == "Reshape" and math.prod(given) != math.prod(result):
        return f"{math.prod(given)} elements do not fill the shape {describe_shape(result)}"
    if node.op_type in _WINDOWED and min(result[2:], default=1) <= 0 < min(given, default=0):
        return "the input is smaller than the window"
    if node.op_type == "Gemm" and (other := scope.fixed_shape(node.input[1])):
        inner = given[0 if _option(node, "transA") else -1]
        if inner != other[-1 if _option(node, "transB") else 0]:
            return "their inner dimensions differ"
    return None


def index_fault(node: onnx.NodeProto, scope: Scope) -> str | None:
    """A GPU reads zeros past the end of a table, where the CPU raises."""
    if node.op_type not in ("Gather", "GatherElements", "GatherND"):
        return None
    table, name = scope.fixed_shape(node.input[0]), node.input[1]
    indices = scope.values.get(name, scope.unpadded.get(name))
    if not table or indices is None or not indices.size:
        return None
    if node.op_type == "GatherND":
        columns = indices.reshape(-1, indices.shape[-1]).T
        pairs = list(zip(table[_option(node, "batch_dims") or 0 :], columns, strict=False))
    else:
        pairs = [(table[(_option(node, "axis") or 0) % len(table)], indices)]
    for extent, used in pairs:
        if (worst := used.max()) >= extent or (worst := used.min()) < -extent:
            given = "" if name in scope.values else "with no padding, "
            return f"{given}index {worst} is outside its {extent} entries"
    return None


def measure(node: onnx.NodeProto, scope: Scope) -> None:
    """Note the result of Shape or Size."""
    if (shape := scope.shape(node.input[0])) is None:
        return
    extents = shape[_option(node, "start") : _option(node, "end")]
    if None not in extents:
        values = np.array(extents, np.int64)
        scope.values[node.output[0]] = (
            values if node.op_type == "Shape" else np.array(values.prod())
        )


def evaluate(node: onnx.NodeProto, opset: int, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return nothing where ONNX's reference cannot compute the node."""
    from onnx.reference import ReferenceEvaluator  # slow to import

    # Given a bare node, it would take the newest opset.
    graph = onnx.GraphProto(
        node=[node],
        input=[onnx.ValueInfoProto(name=name) for name in inputs],
        output=[onnx.ValueInfoProto(name=name) for name in node.output],
    )
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(inputs))
    except Exception:  # it raises whatever NumPy does
        return {}
    return {name: np.asarray(value) for name, value in zip(node.output, results, strict=False)}
