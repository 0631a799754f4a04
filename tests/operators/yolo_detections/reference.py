"""From a YOLO head to detections, computed plainly and in float32, since NMS is a step."""

import numpy as np

from tests.operators.fixed_nms.reference import fixed_nms
from tools.operator_examples import Example


def _letterbox(frame, canvas):
    """Return the margins (x, y) and the scale."""
    given = np.maximum(frame, 1)
    filled = int(given[1] * canvas[0] > given[0] * canvas[1])
    sides = np.round(given * canvas[filled] / given[filled]).clip(1, canvas)
    return np.float32((canvas - sides) // 2)[::-1], np.float32(canvas[filled] / given[filled])


def of_node(inputs, options):
    head, frame, canvas = inputs
    rows, first = np.moveaxis(head, options["axis"], 2), options["first_class"]
    by_class = np.where(np.isnan(rows[..., first:]), -np.inf, rows[..., first:])
    labels = by_class.argmax(2)
    margins, scale = _letterbox(frame, canvas)
    with np.errstate(all="ignore"):
        scores = by_class.max(2) * (rows[..., 4] if first == 5 else 1)
        centres, halves = rows[..., :2], rows[..., 2:4] / 2
        boxes = np.concatenate([centres - halves, centres + halves], 2)
        limits = {
            name: options[name] for name in ("iou_threshold", "max_outputs", "score_threshold")
        }
        kept, counts = fixed_nms(boxes, scores, labels, **limits)
        boxes = ((boxes - np.tile(margins, 2)) / scale).clip(0, np.float32(np.tile(frame[::-1], 2)))
    results = [
        np.zeros((*kept.shape, *part.shape[2:]), part.dtype) for part in (boxes, scores, labels)
    ]
    for image, count in enumerate(counts):
        for result, part in zip(results, (boxes, scores, labels), strict=True):
            result[image, :count] = part[image, kept[image, :count]]
    return [*results, counts]


def _example(shape, frame, **attributes):
    return Example({"iou_threshold": 0.5, **attributes}, [(shape, "float32"), frame, [64, 96]])


EXAMPLES = (
    _example((2, 15, 1100), [85, 192], max_outputs=30, score_threshold=0.99),
    _example((3, 37, 8), [333, 111], axis=2, first_class=5, max_outputs=40, score_threshold=0.25),
)
TYPICAL = _example((1, 84, 8400), [480, 640], max_outputs=300, score_threshold=0.9998)
