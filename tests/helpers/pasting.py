"""Inputs for PasteMasks, and its check against the reference."""

import numpy as np

from tests.operators.paste_masks import reference

TOLERANCE = 2e-5
PRESETS = ("torchvision", "detectron2")

NOT_FINITE = [
    [np.nan, 0, 5, 5],
    [0, 0, 5, np.nan],
    [0, 0, np.inf, 5],
    [0, -np.inf, 5, 5],
    [-np.inf, 0, np.inf, 5],
    [np.inf, 0, -np.inf, 5],
    [-3e38, -3e38, 3e38, 3e38],  # the side overflows
]
# torchvision can paste these into an image of 40 by 50 pixels or more.
ODD_BOXES = [
    [20.1, 15.2, 3.3, 2.4],  # inverted
    [20.1, 2.4, 3.3, 15.2],
    [5.3, 5.3, 5.3, 5.3],
    [0, 0, 0, 0],
    [7.2, 9.1, 7.6, 9.9],  # inside one pixel
    [-9.5, -7.25, -0.9, -0.9],  # truncation takes its end to pixel 0
    [-8, -8, 8, 8],
    [30, 16, 64, 70],
    [0, 0, 50, 40],
    [-300.5, -200.5, 400, 300],
]
FAR_BOXES = [
    [-50, -50, -20, -20],
    [500, 2, 600, 20],
    [2, 500, 20, 600],
    [-1e5, 2.2, 1e5, 20.1],
    [-3e6, 2.2, 4e6, 20.1],
    [-1e9, -2e9, 3e9, 1e9],
    [0, 0, 1e30, 1e30],
    [-1e38, 3.3, 1e38, 9.9],
    [1e38, 3.3, -1e38, 9.9],
    [0.5, 0.5, 0.5, 9],  # no width, on a pixel's centre
    [0, 0, 1e-42, 9],
]


def with_masks(boxes, size, cells=(7, 7), dtype="float32", seed=0):
    """Return the three inputs. Boxes of shape (N, 4) are one image's."""
    boxes = np.array(boxes, np.float32, ndmin=3)
    masks = np.random.default_rng(seed).uniform(0, 1, (*boxes.shape[:2], *cells)).astype(dtype)
    return [masks, boxes, np.array(size)]


def random_inputs(counts, size, seed=0, **masks):
    """The boxes reach a little past the image."""
    corners = np.sort(np.random.default_rng(seed).uniform(-0.1, 1.1, (*counts, 2, 2)), axis=2)
    return with_masks((corners * size[::-1]).reshape(*counts, 4), size, seed=seed, **masks)


def assert_matches(pasted, soft, binarize=None):
    """A binary pixel may go either way only within rounding of the threshold."""
    assert pasted.shape == soft.shape
    assert pasted.dtype == (np.float32 if binarize is None else bool)
    if binarize is None:
        return np.testing.assert_allclose(pasted, soft, rtol=0, atol=TOLERANCE)
    settled = (np.abs(soft - binarize) > TOLERANCE) | (soft == 0)
    np.testing.assert_array_equal(pasted[settled], soft[settled] >= binarize)


def assert_matches_reference(pasted, inputs, preset="torchvision", binarize=None):
    soft = reference.paste_masks(*inputs, whole_pixels=preset == "torchvision")
    assert_matches(pasted, soft, binarize)
