"""Calls that use the GPU, by the caller's clock, until their results are complete."""

import json
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models.detection.roi_heads import project_masks_on_boxes

import opgraft
import opgraft.torch
from benchmarks import measuring, networks, peers
from benchmarks.kernels import CLASSES
from benchmarks.measuring import (
    MASK_TOLERANCE,
    Call,
    Result,
    Workload,
    check_agreement,
    faster,
    not_run,
    within,
)
from benchmarks.pytorch import THRESHOLDS, both_ways
from opgraft.benchmark import latency
from opgraft.engine.backend import get_backend
from opgraft.runtime.ort.session import choose_device


def _race(*calls: Call) -> list[float]:
    def finished(call: Call) -> None:
        call()
        torch.cuda.synchronize()

    return measuring.race(*(partial(finished, call) for call in calls), seconds=0.5, rounds=7)


def pytorch(work: Workload) -> Iterator[Result]:
    x, dy = torch.randn(2, 64, device="cuda") + 1
    times = _race(*(partial(function, x, 1.0, 0.0) for function in THRESHOLDS))
    yield within("ThresholdedRelu on a tiny tensor, against F.threshold", times)
    both = [partial(both_ways, f, x.clone().requires_grad_(), dy) for f in THRESHOLDS]
    torch.testing.assert_close(both[0](), both[1](), rtol=0, atol=0)
    yield within("The same with backward", _race(*both))
    projections: tuple[Callable[..., Any], ...] = (
        opgraft.torch.project_masks_on_boxes,
        project_masks_on_boxes,
    )
    times = _race(*(peers.project_batch(p, work.inputs, "cuda") for p in projections))
    yield faster("The drop-in, against torchvision's function", times)


def onnx_model(work: Workload) -> Iterator[Result]:
    proto = opgraft.graph.mask_target_model(num_classes=CLASSES)
    expected = opgraft.mask_target(**work.inputs, num_classes=CLASSES)
    resident = {name: torch.from_numpy(array).cuda() for name, array in work.inputs.items()}
    with opgraft.load(proto, device="cuda") as model:
        on_host = model.run(work.inputs)
        check_agreement(list(on_host.values()), expected, MASK_TOLERANCE)
        plain = {name: array.copy() for name, array in on_host.items()}
        out = {name: torch.from_numpy(array).cuda() for name, array in on_host.items()}
        bare = peers.session(proto, work.threads, "cuda")
        stream = torch.cuda.current_stream()
        calls: dict[str, Call] = {
            "Dense MaskTarget, NumPy to NumPy, against a bare CUDA session": partial(
                model.run, work.inputs
            ),
            "The same into arrays of the caller's": partial(model.run, work.inputs, out=plain),
            "From CUDA tensors, with device_outputs": partial(
                model.run, resident, device_outputs=True
            ),
            "From CUDA tensors, with out= and stream=": partial(
                model.run, resident, out=out, stream=stream
            ),
        }
        *times, theirs = _race(*calls.values(), partial(bare.run, None, work.inputs))
    for case, ours in zip(calls, times, strict=True):
        yield faster(case, (ours, theirs))


def cuda_graph(_: Workload) -> Iterator[Result]:
    device = choose_device("cuda")
    with tempfile.TemporaryDirectory() as folder:
        path = networks.export_resnet(Path(folder))
        with (
            opgraft.load(path, device=device, cuda_graph=True) as replayed,
            opgraft.load(path, device=device) as plain,
        ):
            inputs = {plain.inputs[0].name: torch.randn(networks.SHAPE, device="cuda")}
            ours, peer = (partial(model.run, inputs) for model in (replayed, plain))
            check_agreement(list(ours().values()), list(peer().values()), 1e-2)
            yield faster(
                "ResNet-50 in ONNX Runtime with cuda_graph, against without", _race(ours, peer)
            )


def engine(_: Workload) -> Iterator[Result]:
    case = "ResNet-50 engine, copies and compute, against trtexec"
    trtexec = shutil.which("trtexec") or shutil.which("trtexec", path="/usr/src/tensorrt/bin")
    if not trtexec:
        yield not_run(case, "trtexec is not on PATH")
        return
    # Version 11 leaves the copies out and replays a CUDA graph unless it is told otherwise.
    old = get_backend("tensorrt").version.startswith("10.")
    flags = [] if old else ["--includeDataTransfers", "--noCudaGraph"]
    with tempfile.TemporaryDirectory() as folder:
        plan, times = Path(folder, "model.engine"), Path(folder, "times.json")
        opgraft.build(networks.export_resnet(Path(folder)), plan, backend="tensorrt")
        assert opgraft.verify(plan).passed
        with opgraft.load(plan) as model:
            inputs = {model.inputs[0].name: np.zeros(networks.SHAPE, np.float32)}
            ours = latency.measure("", model, inputs, seconds=3)
        command = [trtexec, f"--loadEngine={plan}", f"--exportTimes={times}", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        peer = statistics.median(run["latencyMs"] for run in json.loads(times.read_text())) / 1e3
    yield within(case, ((ours.compute_ms + ours.copies_ms) / 1e3, peer), 1.05)
    yield faster("The same by the clock, from NumPy to NumPy", (ours.p50_ms / 1e3, peer))


CASES = (pytorch, onnx_model, cuda_graph, engine)
