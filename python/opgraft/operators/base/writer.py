"""Writes ONNX nodes from ordinary expressions, for the standard forms."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

    def __invert__(self) -> Value:
        return self.op.Not(self)

    def __getitem__(self, index: int) -> Value:
        """Pick one entry of the first axis."""
        return self.op.Gather(self, index)

    def to(self, element_type: int) -> Value:
        return self.op.Cast(self, to=element_type)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op.Unsqueeze(self, list(axes))

    def sum(self, axis: int) -> Value:
        return self.op.ReduceSum(self, [axis], keepdims=0)

    def any(self) -> Value:
        """Whether any element is true. ReduceMax takes no bool before opset 20."""
        return self.op.ReduceSum(self.to(FLOAT), keepdims=0) > 0.0

    def clamp(self, low: Operand, high: Operand) -> Value:
        """`low` wins where the two cross."""
        return self.op.Max(self.op.Min(self, high), low)


# A Python float becomes a float32 constant, and an int or a list of them int64.
Operand = Value | float | list[int] | np.ndarray[Any, Any]


class Carried(NamedTuple):
    """A tensor that a loop hands from turn to turn. TensorRT needs its shape to stay the same."""

    first: Operand
    element_type: int
    rank: int


class Writer:
    """`op.Floor(x)` appends a Floor node and returns its output.

    A node that reads a value of a subgraph goes into that subgraph, whichever writer is asked.
    """

    def __init__(self, prefix: str, counter: Iterator[int] | None = None, depth: int = 0) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix = prefix
        self._counter = counter or itertools.count()
        self._depth = depth

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)

    def _fresh(self, label: str) -> str:
        return f"{self._prefix}{label}_{next(self._counter)}"

    def _inner(self) -> Writer:
        return Writer(self._prefix, self._counter, self._depth + 1)

    def node(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> list[Value]:
        """Append a node with `count` outputs."""
        writers = [self, *(operand.op for operand in inputs if isinstance(operand, Value))]
        op = max(writers, key=lambda writer: writer._depth)
        names = [op.value(operand).name for operand in inputs]
        outputs = [self._fresh(op_type) for _ in range(count)]
        op.nodes.append(helper.make_node(op_type, names, outputs, outputs[0], **attributes))
        return [Value(op, name) for name in outputs]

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
        cast = result.op.nodes[-1]
        cast.attribute.add(name="to", type=onnx.AttributeProto.INT, ref_attr_name=option)
        return result

    def branch(self, body: Callable[[Writer], Value], typed: bool = True) -> onnx.GraphProto:
        """Return a subgraph for an If. Its one output is float32 or, if not `typed`, inferred."""
        inner = self._inner()
        result = body(inner).name
        output = (
            helper.make_tensor_value_info(result, FLOAT, None)
            if typed
            else onnx.ValueInfoProto(name=result)
        )
        return helper.make_graph(inner.nodes, f"{result}_branch", [], [output])

    def loop(
        self,
        turns: Value,
        body: Callable[[Writer, Value], Value],
        rank: int = 4,
        element_type: int = FLOAT,
    ) -> Value:
        """Stack what `body` makes of each turn's number: tensors of this rank and type."""
        inner = self._inner()
        turn, going = (Value(inner, self._fresh(name)) for name in ("turn", "going"))
        result, again = body(inner, turn), inner.Identity(going)
        graph = inner._loop_body([turn, going], [again, result], [], [(element_type, rank)])
        return self.Loop(turns, np.array(True), body=graph)

    def repeat(
        self,
        turns: Operand,
        carried: Sequence[Carried],
        body: Callable[..., Sequence[Operand]],
        going: Value | bool = True,
    ) -> list[Value]:
        """Run `body` at most `turns` times, while `going`, and return the last carried values.

        `body(writer, turn, *carried)` returns whether to go on, and then the next carried values.
        """
        inner = self._inner()
        given = [Value(inner, self._fresh(n)) for n in ["turn", "going", *["state"] * len(carried)]]
        again, *following = body(inner, given[0], *given[2:])
        # A body's outputs must be its own, and distinct.
        results = [inner.Identity(v) for v in (given[1] if again is True else again, *following)]
        graph = inner._loop_body(given, results, [(c.element_type, c.rank) for c in carried], [])
        first = np.array(going) if isinstance(going, bool) else going
        return self.several(
            len(carried), "Loop", turns, first, *(c.first for c in carried), body=graph
        )

    def _loop_body(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        carried: Sequence[tuple[int, int]],
        stacked: Sequence[tuple[int, int]],
    ) -> onnx.GraphProto:
        """The tensors after the turn and the condition are given by type and rank."""

        def declared(values: Sequence[Value], *kinds: tuple[int, int]) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(value.name, element_type, [None] * rank)
                for value, (element_type, rank) in zip(values, kinds, strict=True)
            ]

        return helper.make_graph(
            self.nodes,
            f"{outputs[-1].name}_loop",
            declared(inputs, (INT64, 0), (BOOL, 0), *carried),
            declared(outputs, (BOOL, 0), *carried, *stacked),
        )

    def finish(self, results: Sequence[Value], names: Sequence[str]) -> list[onnx.NodeProto]:
        """Give the results, which no other node may read, their final names."""
        renamed = {r.name: name for r, name in zip(results, names, strict=False) if name}
        for node in self.nodes:
            node.output[:] = [renamed.get(name, name) for name in node.output]
        return self.nodes
