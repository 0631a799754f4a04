"""A whole Mask R-CNN on one photograph."""

import functools
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from matplotlib import cbook
from torch import Tensor
from torchvision.models.detection import maskrcnn_resnet50_fpn

import opgraft.torch
from benchmarks.measuring import Result, Workload, duration, faster, race
from opgraft.benchmark.layers.ort_profile import read_events
from opgraft.inputs.images.decoding import read_photograph
from opgraft.onnx_model.io.loading import read_model
from opgraft.onnx_model.metadata.detector import as_batch
from opgraft.operators import records
from opgraft.runtime.ort.model import OrtModel

_SHAPE = 1, 3, 480, 640
_DETECTIONS = 100
_ROUNDS = 7


def photograph() -> Tensor:
    pixels = read_photograph(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    pixels = pixels / 255
    return torch.from_numpy(as_batch([pixels.transpose(2, 0, 1)], _SHAPE))


@functools.cache
@torch.no_grad()
def busy_model() -> Any:
    """Random weights, with the class weights scaled until the list of detections is full."""
    torch.manual_seed(0)
    model, images = maskrcnn_resnet50_fpn(weights_backbone=None).eval(), list(photograph())
    # As in a trained network, the features are normalised, and each block adds only a little.
    for name, layer in model.backbone.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.mul_(0.2 if name.endswith("bn3") else 1)
    model.backbone.train()(model.transform(images)[0].tensors)
    model.eval()
    for _ in range(20):
        model.roi_heads.box_predictor.cls_score.weight *= 2
        if len(model(images)[0]["boxes"]) == _DETECTIONS:
            return model
    raise RuntimeError(f"the model never finds {_DETECTIONS} objects")


def _check_boxes(found: Any, expected: Tensor, pixels: float, share: float) -> None:
    apart = (expected.cpu()[:, None] - torch.as_tensor(found).cpu()).abs().amax(2).amin(1)
    if (paired := float((apart <= pixels).float().mean())) < share:
        raise AssertionError(f"only {paired:.0%} of the boxes are within {pixels} px")


def _plain_session(path: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.register_custom_ops_library(opgraft.ort_library())
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _our_share(path: Path, threads: int, feed: dict[str, Any]) -> Result:
    def profiled(options: Any) -> None:
        options.enable_profiling, options.profile_file_prefix = True, f"{path.parent}/profile"

    with OrtModel(read_model(path), "cpu", threads, configure=profiled) as model:
        for _ in range(_ROUNDS):
            model.run(feed)
    events = read_events(path.parent)
    first, *warm = (event for event in events if event["name"] == "model_run")
    nodes = (e for e in events if e["cat"] == "Node" and e["ts"] > first["ts"] + first["dur"])
    ours = sum(event["dur"] for event in nodes if event["args"]["op_name"] in records())
    whole = sum(event["dur"] for event in warm)
    part, run = (duration(total / len(warm) / 1e6) for total in (ours, whole))
    case = "Our three operators, within the whole model's time"
    return Result(case, part, run, f"{ours / whole:.1%} of it", "under 10%", ours < whole / 10)


@torch.no_grad()
def whole_model(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    model, images = busy_model(), photograph()
    feed, expected = {"images": images.numpy()}, model(list(images))[0]["boxes"]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        ours, theirs = Path(folder, "ours.onnx"), Path(folder, "legacy.onnx")
        opgraft.export(model, images, ours)
        torch.onnx.export(
            model,
            (list(images),),
            theirs,
            dynamo=False,
            input_names=["image"],
            dynamic_axes={"image": [1, 2]},
        )
        calls = (
            functools.partial(_plain_session(ours, work.threads).run, None, feed),
            functools.partial(
                _plain_session(theirs, work.threads).run, None, {"image": feed["images"][0]}
            ),
            lambda: model(list(images)),
        )
        with opgraft.load(ours, device="cpu", threads=work.threads) as loaded:
            _check_boxes(loaded.run(feed)["boxes"][0], expected, 0.01, 0.95)
            run = functools.partial(loaded.run, feed)
            fastest, plain, old, eager = race(run, *calls, seconds=0, rounds=_ROUNDS)
        case = "maskrcnn_resnet50_fpn on 480×640 with opgraft.load"
        yield faster(f"{case}, against PyTorch's legacy export", (fastest, old), 2)
        yield faster("The same, against eager PyTorch", (fastest, eager), 1.3)
        case = "In a session of one's own, which has no Winograd convolutions"
        yield faster(f"{case}, against the legacy export", (plain, old))
        yield faster("The same, against eager PyTorch", (plain, eager))
        yield _our_share(ours, work.threads, feed)


def on_gpu(work: Workload) -> Iterator[Result]:
    model, images = busy_model().cuda(), photograph().cuda()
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


CASES = (whole_model,)
