"""PasteMasks on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from opgraft import _native
from opgraft.errors import ArgumentError, choices
from opgraft.operators.base import arrays, calling
from opgraft.operators.base.arrays import TYPE_CODES, Array
from opgraft.operators.base.record import Description
from opgraft.support.numbers import real_number, scalar, whole_number

DESCRIPTION = Description("PasteMasks")
SOFT, BINARY = TYPE_CODES["float32"], TYPE_CODES["bool"]

_WHOLE_PIXELS = {"torchvision": 1, "detectron2": 0}


def attributes(preset: str, binarize: float | None) -> dict[str, Any]:
    """Return the options as an ONNX node holds them."""
    if not isinstance(preset, str) or preset not in _WHOLE_PIXELS:
        raise ArgumentError(f"unknown preset {preset!r}; {choices(preset, _WHOLE_PIXELS)}")
    chosen = {**DESCRIPTION.defaults, "whole_pixels": _WHOLE_PIXELS[preset]}
    # torch.compile may make a float symbolic, which `scalar` cannot look into.
    if binarize is None or (type(binarize) is not float and isinstance(scalar(binarize), bool)):
        return {**chosen, "output_type": BINARY if binarize else SOFT}
    threshold = real_number("binarize", binarize)
    return {**chosen, "output_type": BINARY, "binarize_threshold": threshold}


def two_sides(size: Any) -> tuple[Any, Any]:
    try:
        height, width = size
    except (TypeError, ValueError):
        raise ArgumentError(f"size must be the image's (height, width), got {size!r}") from None
    return height, width


def _as_inputs(masks: ArrayLike, boxes: ArrayLike, size: Sequence[int] | Array) -> list[Array]:
    sides = [whole_number("size", side) for side in two_sides(size)]
    return list(map(arrays.as_array, DESCRIPTION.input_names, (masks, boxes, sides)))


def paste_masks(
    masks: ArrayLike,
    boxes: ArrayLike,
    size: Sequence[int] | Array,
    *,
    preset: str = "torchvision",
    binarize: float | None = None,
    out: Array | None = None,
) -> Array:
    """Resize each mask to its box, and return it in an empty image of its own, as (B, N, H, W).

    Args:
        masks: (B, N, h, w), such as a mask head's probabilities. float32 and float16 masks in C
            order are read in place, and other numbers are converted to float32.
        boxes: (B, N, 4) as x1, y1, x2, y2 in pixels. One that is not finite gives zeros.
        size: the image's (H, W).
        preset: torchvision, which rounds each box to whole pixels, or detectron2, which does not.
        binarize: a threshold, or True for 0.5. The result is then bool, and true at or above it.
            Without one it is float32.
        out: an array of the result's shape and type to write into.
    """
    node = DESCRIPTION.node(attributes(preset, binarize))
    inputs, outputs = _as_inputs(masks, boxes, size), None if out is None else [out]
    return calling.run(DESCRIPTION, node, inputs, outputs, mostly_zeros=True)[0]


def run_lengths(
    masks: ArrayLike,
    boxes: ArrayLike,
    size: Sequence[int] | Array,
    *,
    preset: str = "torchvision",
    threshold: float = 0.5,
) -> list[str]:
    """Return COCO's compressed `counts` for one image's `masks` (N, h, w) in their `boxes` (N, 4).

    They equal `paste_masks` with `binarize=threshold` and then pycocotools, but no pixel is made.
    `size` and `preset` are as for that function, and `threshold` is its `binarize`.
    """
    node = DESCRIPTION.node(attributes(preset, real_number("threshold", threshold)))
    crops, corners, sides = map(
        calling.readable, DESCRIPTION.inputs, _as_inputs(masks, boxes, size)
    )
    if crops.ndim != 3 or corners.shape != (len(crops), 4):
        raise ArgumentError(
            "`masks` and `boxes` must have the shapes (N, h, w) and (N, 4), "
            f"got {crops.shape} and {corners.shape}"
        )
    given = calling.layouts([crops[None], corners[None], sides])
    return _native.run_lengths(node, given, calling.limit())
