"""PyramidRoiAlign for PyTorch."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opgraft.operators.base.torch_dispatch import fx_call
from opgraft.operators.base.torch_kernels import as_float32, check_tensors, define_from
from opgraft.operators.pyramid_roi_align import function
from opgraft.operators.pyramid_roi_align.function import DESCRIPTION

_pool = define_from("pyramid_roi_align", DESCRIPTION)


def pyramid_roi_align(
    features: Sequence[Tensor] | Mapping[str, Tensor],
    rois: Tensor,
    *,
    scales: Sequence[float],
    output_size: int | Sequence[int] = 7,
    sample_ratio: int = 2,
    aligned: bool = False,
    canonical_size: int = 224,
    canonical_level: int = 4,
) -> Tensor:
    """Return a contiguous (B, N, C, h, w) in the features' type. See `opgraft.pyramid_roi_align`.

    Channels-last features are read in place, and are the quickest on a GPU. Boxes of any real type
    are taken as float32. Under autocast, levels in bfloat16 or in mixed types are pooled in
    float32, and the result has the first one's type.

    It is for inference: asking for a gradient is an error.
    """
    keywords = {
        "scales": scales,
        "output_size": output_size,
        "sample_ratio": sample_ratio,
        "aligned": aligned,
        "canonical_size": canonical_size,
        "canonical_level": canonical_level,
    }
    if not isinstance(rois, Tensor):
        traced: Tensor | None = fx_call(pyramid_roi_align, (features, rois), keywords)
        if traced is not None:
            return traced
    levels = function.as_levels(features)
    check_tensors(DESCRIPTION.input_names, (rois, *levels))
    # Comparing traced sizes would tie the traced program to the answer.
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # type: ignore[attr-defined]
        function.check_order([level.shape for level in levels])
    attributes = function.attributes_of(len(levels), **keywords)  # type: ignore[arg-type]
    dtype = levels[0].dtype
    unreadable = dtype == torch.bfloat16 or any(level.dtype != dtype for level in levels)
    if unreadable and torch.is_autocast_enabled(rois.device.type):
        levels = [level.float() for level in levels]
    pooled: Tensor = _pool([as_float32(rois, torch.bool), *levels], **attributes)[0]
    return pooled if pooled.dtype == dtype else pooled.to(dtype)


def multiscale_roi_align(
    levels: Sequence[Tensor],
    boxes: Tensor,
    scales: Sequence[float],
    output_size: Sequence[int],
    sample_ratio: int,
    canonical_size: int,
    canonical_level: int,
) -> Tensor:
    """Return (B * N, C, h, w) as torchvision's MultiScaleRoIAlign does, for any pyramid."""
    first, last = (round(-math.log2(scale)) for scale in (scales[0], scales[-1]))
    # It counts levels by their scales, so it never reads the second of two that have one scale.
    scales = list(scales[: last - first + 1])
    levels = levels[: len(scales)]

    def crops(some: Sequence[Tensor], their_scales: list[float]) -> Tensor:
        return pyramid_roi_align(
            some,
            boxes,
            scales=their_scales,
            output_size=tuple(output_size),
            sample_ratio=sample_ratio,
            canonical_size=canonical_size,
            canonical_level=canonical_level,
        ).flatten(0, 1)

    has_no_gap = scales == [2.0**-level for level in range(first, last + 1)]
    if has_no_gap and len(levels) < len(DESCRIPTION.inputs):
        return crops(levels, scales)
    # A pyramid with gaps, or a very tall one: each box takes its crop from those of every level.
    sides = (boxes[..., 2:] - boxes[..., :2]).flatten(0, 1)
    size = (sides[:, 0] * sides[:, 1]).sqrt() / canonical_size
    chosen = (canonical_level + size.log2() + 1e-6).floor().clamp(first, last) - first
    parts = [
        crops([level], [scale]).masked_fill((chosen != index)[:, None, None, None], 0)
        for index, (level, scale) in enumerate(zip(levels, scales, strict=True))
    ]
    return sum(parts[1:], parts[0])
