"""Run lengths straight from the crops, against pasting and then pycocotools."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opgraft
from tests.helpers import pasting
from tests.helpers.processes import python

coco = pytest.importorskip("pycocotools.mask")


def check(masks, boxes, size, preset="torchvision", threshold=0.5):
    (pasted,) = opgraft.paste_masks(masks, boxes, size, preset=preset, binarize=threshold)
    expected = [coco.encode(np.asfortranarray(mask, np.uint8))["counts"] for mask in pasted]
    found = opgraft.run_lengths(masks[0], boxes[0], size, preset=preset, threshold=threshold)
    assert [text.encode() for text in found] == expected


@settings(max_examples=150)
@given(
    size=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    cells=st.tuples(st.integers(1, 30), st.integers(1, 30)),
    dtype=st.sampled_from(["float32", "float16"]),
    preset=st.sampled_from(pasting.PRESETS),
    threshold=st.sampled_from([0.5, 0.5, 0.1, 0.0]),
    seed=st.integers(0, 999),
)
def test_any_options_types_and_sizes(size, cells, dtype, preset, threshold, seed):
    check(*pasting.random_inputs((1, 3), size, seed, cells=cells, dtype=dtype), preset, threshold)


@pytest.mark.parametrize("preset", pasting.PRESETS)
@pytest.mark.parametrize("threshold", [0.5, 0.0, -0.5])
@pytest.mark.parametrize("value", [None, 1.0, 0.5, -1.0, np.nan, np.inf, -np.inf])
def test_odd_boxes_and_values(preset, threshold, value):
    odd = pasting.ODD_BOXES + pasting.FAR_BOXES + pasting.NOT_FINITE
    masks, boxes, size = pasting.with_masks(odd, (41, 53))
    if value is not None:
        check(np.full_like(masks, value), boxes, size, preset, threshold)
        masks[masks > 0.8] = value
    check(masks, boxes, size, preset, threshold)


def test_a_large_image():
    check(*pasting.random_inputs((1, 10), (1080, 1920), cells=(28, 28)))


@pytest.mark.parametrize("level", ["portable", "avx2"])
def test_every_instruction_set_gives_the_same_text(level, monkeypatch):
    masks, boxes, size = pasting.random_inputs((1, 5), (301, 171), cells=(28, 28))
    np.savez("in.npz", masks=masks[0], boxes=boxes[0], size=size)
    expected = opgraft.run_lengths(masks[0], boxes[0], size)
    if level not in opgraft._native.cpu_levels():
        pytest.skip(f"this CPU has no {level}")
    monkeypatch.setenv("OPGRAFT_CPU_LEVEL", level)
    python(
        "import numpy, opgraft, sys\n"
        "assert opgraft.run_lengths(**numpy.load('in.npz')) == sys.argv[1:]",
        *expected,
    )


def test_no_masks_and_no_pixels():
    assert opgraft.run_lengths(np.ones((0, 7, 7)), np.ones((0, 4)), (5, 5)) == []
    assert opgraft.run_lengths(np.ones((1, 7, 7)), [[0, 0, 4, 4]], (0, 5)) == ["0"]


def test_a_batch_is_refused():
    with pytest.raises(
        opgraft.ArgumentError, match=r"\(N, h, w\) and \(N, 4\), got \(1, 2, 7, 7\)"
    ):
        opgraft.run_lengths(*pasting.random_inputs((1, 2), (9, 9)))
