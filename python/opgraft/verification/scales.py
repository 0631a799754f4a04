"""How large an output's values are, leaving out fills such as -1e9 and offsets that all share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgraft.operators.base.arrays import Array

_BLOCK = 1 << 17
_SAMPLE = 1 << 14
_MOST_FILLS = 6
_MOST_COLUMNS = 4096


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


def _fills_from(sample: Array) -> float:
    """A fill is a large value, perhaps added to scores. Masks add up, so there may be a few."""
    sizes, found, limit = np.abs(sample), math.inf, math.inf
    for _ in range(_MOST_FILLS):
        top = float(sizes.max(initial=0, where=sizes < limit))
        near = (sizes > 0.8 * top) & (sizes <= top)
        if not (top >= 9000 or (top >= 50 and (sample[near] < 0).all())):
            break
        limit = float(sizes[near].min())
        if 0 < sizes.max(initial=0, where=sizes < limit) <= top / 8:
            found = top / 2
    return found


def scale_of(values: Array) -> Scale:
    sample = _sample(values)
    fills_from = _fills_from(sample)
    # Each value counts once, so that a smaller fill sets no scale either.
    sizes = np.unique(np.abs(sample[np.abs(sample) < fills_from]))
    if not sizes.size:
        return Scale(0.0)
    # Probabilities are mostly tiny, and there the largest one says what matters.
    return Scale(max(float(np.median(sizes)), 1e-3 * min(float(sizes[-1]), 1)), fills_from)


def peak_of_large_integers(values: Array) -> float | None:
    """Past 2048 float16 skips whole numbers, and far past it every float32 is one."""
    peak = max(float(values.max()), -float(values.min()))
    return peak if 2048 < peak < 2**22 and not (values % 1).any() else None


def groups_of(values: Array) -> tuple[int, list[Array]]:
    """Split an axis where it holds things of different kinds, such as boxes, scores and ids."""
    typical = scale_of(values).typical
    for axis in reversed(range(values.ndim)):
        if not 1 < values.shape[axis] <= min(_MOST_COLUMNS, values.size // 2):
            continue
        rest = tuple(other for other in range(values.ndim) if other != axis)
        peaks = np.maximum(
            values.max(rest).astype(np.float64), -values.min(rest).astype(np.float64)
        )
        kinds = np.zeros(len(peaks), int)
        for place in np.flatnonzero((peaks > 2048) & (peaks < 2**22)):
            kinds[place] = peak_of_large_integers(values.take(place, axis)) is not None
        # Some columns of any output are small by chance, but not many, and not below a wide gap.
        ranked = np.sort(peaks[peaks > 0])
        gaps = np.flatnonzero((ranked[1:] > 8 * ranked[:-1]) & (ranked[:-1] < typical / 50))
        if gaps.size and 8 * (gaps[-1] + 1) >= len(peaks) and ranked[gaps[-1]] > typical / 1e5:
            kinds[peaks <= ranked[gaps[-1]]] = 2
        if len(found := np.unique(kinds)) > 1:
            return axis, [np.flatnonzero(kinds == kind) for kind in found]
    return 0, []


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


def channels_share_offsets(values: Array) -> bool:
    """In a segmentation's (batch, classes, height, width), each pixel's scores are a row."""
    if values.ndim < 4 or values.shape[1] < 2:
        return False
    scale, some = scale_of(values), np.moveaxis(values[0], 0, -1)
    while some.size > 4 * _SAMPLE and some.ndim > 2:
        some = some[len(some) // 2]
    across = spread_of(some.reshape(-1, values.shape[1]), scale)
    return 0 < across < min(scale.typical, 4 * spread_of(as_rows(values), scale)) / 16


def rounding_share(stored: np.dtype[Any], count: int, tolerance: float, spread: float) -> float:
    """Return the share of a value's own size that may be lost, however small its `spread` is."""
    own = {"float16": 2**-10, "bfloat16": 2**-7}.get(stored.name, 2**-19)
    # A few values may lie close together by chance. Their order must still survive.
    return max(own, min(tolerance / 16, spread / 4)) if count < 8 else own
