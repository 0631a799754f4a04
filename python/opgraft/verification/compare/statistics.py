"""Sizes and similarities of arrays. Each follows the values' unit, and needs little memory."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgraft.operators.base.arrays import Array

_BLOCK = 1 << 17
_SAMPLE = 1 << 14


def is_floating(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def distance(a: Array, b: Array) -> Array:
    """|a - b|. Equal infinities and two NaNs agree, and a NaN on one side is infinitely far."""
    wide = np.longdouble if a.dtype.kind in "iu" and a.itemsize == 8 else np.float64
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    found = np.asarray(np.abs(a - b))
    if (unclear := np.isnan(found)).any():
        found[unclear] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)[unclear]
    return np.asarray(found, np.float64)


def _sampled_sizes(values: Array) -> Array:
    sizes = np.abs(values[:: values.size // _SAMPLE | 1].astype(np.float64))
    return np.asarray(sizes[np.isfinite(sizes) & (sizes > 0)])


def typical_size(values: Array) -> float:
    """The median of the distinct magnitudes, so that a value that fills many places counts once."""
    flat = values.ravel()
    sizes = _sampled_sizes(flat)
    if sizes.size < 64 and flat.size > _SAMPLE:
        sizes = _sampled_sizes(flat[np.isfinite(flat) & (flat != 0)])
    return float(np.median(np.unique(sizes))) if sizes.size else 0.0


def as_rows(values: Array) -> Array:
    """Classes lie along the last axis that is longer than 1."""
    return values.reshape(-1, next((n for n in reversed(values.shape) if n > 1), 1))


def blocks(*rows: Array) -> Iterator[tuple[int, list[Array]]]:
    """Yield (the first element's number, pieces), so that nothing needs a large float64 copy."""
    height, width = rows[0].shape
    step, piece = max(_BLOCK // width, 1), min(width, 8 * _BLOCK)
    for top in range(0, height, step):
        for left in range(0, width, piece):
            yield top * width + left, [r[top : top + step, left : left + piece] for r in rows]


def centred(rows: Array, counted: Array | None = None) -> Array:
    """Take each row's mean off it. What is not finite, or not `counted`, becomes 0."""
    counted = np.isfinite(rows) if counted is None else counted
    values = np.where(counted, rows, 0).astype(np.float64, copy=False)
    means = values.sum(axis=-1, keepdims=True) / np.maximum(counted.sum(axis=-1, keepdims=True), 1)
    return np.where(counted, values - means, 0)


def typical_spread(rows: Array) -> float:
    """Return the typical distance of a value from its row's mean."""
    return typical_size(centred(rows[:: rows.size // (4 * _SAMPLE) | 1, : 4 * _SAMPLE]))


def channels_share_offsets(values: Array) -> bool:
    """In a segmentation's (batch, classes, height, width), each pixel's scores are a row."""
    if values.ndim < 4 or values.shape[1] < 2:
        return False
    some = np.moveaxis(values[0], 0, -1)
    while some.size > 4 * _SAMPLE and some.ndim > 2:
        some = some[len(some) // 2]
    across = typical_spread(some.reshape(-1, values.shape[1]))
    return 0 < across < min(typical_size(values), 4 * typical_spread(as_rows(values))) / 16


def top1(actual: Array, expected: Array) -> float | None:
    """Return the share of rows whose best class is a best one of the expected scores too."""
    if not 1 <= expected.ndim <= 3 or expected.shape[-1] < 2:
        return None
    want = as_rows(expected)
    picked = np.take_along_axis(want, as_rows(actual).argmax(axis=1)[:, None], axis=1)[:, 0]
    return float(np.mean(picked == want.max(axis=1)))


@dataclass
class Similarity:
    """Sums for comparing arrays as a whole, over any number of runs. Rows lose their means."""

    # The products of the actual values, the expected values and ones with each other.
    products: Array = field(default_factory=lambda: np.zeros((3, 3)))

    @classmethod
    def of(cls, actual_rows: Array, expected_rows: Array) -> "Similarity":
        products = np.zeros((3, 3))
        for _, pieces in blocks(actual_rows, expected_rows):
            counted = np.isfinite(pieces[1])
            got, want = (
                centred(piece, counted) if piece.size > 1 else np.where(counted, piece, 0)
                for piece in pieces
            )
            vectors = np.stack([got, want, counted], dtype=np.float64).reshape(3, -1)
            products += np.einsum("ai,bi", vectors, vectors)
        return cls(products)

    def __add__(self, other: "Similarity") -> "Similarity":
        return Similarity(self.products + other.products)

    def _about_the_mean(self) -> tuple[float, float, float] | None:
        """A lone number has no row, so it is taken from the mean of all the runs."""
        if not np.isfinite(self.products).all():
            return math.inf, 0, 1
        count = max(self.products[2, 2], 1)
        totals = self.products[2, :2] if count > 1 else np.zeros(2)
        (got, both), (_, want) = self.products[:2, :2] - np.outer(totals, totals) / count
        return (got, both, want) if want > 1e-12 * self.products[1, 1] else None

    @property
    def cosine(self) -> float | None:
        """None: the expected values do not vary."""
        if (sums := self._about_the_mean()) is None:
            return None
        got, both, want = sums
        return float(np.clip(both / math.sqrt(got) / math.sqrt(want), -1, 1)) if got > 0 else 0.0

    @property
    def relative_error(self) -> float:
        """The root mean square of the error, over that of the expected values.

        Rounding has no direction, so an error that makes all values larger or smaller counts twice.
        """
        got, both, want = self._about_the_mean() or (1, 1, 1)
        return max(math.sqrt(max(got - 2 * both + want, 0) / want), 2 * abs(both / want - 1))


def lowest_cosine(similarities: Iterable[Similarity]) -> float | None:
    return min((cosine for one in similarities if (cosine := one.cosine) is not None), default=None)
