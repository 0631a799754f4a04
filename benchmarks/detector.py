"""A whole Mask R-CNN on one photograph."""

import copy
import functools
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from torch import Tensor
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import opgraft.torch
from benchmarks import peers
from benchmarks.measuring import Result, Workload, duration, faster, race, take_turns, within
from opgraft.benchmark.layers.ort_profile import read_events

_SIZE = 480, 640
_DETECTIONS = 100


def photograph() -> Tensor:
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        pixels = np.array(image.convert("RGB").resize(_SIZE[::-1]))
    return (torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255).contiguous()


@torch.no_grad()
def normalise(model: Any) -> Any:
    """Make a random backbone act as a trained one, and return its features of the photograph."""
    for name, layer in model.backbone.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.mul_(0.2 if name.endswith("bn3") else 1)
    images = model.transform(list(photograph()))[0].tensors
    if model.transform.fixed_size:  # its last maps have one pixel, which has no variance
        images = torch.cat([images, images.flip(1), images.flip(2), images.flip(3)])
    features = model.backbone.train()(images)
    model.eval()
    return features


@functools.cache
@torch.no_grad()
def busy_model() -> Any:
    """Random weights, with the class weights scaled until the list of detections is full."""
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(weights_backbone=None).eval()
    features, (images, _) = normalise(model), model.transform(list(photograph()))
    proposals, _ = model.rpn(images, features)
    for _ in range(20):
        model.roi_heads.box_predictor.cls_score.weight *= 2
        (found,), _ = model.roi_heads(features, proposals, images.image_sizes)
        if len(found["boxes"]) == _DETECTIONS:
            return model
    raise RuntimeError(f"the model never finds {_DETECTIONS} objects")


@torch.no_grad()
def finding(count: int, model: Any, images: Tensor) -> Any:
    """Return a copy whose score threshold lets only the best `count` objects through."""
    model = copy.deepcopy(model)
    if len(scores := model(list(images))[0]["scores"]) > count:
        getattr(model, "roi_heads", model).score_thresh = float(
            scores[count - 1 : count + 1].mean()
        )
    return model


def _check_boxes(found: Any, expected: Tensor, pixels: float, share: float) -> None:
    apart = (expected.cpu()[:, None] - torch.as_tensor(found).cpu()).abs().amax(2).amin(1)
    if (paired := float((apart <= pixels).float().mean())) < share:
        raise AssertionError(f"only {paired:.0%} of the boxes are within {pixels} px")


