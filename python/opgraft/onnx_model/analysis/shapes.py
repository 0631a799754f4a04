"""Follows input shapes through a graph without running it, and finds the nodes that they break.

ONNX infers each node's shapes. The small tensors that decide shapes and positions are computed too.
"""

import contextlib
import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from opgraft.errors import ArgumentError, FileError
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.tensors import Shape, describe_shape
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array

Extents = tuple[int | None, ...]
Fault = tuple[ir.Node, str]  # a node, and why it cannot run

# Limits on what is computed, in elements.
_MOST_FLOATS = 1 << 13  # of one float tensor
_MOST_INTEGERS = 1 << 21  # of one integer tensor
_INTEGER_BUDGET = 1 << 24  # of all large integer tensors together
_MOST_SIZES = 1 << 10  # of a tensor that may hold sizes or axes

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_WINDOWED = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool")
_COMPUTED = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape CumSum Div Equal Expand Flatten
    Floor Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow
    Range Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round Slice Split Sqrt
    Squeeze Sub Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


def _evaluate(node: ir.Node, opset: int, inputs: Mapping[str, Array]) -> list[Array]:
    """Return nothing where ONNX's reference cannot compute the node."""
    from onnx.reference import ReferenceEvaluator  # slow to import

    # Given a bare node, it would take the newest opset.
    given = [onnx.ValueInfoProto(name=name) for name in inputs]
    made = [onnx.ValueInfoProto(name=value.name) for value in node.outputs]
    graph = helper.make_graph([ir.serde.serialize_node(node)], "node", given, made)
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(inputs))
    except Exception:  # it raises whatever NumPy does
        return []
    return [np.asarray(result) for result in results]


