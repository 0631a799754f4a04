"""PyramidRoiAlign's definition in plain float64 NumPy. Slow, and independent of the kernels."""

import math

import numpy as np

from tests.operators.base.sampling import axis_weights
from tools.operator_examples import Example


def attributes(scales, output_size=7, aligned=False, **options):
    """Return the options as a node holds them."""
    defaults = {"sample_ratio": 2, "canonical_size": 224, "canonical_level": 4}
    return (defaults | options) | {
        "scales": np.ravel(scales).tolist(),
        "output_size": np.broadcast_to(output_size, 2).tolist(),
        "aligned": int(aligned),
    }


def level_number(box, canonical_size, canonical_level):
    """Return the level that a finite box asks for. It is a step, so it is taken in float32."""
    x1, y1, x2, y2 = box.astype(np.float32)
    with np.errstate(all="ignore"):
        area = (x2 - x1) * (y2 - y1)
        if not area > 0:
            return -math.inf
        logarithm = np.float32(np.log2(np.float64(np.sqrt(area) / np.float32(canonical_size))))
    return float(np.floor(np.float32(canonical_level) + logarithm + np.float32(1e-6)))


def pyramid_roi_align(features, rois, **keywords):
    """Return float64 (B, N, C, h, w). Takes the options of `opgraft.pyramid_roi_align`."""
    chosen = attributes(**keywords)
    scales, (rows, columns) = chosen["scales"], chosen["output_size"]
    sampling = chosen["sample_ratio"], chosen["aligned"]
    pooled = np.zeros((*rois.shape[:2], features[0].shape[1], rows, columns))
    for image, roi in np.ndindex(rois.shape[:2]):
        box = rois[image, roi].astype(np.float32)
        if not np.isfinite(box).all():
            continue
        number = level_number(box, chosen["canonical_size"], chosen["canonical_level"])
        level = int(np.clip(number + math.log2(scales[0]), 0, len(scales) - 1))
        x1, y1, x2, y2 = box * np.float32(scales[level])
        planes = features[level][image]
        down = axis_weights(y1, y2, rows, planes.shape[1], *sampling)
        across = axis_weights(x1, x2, columns, planes.shape[2], *sampling)
        ys, xs = down.any(0), across.any(0)
        pooled[image, roi] = down[:, ys] @ planes[:, ys][..., xs].astype(float) @ across[:, xs].T
    return pooled


def of_node(inputs, options):
    return [pyramid_roi_align(inputs[1 : 1 + len(options["scales"])], inputs[0], **options)]


def _example(rois, finest, levels, dtype, **attributes):
    batch, channels, height, width = finest
    shapes = [(batch, channels, -(-height >> i), -(-width >> i)) for i in range(levels)]
    return Example(
        {"scales": [0.25 / 2**i for i in range(levels)], **attributes},
        [((batch, rois, 4), "float32"), *((shape, dtype) for shape in shapes)],
    )


EXAMPLES = (
    _example(9, (2, 19, 24, 37), 4, "float32", output_size=[3, 5], canonical_size=28),
    _example(
        5,
        (1, 8, 30, 21),
        2,
        "float16",
        output_size=[2],
        sample_ratio=0,
        aligned=1,
        canonical_size=64,
    ),
)
TYPICAL = _example(1000, (1, 256, 200, 304), 4, "float32")
