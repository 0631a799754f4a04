"""Brings photographs into the form and the sizes that a detector takes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from opgraft.errors import ArgumentError
from opgraft.inputs.images.decoding import COLOURS, read_photograph, resized, with_channels
from opgraft.inputs.samples import Feed, InputSource, Signature
from opgraft.onnx_model.metadata import versioned
from opgraft.onnx_model.metadata.detector import KEY, Detections, ImageInput, read_images
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base.arrays import Array

_MOST_FRAMES = 4  # as many as a file can store
_LONGEST_VARIED_SIDE = 1024
_SAMPLES = "coffee.jpg", "astronaut.jpg", "cat.jpg", "cameraman.jpg"


def sample_photographs() -> list[Array]:
    """Return RGB photographs of COCO's objects. samples/CREDITS.md names their authors."""
    return [read_photograph(Path(__file__).with_name("samples") / name) for name in _SAMPLES]


def first_frames(form: ImageInput, batches: Iterable[Array]) -> list[Array]:
    """Return the first few images of these inputs, as RGB from 0 to 255."""
    frames = (frame for batch in batches for frame in form.to_rgb(batch))
    return list(itertools.islice(frames, _MOST_FRAMES))


class DetectorInput:
    """A detector's input for images. Sizes are (batch, height, width), whatever its layout is."""

    def __init__(self, model: Signature, form: ImageInput) -> None:
        self.form, self.limits = form, model.limits
        self._spec = next(spec for spec in model.inputs if spec.name == form.name)
        self._axes = 0, *form.size_axes
        declared = self._spec.shape or (None,) * 4
        channels = declared[3 if form.channels_last else 1]
        self._channels = channels if isinstance(channels, int) else 3
        fixed = [n if isinstance(n, int) else np.nan for n in declared]
        ranges = [profile.get(form.name) for profile in getattr(model, "profiles", ())]
        ends = [(r.min, r.max) for r in ranges if r] or [(fixed, fixed)]
        self._bounds = [
            (np.fmax(self.size_of(low), 1), np.fmin(self.size_of(high), np.inf))
            for low, high in ends
        ]

    def size_of(self, shape: Sequence[float]) -> Array:
        return np.take(shape, self._axes)

    def nearest_size(self, batch: int, height: int, width: int) -> Shape:
        """Return the nearest size that the model's shape, its profiles and its limits allow."""
        wanted, candidates = np.array([batch, height, width]), []
        for low, high in self._bounds:
            shrink = min(1, *(high[1:] / wanted[1:]))
            shape = np.full(4, self._channels)
            shape[list(self._axes)] = np.clip(np.rint(wanted * [1, shrink, shrink]), low, high)
            allowed = self.limits.nearest({self.form.name: shape.tolist()})
            candidates.append(self.size_of(allowed[self.form.name]))
        return tuple(min(candidates, key=lambda size: np.abs(size - wanted).sum()).tolist())

    def from_photograph(self, pixels: Array) -> Array:
        """Give uint8 RGB pixels the channels that the model takes."""
        if self._channels not in COLOURS:
            raise ArgumentError(
                f"the detector takes {self._channels} channels, which a photograph does not have; "
                "run it on arrays of your own"
            )
        return with_channels(pixels, self._channels, [])

    def feed(self, frames: Array) -> Feed:
        """`frames` are (batch, height, width, channels), from 0 to 255."""
        return {self.form.name: self.form.from_rgb(frames).astype(self._spec.dtype, copy=False)}


class DetectorImages:
    """An `InputSource` of images, since a detector finds nothing in generated values."""

    def __init__(self, target: DetectorInput, images: Sequence[Array], label: str) -> None:
        self._target, self._images, self.label = target, images, label

    def _batch(self, size: Sequence[int], first: int) -> Feed:
        """Stretch the images to one size. One that is used again is mirrored."""
        batch, height, width = size
        frames = np.zeros((*size, self._images[0].shape[2]), self._images[0].dtype)
        for row in range(batch if frames.size else 0):
            turn, index = divmod(first + row, len(self._images))
            image = resized(self._images[index], height, width)
            frames[row] = image[:, ::-1] if turn % 2 else image
        return self._target.feed(frames)

    def samples(self) -> Iterator[tuple[str, Feed]]:
        for number, image in enumerate(self._images):
            size = self._target.nearest_size(1, *image.shape[:2])
            yield f"{self.label}, {number + 1} of {len(self._images)}", self._batch(size, number)

    def variations(self) -> Iterator[tuple[str, Feed]]:
        own = self._images[0].shape[:2]
        long = min(max(own), _LONGEST_VARIED_SIDE) * 7 // 8 + 1
        short = long * 2 // 3 + 1
        seen = {self._target.nearest_size(1, *own)}
        for number, wanted in enumerate([(2, short, long), (1, long * 9 // 7, short)]):
            if (size := self._target.nearest_size(*wanted)) not in seen:
                seen.add(size)
                label = "{}, a batch of {} at {}x{}".format(self.label, *size)
                yield label, self._batch(size, number)

    def fill(self, shapes: Mapping[str, Shape], attempt: int = 0) -> Feed:
        return self._batch(self._target.size_of(shapes[self._target.form.name]).tolist(), attempt)


def input_source(
    model: Signature,
    metadata: Mapping[str, str],
    given: Iterable[tuple[str, Feed]] | None = None,
    form: ImageInput | None = None,
) -> InputSource | None:
    """Use the first given images, or else those in the file, or else the sample photographs.

    Returns None unless `form` or the metadata says that the model takes images.
    """
    record = versioned.read(Detections, metadata, KEY, "the detector's record", "export it again")
    if not (form := form or (record.input if record else None)):
        return None
    target = DetectorInput(model, form)
    batches = (np.asarray(feed[form.name], np.float32) for _, feed in given or ())
    if images := first_frames(form, batches):
        return DetectorImages(target, images, "given inputs")
    if stored := read_images(metadata).get(form.name):
        images = [np.moveaxis(image, 0, 2) * 255 for image in stored]
        return DetectorImages(target, images, "example images")
    images = [target.from_photograph(pixels) for pixels in sample_photographs()]
    return DetectorImages(target, images, "sample photographs")