def legacy_export(model: Any, images: Tensor, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        options: dict[str, Any] = {"input_names": ["image"], "dynamic_axes": {"image": [1, 2]}}
        torch.onnx.export(model, (list(images),), path, dynamo=False, **options)


def _our_share(path: Path, threads: int, feed: dict[str, Any]) -> Result:
    session = peers.file_session(path, threads, profile=path.parent / "profile")
    for _ in range(3):
        session.run(None, feed)
    session.end_profiling()
    events = read_events(path.parent)
    first, *warm = (event for event in events if event["name"] == "model_run")
    nodes = (e for e in events if e["cat"] == "Node" and e["ts"] > first["ts"] + first["dur"])
    operators = "PyramidRoiAlign", "FixedNms", "PasteMasks"
    ours = sum(event["dur"] for event in nodes if event["args"]["op_name"] in operators)
    whole = sum(event["dur"] for event in warm)
    part, run = (duration(total / len(warm) / 1e6) for total in (ours, whole))
    case = "Our three operators, within the whole model's time"
    return Result(case, part, run, f"{ours / whole:.1%} of it", "under 10%", ours < whole / 10)


def _whole_model(count: int, targets: tuple[float, float], work: Workload) -> Iterator[Result]:
    """`targets` are against OpenVINO and against ONNX Runtime."""
    torch.set_num_threads(work.threads)
    model = finding(count, busy_model(), images := photograph())
    feed, legacy_feed = {"images": images.numpy()}, {"image": images[0].numpy()}
    eager = torch.no_grad()(functools.partial(model, list(images)))
    with tempfile.TemporaryDirectory() as folder:
        ours, for_cpu, theirs = (Path(folder, f"{n}.onnx") for n in ("ours", "cpu", "legacy"))
        # The boxes of every runtime are compared below.
        opgraft.export(model, images, ours, verify=False)
        opgraft.convert(ours, for_cpu, target="cpu", verify=False)
        legacy_export(model, images, theirs)
        loaded = opgraft.load(ours, device="cpu", threads=work.threads)
        own_session, legacy = (peers.file_session(path, work.threads) for path in (for_cpu, theirs))
        openvino = peers.openvino(theirs, legacy_feed, work.threads)
        calls = (
            lambda: loaded.run(feed)["boxes"][0, :count],
            lambda: own_session.run(None, feed)[0][0, :count],
            lambda: openvino(legacy_feed)[0],
            lambda: legacy.run(None, legacy_feed)[0],
        )
        expected = eager()[0]["boxes"]
        for call in calls:
            _check_boxes(call(), expected, 0.01, 0.9)
        load, own, *others = take_turns(*calls, eager)
        case = f"maskrcnn_resnet50_fpn on 480×640 with {len(expected)} objects, opgraft.load"
        yield faster(
            f"{case}, against the legacy export in OpenVINO", (load, others[0]), targets[0]
        )
        yield faster("The same, against it in ONNX Runtime", (load, others[1]), targets[1])
        yield faster("The same, against eager PyTorch", (load, others[2]), 1.3)
        yield within("The --target cpu file in one's own session, against load", (own, load), 1.05)
        yield _our_share(for_cpu, work.threads, feed)


def ten_objects(work: Workload) -> Iterator[Result]:
    return _whole_model(10, (1.6, 1.9), work)


def hundred_objects(work: Workload) -> Iterator[Result]:
    return _whole_model(100, (2.1, 2.1), work)


def small_model(work: Workload) -> Iterator[Result]:
    """Its backbone is one layer, so the heads take nearly all of the time."""
    torch.set_num_threads(work.threads)
    torch.manual_seed(0)
    backbone: Any = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels, images = 8, torch.rand(1, 3, 64, 64)
    parts = {
        "rpn_anchor_generator": AnchorGenerator(((8, 16),), ((1.0,),)),
        "box_roi_pool": MultiScaleRoIAlign(["0"], 7, 2),
        "mask_roi_pool": MultiScaleRoIAlign(["0"], 14, 2),
    }
    model = finding(2, MaskRCNN(backbone, 3, min_size=64, max_size=64, **parts).eval(), images)
    eager = torch.no_grad()(functools.partial(model, list(images)))
    with tempfile.TemporaryDirectory() as folder:
        opgraft.export(model, images, path := Path(folder, "small.onnx"), verify=False)
        loaded = opgraft.load(path, device="cpu", threads=work.threads)
    ours = functools.partial(loaded.run, {"images": images.numpy()})
    _check_boxes(ours()["boxes"][0], eager()[0]["boxes"], 0.01, 1)
    case = "A small Mask R-CNN with 2 objects, against eager PyTorch"
    yield faster(case, race(ours, eager, rounds=9), 1)


def on_gpu(work: Workload) -> Iterator[Result]:
    model, images = copy.deepcopy(busy_model()).cuda(), photograph().cuda()
    replay = opgraft.torch.Detector(model).capture(images)

    def waited_for(call: Any, *arguments: Any) -> None:
        call(*arguments)
        torch.cuda.synchronize()

    with torch.no_grad():
        _check_boxes(replay(images)["boxes"][0], model(list(images))[0]["boxes"], 2, 0.9)
        times = race(
            functools.partial(waited_for, functools.partial(replay, copy=False), images),
            functools.partial(waited_for, model, list(images)),
        )
    case = "maskrcnn_resnet50_fpn on 480×640 as one CUDA graph in float16, against torchvision"
    yield faster(case, times, 20)


CASES = (ten_objects, hundred_objects, small_model)
