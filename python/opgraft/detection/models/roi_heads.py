"""The steps of a two-stage detector that run once for each box."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opgraft.detection.models.boxes import in_type_of
from opgraft.detection.models.family import is_plain
from opgraft.operators.pyramid_roi_align.torch import multiscale_roi_align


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
    `onnx_model.passes.cpu.real_rows` finds the final masking, and skips them in ONNX Runtime.
    """
    keep = real.flatten()
    if keep.device.type == "cpu" and type(keep) is Tensor and not torch.compiler.is_compiling():
        some = step(*(tensor[keep] for tensor in inputs))
        result = some.new_zeros(len(keep), *some.shape[1:]).index_put_((keep,), some)
    else:
        result = step(*inputs)
        result = torch.where(keep.view(-1, *[1] * (result.ndim - 1)), result, 0)
    return result.unflatten(0, real.shape)


def mask_probabilities(heads: Any, crops: Tensor, labels: Tensor) -> Tensor:
    """Return each crop's mask (rows, side, side) for its own class."""
    from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor

    hidden, predictor = heads.mask_head(in_type_of(crops, heads.mask_head)), heads.mask_predictor
    if is_plain(predictor, MaskRCNNPredictor, nn.Sequential) and _is_pointwise(predictor):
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
    if not len(predictor) or not is_plain(last := list(predictor)[-1], nn.Conv2d):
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
    steps, pixels = torch.arange(float(-(-longest // _BANDS)), device=device), []
    for axis, (width, length) in enumerate(zip(widths, lengths, strict=True)):
        profile = coarse.amax(2 + axis).masked_fill(bands * width >= length, -math.inf)
        firsts = profile.topk(_BEST_BANDS).indices.float() * width
        pixels.append((firsts[..., None] + steps).flatten(2).minimum(length - 1))
    fine = enlarged(pixels)
    x, y = (
        (pixels[axis].gather(2, fine.amax(2 + axis).argmax(2, keepdim=True)) + 0.5)
        * (sides[axis] / lengths[axis])
        + starts[axis]
        for axis in (0, 1)
    )
    places = functional.pad(torch.cat([x, y], 2), (0, 1), value=1)
    return torch.cat([places, fine.amax(3).amax(2, keepdim=True)], 2)
