"""The operators as functions on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgraft.errors import ArgumentError
from opgraft.ops.masks import INPUT_NAMES, MASK_TYPES
from opgraft.ops.options import MaskTargetOptions, real_number, whole_number
from opgraft.torch import kernels, library
from opgraft.torch.dispatch import is_direct

_MASK_DTYPES = tuple(getattr(torch, name) for name in MASK_TYPES)
_TORCHVISION_SAMPLING = library.flat_options(
    MaskTargetOptions.read(num_classes=0, preset="torchvision")
)[3:]


def _check_tensors(names: Sequence[str], values: Sequence[object]) -> None:
    for position, value in enumerate(values):
        if not isinstance(value, Tensor):
            raise ArgumentError(
                f"{names[position]} must be a torch.Tensor, got {type(value).__name__}; use "
                "torch.as_tensor, or opgraft's NumPy function"
            )


def apply_mask_target(
    rois: Tensor,
    gt_masks: Tensor,
    matches: Tensor,
    cls_targets: Tensor,
    options: Sequence[Any],
    check: bool,
) -> tuple[Tensor, Tensor]:
    _check_tensors(INPUT_NAMES, (rois, gt_masks, matches, cls_targets))
    # Under autocast, boxes and masks arrive in whichever float type their last layer ran in.
    if rois.dtype != torch.float32 and rois.is_floating_point():
        rois = rois.float()
    if gt_masks.dtype not in _MASK_DTYPES and gt_masks.is_floating_point():
        gt_masks = gt_masks.float()
    outputs: tuple[Tensor, Tensor] = library.call_mask_target(
        rois, gt_masks, matches, cls_targets, *options, check
    )
    return outputs


def mask_target(
    rois: Tensor,
    gt_masks: Tensor,
    matches: Tensor,
    cls_targets: Tensor,
    *,
    num_classes: int,
    mask_size: int | Sequence[int] = 28,
    preset: str = "gluoncv",
    check: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Return float32 (targets, weights), which carry no gradient. See `opgraft.mask_target`.

    A match of M or more, or a box that is not finite, gives zeros. With `check` it raises instead,
    on the CPU only: a CUDA call never waits for the device.
    """
    resolved = MaskTargetOptions.read(
        num_classes=num_classes, mask_size=mask_size, preset=preset, **options
    )
    return apply_mask_target(
        rois, gt_masks, matches, cls_targets, library.flat_options(resolved), bool(check)
    )


def thresholded_relu(x: Tensor, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    """Return `x` where it is above `threshold`, and `value` elsewhere, NaN included."""
    if type(x) is not Tensor:
        _check_tensors(("x",), (x,))
    if type(threshold) is not float or type(value) is not float:
        threshold, value = real_number("threshold", threshold), real_number("value", value)
    y: Tensor = library.call_thresholded_relu(x, threshold, value)
    return y


def project_masks_on_boxes(gt_masks: Tensor, boxes: Tensor, matched_idxs: Tensor, M: int) -> Tensor:
    """A drop-in for the function of this name in `torchvision.models.detection.roi_heads`.

    Takes one image's masks (instances, H, W), boxes (N, 4) and indices (N,), and returns (N, M, M)
    in the boxes' type.
    """
    _check_tensors(("gt_masks", "boxes", "matched_idxs"), (gt_masks, boxes, matched_idxs))
    if gt_masks.ndim != 3 or boxes.ndim != 2 or matched_idxs.ndim != 1:
        shapes = ", ".join(str(tuple(t.shape)) for t in (gt_masks, boxes, matched_idxs))
        raise ArgumentError(
            "gt_masks, boxes and matched_idxs must have the shapes (instances, H, W), (N, 4) and "
            f"(N,), got {shapes}"
        )
    # torchvision casts whatever it is given, so this does too.
    masks = gt_masks if gt_masks.dtype in _MASK_DTYPES else gt_masks.float()
    rois = boxes.float() if boxes.is_floating_point() else boxes
    matches, size = matched_idxs.long(), whole_number("M", M)
    options = 0, size, size, *_TORCHVISION_SAMPLING
    if is_direct((rois, masks, matches)):
        crops = kernels.crops_of_one_image(rois, masks, matches, options)
    else:
        inputs = [tensor.unsqueeze(0) for tensor in (rois, masks, matches, matches)]
        crops = library.mask_crops(*inputs, *options, True).squeeze((0, 2))
    return crops if crops.dtype == boxes.dtype else crops.to(boxes.dtype)
