"""The PyTorch operators on the CPU."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torchvision
from torchvision.models.detection import maskrcnn_resnet50_fpn, roi_heads

import opgraft.torch
from benchmarks import peers
from benchmarks.measuring import (
    MASK_TOLERANCE,
    Result,
    Workload,
    check_agreement,
    duration,
    extra_peak_bytes,
    faster,
    megabytes,
    race,
    timed,
    within,
)

_PROJECTIONS = opgraft.torch.project_masks_on_boxes, roi_heads.project_masks_on_boxes
THRESHOLDS: list[Callable[..., Any]] = [
    opgraft.torch.thresholded_relu,
    torch.nn.functional.threshold,
]
_STEPS = 3


def drop_in(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    ours, peer = (peers.project_batch(project, work.inputs) for project in _PROJECTIONS)
    check_agreement(ours(), peer(), MASK_TOLERANCE)
    yield faster("The drop-in, against torchvision's function", race(ours, peer), 100)
    small, large = extra_peak_bytes(ours), extra_peak_bytes(peer)
    yield Result(
        "The drop-in's extra peak memory",
        megabytes(small),
        megabytes(large),
        f"{small / large:.1%} of it",
        "2% or less",
        small <= large / 50,
    )


def both_ways(function: Callable[..., Any], x: torch.Tensor, dy: torch.Tensor) -> list[Any]:
    y = function(x, 1.0, 0.0)
    return [y.detach(), *torch.autograd.grad(y, x, dy)]


def relu(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    x, dy = torch.randn(2**24).add_(1).requires_grad_(), torch.randn(2**24)
    ours, peer = (partial(both_ways, function, x, dy) for function in THRESHOLDS)
    check_agreement(ours(), peer())
    case = "ThresholdedRelu forward and backward, 16M float32, against F.threshold"
    yield within(case, race(ours, peer, seconds=2), 1)


def tiny_relu(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    x, dy = torch.randn(1, 8, 8) + 1, torch.randn(1, 8, 8)
    forward = [partial(function, x, 1.0, 0.0) for function in THRESHOLDS]
    check_agreement([forward[0]()], [forward[1]()])
    yield within("ThresholdedRelu on a tiny tensor, against F.threshold", race(*forward), 1.2)
    both = [partial(both_ways, f, x.clone().requires_grad_(), dy) for f in THRESHOLDS]
    check_agreement(both[0](), both[1]())
    yield within("The same with backward", race(*both), 1.5)


def compiled(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    x = torch.randn(2**22)
    ours, peer = (partial(peers.between_pointwise_steps(f), x) for f in THRESHOLDS)
    check_agreement([ours()], [peer()])
    case = "ThresholdedRelu between two pointwise steps under torch.compile, 4M float32"
    yield within(case, race(ours, peer), 1.1)


def tiny(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    masks, box, index = torch.rand(1, 8, 8), torch.tensor([[1.0, 1, 6, 7]]), torch.tensor([0])
    rois = torch.cat([index[:, None], box], dim=1)
    peer = partial(torchvision.ops.roi_align, masks[None], rois, 2)
    batch = box[None], masks[None], index[None], index[None]
    options: dict[str, Any] = {"num_classes": 0, "mask_size": 2, "preset": "torchvision"}
    calls: dict[str, Callable[[], Any]] = {
        "MaskTarget": partial(opgraft.torch.MaskTarget(**options), *batch),
        "mask_target": partial(opgraft.torch.mask_target, *batch, **options),
        "The drop-in": partial(opgraft.torch.project_masks_on_boxes, masks, box, index, 2),
    }
    for call in calls.values():
        check_agreement([call()[0].flatten()], [peer().flatten()], MASK_TOLERANCE)
    theirs, *times = race(peer, *calls.values(), seconds=0.5)
    for name, ours in zip(calls, times, strict=True):
        target = 1 if name == "The drop-in" else 2
        yield within(f"{name} on a tiny tensor, against roi_align", (ours, theirs), target)


def _training_targets(work: Workload) -> list[dict[str, torch.Tensor]]:
    targets = []
    for padded in torch.from_numpy(work.inputs["gt_masks"]):
        masks = padded[padded.flatten(1).any(dim=1).bool()]
        boxes = torchvision.ops.masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
        labels = torch.ones(len(masks), dtype=torch.int64)
        targets.append({"masks": masks, "boxes": boxes, "labels": labels})
    return targets


def training_step(work: Workload) -> Iterator[Result]:
    """Time the function inside real steps: whole steps vary by more than it takes."""
    torch.set_num_threads(work.threads)
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=81)
    targets = _training_targets(work)
    images = [torch.rand(3, *target["masks"].shape[1:]) for target in targets]
    spent: list[list[float]] = []

    def both(*arguments: Any) -> Any:
        spent.append([timed(partial(project, *arguments)) for project in _PROJECTIONS])
        return _PROJECTIONS[0](*arguments)

    def step() -> None:
        model.zero_grad()
        torch.stack([*model(images, targets).values()]).sum().backward()

    with mock.patch.object(roi_heads, "project_masks_on_boxes", both):
        step()
    whole = statistics.median(timed(step) for _ in range(_STEPS))
    ours, peer = map(sum, zip(*spent, strict=True))
    share = f"saves {(peer - ours) / whole:.2%} of the step's {duration(whole)}"
    case = "The drop-in inside a maskrcnn_resnet50_fpn training step"
    yield Result(case, duration(ours), duration(peer), share)


CASES = (drop_in, relu, tiny_relu, compiled, tiny, training_step)
