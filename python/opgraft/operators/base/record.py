"""What an operator tells the Python side, beyond its description in C++."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgraft.operators.base.arrays import Array
from opgraft.operators.base.description import Description
from opgraft.operators.base.writer import Value, Writer

Shape = tuple[int, ...]
# It returns None for a shape that its kind of value cannot have.
Maker = Callable[[np.random.Generator, Shape], Array | None]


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


def indices(begin: int, end: int) -> Maker:
    return lambda rng, shape: rng.integers(begin, max(end, begin + 1), shape)


Options = dict[str, Any]


@dataclass(frozen=True)
class Use:
    """One node in a graph."""

    options: Options
    # The type of the input that the outputs follow. It raises if the graph does not tell.
    float_type: Callable[[], np.dtype[Any]]


class Record(abc.ABC):
    description: Description
    tolerance: float  # the largest absolute error of a backend against the tests' float64 reference
    least_scale = 1e-3  # `verify` judges errors as if its outputs were at least this large
    float32_inputs: tuple[str, ...] = ()  # coordinates, which float16 would move
    cpu_only = False  # it has no CUDA kernel and no plugin, so a GPU gets its standard form
    replaces: str | None = None  # an operator of ONNX's own that it can stand in for

    @abc.abstractmethod
    def standard_form(
        self, op: Writer, inputs: Sequence[Value], options: Mapping[str, Value], use: Use | None
    ) -> list[Value]:
        """Write it in standard operators. With no `use`, it is one function for all nodes."""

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
