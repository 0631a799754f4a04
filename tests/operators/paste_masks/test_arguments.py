"""`opgraft.paste_masks` as people call it."""

import numpy as np
import pytest

import opgraft
from tests.helpers import pasting

MASKS, BOXES, SIZE = INPUTS = pasting.random_inputs((2, 3), (30, 45))


@pytest.mark.parametrize("binarize", [None, 0.5, -1.0])
@pytest.mark.parametrize("preset", pasting.PRESETS)
def test_new_arrays_and_the_callers_own_get_the_same(preset, binarize):
    options = {"preset": preset, "binarize": binarize}
    new = opgraft.paste_masks(*INPUTS, **options)
    pasting.assert_matches_reference(new, INPUTS, **options)
    for out in (np.ones_like(new), np.ones_like(new, order="F"), np.ones_like(new)[..., ::-1]):
        assert opgraft.paste_masks(*INPUTS, **options, out=out) is out
        np.testing.assert_array_equal(out, new)


def test_out_may_be_the_masks_themselves():
    masks, boxes, size = pasting.random_inputs((1, 3), (20, 20), cells=(20, 20))
    expected = opgraft.paste_masks(masks, boxes, size)
    np.testing.assert_array_equal(opgraft.paste_masks(masks, boxes, size, out=masks), expected)


def test_inputs_are_taken_as_people_hold_them():
    masks, boxes = (MASKS > 0.5).astype(np.float32), BOXES.round()
    expected = opgraft.paste_masks(masks, boxes, SIZE)
    for given in [
        (masks.astype(bool), boxes.astype(np.int64), (30, 45)),
        (masks.astype(np.uint8), boxes.astype(np.float64), [30.0, 45.0]),
        (np.asfortranarray(masks), boxes.astype(">f4"), np.array([30, 45], np.int32)),
        (masks.tolist(), boxes.tolist(), np.empty((30, 45, 3)).shape[:2]),
    ]:
        np.testing.assert_array_equal(opgraft.paste_masks(*given), expected)


def test_binarize_may_be_a_flag():
    soft = opgraft.paste_masks(*INPUTS, binarize=False)
    assert soft.dtype == np.float32
    np.testing.assert_array_equal(opgraft.paste_masks(*INPUTS, binarize=True), soft >= 0.5)


def test_the_result_does_not_depend_on_the_threads(monkeypatch):
    inputs, results = pasting.random_inputs((1, 7), (300, 401)), []
    for threads in (1, 2):
        monkeypatch.setattr("opgraft.operators.base.calling.limit", lambda count=threads: count)
        results.append(opgraft.paste_masks(*inputs))
    np.testing.assert_array_equal(*results)
    pasting.assert_matches_reference(results[0], inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": MASKS[0]}, r"masks must have shape \(B, N, h, w\).*add a batch axis"),
        ({"masks": MASKS[0, :, None], "boxes": BOXES[0]}, r"pass masks\[None, :, 0\]"),
        ({"masks": MASKS[:, :, :0]}, "h and w from 1 to 16384"),
        ({"masks": MASKS.astype(complex)}, "masks must be .*got complex128"),
        ({"masks": None}, "masks must be .*got object"),
        ({"boxes": BOXES[..., :3]}, r"boxes must have shape \(B, N, 4\)"),
        ({"boxes": BOXES[:, :2]}, "boxes must have N = 3"),
        ({"boxes": BOXES[:1]}, "boxes must have B = 2"),
        ({"boxes": BOXES.astype(str)}, "boxes must be float32"),
        ({"size": 30}, r"size must be the image's \(height, width\)"),
        ({"size": (30, 45, 3)}, r"size must be the image's \(height, width\)"),
        ({"size": (30.5, 45)}, "size must be a whole number"),
        ({"size": (-30, 45)}, "size must not be negative"),
        ({"size": (10**6, 10**6)}, "MiB of memory.*fewer masks"),
        ({"size": (2**40, 2**40)}, "too large to address"),
        ({"size": (1, 2**20 + 1), "binarize": 0.5}, "size must be at most 1048576"),
        ({"preset": "detectron"}, "unknown preset 'detectron'.*detectron2"),
        ({"binarize": "yes"}, "binarize must be a number"),
        ({"binarize": np.nan}, "must be finite"),
        ({"out": np.empty((2, 3, 45, 30), np.float32)}, r"shape \(2, 3, 30, 45\)"),
        ({"out": np.empty((2, 3, 30, 45), np.float32), "binarize": 0.5}, "writable bool array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(opgraft.ArgumentError, match=message):
        opgraft.paste_masks(**{"masks": MASKS, "boxes": BOXES, "size": SIZE} | change)
