"""Cosine similarity and top-1 agreement. They are reported, and decide nothing."""

import math

import numpy as np

from opgraft.operators.base.arrays import Array
from opgraft.verification.scales import Scale, as_rows, blocks, centred


def cosine(actual: Array, expected: Array, scale: Scale) -> float | None:
    """Each row's mean is taken off first. None: the expected values do not vary."""
    sums, unit = np.zeros(3), scale.typical or 1.0
    for _, parts in blocks(as_rows(actual), as_rows(expected)):
        got, want = (part.astype(np.float64) for part in parts)
        counted = scale.counts(want)
        if expected.size > 1:
            got, want = centred(got, counted), centred(want, counted)
        got, want = got.ravel() / unit, want.ravel() / unit
        sums += [np.einsum("i,i", a, b) for a, b in ((got, want), (got, got), (want, want))]
    if not 0 < sums[2] < math.inf:
        return None
    found = float(sums[0] / math.sqrt(sums[1] * sums[2])) if 0 < sums[1] < math.inf else 0.0
    return min(max(found, -1.0), 1.0)


def top1(actual: Array, expected: Array) -> float | None:
    """Return the share of rows whose best class is a best one of the expected scores too."""
    if not 1 <= expected.ndim <= 3 or expected.shape[-1] < 2:
        return None
    want = as_rows(expected)
    picked = np.take_along_axis(want, as_rows(actual).argmax(axis=1)[:, None], axis=1)[:, 0]
    return float(np.mean(picked == want.max(axis=1)))
