"""Writes ONNX nodes from ordinary expressions, for the standard forms."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT
BOOL = onnx.TensorProto.BOOL
INT64 = onnx.TensorProto.INT64


def _binary(op_type: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        return self.op.node(op_type, *((other, self) if swapped else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph being written."""

    op: Writer
    name: str

    __add__, __sub__, __mul__ = _binary("Add"), _binary("Sub"), _binary("Mul")
    __truediv__, __rsub__ = _binary("Div"), _binary("Sub", swapped=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, equals = _binary("And"), _binary("Or"), _binary("Equal")

    def __getitem__(self, index: int) -> Value:
        """Pick one entry of the first axis."""
        return self.op.Gather(self, index)

    def to(self, element_type: int) -> Value:
        return self.op.Cast(self, to=element_type)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op.Unsqueeze(self, list(axes))

    def sum(self, axis: int) -> Value:
        return self.op.ReduceSum(self, [axis], keepdims=0)

    def clamp(self, low: Operand, high: Operand) -> Value:
        """`low` wins where the two cross."""
        return self.op.Max(self.op.Min(self, high), low)


# A Python float becomes a float32 constant, and an int or a list of them int64.
Operand = Value | float | list[int] | np.ndarray[Any, Any]


class Writer:
    """`op.Floor(x)` appends a Floor node and returns its output."""

    def __init__(self, prefix: str, counter: Iterator[int] | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix = prefix
        self._counter = counter or itertools.count()

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)

    def node(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        names = [self.value(operand).name for operand in inputs]
        name = f"{self._prefix}{op_type}_{next(self._counter)}"
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return Value(self, name)

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return Value(self, operand.name)
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        return self.node("Constant", value=numpy_helper.from_array(operand))

    def attribute(self, name: str, kind: onnx.AttributeProto.AttributeType) -> Value:
        """Return the value of the enclosing function's attribute."""
        label = onnx.AttributeProto.AttributeType.Name(kind).lower()
        value = self.node("Constant")
        self.nodes[-1].attribute.add(
            name="value" if label == "tensor" else f"value_{label}", type=kind, ref_attr_name=name
        )
        return value

    def cast_by_option(self, value: Value, option: str, known: int | None) -> Value:
        """Cast to the type that an option holds: `known`, or else the function's attribute."""
        if known is not None:
            return value.to(known)
        result = self.Cast(value)
        self.nodes[-1].attribute.add(name="to", type=onnx.AttributeProto.INT, ref_attr_name=option)
        return result

    def branch(self, body: Callable[[Writer], Value]) -> onnx.GraphProto:
        """Return a subgraph with one float32 output, for an If."""
        inner = Writer(self._prefix, self._counter)
        result = body(inner).name
        output = helper.make_tensor_value_info(result, FLOAT, None)
        return helper.make_graph(inner.nodes, f"{result}_branch", [], [output])

    def loop(self, turns: Value, body: Callable[[Writer, Value], Value]) -> Value:
        """Stack what `body` makes of each turn's number: float32 tensors of rank 4."""
        inner = Writer(self._prefix, self._counter)
        turn, going = (f"{self._prefix}{name}_{next(self._counter)}" for name in ("turn", "going"))
        result, again = body(inner, Value(inner, turn)), inner.Identity(Value(inner, going))
        tensor = helper.make_tensor_value_info
        graph = helper.make_graph(
            inner.nodes,
            f"{result.name}_loop",
            [tensor(turn, INT64, []), tensor(going, BOOL, [])],
            [tensor(again.name, BOOL, []), tensor(result.name, FLOAT, [None] * 4)],
        )
        return self.Loop(turns, np.array(True), body=graph)

    def finish(self, results: Sequence[Value], names: Sequence[str]) -> list[onnx.NodeProto]:
        """Give the results, which no other node may read, their final names."""
        renamed = {r.name: name for r, name in zip(results, names, strict=False) if name}
        for node in self.nodes:
            node.output[0] = renamed.get(node.output[0], node.output[0])
        return self.nodes
