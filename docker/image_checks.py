"""Uses an image as its users do: not as root, and with a mounted folder."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from engines import WORKSPACE, Engine

ROOT = Path(__file__).resolve().parents[1]

# Root stands in for a user whom the image has never heard of.
_USER = (os.getuid(), os.getgid()) if os.getuid() else (54321, 54321)
_SHAPES = (
    "rois=1x1x4:2x128x4:2x512x4",
    "gt_masks=1x1x32x32:2x6x800x1216:2x64x1344x1344",
    "matches=1x1:2x128:2x512",
    "cls_targets=1x1:2x128:2x512",
)
_WRITE_INPUTS = """
import numpy as np
np.savez("in.npz", rois=[[[1.0, 1, 7, 7]]], gt_masks=np.ones((1, 1, 9, 9), bool), matches=[[0]],
         cls_targets=[[3]])
"""
_SUM_OUTPUTS = """
import numpy as np
out = np.load("out.npz")
print(round(out["mask_targets"].sum()), round(out["mask_weights"][0, 0, 2].sum()))
"""
# The container has no network, so the weights are random, and the threshold lets all boxes pass.
_DETECTOR = "fasterrcnn_mobilenet_v3_large_320_fpn"
_WRITE_CHECKPOINT = f"""
import torch, torchvision
torch.manual_seed(0)
model = torchvision.models.get_model("{_DETECTOR}", weights_backbone=None, num_classes=3)
model.train().backbone(torch.rand(2, 3, 320, 320))
torch.save(model.state_dict(), "best.pt")
"""
_PRINT_CACHES = """
import huggingface_hub.constants, torch
print(torch.hub.get_dir(), huggingface_hub.constants.HF_HUB_CACHE)
"""
_ENDLESS_FACTORY = "import time\nprint('started', flush=True)\ntime.sleep(600)\n"


class Container:
    def __init__(self, engine: Engine, image: str, folder: Path) -> None:
        self.engine, self.image, self.folder = engine, image, folder

    def command(self, *arguments: str, program: str | None = None) -> list[str]:
        user = ":".join(map(str, _USER))
        return [*self.engine.launcher(self.image, user, self.folder, program), *arguments]

    def run(self, *arguments: str, program: str | None = None, status: int = 0) -> str:
        command = self.command(*arguments, program=program)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == status, f"{arguments}:\n{done.stdout}{done.stderr}"
        return done.stdout


def the_pins_hold_and_a_wrong_one_is_caught(box: Container) -> None:
    checks = json.loads(box.run("doctor", "--json"))["checks"]
    pinned = {c["name"] for c in checks if c["name"].startswith("pin") and c["status"] == "ok"}
    assert pinned == {"pin: ONNX Runtime", "pin: TensorRT-RTX"}, checks
    (box.folder / "wrong.env").write_text("ONNXRUNTIME_VERSION=1.0.0\n")
    assert "change ONNXRUNTIME_VERSION" in box.run("doctor", "--pins=wrong.env", status=1)


def the_demo_runs_and_its_files_are_the_callers(box: Container) -> None:
    print(box.run("demo", "-o", "demo"))
    for name in ("model.onnx", "model.engine", "model.engine.json", "targets.png"):
        status = (box.folder / "demo" / name).stat()
        assert (status.st_uid, status.st_gid) == _USER, name


def an_engine_builds(box: Container) -> None:
    box.run("build", "demo/model.onnx", "-o", "m.engine", *(f"--shape={s}" for s in _SHAPES))
    facts = json.loads(box.run("inspect", "m.engine", "--json"))
    assert facts["profiles"][0]["matches"]["max"] == [2, 512], facts


def a_model_runs(box: Container) -> None:
    box.run("-c", _WRITE_INPUTS, program="python")
    assert "CPU kernel" in box.run("run", "demo/model.onnx", "--inputs=in.npz", "-o", "out.npz")
    sums = box.run("-c", _SUM_OUTPUTS, program="python").split()
    assert sums == [str(80 * 28 * 28), str(28 * 28)], sums


def a_triton_repository_is_written(box: Container) -> None:
    box.run("triton", "demo/model.onnx", "-o", "models")
    assert (box.folder / "models/model/libopgraft_ort.so").is_file()


def pytorch_exports(box: Container) -> None:
    shutil.copy(ROOT / "export/jasper.py", box.folder)
    report = json.loads(box.run("export", "jasper.py:small", "-o", "jasper.onnx", "--json"))
    assert report["custom_nodes"] and report["cases"], report


def a_detector_is_exported_built_and_run(box: Container) -> None:
    box.run("-c", _WRITE_CHECKPOINT, program="python")
    options = "--checkpoint=best.pt", "--arg=box_score_thresh=0"
    box.run("export", f"torchvision:{_DETECTOR}", *options, "-o", "rcnn.onnx")
    box.run("build", "rcnn.onnx", "-o", "rcnn.engine")
    shutil.copy(ROOT / "python/opgraft/detection/samples/cat.jpg", box.folder)
    box.run("predict", "rcnn.onnx", "cat.jpg", "-o", "found", "--min-score=0")
    assert json.loads((box.folder / "found/results.jsonl").read_text())["boxes"]


def downloaded_weights_stay_in_the_mounted_folder(box: Container) -> None:
    folders = box.run("-c", _PRINT_CACHES, program="python").split()
    assert [Path(folder).is_relative_to(WORKSPACE) for folder in folders] == [True, True], folders


def a_signal_stops_it(box: Container) -> None:
    (box.folder / "slow.py").write_text(_ENDLESS_FACTORY)
    command = box.command("export", "slow.py:make", "-o", "never.onnx")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr and any(b"started" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        try:
            # The pipe closes only when every process that holds it has ended.
            process.communicate(timeout=10)
        finally:
            process.kill()


def it_is_not_root_and_holds_no_compiler(box: Container) -> None:
    configuration = box.engine.configuration(box.image)
    assert configuration["User"].partition(":")[0] not in ("", "0", "root")
    assert configuration["Labels"]["org.opencontainers.image.version"] in box.run("--version")
    search = "for name in cc c++ gcc g++ clang nvcc cmake; do command -v $name; done; true"
    assert not (found := box.run("-c", search, program="sh").strip()), found


def check_image(engine: Engine, image: str, with_torch: bool) -> None:
    checks: list[Callable[[Container], None]] = [
        it_is_not_root_and_holds_no_compiler,
        the_pins_hold_and_a_wrong_one_is_caught,
        the_demo_runs_and_its_files_are_the_callers,
        an_engine_builds,
        a_model_runs,
        a_triton_repository_is_written,
    ]
    if with_torch:
        checks += [
            pytorch_exports,
            a_detector_is_exported_built_and_run,
            downloaded_weights_stay_in_the_mounted_folder,
            a_signal_stops_it,
        ]
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, *_USER)
        box = Container(engine, image, Path(folder))
        for check in checks:
            check(box)
            print(f"ok: {check.__name__.replace('_', ' ')}", flush=True)
        size = box.run("-c", "du -sxb / 2>/dev/null; true", program="sh").split()[0]
        print(f"{image} holds {int(size) / 1e9:.2f} GB")
