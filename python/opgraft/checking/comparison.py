"""Compares two outputs, and finds the worst error and where it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opgraft.checking import agreement, scales
from opgraft.ops.arrays import Array

# An element may be off by tolerance * (its own size + the output's typical size).
TOLERANCES = {"fp32": 2e-4, "tf32": 5e-3, "fp16": 3e-2, "bf16": 1.5e-1, "int8": 0.3, "fp8": 0.4}

# A sensitive element may be off by this many times what rounding the weights does to it. Rounded
# activations add as much again, and the worst of many elements lies four deviations out.
_SWAYS = 8
_MOST_SENSITIVE = 0.05  # of an output's elements

Outputs = Mapping[str, Any]


@dataclass(frozen=True)
class Difference:
    """One output. `index` is the element that is worst against its allowance."""

    name: str
    passed: bool
    error: float = 0.0
    index: tuple[int, ...] | None = None
    actual: float | None = None
    expected: float | None = None
    allowed: float = 0.0
    wrong: int = 0
    ties: int = 0  # elements that differ only because they rest on a threshold or on equal scores
    problem: str | None = None
    precision: str | None = None  # the lowest on the way to this output
    tolerance: float | None = None
    cosine: float | None = None
    top1: float | None = None
    sensitive: int = 0  # elements that move as far when the weights are merely rounded otherwise
    compared: bool = True  # False: its values are random

    @property
    def share(self) -> float:
        """How much of its allowance the worst element uses."""
        if self.problem or self.error > self.allowed == 0:
            return math.inf
        return self.error / self.allowed if self.error else 0.0

    def __str__(self) -> str:
        if self.problem or self.index is None:
            return f"{self.name}: {self.problem or 'no difference'}"
        return (
            f"{self.name}: {self.actual:.6g} against {self.expected:.6g} at {list(self.index)}, "
            f"off by {self.error:.3g} where {self.allowed:.3g} is allowed ({self.wrong} wrong)"
        )


def is_floating(array: Array) -> bool:
    return "float" in array.dtype.name


def is_finite(value: Any) -> bool:
    floats = isinstance(value, np.ndarray) and is_floating(value)
    return not floats or bool(np.isfinite(value).all())


def distance(a: Array, b: Array) -> Array:
    """|a - b|. Equal infinities and two NaNs agree, and a NaN on one side is infinitely far."""
    wide = np.longdouble if a.dtype.kind in "iu" and a.itemsize == 8 else np.float64
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    found = np.abs(a - b)
    if (unclear := np.isnan(found)).any():
        found[unclear] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)[unclear]
    return np.asarray(found, np.float64)


def _tie_allowance(expected: Array, shifted: Sequence[Array], tolerance: float) -> Array:
    """How far each element moves when the model's thresholds are nudged."""
    spread = np.zeros(expected.size)
    for other in shifted:
        if getattr(other, "shape", None) == expected.shape:
            spread = np.maximum(spread, distance(other.ravel(), expected.ravel()))
    spread[~np.isfinite(spread)] = 0
    # In low precision, a different subset of many ties flips on each side.
    noise = 4 * np.sqrt(np.mean(spread**2)) if tolerance > TOLERANCES["fp32"] else 0.0
    return np.asarray(2 * spread + noise * (spread > 0)).reshape(expected.shape)


def _sway(want: Array, nudged: Sequence[Array], counted: Array | None) -> Array:
    """Three runs say little about one element, so each counts as at least its row's average."""
    moves = np.stack([other.astype(np.float64) - want for other in nudged])
    moves = scales.centred(moves, np.isfinite(moves) & counted) if counted is not None else moves
    squares = np.nan_to_num(moves**2, posinf=0).mean(axis=0)
    return np.asarray(np.sqrt(np.maximum(squares, squares.mean(axis=-1, keepdims=True))))


