"""What `opgraft.fixed_nms` converts, and what it refuses."""

import numpy as np
import pytest

import opgraft
from opgraft import ArgumentError
from tests.helpers.nms_cases import assert_equal, reference, scene

OPTIONS = {"iou_threshold": 0.5, "max_outputs": 20}


@pytest.mark.parametrize(
    "stored",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda array: array.astype(np.float64),
        lambda array: array.astype(np.float16),
        lambda array: array.astype(np.uint16),
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    ],
)
def test_arrays_as_people_have_them(stored):
    boxes, scores, groups = scene(60, batch=2, objects=5)
    inputs = [np.round(boxes), np.round(scores * 99), groups]
    assert_equal(opgraft.fixed_nms(*map(stored, inputs), **OPTIONS), reference(inputs, OPTIONS))


def test_options_may_be_numpy_numbers():
    inputs = scene(60)
    outputs = opgraft.fixed_nms(*inputs, iou_threshold=np.float32(0.5), max_outputs=np.int32(20))
    assert_equal(outputs, reference(inputs, OPTIONS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": np.zeros((5, 4))}, r"boxes must have shape \(B, N, 4\).*add a batch axis"),
        ({"boxes": np.zeros((1, 5, 5))}, r"boxes must have shape \(B, N, 4\), got \(1, 5, 5\)"),
        ({"scores": np.zeros((1, 5, 80))}, r"scores must have shape \(B, N\)"),
        ({"scores": np.zeros((1, 6))}, "scores must have N = 5"),
        ({"groups": np.zeros((2, 5), int)}, "groups must have B = 1"),
        ({"groups": np.full((1, 5), 0.5)}, r"groups\[0, 0\] is 0.5"),
        ({"groups": [list("abcde")]}, "groups must be int32 or int64"),
        ({"scores": np.zeros((1, 5), complex)}, "scores must be float32"),
        ({"iou_threshold": 50}, "iou_threshold must be from 0 to 1"),
        ({"iou_threshold": -0.1}, "iou_threshold must be from 0 to 1"),
        ({"iou_threshold": np.nan}, "iou_threshold must be finite"),
        ({"score_threshold": np.nan}, "score_threshold must be a number"),
        ({"score_threshold": None}, "score_threshold must be a number"),
        ({"max_outputs": -2}, "max_outputs must be from -1 to"),
        ({"max_outputs": 2.5}, "max_outputs must be a whole number"),
    ],
)
def test_a_refusal_names_its_cause(change, message):
    given = dict(zip(("boxes", "scores", "groups"), scene(5), strict=True)) | OPTIONS
    with pytest.raises(ArgumentError, match=message):
        opgraft.fixed_nms(**given | change)


def test_outputs_too_large_for_memory():
    with pytest.raises(ArgumentError, match="use a smaller max_outputs"):
        opgraft.fixed_nms(*scene(1, batch=4096), iou_threshold=0.5, max_outputs=2**30)
