"""PasteMasks: every backend against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx import TensorProto

import opgraft
from tests.helpers import pasting
from tests.helpers.backends import BACKENDS

each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_preset = pytest.mark.parametrize("preset", pasting.PRESETS)
KERNELS = [
    param
    for param in BACKENDS
    if not any(word in param.id for word in ("functions", "inlined", "rtx"))
]


def paste(backend, inputs, preset="torchvision", binarize=None):
    attributes = {"whole_pixels": int(preset == "torchvision")}
    if binarize is not None:
        attributes |= {"output_type": TensorProto.BOOL, "binarize_threshold": float(binarize)}
    return backend.call("PasteMasks", inputs, attributes)[0]


def check(backend, inputs, **options):
    pasting.assert_matches_reference(paste(backend, inputs, **options), inputs, **options)


@each_backend
@settings(max_examples=20)
@given(
    counts=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    size=st.tuples(st.integers(1, 40), st.integers(1, 150)),
    cells=st.tuples(st.integers(1, 30), st.integers(1, 30)),
    dtype=st.sampled_from(["float32", "float16"]),
    preset=st.sampled_from(pasting.PRESETS),
    binarize=st.sampled_from([None, None, 0.5, 0.2]),
    seed=st.integers(0, 999),
)
def test_any_options_types_and_sizes(backend, counts, size, cells, dtype, preset, binarize, seed):
    inputs = pasting.random_inputs(counts, size, seed, cells=cells, dtype=dtype)
    check(backend, inputs, preset=preset, binarize=binarize)


@each_backend
@each_preset
@pytest.mark.parametrize("binarize", [None, 0.4, 0.0])
def test_odd_boxes(backend, preset, binarize):
    inputs = pasting.with_masks(
        pasting.ODD_BOXES + pasting.FAR_BOXES + pasting.NOT_FINITE, (41, 53)
    )
    check(backend, inputs, preset=preset, binarize=binarize)


@each_backend
@settings(max_examples=10)
@given(
    boxes=arrays(
        np.float32,
        (12, 4),
        elements=st.floats(width=32) | st.floats(-20, 60, width=32),
        fill=st.nothing(),
    ),
    preset=st.sampled_from(pasting.PRESETS),
)
def test_any_floats_as_boxes(backend, boxes, preset):
    check(backend, pasting.with_masks(boxes, (19, 45)), preset=preset)


@each_backend
def test_empty_tensors(backend):
    for counts, size in [((0, 2), (4, 5)), ((2, 0), (4, 5)), ((1, 2), (0, 5)), ((1, 2), (4, 0))]:
        for binarize in (None, 0.5):
            check(backend, pasting.random_inputs(counts, size), binarize=binarize)


@each_backend
def test_a_pixel_on_the_threshold_is_true(backend):
    """The box puts one cell on each pixel, so nothing rounds."""
    masks = np.array(
        [[[[0.25, 0.5], [0.75, np.nextafter(np.float32(0.5), np.float32(0))]]]], np.float32
    )
    inputs = [masks, np.array([[[0, 0, 2, 2]]], np.float32), np.array([2, 2])]
    assert paste(backend, inputs, "detectron2", 0.5).tolist() == [[[[False, True], [True, False]]]]


@each_backend
def test_ends_are_truncated_after_a_rounded_product(backend):
    """A fused multiply-add would move an end of each of these boxes by a whole pixel."""
    start, end = np.mgrid[0:40:0.25, 0:60:0.25].astype(np.float32).reshape(2, -1)
    centre, half, growth = (end + start) / 2, (end - start) / 2, np.float32(30 / 28)
    fused = (centre - half * np.float64(growth)).astype(np.float32)
    moved = (np.trunc(fused) != np.trunc(centre - half * growth)) & (end > start + 2)
    assert moved.sum() >= 4
    boxes = np.stack([start, start, end, end], axis=1)[moved][:8]
    check(backend, pasting.with_masks(boxes, (64, 64), cells=(28, 28)))


@pytest.mark.parametrize("backend", KERNELS)
@each_preset
def test_all_kernels_give_the_same_bits(backend, preset):
    """The planes span several CUDA blocks, and no row starts on a vector's boundary."""
    inputs = pasting.random_inputs((1, 3), (301, 171), cells=(28, 28))
    soft = opgraft.paste_masks(*inputs, preset=preset)
    np.testing.assert_array_equal(paste(backend, inputs, preset), soft)
    np.testing.assert_array_equal(paste(backend, inputs, preset, 0.5), soft >= 0.5)


@pytest.mark.parametrize("backend", KERNELS)
def test_a_mask_of_nan_stays_inside_its_box(backend):
    masks, boxes, size = pasting.with_masks([[20, 10, 40, 30]], (50, 90))
    inside = opgraft.paste_masks(np.ones_like(masks), boxes, size) > 0
    pasted = paste(backend, [masks * np.nan, boxes, size])
    assert np.isnan(pasted[inside]).all()
    assert not pasted[..., :17].any() and not pasted[..., 43:].any()


@pytest.mark.parametrize(
    "backend", [p for p in KERNELS if p.id.startswith(("sanitized", "emulated-aarch64"))]
)
@pytest.mark.parametrize(("count", "binarize"), [(5, None), (17, 0.5), (17, 0.0)])
def test_outputs_large_enough_to_bypass_the_cache(backend, count, binarize):
    masks, boxes, size = pasting.random_inputs((1, count), (997, 1003))
    boxes[0, 1:, 3] = boxes[0, 1:, 1] + 40
    boxes[0, -1] = -5, 950, 1010, 1000
    expected = opgraft.paste_masks(masks, boxes, size, binarize=binarize)
    assert expected.nbytes >= 16 << 20
    assert np.array_equal(paste(backend, [masks, boxes, size], binarize=binarize), expected)
