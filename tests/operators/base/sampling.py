"""RoIAlign's sampling in plain float64 NumPy, for the references."""

import math

import numpy as np

# Bins with more samples than this list only those near the image.
_MANY_SAMPLES = 1000


def _positions(start, side, bins, count, index, size):
    first, last = index * count, (index + 1) * count
    if count > _MANY_SAMPLES:
        spacing = side / (bins * count)
        first = max(first, math.floor((-3 - start) / spacing))
        last = min(last, first + 2 * size + 8)
    numbers = float(first) + np.arange(max(last - first, 0), dtype=np.float64)
    return start + (numbers + 0.5) * side / float(bins * count)


def axis_weights(low, high, bins, size, sample_ratio, aligned):
    """Return the (bins, size) matrix that averages and interpolates along one axis."""
    ends = np.array([low, high], np.float32)
    if aligned:
        ends -= np.float32(0.5)
    with np.errstate(over="ignore"):
        side = ends[1] - ends[0]
    if not aligned:
        side = max(side, np.float32(1))

    weights = np.zeros((bins, size))
    if not np.isfinite(side):
        return weights
    count = sample_ratio if sample_ratio > 0 else math.ceil(side / np.float32(bins))
    for index in range(bins if count > 0 else 0):
        positions = _positions(float(ends[0]), float(side), bins, count, index, size)
        positions = positions[(positions >= -1) & (positions <= size)].clip(0, size - 1)
        below = np.floor(positions).astype(int)
        np.add.at(weights[index], below, (1 - (positions - below)) / float(count))
        np.add.at(
            weights[index], np.minimum(below + 1, size - 1), (positions - below) / float(count)
        )
    return weights
