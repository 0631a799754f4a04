"""torchvision's two-stage detectors: Faster R-CNN, Mask R-CNN and Keypoint R-CNN."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection import _utils, anchor_utils, generalized_rcnn, roi_heads, rpn
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops.poolers import LevelMapper, MultiScaleRoIAlign

from opgraft.detection.models import boxes, family, preprocessing
from opgraft.detection.models.boxes import in_type_of, rows_at
from opgraft.detection.models.family import Outputs, TorchvisionFamily, probing, require_unchanged
from opgraft.operators.fixed_nms.torch import fixed_nms
from opgraft.operators.pyramid_roi_align.torch import multiscale_roi_align

_SMALLEST_DETECTION = 1e-2  # pixels, as in torchvision's RoIHeads
_PROBE_ROWS = 3


def pool(
    pooler: Any, features: Mapping[str, Tensor], scales: Mapping[str, float], boxes: Tensor
) -> Tensor:
    """Return (images * boxes, channels, height, width) for boxes (images, boxes, 4)."""
    names = [name for name in features if name in pooler.featmap_names]
    if not names:
        raise ValueError(f"it reads {pooler.featmap_names}, and the backbone has {[*features]}")
    # torchvision keeps the scales that it inferred in its first call.
    own = list(pooler.scales or [scales[name] for name in names])
    levels = [features[name] for name in names]
    levels = [f if f.dtype == torch.float16 else f.float() for f in levels]
    canonical = pooler.canonical_scale, pooler.canonical_level
    return multiscale_roi_align(
        levels, boxes, own, pooler.output_size, pooler.sampling_ratio, *canonical
    )


def for_real_rows(step: Callable[..., Tensor], real: Tensor, *inputs: Tensor) -> Tensor:
    """Run `step` on tensors with a row for each of `real` (images, boxes). Other rows give 0.

    A CPU skips the other rows. A GPU and a traced graph compute them, to keep every shape fixed;
    `onnx_model.passes.real_rows` finds the final masking, and skips them in ONNX Runtime.
    """
    keep = real.flatten()
    if keep.device.type == "cpu" and type(keep) is Tensor and not torch.compiler.is_compiling():
        some = step(*(tensor[keep] for tensor in inputs))
        result = some.new_zeros(len(keep), *some.shape[1:]).index_put_((keep,), some)
    else:
        result = step(*inputs)
        result = torch.where(keep.view(-1, *[1] * (result.ndim - 1)), result, 0)
    return torch.unflatten(result, 0, real.shape)


def mask_probabilities(heads: Any, crops: Tensor, labels: Tensor) -> Tensor:
    """Return each crop's mask (rows, side, side) for its own class."""
    hidden, predictor = heads.mask_head(in_type_of(crops, heads.mask_head)), heads.mask_predictor
    if family.is_plain(predictor, MaskRCNNPredictor, nn.Sequential) and _is_pointwise(predictor):
        *layers, last = predictor
        for layer in layers:
            hidden = layer(hidden)
        # The last layer has a filter for each class, and only one of them is needed.
        filters = functional.embedding(labels, last.weight.flatten(1))[:, None]
        bias = functional.embedding(labels, last.bias[:, None])[:, None]
        logits = (filters @ hidden.flatten(2) + bias).view(-1, *hidden.shape[2:])
    else:
        every = predictor(hidden)
        logits = every.gather(1, labels.view(-1, 1, 1, 1).expand(-1, 1, *every.shape[2:]))[:, 0]
    probabilities: Tensor = logits.float().sigmoid()
    return probabilities


def _is_pointwise(predictor: Any) -> bool:
    """Say whether the predictor ends with an ordinary 1x1 convolution."""
    if not len(predictor) or not family.is_plain(last := list(predictor)[-1], nn.Conv2d):
        return False
    settings = last.kernel_size, last.stride, last.padding, last.groups
    return settings == ((1, 1), (1, 1), (0, 0), 1) and last.bias is not None


# torchvision enlarges each heat map to its box's size in pixels, and takes the best pixel. Here
# each side is cut into bands. One pixel of each shows the best bands, which are searched in full.
_BANDS, _BEST_BANDS = 128, 8
_CUBIC = -0.75  # PyTorch's coefficient for bicubic interpolation


