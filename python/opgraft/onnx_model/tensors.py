"""The names, types and shapes of a model's tensors."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from opgraft.onnx_model.io import serde
from opgraft.operators.base import nodes

# The type of a value that declares none, and for which ONNX can infer none.
UNKNOWN = np.dtype("V0")

_EXAMPLE_SHAPES = "opgraft.example_shapes"

Extent = int | str | None  # fixed, named or unknown
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. For a sequence or a map, the type and shape are those of its items."""

    name: str  # as in the graph
    dtype: np.dtype[Any]  # of its elements
    shape: tuple[Extent, ...] | None  # None: any rank
    sequence: bool = False  # a list
    key_dtype: np.dtype[Any] | None = None  # a dict with such keys
    optional: bool = False  # it may be None

    @property
    def kind(self) -> Literal["tensor", "sequence", "map"]:
        return "sequence" if self.sequence else "tensor" if self.key_dtype is None else "map"

    @property
    def is_plain(self) -> bool:
        """Whether it is always one tensor, of a known type."""
        return self.kind == "tensor" and not self.optional and self.dtype != UNKNOWN

    @property
    def type_text(self) -> str:
        text = type_name(self.dtype)
        if self.key_dtype is not None:
            text = f"map from {type_name(self.key_dtype)} to {text}"
        return f"{'optional ' * self.optional}{'sequence of ' * self.sequence}{text}"

    @property
    def is_dynamic(self) -> bool:
        return self.shape is None or not all(isinstance(extent, int) for extent in self.shape)

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        for declared, extent in zip(self.shape, shape, strict=True):
            if declared != extent and type(declared) is int:
                return False
        return True

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize

    @property
    def shape_text(self) -> str:
        return describe_shape(self.shape)


def type_name(dtype: np.dtype[Any]) -> str:
    return "unknown" if dtype == UNKNOWN else "string" if dtype.kind == "O" else dtype.name


def describe_shape(shape: Sequence[Extent] | None) -> str:
    if shape is None:
        return nodes.ANY_RANK
    return f"({', '.join('?' if extent is None else str(extent) for extent in shape)})"


def _extent(dimension: onnx.TensorShapeProto.Dimension) -> Extent:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return dimension.dim_param or None


def dtype_of(code: int) -> np.dtype[Any]:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        return UNKNOWN


def declared_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    kind = value.type
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if kind.HasField("map_type"):
        items, key = kind.map_type.value_type.tensor_type, dtype_of(kind.map_type.key_type)
        return TensorSpec(value.name, dtype_of(items.elem_type), (), sequence, key, optional)
    tensor = kind.tensor_type
    shape = tuple(map(_extent, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(value.name, dtype_of(tensor.elem_type), shape, sequence, None, optional)


def spec_of(value: ir.Value) -> TensorSpec:
    return declared_spec(serde.declaration(value))


def input_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    """Return the inputs for which the model holds no value."""
    return tuple(spec_of(value) for value in model.graph.inputs if not value.is_initializer())


def default_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    """Return the inputs that have a default."""
    return tuple(spec_of(value) for value in model.graph.inputs if value.is_initializer())


def output_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    return tuple(map(spec_of, model.graph.outputs))


def record_example_shapes(model: ir.Model, shapes: Mapping[str, Iterable[int]]) -> None:
    """Store input shapes that are known to work, for commands that must generate inputs."""
    listed = {name: list(shape) for name, shape in shapes.items()}
    model.metadata_props[_EXAMPLE_SHAPES] = json.dumps(listed)


def example_shapes(model: ir.Model) -> dict[str, Shape]:
    """They are only a hint, so damaged ones are ignored."""
    try:
        stored = json.loads(model.metadata_props.get(_EXAMPLE_SHAPES, "{}"))
        return {name: tuple(map(int, shape)) for name, shape in stored.items()}
    except (ValueError, TypeError, AttributeError):
        return {}


def guess_shapes(specs: Sequence[TensorSpec], *sources: Mapping[str, Shape]) -> dict[str, Shape]:
    """Give every input a shape that agrees with the sources, of which earlier ones win."""
    given: dict[str, Shape] = {}
    named: dict[Extent, int] = {}
    for source in reversed(sources):
        for spec in specs:
            if spec.name in source and spec.accepts(source[spec.name]):
                given[spec.name] = source[spec.name]
                named |= zip(spec.shape or (), source[spec.name], strict=False)

    def guess(spec: TensorSpec) -> Shape:
        known = given.get(spec.name)
        if spec.shape is None:
            return (1024,) if known is None else known
        extents = []
        for axis, extent in enumerate(spec.shape):
            default = known[axis] if known else 2 if axis == 0 and len(spec.shape) > 1 else 32
            if isinstance(extent, str):
                extent = named.setdefault(extent, default)
            extents.append(default if extent is None else extent)
        return tuple(extents)

    return {spec.name: guess(spec) for spec in specs}
