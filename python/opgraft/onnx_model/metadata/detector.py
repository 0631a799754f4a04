"""Copies of a detector's example images, kept in its file. On noise it would find nothing."""

import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from opgraft.errors import FileError
from opgraft.operators.base.arrays import Array

KEY = "opgraft.detections"

MaskKind = Literal["soft", "binary", "crops"]


class Detections(BaseModel):
    """Which outputs of a detector are which. Each image has `counts` rows, and then zeros."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1  # the version of this note
    boxes: str = "boxes"  # the name of the output with the boxes
    scores: str = "scores"  # that of the scores, by which the rows are sorted
    labels: str = "labels"  # that of the labels
    counts: str = "counts"  # that of each image's number of detections
    masks: str | None = None  # that of the masks, if there are any
    mask_kind: MaskKind = "soft"  # "soft", "binary" or "crops", as for `Detector`
    mask_size: Annotated[int, Field(ge=1)] = 28  # the side of a mask before it is pasted
    score_threshold: float = 0.0  # the score that a detection must exceed
    class_names: tuple[str, ...] = ()  # a name for each label, where they are known

    @property
    def outputs(self) -> list[str]:
        named = self.boxes, self.scores, self.labels, self.masks, self.counts
        return [name for name in named if name is not None]


def read_detections(metadata: Mapping[str, str], outputs: Collection[str]) -> Detections | None:
    """A model that was cut at other values keeps the note, but is no longer a detector."""
    if KEY not in metadata:
        return None
    try:
        declared = Detections.model_validate_json(metadata[KEY])
    except ValidationError:
        raise FileError(
            "the model's note of its detections is damaged, or from a newer release of opgraft; "
            "upgrade opgraft, or export the model again"
        ) from None
    if declared.masks not in outputs:
        declared = declared.model_copy(update={"masks": None})
    return declared if set(declared.outputs) <= set(outputs) else None


IMAGES_KEY = "opgraft.example_images"

MOST_IMAGES = 4
_LONGEST_SIDE = 1024


def _resized(image: Array, height: int, width: int) -> Array:
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in image)
    return np.array([plane.resize((width, height), Image.Resampling.BILINEAR) for plane in planes])


class _Picture(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    channels: Annotated[int, Field(ge=1)]
    black: FiniteFloat
    white: FiniteFloat
    png: bytes  # in grey, with one channel below the other

    @classmethod
    def of(cls, image: Array) -> "_Picture":
        image = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
        if (shrink := _LONGEST_SIDE / max(image.shape[1:])) < 1:
            image = _resized(image, *(max(round(side * shrink), 1) for side in image.shape[1:]))
        # With these ends, a photograph of 8 bits is stored exactly.
        black, peak = float(image.min(initial=0)), float(image.max(initial=1))
        white = 255.0 if black == 0 and 64 < peak <= 255 else peak
        levels = np.rint((image - black) / (white - black) * 255).astype(np.uint8)
        Image.fromarray(np.concatenate(levels)).save(file := io.BytesIO(), "PNG")
        return cls(channels=len(image), black=black, white=white, png=file.getvalue())

    def values(self) -> Array:
        levels = np.asarray(Image.open(io.BytesIO(self.png), formats=["PNG"]), np.float32)
        shares = levels.reshape(self.channels, -1, levels.shape[1]) / 255
        return np.asarray(shares * (self.white - self.black) + self.black, np.float32)


class _Stored(BaseModel):
    format_version: Literal[1] = 1
    input: str
    pictures: Annotated[list[_Picture], Field(min_length=1, max_length=MOST_IMAGES)]


def describe_images(name: str, images: Iterable[Array]) -> str:
    """Return the metadata's value for the input `name`. Each image is (channels, height, width)."""
    return _Stored(input=name, pictures=list(map(_Picture.of, images))).model_dump_json()


def read_images(metadata: Mapping[str, str]) -> dict[str, list[Array]]:
    """Return the stored images by the name of their input."""
    if IMAGES_KEY not in metadata:
        return {}
    try:
        stored = _Stored.model_validate_json(metadata[IMAGES_KEY])
        return {stored.input: [picture.values() for picture in stored.pictures]}
    except (ValueError, OSError, Image.DecompressionBombError):
        raise FileError(
            "the model's example images are damaged, or from a newer release of opgraft; pass "
            "--inputs, or export the model again"
        ) from None


def as_batch(images: Sequence[Array], shape: Sequence[int], first: int = 0) -> Array:
    """Fill a batch with the images, stretched to its size. Those that come again are mirrored."""
    batch = np.zeros(shape, np.float32)
    for row in range(len(batch) if batch.size else 0):
        turn, index = divmod(first + row, len(images))
        image = _resized(images[index], *shape[2:])
        batch[row] = image[..., ::-1] if turn % 2 else image
    return batch
