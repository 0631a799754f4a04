"""Each path of the CUDA MaskTarget, and the boxes at which float32 alone would go wrong."""

import numpy as np
import pytest

from opgraft.operators.mask_target.function import MASK_TYPES
from tests.helpers import cases
from tests.helpers.backends import BACKENDS

ON_CUDA = ("emulated-cuda", "emulated-cuda-reversed", "gpu-torch", "gpu-plugin-host")
pytestmark = pytest.mark.parametrize("backend", [b for b in BACKENDS if b.id in ON_CUDA])


def check(backend, inputs, **options):
    options = {"num_classes": 0} | options
    cases.assert_matches_reference(backend.mask_target(inputs, **options), inputs, **options)


@pytest.mark.parametrize("dtype", MASK_TYPES)
@pytest.mark.parametrize("width", [1100, 1101, 1103, 3])
def test_bins_taller_than_a_warp_and_wider_than_a_strip(backend, dtype, width):
    boxes = [[0, 0, width, 80], [-9.5, -7.25, width + 30.5, 95], [width / 3, 3.3, width - 0.6, 51]]
    for seed in range(3):  # the emulated backends align each input differently
        inputs = cases.with_boxes(np.add(boxes, seed / 64), size=(80, width), dtype=dtype)
        check(backend, inputs, mask_size=(2, 35), sample_ratio=0)


def test_every_value_of_a_byte(backend):
    inputs = cases.with_boxes([[0, 0, 256, 8]], size=(8, 256), masks=1)
    inputs["gt_masks"][...] = np.arange(256)
    targets, _ = backend.mask_target(
        inputs, num_classes=0, mask_size=(1, 256), sample_ratio=0, aligned=True
    )
    np.testing.assert_allclose(targets.ravel(), np.arange(256), rtol=1e-6)


@pytest.mark.parametrize("ratio", [1, 2, 3, 0])
def test_boxes_far_from_the_origin_keep_their_fractions(backend, ratio):
    """At 65,000, float32 is only good to 0.004 of a pixel."""
    boxes = [[65000.3, 0.2, 65031.7, 3.1], [0.1, 0, 65535.4, 3], [-190000.7, 0, 65500.2, 3]]
    inputs = cases.with_boxes(boxes, size=(3, 65536), masks=1, dtype="float32")
    check(backend, inputs, mask_size=(1, 29), sample_ratio=ratio)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [1, 2, 3, 0])
def test_samples_on_the_border_and_one_float_away(backend, ratio, aligned):
    # Seven bins of three pixels. With any ratio, some box has a sample on each border.
    starts = np.arange(-8, 8, 0.25, dtype=np.float32)
    starts = np.concatenate([starts, np.nextafter(starts, 99), np.nextafter(starts, -99)])
    boxes = np.stack([starts, starts[::-1], starts + 21, starts[::-1] + 21], axis=1)
    inputs = cases.with_boxes(boxes, size=(20, 20), masks=1)
    inputs["gt_masks"][...] = 1
    check(backend, inputs, mask_size=7, sample_ratio=ratio, aligned=aligned)


@pytest.mark.parametrize("ratio", [2, 0])
@pytest.mark.parametrize(
    ("num_classes", "mask_size"),
    [(9, 28), (33, (17, 27)), (81, 14), (20, 16), (5000, 1), (1500, (1, 3)), (2, (9, 1000))],
)
def test_dense_outputs_that_span_several_blocks(backend, ratio, num_classes, mask_size):
    for seed in range(2):
        inputs = cases.make_inputs(seed, batch=2, rois=2)
        inputs["cls_targets"][...] = [[1, num_classes], [num_classes // 2, num_classes + 1]]
        check(backend, inputs, num_classes=num_classes, mask_size=mask_size, sample_ratio=ratio)


def test_a_sample_outside_adds_nothing_even_beside_a_nan(backend):
    inputs = cases.with_boxes([[-40, -40, -5, -5]], masks=1, dtype="float32")
    inputs["gt_masks"][...] = np.nan
    for ratio in (2, 0):
        targets, _ = backend.mask_target(inputs, num_classes=0, mask_size=3, sample_ratio=ratio)
        assert not targets.any()
