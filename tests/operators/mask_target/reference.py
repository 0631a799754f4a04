"""MaskTarget's definition in plain float64 NumPy. Slow, and independent of the kernels."""

from types import SimpleNamespace

import numpy as np

from tests.operators.base import sampling
from tools.operator_examples import Example

_OPTIONS = ("sample_ratio", "aligned", "clip", "binarize", "first_class")
PRESETS = {
    "gluoncv": dict(zip(_OPTIONS, (2, False, False, None, 1), strict=True)),
    "mxnet": dict(zip(_OPTIONS, (2, False, False, None, 0), strict=True)),
    "torchvision": dict(zip(_OPTIONS, (0, False, False, None, 0), strict=True)),
    "detectron2": dict(zip(_OPTIONS, (0, True, False, 0.5, 0), strict=True)),
    "mmdet": dict(zip(_OPTIONS, (0, True, True, 0.5, 0), strict=True)),
}


def resolve(preset="gluoncv", mask_size=28, **options):
    chosen = SimpleNamespace(**PRESETS[preset] | options)
    chosen.mask_size = np.broadcast_to(mask_size, 2).tolist()
    if isinstance(chosen.binarize, bool):
        chosen.binarize = 0.5 if chosen.binarize else None
    return chosen


def axis_weights(low, high, bins, size, options):
    """Return the (bins, size) matrix that averages and interpolates along one axis."""
    if options.clip:
        low, high = np.clip([low, high], 0, size)
    return sampling.axis_weights(low, high, bins, size, options.sample_ratio, options.aligned)


def mask_target(rois, gt_masks, matches, cls_targets, **keywords):
    """Return float64 (targets, weights). Takes the options of `opgraft.mask_target`."""
    options = resolve(**keywords)
    (rows, columns), (instances, height, width) = options.mask_size, gt_masks.shape[1:]
    targets = np.zeros((*matches.shape, max(options.num_classes, 1), rows, columns))
    weights = np.zeros_like(targets)
    for image, roi in np.ndindex(matches.shape):
        x1, y1, x2, y2 = box = rois[image, roi].astype(np.float32)
        match = max(int(matches[image, roi]), 0)
        if match >= instances or not np.isfinite(box).all():
            continue
        crop = (
            axis_weights(y1, y2, rows, height, options)
            @ gt_masks[image, match].astype(np.float64)
            @ axis_weights(x1, x2, columns, width, options).T
        )
        targets[image, roi] = (
            crop if options.binarize is None else crop >= np.float32(options.binarize)
        )
        channel = int(cls_targets[image, roi]) - options.first_class
        if options.num_classes == 0:
            weights[image, roi] = channel >= 0
        elif 0 <= channel < options.num_classes:
            weights[image, roi, channel] = 1
    return targets, weights


def of_node(inputs, options):
    binarize = options["binarize_threshold"] if options["binarize"] else None
    return mask_target(*inputs, **options | {"binarize": binarize})


def _example(rois, masks, mask_type, index, **attributes):
    indices = (masks[0], rois), index
    return Example(
        attributes, [((masks[0], rois, 4), "float32"), (masks, mask_type), indices, indices]
    )


EXAMPLES = (
    _example(5, (2, 3, 23, 37), "uint8", "int64", num_classes=3, mask_size=[4, 6]),
    _example(
        3,
        (1, 2, 60, 200),
        "float16",
        "int32",
        num_classes=0,
        mask_size=[7],
        sample_ratio=0,
        aligned=1,
    ),
)
TYPICAL = _example(128, (2, 17, 800, 1216), "uint8", "int64", num_classes=80)