def _cubic_weights(pixels: Tensor, length: Tensor, cells: int) -> Tensor:
    """Return the weights (..., pixels, cells + 4) of a map with two more cells at each end."""
    places = torch.full_like(length, cells) / length * (pixels + 0.5) - 0.5
    gaps = (places[..., None] - torch.arange(-2.0, cells + 2, device=pixels.device)).abs()
    # Each piece of the kernel is 0 at the ends of its range, so clamping selects it.
    near, far = gaps.clamp(max=1), gaps.clamp(1, 2)
    inner = ((_CUBIC + 2) * near - (_CUBIC + 3)) * near * near + 1
    return inner + _CUBIC * (far - 1) * (far - 2) * (far - 2)


def locate_keypoints(maps: Tensor, boxes: Tensor, longest: int) -> Tensor:
    """Return x, y, 1 and the score (rows, keypoints, 4) of heat maps (rows, keypoints, h, w).

    No side of a box (rows, 4) is longer than `longest`.
    """
    cells, device = maps.shape[:1:-1], maps.device  # like the boxes, x comes first
    maps = functional.pad(maps.float(), (2, 2, 2, 2), mode="replicate")
    starts = [boxes[:, None, axis : axis + 1] for axis in (0, 1)]
    sides = [(boxes[:, None, axis + 2 : axis + 3] - starts[axis]).clamp(min=1) for axis in (0, 1)]
    lengths = [side.ceil() for side in sides]
    widths = [(length / _BANDS).ceil() for length in lengths]

    def enlarged(pixels: list[Tensor]) -> Tensor:
        x, y = (_cubic_weights(*axis) for axis in zip(pixels, lengths, cells, strict=True))
        return y @ maps @ x.transpose(2, 3)

    bands = torch.arange(float(_BANDS), device=device)
    coarse = enlarged(
        [(bands * w + (w / 2).floor()).minimum(n - 1) for w, n in zip(widths, lengths, strict=True)]
    )
    offsets, pixels = torch.arange(float(-(-longest // _BANDS)), device=device), []
    for axis, (width, length) in enumerate(zip(widths, lengths, strict=True)):
        profile = coarse.amax(2 + axis).masked_fill(bands * width >= length, -math.inf)
        firsts = profile.topk(_BEST_BANDS).indices.float() * width
        pixels.append((firsts[..., None] + offsets).flatten(2).minimum(length - 1))
    fine = enlarged(pixels)
    x, y = (
        (pixels[axis].gather(2, fine.amax(2 + axis).argmax(2, keepdim=True)) + 0.5)
        * (sides[axis] / lengths[axis])
        + starts[axis]
        for axis in (0, 1)
    )
    places = functional.pad(torch.cat([x, y], 2), (0, 1), value=1)
    return torch.cat([places, fine.amax(3).amax(2, keepdim=True)], 2)


def _head_kinds(heads: Any) -> list[str]:
    present = {"box": True, "mask": heads.has_mask(), "keypoint": heads.has_keypoint()}
    return [kind for kind, there in present.items() if there]


def _try_row_by_row(head: nn.Module, predictor: nn.Module, crops: Tensor) -> list[tuple[int, ...]]:
    """Return the shapes of one box's results, which the rows of padding must not change."""
    rows = torch.linspace(-1, 1, crops.numel(), device=crops.device).mul(997).sin().view_as(crops)
    others = torch.cat([rows[:1], 3 * rows[1:].flip(-1) + 1])
    results = [predictor(head(in_type_of(given, head))) for given in (rows, others)]
    first, second = ((one,) if isinstance(one, Tensor) else tuple(one) for one in results)
    for a, b in zip(first, second, strict=True):
        if len(a) != len(rows) or (a[0] - b[0]).abs().max() > 1e-3 * a[0].abs().max():
            raise ValueError("its result for one box depends on the other boxes, or on chance")
    return [tuple(result.shape[1:]) for result in first]


class RCNN(TorchvisionFamily):
    def check_parts(self, model: Any) -> None:
        usual = generalized_rcnn.GeneralizedRCNN
        require_unchanged("the model", model, usual, "forward eager_outputs")
        methods = "forward filter_proposals _get_top_n_idx pre_nms_top_n post_nms_top_n"
        require_unchanged("rpn", model.rpn, rpn.RegionProposalNetwork, methods)
        anchors, heads = model.rpn.anchor_generator, model.roi_heads
        methods = "forward grid_anchors"
        require_unchanged("rpn.anchor_generator", anchors, anchor_utils.AnchorGenerator, methods)
        require_unchanged("roi_heads", heads, roi_heads.RoIHeads, "forward postprocess_detections")
        for name, coder in (("rpn", model.rpn.box_coder), ("roi_heads", heads.box_coder)):
            require_unchanged(f"{name}.box_coder", coder, _utils.BoxCoder, "decode decode_single")
        for name in (f"{kind}_roi_pool" for kind in _head_kinds(heads)):
            pooler = getattr(heads, name)
            require_unchanged(f"roi_heads.{name}", pooler, MultiScaleRoIAlign, "forward")

    def measure(self, model: Any, features: Outputs, size: tuple[int, int]) -> None:
        self._cells = boxes.cell_anchors(model.rpn.anchor_generator)
        self._scales = {
            name: 2.0 ** round(math.log2(level.shape[2] / size[0]))
            for name, level in features.items()
        }
        with probing(model, "rpn.head"):
            logits, deltas = model.rpn.head(list(features.values()))
            anchors = [len(cell) for cell in self._cells]
            grids = zip(anchors, (level.shape[2:] for level in features.values()), strict=True)
            given = [(a.shape[1:], b.shape[1:]) for a, b in zip(logits, deltas, strict=True)]
            if given != [((n, *grid), (4 * n, *grid)) for n, grid in grids]:
                raise ValueError(family.WRONG_ANCHORS.format(anchors))
        for kind in _head_kinds(model.roi_heads):
            parts = [f"roi_heads.{kind}_{part}" for part in ("roi_pool", "head", "predictor")]
            pooler, head, predictor = map(model.get_submodule, parts)
            with probing(model, parts[0]):
                rois = torch.zeros(1, _PROBE_ROWS, 4, device=logits[0].device)
                crops = pool(pooler, features, self._scales, rois)
            with probing(model, parts[1]):
                shapes = _try_row_by_row(head, predictor, crops)
            with probing(model, parts[2]):
                self._read_shapes(kind, shapes)

    def _read_shapes(self, kind: str, shapes: list[tuple[int, ...]]) -> None:
        count, *sides = shapes[0]
        if kind == "box":
            self.classes, wanted = count, "scores and four offsets for each class"
            fits = len(shapes) == 2 and math.prod(shapes[1]) == 4 * count and count > 1
        elif kind == "mask":
            self.mask_size, wanted = shapes[0][-1], "one square mask for each class"
            fits = len(shapes) == 1 and sides == [self.mask_size] * 2 and count >= self.classes
        else:
            fits, wanted = len(shapes) == 1 and len(sides) == 2, "one heat map for each keypoint"
        if not fits:
            raise ValueError(f"it gives {shapes} for a box, not {wanted}")

    def thresholds(self, model: Any) -> Any:
        return model.roi_heads

    def find(self, model: Any, features: Outputs, size: tuple[int, int], ends: Tensor) -> Outputs:
        heads = model.roi_heads
        proposals, real = self._propose(model.rpn, list(features.values()), size, ends)
        found = self._classify(heads, features, proposals, real, ends)
        real = found["labels"] > 0
        if heads.has_mask():
            crops = pool(heads.mask_roi_pool, features, self._scales, found["boxes"])
            step = functools.partial(mask_probabilities, heads)
            found["masks"] = for_real_rows(step, real, crops, found["labels"].flatten())
        if heads.has_keypoint():
            sizing = preprocessing.Sizing.of(model.transform)

            def locate(crops: Tensor, places: Tensor) -> Tensor:
                hidden = heads.keypoint_head(in_type_of(crops, heads.keypoint_head))
                longest = max(sizing.fixed or [sizing.longest])
                return locate_keypoints(heads.keypoint_predictor(hidden), places, longest)

            crops = pool(heads.keypoint_roi_pool, features, self._scales, found["boxes"])
            points = for_real_rows(locate, real, crops, found["boxes"].flatten(0, 1))
            found |= {"keypoints": points[..., :3], "keypoints_scores": points[..., 3]}
        return found

    def _propose(
        self, network: Any, features: list[Tensor], size: tuple[int, int], ends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the proposals, and which of them are real."""
        count, levels = network._pre_nms_top_n["testing"], []
        for level, (logits, deltas) in enumerate(zip(*network.head(features), strict=True)):
            cell = self._cells[level]
            scores, indices = boxes.top_scores(logits.permute(0, 2, 3, 1).flatten(1), count)
            deltas = deltas.permute(0, 2, 3, 1).unflatten(3, (len(cell), 4)).flatten(1, 3)
            anchors = boxes.anchors_at(indices, cell, logits.shape[2:], size)
            groups = torch.full_like(indices, level)
            levels.append((scores, rows_at(deltas, indices), anchors, groups))
        scores, deltas, anchors, groups = (torch.cat(part, 1) for part in zip(*levels, strict=True))
        proposals, scores = boxes.decode(network.box_coder, deltas, anchors, ends), scores.float()
        usable = boxes.at_least(proposals, network.min_size)
        if network.score_thresh > 0:
            usable &= scores.sigmoid() >= network.score_thresh
        # Logits are in the order of their probabilities, and do not round to equal ones.
        scores = scores.masked_fill(~usable, -math.inf)
        overlap, most = network.nms_thresh, network._post_nms_top_n["testing"]
        kept, _ = fixed_nms(proposals, scores, groups, iou_threshold=overlap, max_outputs=most)
        return rows_at(proposals, kept.clamp(min=0)), kept >= 0

    def _classify(
        self, heads: Any, features: Outputs, proposals: Tensor, real: Tensor, ends: Tensor
    ) -> Outputs:
        """Score and refine the proposals for every class but the background, and keep the best."""

        def predict(crops: Tensor) -> Tensor:
            logits, deltas = heads.box_predictor(heads.box_head(in_type_of(crops, heads.box_head)))
            return torch.cat([logits, deltas.flatten(1)], 1)

        crops = pool(heads.box_roi_pool, features, self._scales, proposals)
        predicted = for_real_rows(predict, real, crops)
        logits, deltas = predicted.split([self.classes, 4 * self.classes], 2)
        scores = logits.float().softmax(-1)[..., 1:]
        deltas = deltas.unflatten(2, (self.classes, 4))[:, :, 1:]
        refined = boxes.decode(heads.box_coder, deltas, proposals[:, :, None], ends)
        usable = boxes.at_least(refined, _SMALLEST_DETECTION) & real[..., None]
        labels = torch.arange(1, self.classes, device=real.device).expand(*real.shape, -1)
        scores = scores.masked_fill(~usable, -math.inf)
        return boxes.suppress(refined.flatten(1, 2), scores.flatten(1), labels.flatten(1), heads)

    def run_original(self, model: Any, images: Tensor, paste: bool) -> list[Outputs]:
        heads, crops = model.roi_heads, list[Tensor]()
        # torchvision infers the scales in its first call, and wrongly from a thin strip.
        for pooler in (getattr(heads, f"{kind}_roi_pool") for kind in _head_kinds(heads)):
            if pooler.scales is None:
                pooler.scales = [s for n, s in self._scales.items() if n in pooler.featmap_names]
                first, last = (round(-math.log2(pooler.scales[end])) for end in (0, -1))
                canonical = pooler.canonical_scale, pooler.canonical_level
                pooler.map_levels = LevelMapper(first, last, *canonical)

        def take_crops(_: nn.Module, __: Any, output: Any) -> None:
            """torchvision does not paste what it no longer has."""
            if not paste:
                crops.extend(found.pop("masks") for found in output[0] if "masks" in found)

        with heads.register_forward_hook(take_crops):
            results = super().run_original(model, images, paste)
        for index, found in enumerate(results if heads.has_mask() else []):
            found["masks"] = (found["masks"] if paste else crops[index])[:, 0]
        return results
