"""Makes up values that are valid as boxes, masks or indices."""

from collections.abc import Callable, Sequence

import numpy as np

from opgraft.ops.arrays import Array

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
