"""A model without its weights, at given input shapes: which nodes read an input, and with what."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opgraft.errors import OpgraftError
from opgraft.onnx_model import tensors
from opgraft.onnx_model.io.loading import inline_functions
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array

INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)

# These pass on all values of their first input, in order.
_IN_ORDER = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# These pass on some values of the inputs in these slots.
_IN_PART = {
    **dict.fromkeys(("Expand", "Gather", "Slice", "Split", "Tile", "Transpose"), (0,)),
    "Where": (1, 2),
}
_LONGEST_VECTOR = 64

Extents = tuple[int | None, ...]


def weightless(model: onnx.ModelProto) -> onnx.ModelProto:
    outline = tensors.outline(model)
    try:
        return inline_functions(outline)
    except OpgraftError:
        return outline


def set_shapes(outline: onnx.ModelProto, shapes: Mapping[str, Shape]) -> None:
    for value in outline.graph.input:
        if value.name in shapes and value.type.HasField("tensor_type"):
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, shapes[value.name]))
    for value in outline.graph.output:
        if value.doc_string == nodes.ANY_RANK:
            value.type.tensor_type.ClearField("shape")


@dataclass(frozen=True)
class Use:
    """One node that reads the values of an input, perhaps after they were cast or moved about."""

    sketch: "Sketch"
    node: onnx.NodeProto
    slot: int
    start: int | None = 0  # where the input lies in the operand, if it lies there whole

    def _name(self, slot: int) -> str:
        return self.node.input[slot] if slot < len(self.node.input) else ""

    def extents(self, slot: int) -> Extents:
        return self.sketch.extents(self._name(slot))

    def extent(self, slot: int, axis: int) -> int | None:
        extents = self.extents(slot)
        return extents[axis] if -len(extents) <= axis < len(extents) else None

    def shape(self, slot: int) -> Shape | None:
        return self.sketch.shape(self._name(slot))

    def constant(self, slot: int) -> Array | None:
        return self.sketch.constant(self._name(slot))

    @property
    def result(self) -> Extents:
        return self.sketch.extents(self.node.output[0])

    def attribute(self, name: str, default: Any) -> Any:
        found = (helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(found, default)


class Sketch:
    def __init__(self, model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> None:
        outline = weightless(model)
        set_shapes(outline, shapes)
        with contextlib.suppress(*INFERENCE_ERRORS):  # less is known then, which is all
            outline = onnx.shape_inference.infer_shapes(outline)
        self._extents: dict[str, Extents] = {}
        self._weights: dict[str, onnx.TensorProto] = {}
        self._producers: dict[str, onnx.NodeProto] = {}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = {}
        for graph in nodes.graphs(outline.graph):
            for value in (*graph.value_info, *graph.output, *graph.input):
                if (tensor := value.type.tensor_type).HasField("shape"):
                    self._extents[value.name] = tuple(
                        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
                        for d in tensor.shape.dim
                    )
            for weight in graph.initializer:
                self._weights[weight.name], self._extents[weight.name] = weight, tuple(weight.dims)
            for node in graph.node:
                self._producers.update(dict.fromkeys(node.output, node))
                for slot, name in enumerate(node.input):
                    self._readers.setdefault(name, []).append((node, slot))

    def extents(self, name: str) -> Extents:
        """Return what is known of a shape, which is () if nothing is."""
        return self._extents.get(name, ())

    def shape(self, name: str) -> Shape | None:
        known = tuple(extent for extent in self.extents(name) if extent is not None)
        return known if known == self._extents.get(name) else None

    def size(self, name: str) -> int | None:
        return None if (shape := self.shape(name)) is None else math.prod(shape)

    def constant(self, name: str) -> Array | None:
        value: Any = self._weights.get(name)
        if (node := self._producers.get(name)) and node.op_type in ("Cast", "CastLike"):
            value = self._weights.get(node.input[0])
            node = self._producers.get(node.input[0])
        if node and node.op_type == "Constant" and node.attribute:
            value = helper.get_attribute_value(node.attribute[0])
        if isinstance(value, onnx.TensorProto):
            return None if value.external_data else numpy_helper.to_array(value)
        return np.asarray(value) if isinstance(value, int | float | list) else None

    def fixed_entries(self, name: str) -> dict[int, Any]:
        """Return the constants, by position, in a vector that is joined from several."""
        node = self._producers.get(name)
        if node is not None and node.op_type == "Cast":
            node = self._producers.get(node.input[0])
        if node is None or node.op_type != "Concat":
            return {}
        entries: dict[int, Any] = {}
        for slot, part in enumerate(node.input):
            values, start = self.constant(part), self._start(node, slot)
            if values is not None and start is not None:
                entries |= enumerate(values.ravel().tolist(), start)
        return entries

    def _start(self, concat: onnx.NodeProto, slot: int) -> int | None:
        if len(concat.input) > _LONGEST_VECTOR:
            return None
        sizes = [self.size(name) for name in concat.input[:slot]]
        return None if None in sizes else sum(filter(None, sizes))

    def readers(self, name: str) -> Iterator[Use]:
        """Yield the nodes that read a value as it is, or cast."""
        for node, slot in self._readers.get(name, ()):
            direct = self._readers.get(node.output[0], ()) if node.op_type == "Cast" else ()
            yield from (Use(self, *reader) for reader in ((node, slot), *direct))

    def uses(self, name: str) -> Iterator[Use]:
        """Yield the nodes that the values reach unchanged, the nearest first."""
        waiting: deque[tuple[str, int | None]] = deque([(name, 0)])
        seen = {name}
        while waiting:
            name, start = waiting.popleft()
            for node, slot in self._readers.get(name, ()):
                if node.op_type in _IN_ORDER and slot == 0:
                    moved = start
                elif node.op_type == "Concat":
                    before = self._start(node, slot)
                    moved = None if start is None or before is None else before + start
                elif slot in _IN_PART.get(node.op_type, ()):
                    moved = None
                else:
                    yield Use(self, node, slot, start)
                    continue
                waiting += [(output, moved) for output in node.output if output not in seen]
                seen.update(node.output)
