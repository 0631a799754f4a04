"""PasteMasks written plainly, in float64, to judge the kernels and the standard form by."""

import numpy as np
from onnx import TensorProto

from tools.operator_examples import Example


def _weights(ends, cells, pixels, growth):
    """Return how much each cell gives to each pixel along one axis, as (pixels, cells)."""
    start, stop = ends
    if growth is None:
        side, border = stop - start, 0
    else:
        # In float32 even here, since truncation is a step.
        centre, half = (stop + start) / np.float32(2), (stop - start) / np.float32(2) * growth
        start, stop = np.trunc(centre - half), np.trunc(centre + half)
        side, border = max(stop - start + np.float32(1), np.float32(0)), 1
    if not np.isfinite(side) or side == 0:
        return np.zeros((pixels, cells))
    across = (np.arange(pixels) + 0.5 - float(start)) / float(side)
    positions = across * (cells + 2 * border) - 0.5 - border
    return np.asarray(np.maximum(1 - np.abs(positions[:, None] - np.arange(cells)), 0))


def paste_masks(masks, boxes, size, *, whole_pixels):
    """Return the soft masks."""
    (height, width), (rows, columns) = size, masks.shape[2:]
    # torchvision takes the width's ratio for both axes.
    growth = np.float32((columns + 2) / columns) if whole_pixels else None
    pasted = np.empty((*masks.shape[:2], height, width))
    with np.errstate(over="ignore", invalid="ignore"):
        for index in np.ndindex(masks.shape[:2]):
            box = boxes[index].astype(np.float32)
            down = _weights(box[1::2], rows, height, growth)
            across = _weights(box[0::2], columns, width, growth)
            pasted[index] = down @ masks[index].astype(np.float64) @ across.T
    return pasted


def of_node(inputs, options):
    soft = paste_masks(*inputs, whole_pixels=options["whole_pixels"])
    threshold = np.float32(options["binarize_threshold"])
    return [soft >= threshold if options["output_type"] == TensorProto.BOOL else soft]


def _example(masks, mask_type, size, **attributes):
    return Example(attributes, [(masks, mask_type), ((*masks[:2], 4), "float32"), size])


EXAMPLES = (
    _example((2, 3, 7, 7), "float32", [53, 71]),
    _example((1, 4, 5, 9), "float16", [64, 48], whole_pixels=0, output_type=TensorProto.BOOL),
)
TYPICAL = _example((1, 100, 28, 28), "float32", [480, 640])
