"""FixedNms for PyTorch."""

import math

import torch
from torch import Tensor

from opgraft.operators.base.torch_dispatch import fx_call, script_as_operator
from opgraft.operators.base.torch_kernels import as_float32, check_tensors, define_from
from opgraft.operators.fixed_nms.function import DESCRIPTION, nms_options

_operator = define_from("fixed_nms", DESCRIPTION)
_NARROW_GROUPS = (torch.bool, torch.uint8, torch.int8, torch.int16)


def fixed_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor,
    *,
    iou_threshold: float,
    max_outputs: int,
    score_threshold: float = -math.inf,
) -> tuple[Tensor, Tensor]:
    """Return int64 (indices, counts), of shapes (B, max_outputs) and (B,). See `opgraft.fixed_nms`.

    Neither shape depends on the data, so a CUDA call never waits for the device.
    """
    inputs = boxes, scores, groups
    options = nms_options(iou_threshold, max_outputs, score_threshold)
    if not all(isinstance(value, Tensor) for value in inputs):
        if (traced := fx_call(fixed_nms, inputs, options)) is not None:
            return traced[0], traced[1]
        check_tensors(DESCRIPTION.input_names, inputs)
    groups = groups.int() if groups.dtype in _NARROW_GROUPS else groups
    indices, counts = _operator([as_float32(boxes), as_float32(scores), groups], **options)
    return indices, counts


# A schema cannot spell infinity. A keyword that has its default here never reaches Python.
_SIGNATURE = (
    "(Tensor boxes, Tensor scores, Tensor groups, *, float iou_threshold, int max_outputs, "
    "float score_threshold=-1e300) -> (Tensor, Tensor)"
)
script_as_operator(fixed_nms, {"batch": _SIGNATURE})
