"""From a model's raw predictions to boxes, in float32 whatever the model's type."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opgraft.operators.fixed_nms.torch import fixed_nms


@functools.cache
def _kept(values: tuple[Any, ...], device: torch.device) -> Tensor:
    # For good, since a CUDA graph may hold its address.
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)


def constant(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """Return float32 values on a tensor's device. A buffer would be rounded by `half()`."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return torch.tensor(values, dtype=torch.float32, device=like.device)
    return _kept(values, like.device)


def corners(height: int, width: int, like: Tensor) -> Tensor:
    """Return (width, height, width, height) in float32. The sizes may be symbolic."""
    sides = [torch.full((1,), n, dtype=torch.float32, device=like.device) for n in (width, height)]
    return torch.cat(sides * 2)


def as_weights(tensor: Tensor, layers: nn.Module) -> Tensor:
    """Give a tensor the type of the layers that read it. Autocast does that itself."""
    weight = next((weight for weight in layers.parameters() if weight.ndim > 1), None)
    if weight is None or torch.is_autocast_enabled(tensor.device.type):
        return tensor
    return tensor.to(weight.dtype)


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """In training mode, batch normalisation would change its statistics."""
    training = [layer for layer in model.modules() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


_LARGEST_TOP_K = 3840  # in TensorRT
_SMALLEST_DETECTION = 1e-2  # pixels, as in torchvision's RoIHeads


def rows_at(values: Tensor, indices: Tensor) -> Tensor:
    """Pick boxes (images, n, 4) by indices (images, k)."""
    return values.gather(1, indices[..., None].expand(-1, -1, 4))


def decode(coder: Any, deltas: Tensor, boxes: Tensor, ends: Tensor) -> Tensor:
    """Do what `coder` does, in the same order of operations, and clip the result to the image."""
    deltas = deltas.float() / constant(tuple(map(float, coder.weights)), deltas)
    low, high = boxes.split(2, -1)
    move, growth = deltas.split(2, -1)
    sides = high - low
    centres = move * sides + (low + 0.5 * sides)
    halves = 0.5 * (growth.clamp(max=coder.bbox_xform_clip).exp() * sides)
    return torch.cat([centres - halves, centres + halves], -1).clamp(min=0).minimum(ends)


def _at_least(boxes: Tensor, side: float) -> Tensor:
    width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
    return (width >= side) & (height >= side)


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give `topk` for any number of scores. Where they run out, it goes on with -inf."""
    scores = functional.pad(scores, (0, count), value=-math.inf)
    parts: list[tuple[Tensor, Tensor]] = []
    for start in range(0, count, _LARGEST_TOP_K):
        if parts:
            scores = scores.scatter(1, parts[-1][1], -math.inf)
        parts.append(scores.topk(min(count - start, _LARGEST_TOP_K)))
    return torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts], 1)


def _anchors(indices: Tensor, cell: Tensor, grid: Sequence[int], image: Sequence[int]) -> Tensor:
    places = indices // len(cell)
    rows = places // grid[1]
    x, y = (places - rows * grid[1]) * (image[1] // grid[1]), rows * (image[0] // grid[0])
    kinds = functional.embedding(indices - places * len(cell), cell)
    return torch.stack([x, y, x, y], -1).float() + kinds


def propose(
    rpn: Any, cells: Sequence[Any], features: list[Tensor], image: Sequence[int], ends: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the proposals, and which of them are real. `image` is the padded size."""
    count, levels = rpn._pre_nms_top_n["testing"], []
    for level, (logits, deltas) in enumerate(zip(*rpn.head(features), strict=True)):
        grid, anchors = logits.shape[2:], len(cells[level])
        scores, indices = _best(logits.permute(0, 2, 3, 1).flatten(1), count)
        indices = indices.masked_fill(scores == -math.inf, 0)
        deltas = deltas.permute(0, 2, 3, 1).unflatten(3, (anchors, 4)).flatten(1, 3)
        boxes = _anchors(indices, constant(cells[level], ends), grid, image)
        levels.append((scores, rows_at(deltas, indices), boxes, torch.full_like(indices, level)))
    scores, deltas, boxes, groups = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    boxes, scores = decode(rpn.box_coder, deltas, boxes, ends), scores.float()
    usable = _at_least(boxes, rpn.min_size)
    if rpn.score_thresh > 0:
        usable &= scores.sigmoid() >= rpn.score_thresh
    # Logits are in the order of their probabilities, and do not round to equal ones.
    kept, _ = fixed_nms(
        boxes,
        scores.masked_fill(~usable, -math.inf),
        groups,
        iou_threshold=rpn.nms_thresh,
        max_outputs=rpn._post_nms_top_n["testing"],
    )
    return rows_at(boxes, kept.clamp(min=0)), kept >= 0


def select(
    heads: Any, logits: Tensor, deltas: Tensor, proposals: Tensor, real: Tensor, ends: Tensor
) -> dict[str, Tensor]:
    """Return the detections, with zeros past each image's count. Class 0 is the background."""
    (images, count), classes = real.shape, logits.shape[1]
    scores = logits.float().softmax(-1).view(images, count, classes)[..., 1:]
    deltas = deltas.reshape(images, count, classes, 4)[:, :, 1:]
    boxes = decode(heads.box_coder, deltas, proposals[:, :, None], ends)
    usable = _at_least(boxes, _SMALLEST_DETECTION) & real[..., None]
    scores, boxes = scores.masked_fill(~usable, -math.inf).flatten(1), boxes.flatten(1, 2)
    labels = torch.arange(1, classes, device=real.device).expand(images, count, -1).flatten(1)
    kept, counts = fixed_nms(
        boxes,
        scores,
        labels,
        iou_threshold=heads.nms_thresh,
        max_outputs=heads.detections_per_img,
        score_threshold=heads.score_thresh,
    )
    padding, kept = kept < 0, kept.clamp(min=0)
    return {
        "boxes": rows_at(boxes, kept).masked_fill(padding[..., None], 0),
        "scores": scores.gather(1, kept).masked_fill(padding, 0),
        "labels": labels.gather(1, kept).masked_fill(padding, 0),
        "counts": counts,
    }
