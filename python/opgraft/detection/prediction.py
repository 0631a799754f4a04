"""`opgraft.Prediction`: what a detector found in one image."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from opgraft.detection import drawing
from opgraft.detection.frames import Frame, as_pixels
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.onnx_model.metadata.detector import Detections
from opgraft.operators.base.arrays import Array
from opgraft.operators.paste_masks.function import paste_masks, run_lengths, two_sides
from opgraft.support.numbers import real_number, whole_number

MASK_THRESHOLD = 0.5


def check_min_score(min_score: float) -> float:
    if not 0 <= (value := real_number("min_score", min_score)) <= 1:
        raise ArgumentError(f"`min_score` must be from 0 to 1, got {min_score}")
    return value


def _guess_record(outputs: Mapping[str, Any], size: tuple[int, int]) -> Detections:
    """Work out from the outputs' usual names and their shapes what a file's record would say."""
    roles = {role: role for role in ("masks", "keypoints", "keypoints_scores") if role in outputs}
    record = Detections.model_validate(roles)
    if not record.masks:
        return record
    masks = np.asarray(outputs[record.masks])
    if masks.dtype != bool and masks.shape[2:] == size == (record.mask_size,) * 2:
        raise ArgumentError(
            "the image has the size of a mask crop, so it is unknown whether the masks are "
            "pasted; pass `detections`, the attribute of that name of the loaded model"
        )
    are_crops = masks.dtype != bool and masks.shape[2:] != size and len(set(masks.shape[2:])) == 1
    return record.model_copy(update={"mask_kind": "crops" if are_crops else "soft"})


@dataclass(frozen=True, eq=False)
class Prediction:
    """The objects found in one image or frame, in falling score. `len` counts them."""

    source: Path | None  # the file, or None for an image in memory
    frame: int | None  # its number in a video or an animation, from 0
    size: tuple[int, int]  # the image's height and width
    boxes: Array  # (n, 4) as x1, y1, x2, y2 in pixels
    scores: Array  # (n,) from 0 to 1
    labels: Array  # (n,) the number of each object's class
    names: list[str]  # each object's class name, or its label as text
    keypoints: Array | None = None  # (n, k, 3) as x, y, visibility
    keypoints_scores: Array | None = None  # (n, k), the score of each keypoint
    # Either float crops, or bool masks that the model has pasted.
    _masks: Array | None = field(default=None, repr=False)
    _mask_boxes: Array | None = field(default=None, repr=False)  # `boxes` before any clipping
    _original: Frame | None = field(default=None, repr=False)

    @classmethod
    def from_outputs(
        cls,
        outputs: Mapping[str, Any],
        size: Sequence[int],
        detections: Detections | None = None,
        *,
        index: int = 0,
        min_score: float = 0.5,
        class_names: Sequence[str] = (),
    ) -> "Prediction":
        """Make a prediction from a detector's outputs, such as those of a Triton server.

        Args:
            outputs: arrays by name.
            size: the image's (height, width).
            detections: a loaded model's `detections`, if the outputs have unusual names.
            index: the image's place in the batch.
            min_score: the lowest score to keep.
            class_names: a name for each label from 0.
        """
        height, width = (whole_number("size", side) for side in two_sides(size))
        record = detections or _guess_record(outputs, (height, width))
        if missing := [name for name in record.outputs if name not in outputs]:
            raise ArgumentError(f"`outputs` lacks {missing[0]!r}; pass all of a detector's outputs")
        counts = np.ravel(outputs[record.counts])  # Triton sends them as (batch, 1)
        if not 0 <= index < len(counts):
            raise ArgumentError(f"`index` is {index}, but the batch has {len(counts)} images")

        def real_rows(name: str) -> Array:
            return np.asarray(outputs[name])[index, : counts[index]]

        scores = real_rows(record.scores).astype(np.float32)
        if not (np.isfinite(scores).all() and np.isfinite(real_rows(record.boxes)).all()):
            raise OpgraftError(
                "the model gave a score or a box that is NaN or infinite; check it on this image "
                "with `opgraft verify`"
            )
        order = np.argsort(-scores, kind="stable")
        rows = order[scores[order] >= check_min_score(min_score)]

        def kept(name: str | None) -> Any:
            return None if name is None else real_rows(name)[rows].astype(np.float32)

        if record.masks and record.mask_kind != "crops":
            masks = _binary(real_rows(record.masks), rows, (height, width))
        else:
            masks = kept(record.masks)
        labels = real_rows(record.labels)[rows].astype(np.int64)
        known = dict(enumerate(class_names if len(class_names) else record.class_names))
        return cls(
            source=None,
            frame=None,
            size=(height, width),
            boxes=kept(record.boxes),
            scores=scores[rows],
            labels=labels,
            names=[known.get(label) or str(label) for label in labels.tolist()],
            keypoints=kept(record.keypoints),
            keypoints_scores=kept(record.keypoints_scores),
            _masks=masks,
            _mask_boxes=kept(record.boxes),
        )

    def __len__(self) -> int:
        return len(self.scores)

    def _pasted(self, rows: slice) -> Array:
        assert self._masks is not None and self._mask_boxes is not None
        if self._masks.dtype == bool:
            return self._masks[rows]
        crops, boxes = self._masks[None, rows], self._mask_boxes[None, rows]
        return np.asarray(paste_masks(crops, boxes, self.size, binarize=MASK_THRESHOLD)[0])

    @functools.cached_property
    def masks(self) -> Array | None:
        """Bool (n, height, width), pasted when first read. None if the model has no masks."""
        return None if self._masks is None else self._pasted(slice(None))

    def rle(self) -> list[dict[str, Any]] | None:
        """Return each mask as COCO's run lengths, ready for JSON. None if there are no masks."""
        if self._masks is None:
            return None
        if self._masks.dtype == bool:
            columns_first = (np.asfortranarray(mask, np.uint8) for mask in self._masks)
            counts = [coco_masks.encode(mask)["counts"].decode() for mask in columns_first]
        else:
            counts = run_lengths(self._masks, np.asarray(self._mask_boxes), self.size)
        return [{"size": list(self.size), "counts": text} for text in counts]

    def draw(self, image: Any = None) -> Image.Image:
        """Return a copy of the image with the objects drawn on it.

        Args:
            image: a path, a PIL image or a uint8 RGB array. Needed only after `from_outputs`.
        """
        frame = self._original if image is None else Frame(as_pixels(image))
        if frame is None or frame.size != self.size:
            raise ArgumentError(f"pass the `image`, whose height and width are {self.size}")
        picture = Image.fromarray(frame.pixels)
        if self._masks is not None:
            # One at a time, since 100 masks of a large photograph take a gigabyte.
            for row in range(len(self)):
                drawing.draw_mask(picture, self._pasted(slice(row, row + 1))[0], row)
        drawing.draw_boxes(picture, self.boxes, self.names, self.labels, self.scores)
        if self.keypoints is not None:
            drawing.draw_keypoints(picture, self.keypoints)
        return picture


def _binary(pasted: Array, rows: Array, size: tuple[int, int]) -> Array:
    if pasted.shape[1:] != size:
        raise ArgumentError(
            f"`size` is {size}, but the masks are {pasted.shape[1:]}; pass (height, width)"
        )
    masks = np.empty((len(rows), *size), bool)
    for mask, row in zip(masks, rows, strict=True):
        np.greater_equal(pasted[row], MASK_THRESHOLD, out=mask)
    return masks