def _compare_numbers(
    name: str,
    actual: Array,
    expected: Array,
    tolerance: float,
    floor: float,
    shifted: Sequence[Array],
    stored: np.dtype[Any],
    nudged: Sequence[Array],
) -> Difference:
    floating = is_floating(expected)
    relative, scale = tolerance if floating else 0.0, scales.scale_of(expected)
    typical, rows = max(scale.typical, floor), [scales.as_rows(actual), scales.as_rows(expected)]
    spread = max(scales.spread_of(rows[1], scale), floor)
    # What matters in scores that share an offset is how they differ from each other.
    offset = relative > 0 and expected.size > 1 and spread < typical / 2
    rounding = scales.rounding_share(stored, expected.size, tolerance)
    rows += map(scales.as_rows, nudged)
    if shifted:
        rows.append(scales.as_rows(_tie_allowance(expected, shifted, tolerance)))
    worst, wrong, ties, sensitive = (0.0, 0, 0.0, 0.0), 0, 0, 0
    for start, (got, want, *extra) in scales.blocks(*rows):
        if np.array_equal(got, want):
            continue
        error, size = distance(got, want), np.abs(want.astype(np.float64))
        size[~np.isfinite(size)] = 0
        allowed = relative * (typical + size)
        if offset:
            counted = scale.counts(want) & np.isfinite(error)
            apart = np.abs(
                scales.centred(got.astype(np.float64) - want.astype(np.float64), counted)
            )
            limit = relative * (spread + np.abs(scales.centred(want, counted))) + rounding * size
            tighter = counted & (apart * allowed > error * limit)
            error, allowed = np.where(tighter, apart, error), np.where(tighter, limit, allowed)
        if nudged:
            sway = _SWAYS * _sway(want, extra[: len(nudged)], counted if offset else None)
            sensitive += int(((error > allowed) & (error <= sway)).sum())
            allowed = np.maximum(allowed, sway)
        if shifted:
            tied = (error > allowed) & (error <= allowed + extra[-1])
            ties += int(tied.sum())
            error[tied] = 0
        wrong += int((error > allowed).sum())
        badness = error / np.maximum(allowed, 1e-200)
        at = int(badness.argmax())
        if badness.flat[at] > worst[0]:
            worst = (badness.flat[at], start + at, float(error.flat[at]), float(allowed.flat[at]))
    if sensitive > _MOST_SENSITIVE * expected.size:
        return _compare_numbers(name, actual, expected, tolerance, floor, shifted, stored, ())
    _, at, error_there, allowed_there = worst
    index = tuple(int(i) for i in np.unravel_index(at, actual.shape))
    found = float(actual[index]), float(expected[index]), allowed_there, wrong, ties
    return Difference(
        name,
        not wrong,
        error_there,
        index,
        *found,
        sensitive=sensitive,
        cosine=agreement.cosine(actual, expected, scale),
        top1=agreement.top1(actual, expected) if floating else None,
    )


def _kind(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map with the keys {sorted(value)}"
    return "no value" if value is None else f"shape {np.shape(value)}"


def compare_output(
    name: str,
    actual: Any,
    expected: Any,
    tolerance: float,
    floor: float = 0.0,
    shifted: Sequence[Array] = (),
    stored: np.dtype[Any] | None = None,
    nudged: Sequence[Array] = (),
) -> Difference:
    """Compare one output with what it should be.

    Args:
        floor: the least scale to judge it on.
        shifted: what it should be when the model's thresholds move a little.
        stored: its own type, if it was computed in a wider one.
        nudged: what it should be when the model's weights are rounded otherwise.
    """
    if _kind(actual) != _kind(expected):
        problem = f"{_kind(actual)} against {_kind(expected).removeprefix('shape ')}"
        return Difference(name, False, problem=problem)
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=True)
        items = [compare_output(name, a, e, tolerance, floor, (), stored) for a, e in pairs]
        worst = max(items, key=lambda item: item.share, default=Difference(name, True))
        return replace(worst, index=worst.index and (items.index(worst), *worst.index))
    if isinstance(expected, dict):
        actual, expected = ([side[key] for key in expected] for side in (actual, expected))
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind in "OU":
        same = bool(np.array_equal(actual, expected))
        return Difference(name, same, problem=None if same else "the strings differ")
    if not actual.size:
        return Difference(name, True)
    stored = actual.dtype if stored is None else stored
    nudged = [n for n in nudged if is_floating(expected) and np.shape(n) == expected.shape]
    with np.errstate(all="ignore"):
        return _compare_numbers(name, actual, expected, tolerance, floor, shifted, stored, nudged)


def compare(
    actual: Outputs,
    expected: Outputs,
    tolerance: float,
    floor: float,
    shifted: Callable[[], Sequence[Outputs]] = list,
) -> list[Difference]:
    """Compare every output at one tolerance. `shifted` gives them under nudged thresholds."""

    def each(others: Sequence[Outputs]) -> list[Difference]:
        return [
            compare_output(
                name, actual.get(name), want, tolerance, floor, [o[name] for o in others]
            )
            for name, want in expected.items()
        ]

    differences = each(())
    if all(d.passed for d in differences) or not (others := shifted()):
        return differences
    return each(others)
