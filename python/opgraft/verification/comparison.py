"""Compares two outputs, and finds the worst error and where it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opgraft.operators.base.arrays import Array
from opgraft.verification import agreement, scales
from opgraft.verification.elements import Arrays, distance, find_worst

# An element may be off by tolerance * (its own size + the output's typical size).
TOLERANCES = {"fp32": 2e-4, "tf32": 5e-3, "fp16": 3e-2, "bf16": 1.5e-1, "int8": 0.3, "fp8": 0.4}

Outputs = Mapping[str, Any]


@dataclass(frozen=True)
class Difference:
    """The comparison of one output. Its worst element uses the most of its allowance."""

    name: str  # the output's name
    passed: bool  # whether it is within its tolerance
    error: float = 0.0  # how far off the worst element is
    index: tuple[int, ...] | None = None  # where that element is
    actual: float | None = None  # its value
    expected: float | None = None  # the reference's value
    allowed: float = 0.0  # how far off it may be
    wrong: int = 0  # how many elements are further off than they may be
    ties: int = 0  # elements that differ only because they rest on a threshold or on equal scores
    problem: str | None = None  # a fault in words, such as another shape
    precision: str | None = None  # the lowest on the way to this output
    tolerance: float | None = None  # what this output was held to
    cosine: float | None = None  # the cosine similarity, with each row's mean taken off
    top1: float | None = None  # the share of rows whose largest element is in the same place
    sensitive: int = 0  # elements that move as far when the weights are merely rounded otherwise
    compared: bool = True  # False: its values are random
    paired: int | None = None  # how many of a detector's detections agree with their partners
    unpaired: int | None = None  # how many of them do not
    used: float | None = None  # the share of the allowance, where a few may exceed it

    @property
    def share(self) -> float:
        """How much of its allowance the worst element uses."""
        if self.used is not None:
            return self.used
        if self.problem or self.error > self.allowed == 0:
            return math.inf
        return self.error / self.allowed if self.error else 0.0

    def __str__(self) -> str:
        if self.problem or self.index is None:
            return f"{self.name}: {self.problem or 'no difference'}"
        if self.actual is None or self.expected is None:
            return f"{self.name}: off by {self.error:.3g} at {list(self.index)}"
        return (
            f"{self.name}: {self.actual:.6g} against {self.expected:.6g} at {list(self.index)}, "
            f"off by {self.error:.3g} where {self.allowed:.3g} is allowed ({self.wrong} wrong)"
        )


def is_floating(array: Array) -> bool:
    return "float" in array.dtype.name


def is_finite(value: Any) -> bool:
    floats = isinstance(value, np.ndarray) and is_floating(value)
    return not floats or bool(np.isfinite(value).all())


def is_broken(actual: Any, expected: Any) -> bool:
    """Whether floats are off by a good part of their size, as after an overflow."""
    if not (isinstance(expected, np.ndarray) and is_floating(expected)):
        return False
    if np.shape(actual) != expected.shape:
        return True
    counted = scales.scale_of(expected).counts(expected)
    got, want = (array[counted].astype(np.float64) for array in (actual, expected))
    with np.errstate(all="ignore"):
        return not np.linalg.norm(got - want) <= 0.2 * np.linalg.norm(want)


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
    integers: bool = False,
) -> Difference:
    """Compare one output with what it should be.

    Args:
        floor: the least scale to judge it on.
        shifted: what it should be when the model's thresholds move a little.
        stored: its own type, if it was computed in a wider one.
        nudged: what it should be when the model's weights are rounded otherwise.
        integers: large whole numbers must stay whole, although they are floats.
    """
    if _kind(actual) != _kind(expected):
        problem = f"{_kind(actual)} against {_kind(expected).removeprefix('shape ')}"
        return Difference(name, False, problem=problem)
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=True)
        items = [compare_output(name, a, e, tolerance, floor, (), stored) for a, e in pairs]
        item = max(items, key=lambda one: one.share, default=Difference(name, True))
        return replace(item, index=item.index and (items.index(item), *item.index))
    if isinstance(expected, dict):
        actual, expected = ([side[key] for key in expected] for side in (actual, expected))
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind in "OU":
        same = bool(np.array_equal(actual, expected))
        return Difference(name, same, problem=None if same else "the strings differ")
    if not actual.size:
        return Difference(name, True)
    stored = actual.dtype if stored is None else stored
    floating = is_floating(expected)
    nudged = [n for n in nudged if floating and np.shape(n) == expected.shape]
    with np.errstate(all="ignore"):
        slack = _tie_allowance(expected, shifted, tolerance) if shifted else None
        arrays = Arrays(actual, expected, nudged, slack)
        worst = find_worst(arrays, tolerance if floating else 0.0, floor, stored, integers)
        return Difference(
            name,
            not worst.wrong,
            worst.error,
            worst.index,
            float(actual[worst.index]),
            float(expected[worst.index]),
            worst.allowed,
            worst.wrong,
            worst.ties,
            cosine=agreement.cosine(actual, expected, scales.scale_of(expected)),
            top1=agreement.top1(actual, expected) if floating else None,
            sensitive=worst.sensitive,
        )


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