class ShapeWalker:
    """The shapes of a model's values for given input shapes. It walks only as far as it is asked.

    Inputs that `shapes` leaves out keep their declared shapes. What the model declares about its
    other values is often out of date. It fills the gaps only with `trust_declared`.
    """

    def __init__(
        self, model: ir.Model, shapes: Mapping[str, Shape], *, trust_declared: bool = False
    ) -> None:
        self._opsets, self._trust_declared = model.opset_imports, trust_declared
        self._imports = [helper.make_opsetid(*opset) for opset in self._opsets.items()]
        self._types: dict[ir.Value, onnx.TypeProto] = {}
        self._values: dict[ir.Value, Array] = {}
        # What values would be for input with no padding. They are only checked as indices.
        self._unpadded: dict[ir.Value, Array] = {}
        self._tokens: set[ir.Value] = set()
        self._budget = _INTEGER_BUDGET
        self._visited: set[ir.Node] = set()
        self._faults: list[Fault] = []
        for value in model.graph.inputs:
            if value.is_initializer():
                continue
            if (shape := shapes.get(editing.name(value))) is not None and editing.is_tensor(value):
                self._types[value] = helper.make_tensor_type_proto(value.dtype or 0, shape)
            else:
                self._fill_in_declared(value)
            if value.dtype in _INTEGERS and "mask" not in editing.name(value).lower():
                self._tokens.add(value)
            elif value.dtype in _INTEGERS and self._affords(value):
                self._unpadded[value] = np.ones(self._shape(value) or (), value.dtype.numpy())
        self._steps = self._walk(model.graph, is_taken=True)

    def extents(self, value: ir.Value | None) -> Extents | None:
        """Return what is known of a shape, or None if even the rank is unknown."""
        if value is None:
            return None
        while (node := value.producer()) and node not in self._visited and next(self._steps, None):
            pass
        return self._extents(value)

    def shape(self, value: ir.Value | None) -> Shape | None:
        """Return the shape if all of it is known."""
        return None if value is None or self.extents(value) is None else self._shape(value)

    def known_value(self, value: ir.Value) -> Array | None:
        """Return a small tensor's values, if the input shapes decide them."""
        return None if self.extents(value) is None else self._value(value)

    def faults(self) -> Iterator[Fault]:
        """Yield the nodes that cannot run at these shapes, in order."""
        told = 0
        while told < len(self._faults) or next(self._steps, None):
            yield from self._faults[told:]
            told = len(self._faults)

    def _type(self, value: ir.Value) -> onnx.TypeProto | None:
        if value not in self._types and value.producer() is None:
            if (held := value.const_value) is not None:
                self._types[value] = helper.make_tensor_type_proto(held.dtype, held.shape.numpy())
            elif self._trust_declared:  # an input of a loop's body
                self._fill_in_declared(value)
        return self._types.get(value)

    def _extents(self, value: ir.Value) -> Extents | None:
        if (kind := self._type(value)) is None or not kind.tensor_type.HasField("shape"):
            return None
        dimensions = kind.tensor_type.shape.dim
        return tuple(d.dim_value if d.HasField("dim_value") else None for d in dimensions)

    def _shape(self, value: ir.Value) -> Shape | None:
        extents = self._extents(value)
        return None if extents is None or None in extents else tuple(n or 0 for n in extents)

    def _describe(self, value: ir.Value) -> str:
        """Show a list of sizes by its values, and any other tensor by its shape."""
        known = self._values.get(value)
        if known is not None and known.dtype.kind == "i" and known.ndim <= 1 and known.size <= 8:
            return str(known.tolist())
        return describe_shape(self._extents(value))

    def _fill_in_declared(self, value: ir.Value) -> None:
        if value.type is None:
            return
        declared = serde.declaration(value).type
        inferred, stated = self._types.setdefault(value, declared).tensor_type, declared.tensor_type
        if not inferred.HasField("shape") and stated.HasField("shape"):
            self._types[value] = declared
        elif len(inferred.shape.dim) == len(stated.shape.dim):
            for found, given in zip(inferred.shape.dim, stated.shape.dim, strict=True):
                if given.HasField("dim_value") and not found.HasField("dim_value"):
                    found.dim_value = given.dim_value

    def _affords(self, value: ir.Value) -> bool:
        if (shape := self._shape(value)) is None:
            return False
        if (size := math.prod(shape)) <= _MOST_FLOATS:
            return True
        is_integer = self._types[value].tensor_type.elem_type in _INTEGERS
        if not is_integer or size > min(_MOST_INTEGERS, self._budget):
            return False
        self._budget -= size
        return True

    def _walk(self, graph: ir.Graph, is_taken: bool) -> Iterator[ir.Node]:
        """A branch or a loop that depends on the data may never run, so it has no faults."""
        for node in graph:
            cause = None
            if any(editing.subgraphs(node)):
                yield from self._walk_subgraphs(node, is_taken)
            elif node.domain == nodes.DOMAIN:
                cause = self._infer_ours(node)
            elif (held := editing.constant(node.outputs[0] if node.outputs else None)) is not None:
                kind = helper.make_tensor_type_proto(held.dtype, held.shape.numpy())
                self._types[node.outputs[0]] = kind
            elif not (cause := self._infer(node)) and not node.domain:
                self._compute(node)
            for value in node.outputs:
                if cause:
                    self._types.pop(value, None)
                if self._trust_declared:
                    self._fill_in_declared(value)
            if cause and is_taken:
                self._faults.append((node, cause))
            self._visited.add(node)
            yield node

    def _walk_subgraphs(self, node: ir.Node, is_taken: bool) -> Iterator[ir.Node]:
        bodies, inputs = dict(editing.subgraphs(node)), editing.inputs(node)
        condition = self._value(inputs[0]) if node.op_type == "If" and inputs else None
        chosen = None if condition is None else "then_branch" if condition.all() else "else_branch"
        for name, body in bodies.items():
            if name == chosen or self._trust_declared:
                yield from self._walk(body, is_taken and name == chosen)
        if chosen in bodies:
            for inner, outer in zip(bodies[chosen].outputs, node.outputs, strict=False):
                if kind := self._type(inner):
                    self._types[outer] = kind
                if (known := self._value(inner)) is not None:
                    self._values[outer] = known
                elif inner in self._unpadded:
                    self._unpadded[outer] = self._unpadded[inner]

    def _value(self, value: ir.Value) -> Array | None:
        """Return what was computed. A constant is read now, if it is small enough."""
        held = None if value in self._values else editing.constant(value)
        if held is not None and held.dtype != ir.DataType.STRING and self._affords(value):
            with contextlib.suppress(FileError, ValueError):
                self._values[value] = held.numpy()
        return self._values.get(value)

    def _infer_ours(self, node: ir.Node) -> str | None:
        description, inputs = nodes.record_of(node).description, editing.inputs(node)
        sizes = [
            self._value(value) if rule.sizes else self._shape(value)
            for value, rule in zip(inputs, description.inputs, strict=True)
        ]
        if any(size is None for size in sizes):
            return None
        layouts = [(self._types[v].tensor_type.elem_type, self._shape(v) or (), 0) for v in inputs]
        try:
            rules = description.node(nodes.node_options(node)).shape_rules(layouts)
        except ArgumentError as error:
            return str(error)
        for value, (code, rule) in zip(node.outputs, rules, strict=True):
            shape = [n if source is None else int(sizes[source][n]) for source, n in rule]  # type: ignore[index]
            self._types[value] = helper.make_tensor_type_proto(code, shape)
        return None

    def _infer(self, node: ir.Node) -> str | None:
        """Note the types of the node's outputs, or return why it cannot run."""
        inputs, opset = editing.inputs(node), self._opsets.get(node.domain, 0)
        types = {editing.name(value): kind for value in inputs if (kind := self._type(value))}
        if not onnx.defs.has(node.op_type, opset, node.domain) or len(types) < len(set(inputs)):
            return None
        data = {
            editing.name(value): numpy_helper.from_array(known)
            for value in inputs
            if (known := self._value(value)) is not None and known.size <= _MOST_SIZES
        }
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, ir.serde.serialize_node(node), types, data, opset_imports=self._imports
            )
        except (onnx.checker.ValidationError, ValueError):
            return None
        except onnx.shape_inference.InferenceError as error:
            cause = re.sub(r"\[\w+Error\] ", "", " ".join(str(error).split()))
        else:
            for value in node.outputs:
                if (kind := inferred.get(editing.name(value))) and kind.WhichOneof("value"):
                    self._types[value] = kind
            if not (cause := self._size_fault(node) or self._index_fault(node) or ""):
                return None
        shapes = " and ".join(map(self._describe, inputs[:4]))
        return f"it gets {shapes}: {cause[:1].lower()}{cause[1:200]}"

    def _size_fault(self, node: ir.Node) -> str | None:
        """Find the wrong sizes that ONNX's inference lets through."""
        inputs = editing.inputs(node)
        given, result = self._shape(inputs[0]) if inputs else None, self._shape(node.outputs[0])
        if given is None or result is None:
            return None
        if node.op_type == "Reshape" and math.prod(given) != math.prod(result):
            return f"{math.prod(given)} elements do not fill the shape {describe_shape(result)}"
        if node.op_type in _WINDOWED and min(result[2:], default=1) <= 0 < min(given, default=0):
            return "the input is smaller than the window"
        if node.op_type == "Gemm" and (other := self._shape(inputs[1])):
            inner = given[0 if node.attributes.get_int("transA") else -1]
            if inner != other[-1 if node.attributes.get_int("transB") else 0]:
                return "their inner dimensions differ"
        return None

    def _index_fault(self, node: ir.Node) -> str | None:
        """A GPU reads zeros past the end of a table, where the CPU raises an error."""
        if node.op_type not in ("Gather", "GatherElements", "GatherND"):
            return None
        data, places = editing.inputs(node)
        table, indices = self._shape(data), self._values.get(places, self._unpadded.get(places))
        if not table or indices is None or not indices.size:
            return None
        if node.op_type == "GatherND":
            columns = indices.reshape(-1, indices.shape[-1]).T
            indexed = table[node.attributes.get_int("batch_dims", 0) :]
            pairs = list(zip(indexed, columns, strict=False))
        else:
            pairs = [(table[node.attributes.get_int("axis", 0) % len(table)], indices)]
        for extent, used in pairs:
            if (worst := used.max()) >= extent or (worst := used.min()) < -extent:
                given = "" if places in self._values else "with no padding, "
                return f"{given}index {worst} is outside its {extent} entries"
        return None

    def _compute(self, node: ir.Node) -> None:
        inputs = editing.inputs(node)
        if node.op_type in ("Shape", "Size") and inputs:
            axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            if (extents := self._extents(inputs[0])) is not None and None not in extents[axes]:
                sizes = np.array(extents[axes], np.int64)
                result = sizes if node.op_type == "Shape" else np.array(sizes.prod())
                self._values[node.outputs[0]] = result
        if node.op_type not in _COMPUTED:
            return
        known = ChainMap(self._values, self._unpadded)
        unknown = [value for value in inputs if value not in known]
        if not unknown and all(map(self._affords, node.outputs)):
            arrays = {editing.name(value): known[value] for value in inputs}
            computed = _evaluate(node, self._opsets[""], arrays)
            results = dict(zip(node.outputs, computed, strict=False))
            is_certain = all(value in self._values for value in inputs)
            if all(array.shape == self._shape(value) for value, array in results.items()):
                (self._values if is_certain else self._unpadded).update(results)
        elif self._looks_for_padding(node, unknown) and self._affords(node.outputs[0]):
            self._unpadded[node.outputs[0]] = np.zeros(self._shape(node.outputs[0]) or (), bool)

    def _looks_for_padding(self, node: ir.Node, unknown: list[ir.Value]) -> bool:
        """Some models count their positions from the tokens that differ from one number."""
        if node.op_type != "Equal" or len(unknown) != 1 or unknown[0] not in self._tokens:
            return False
        return any(self._extents(value) == () for value in editing.inputs(node))
