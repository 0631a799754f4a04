"""MaskTarget's inputs as lists with one entry per image, which need no padding."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from opgraft.errors import ArgumentError
from opgraft.operators.mask_target.options import INPUT_NAMES

# A tuple, because the torch.compile of PyTorch 2.9 cannot trace `A | B`.
LISTS = (list, tuple)

_RANKS = (2, 3, 1, 1)
_SHAPES = ("(N, 4)", "(M, H, W)", "(N,)", "(N,)")


def by_image(inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Turn the four lists into the four inputs of each image."""
    for name, entries in zip(INPUT_NAMES, inputs, strict=True):
        if not isinstance(entries, LISTS) and not getattr(entries, "ndim", 0):
            raise ArgumentError(f"{name} must have one entry per image, got {entries!r:.80}")
    if any(len(entries) != len(inputs[0]) for entries in inputs):
        counts = ", ".join(f"{n} has {len(e)}" for n, e in zip(INPUT_NAMES, inputs, strict=True))
        raise ArgumentError(f"each list needs one entry per image, but {counts}")
    return list(zip(*inputs, strict=True))


def as_batch(image: Sequence[Any]) -> list[Any]:
    """Give one image's arrays or tensors a batch axis. `[]` stands for none of anything."""
    batch = []
    for name, array, rank, shape in zip(INPUT_NAMES, image, _RANKS, _SHAPES, strict=True):
        if array.ndim == rank:
            batch.append(array[None])
        elif array.ndim == 1 and not math.prod(array.shape):
            batch.append(array.reshape((1, 0, 4) if rank == 2 else (1, 0, 1, 1)))
        else:
            raise ArgumentError(f"{name} must have shape {shape}, got {tuple(array.shape)}")
    return batch


@contextlib.contextmanager
def naming_image(index: int) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"in image {index} of the lists, {error}") from None
