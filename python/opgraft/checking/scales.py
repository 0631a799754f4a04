"""How large an output's values are, leaving out fills such as -1e9 and offsets that all share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opgraft.ops.arrays import Array

_BLOCK = 1 << 17
_SAMPLE = 1 << 14


@dataclass(frozen=True)
class Scale:
    typical: float
    fills_from: float = math.inf  # in magnitude

    def counts(self, values: Array) -> Array:
        """Mark the values that are finite and no fills."""
        return np.asarray(np.abs(values) < self.fills_from)


def _sample(values: Array) -> Array:
    def usable(part: Array) -> Array:
        part = part.astype(np.float64)
        return np.asarray(part[np.isfinite(part) & (part != 0)])

    flat = values.ravel()
    found = usable(flat[:: flat.size // _SAMPLE | 1])
    if found.size < 64 and flat.size > _SAMPLE:
        rare = np.flatnonzero(flat != 0)
        found = usable(flat[rare[:: rare.size // _SAMPLE | 1]])
    return found


def scale_of(values: Array) -> Scale:
    sample, fills_from = _sample(values), math.inf
    while sample.size:
        sizes = np.abs(sample)
        top = float(sizes.max())
        near = sizes > 0.75 * top
        # A fill is one large value, perhaps added to scores, with a wide gap below it.
        large = top >= 9000 or (top >= 50 and (sample[near] < 0).all())
        if not large or near.all() or sizes[~near].max() > top / 8:
            # Each value counts once, so that a smaller fill sets no scale either. Probabilities
            # are mostly tiny, and there the largest one says what matters.
            median = float(np.median(np.unique(sizes)))
            return Scale(max(median, 1e-3 * min(top, 1)), fills_from)
        sample, fills_from = sample[~near], top / 2
    return Scale(0.0)


def as_rows(values: Array) -> Array:
    """Classes lie along the last axis that is longer than 1."""
    return values.reshape(-1, next((n for n in reversed(values.shape) if n > 1), 1))


def blocks(*rows: Array) -> Iterator[tuple[int, list[Array]]]:
    """Yield (the first element's number, parts), so that nothing needs a large float64 copy."""
    height, width = rows[0].shape
    step, piece = max(_BLOCK // width, 1), min(width, 8 * _BLOCK)
    for top in range(0, height, step):
        for left in range(0, width, piece):
            yield top * width + left, [r[top : top + step, left : left + piece] for r in rows]


def centred(rows: Array, counted: Array) -> Array:
    """Take each row's mean off it. What is not counted becomes 0."""
    values = np.where(counted, rows, 0).astype(np.float64, copy=False)
    means = values.sum(axis=-1, keepdims=True) / np.maximum(counted.sum(axis=-1, keepdims=True), 1)
    return np.where(counted, values - means, 0)


def spread_of(rows: Array, scale: Scale) -> float:
    """Return the typical distance of a value from its row's mean."""
    some = rows[:: rows.size // (4 * _SAMPLE) | 1, : 4 * _SAMPLE].astype(np.float64)
    return scale_of(centred(some, scale.counts(some))).typical


def rounding_share(stored: np.dtype[np.generic], count: int, tolerance: float) -> float:
    """Return the share of a value's own size that is lost however small the spread around it is."""
    own = {"float16": 2**-10, "bfloat16": 2**-7}.get(stored.name, 2**-19)
    # A few values may lie close together by chance.
    return max(own, tolerance / 16) if count < 8 else own
