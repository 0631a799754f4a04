"""Compares outputs element by element, each part of an output on its own scale."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opgraft.operators.base.arrays import Array
from opgraft.verification.compare import comparison, statistics
from opgraft.verification.compare.comparison import OutputTolerance, Tolerances
from opgraft.verification.compare.parts import Kind, Labels, Parts, split
from opgraft.verification.compare.statistics import Similarity, centred, distance, is_floating
from opgraft.verification.reports import Difference, Feed, Outputs, WitnessName
from opgraft.verification.runnable import Runnable

# If more of an output is unstable, the precision does not suit the model, and that is the fault.
_MOST_UNSTABLE = 1 / 4
# Eight bits round by a share of the whole range, which is a few times the typical size.
_RANGE_OF_8_BITS = 3
_STORAGE_ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7}

Similarities = dict[int, Similarity]  # by the label of a part


def _compare_part(
    actual: Array, expected: Array, slack: Array, kind: int, limit: OutputTolerance
) -> tuple[Difference, int]:
    """Return the worst element, and its number. The arrays are rows."""
    tolerance = 0.0 if kind == Kind.INTEGERS else limit.tolerance
    floor = limit.least_scale
    if kind == Kind.PROBABILITIES:  # most are tiny, and the largest one says what matters
        floor = max(floor, 1e-3 * float(expected.max(initial=0, where=np.isfinite(expected))))
    width = _RANGE_OF_8_BITS if limit.is_8_bit else 1
    typical = width * max(statistics.typical_size(expected), floor)
    spread = width * max(statistics.typical_spread(expected), floor)
    # What matters in scores that share an offset is how they differ from each other.
    has_offset = expected.size > 1 and spread < typical / 2
    rounding = _STORAGE_ROUNDING.get((limit.dtype or actual.dtype).name, 2**-19)
    if has_offset and expected.size < 8:  # a few values may lie close together by chance
        rounding = max(rounding, min(tolerance / 16, spread / typical / 4))

    worst, place, wrong = Difference("", True), 0, 0
    for start, (got, want, room) in statistics.blocks(actual, expected, slack):
        if np.array_equal(got, want):
            continue
        error = distance(got, want)
        size = np.nan_to_num(np.abs(want.astype(np.float64)), posinf=0)
        allowed = np.fmax(tolerance * (typical + size), room)
        if has_offset:
            counted = np.isfinite(want) & np.isfinite(error)
            apart = np.abs(centred(got.astype(np.float64) - want, counted))
            near = tolerance * (spread + np.abs(centred(want, counted))) + rounding * size
            near = np.fmax(near, room)
            tighter = counted & (apart / near > error / allowed)
            error, allowed = np.where(tighter, apart, error), np.where(tighter, near, allowed)
        wrong += int((error > allowed).sum())
        shares = np.nan_to_num(error / allowed, posinf=np.inf)
        if shares.flat[at := int(shares.argmax())] > worst.share:
            worst = replace(worst, error=float(error.flat[at]), allowed=float(allowed.flat[at]))
            place = start + at
    return replace(worst, wrong=wrong), place


def _compare_numbers(
    name: str, arrays: Sequence[Array], labels: Labels, limit: OutputTolerance
) -> tuple[Difference, Similarities]:
    """`arrays` are the actual values, the expected ones, and what witnesses allow each."""
    actual, expected, _ = arrays
    axes = list(range(expected.ndim))
    if statistics.channels_share_offsets(expected):
        axes.append(axes.pop(1))
    labels = labels.transpose(axes) if isinstance(labels, np.ndarray) else labels
    turned = [array.transpose(axes) for array in arrays]

    found, similarities = [], Similarities()
    for label, places, (got, want, slack) in split(labels, *turned):
        part, place = _compare_part(got, want, slack, label % 4, limit)
        found.append((part, place if places is None else places[place]))
        similarities[label] = Similarity.of(got, want)
    worst, place = max(found, key=lambda pair: pair[0].share)
    wrong, at = sum(part.wrong for part, _ in found), np.unravel_index(place, turned[0].shape)
    index = tuple(int(at[axes.index(axis)]) for axis in range(expected.ndim))
    whole = replace(
        worst,
        name=name,
        passed=not wrong,
        index=index,
        actual=float(actual[index]),
        expected=float(expected[index]),
        wrong=wrong,
        cosine=statistics.lowest_cosine(similarities.values()),
        top1=statistics.top1(actual, expected) if is_floating(expected) else None,
    )
    return whole, similarities


def _describe(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map with the keys {sorted(value)}"
    return "no value" if value is None else f"shape {np.shape(value)}"


def _is_finite(value: Any) -> bool:
    return not is_floating(value) or bool(np.isfinite(value).all())


def _compare_value(
    name: str,
    actual: Any,
    expected: Any,
    limit: OutputTolerance,
    labels: Callable[[tuple[int, ...]], Labels] = lambda _: Kind.NUMBERS,
    slack: Array | float = 0.0,
) -> tuple[Difference, Similarities]:
    if limit.random_node:
        problem = "it holds NaN or infinity" if _is_finite(expected) > _is_finite(actual) else None
        return Difference(name, not problem, problem=problem, compared=False), {}
    if _describe(actual) != _describe(expected):
        problem = f"{_describe(actual)} against {_describe(expected).removeprefix('shape ')}"
        return Difference(name, False, problem=problem), {}
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=True)
        items = [_compare_value(name, *pair, limit)[0] for pair in pairs]
        item = max(items, key=lambda one: one.share, default=Difference(name, True))
        return replace(item, index=item.index and (items.index(item), *item.index)), {}
    if isinstance(expected, dict):
        actual, expected = ([side[key] for key in expected] for side in (actual, expected))
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind in "OU" or not expected.size:
        problem = None if np.array_equal(actual, expected) else "the strings differ"
        return Difference(name, not problem, problem=problem), {}
    parts: Labels = Kind.INTEGERS
    if is_floating(expected):
        # Equal results need no labels, unless they are pooled with others later.
        equal = not limit.is_8_bit and np.array_equal(actual, expected)
        parts = Kind.NUMBERS if equal else labels(expected.shape)
    arrays = actual, expected, np.broadcast_to(slack, expected.shape)
    return _compare_numbers(name, arrays, parts, limit)


def _slack(expected: Array, other: Array, witness: WitnessName, limit: OutputTolerance) -> Array:
    """Return how far each element may be off, since the reference also gives `other`."""
    moves = np.nan_to_num(distance(other, expected), posinf=0)
    if not is_floating(expected):  # the choice behind a changed index is open
        return np.where(moves > 0, np.inf, 0)
    if witness == "tied choice":
        # In low precision, a different subset of many ties flips on each side.
        others = 0 if limit.is_float32 else 4 * np.sqrt(np.mean(moves**2)) * (moves > 0)
        return np.asarray(2 * moves + others)
    # One run says little about one element, so each moves at least as much as its row does.
    rows = statistics.as_rows(moves)
    rows = np.maximum(rows, np.median(rows, axis=1, keepdims=True))
    return np.asarray(comparison.NOISE_FACTOR * min(limit.factor, 1) * rows.reshape(moves.shape))


class TensorComparison:
    def __init__(
        self, parts: Parts, feed: Feed, actual: Outputs, expected: Outputs, tolerances: Tolerances
    ) -> None:
        self._actual, self._expected, self._tolerances = actual, expected, tolerances
        self._labels = partial(parts.labels, feed)
        self._slack: dict[str, Array | float] = dict.fromkeys(expected, 0.0)
        self._found = {name: self._compare(name) for name in expected}
        self._first = {name: found for name, (found, _) in self._found.items()}

    def _compare(self, name: str) -> tuple[Difference, Similarities]:
        if name not in self._tolerances:
            return Difference(name, False, problem="the output is missing"), {}
        sides, labels = (self._actual.get(name), self._expected[name]), partial(self._labels, name)
        return _compare_value(name, *sides, self._tolerances[name], labels, self._slack[name])

    def _may_be_unstable(self, name: str) -> bool:
        found, expected = self._first[name], self._expected[name]
        if not isinstance(expected, np.ndarray) or not np.isfinite(found.error) or found.problem:
            return False
        return found.wrong <= _MOST_UNSTABLE * expected.size

    def differences(self) -> list[Difference]:
        return [found for found, _ in self._found.values()]

    def admit(self, other: Outputs, witness: WitnessName) -> None:
        for name, expected in self._expected.items():
            comparable = isinstance(expected, np.ndarray) and self._first[name].error > 0
            if not comparable or np.shape(other.get(name, ())) != expected.shape:
                continue
            if witness == "tied choice" or self._may_be_unstable(name):
                slack = _slack(expected, other[name], witness, self._tolerances[name])
                self._slack[name] = np.maximum(self._slack[name], slack)
                self._found[name] = self._compare(name)

    def accept_ties(self, choices_are_known: bool) -> None:
        """Plain outputs do not say which of their values are scores."""

    def needs_noise(self, runs: int) -> bool:
        failed = [found.name for found in self.differences() if not found.passed]
        are_few = 0 < sum(found.wrong for found in self.differences()) <= comparison.FEW_DIFFERENCES
        most = comparison.MOST_NOISY_RUNS if are_few else comparison.NOISY_RUNS
        return runs < most and (not failed or any(map(self._may_be_unstable, failed)))

    def summary(self) -> dict[str, Similarities]:
        return {name: similarities for name, (_, similarities) in self._found.items()}


def pooled(summaries: Sequence[Mapping[str, Similarities]]) -> dict[str, Similarities]:
    """Add up each part's sums over the runs."""
    totals: dict[str, Similarities] = {}
    for summary in summaries:
        for name, similarities in summary.items():
            parts = totals.setdefault(name, {})
            parts |= {n: parts.get(n, Similarity()) + one for n, one in similarities.items()}
    return totals


