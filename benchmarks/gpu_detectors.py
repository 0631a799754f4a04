"""Whole detectors on a GPU: the ONNX file, the engine, and `predict` on a video.

`python -m benchmarks.gpu_detectors` only makes the files, side by side. They are kept in the folder
that OPGRAFT_BENCHMARK_FILES names, so that `make gpu-check` can make them while its tests run.
"""

import copy
import functools
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.models.detection import retinanet_resnet50_fpn

import opgraft
import opgraft.torch
from benchmarks import peers
from benchmarks.detector import _check_boxes, busy_model, finding, legacy_export, photograph
from benchmarks.device_time import race_with_waits
from benchmarks.measuring import Result, Workload, faster, take_turns, within
from benchmarks.one_stage import lively
from benchmarks.predicting import _write_video

_OBJECTS = 10
_VIDEO_SIZE = 1080, 1920
_FRAMES = 200
# How many of float32's boxes a float16 model must find, and how closely.
_PIXELS, _SHARE = 2, 0.8


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _path(name: str) -> Path:
    return Path(os.environ.get("OPGRAFT_BENCHMARK_FILES") or _scratch().name, name)


def _frame() -> np.ndarray:
    pixels = (photograph()[0].permute(1, 2, 0) * 255).round().byte().numpy()
    return np.array(Image.fromarray(pixels).resize(_VIDEO_SIZE[::-1]))


def _retinanet() -> Any:
    return finding(_OBJECTS, lively(retinanet_resnet50_fpn, 1), photograph())


def _exported(name: str) -> Path:
    """The file has float16 and a fixed size. The cases compare its boxes with their peer's."""
    if not (path := _path(f"{name}.onnx")).exists():
        model, images = _retinanet() if name == "one_stage" else busy_model(), photograph()
        if name == "video":
            model = finding(_OBJECTS, model, images)
            model = opgraft.torch.Detector(model, pixels="uint8", masks="crops")
            images = torch.from_numpy(_frame())[None]
        opgraft.export(model, images, path, dynamic_shapes={}, precision="fp16", verify=False)
    return path


def _built(name: str) -> Path:
    """`build` skips an engine that is already there."""
    opgraft.build(_exported(name), path := _path(f"{name}.engine"))
    return path


def _legacy(name: str) -> Path:
    if not (path := _path(f"{name}.legacy.onnx")).exists():
        legacy_export(busy_model(), photograph(), partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


def _on_device(model: opgraft.Model) -> Any:
    """Return a call that reads its image on the GPU and leaves its results there."""
    return functools.partial(model.run, {"images": photograph().cuda()}, device_outputs=True)


def onnx_file(work: Workload) -> Iterator[Result]:
    with opgraft.load(_exported("two_stage"), device="cuda", cuda_graph=True) as model:
        legacy = peers.file_session(_legacy("two_stage"), work.threads, device="cuda")
        binding, image = legacy.io_binding(), photograph()[0].cuda()
        binding.bind_input("image", "cuda", 0, np.float32, list(image.shape), image.data_ptr())

        def peer() -> None:
            # The results' sizes depend on the data, so each run allocates its own.
            for output in legacy.get_outputs():
                binding.bind_output(output.name, "cuda")
            legacy.run_with_iobinding(binding)

        ours = _on_device(model)
        peer()
        expected = torch.from_numpy(binding.get_outputs()[0].numpy())
        _check_boxes(ours()["boxes"].numpy()[0], expected, _PIXELS, _SHARE)
        times = race_with_waits(ours, peer)
    case = "maskrcnn_resnet50_fpn on 480×640 in ONNX Runtime in float16, against the legacy export"
    yield faster(case, times, 10)


def _against_torchvision(name: str, original: Any) -> list[float]:
    with opgraft.load(_built(name), cuda_graph=True) as model, torch.no_grad():
        ours = _on_device(model)
        peer = functools.partial(copy.deepcopy(original).cuda(), list(photograph().cuda()))
        _check_boxes(ours()["boxes"].numpy()[0], peer()[0]["boxes"], _PIXELS, _SHARE)
        return race_with_waits(ours, peer)


def engine(_: Workload) -> Iterator[Result]:
    case = "maskrcnn_resnet50_fpn on 480×640 as a float16 engine, against torchvision"
    yield faster(case, _against_torchvision("two_stage", busy_model()), 25)


def one_stage(_: Workload) -> Iterator[Result]:
    case = "retinanet_resnet50_fpn on 480×640 as a float16 engine, against torchvision"
    yield faster(case, _against_torchvision("one_stage", _retinanet()))


def video(_: Workload) -> Iterator[Result]:
    """The model alone gets a frame that is already on the GPU, and leaves its results there."""
    with opgraft.load(_built("video")) as model:
        _write_video(clip := _path("clip.mp4"), [frame := _frame()], _FRAMES)
        feed = {"images": torch.from_numpy(frame)[None].cuda()}

        def predict() -> None:
            counts = [len(found.boxes) for found in opgraft.predict(model, clip, min_score=0)]
            assert len(counts) == _FRAMES and any(counts)

        def alone() -> None:
            for _ in range(_FRAMES):
                model.run(feed, device_outputs=True)

        predict()
        times = take_turns(predict, alone, rounds=3)
    case = "A frame of predict on 1080p video, against the engine alone"
    yield within(case, [time / _FRAMES for time in times], 1 / 0.8)  # 80% of its frames per second


CASES = (onnx_file, engine, one_stage, video)

if __name__ == "__main__":
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_built, name) for name in ("two_stage", "one_stage", "video")]
        for job in [pool.submit(_legacy, "two_stage"), *jobs]:
            print(f"made {job.result().name}")
