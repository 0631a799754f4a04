"""`opgraft.predict`: runs a detector on a stream of frames."""

import contextlib
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opgraft.detection.frames import FailedSource, Frame, Sources, read_ahead, read_frames
from opgraft.detection.inputs import DetectorInput
from opgraft.detection.prediction import Prediction, check_min_score
from opgraft.errors import ArgumentError, OpgraftError, OpgraftWarning, about, reworded
from opgraft.inputs.images.decoding import resized
from opgraft.inputs.samples import Feed
from opgraft.runtime.loader import load
from opgraft.runtime.model import Model
from opgraft.support import files
from opgraft.support.numbers import flag


def load_detector(path: files.PathLike, min_score: float, **options: Any) -> Model:
    return load(path, **options)


def _for_prediction(model: Model, min_score: float) -> Model:
    return model


class Predictor:
    """Turns frames into predictions. `model` is a `Model`, or behaves like one."""

    def __init__(self, model: Any, min_score: float) -> None:
        self.record = record = model.detections
        if record is None:
            raise ArgumentError(
                "the model is not a detector that opgraft made; export one, as with `opgraft "
                "export torchvision:NAME`, or use `opgraft run` for other models"
            )
        if record.input is None or len(model.input_names) > 1:
            raise ArgumentError(
                "the module around this detector takes more than images, or changes them in an "
                "unknown way; run it on arrays of your own, and read its outputs with "
                "Prediction.from_outputs"
            )
        self._model, self._min_score = model, min_score
        self._input = DetectorInput(model, record.input)
        self._has_warned = False
        self.seconds = 0.0  # that the model took for the last frame

    def _prepare(self, frame: Frame) -> tuple[Feed, tuple[int, int], tuple[int, int]]:
        """Return the feed, its size, and the size of the part that the frame fills."""
        pixels, size = self._input.from_photograph(frame.pixels), frame.pixels.shape[:2]
        batch, height, width = self._input.nearest_size(1, *size)
        if (batch, height, width) == (1, *size):
            return self._input.feed(pixels[None]), size, size
        scale = min(height / size[0], width / size[1])
        filled = max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
        frames = np.zeros((batch, height, width, pixels.shape[2]), np.uint8)
        frames[:, : filled[0], : filled[1]] = resized(pixels, *filled)
        return self._input.feed(frames), (height, width), filled

    def _warn_of_resizing(self, size: tuple[int, ...], taken: tuple[int, int]) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the model does not take {size[0]}x{size[1]}, so such images are resized in "
                f"proportion and padded to {taken[0]}x{taken[1]}; the results are in their own "
                "pixels",
                OpgraftWarning,
                stacklevel=1,
            )

    def predict(self, frame: Frame) -> Prediction:
        feed, taken, filled = self._prepare(frame)
        start = time.perf_counter()
        outputs = self._model.run(feed)
        self.seconds = time.perf_counter() - start
        found = Prediction.from_outputs(outputs, taken, self.record, min_score=self._min_score)
        if taken != (size := frame.pixels.shape[:2]):
            self._warn_of_resizing(size, taken)
            found = _scaled_back(found, filled, size)
        return replace(found, source=frame.source, frame=frame.number, _pixels=frame.pixels)

    def stream(
        self, frames: Iterator[Frame | FailedSource]
    ) -> Iterator[tuple[Frame, Prediction] | FailedSource]:
        """Decode the next frame while the model runs. A file that fails does not stop the rest."""
        failed = None
        for frame in read_ahead(frames):
            if isinstance(frame, FailedSource):
                yield frame
            elif frame.source is None or frame.source != failed:
                try:
                    found = self.predict(frame)
                except OpgraftError as error:
                    if (failed := frame.source) is None:
                        raise
                    yield FailedSource(failed, reworded(error, about(failed, error)))
                else:
                    yield frame, found


def _scaled_back(found: Prediction, filled: tuple[int, int], size: tuple[int, int]) -> Prediction:
    """Move a prediction from the resized and padded image to the original one."""
    factors = np.array([size[1] / filled[1], size[0] / filled[0]], np.float32)
    boxes, masks, keypoints = found.boxes * np.tile(factors, 2), found._masks, found.keypoints
    if masks is not None and masks.dtype == bool:
        parts, masks = masks[:, : filled[0], : filled[1]], np.empty((len(masks), *size), bool)
        for mask, part in zip(masks, parts, strict=True):
            mask[:] = resized(part[..., None] * np.uint8(255), *size)[..., 0] > 127
    if keypoints is not None:
        keypoints = keypoints * np.append(factors, np.float32(1))
    inside = np.clip(boxes, 0, np.tile(np.float32(size[::-1]), 2))
    return replace(
        found, size=size, boxes=inside, keypoints=keypoints, _masks=masks, _mask_boxes=boxes
    )


def open_predictor(
    stack: contextlib.ExitStack, model: files.PathLike | Model, min_score: float, **options: Any
) -> Predictor:
    """A model that is loaded here is closed with the stack. `options` are those of `load`."""
    min_score = check_min_score(min_score)
    if isinstance(model, Model):
        return Predictor(_for_prediction(model, min_score), min_score)
    if hasattr(model, "detections"):
        return Predictor(model, min_score)
    return Predictor(stack.enter_context(load_detector(model, min_score, **options)), min_score)


def _predictions(
    stack: contextlib.ExitStack, stream: Iterable[tuple[Frame, Prediction] | FailedSource]
) -> Iterator[Prediction]:
    errors: list[OpgraftError] = []
    with stack:
        for item in stream:
            if isinstance(item, FailedSource):
                errors.append(item.error)
            else:
                yield item[1]
    if errors:
        raise reworded(errors[0], "\n".join(map(str, errors)))


def predict(
    model: files.PathLike | Model, sources: Sources, *, min_score: float = 0.5, bgr: bool = False
) -> Iterator[Prediction]:
    """Find objects, and yield a `Prediction` for each image or frame.

    The next image is read in a thread while the model runs. A broken file does not stop the
    others: one error at the end names all such files.

    Args:
        model: a detector's ONNX file or engine, or a loaded `Model`.
        sources: the path of an image, a video or a folder, a PIL image or a uint8 array
            (height, width, 3), or any iterable of those.
        min_score: the lowest score to keep.
        bgr: the arrays have blue first, as OpenCV's do.
    """
    frames = read_frames(sources, flag("bgr", bgr))
    with contextlib.ExitStack() as stack:
        predictor = open_predictor(stack, model, min_score)
        return _predictions(stack.pop_all(), predictor.stream(frames))
