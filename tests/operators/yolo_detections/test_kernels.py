"""YoloDetections at every level, against the plain steps."""

import numpy as np
import pytest

from tests.helpers import models
from tests.helpers.convolutions import each_level
from tests.helpers.sessions import session
from tests.operators.yolo_detections.reference import of_node

ODD = np.float32([np.nan, np.inf, -np.inf, 0, -0.5, 1])
CANVAS = np.int64([64, 96])


def assert_as_the_reference(backend, head, frame, **options):
    inputs = [head, np.int64(frame), CANVAS]
    options = {"iou_threshold": 0.5, "max_outputs": 25} | options
    expected = of_node(inputs, options)
    wanted = [(array.shape, array.dtype) for array in expected]
    found = backend.server().ask("YoloDetections", "cpu", options, inputs, wanted, (1, 3))
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, plain)
    return found


@each_level
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(
    ("batch", "boxes", "classes", "first_class"),
    [(2, 1, 1, 4), (2, 37, 3, 5), (1, 2100, 80, 4), (2, 1031, 21, 5), (0, 5, 2, 4), (2, 0, 9, 5)],
)
def test_any_values_in_any_layout(backend, axis, batch, boxes, classes, first_class):
    rng = np.random.default_rng(0)
    plain = rng.uniform(0, 1, (batch, boxes, first_class + classes)).astype(np.float32) ** 9
    plain[..., :4] = rng.uniform(0, 80, (batch, boxes, 4))
    odd = np.where(rng.random(plain.shape) < 0.05, rng.choice(ODD, plain.shape), plain)
    for rows, least in ((plain, 0.9), (plain.round(1), 0.1), (odd, 0.5), (odd, -np.inf)):
        head = np.ascontiguousarray(np.moveaxis(rows, 2, axis))
        options = {"axis": axis, "first_class": first_class, "score_threshold": least}
        assert_as_the_reference(backend, head, (480, 640), **options)


@each_level
@pytest.mark.parametrize("frame", [(64, 96), (85, 192), (87, 192), (333, 111), (1, 4000), (0, 0)])
def test_boxes_go_back_to_a_frame_of_any_size(backend, frame):
    head = np.float32([[[40, 30, 20, 10, 0.9], [5, 60, 30, 30, 0.8]]])
    options = {"axis": 2, "first_class": 4, "score_threshold": 0.5}
    assert assert_as_the_reference(backend, head, frame, **options)[3] == [2]


@pytest.mark.parametrize(
    ("numbers", "frame", "message"),
    [
        (4, [9, 9], "more than 4 numbers for a box"),
        (6, [9, 9, 3], r"frame must be \(height, width\)"),
        (6, [-1, 9], "sides from 0 to"),
        (6, [2**62, 9], "sides from 0 to"),
    ],
)
def test_what_does_not_fit_is_refused(numbers, frame, message):
    text = """(float[?, ?, ?] head, int64[?] frame) => (boxes) {
        boxes, scores, labels, counts = opgraft.YoloDetections
            <iou_threshold = 0.5, max_outputs = 3>(head, frame, canvas)
    }"""
    feed = {"head": np.ones((1, numbers, 5), np.float32), "frame": np.int64(frame)}
    with pytest.raises(Exception, match=message):
        session(models.parse(text, canvas=CANVAS), library=True).run(None, feed)
