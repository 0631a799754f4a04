"""Compares two sets of outputs, and finds the worst error and where it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opgraft.ops.arrays import Array, is_float

# An element may be off by tolerance * (its own size + the output's typical size).
TOLERANCES = {"fp32": 2e-4, "tf32": 5e-3, "fp16": 3e-2, "bf16": 1.5e-1}

_BLOCK = 1 << 20

Outputs = Mapping[str, Array]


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
    ties: int = 0  # elements that differ only because they rest on a threshold
    problem: str | None = None

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name}: {self.problem}"
        return (
            f"{self.name}: {self.actual:.6g} against {self.expected:.6g} at "
            f"{list(self.index or ())}, off by {self.error:.3g} where {self.allowed:.3g} is "
            f"allowed ({self.wrong} wrong)"
        )


def _typical_size(expected: Array) -> float:
    flat = expected.ravel()
    sample = np.abs(flat[:: flat.size // 65536 | 1].astype(np.float64))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.median(sample)) if sample.size else 0.0


def _distance(a: Array, b: Array) -> Array:
    """|a - b|. Equal infinities and two NaNs agree, and a NaN on one side is infinitely far."""
    wide = np.longdouble if a.dtype.kind in "iu" and a.itemsize == 8 else np.float64
    a, b = a.astype(wide), b.astype(wide)
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.abs(a - b)
    distance[np.isnan(distance)] = np.inf
    distance[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return np.asarray(distance, np.float64)


def _tie_allowance(expected: Array, shifted: Sequence[Array], tolerance: float) -> Array:
    """How far each element moves when the model's thresholds are nudged."""
    spread = np.zeros(expected.size)
    for other in shifted:
        if other.shape == expected.shape:
            spread = np.maximum(spread, _distance(other.ravel(), expected.ravel()))
    spread[~np.isfinite(spread)] = 0
    # In low precision, a different subset of many ties flips on each side.
    noise = 4 * np.sqrt(np.mean(spread**2)) if tolerance > TOLERANCES["fp32"] else 0.0
    return np.asarray(2 * spread + noise)


def compare_output(
    name: str,
    actual: Array,
    expected: Array,
    tolerance: float,
    floor: float,
    shifted: Sequence[Array] = (),
) -> Difference:
    if actual.shape != expected.shape:
        return Difference(name, False, problem=f"shape {actual.shape} against {expected.shape}")
    if actual.dtype == object:
        same = bool(np.array_equal(actual, expected))
        return Difference(name, same, problem=None if same else "the strings differ")
    if not actual.size:
        return Difference(name, True)
    relative = tolerance if is_float(expected.dtype) else 0.0
    absolute = relative * max(_typical_size(expected), floor)
    extra = _tie_allowance(expected, shifted, tolerance) if shifted else None
    got, want = actual.ravel(), expected.ravel()
    worst, wrong, ties = (-1.0, 0, 0.0, 0.0), 0, 0
    # In blocks, so that a large output needs no float64 copies of its own size.
    for start in range(0, got.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        error = _distance(got[block], want[block])
        allowed = absolute + relative * np.nan_to_num(
            np.abs(want[block].astype(np.float64)), posinf=0
        )
        if extra is not None:
            tied = (error > allowed) & (error <= allowed + extra[block])
            ties += int(tied.sum())
            error[tied] = 0
        wrong += int((error > allowed).sum())
        with np.errstate(over="ignore"):
            badness = error / np.maximum(allowed, 1e-200)
        at = int(badness.argmax())
        if badness[at] > worst[0]:
            worst = (float(badness[at]), start + at, float(error[at]), float(allowed[at]))
    _, at, error_there, allowed_there = worst
    index = tuple(int(i) for i in np.unravel_index(at, actual.shape))
    return Difference(
        name,
        not wrong,
        error_there,
        index,
        float(got[at]),
        float(want[at]),
        allowed_there,
        wrong,
        ties,
    )


def compare(
    actual: Outputs,
    expected: Outputs,
    tolerance: float,
    floor: float,
    shifted: Callable[[], Sequence[Outputs]] = list,
) -> list[Difference]:
    """Compare every output. `shifted` gives the outputs under nudged thresholds, if needed."""

    def each(others: Sequence[Outputs]) -> list[Difference]:
        return [
            compare_output(
                name, actual[name], want, tolerance, floor, [other[name] for other in others]
            )
            if name in actual
            else Difference(name, False, problem="the output is missing")
            for name, want in expected.items()
        ]

    differences = each(())
    if all(d.passed for d in differences) or not (others := shifted()):
        return differences
    return each(others)
