"""FixedNms, computed plainly.

Only the IoU rounds, and its comparison with the threshold is a step. So it is float32 by
definition, here as in the kernels and in torchvision.
"""

import math

import numpy as np

from tools.operator_examples import Example


def _area(boxes):
    return np.asarray((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]))


def _iou(box, others):
    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    shared = sides[:, 0] * sides[:, 1]
    return np.asarray(shared / (_area(box) + _area(others) - shared))


def fixed_nms(
    boxes,
    scores,
    groups,
    *,
    iou_threshold,
    max_outputs,
    score_threshold=-math.inf,
):
    """Return (indices, counts). See `opgraft.fixed_nms`."""
    max_outputs = boxes.shape[1] if max_outputs < 0 else max_outputs
    indices = np.full((len(boxes), max_outputs), -1, np.int64)
    with np.errstate(all="ignore"):
        boxes, scores = boxes.astype(np.float32), scores.astype(np.float32)
        candidates = np.isfinite(boxes).all(axis=2) & (scores > np.float32(score_threshold))
        for image, kept in enumerate(indices):
            order = np.argsort(-scores[image], kind="stable")
            left = order[candidates[image, order]]
            for place in range(max_outputs):
                if not left.size:
                    break
                kept[place], left = left[0], left[1:]
                iou = _iou(boxes[image, kept[place]], boxes[image, left])
                same_group = groups[image, left] == groups[image, kept[place]]
                left = left[~(same_group & (iou > np.float32(iou_threshold)))]
    return indices, (indices >= 0).sum(axis=1)


def of_node(inputs, options):
    return fixed_nms(*inputs, **options)


def _example(shape, group_type, **attributes):
    return Example(attributes, [((*shape, 4), "float32"), (shape, "float32"), (shape, group_type)])


EXAMPLES = (
    _example((2, 1100), "int64", iou_threshold=0.25, max_outputs=350),
    _example((3, 37), "int32", iou_threshold=0.125, max_outputs=40, score_threshold=0.25),
)
TYPICAL = _example((1, 4700), "int64", iou_threshold=0.7, max_outputs=1000)
