"""MaskTarget on NumPy arrays."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from opgraft import _native
from opgraft.errors import ArgumentError, choices
from opgraft.operators.base import arrays, calling
from opgraft.operators.base.arrays import TYPE_CODES, Array
from opgraft.operators.base.record import Description
from opgraft.support.numbers import SEQUENCES, flag, real_number, scalar, size_pair, whole_number

DESCRIPTION = Description("MaskTarget")
INPUT_NAMES, OUTPUT_NAMES = DESCRIPTION.input_names, DESCRIPTION.output_names
MASK_TYPES = DESCRIPTION.inputs[1].types

# sample_ratio, aligned, clip, binarize and first_class.
_PRESETS = {
    "gluoncv": (2, False, False, None, 1),
    "mxnet": (2, False, False, None, 0),
    "torchvision": (0, False, False, None, 0),
    "detectron2": (0, True, False, 0.5, 0),
    "mmdet": (0, True, True, 0.5, 0),
}


def _threshold(name: str, value: object) -> float | None:
    if value is None or isinstance(scalar(value), bool):
        return 0.5 if value else None
    return real_number(name, value)


@dataclass(frozen=True)
class MaskTargetOptions:
    """Every option of one MaskTarget, with its preset applied.

    A new one is a field at the end, whose default comes from `DESCRIPTION.defaults`.
    """

    num_classes: int
    mask_size: tuple[int, int]
    sample_ratio: int
    aligned: bool
    clip: bool
    binarize: float | None
    first_class: int

    @classmethod
    def resolve(cls, **keywords: Any) -> Self:
        """Apply the preset to the keywords of `opgraft.mask_target`, and check the result."""
        resolved = cls.read(**keywords)
        resolved.native()
        return resolved

    @classmethod
    def read(
        cls, *, num_classes: int, mask_size: Any = 28, preset: str = "gluoncv", **options: Any
    ) -> Self:
        """Like `resolve` without the core's range checks, which torch.compile cannot trace."""
        if not isinstance(preset, str) or preset not in _PRESETS:
            raise ArgumentError(f"unknown preset {preset!r}; {choices(preset, _PRESETS)}")
        for name in options:
            if name not in OPTION_NAMES:
                known = ("num_classes", "mask_size", "preset", *OPTION_NAMES)
                raise ArgumentError(f"unknown option {name!r}; {choices(name, known)}")
        chosen = dict(zip(OPTION_NAMES, _PRESETS[preset], strict=False), **options)
        return cls(
            whole_number("num_classes", num_classes),
            size_pair("mask_size", mask_size),
            **{name: read(name, chosen[name]) for name, read in _READERS.items() if name in chosen},
        )

    @property
    def channels(self) -> int:
        return max(self.num_classes, 1)

    def attributes(self) -> dict[str, Any]:
        """Return the options as an ONNX node holds them."""
        plain = {n: int(v) if isinstance(v, bool) else v for n, v in vars(self).items()}
        plain |= {"mask_size": list(self.mask_size), "binarize": int(self.binarize is not None)}
        if self.binarize is not None:
            plain["binarize_threshold"] = self.binarize
        return DESCRIPTION.defaults | plain

    @functools.lru_cache(maxsize=256)  # noqa: B019, since equal options should share a node
    def native(self) -> _native.Node:
        return DESCRIPTION.node(self.attributes())


_READER_OF: dict[Any, Callable[[str, object], Any]] = {
    int: whole_number,
    bool: flag,
    float: real_number,
    float | None: _threshold,
}
_READERS = {field.name: _READER_OF[field.type] for field in fields(MaskTargetOptions)[2:]}
OPTION_NAMES = tuple(_READERS)

_RANKS = (2, 3, 1, 1)
_SHAPES = ("(N, 4)", "(M, H, W)", "(N,)", "(N,)")


