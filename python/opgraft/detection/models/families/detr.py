"""transformers' DETR and its relatives, with the steps of their image processors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from opgraft.detection.models import preprocessing
from opgraft.detection.models.boxes import constant, corners, in_type_of, rows_at
from opgraft.detection.models.family import Family, Outputs
from opgraft.detection.models.preprocessing import image_size, truncated
from opgraft.errors import ArgumentError
from opgraft.onnx_model.passes.portable import resize_bytes
from opgraft.operators.base.writer import FLOAT, INT64, Value, Writer

# How each image processor turns logits into detections. With a softmax, each query gives its best
# class. With a sigmoid, the best pairs of a query and a class are taken.
_SOFTMAX = "DetrImageProcessor", "YolosImageProcessor"
_TOP_100 = "ConditionalDetrImageProcessor", "DeformableDetrImageProcessor"
_TOP_QUERIES = "RTDetrImageProcessor", "RfDetrImageProcessor"

_SIZE_RULES = ("shortest_edge", "longest_edge"), ("max_height", "max_width"), ("height", "width")
_BILINEAR = 2  # Pillow's number for it
_YOLOS_PATCH = 16


def _by_edges(
    op: Writer, sides: list[Value], shortest: int, longest: int, yolos: bool
) -> list[Value]:
    """The rule of transformers' `get_size_with_aspect_ratio`."""
    short, long, upright = op.Min(*sides), op.Max(*sides), sides[1] < sides[0]
    capped, area = long * shortest > short * longest, short * longest
    rounded = (area * 2 + long) / (long * 2)
    tie = op.Mod(area * 2 + long, long * 2).equals(0)
    rounded = rounded - tie.to(INT64) * op.Mod(rounded, 2)  # Python rounds a tie to even
    new_short = op.Min(op.Where(capped, rounded, shortest), shortest)
    new_long = op.Where(capped, truncated(op, long, area, long), long * shortest) / short
    unchanged = new_short.equals(short) & ~upright if yolos else new_short.equals(short)
    # TensorRT sets memory aside for the most that a size can be.
    new_long = op.Min(op.Where(unchanged, long, new_long), longest + longest // 32)
    sides = [op.Where(upright, new_long, new_short), op.Where(upright, new_short, new_long)]
    return [side / _YOLOS_PATCH * _YOLOS_PATCH for side in sides] if yolos else sides


def write_size(
    op: Writer, sides: list[Value], rule: str, first: int, second: int, yolos: bool
) -> list[Value]:
    """Return the resized height and width. `rule` is the name of the first of the two limits."""
    sides = [op.Max(side, 1) for side in sides]
    if rule == "shortest_edge":
        sides = _by_edges(op, sides, first, second, yolos)
    elif rule == "max_height":
        sides = preprocessing.fit_inside(op, sides, (first, second))
    else:
        sides = [op.value(first), op.value(second)]
    return [op.Max(side, 1) for side in sides]


def write_resize(op: Writer, frames: Value, *sizing: Any) -> list[Value]:
    """Resize uint8 (B, H, W, 3) as the processor does, to floats (B, 3, h, w) from 0 to 255."""
    height, width = write_size(op, [op.Shape(frames)[axis] for axis in (1, 2)], *sizing)
    # The axis to resize goes first, so that long rows are copied and not single pixels.
    frames = resize_bytes(op, op.Transpose(frames, perm=[0, 2, 3, 1]), 1, width)
    frames = resize_bytes(op, op.Transpose(frames, perm=[0, 3, 1, 2]), 1, height)
    return [op.Transpose(frames, perm=[0, 3, 1, 2]).to(FLOAT)]


@torch.library.custom_op("opgraft_detector::resize_frames", mutates_args=())
def _resize_frames(frames: Tensor, rule: str, first: int, second: int, yolos: bool) -> Tensor:
    raise NotImplementedError("this operator is only exported; PyTorch runs the processor itself")


@_resize_frames.register_fake
def _(frames: Tensor, rule: str, first: int, second: int, yolos: bool) -> Tensor:
    sides: list[Any] = [first, second]
    if rule != "height":
        # The trace may assume that no layer shrinks a side to 1. The file does not depend on that.
        sides = [torch.library.get_ctx().new_dynamic_size(min=129) for _ in sides]
    return frames.new_empty(frames.shape[0], 3, *sides, dtype=torch.float32)


preprocessing.export_as(torch.ops.opgraft_detector.resize_frames.default, write_resize)


class Pipeline(nn.Module):
    """A model for object detection and its image processor, as in transformers' pipeline."""

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__()
        self.network, self.processor, self.training = network, processor, network.training

    def preprocess(self, frames: Tensor) -> Outputs:
        channels_first = list(frames.permute(0, 3, 1, 2))
        inputs = self.processor(
            channels_first, input_data_format="channels_first", return_tensors="pt"
        )
        return dict(inputs) | {"pixel_values": in_type_of(inputs["pixel_values"], self.network)}


class DETR(Family):
    background, score_thresh = False, 0.0

    def __init__(self, model: Pipeline) -> None:
        config, processor = model.network.config, model.processor
        self._kind = type(processor).__name__
        if self._kind not in (*_SOFTMAX, *_TOP_100, *_TOP_QUERIES):
            raise ArgumentError(
                f"{type(model.network).__name__} with {self._kind} is not supported; opgraft takes "
                "DETR and the relatives that have its post-processing or that of RT-DETR"
            )
        known = _SIZE_RULES[-1:] if self._kind == "RfDetrImageProcessor" else _SIZE_RULES
        rules = [keys for keys in known if all(processor.size.get(key) for key in keys)]
        if processor.do_resize and (processor.resample != _BILINEAR or not rules):
            raise ArgumentError(
                f"{self._kind} is not supported with resample={processor.resample} and "
                f"size={dict(processor.size)}; it must resize bilinearly, and its size must have "
                f"the keys {' or '.join(map(str, known))}"
            )
        self._rule = rules[0] if processor.do_resize else None
        self.classes = config.num_labels
        queries = getattr(config, "num_detection_tokens", None) or config.num_queries
        top_100 = min(100, queries * self.classes)
        self.detections_per_img = top_100 if self._kind in _TOP_100 else queries

    def thresholds(self, model: Any) -> Any:
        return self

    def _traceable_preprocess(self, processor: Any, frames: Tensor) -> Outputs:
        limits = [processor.size[key] for key in self._rule or ()]
        if self._rule is None:
            pixels = frames.float().permute(0, 3, 1, 2)
        elif self._kind == "RfDetrImageProcessor":  # it resizes floats, without antialiasing
            planes = frames.float().permute(0, 3, 1, 2)
            pixels = functional.interpolate(planes, limits, mode="bilinear")
        else:
            yolos = self._kind == "YolosImageProcessor"
            pixels = _resize_frames(frames, self._rule[0], *limits, yolos)
        if processor.do_rescale:
            pixels = pixels * processor.rescale_factor
        if processor.do_normalize:
            mean, deviation = (
                constant(tuple(np.ravel(values).tolist()), pixels).view(-1, 1, 1)
                for values in (processor.image_mean, processor.image_std)
            )
            pixels = (pixels - mean) / deviation
        if not (processor.do_pad and processor.pad_size):
            return {"pixel_values": pixels}
        height, width = processor.pad_size["height"], processor.pad_size["width"]
        margins = 0, width - pixels.shape[3], 0, height - pixels.shape[2]
        mask = functional.pad(torch.ones_like(pixels[:, 0], dtype=torch.int64), margins)
        return {"pixel_values": functional.pad(pixels, margins), "pixel_mask": mask}

    def detect(self, model: Any, images: Tensor) -> Outputs:
        if torch.compiler.is_exporting():
            raw = model.network(**self._traceable_preprocess(model.processor, images))
        else:
            raw = model.network(**model.preprocess(images))
        if self._kind in _SOFTMAX:
            scores, labels = raw.logits.float().softmax(-1)[..., :-1].max(-1)
            scores, queries = scores.topk(self.detections_per_img)
            labels = labels.gather(1, queries)
        else:
            scores, pairs = raw.logits.float().sigmoid().flatten(1).topk(self.detections_per_img)
            queries = pairs // raw.logits.shape[2]
            labels = pairs - queries * raw.logits.shape[2]
        centres, sides = rows_at(raw.pred_boxes.float(), queries).split(2, -1)
        boxes = torch.cat([centres - 0.5 * sides, centres + 0.5 * sides], -1)
        real = scores > 0
        return {
            "boxes": (boxes * corners(*image_size(images), boxes)).masked_fill(~real[..., None], 0),
            "scores": scores,
            "labels": labels.masked_fill(~real, 0),
            "counts": real.sum(1),
        }

    def run_original(self, model: Any, images: Tensor, paste: bool) -> list[Outputs]:
        raw, sizes = model.network(**model.preprocess(images)), [image_size(images)] * len(images)
        results = []
        for found in model.processor.post_process_object_detection(raw, 0.0, sizes):
            order = found["scores"].argsort(descending=True, stable=True)
            results.append({name: values[order] for name, values in found.items()})
        return results
