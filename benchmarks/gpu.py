"""The CUDA kernels, in device time where the peer allows it, and a whole detector."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision.models.detection.roi_heads import project_masks_on_boxes
from torchvision.ops import roi_align

import opgraft
import opgraft.torch
from benchmarks import detector, nms, paste, peers, pyramid
from benchmarks.device_time import TURNS, race_against_a_fill, race_on_device
from benchmarks.kernels import CLASSES
from benchmarks.measuring import (
    MASK_TOLERANCE,
    Result,
    Workload,
    bandwidth,
    check_agreement,
    faster,
    within,
)
from benchmarks.pytorch import THRESHOLDS
from opgraft.operators.mask_target.function import INPUT_NAMES

Batch = dict[str, torch.Tensor]


def _batches(work: Workload, masks: torch.dtype = torch.uint8) -> list[Batch]:
    first = {name: torch.from_numpy(array).cuda() for name, array in work.inputs.items()}
    return [first | {"gt_masks": first["gt_masks"].to(masks, copy=True)} for _ in range(TURNS)]


def _on_host(tensors: Any) -> list[Any]:
    return [tensor.cpu() for tensor in tensors]


def _against_a_fill(work: Workload, masks: torch.dtype, **options: Any) -> list[float]:
    batches, module = _batches(work, masks), opgraft.torch.MaskTarget(**options)
    expected = opgraft.mask_target(**work.inputs, **options)
    check_agreement(_on_host(module(**batches[0])), expected, MASK_TOLERANCE)
    return race_against_a_fill(lambda turn: module(**batches[turn]), 2 * expected[0].nbytes)


def dense(work: Workload) -> Iterator[Result]:
    for case, target, masks, options in [
        ("Dense, 80 classes, against a fill", 0.85, torch.uint8, {}),
        ("The same from float16 masks", None, torch.float16, {}),
        ("The same with adaptive sampling", None, torch.uint8, {"sample_ratio": 0}),
        ("Dense at 27×27", 0.8, torch.uint8, {"mask_size": 27}),
        ("Dense, 81 classes at 14×14", 0.75, torch.uint8, {"num_classes": 81, "mask_size": 14}),
    ]:
        times = _against_a_fill(work, masks, **{"num_classes": CLASSES, **options})
        yield bandwidth(case, times, target)


def compact(work: Workload) -> Iterator[Result]:
    module, floats = opgraft.torch.MaskTarget(num_classes=0), _batches(work, torch.float32)
    images, instances = floats[0]["gt_masks"].shape[:2]
    mask = floats[0]["matches"] + instances * torch.arange(images, device="cuda")[:, None]
    rois = torch.cat([mask[..., None], floats[0]["rois"]], dim=2).flatten(0, 1)

    def peer(turn: int) -> Any:
        return roi_align(
            floats[turn]["gt_masks"].flatten(0, 1)[:, None], rois, 28, sampling_ratio=2
        )

    def ours(batches: list[Batch], turn: int) -> Any:
        return module(**batches[turn])[0].flatten(0, 1)

    jobs = [partial(ours, _batches(work, masks)) for masks in (torch.uint8, torch.float16)]
    for job in jobs:
        check_agreement([job(0).cpu()], [peer(0).cpu()], MASK_TOLERANCE)
    from_bytes, from_halves, theirs = race_on_device(*jobs, peer)
    yield faster("Compact, 2 samples, against roi_align on float masks", (from_bytes, theirs), 1.5)
    yield faster("The same from float16 masks", (from_halves, theirs))


def drop_in(work: Workload) -> Iterator[Result]:
    def race(masks: Any) -> list[float]:
        inputs = work.inputs | {"gt_masks": np.ascontiguousarray(masks)}
        ours, peer = (
            [peers.project_batch(project, inputs, "cuda") for _ in range(TURNS)]
            for project in (opgraft.torch.project_masks_on_boxes, project_masks_on_boxes)
        )
        check_agreement(_on_host(ours[0]()), _on_host(peer[0]()), MASK_TOLERANCE)
        return race_on_device(lambda turn: ours[turn](), lambda turn: peer[turn]())

    yield faster("The drop-in, against torchvision's function", race(work.inputs["gt_masks"]), 10)
    yield faster("The same on masks one pixel narrower", race(work.inputs["gt_masks"][..., :-1]))


def plugin(work: Workload) -> Iterator[Result]:
    """PyTorch's cast stands in for the one that an engine puts before the plugin."""
    enqueue, stored, cast = peers.plugin_caller(), _batches(work), _batches(work, torch.float16)
    sizes = np.array([*work.inputs["matches"].shape, *work.inputs["gt_masks"].shape[1:]])

    def run(classes: int, with_cast: bool, turn: int) -> Any:
        batch = cast[turn]
        if with_cast:
            batch["gt_masks"].copy_(stored[turn]["gt_masks"])
        outputs = torch.empty(2, *sizes[:2], max(classes, 1), 28, 28, device="cuda")
        tensors = *(batch[name] for name in INPUT_NAMES), *outputs
        data = np.array([tensor.data_ptr() for tensor in tensors])
        stream = torch.cuda.current_stream().cuda_stream
        assert enqueue(classes, sizes.ctypes.data, data.ctypes.data, stream) == 0
        return outputs

    for name, classes in (("dense", CLASSES), ("compact", 0)):
        expected = opgraft.mask_target(**work.inputs, num_classes=classes)
        check_agreement(_on_host(run(classes, True, 0)), expected, MASK_TOLERANCE)
        times = race_on_device(partial(run, classes, False), partial(run, classes, True))
        yield faster(f"The plugin, {name}, on float16 masks, against a cast and the plugin", times)


def relu(_: Workload) -> Iterator[Result]:
    def race(dtype: torch.dtype, ours: Any, peer: Any) -> list[float]:
        x = torch.randn(TURNS, 2**24, dtype=dtype, device="cuda") + 1
        check_agreement(
            [opgraft.torch.thresholded_relu(x[0]).cpu()], [THRESHOLDS[1](x[0], 1, 0).cpu()]
        )
        return race_on_device(lambda turn: ours(x[turn]), lambda turn: peer(x[turn]))

    for dtype in (torch.float32, torch.float16):
        times = race(dtype, opgraft.torch.thresholded_relu, torch.clone)
        yield bandwidth(f"ThresholdedRelu, 16M {dtype}, against a copy", times, 0.9)
    fused = map(peers.between_pointwise_steps, THRESHOLDS)
    case = "The same between two pointwise steps under torch.compile, against F.threshold"
    yield within(case, race(torch.float16, *fused), 1.1)


def pyramid_roi_align(work: Workload) -> Iterator[Result]:
    return pyramid.on_gpu(work)


def fixed_nms(work: Workload) -> Iterator[Result]:
    return nms.on_gpu(work)


def paste_masks(work: Workload) -> Iterator[Result]:
    return paste.on_gpu(work)


def whole_model(work: Workload) -> Iterator[Result]:
    return detector.on_gpu(work)


CASES = (
    dense,
    compact,
    drop_in,
    plugin,
    relu,
    pyramid_roi_align,
    fixed_nms,
    paste_masks,
    whole_model,
)
