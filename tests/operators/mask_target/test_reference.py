"""The reference itself, against hand-worked values and torchvision's RoIAlign."""

import numpy as np
import pytest

from tests.helpers import cases
from tests.operators.mask_target import reference as mask_reference
from tests.operators.mask_target.reference import PRESETS


def test_a_ramp_gives_the_bin_centres():
    ramp = np.tile(np.arange(10.0), (1, 1, 10, 1))
    one = np.ones((1, 1), int)
    targets, weights = mask_reference.mask_target(
        np.array([[[1.0, 1, 9, 9]]]), ramp, 0 * one, 2 * one, num_classes=3, mask_size=(1, 4)
    )
    np.testing.assert_allclose(targets[0, 0, :, 0], [[2, 4, 6, 8]] * 3)
    assert weights[0, 0, :, 0, 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize("preset", PRESETS)
def test_against_torchvision(preset):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    inputs, settings = cases.make_inputs(batch=1, rois=40, dtype="float32"), PRESETS[preset]
    boxes = inputs["rois"][0].clip(0, [37, 23, 37, 23]) if settings["clip"] else inputs["rois"][0]
    expected = ops.roi_align(
        torch.from_numpy(inputs["gt_masks"][0, :, None]),
        torch.from_numpy(np.column_stack([inputs["matches"][0], boxes])).float(),
        (5, 9),
        sampling_ratio=settings["sample_ratio"],
        aligned=settings["aligned"],
    )
    targets, _ = mask_reference.mask_target(
        **inputs, num_classes=0, mask_size=(5, 9), preset=preset, binarize=None
    )
    np.testing.assert_allclose(targets[0], expected, atol=1e-5)
