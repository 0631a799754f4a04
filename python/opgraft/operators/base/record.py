"""What the C++ core says about an operator, and the record that adds the Python side's facts."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from opgraft import _native
from opgraft.operators.base.arrays import Array

if TYPE_CHECKING:  # the NumPy functions need no onnx
    from opgraft.operators.base.writer import Value, Writer

T = TypeVar("T")
Options = dict[str, Any]
Shape = tuple[int, ...]
# It returns None for a shape that its kind of value cannot have.
Maker = Callable[[np.random.Generator, Shape], Array | None]


class InputRule(NamedTuple):
    name: str
    types: tuple[str, ...]
    sizes: int  # not 0: it is this many int64 sizes, read on the host
    may_be_channels_last: bool = False


class OutputRule(NamedTuple):
    name: str
    type: str | None
    like_input: int | None  # it has this input's type
    type_option: str | None  # this option holds its ONNX type


class OptionRule(NamedTuple):
    name: str
    kind: str  # a NumPy type's name
    is_list: bool
    required: bool
    fallback: list[float]

    def unwrap(self, values: Sequence[float]) -> Any:
        typed = list(map(int if self.kind == "int64" else float, values))
        return typed if self.is_list else typed[0]


class Description:
    def __init__(self, op_type: str) -> None:
        inputs, outputs, options, self._repeatable, self.memory_remedy = _native.describe(op_type)
        self.op_type = op_type
        self.inputs = tuple(InputRule(*rule) for rule in inputs)
        self.outputs = tuple(OutputRule(*rule) for rule in outputs)
        self.options = tuple(OptionRule(*rule) for rule in options)
        self.input_names = tuple(rule.name for rule in self.inputs)
        self.output_names = tuple(rule.name for rule in self.outputs)
        self.defaults = {rule.name: rule.unwrap(rule.fallback) for rule in self.options}
        self.size_inputs = [i for i, rule in enumerate(self.inputs) if rule.sizes]
        # The input whose type the outputs take, if there is one.
        self.typed_by = next((o.like_input for o in self.outputs if o.like_input is not None), None)

    def node(self, attributes: Mapping[str, Any]) -> _native.Node:
        """Check the attributes, and return the operator with them."""
        lists = {n: v if isinstance(v, list | tuple | str) else [v] for n, v in attributes.items()}
        return _native.Node(self.op_type, lists)

    def read(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Check the attributes, and fill in the defaults."""
        full = self.node(attributes).options()
        return {rule.name: rule.unwrap(full[rule.name]) for rule in self.options}

    def completed(self, inputs: Sequence[T]) -> list[T]:
        """A node has a fixed number of inputs. Where fewer are allowed, the last tensor repeats."""
        missing, end = len(self.inputs) - len(inputs), len(inputs) - len(self.size_inputs)
        copies = missing if 0 < missing <= self._repeatable else 0
        return [*inputs[:end], *list(inputs[end - 1 : end]) * copies, *inputs[end:]]


def boxes(image: Sequence[float]) -> Maker:
    """Boxes inside an image of this height and width."""

    def make(rng: np.random.Generator, shape: Shape) -> Array | None:
        if shape[-1:] != (4,):
            return None
        corners = np.sort(rng.uniform(0, 1, (*shape[:-1], 2, 2)), axis=-2) * image[::-1]
        return corners.reshape(shape)

    return make


def masks(rng: np.random.Generator, shape: Shape) -> Array | None:
    """One ellipse per mask."""
    if len(shape) < 2:
        return None
    drawn = np.empty(shape, bool)
    y, x = np.linspace(0, 1, shape[-2])[:, None], np.linspace(0, 1, shape[-1])
    for index in np.ndindex(shape[:-2]):
        (cy, cx), (ry, rx) = rng.uniform(0.3, 0.7, 2), rng.uniform(0.1, 0.3, 2)
        drawn[index] = ((x - cx) / rx) ** 2 < 1 - ((y - cy) / ry) ** 2
    return drawn


def uniform(low: float, high: float) -> Maker:
    return lambda rng, shape: rng.uniform(low, high, shape)


def indices(begin: int, end: int) -> Maker:
    return lambda rng, shape: rng.integers(begin, max(end, begin + 1), shape)


@dataclass(frozen=True)
class Use:
    """One node in a graph."""

    options: Options
    # The type of the input that the outputs follow. It raises if the graph does not tell.
    float_type: Callable[[], np.dtype[Any]]


class FormOptions(dict[str, "Value"]):
    """The options as tensors. With no `use`, the standard form is one function for all nodes."""

    def __init__(self, tensors: Mapping[str, Value], use: Use | None = None) -> None:
        super().__init__(tensors)
        self.use = use
        self.known = use.options if use else {}  # the same as numbers


class Record(abc.ABC):
    description: Description
    tolerance: float  # the largest absolute error of a backend against the tests' float64 reference
    least_scale = 1e-3  # `verify` judges errors as if its outputs were at least this large
    float32_inputs: tuple[str, ...] = ()  # coordinates, which float16 would move
    cpu_only = False  # it has no CUDA kernel and no plugin, so a GPU gets its standard form
    replaces: str | None = None  # an operator of ONNX's own that it can stand in for

    @abc.abstractmethod
    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        """Write it in standard operators."""

    def makers(self, options: Options, shapes: Sequence[Shape]) -> Mapping[str, Maker]:
        """Say how to make up the inputs for which not any values will do. A shape may be ()."""
        return {}

    def options(self, attributes: Mapping[str, Any]) -> Options:
        """Check a node's attributes, and return its options with the defaults filled in."""
        return self.description.read(attributes)

    def attributes(self, use: Use) -> dict[str, Any]:
        """Return what a node holds."""
        return use.options

    def magnitudes(self, options: Options) -> Sequence[float]:
        """Return the options that are rounded to the input's type, and so might overflow."""
        return ()

    def shifted(self, options: Options, amount: float, computed_input: bool) -> Options | None:
        """Move a threshold that is applied to rounded values, if there is one."""
        return None

    def adopt(self, attributes: Mapping[str, Any]) -> Options:
        """Return the options that do what a node of type `replaces` does."""
        raise NotImplementedError
