"""Inputs for PyramidRoiAlign, and the check against its reference."""

import numpy as np
from hypothesis import strategies as st

from tests.operators.pyramid_roi_align import reference

SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
# For features up to 1. Float16 adds its rounding of the result.
TOLERANCES = {"float32": 2e-5, "float16": 2e-5 + 2**-12}
# Positions in float32 are this much coarser than the kernels'.
STANDARD_FORM_SLACK = 8e-5


def make_levels(rng, finest=(2, 5, 24, 37), levels=4, dtype="float32"):
    batch, channels, height, width = finest
    return [
        rng.uniform(-1, 1, (batch, channels, -(-height >> i), -(-width >> i))).astype(dtype)
        for i in range(levels)
    ]


def make_rois(rng, batch, count, image, spill=0.1):
    """Boxes of all sizes, whose centres may lie outside an image of this height and width."""
    centres = rng.uniform(-spill, 1 + spill, (batch, count, 2)) * image[::-1]
    halves = 2 ** (rng.uniform(-6, 0, (batch, count, 1)) + rng.uniform(-1, 0, centres.shape))
    halves *= image[::-1]
    return np.concatenate([centres - halves, centres + halves], 2).astype(np.float32)


def boundary_rois(size=224, steps=24):
    """Boxes at the origin whose sides cross each level's boundary, one float32 at a time."""
    sides = np.float32([size / 2, size, size * 2, size * 4])
    near = (sides.view(np.int32)[:, None] + np.arange(-steps, 3, dtype=np.int32)).view(np.float32)
    pairs = [(near, near), (near, sides[:, None]), (near * np.float32(3), near / np.float32(3))]
    ends = np.concatenate([np.stack(np.broadcast_arrays(*p), -1).reshape(-1, 2) for p in pairs])
    return np.concatenate([np.zeros_like(ends), ends], 1)[None]


def numbered_levels(image=(1024, 1024), scales=SCALES):
    """Each level holds its own place in the list, so that a result shows which one was read."""
    return [
        np.full((1, 1, int(image[0] * scale), int(image[1] * scale)), i, np.float32)
        for i, scale in enumerate(scales)
    ]


def channels_last(level):
    return np.ascontiguousarray(level.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@st.composite
def cases(draw):
    # Drawn through a seed, so that even the first examples are spread over all of the options.
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def pick(*values):
        return values[rng.integers(len(values))]

    finest = pick(1, 2), pick(1, 3, 8, 16, 21, 72), pick(1, 2, 9, 40), pick(1, 3, 17, 50)
    levels, stride = pick(1, 2, 4, 5), pick(1, 4, 8)
    image = np.array(finest[2:]) * stride
    rois = make_rois(rng, finest[0], pick(1, 4), image, pick(0, 0.3))
    if pick(0, 0, 1):
        rois = rois.round()
    if pick(0, 0, 0, 1):
        rois = rng.permuted(rois, axis=2)
    options = {
        "scales": [1 / (stride << i) for i in range(levels)],
        "output_size": (pick(1, 2, 7, 17), pick(1, 3, 7, 18)),
        "sample_ratio": pick(-1, 0, 1, 2, 2, 3, 9),
        "aligned": pick(False, True),
        "canonical_size": int(max(image.max() // pick(2, 8), 1)),
        "canonical_level": pick(2, 4),
    }
    return make_levels(rng, finest, levels, pick("float32", "float16")), rois, options


def assert_matches_reference(pooled, levels, rois, slack=0, **options):
    expected, dtype = reference.pyramid_roi_align(levels, rois, **options), levels[0].dtype
    assert (pooled.shape, pooled.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(pooled.astype(float), expected, 0, TOLERANCES[dtype.name] + slack)