def by_image(inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Turn the four lists into the four inputs of each image."""
    for name, entries in zip(INPUT_NAMES, inputs, strict=True):
        if not isinstance(entries, SEQUENCES) and not getattr(entries, "ndim", 0):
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


def _as_arrays(given: Sequence[Any]) -> list[Array]:
    try:
        return list(map(arrays.as_array, INPUT_NAMES, given))
    except ArgumentError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ArgumentError(
            f"{error} For images of different sizes, give rois and gt_masks both as lists"
        ) from None


def _are_per_image(rois: Any, gt_masks: Sequence[Any]) -> bool:
    """Plain lists of numbers, nested evenly, are one array to NumPy and so a batch."""
    if not isinstance(rois, SEQUENCES):
        return False
    if not gt_masks or not all(isinstance(masks, SEQUENCES) for masks in gt_masks):
        return True
    try:
        return np.ndim(rois) != 3 or np.ndim(gt_masks) != 4
    except ValueError:
        return True


def _of_images(
    node: _native.Node, given: Sequence[Any], check: bool, out: Sequence[Array] | None
) -> list[Array]:
    batches = []
    for index, image in enumerate(by_image(given)):
        with naming_image(index):
            batches.append(as_batch(list(map(arrays.as_array, INPUT_NAMES, image))))
    ends = np.cumsum([0, *(batch[0].shape[1] for batch in batches)]).tolist()
    # The outputs are those of one image with all of the boxes.
    real, indices = TYPE_CODES["float32"], (TYPE_CODES["int64"], (1, ends[-1]), 0)
    whole = (real, (1, ends[-1], 4), 0), (real, (1, 1, 1, 1), 0), indices, indices
    planned = [(code, shape[1:]) for code, shape in node.plan(whole, out is None)[0]]
    if out is None:
        outputs = calling.new_outputs(DESCRIPTION, planned)
    else:
        outputs = calling.checked_outputs(out, planned)
        # One image's results must not change the next one's inputs.
        batches = [[a.copy() if arrays.overlaps(a, out) else a for a in batch] for batch in batches]
    for index, batch in enumerate(batches):
        with naming_image(index):
            rows = [output[None, ends[index] : ends[index + 1]] for output in outputs]
            calling.run(DESCRIPTION, node, batch, rows, check=check)
    return outputs


def mask_target(
    rois: ArrayLike | Sequence[ArrayLike],
    gt_masks: ArrayLike | Sequence[ArrayLike],
    matches: ArrayLike | Sequence[ArrayLike],
    cls_targets: ArrayLike | Sequence[ArrayLike],
    *,
    num_classes: int,
    mask_size: int | Sequence[int] = 28,
    preset: str = "gluoncv",
    check: bool = True,
    out: Sequence[Array] | None = None,
    **options: Any,
) -> tuple[Array, Array]:
    """Crop each box's matched mask with RoIAlign, and return float32 (targets, weights).

    Both are (B, N, C, h, w). The weights are 1 in the channel of the box's class, and 0 elsewhere.

    The four inputs may instead be lists with one entry per image, each of its own size and number
    of boxes. The results are then concatenated, as (all boxes, C, h, w).

    Args:
        rois: (B, N, 4) boxes as x1, y1, x2, y2 in pixels.
        gt_masks: (B, M, H, W). uint8, bool, float16 and float32 masks in C order are not copied.
        matches: (B, N) indices into M. A negative one reads mask 0.
        cls_targets: (B, N) class labels.
        num_classes: C, for a channel per class (the dense form), or 0 for one (the compact form).
        mask_size: the crop's size, as an int or (h, w).
        preset: gluoncv, mxnet, torchvision, detectron2 or mmdet.
        check: refuse a match of M or more and a box that is not finite, which otherwise give zeros.
        out: two float32 arrays of the results' shape to write into.
        **options: sample_ratio, aligned, clip, binarize and first_class override the preset.
    """
    node = MaskTargetOptions.read(
        num_classes=num_classes, mask_size=mask_size, preset=preset, **options
    ).native()
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise ArgumentError(
            "out must be a pair (targets, weights) of float32 arrays of shape (B, N, C, h, w), "
            f"got {type(out).__name__}"
        )
    given = rois, gt_masks, matches, cls_targets
    if isinstance(gt_masks, SEQUENCES) and _are_per_image(rois, gt_masks):
        targets, weights = _of_images(node, given, bool(check), out)
    else:
        targets, weights = calling.run(DESCRIPTION, node, _as_arrays(given), out, check=bool(check))
    return targets, weights
