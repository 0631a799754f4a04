"""Judges an INT8 output as a whole, since its noise is too large to hold each element to."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from opgraft.operators.base.arrays import Array
from opgraft.verification import agreement, scales
from opgraft.verification.comparison import Difference, is_floating


class Sums:
    """What the comparison of one value has added up to, over any number of samples."""

    def __init__(self) -> None:
        self.worst = 0.0  # the largest root mean square of one sample's error
        self._broken = False  # by another shape, or by NaN
        self._rows, self._agreeing_rows = 0, 0.0
        # The products of the actual values, the expected values and ones with each other.
        self._products = np.zeros((3, 3))

    @property
    def _count(self) -> float:
        return max(float(self._products[2, 2]), 1)

    @classmethod
    def of(cls, actual: Any, expected: Any) -> "Sums":
        """Compare one sample."""
        sums = cls()
        if not (isinstance(expected, np.ndarray) and is_floating(expected)):
            return sums
        if actual.shape != expected.shape or (np.isnan(actual) > np.isnan(expected)).any():
            sums._broken = True
        elif expected.size:
            sums._compare(actual, expected)
        return sums

    def _compare(self, actual: Array, expected: Array) -> None:
        scale, squared_error = scales.scale_of(expected), 0.0
        for _, parts in scales.blocks(scales.as_rows(actual), scales.as_rows(expected)):
            # A score that is masked on one side only has crossed a threshold.
            counted = scale.counts(parts[0]) & scale.counts(parts[1])
            got, want = (np.where(counted, part, 0).astype(np.float64) for part in parts)
            squared_error += float(np.square(got - want).sum())
            if expected.size > 1:
                got, want = scales.centred(got, counted), scales.centred(want, counted)
            vectors = np.stack([got, want, counted]).reshape(3, -1)
            self._products += np.einsum("ai,bi", vectors, vectors)
        self.worst = math.sqrt(squared_error / self._count)
        if (share := agreement.top1(actual, expected)) is not None:
            self._rows = len(scales.as_rows(expected))
            self._agreeing_rows = share * self._rows

    def include(self, other: "Sums") -> None:
        self.worst, self._broken = max(self.worst, other.worst), self._broken or other._broken
        self._rows += other._rows
        self._agreeing_rows += other._agreeing_rows
        self._products += other._products

    def _about_the_mean(self) -> Array:
        """A lone number has no row, so it is taken from the mean of all the samples."""
        totals = self._products[2, :2] if self._count > 1 else np.zeros(2)
        return np.asarray(self._products[:2, :2] - np.outer(totals, totals) / self._count)

    @property
    def spread(self) -> float:
        """The root mean square of the expected values, with each row's mean taken off."""
        return math.sqrt(max(self._about_the_mean()[1, 1], 0) / self._count)

    @property
    def cosine(self) -> float | None:
        """Each row's mean is taken off first. None: the expected values do not vary."""
        (got, both), (_, want) = self._about_the_mean()
        if self._broken:
            return 0.0
        if want <= 1e-12 * self._products[1, 1]:
            return None
        return float(np.clip(both / math.sqrt(got * want), -1, 1)) if got > 0 else 0.0

    @property
    def top1(self) -> float | None:
        return self._agreeing_rows / self._rows if self._rows else None


def excusing_noise(found: Difference, actual: Any, expected: Any, noise: float) -> Difference:
    """Pass an output that failed by its elements, if its error as a whole is about `noise`."""
    if found.passed or found.problem or not (error := Sums.of(actual, expected).worst):
        return found
    scale = scales.scale_of(expected)
    # Other samples are noisier than those measured, and a few numbers vary more than many.
    allowed = noise * (2 + 2 / math.sqrt(expected.size))
    if error > allowed or (scale.counts(actual) != scale.counts(expected)).any():
        return found
    return replace(found, passed=True, wrong=0, allowed=found.error * allowed / error)
