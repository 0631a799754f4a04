"""Finds the element of an array of numbers that is furthest outside its allowance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from opgraft.operators.base.arrays import Array
from opgraft.verification import scales

# A sensitive element may be off by this many times what rounding the weights does to it. Rounded
# activations add as much again, and the worst of many elements lies four deviations out.
_SWAYS = 8
_MOST_SENSITIVE = 0.05  # of the elements


@dataclass(frozen=True)
class Arrays:
    """All are of one shape."""

    actual: Array
    expected: Array
    nudged: Sequence[Array] = ()  # what is expected with the weights rounded otherwise
    slack: Array | None = None  # what ties may add to each element's error

    def each(self, change: Callable[[Array], Array]) -> "Arrays":
        slack = None if self.slack is None else change(self.slack)
        return Arrays(
            change(self.actual), change(self.expected), list(map(change, self.nudged)), slack
        )


@dataclass(frozen=True)
class Worst:
    badness: float
    index: tuple[int, ...]
    error: float
    allowed: float
    wrong: int
    ties: int
    sensitive: int


def distance(a: Array, b: Array) -> Array:
    """|a - b|. Equal infinities and two NaNs agree, and a NaN on one side is infinitely far."""
    wide = np.longdouble if a.dtype.kind in "iu" and a.itemsize == 8 else np.float64
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    found = np.abs(a - b)
    if (unclear := np.isnan(found)).any():
        found[unclear] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)[unclear]
    return np.asarray(found, np.float64)


def _sway(want: Array, nudged: Sequence[Array], counted: Array | None) -> Array:
    """A few runs say little about one element, so each counts as at least its row's average."""
    moves = np.stack([other.astype(np.float64) - want for other in nudged])
    moves = scales.centred(moves, np.isfinite(moves) & counted) if counted is not None else moves
    squares = np.nan_to_num(moves**2, posinf=0).mean(axis=0)
    return np.asarray(np.sqrt(np.maximum(squares, squares.mean(axis=-1, keepdims=True))))


def _along_rows(arrays: Arrays, tolerance: float, floor: float, stored: np.dtype[Any]) -> Worst:
    rows, scale = arrays.each(scales.as_rows), scales.scale_of(arrays.expected)
    typical, spread = max(scale.typical, floor), max(scales.spread_of(rows.expected, scale), floor)
    # What matters in scores that share an offset is how they differ from each other.
    offset = tolerance > 0 and rows.expected.size > 1 and spread < typical / 2
    rounding = scales.rounding_share(stored, rows.expected.size, tolerance, spread / (typical or 1))
    extras = [*rows.nudged, *([] if rows.slack is None else [rows.slack])]
    worst, wrong, ties, sensitive = (0.0, 0, 0.0, 0.0), 0, 0, 0
    for start, (got, want, *extra) in scales.blocks(rows.actual, rows.expected, *extras):
        if np.array_equal(got, want):
            continue
        error, size = distance(got, want), np.abs(want.astype(np.float64))
        size[~np.isfinite(size)] = 0
        allowed, counted = tolerance * (typical + size), None
        if offset:
            counted = scale.counts(want) & np.isfinite(error)
            apart = np.abs(scales.centred(got.astype(np.float64) - want, counted))
            limit = tolerance * (spread + np.abs(scales.centred(want, counted))) + rounding * size
            tighter = counted & (apart * allowed > error * limit)
            error, allowed = np.where(tighter, apart, error), np.where(tighter, limit, allowed)
        if rows.nudged:
            sway = _SWAYS * _sway(want, extra[: len(rows.nudged)], counted)
            sensitive += int(((error > allowed) & (error <= sway)).sum())
            allowed = np.maximum(allowed, sway)
        if rows.slack is not None:
            tied = (error > allowed) & (error <= allowed + extra[-1])
            ties += int(tied.sum())
            error[tied] = 0
        wrong += int((error > allowed).sum())
        badness = error / np.maximum(allowed, 1e-200)
        if badness.flat[at := int(badness.argmax())] > worst[0]:
            worst = (badness.flat[at], start + at, float(error.flat[at]), float(allowed.flat[at]))
    if sensitive > _MOST_SENSITIVE * rows.expected.size:
        return _along_rows(replace(arrays, nudged=()), tolerance, floor, stored)
    index = tuple(map(int, np.unravel_index(worst[1], arrays.expected.shape)))
    return Worst(worst[0], index, worst[2], worst[3], wrong, ties, sensitive)


def _of_one_kind(
    arrays: Arrays, tolerance: float, floor: float, stored: np.dtype[Any], integers: bool
) -> Worst:
    if integers and (peak := scales.peak_of_large_integers(arrays.expected)):
        arrays, tolerance = replace(arrays, nudged=()), min(tolerance, 0.2 / peak)
    if not scales.channels_share_offsets(arrays.expected):
        return _along_rows(arrays, tolerance, floor, stored)
    found = _along_rows(arrays.each(lambda a: np.moveaxis(a, 1, -1)), tolerance, floor, stored)
    batch, *place, channel = found.index
    return replace(found, index=(batch, channel, *place))


def find_worst(
    arrays: Arrays, tolerance: float, floor: float, stored: np.dtype[Any], integers: bool
) -> Worst:
    """`integers`: whole numbers that are held in floats must stay whole."""
    differ = tolerance > 0 and not np.array_equal(arrays.actual, arrays.expected)
    axis, groups = scales.groups_of(arrays.expected) if differ else (0, [])
    parts = []
    for places in groups:
        some = arrays.each(partial(np.take, indices=places, axis=axis))
        found = _of_one_kind(some, tolerance, floor, stored, integers)
        index = (*found.index[:axis], int(places[found.index[axis]]), *found.index[axis + 1 :])
        parts.append(replace(found, index=index))
    parts = parts or [_of_one_kind(arrays, tolerance, floor, stored, integers)]
    return replace(
        max(parts, key=lambda part: part.badness),
        wrong=sum(part.wrong for part in parts),
        ties=sum(part.ties for part in parts),
        sensitive=sum(part.sensitive for part in parts),
    )