class TensorComparator:
    """The `Comparator` for outputs that have no other."""

    def __init__(self, reference: Runnable) -> None:
        self._parts = Parts(reference)

    def select(self, expected: Outputs) -> list[str]:
        return list(expected)

    def compare(
        self, feed: Feed, actual: Outputs, expected: Outputs, tolerances: Tolerances
    ) -> TensorComparison:
        return TensorComparison(self._parts, feed, actual, expected, tolerances)

    def pool(self, summaries: Sequence[Any], tolerances: Tolerances) -> list[Difference]:
        """In 8 bits an element has much room, so each part must also be close as a whole."""
        found = []
        for name, parts in pooled(summaries).items():
            numbers = [one for label, one in parts.items() if label % 4 != Kind.INTEGERS]
            if numbers and tolerances[name].is_8_bit:
                error, allowed = max(n.relative_error for n in numbers), tolerances[name].tolerance
                text = f"its error as a whole is {error:.3g} of its size; {allowed:.3g} is allowed"
                one = Difference(name, True, error, allowed=allowed)
                one = replace(one, cosine=statistics.lowest_cosine(numbers))
                found.append(replace(one, passed=False, problem=text) if error > allowed else one)
        return found

    def why_empty(self, expected: Outputs) -> str | None:
        return None
