"""PasteMasks for PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgraft.operators.base.torch_dispatch import fx_call
from opgraft.operators.base.torch_kernels import as_float32, check_tensors, define_from
from opgraft.operators.paste_masks.function import DESCRIPTION, attributes, two_sides
from opgraft.support.numbers import whole_number

_paste = define_from("paste_masks", DESCRIPTION, mostly_zeros=True)


def _side(value: Any) -> Any:
    """Reading a dynamic size would fix it. Each tracer shows one as another type."""
    traced = isinstance(value, Tensor) and torch._C._is_tracing()
    return value if traced or type(value) in (int, torch.SymInt) else whole_number("size", value)


def paste_masks(
    masks: Tensor,
    boxes: Tensor,
    size: Sequence[int],
    *,
    preset: str = "torchvision",
    binarize: float | None = None,
) -> Tensor:
    """Resize each mask to its box, and return it in an empty image of its own, as (B, N, H, W).

    The arguments are those of `opgraft.paste_masks`. A `size` such as `images.shape[-2:]` stays
    dynamic in an export and under `torch.compile`. A CUDA call never waits for the device. There is
    no gradient, and asking for one is an error.
    """
    if type(masks) is not Tensor or type(boxes) is not Tensor:
        keywords = {"preset": preset, "binarize": binarize}
        traced: Tensor | None = fx_call(paste_masks, (masks, boxes, size), keywords)
        if traced is not None:
            return traced
        check_tensors(DESCRIPTION.input_names, (masks, boxes))
    masks, boxes = as_float32(masks, torch.float16), as_float32(boxes, torch.bool)
    sides = [_side(side) for side in two_sides(size)]
    pasted: Tensor = _paste([masks, boxes, sides], **attributes(preset, binarize))[0]
    return pasted
