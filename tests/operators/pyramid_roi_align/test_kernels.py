"""Every backend against PyramidRoiAlign's reference."""

import numpy as np
import pytest
from hypothesis import given, settings

from tests.helpers import pyramids
from tests.helpers.backends import BACKENDS, Onnx
from tests.helpers.pyramids import SCALES
from tests.operators.pyramid_roi_align import reference

each_backend = pytest.mark.parametrize("backend", BACKENDS)
# Graphs and engines hold every tensor in C order.
each_kernel = pytest.mark.parametrize(
    "backend", [p for p in BACKENDS if getattr(p.values[0], "backend", "plugin") != "plugin"]
)


def any_case(test):
    return settings(max_examples=16)(given(case=pyramids.cases())(test))


ODD_BOXES = [
    [np.nan, 0, 5, 5],
    [0, 0, np.inf, 5],
    [np.inf, 0, 5, 5],
    [-np.inf, 0, 5, np.inf],
    [80.1, 60.2, 13.3, 9.4],  # inverted twice, so that its area is positive
    [80.1, 9.4, 13.3, 60.2],
    [21.3, 21.3, 21.3, 21.3],
    [-200, -200, -80, -80],
    [-4e5, 9.2, 4e5, 9.2001],  # long, but on the finest level
    [-3e6, 2.2, 4e6, 80.1],
    [-1e9, -1e9, 1.1e9, 1.1e9],
    [0, 0, 1e30, 1e30],  # the area overflows
    [-3e38, 3.3, 3e38, 3.3],  # and here it is not a number
    [3e38, 0, -3e38, 9],
    [-6, -6, 6, 6],  # samples exactly on -1
    [138, 86, 150, 98],  # and on the size
]


def node_inputs(levels, rois):
    """A node always takes five levels."""
    return [rois, *levels, *levels[-1:] * (5 - len(levels))]


def pool(backend, levels, rois, **options):
    inputs = node_inputs(levels, rois)
    return backend.call("PyramidRoiAlign", inputs, reference.attributes(**options))[0]


def check(backend, levels, rois, **options):
    slack = pyramids.STANDARD_FORM_SLACK * isinstance(backend, Onnx)
    pooled = pool(backend, levels, rois, **options)
    pyramids.assert_matches_reference(pooled, levels, rois, slack, **options)


@each_backend
@any_case
def test_any_options_types_and_sizes(backend, case):
    check(backend, case[0], case[1], **case[2])


@each_backend
@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (0, False), (0, True), (3, True)])
def test_odd_boxes(backend, ratio, aligned):
    levels = pyramids.make_levels(np.random.default_rng(0), (1, 2, 24, 37))
    options = {"output_size": 3, "sample_ratio": ratio, "aligned": aligned, "canonical_size": 56}
    check(backend, levels, np.float32([ODD_BOXES]), scales=SCALES, **options)


@each_backend
def test_boxes_on_level_boundaries(backend):
    scales, rois = [1 / 16, 1 / 32, 1 / 64, 1 / 128], pyramids.boundary_rois(100)
    levels = pyramids.numbered_levels(scales=scales)
    options = {"scales": scales, "output_size": 1, "canonical_size": 100, "canonical_level": 6}
    check(backend, levels, rois, **options)


@each_backend
@pytest.mark.parametrize("ratio", [2, 0])
def test_an_infinite_pixel_spoils_only_the_boxes_that_read_it(backend, ratio):
    level = np.ones((1, 2, 16, 16), np.float32)
    level[..., 0, 0] = level[..., -1, -1] = np.inf
    rois = np.float32([[[4, 4, 12, 12], [np.nan] * 4, [-9, -9, -3, -3], [20, 20, 30, 30]]])
    pooled = pool(backend, [level], rois, scales=[1], output_size=2, sample_ratio=ratio)
    np.testing.assert_allclose(pooled.reshape(4, -1).T, np.tile([1, 0, 0, 0], (8, 1)), atol=1e-6)


