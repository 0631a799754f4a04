"""Compares the masks of two detections that were paired."""

import numpy as np

from opgraft.onnx_model.metadata.detector import Detections
from opgraft.operators.base.arrays import Array

# A pixel or two may rest on the threshold of a binary mask, however small it is.
_TIED_PIXELS = 2


def _frame(box: Array, mask_size: int) -> Array:
    """Return the whole pixels that a mask is stretched over, as pasting works them out."""
    low, high = box.astype(np.float32).reshape(2, 2)
    half = (high - low) * 0.5 * np.float32((mask_size + 2) / mask_size)
    return np.trunc([(high + low) * 0.5 - half, (high + low) * 0.5 + half])


def _edges(mask: Array) -> float:
    """Moving a mask by a pixel changes its pixels by at most this much in all."""
    padded = np.pad(mask.astype(np.float32), 1)
    return sum(float(np.abs(np.diff(padded, axis=axis)).sum()) for axis in (0, 1))


def mask_error(
    declared: Detections, masks: tuple[Array, Array], boxes: tuple[Array, Array], exact: bool
) -> tuple[float, bool]:
    """Return how far two masks differ, and whether a box's end fell on either side of a pixel.

    `exact` gives the largest difference, where that means anything, and otherwise the mean.
    """
    apart = np.abs(np.subtract(*masks, dtype=np.float32))
    shift, area = 0.0, float(apart.size)
    if declared.mask_kind != "crops":
        frames = [_frame(box, declared.mask_size) for box in boxes]
        shift = float(np.abs(frames[0] - frames[1]).max())
        area = min(area, float(np.prod(frames[1][1] - frames[1][0] + 1)))
    binary = declared.mask_kind == "binary"
    if exact and not shift and not binary:
        return float(apart.max(initial=0)), False
    excused = _TIED_PIXELS * binary + (shift and shift * _edges(masks[1]))
    return float(np.maximum(apart.sum(dtype=np.float64) - excused, 0)) / max(area, 1), shift > 0
