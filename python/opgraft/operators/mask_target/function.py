"""MaskTarget on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from opgraft.errors import ArgumentError
from opgraft.operators.mask_target.options import (
    DESCRIPTION,
    INPUT_NAMES,
    MASK_TYPES,
    MaskTargetOptions,
)
from opgraft.ops import arrays, calling
from opgraft.ops.arrays import Array

# For each input, the types that are read in place. Any other is converted to the last.
_READ_IN_PLACE = [tuple(map(np.dtype, rule.types)) for rule in DESCRIPTION.inputs]


def _convert(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype:
        return arrays.dense(array)
    if name == "gt_masks" and not arrays.is_real(array.dtype):
        raise ArgumentError(f"gt_masks must be {' or '.join(MASK_TYPES)}, got {array.dtype}")
    if name != "rois":
        return arrays.convert(name, array, dtype)
    if not arrays.is_real(array.dtype) or array.dtype == bool:
        raise ArgumentError(f"rois must be float32 or other numbers, got {array.dtype}")
    # A box too large for float32 becomes infinite, and is then treated as any such box is.
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def mask_target(
    rois: ArrayLike,
    gt_masks: ArrayLike,
    matches: ArrayLike,
    cls_targets: ArrayLike,
    *,
    num_classes: int,
    mask_size: int | Sequence[int] = 28,
    preset: str = "gluoncv",
    check: bool = True,
    out: Sequence[Array] | None = None,
    **options: Any,
) -> tuple[Array, Array]:
    """Crop each RoI's matched mask with RoIAlign, and return (targets, weights).

    Args:
        rois: (B, N, 4) boxes as x1, y1, x2, y2 in pixels.
        gt_masks: (B, M, H, W). Dense uint8, bool, float16 and float32 masks are read in place.
        matches: (B, N) indices into M. A negative one reads mask 0.
        cls_targets: (B, N) class labels.
        num_classes: C, or 0 for the compact form with one channel.
        mask_size: the crop's size, as an int or (h, w).
        preset: gluoncv, mxnet, torchvision, detectron2 or mmdet.
        check: refuse a match of M or more and a box that is not finite, which otherwise give zeros.
        out: two float32 arrays of shape (B, N, C, h, w) to write into.
        **options: sample_ratio, aligned, clip, binarize and first_class override the preset.
    """
    native = MaskTargetOptions.read(
        num_classes=num_classes, mask_size=mask_size, preset=preset, **options
    ).native()
    given = list(map(arrays.as_array, INPUT_NAMES, (rois, gt_masks, matches, cls_targets)))
    dtypes = [
        array.dtype if array.dtype in direct else direct[-1]
        for array, direct in zip(given, _READ_IN_PLACE, strict=True)
    ]
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise ArgumentError(
            "out must be a pair (targets, weights) of float32 arrays of shape (B, N, C, h, w), "
            f"got {type(out).__name__}"
        )
    # Shapes first, so that a refusal costs no copy.
    shapes = [(arrays.DTYPE_CODES[d], a.shape, 0) for d, a in zip(dtypes, given, strict=True)]
    outputs, workspace = calling.plan(DESCRIPTION, native, shapes, out)
    inputs = list(map(_convert, INPUT_NAMES, given, dtypes))
    avoiding = None if out is None else inputs
    calling.run(
        native, calling.layouts(inputs), outputs, workspace, avoiding=avoiding, check=bool(check)
    )
    return outputs[0], outputs[1]