@each_backend
@pytest.mark.parametrize("ratio", [2, 0])
@pytest.mark.parametrize(("batch", "count", "channels"), [(0, 3, 2), (2, 0, 2), (1, 3, 0)])
def test_nothing_to_pool(backend, batch, count, channels, ratio):
    levels = pyramids.make_levels(np.random.default_rng(0), (batch, channels, 8, 8), 2)
    rois = np.ones((batch, count, 4), np.float32)
    check(backend, levels, rois, scales=SCALES[:2], sample_ratio=ratio)


@each_kernel
@pytest.mark.parametrize("ratio", [2, 0])
def test_any_bits_are_safe_as_a_box(backend, ratio):
    rng = np.random.default_rng(ratio)
    bits = rng.integers(0, 2**32, (1, 80, 4), np.uint32).view(np.float32)
    rois = np.where(rng.random(bits.shape) < 0.5, bits, np.float32(rng.uniform(-9, 60, bits.shape)))
    levels = [np.ones((1, 2, 12 >> i, 9 >> i), np.float32) for i in range(4)]
    pooled = pool(backend, levels, rois, scales=SCALES, sample_ratio=ratio, aligned=ratio == 0)
    assert pooled.min() == 0 and 0.99 < pooled.max() < 1.0001


def pool_in_layout(backend, levels, rois, variant, offsets=(0, 0), **options):
    """With "mixed", every other level is channels-last."""
    inputs = node_inputs(levels, rois)
    for i in range(1, len(inputs), 2 if variant == "mixed" else 1):
        inputs[i] = inputs[i].transpose(0, 2, 3, 1).reshape(inputs[i].shape)
    held = reference.attributes(**options)
    output = (*rois.shape[:2], levels[0].shape[1], *held["output_size"]), levels[0].dtype
    return backend.server().ask(
        "PyramidRoiAlign", backend.backend, held, inputs, [output], offsets, variant
    )[0]


@each_kernel
@pytest.mark.parametrize("variant", ["channels-last", "mixed"])
@any_case
def test_channels_last_levels(backend, variant, case):
    levels, rois, options = case
    offsets = int(rois.view(np.uint32).sum() % 3 == 0), rois.size % 3
    pooled = pool_in_layout(backend, levels, rois, variant, offsets, **options)
    pyramids.assert_matches_reference(pooled, levels, rois, **options)


@each_kernel
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_many_channels_in_place(backend, dtype):
    rng = np.random.default_rng(0)
    levels = pyramids.make_levels(rng, (2, 152, 9, 11), 2, dtype)
    rois, options = (
        pyramids.make_rois(rng, 2, 3, (36, 44)),
        {"scales": SCALES[:2], "canonical_size": 20},
    )
    pooled = pool_in_layout(backend, levels, rois, "channels-last", **options)
    pyramids.assert_matches_reference(pooled, levels, rois, **options)


@pytest.mark.parametrize("backend", [p for p in BACKENDS if "plugin" in p.id])
@pytest.mark.parametrize("channels", [8, 152])
def test_the_plugin_reads_tensorrts_channels_last_format(backend, channels):
    rng = np.random.default_rng(0)
    levels = pyramids.make_levels(rng, (2, channels, 9, 11), 2, "float16")
    rois = pyramids.make_rois(rng, 2, 3, (36, 44))
    options = {"scales": SCALES[:2], "canonical_size": 20}
    pooled = pool_in_layout(backend, levels, rois, "channels-last", **options)
    pyramids.assert_matches_reference(pooled, levels, rois, **options)


@each_kernel
def test_float16_results_are_rounded_once(backend):
    # Each result is the mean of two neighbouring numbers, and so a tie.
    bits = np.arange(0, 0x7BFF, 97, dtype=np.uint16)
    pairs = np.stack([bits, bits + 1], 1).view(np.float16)
    level = np.concatenate([pairs, -pairs])[None, :, None]
    rois, options = (
        np.float32([[[0, -0.5, 1, 0.5]]]),
        {"scales": [1], "output_size": 1, "sample_ratio": 1},
    )
    expected = reference.pyramid_roi_align([level], rois, **options).astype(np.float16)
    np.testing.assert_array_equal(pool(backend, [level], rois, **options), expected)
