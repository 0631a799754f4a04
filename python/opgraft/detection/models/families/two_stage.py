"""Refuses the models that `Detector` would not follow faithfully, and measures the others."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opgraft.detection.models.boxes import as_weights, in_eval_mode
from opgraft.detection.models.preprocessing import Sizing
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.exporter import errors
from opgraft.operators.pyramid_roi_align.torch import pyramid_roi_align

_MOST_LEVELS = 5


def pool(
    pooler: Any, features: Mapping[str, Tensor], scales: Mapping[str, float], boxes: Tensor
) -> Tensor:
    """Return (images * boxes, channels, height, width) for boxes (images, boxes, 4)."""
    names = [name for name in features if name in pooler.featmap_names]
    if not names:
        raise ValueError(f"it reads {pooler.featmap_names}, and the backbone has {[*features]}")
    # torchvision keeps the scales that it inferred in its first call.
    own = list(pooler.scales or [scales[name] for name in names])
    first, last = (round(-math.log2(scale)) for scale in (own[0], own[-1]))
    # It counts levels by their scales, so it never reads the second of two that have one scale.
    own = own[: last - first + 1]
    levels = [features[name] for name in names[: len(own)]]
    levels = [f if f.dtype == torch.float16 else f.float() for f in levels]

    def crops(some: list[Tensor], their_scales: list[float]) -> Tensor:
        return pyramid_roi_align(
            some,
            boxes,
            scales=their_scales,
            output_size=tuple(pooler.output_size),
            sample_ratio=pooler.sampling_ratio,
            canonical_size=pooler.canonical_scale,
            canonical_level=pooler.canonical_level,
        ).flatten(0, 1)

    if own == [2.0**-level for level in range(first, last + 1)] and len(own) <= _MOST_LEVELS:
        return crops(levels, own)
    # A pyramid with gaps, or a very tall one: each box takes its crop from those of every level.
    sides = (boxes[..., 2:] - boxes[..., :2]).flatten(0, 1)
    size = (sides[:, 0] * sides[:, 1]).sqrt() / pooler.canonical_scale
    chosen = (pooler.canonical_level + size.log2() + 1e-6).floor().clamp(first, last) - first
    parts = [
        crops([level], [scale]).masked_fill((chosen != index)[:, None, None, None], 0)
        for index, (level, scale) in enumerate(zip(levels, own, strict=True))
    ]
    return sum(parts[1:], parts[0])


_PACKAGE = "torchvision.models.detection"
_SUPPORTED = "opgraft takes torchvision's MaskRCNN and FasterRCNN"
_PROBE_SIDE = 256
_PROBE_ROWS = 3


@dataclass(frozen=True)
class Layout:
    """What only a run shows of a model."""

    channels: int
    scales: dict[str, float]  # of the backbone's features, by name
    mask_size: int | None


def detection_classes() -> tuple[type[nn.Module], ...]:
    """Return torchvision's detectors, supported or not. Whoever has one has imported them."""
    if (package := sys.modules.get(_PACKAGE)) is None:
        return ()
    two_stage = package.generalized_rcnn.GeneralizedRCNN
    return two_stage, package.RetinaNet, package.FCOS, package.ssd.SSD


def _rewritten_parts(model: Any) -> Iterator[tuple[str, Any, type, str]]:
    """Yield (name, object, its usual class, the methods whose work `Detector` does itself)."""
    from torchvision.models.detection import _utils, anchor_utils, roi_heads, rpn, transform
    from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
    from torchvision.ops import MultiScaleRoIAlign

    yield "the model", model, GeneralizedRCNN, "forward eager_outputs"
    steps = "forward normalize resize batch_images max_by_axis postprocess"
    yield "transform", model.transform, transform.GeneralizedRCNNTransform, steps
    steps = "forward filter_proposals _get_top_n_idx pre_nms_top_n post_nms_top_n"
    yield "rpn", model.rpn, rpn.RegionProposalNetwork, steps
    anchors, heads = model.rpn.anchor_generator, model.roi_heads
    yield "rpn.anchor_generator", anchors, anchor_utils.AnchorGenerator, "forward grid_anchors"
    yield "roi_heads", heads, roi_heads.RoIHeads, "forward postprocess_detections"
    for name, owner in (("rpn", model.rpn), ("roi_heads", heads)):
        yield f"{name}.box_coder", owner.box_coder, _utils.BoxCoder, "decode decode_single"
    for name in ("box_roi_pool", "mask_roi_pool")[: 1 + heads.has_mask()]:
        yield f"roi_heads.{name}", getattr(heads, name), MultiScaleRoIAlign, "forward"


def _cannot_follow(part: str, owner: Any, why: str, remedy: str) -> ArgumentError:
    return ArgumentError(f"cannot follow {part} ({type(owner).__name__}): {why}; {remedy}")


