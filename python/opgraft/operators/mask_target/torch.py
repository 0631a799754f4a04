"""MaskTarget for PyTorch: the function, the module and torchvision's drop-in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opgraft.errors import ArgumentError
from opgraft.operators.mask_target import torch_operators as operators
from opgraft.operators.mask_target.options import (
    INPUT_NAMES,
    MASK_TYPES,
    OUTPUT_NAMES,
    MaskTargetOptions,
)
from opgraft.ops.numbers import whole_number
from opgraft.torch.dispatch import is_direct
from opgraft.torch.kernels import check_tensors

_MASK_DTYPES = tuple(getattr(torch, name) for name in MASK_TYPES)
_TORCHVISION = MaskTargetOptions.read(num_classes=0, preset="torchvision")
_TORCHVISION_SAMPLING = operators.with_check(operators.flat_options(_TORCHVISION), True)[3:]


def _apply(
    rois: Tensor,
    gt_masks: Tensor,
    matches: Tensor,
    cls_targets: Tensor,
    options: Sequence[Any],
    check: bool,
) -> tuple[Tensor, Tensor]:
    check_tensors(INPUT_NAMES, (rois, gt_masks, matches, cls_targets))
    # Under autocast, boxes and masks arrive in whichever float type their last layer ran in.
    if rois.dtype != torch.float32 and rois.is_floating_point():
        rois = rois.float()
    if gt_masks.dtype not in _MASK_DTYPES and gt_masks.is_floating_point():
        gt_masks = gt_masks.float()
    outputs: tuple[Tensor, Tensor] = operators.call(
        rois, gt_masks, matches, cls_targets, *operators.with_check(options, check)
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
    return _apply(
        rois, gt_masks, matches, cls_targets, operators.flat_options(resolved), bool(check)
    )


def project_masks_on_boxes(gt_masks: Tensor, boxes: Tensor, matched_idxs: Tensor, M: int) -> Tensor:
    """A drop-in for the function of this name in `torchvision.models.detection.roi_heads`.

    Takes one image's masks (instances, H, W), boxes (N, 4) and indices (N,), and returns (N, M, M)
    in the boxes' type.
    """
    check_tensors(("gt_masks", "boxes", "matched_idxs"), (gt_masks, boxes, matched_idxs))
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
        crops = operators.crops_of_one_image(rois, masks, matches, options)
    else:
        inputs = [tensor.unsqueeze(0) for tensor in (rois, masks, matches, matches)]
        crops = operators.mask_crops(*inputs, *options).squeeze((0, 2))
    return crops if crops.dtype == boxes.dtype else crops.to(boxes.dtype)


class MaskTarget(nn.Module):
    """`opgraft.torch.mask_target` with its options fixed, and checked now."""

    opgraft_output_names = OUTPUT_NAMES

    def __init__(self, *, num_classes: int, check: bool = False, **options: Any) -> None:
        super().__init__()
        self.options = MaskTargetOptions.resolve(num_classes=num_classes, **options)
        self.check = bool(check)

    def forward(
        self, rois: Tensor, gt_masks: Tensor, matches: Tensor, cls_targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        options = operators.flat_options(self.options)
        return _apply(rois, gt_masks, matches, cls_targets, options, self.check)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self.options).items())
