"""Inputs for FixedNms: a case for each rule, and for each size at which a kernel changes path."""

import functools

import numpy as np

from tests.operators.fixed_nms.reference import fixed_nms


def scene(count, *, batch=1, groups=3, objects=40, seed=0):
    """Boxes that crowd around some objects, as a detector's do. No two scores are equal."""
    rng = np.random.default_rng(seed)
    starts = rng.uniform(10, 600, (objects, 2))
    places = np.hstack([starts, starts + rng.uniform(30, 150, (objects, 2))])
    boxes = places[rng.integers(0, objects, (batch, count))] + rng.uniform(-9, 9, (batch, count, 4))
    ranks = rng.permuted(np.tile(np.arange(count), (batch, 1)), axis=1)
    scores = (ranks + 1) / (count + 1)
    return [boxes.astype("f4"), scores.astype("f4"), rng.integers(0, groups, (batch, count))]


def image(boxes, scores=None, groups=None):
    """One image. By default its boxes are of one group, in falling score."""
    scores = -np.arange(len(boxes)) if scores is None else scores
    groups = np.zeros(len(boxes), np.int64) if groups is None else groups
    return [np.array([boxes], "f4"), np.array([scores], "f4"), np.array([groups])]


def row(count, step, width=10):
    """Boxes along the x axis, `step` apart."""
    left = np.arange(count) * step
    return np.stack([left, 0 * left, left + width, 0 * left + 10], axis=1)


def _options(max_outputs, iou_threshold=0.5, **more):
    return {"iou_threshold": iou_threshold, "max_outputs": max_outputs, **more}


def _tied(count, levels):
    boxes, scores, groups = scene(count, batch=2)
    return [boxes, np.floor(scores * levels), groups]


def _odd_scores():
    odd = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, -1e-40, 3.4e38, -3.4e38, 1, -1]
    return image(row(600, 20), np.random.default_rng(0).choice(odd, 600))


def _odd_boxes():
    rng = np.random.default_rng(0)
    boxes = rng.integers(-4, 5, (500, 4)).astype("f4")  # most are empty or inverted
    odd = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e20, 1e-30]
    boxes.flat[rng.choice(boxes.size, 150)] = rng.choice(odd, 150)
    return image(boxes)


def _shifted():
    boxes, scores, groups = scene(300)
    return [boxes - 400, scores - 0.5, groups]


def _labelled(labels, dtype):
    boxes, scores, groups = scene(400, groups=len(labels), objects=5)
    return [boxes, scores, np.array(labels, dtype)[groups]]


def _uneven_images():
    """One image fills its outputs at once, one has no candidate, and one needs all of its boxes."""
    boxes, scores, groups = scene(1300, batch=4, objects=4)
    boxes[0], scores[1] = row(1300, 20), np.nan
    return [boxes, scores, groups]


def _echoes():
    """Each box comes again 40 kept boxes later, and once more after all of them."""
    first = np.arange(1100)
    order = np.stack([first, np.maximum(first - 40, 0)], axis=1).ravel()
    return image(np.concatenate([row(1100, 20)[order], row(1200, 20) + 1]))


def _steps():
    """Pairs whose IoU is within rounding of 0.7, so that a fused multiply-add would move some."""
    rng = np.random.default_rng(0)
    first = np.hstack([rng.uniform(0, 1, (150, 2)), rng.uniform(50, 99, (150, 2))]).astype("f4")
    second = first.copy()
    second[:, 2] = first[:, 0] + (first[:, 2] - first[:, 0]) * np.float32(0.7)
    return image(np.hstack([first, second]).reshape(-1, 4), groups=np.arange(300) // 2)


_WIDE_LABELS = [0, -1, 251, 2**32, 2**32 - 1, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)]

CASES = {
    "crowds": (lambda: scene(2100, batch=2), _options(500)),
    "cut at max_outputs": (lambda: scene(700), _options(33)),
    "score threshold": (lambda: scene(1500), _options(300, score_threshold=0.6)),
    "score equal to its threshold": (lambda: _tied(90, 3), _options(90, score_threshold=1.0)),
    "tied scores": (lambda: _tied(1200, 3), _options(200)),
    "all scores equal": (lambda: _tied(1100, 0), _options(150)),
    "odd scores": (_odd_scores, _options(600)),
    "odd scores above -0": (_odd_scores, _options(600, score_threshold=-0.0)),
    "none above infinity": (_odd_scores, _options(5, score_threshold=np.inf)),
    "odd boxes": (_odd_boxes, _options(500, 0.3)),
    "any overlap": (_odd_boxes, _options(500, 0.0)),
    "no overlap is enough": (lambda: image(row(40, 0)), _options(50, 1.0)),
    "negative coordinates": (_shifted, _options(200)),
    "int64 groups": (lambda: _labelled(_WIDE_LABELS, "i8"), _options(99)),
    "int32 groups": (lambda: _labelled([0, -1, 2**31 - 1, -(2**31)], "i4"), _options(99)),
    "a group for each box": (lambda: image(row(600, 0), groups=np.arange(600)), _options(590)),
    "each box frees the next but one": (lambda: image(row(300, 2)), _options(300)),
    "one box suppresses all": (lambda: image(row(2100, 0)), _options(2)),
    "more kept than a tile holds": (_echoes, _options(2400)),
    "uneven images": (_uneven_images, _options(40)),
    "steps": (_steps, _options(300, 0.7)),
    "one box": (lambda: scene(1, batch=3), _options(4)),
    "no boxes": (lambda: scene(0, batch=2), _options(3)),
    "no images": (lambda: scene(5, batch=0), _options(3)),
    "no outputs": (lambda: scene(5, batch=2), _options(0)),
}

LARGE_CASES = {
    "proposals": (lambda: scene(4700, groups=5, objects=900), _options(1000, 0.7)),
    "detections": (lambda: scene(90_000, batch=2, groups=90), _options(100)),
    "three merges": (lambda: _tied(263_000, 999), _options(50, 0.9)),
}


def reference(inputs, options):
    return fixed_nms(*inputs, **options)


@functools.cache
def case(name):
    """Return the inputs, the options and the right outputs."""
    make, options = (CASES | LARGE_CASES)[name]
    inputs = make()
    return inputs, options, reference(inputs, options)


def assert_equal(outputs, expected):
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
