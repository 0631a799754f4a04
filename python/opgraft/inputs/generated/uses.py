"""Finds the nodes that read a model's inputs, with the shapes and constants around them."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.shapes import Extents, ShapeWalker
from opgraft.onnx_model.io.loading import inline_functions
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base.arrays import Array

# These pass on all values of their first input, in order.
_IN_ORDER = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# These pass on some values of the inputs in these slots.
_IN_PART = {
    **dict.fromkeys(("Expand", "Gather", "Slice", "Split", "Tile", "Transpose"), (0,)),
    "Where": (1, 2),
}
_LONGEST_VECTOR = 64
_MOST_CONSTANTS = 1024


def _uncast(value: ir.Value | None) -> ir.Value | None:
    node = value and value.producer()
    return node.inputs[0] if node and node.op_type in ("Cast", "CastLike") else value


def _constant(value: ir.Value | None) -> Array | None:
    held = editing.constant(_uncast(value))
    return None if held is None or held.size > _MOST_CONSTANTS else held.numpy()


def _offset(walker: ShapeWalker, concat: ir.Node, slot: int) -> int | None:
    """Return where one of a Concat's inputs begins in the result."""
    if len(concat.inputs) > _LONGEST_VECTOR:
        return None
    shapes = [walker.shape(value) for value in concat.inputs[:slot]]
    return None if None in shapes else sum(math.prod(shape or ()) for shape in shapes)


@dataclass(frozen=True)
class Use:
    """One node that reads the values of an input, perhaps after they were cast or moved about."""

    walker: ShapeWalker
    node: ir.Node
    slot: int
    start: int | None = 0  # where the input lies in the operand, if it lies there whole

    def _input(self, slot: int) -> ir.Value | None:
        return self.node.inputs[slot] if slot < len(self.node.inputs) else None

    def extents(self, slot: int) -> Extents:
        """Return what is known of an operand's shape, which is () if nothing is."""
        return self.walker.extents(self._input(slot)) or ()

    def extent(self, slot: int, axis: int) -> int | None:
        extents = self.extents(slot)
        return extents[axis] if -len(extents) <= axis < len(extents) else None

    def shape(self, slot: int) -> Shape | None:
        return self.walker.shape(self._input(slot))

    def constant(self, slot: int) -> Array | None:
        return _constant(self._input(slot))

    @property
    def result(self) -> Extents:
        return self.walker.extents(self.node.outputs[0]) or ()

    def attribute(self, name: str, default: Any) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def fixed_entries(self, slot: int) -> dict[int, Any]:
        """Return the constants, by position, in an operand that is joined from several vectors."""
        vector = _uncast(self._input(slot))
        concat = vector.producer() if vector else None
        if concat is None or concat.op_type != "Concat":
            return {}
        entries: dict[int, Any] = {}
        for place, part in enumerate(concat.inputs):
            values, start = _constant(part), _offset(self.walker, concat, place)
            if values is not None and start is not None:
                entries |= enumerate(values.ravel().tolist(), start)
        return entries


class InputUses:
    """The uses of each input of a model, at given input shapes."""

    def __init__(self, model: ir.Model, shapes: Mapping[str, Shape]) -> None:
        model = inline_functions(model)
        self._inputs = {value.name: value for value in model.graph.inputs}
        self._walker = ShapeWalker(model, shapes, trust_declared=True)

    def readers(self, name: str) -> Iterator[Use]:
        """Yield the nodes that read an input as it is, or cast."""
        for node, slot in self._inputs[name].uses() if name in self._inputs else ():
            after_cast = node.outputs[0].uses() if node.op_type == "Cast" else ()
            yield from (Use(self._walker, *reader) for reader in ((node, slot), *after_cast))

    def uses(self, name: str) -> Iterator[Use]:
        """Yield the nodes that an input's values reach unchanged, the nearest first."""
        waiting: deque[tuple[ir.Value, int | None]] = deque()
        if name in self._inputs:
            waiting.append((self._inputs[name], 0))
        seen: set[ir.Value] = set()
        while waiting:
            value, start = waiting.popleft()
            for node, slot in value.uses():
                if node.op_type in _IN_ORDER and slot == 0:
                    moved = start
                elif node.op_type == "Concat":
                    before = None if start is None else _offset(self._walker, node, slot)
                    moved = None if start is None or before is None else before + start
                elif slot in _IN_PART.get(node.op_type, ()):
                    moved = None
                else:
                    yield Use(self._walker, node, slot, start)
                    continue
                waiting += [(output, moved) for output in node.outputs if output not in seen]
                seen.update(node.outputs)
