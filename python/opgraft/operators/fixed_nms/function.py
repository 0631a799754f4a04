"""FixedNms on NumPy arrays."""

import math
from typing import Any

from numpy.typing import ArrayLike

from opgraft.operators.base import calling
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.record import Description
from opgraft.support.numbers import real_number, whole_number

DESCRIPTION = Description("FixedNms")
ALL_BOXES = -1  # as `max_outputs`


def nms_options(
    iou_threshold: object, max_outputs: object, score_threshold: object
) -> dict[str, Any]:
    """Return the options as plain numbers. The core checks their ranges."""
    return {
        "iou_threshold": real_number("iou_threshold", iou_threshold),
        "max_outputs": whole_number("max_outputs", max_outputs),
        "score_threshold": real_number("score_threshold", score_threshold),
    }


def fixed_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    groups: ArrayLike,
    *,
    iou_threshold: float,
    max_outputs: int,
    score_threshold: float = -math.inf,
) -> tuple[Array, Array]:
    """Suppress overlapping boxes within each group, and return int64 (indices, counts).

    `indices` is (B, max_outputs): each image's kept boxes, best first, and then -1. `counts` is
    (B,). Among equal scores the lower index comes first. A box that is not finite is never kept.

    Args:
        boxes: (B, N, 4) as x1, y1, x2, y2. They are rounded to float32, as the scores are.
        scores: (B, N).
        groups: (B, N) integers, such as classes. Only boxes of one group suppress each other.
        iou_threshold: from 0 to 1. A box goes if its IoU with a kept box is above this.
        max_outputs: the most boxes to keep for each image, or -1 for N.
        score_threshold: only a score above this counts, and NaN never does.
    """
    options = nms_options(iou_threshold, max_outputs, score_threshold)
    indices, counts = calling.call(DESCRIPTION, (boxes, scores, groups), options)
    return indices, counts
