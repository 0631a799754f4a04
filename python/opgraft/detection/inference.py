"""`opgraft.predict`: runs a detector on a stream of frames."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.detection.frames import Frame, Sources, read_ahead, read_frames
from opgraft.detection.inputs import DetectorInput
from opgraft.detection.prediction import Prediction, check_min_score
from opgraft.errors import ArgumentError, OpgraftError, about, reworded, warn
from opgraft.inputs.images.decoding import resized
from opgraft.inputs.samples import Feed
from opgraft.onnx_model import editing
from opgraft.onnx_model.metadata.detector import KEY, Detections, read_detections
from opgraft.operators.base import nodes
from opgraft.runtime.loader import engine_path, load, load_edited
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.support import files
from opgraft.support.numbers import flag

Size = tuple[int, int]


@dataclass(frozen=True)
class PreparedFrame:
    frame: Frame
    feed: Feed
    size: Size  # that of the image in the feed
    filled: Size  # that of the frame in it. The rest is padding


class Predictor:
    """Turns frames into predictions. `model` is a `Model`, or behaves like one."""

    def __init__(self, model: Any, min_score: float) -> None:
        self.record = record = model.detections
        if record is None:
            raise ArgumentError(
                "the model is not a detector that opgraft made; export one, as with `opgraft "
                "export torchvision:NAME`, or use `opgraft run` for other models"
            )
        if record.input is None or sum(not spec.optional for spec in model.inputs) > 1:
            raise ArgumentError(
                "the module around this detector takes more than images, or changes them in an "
                "unknown way; run it on arrays of your own, and read its outputs with "
                "Prediction.from_outputs"
            )
        self._model, self._min_score = model, min_score
        self._input = DetectorInput(model, record.input)
        self._on_gpu = isinstance(model, Model) and model.device != "cpu"
        self._has_warned = False
        self.seconds = 0.0  # that the model took for the last frame

    def prepare(self, frame: Frame) -> PreparedFrame:
        """Fit a frame to the model, and upload it. Another thread may run the model meanwhile."""
        frames, own = self._input.from_photograph(frame.pixels)[None], frame.size
        batch, height, width = self._input.nearest_size(1, *own)
        scale = min(height / own[0], width / own[1])
        filled = max(round(own[0] * scale), 1), max(round(own[1] * scale), 1)
        if (batch, height, width) != (1, *own):
            pixels, frames = frames[0], np.zeros((batch, height, width, frames.shape[3]), np.uint8)
            frames[:, : filled[0], : filled[1]] = resized(pixels, *filled)
        feed = self._input.feed(frames)
        if self._on_gpu:
            feed = {name: self._model.stage(array) for name, array in feed.items()}
        return PreparedFrame(frame, feed, (height, width), filled)

    def _run(self, feed: Feed) -> Any:
        record = self.record
        if not (self._on_gpu and record.masks and record.mask_kind != "crops"):
            return self._model.run(feed)
        # Pasted masks can take a gigabyte, so only those that will be kept are downloaded.
        on_gpu = self._model.run(feed, device_outputs=True)
        outputs = {name: on_gpu[name].numpy() for name in record.outputs if name != record.masks}
        scores = outputs[record.scores][0, : outputs[record.counts][0]].astype(np.float32)
        rows = int(np.flatnonzero(scores >= self._min_score).max(initial=-1)) + 1
        return outputs | {record.masks: on_gpu[record.masks][0, :rows].numpy()[None]}

    def predict(self, prepared: PreparedFrame) -> Prediction:
        frame, size, start = prepared.frame, prepared.size, time.perf_counter()
        try:
            outputs = self._run(prepared.feed)
            self.seconds = time.perf_counter() - start
            found = Prediction.from_outputs(outputs, size, self.record, min_score=self._min_score)
        except OpgraftError as error:
            raise reworded(error, about(frame.source or "", error)) from error
        if size != frame.size:
            found = _scaled_back(found, prepared.filled, frame.size)
            if not self._has_warned:
                self._has_warned = True
                warn(
                    "the model does not take {}x{}, so such images are resized in proportion and "
                    "padded to {}x{}; results are in their own pixels".format(*frame.size, *size)
                )
        return replace(found, source=frame.source, frame=frame.number, _original=frame)

    def stream(
        self, sources: Sources, on_error: Callable[[OpgraftError], None], bgr: bool = False
    ) -> Iterator[Prediction]:
        """Prepare the next frame while the model runs. A file that fails does not stop the rest."""
        frames, failed = read_frames(sources, bgr), None
        for item in read_ahead(self.prepare(f) if isinstance(f, Frame) else f for f in frames):
            if isinstance(item, OpgraftError):
                on_error(item)
            elif failed is None or item.frame.source != failed:
                try:
                    yield self.predict(item)
                except OpgraftError as error:
                    if (failed := item.frame.source) is None:
                        raise
                    on_error(reworded(error, str(error)))


def _scaled_back(found: Prediction, filled: Size, size: Size) -> Prediction:
    """Move a prediction from the resized and padded image to the original one."""
    factors = np.array([size[1] / filled[1], size[0] / filled[0]], np.float32)
    boxes, masks, keypoints = found.boxes * np.tile(factors, 2), found._masks, found.keypoints
    if masks is not None and masks.dtype == bool:
        parts, masks = masks[:, : filled[0], : filled[1]], np.empty((len(masks), *size), bool)
        for mask, part in zip(masks, parts, strict=True):
            mask[:] = resized(part[..., None] * np.uint8(255), *size)[..., 0] > 127
    if keypoints is not None:
        keypoints = keypoints * np.append(factors, np.float32(1))
    inside = np.clip(boxes, 0, np.array(size[::-1] * 2, np.float32))
    return replace(
        found, size=size, boxes=inside, keypoints=keypoints, _masks=masks, _mask_boxes=boxes
    )


def _origin(value: ir.Value | None) -> ir.Value | None:
    """Look through the casts that a change of precision adds."""
    while value and (node := value.producer()) and node.op_type in ("Cast", "Identity"):
        value = node.inputs[0]
    return value


def _producer(value: ir.Value | None, op_type: str, domain: str = "") -> ir.Node | None:
    node = origin.producer() if (origin := _origin(value)) else None
    return node if node and (node.domain, node.op_type) == (domain, op_type) else None


def _cut_pasting(model: ir.Model, record: Detections, outputs: dict[str, ir.Value]) -> bool:
    """Return the crops in place of the pasted masks."""
    paste = _producer(outputs.get(record.masks or ""), "PasteMasks", nodes.DOMAIN)
    if not paste or _origin(paste.inputs[1]) is not _origin(outputs[record.boxes]):
        return False
    crops = editing.Editor(model).cast(editing.inputs(paste)[0], ir.DataType.FLOAT)
    editing.take_over_output(outputs[record.masks or ""], crops)
    crops.shape = ir.Shape([None] * 4)
    editing.remove_unused(model)
    model.metadata_props[KEY] = record.model_copy(update={"mask_kind": "crops"}).model_dump_json()
    return True


def _raise_threshold(record: Detections, outputs: dict[str, ir.Value], min_score: float) -> bool:
    """Drop low scores in NMS, before the heads run. They could only have suppressed lower ones."""
    scores = outputs[record.scores]
    nms = _producer(outputs[record.counts], "FixedNms", nodes.DOMAIN)
    padded = _producer(scores, "Where")
    gathered = padded and _producer(padded.inputs[2], "GatherElements")
    # A module around the detector may have changed the scores since.
    if not (nms and gathered and _origin(gathered.inputs[0]) is _origin(nms.inputs[1])):
        return False
    lowest = (scores.dtype or ir.DataType.FLOAT).numpy().type(min_score)
    threshold = float(np.nextafter(lowest, type(lowest)(-1)))  # NMS keeps what is above it
    if threshold <= nms.attributes.get_float("score_threshold", -np.inf):
        return False
    nms.attributes["score_threshold"] = ir.AttrFloat32("score_threshold", threshold)
    return True


def _trim(model: ir.Model, min_score: float) -> bool:
    """Remove the work whose results would be thrown away, and say whether there was any."""
    outputs = {editing.name(value): value for value in model.graph.outputs}
    record = read_detections(model.metadata_props, outputs)
    if record is None:
        return False
    return _raise_threshold(record, outputs, min_score) | _cut_pasting(model, record, outputs)


@contextlib.contextmanager
def open_predictor(model: Any, min_score: float, **options: Any) -> Iterator[Predictor]:
    """A model that is loaded here is closed at the end. `options` are those of `load`."""
    min_score, is_loaded = check_min_score(min_score), hasattr(model, "detections")
    if isinstance(model, OrtModel) and (record := model.detections):
        if record.masks or record.keypoints:  # only these heads cost enough to load a copy
            model = model.edited(_trim, min_score)
    elif not is_loaded and engine_path(model):
        model = load(model, **options)
    elif not is_loaded:
        options.pop("allow_host_code", None)
        model = load_edited(model, functools.partial(_trim, min_score=min_score), **options)
    with contextlib.nullcontext() if is_loaded else model:
        yield Predictor(model, min_score)


def predict(
    model: files.PathLike | Model, sources: Sources, *, min_score: float = 0.5, bgr: bool = False
) -> Iterator[Prediction]:
    """Find objects, and yield a `Prediction` for each image or frame.

    The next image is read in a thread while the model runs. A broken file gives a warning and
    does not stop the others. One error at the end names all such files.

    Args:
        model: a detector's ONNX file or engine, or a loaded `Model`.
        sources: the path of an image, a video or a folder, a PIL image or a uint8 array
            (height, width, 3), or any iterable of those.
        min_score: the lowest score to keep.
        bgr: the arrays have blue first, as OpenCV's do.
    """
    bgr, stack, errors = flag("bgr", bgr), contextlib.ExitStack(), list[OpgraftError]()
    # The model is opened at the call, so that a wrong one is an error here.
    predictor = stack.enter_context(open_predictor(model, min_score))

    def predictions() -> Iterator[Prediction]:
        warned = 0
        with stack:
            for found in predictor.stream(sources, errors.append, bgr):
                # The caller may never reach the end, where the error is raised.
                for error in errors[warned:]:
                    warn(f"a file was left out: {error}")
                warned = len(errors)
                yield found
        if errors:
            raise reworded(errors[0], "\n".join(map(str, errors)))

    return predictions()
