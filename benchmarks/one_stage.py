"""One-stage detectors on one photograph, against the legacy export in its fastest runtime."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchvision.models import detection

import opgraft
from benchmarks import peers
from benchmarks.detector import _check_boxes, finding, legacy_export, normalise, photograph
from benchmarks.measuring import Result, Workload, faster, race, take_turns

_OBJECTS = 10


@torch.no_grad()
def lively(build: Callable[..., Any], spread: float) -> Any:
    """Random weights, with which the logits have this standard deviation."""
    torch.manual_seed(0)
    model = build(weights_backbone=None).eval()
    features, head = list(normalise(model).values()), model.head.classification_head
    gain = spread / head(features).std()
    for name, layer in head.named_modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.bias is not None:
            layer.weight.mul_(gain if name == "cls_logits" or "module_list" in name else 1)
    return model


def _against_the_legacy_export(
    name: str, model: Any, measure: Callable[..., list[float]], target: float, work: Workload
) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    images = photograph()
    feed, legacy_feed = {"images": images.numpy()}, {"image": images[0].numpy()}
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.onnx"), Path(folder, "legacy.onnx")
        opgraft.export(model, images, ours, verify=False)  # the boxes are compared below
        legacy_export(model, images, theirs)
        loaded = opgraft.load(ours, device="cpu", threads=work.threads)
        legacy = peers.file_session(theirs, work.threads)
        openvino = peers.openvino(theirs, legacy_feed, work.threads)
    calls = (
        lambda: loaded.run(feed)["boxes"][0],
        lambda: openvino(legacy_feed)[0],
        lambda: legacy.run(None, legacy_feed)[0],
    )
    with torch.no_grad():
        expected = model(list(images))[0]["boxes"]
    for call in calls:
        _check_boxes(call(), expected, 0.01, 0.9)
    load, *others = measure(*calls)
    cases = f"{name}, against the legacy export in OpenVINO", "The same, against it in ONNX Runtime"
    for case, other in zip(cases, others, strict=True):
        yield faster(case, (load, other), target)


def retinanet(work: Workload) -> Iterator[Result]:
    model = finding(_OBJECTS, lively(detection.retinanet_resnet50_fpn, 1), photograph())
    name = f"retinanet_resnet50_fpn on 480×640 with {_OBJECTS} objects"
    return _against_the_legacy_export(name, model, take_turns, 1.7, work)


def ssdlite(work: Workload) -> Iterator[Result]:
    model = finding(_OBJECTS, lively(detection.ssdlite320_mobilenet_v3_large, 1), photograph())
    name = f"ssdlite320_mobilenet_v3_large on 480×640 with {_OBJECTS} objects"
    return _against_the_legacy_export(name, model, partial(race, rounds=9), 1.1, work)


def ssdlite_crowded(work: Workload) -> Iterator[Result]:
    model = lively(detection.ssdlite320_mobilenet_v3_large, 1)
    name = "ssdlite320_mobilenet_v3_large with every class above the threshold"
    return _against_the_legacy_export(name, model, partial(race, rounds=9), 6, work)


CASES = (retinanet, ssdlite, ssdlite_crowded)
