"""Follows input shapes through a graph without running it, to the first node that they break.

ONNX infers each node's shapes. The small tensors that decide shapes and positions are computed too.
"""

import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opgraft.errors import ArgumentError
from opgraft.onnx_model.tensors import Shape, describe_shape
from opgraft.operators.base import nodes, standard_forms
from opgraft.operators.base.arrays import Array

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


# Elements: of any tensor that is computed, of a float one, and of all larger ones together.
_LARGEST, _SMALL, _BUDGET = 1 << 21, 1 << 13, 1 << 24
_WHOLE = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
_COMPUTED = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape CumSum Div Equal Expand
    Flatten Floor Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or
    Pow Range Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round Slice Split Sqrt
    Squeeze Sub Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


class Fault(NamedTuple):
    node: onnx.NodeProto
    cause: str


class ShapeTrial:
    """Inputs that `shapes` leaves out keep their declared shapes."""

    def __init__(self, model: onnx.ModelProto, folder: Path, shapes: Mapping[str, Shape]) -> None:
        self._model, self._folder, self._shapes = model, folder, shapes
        self._opset, self._budget = standard_forms.opset_version(model), _BUDGET
        self._tokens: set[str] = set()

    def faults(self) -> Iterator[Fault]:
        scope = Scope({}, {}, {}, {})
        for value in self._model.graph.input:
            code = value.type.tensor_type.elem_type
            given = self._shapes.get(value.name)
            scope.types[value.name] = (
                value.type if given is None else helper.make_tensor_type_proto(code, given)
            )
            if code in _WHOLE and "mask" not in value.name.lower():
                self._tokens.add(value.name)
            elif code in _WHOLE and self._affords(scope, value.name):
                dtype = helper.tensor_dtype_to_np_dtype(code)
                scope.unpadded[value.name] = np.ones(scope.fixed_shape(value.name) or (), dtype)
        yield from self._follow(self._model.graph, scope)

    def _affords(self, scope: Scope, name: str) -> bool:
        if (shape := scope.fixed_shape(name)) is None:
            return False
        if (size := math.prod(shape)) <= _SMALL:
            return True
        if scope.types[name].tensor_type.elem_type not in _WHOLE:
            return False
        affordable = size <= min(_LARGEST, self._budget)
        self._budget -= size * affordable
        return affordable

    def _follow(self, graph: onnx.GraphProto, scope: Scope) -> Iterator[Fault]:
        for weight in graph.initializer:
            scope.weights[weight.name] = weight
            scope.types[weight.name] = helper.make_tensor_type_proto(weight.data_type, weight.dims)
        for node in graph.node:
            if node.domain == nodes.DOMAIN:
                cause = self._infer_ours(node, scope)
            elif node.domain or not onnx.defs.has(node.op_type, self._opset):
                continue
            elif node.op_type == "If":
                yield from self._follow_branch(node, scope)
                continue
            else:
                for name in node.input:
                    if name in scope.weights and name not in scope.values:
                        self._load(scope.weights[name], scope)
                cause = self._infer(node, scope)
            if cause:
                for name in node.output:
                    scope.types.pop(name, None)
                yield Fault(node, cause)
            elif not node.domain:
                self._compute(node, scope)

    def _load(self, weight: TensorProto, scope: Scope) -> None:
        if self._affords(scope, weight.name):
            try:
                # Loading external data changes the tensor.
                copy = TensorProto.FromString(weight.SerializeToString())
                scope.values[weight.name] = numpy_helper.to_array(copy, str(self._folder))
            except (OSError, TypeError, ValueError, onnx.checker.ValidationError):
                return

    def _follow_branch(self, node: onnx.NodeProto, scope: Scope) -> Iterator[Fault]:
        """A branch that the data chooses may never be taken at these sizes."""
        if (condition := scope.values.get(node.input[0])) is None:
            return
        taken = "then_branch" if condition.all() else "else_branch"
        for branch in (attribute.g for attribute in node.attribute if attribute.name == taken):
            around: list[Any] = list(scope)
            tables: list[Any] = [ChainMap({}, table) for table in around]
            yield from self._follow(branch, Scope(*tables))
            for outer, inner in zip(around, tables, strict=True):
                for name, result in zip(node.output, branch.output, strict=False):
                    if result.name in inner:
                        outer[name] = inner[result.name]

    def _infer_ours(self, node: onnx.NodeProto, scope: Scope) -> str | None:
        description = nodes.record_of(node).description
        shapes = [scope.fixed_shape(name) for name in node.input]
        sources = [
            scope.values.get(name) if rule.sizes else shape
            for name, rule, shape in zip(node.input, description.inputs, shapes, strict=True)
        ]
        if any(source is None for source in sources):
            return None
        layouts = [
            (scope.types[name].tensor_type.elem_type, shape or (), 0)
            for name, shape in zip(node.input, shapes, strict=True)
        ]
        try:
            rules = description.node(nodes.node_options(node)).shape_rules(layouts)
        except ArgumentError as error:
            return str(error)
        for name, (code, rule) in zip(node.output, rules, strict=True):
            shape = [n if source is None else int(sources[source][n]) for source, n in rule]  # type: ignore[index]
            scope.types[name] = helper.make_tensor_type_proto(code, shape)
        return None

    def _infer(self, node: onnx.NodeProto, scope: Scope) -> str | None:
        """Note the types of the node's outputs, or return why it cannot run."""
        inputs = list(filter(None, node.input))
        if any(name not in scope.types for name in inputs) or any(
            attribute.HasField("g") for attribute in node.attribute
        ):
            return None
        data = {
            name: numpy_helper.from_array(value)
            for name in inputs
            if (value := scope.values.get(name)) is not None and value.size <= _SMALL // 8
        }
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opset),
                node,
                {name: scope.types[name] for name in inputs},
                data,
                opset_imports=list(self._model.opset_import),
            )
        except (onnx.checker.ValidationError, ValueError):
            return None
        except onnx.shape_inference.InferenceError as error:
            cause = re.sub(r"\[\w+Error\] ", "", " ".join(str(error).split()))
        else:
            scope.types.update({n: t for n, t in inferred.items() if t.WhichOneof("value")})
            cause = size_fault(node, scope) or index_fault(node, scope) or ""
        if not cause:
            return None
        shapes = " and ".join(scope.describe(name) for name in inputs[:4])
        return f"it gets {shapes}: {cause[:1].lower()}{cause[1:200]}"

    def _compute(self, node: onnx.NodeProto, scope: Scope) -> None:
        inputs, first = list(filter(None, node.input)), node.output[0]
        if node.op_type in ("Shape", "Size"):
            measure(node, scope)
        elif node.op_type in _COMPUTED:
            certain = all(name in scope.values for name in inputs)
            known = ChainMap(scope.values, scope.unpadded)
            unknown = [name for name in inputs if name not in known]
            if not unknown and all(self._affords(scope, name) for name in node.output):
                results = evaluate(node, self._opset, {name: known[name] for name in inputs})
                if all(value.shape == scope.shape(name) for name, value in results.items()):
                    (scope.values if certain else scope.unpadded).update(results)
            elif self._looks_for_padding(node, unknown, scope) and self._affords(scope, first):
                scope.unpadded[first] = np.zeros(scope.fixed_shape(first) or (), bool)

    def _looks_for_padding(self, node: onnx.NodeProto, unknown: list[str], scope: Scope) -> bool:
        """Some models count their positions from the tokens that differ from one number."""
        return (
            node.op_type == "Equal"
            and len(unknown) == 1
            and unknown[0] in self._tokens
            and any(scope.shape(name) == () for name in node.input)
        )