def _check_parts(model: Any) -> None:
    for part, owner, usual, methods in _rewritten_parts(model):
        remedy = f"use torchvision's own {usual.__name__}, or do that step outside the model"
        if not isinstance(owner, usual):
            raise _cannot_follow(part, owner, "it is not torchvision's", remedy)
        for method in methods.split():
            if getattr(getattr(owner, method), "__func__", None) is not getattr(usual, method):
                raise _cannot_follow(part, owner, f"it has a {method} of its own", remedy)
        if isinstance(owner, nn.Module) and (owner._forward_hooks or owner._forward_pre_hooks):
            raise _cannot_follow(part, owner, "it has a hook, which would not run", "remove it")
    if model.roi_heads.has_keypoint():
        raise ArgumentError(
            f"{type(model).__name__} predicts keypoints, which are not supported; {_SUPPORTED}. "
            "For its boxes alone, set model.roi_heads.keypoint_roi_pool to None"
        )


def features_of(model: Any, images: Tensor) -> dict[str, Tensor]:
    found = model.backbone(as_weights(images, model.backbone))
    return {"0": found} if isinstance(found, Tensor) else dict(found)


def _row_by_row(head: nn.Module, predictor: nn.Module, crops: Tensor) -> tuple[Tensor, ...]:
    """The rows that only pad a batch of boxes must not change the others."""
    rows = (
        torch.linspace(-1, 1, crops.numel(), device=crops.device).mul(997).sin().view(crops.shape)
    )
    others = torch.cat([rows[:1], 3 * rows[1:].flip(-1) + 1])
    results = [predictor(head(as_weights(given, head))) for given in (rows, others)]
    first, second = ((one,) if isinstance(one, Tensor) else tuple(one) for one in results)
    for a, b in zip(first, second, strict=True):
        if len(a) != len(rows) or (a[0] - b[0]).abs().max() > 1e-3 * a[0].abs().max():
            raise ValueError("its result for one box depends on the other boxes, or on chance")
    return first


def _measure(model: Any, channels: int, steps: list[str]) -> Layout:
    """`steps` receives the name of each part before it runs."""
    sizing, heads, device = Sizing.of(model.transform), model.roi_heads, _device(model)
    shape = sizing.padded(sizing.fixed or (_PROBE_SIDE, _PROBE_SIDE))
    steps.append("backbone")
    features = features_of(model, torch.zeros(1, channels, *shape, device=device))
    scales = {name: 2.0 ** round(math.log2(f.shape[2] / shape[0])) for name, f in features.items()}

    steps.append("rpn.head")
    logits, deltas = model.rpn.head(list(features.values()))
    anchors = [len(cell) for cell in model.rpn.anchor_generator.cell_anchors]
    given = [(a.shape[1:], b.shape[1:]) for a, b in zip(logits, deltas, strict=True)]
    grids = [feature.shape[2:] for feature in features.values()]
    if given != [((n, *grid), (4 * n, *grid)) for n, grid in zip(anchors, grids, strict=False)]:
        raise ValueError(f"it does not give a score and a box for each of {anchors} anchors")

    def predictions(kind: str) -> tuple[Tensor, ...]:
        steps.append(f"roi_heads.{kind}_roi_pool")
        boxes = torch.zeros(1, _PROBE_ROWS, 4, device=device)
        crops = pool(getattr(heads, f"{kind}_roi_pool"), features, scales, boxes)
        steps.append(f"roi_heads.{kind}_head")
        head, predictor = getattr(heads, f"{kind}_head"), getattr(heads, f"{kind}_predictor")
        return _row_by_row(head, predictor, crops)

    shapes = [tuple(result.shape[1:]) for result in predictions("box")]
    steps.append("roi_heads.box_predictor")
    if len(shapes) != 2 or math.prod(shapes[1]) != 4 * shapes[0][0] or shapes[0][0] < 2:
        raise ValueError(f"it gives {shapes} for a box, not scores and four offsets for each class")
    if not heads.has_mask():
        return Layout(channels, scales, None)
    masks = [tuple(result.shape[1:]) for result in predictions("mask")]
    steps.append("roi_heads.mask_predictor")
    if len(masks) != 1 or masks[0][1:] != (masks[0][-1],) * 2 or masks[0][0] < shapes[0][0]:
        raise ValueError(f"it gives {masks} for a box, not one square mask for each class")
    return Layout(channels, scales, masks[0][-1])


def _device(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def _channels(model: Any) -> int:
    if (listed := len(model.transform.image_mean)) > 1:
        return listed
    layers = (layer for layer in model.backbone.modules() if isinstance(layer, nn.Conv2d))
    return next((layer.in_channels for layer in layers), 1)


def layout_of(model: nn.Module) -> Layout:
    if not isinstance(model, detection_classes()[:1]):
        hint = "; load the weights into the model first" if isinstance(model, Mapping) else ""
        raise ArgumentError(f"{type(model).__name__} is not supported; {_SUPPORTED}{hint}")
    _check_parts(model)
    steps: list[str] = []
    try:
        with torch.no_grad(), in_eval_mode(model):
            return _measure(model, _channels(model), steps)
    except Exception as error:
        if isinstance(error, OpgraftError) and not steps:
            raise
        part = steps[-1] if steps else "transform"
        why = errors.first_line(error).partition(";")[0].removeprefix("ValueError: ")
        remedy = "make it work as torchvision's own does"
        raise _cannot_follow(part, model.get_submodule(part), why, remedy) from error
