"""MaskTarget's definition in plain float64 NumPy. Slow, and independent of the kernels."""

import math
from typing import Any

import numpy as np

from opgraft.operators.mask_target.options import MaskTargetOptions
from opgraft.ops.arrays import Array

# Bins with more samples than this list only those near the mask.
_MANY_SAMPLES = 1000


def _positions(start: float, side: float, bins: int, count: int, index: int, size: int) -> Array:
    first, last = index * count, (index + 1) * count
    if count > _MANY_SAMPLES:
        spacing = side / (bins * count)
        first = max(first, math.floor((-3 - start) / spacing))
        last = min(last, first + 2 * size + 8)
    numbers = float(first) + np.arange(max(last - first, 0), dtype=np.float64)
    return start + (numbers + 0.5) * side / float(bins * count)


def axis_weights(
    low: float, high: float, bins: int, size: int, options: MaskTargetOptions
) -> Array:
    """Return the (bins, size) matrix that averages and interpolates along one axis."""
    ends = np.array([low, high], np.float32)
    if options.clip:
        ends = ends.clip(0, size)
    if options.aligned:
        ends -= np.float32(0.5)
    with np.errstate(over="ignore"):
        side = ends[1] - ends[0]
    if not options.aligned:
        side = max(side, np.float32(1))

    weights = np.zeros((bins, size))
    if not np.isfinite(side):
        return weights
    count = options.sample_ratio if options.sample_ratio > 0 else math.ceil(side / np.float32(bins))
    for index in range(bins if count > 0 else 0):
        positions = _positions(float(ends[0]), float(side), bins, count, index, size)
        positions = positions[(positions >= -1) & (positions <= size)].clip(0, size - 1)
        below = np.floor(positions).astype(int)
        np.add.at(weights[index], below, (1 - (positions - below)) / float(count))
        np.add.at(
            weights[index], np.minimum(below + 1, size - 1), (positions - below) / float(count)
        )
    return weights


def mask_target(
    rois: Array, gt_masks: Array, matches: Array, cls_targets: Array, **keywords: Any
) -> tuple[Array, Array]:
    """Return float64 (targets, weights). Takes the options of `opgraft.mask_target`."""
    options = MaskTargetOptions.resolve(**keywords)
    (rows, columns), (instances, height, width) = options.mask_size, gt_masks.shape[1:]
    targets = np.zeros((*matches.shape, options.channels, rows, columns))
    weights = np.zeros_like(targets)
    for image, roi in np.ndindex(matches.shape):
        x1, y1, x2, y2 = box = rois[image, roi].astype(np.float32)
        match = max(int(matches[image, roi]), 0)
        if match >= instances or not np.isfinite(box).all():
            continue
        crop = (
            axis_weights(y1, y2, rows, height, options)
            @ gt_masks[image, match].astype(np.float64)
            @ axis_weights(x1, x2, columns, width, options).T
        )
        targets[image, roi] = (
            crop if options.binarize is None else crop >= np.float32(options.binarize)
        )
        channel = int(cls_targets[image, roi]) - options.first_class
        if options.num_classes == 0:
            weights[image, roi] = channel >= 0
        elif 0 <= channel < options.num_classes:
            weights[image, roi, channel] = 1
    return targets, weights
