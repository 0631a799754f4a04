"""What a detector's file says about itself: its input, its outputs and its example images."""

import io
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat

from opgraft.errors import ArgumentError, FileError
from opgraft.onnx_model.metadata import versioned
from opgraft.operators.base.arrays import Array

KEY = "opgraft.detections"
IMAGES_KEY = "opgraft.example_images"
MOST_IMAGES = 4
_LONGEST_SIDE = 1024
_EXPORT_AGAIN = "export the model again"

MaskKind = Literal["soft", "binary", "crops"]


class ImageInput(BaseModel, frozen=True):
    """How a detector takes its images."""

    name: str = "images"  # the input's name
    dtype: Literal["float32", "uint8"] = "float32"  # its type
    channels_last: bool = False  # (B, H, W, 3), and not (B, 3, H, W)
    white: Literal[1, 255] = 1  # the value of a white pixel
    bgr: bool = False  # whether blue comes first

    @property
    def size_axes(self) -> tuple[int, int]:
        """The axes of the height and the width."""
        return (1, 2) if self.channels_last else (2, 3)

    def from_rgb(self, frames: Array) -> Array:
        """Turn RGB frames (B, H, W, 3), from 0 to 255, into this input."""
        frames = frames[..., ::-1] if self.bgr else frames
        frames = frames if self.channels_last else frames.transpose(0, 3, 1, 2)
        if self.dtype == "uint8" and frames.dtype != np.uint8:
            frames = np.rint(frames).clip(0, 255)
        if self.white == 1:
            return np.asarray(np.divide(frames, 255, dtype=np.float32, order="C"))
        return np.ascontiguousarray(frames, self.dtype)

    def to_rgb(self, batch: Array) -> Array:
        """Undo `from_rgb`. Floats are not rounded."""
        frames = batch if self.channels_last else batch.transpose(0, 2, 3, 1)
        frames = frames[..., ::-1] if self.bgr else frames
        return frames * 255 if self.white == 1 else frames


FLOAT_INPUT = ImageInput()
UINT8_INPUT = ImageInput(dtype="uint8", channels_last=True, white=255)


class Detections(BaseModel, frozen=True):
    """Which outputs of a detector are which. Each image has `counts` rows, and then zeros."""

    # The defaults are what every file of version 1 means.
    format_version: Literal[1, 2] = 2  # the version of this record
    input: ImageInput | None = FLOAT_INPUT  # None if a module around it changes the images
    boxes: str = "boxes"  # the name of the output with the boxes
    scores: str = "scores"  # that of the scores, by which the rows are sorted
    labels: str = "labels"  # that of the labels
    counts: str = "counts"  # that of each image's number of detections
    masks: str | None = None  # that of the masks, if any
    keypoints: str | None = None  # that of the keypoints (B, K, k, 3), if any
    keypoints_scores: str | None = None  # that of their scores (B, K, k)
    mask_kind: MaskKind = "soft"  # "soft", "binary" or "crops", as for `Detector`
    mask_size: Annotated[int, Field(ge=1)] = 28  # the side of a mask before it is pasted
    score_threshold: float = 0.0  # the score that a detection must exceed
    class_names: tuple[str, ...] = ()  # a name for each label from 0, if known
    classes: int | None = None  # the number of labels from 0, if known
    background: bool = True  # whether label 0 is the background

    @property
    def outputs(self) -> list[str]:
        optional = self.masks, self.keypoints, self.keypoints_scores
        return [self.boxes, self.scores, self.labels, *filter(None, optional), self.counts]

    def check_pixels(self, inputs: Mapping[str, object]) -> None:
        """Refuse integer pixels where white is 1. The detector would find nonsense in them.

        Args:
            inputs: arrays by name.
        """
        if self.input and self.input.white == 1 and isinstance(inputs, Mapping):
            dtype = str(getattr(inputs.get(self.input.name), "dtype", ""))
            if "int" in dtype:
                raise ArgumentError(
                    f"input {self.input.name!r} takes floats from 0 to 1, got {dtype} pixels; "
                    "divide them by 255, or use `opgraft.predict`, which takes photographs"
                )


def read_detections(metadata: Mapping[str, str], outputs: Collection[str]) -> Detections | None:
    """A model that was cut at other values keeps the record, but is no longer a detector."""
    record = versioned.read(Detections, metadata, KEY, "the detector's record", _EXPORT_AGAIN)
    if record is None:
        return None
    optional = "masks", "keypoints", "keypoints_scores"
    missing = {role: None for role in optional if getattr(record, role) not in outputs}
    record = record.model_copy(update=missing)
    return record if set(record.outputs) <= set(outputs) else None


class _Picture(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    channels: Annotated[int, Field(ge=1)]
    black: FiniteFloat
    white: FiniteFloat
    png: bytes  # in grey, with one channel below the other

    @classmethod
    def of(cls, image: Array) -> "_Picture":
        image = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
        if (shrink := _LONGEST_SIDE / max(image.shape[1:])) < 1:
            height, width = (max(round(side * shrink), 1) for side in image.shape[1:])
            planes = map(Image.fromarray, image)
            image = np.array([p.resize((width, height), Image.Resampling.BILINEAR) for p in planes])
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
    """Return the metadata's value for the input `name`. Each image is (channels, height, width).

    The images of a uint8 input are stored in the same way, as floats from 0 to 1.
    """
    return _Stored(input=name, pictures=list(map(_Picture.of, images))).model_dump_json()


def read_images(metadata: Mapping[str, str]) -> dict[str, list[Array]]:
    """Return the stored images by the name of their input."""
    what, remedy = "the copy of the example images", f"pass `inputs`, or {_EXPORT_AGAIN}"
    if (stored := versioned.read(_Stored, metadata, IMAGES_KEY, what, remedy)) is None:
        return {}
    try:
        return {stored.input: [picture.values() for picture in stored.pictures]}
    except (ValueError, OSError, Image.DecompressionBombError):
        raise FileError(f"{what} is damaged; {remedy}") from None
