"""PyramidRoiAlign on NumPy arrays."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from opgraft.errors import ArgumentError
from opgraft.operators.base import calling
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.record import Description
from opgraft.support.numbers import SEQUENCES, flag, real_number, size_pair, whole_number

DESCRIPTION = Description("PyramidRoiAlign")
MAX_LEVELS = len(DESCRIPTION.inputs) - 1


def as_levels(features: Any) -> list[Any]:
    """Read a sequence of levels, the dict that an FPN returns, or one level by itself."""
    if isinstance(features, Mapping):
        levels = list(features.values())
    else:
        levels = list(features) if isinstance(features, SEQUENCES) else [features]
    if not 1 <= len(levels) <= MAX_LEVELS:
        raise ArgumentError(f"features must be 1 to {MAX_LEVELS} levels, got {len(levels)}")
    return levels


def check_order(shapes: Sequence[Sequence[int]]) -> None:
    """A node cannot insist on this, since a model may leave every level's size free."""
    for number, (finer, coarser) in enumerate(itertools.pairwise(shapes), 1):
        if len(finer) == len(coarser) == 4 and coarser[2] > finer[2] and coarser[3] > finer[3]:
            raise ArgumentError(
                f"the scales do not fit the levels: level {number}, of shape {tuple(coarser)}, is "
                f"larger than the one before, {tuple(finer)}; list the features finest first"
            )


def read_scales(scales: Any) -> list[float]:
    scales = scales.tolist() if hasattr(scales, "tolist") else scales
    return [
        real_number("scales", s) for s in (scales if isinstance(scales, SEQUENCES) else [scales])
    ]


def attributes_of(
    levels: int,
    scales: Any,
    output_size: Any = 7,
    sample_ratio: int = 2,
    aligned: bool = False,
    canonical_size: int = 224,
    canonical_level: int = 4,
) -> dict[str, Any]:
    """Return what a node holds. The core checks the ranges, which torch.compile cannot trace."""
    scales = read_scales(scales)
    if len(scales) != levels:
        raise ArgumentError(
            f"scales must have one entry for each of the {levels} level(s) of features, got "
            f"{len(scales)}; pass only the levels to pool from, each with 1 / its stride"
        )
    return {
        "scales": scales,
        "output_size": list(size_pair("output_size", output_size)),
        "sample_ratio": whole_number("sample_ratio", sample_ratio),
        "aligned": int(flag("aligned", aligned)),
        "canonical_size": whole_number("canonical_size", canonical_size),
        "canonical_level": whole_number("canonical_level", canonical_level),
    }


def pyramid_roi_align(
    features: Sequence[ArrayLike] | Mapping[str, ArrayLike],
    rois: ArrayLike,
    *,
    scales: Sequence[float],
    output_size: int | Sequence[int] = 7,
    sample_ratio: int = 2,
    aligned: bool = False,
    canonical_size: int = 224,
    canonical_level: int = 4,
) -> Array:
    """Pool each box with RoIAlign from the pyramid level that suits its size.

    The defaults give torchvision's `MultiScaleRoIAlign`. Detectron2's pooler is `aligned=True,
    sample_ratio=0`. A box that is not finite gives zeros.

    Args:
        features: 1 to 5 levels (B, C, H, W), finest first, all float32 or all float16. They are
            read in place if they are in C order or channels-last.
        rois: (B, N, 4) boxes as x1, y1, x2, y2 in the image's pixels.
        scales: 1 / stride for each level: powers of two, each half the one before.
        output_size: the number of bins, as an int or (h, w).
        sample_ratio: the samples per bin and axis. At 0 or below, about one per pixel.
        aligned: move each box by half a pixel of its level, and allow sides below one pixel.
        canonical_size: the side of a square box that just reaches `canonical_level`. Each doubling
            goes one level up.
        canonical_level: a level's number, which is -log2 of its scale.

    Returns:
        (B, N, C, h, w), in the features' type.
    """
    levels = list(map(calling.typed_array, DESCRIPTION.inputs[1:], as_levels(features)))
    check_order([level.shape for level in levels])
    attributes = attributes_of(
        len(levels), scales, output_size, sample_ratio, aligned, canonical_size, canonical_level
    )
    return calling.call(DESCRIPTION, [rois, *levels], attributes)[0]
