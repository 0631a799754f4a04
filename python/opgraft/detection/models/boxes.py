"""From a model's raw predictions to boxes, in float32 whatever the model's type."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from opgraft.operators.fixed_nms.torch import fixed_nms

_LARGEST_TOP_K = 3840  # in TensorRT


@functools.cache
def _cached_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    # It is never freed, because a CUDA graph may hold its address.
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)


def constant(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """Return float32 values on a tensor's device. A buffer would be rounded by `half()`."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return torch.tensor(values, dtype=torch.float32, device=like.device)
    return _cached_constant(values, like.device)


def corners(height: int, width: int, like: Tensor) -> Tensor:
    """Return (width, height, width, height) in float32. The sizes may be symbolic."""
    sides = [torch.full((1,), n, dtype=torch.float32, device=like.device) for n in (width, height)]
    return torch.cat(sides * 2)


def in_type_of(tensor: Tensor, layers: nn.Module) -> Tensor:
    """Give a tensor the type of the layers that read it. Autocast does that itself."""
    weight = next((weight for weight in layers.parameters() if weight.ndim > 1), None)
    device = tensor.device.type
    if weight is None or (device != "meta" and torch.is_autocast_enabled(device)):
        return tensor
    return tensor.to(weight.dtype)


def rows_at(values: Tensor, indices: Tensor) -> Tensor:
    """Pick rows of values (images, n, width) by indices (images, k)."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def clip(boxes: Tensor, ends: Tensor) -> Tensor:
    """Keep boxes inside an image whose `corners` are `ends`."""
    return boxes.clamp(min=0).minimum(ends)


def decode(coder: Any, deltas: Tensor, boxes: Tensor, ends: Tensor) -> Tensor:
    """Do what `coder` does, in the same order of operations, and clip the result to the image."""
    deltas = deltas.float() / constant(tuple(map(float, coder.weights)), deltas)
    low, high = boxes.split(2, -1)
    move, growth = deltas.split(2, -1)
    sides = high - low
    centres = move * sides + (low + 0.5 * sides)
    halves = 0.5 * (growth.clamp(max=coder.bbox_xform_clip).exp() * sides)
    return clip(torch.cat([centres - halves, centres + halves], -1), ends)


def at_least(boxes: Tensor, side: float) -> Tensor:
    width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
    return (width >= side) & (height >= side)


def top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give `topk` for a last axis of any length. Past its end come -inf and index 0."""
    if not statically_known_true(scores.shape[-1] >= count):
        scores = functional.pad(scores, (0, count), value=-math.inf)
    parts: list[tuple[Tensor, Tensor]] = []
    for start in range(0, count, _LARGEST_TOP_K):
        if parts:
            scores = scores.scatter(-1, parts[-1][1], -math.inf)
        parts.append(scores.topk(min(count - start, _LARGEST_TOP_K)))
    best, indices = (torch.cat(part, -1) for part in zip(*parts, strict=True))
    return best, indices.masked_fill(best == -math.inf, 0)


def cell_anchors(generator: Any) -> list[tuple[tuple[float, ...], ...]]:
    """Read an AnchorGenerator's boxes around one cell of each level, for `anchors_at`."""
    return [tuple(map(tuple, cell.tolist())) for cell in generator.cell_anchors]


def anchors_at(indices: Tensor, cell: Any, grid: Sequence[int], image: Sequence[int]) -> Tensor:
    """Compute only these of a level's anchors. `image` is the padded size."""
    places = indices // len(cell)
    rows = places // grid[1]
    x, y = (places - rows * grid[1]) * (image[1] // grid[1]), rows * (image[0] // grid[0])
    offsets = functional.embedding(indices - places * len(cell), constant(cell, indices))
    return torch.stack([x, y, x, y], -1).float() + offsets


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor, owner: Any) -> dict[str, Tensor]:
    """Run NMS within each class, with the thresholds of `owner`. A score of -inf is no box."""
    options = {"iou_threshold": owner.nms_thresh, "score_threshold": owner.score_thresh}
    kept, counts = fixed_nms(boxes, scores, labels, max_outputs=owner.detections_per_img, **options)
    padding, kept = kept < 0, kept.clamp(min=0)
    return {
        "boxes": rows_at(boxes, kept).masked_fill(padding[..., None], 0),
        "scores": scores.gather(1, kept).masked_fill(padding, 0),
        "labels": labels.gather(1, kept).masked_fill(padding, 0),
        "counts": counts,
    }
