"""What `predict` adds to the model's own time, and the memory that photographs and videos take."""

import contextlib
import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

import opgraft
from benchmarks.detector import busy_model, finding, photograph
from benchmarks.measuring import Result, Workload, megabytes, take_turns, within

_OBJECTS = 10
_PHOTOGRAPHS = 4
_FRAMES = 200, 2000
_LARGE = 4000, 3000
_DEMO = Path(opgraft.__file__).parent / "demo/shapes"

# A child's ru_maxrss starts at its parent's, so the child reports its own peak.
_REPORTING_PEAK = """
import atexit, opgraft.cli
atexit.register(lambda: print(open("/proc/self/status").read()))
opgraft.cli.main()
"""

_stack = contextlib.ExitStack()


def _peak_bytes(*arguments: object) -> int:
    """Run a command in a new process."""
    command = [sys.executable, "-c", _REPORTING_PEAK, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return int(re.findall(r"VmHWM:\s+(\d+) kB", output)[-1]) * 1024


def _growth(case: str, larger: int, smaller: int, at_most: float) -> Result:
    outcome, target = f"{megabytes(larger - smaller)} more", f"{megabytes(at_most)} or less"
    met = larger - smaller <= at_most
    return Result(case, megabytes(larger), megabytes(smaller), outcome, target, met)


@functools.cache
def _folder() -> Path:
    """Save the weights of the standard Mask R-CNN, and one photograph at two sizes."""
    folder = Path(_stack.enter_context(tempfile.TemporaryDirectory()))
    picture = Image.fromarray((photograph()[0].permute(1, 2, 0) * 255).round().byte().numpy())
    picture.save(folder / "small.jpg", quality=95)
    picture.resize(_LARGE).save(folder / "large.jpg", quality=95)
    torch.save(busy_model().state_dict(), folder / "weights.pt")
    return folder


@functools.cache
def _export(name: str) -> int:
    """Export the model as NAME.onnx, checked on NAME.jpg, and return the peak of memory."""
    folder = _folder()
    threshold = finding(_OBJECTS, busy_model(), photograph()).roi_heads.score_thresh
    return _peak_bytes(
        *("export", "torchvision:maskrcnn_resnet50_fpn", "--checkpoint", folder / "weights.pt"),
        *("--arg", f"box_score_thresh={threshold}", "--arg", "eps=1e-5"),
        *("--inputs", folder / f"{name}.jpg", "-o", folder / f"{name}.onnx"),
    )


def over_a_folder(work: Workload) -> Iterator[Result]:
    _export("small")
    (photographs := _folder() / "photographs").mkdir()
    with Image.open(_folder() / "small.jpg") as picture:
        feed = {"images": np.asarray(picture)[None]}
    for number in range(_PHOTOGRAPHS):
        (photographs / f"{number}.jpg").hardlink_to(_folder() / "small.jpg")
    with opgraft.load(_folder() / "small.onnx", device="cpu", threads=work.threads) as model:

        def predict() -> None:
            # With no least score, the model does the same work in both.
            for found in opgraft.predict(model, photographs, min_score=0):
                found.rle()
                found.draw().save(_folder() / "drawn.jpg")

        model.run(feed)
        times = take_turns(
            predict, lambda: [model.run(feed) for _ in range(_PHOTOGRAPHS)], rounds=3
        )
    case = "predict on a folder, with run lengths and drawn copies, against Mask R-CNN alone"
    yield within(case, [time / _PHOTOGRAPHS for time in times], 1.1)


def large_photograph(work: Workload) -> Iterator[Result]:
    _export("small")
    command = "predict", _folder() / "small.onnx", "-o", _folder() / "found", "--min-score", 0
    large, small = (_peak_bytes(*command, _folder() / f"{name}.jpg") for name in ("large", "small"))
    yield _growth("The memory of predict on 12 megapixels, against 0.3", large, small, 300e6)


def large_export(work: Workload) -> Iterator[Result]:
    case = "The memory of export with 12 megapixels, against 0.3"
    yield _growth(case, _export("large"), _export("small"), 1e9)


def _write_video(path: Path, frames: list[np.ndarray], count: int) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 25, {"preset": "ultrafast"})
        stream.height, stream.width = frames[0].shape[:2]
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(frames[number % len(frames)], "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def long_video(work: Workload) -> Iterator[Result]:
    """The demo's small Mask R-CNN, since the standard one would take two hours."""
    with tempfile.TemporaryDirectory() as folder:
        frames = [np.asarray(Image.open(path)) for path in sorted(_DEMO.glob("images/*.jpg"))]
        command, peaks = ("predict", _DEMO / "shapes.onnx", "-o", Path(folder, "found")), []
        for count in _FRAMES:
            _write_video(video := Path(folder, f"{count}.mp4"), frames, count)
            peaks.append(_peak_bytes(*command, video))
    case = "The memory of predict on a video of {1:,} frames, against {0}".format(*_FRAMES)
    yield _growth(case, peaks[1], peaks[0], 10e6)


CASES = (over_a_folder, long_video, large_photograph, large_export)
