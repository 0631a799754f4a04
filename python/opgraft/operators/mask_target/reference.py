"""MaskTarget's definition in plain float64 NumPy. Slow, and independent of the kernels."""

from typing import Any

import numpy as np

from opgraft.operators.base import sampling
from opgraft.operators.base.arrays import Array
from opgraft.operators.mask_target.function import MaskTargetOptions


def axis_weights(
    low: float, high: float, bins: int, size: int, options: MaskTargetOptions
) -> Array:
    """Return the (bins, size) matrix that averages and interpolates along one axis."""
    if options.clip:
        low, high = np.clip([low, high], 0, size)
    return sampling.axis_weights(low, high, bins, size, options.sample_ratio, options.aligned)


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
