"""Writes ONNX nodes from ordinary expressions. It adds operators and loops to onnx-ir's tape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opgraft.operators.base import opsets

OPSET = 18  # the one that is written. Its operators mean the same in the later ones.

FLOAT, BOOL, INT64 = ir.DataType.FLOAT, ir.DataType.BOOL, ir.DataType.INT64
LARGEST = float(np.finfo(np.float32).max)


def _binary(op_type: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        return self.op.node(op_type, *((other, self) if swapped else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph being written."""

    op: Writer
    raw: ir.Value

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
        return self.op.Cast(self, to=int(element_type))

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
Operand = Value | ir.Value | float | list[int] | np.ndarray[Any, Any]
Branch = Callable[["Writer"], Value]
Turn = Callable[["Writer", Value], Value]  # a loop's body, given the turn's number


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
        self._graph = ir.Graph([], [], nodes=[])
        self._tape = ir.tape.Tape(self._graph)
        self._prefix = prefix
        self._counter = counter or itertools.count()
        self._depth = depth

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)

    def _fresh(self, label: str) -> str:
        return f"{self._prefix}{label}_{next(self._counter)}"

    def _inner(self) -> Writer:
        return Writer(self._prefix, self._counter, self._depth + 1)

    def input(self, name: str, element_type: int | None = None, rank: int = 0) -> Value:
        """Add an input to the graph that is being written."""
        self._graph.inputs.append(raw := ir.Value(name=name))
        if element_type is not None:
            _declare(raw, element_type, rank)
        return Value(self, raw)

    def node(self, op_type: str, *inputs: Operand | None, **attributes: Any) -> Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(
        self, count: int, op_type: str, *inputs: Operand | None, **attributes: Any
    ) -> list[Value]:
        """Append a node with `count` outputs. None stands for an input that is left out."""
        writers = [self, *(operand.op for operand in inputs if isinstance(operand, Value))]
        op = max(writers, key=lambda writer: writer._depth)
        operands = [None if operand is None else op.value(operand).raw for operand in inputs]
        outputs = [ir.Value(name=self._fresh(op_type)) for _ in range(count)]
        op._tape.op_multi_out(op_type, operands, attributes, outputs=outputs, name=outputs[0].name)
        return [Value(op, raw) for raw in outputs]

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value | ir.Value):
            return Value(self, operand.raw if isinstance(operand, Value) else operand)
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        return self.node("Constant", value=ir.tensor(operand))

    def attribute(self, name: str, kind: ir.AttributeType) -> Value:
        """Return the value of the enclosing function's attribute."""
        key = "value" if kind == ir.AttributeType.TENSOR else f"value_{kind.name.lower()}"
        return self.node("Constant", **{key: ir.RefAttr(key, name, kind)})

    def choose(self, condition: Value, yes: Branch, no: Branch, typed: bool = True) -> Value:
        """Write an If. Its one output is float32 or, if not `typed`, inferred."""

        def subgraph(body: Branch) -> ir.Graph:
            inner = self._inner()
            result = body(inner)
            if typed:
                result.raw.dtype = FLOAT
            return inner._close([result], "branch")

        return self.If(condition, then_branch=subgraph(yes), else_branch=subgraph(no))

    def loop(self, turns: Value, body: Turn, rank: int = 4, element_type: int = FLOAT) -> Value:
        """Stack what `body` makes of each turn's number: tensors of this rank and type."""
        inner, turn, going = self._loop_body()
        result, again = body(inner, turn), inner.Identity(going)
        _declare(again.raw, BOOL, 0)
        _declare(result.raw, element_type, rank)
        return self.Loop(turns, np.array(True), body=inner._close([again, result], "loop"))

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
        inner, turn, still_going = self._loop_body()
        kinds = [(state.element_type, state.rank) for state in carried]
        states = [inner.input(self._fresh("state"), *kind) for kind in kinds]
        again, *following = body(inner, turn, *states)
        # A body's outputs must be its own, and distinct.
        results = [inner.Identity(v) for v in (still_going if again is True else again, *following)]
        for result, kind in zip(results, [(BOOL, 0), *kinds], strict=True):
            _declare(result.raw, *kind)
        start = np.array(going) if isinstance(going, bool) else going
        firsts, graph = [state.first for state in carried], inner._close(results, "loop")
        return self.several(len(carried), "Loop", turns, start, *firsts, body=graph)

    def _loop_body(self) -> tuple[Writer, Value, Value]:
        inner = self._inner()
        turn = inner.input(self._fresh("turn"), INT64)
        return inner, turn, inner.input(self._fresh("going"), BOOL)

    def _close(self, results: Sequence[Value], kind: str) -> ir.Graph:
        self._graph.outputs.extend(result.raw for result in results)
        self._graph.name = f"{results[-1].raw.name}_{kind}"
        return self._graph

    def finish(
        self, results: Sequence[Value], names: Sequence[str], opset: int = OPSET
    ) -> ir.Graph:
        """Return the graph at this opset, with the results as its outputs under these names."""
        for result, name in zip(results, names, strict=True):
            result.raw.name = name or result.raw.name
        graph = self._close(results, "graph")
        if opset < OPSET:
            opsets.lower(graph, OPSET, opset)
        opsets.remove_unused_constants(graph)  # runtimes warn about them
        graph.opset_imports[""] = opset
        return graph

    def take(self, results: Sequence[Value], opset: int = OPSET) -> list[ir.Node]:
        """Return the nodes at this opset, free to join another graph."""
        graph = self.finish(results, [""] * len(results), opset)
        graph.outputs.clear()
        graph.remove(written := list(graph))
        return written


def _declare(value: ir.Value, element_type: int, rank: int) -> None:
    value.type, value.shape = ir.TensorType(ir.DataType(element_type)), ir.Shape([None] * rank)
