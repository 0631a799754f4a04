"""Makes inputs of other sizes out of the example's values, so that they stay plausible."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def _is_blank(tensor: Tensor) -> bool:
    return not tensor.numel() or bool((tensor == tensor.flatten()[0]).all())


def _resize(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    if not tensor.numel():
        return tensor.new_zeros(shape)
    # Whole numbers among floats are masks, labels or counts.
    measured = tensor.is_floating_point() and bool((tensor != tensor.round()).any())
    result = tensor
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if new != old:
            result = result.index_select(axis, torch.arange(new, device=tensor.device) % old)
        if new > old and measured:
            # Exact repeats would hide a file that drops them from a maximum or a mean.
            gains = 0.75 + 0.5 * torch.rand(new - old, generator=generator, device="cpu")
            added = result.narrow(axis, old, new - old).movedim(axis, -1)
            added.mul_(gains.to(tensor))
            if bool(tensor.isfinite().all()):
                added.clamp_(tensor.min(), tensor.max())
    return result


def resized(tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Iterator[list[Tensor]]:
    """Yield inputs of these shapes, the closest to the example first."""
    generator = torch.Generator().manual_seed(0)
    pairs = list(zip(tensors, shapes, strict=True))
    made = [_resize(tensor, shape, generator) for tensor, shape in pairs]
    # An example of zeros or ones gives the same result on most branches.
    if all(map(_is_blank, tensors)):
        yield [
            torch.rand(t.shape, generator=generator, device="cpu").to(t)
            if t.is_floating_point()
            else t
            for t in made
        ]
    yield made
    # Lengths and indices have to shrink with what they point into.
    shrunk = [
        new for t, shape in pairs for old, new in zip(t.shape, shape, strict=True) if new < old
    ]
    counts = [t.dtype in (torch.int32, torch.int64) for t in made]
    if shrunk and any(counts):
        for most in (min(shrunk), max(min(shrunk) - 1, 0)):
            yield [t.clamp(max=most) if count else t for t, count in zip(made, counts, strict=True)]
