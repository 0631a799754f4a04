"""The demo, bench and inspect commands, and what all commands share."""

import logging
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

import opgraft
from opgraft import graph
from opgraft.cli import main
from opgraft.doctor import inspection
from opgraft.engine import backend
from tests.helpers import cases, models
from tests.helpers.processes import python


def test_the_demo_needs_no_torch(workdir):
    script = "import sys; sys.modules['torch'] = None; from opgraft.cli import main; main(['demo'])"
    table = python(script).out
    assert all(word in table for word in ("CPU kernel", "worst error", "speed-up", "targets.png"))
    assert Path("out/model.engine").exists() == backend.is_installed("rtx")
    picture = matplotlib.image.imread("out/targets.png")
    assert len(np.unique(picture.reshape(-1, 4), axis=0)) > 50
    operators = [node["op_type"] for node in inspection.inspect("out/model.onnx")["nodes"]]
    assert operators == ["MaskTarget", "ThresholdedReluEx"]
    assert float(re.search(r"mask AP ([\d.]+)", table)[1]) > 0.7 and "FAILED" not in table
    assert Path("out/shapes.engine").exists() == backend.is_installed("rtx")
    assert matplotlib.image.imread("out/detections.png").shape == (256, 4 * 256, 3)


def test_the_demo_takes_inputs_and_does_without_a_builder(cli, monkeypatch):
    monkeypatch.setattr(backend, "is_installed", lambda name: False)
    np.savez("in.npz", **cases.make_inputs(dtype="bool", index="float32"))
    report = cli("demo", "--inputs", "in.npz", "-o", "a/b", "--json").json()
    assert report["steps"][0]["result"] == "mask_targets (2, 5, 80, 28, 28)"
    assert report["steps"][-1]["where"] == "not run"
    assert report["files"] == ["a/b/model.onnx", "a/b/targets.png"]
    np.savez("in.npz", **cases.make_inputs(rois=0))
    cli("demo", "--inputs", "in.npz").fails("nothing to show")


def test_bench_compares_models(cli):
    paths = models.relu("a.onnx"), models.relu("b.onnx", dtype="float16")
    flags = "--runs", 20, "--seconds", 0, "--shape", "x=3x5"
    results = cli("bench", *paths, *flags, "--plot", "plot.png", "--json").json()["results"]
    assert [(r["model"], r["runs"], r["shapes"]) for r in results] == [
        (path, 20, {"x": [3, 5]}) for path in paths
    ]
    assert all(0 < r["p50_ms"] <= r["p90_ms"] <= r["p99_ms"] for r in results)
    assert matplotlib.image.imread("plot.png").std() > 0
    assert "copies ms" in cli("bench", *paths, *flags).out
    cli("bench", *paths, "--plot", "plot.txt").fails(".png", code=2)


def test_inspect_shows_tensors_and_nodes(cli):
    facts = cli("inspect", models.mask_target(preset="mmdet"), "--json").json()
    assert facts["inputs"][1] == {"name": "gt_masks", "dtype": "uint8", "shape": list("BMHW")}
    assert facts["nodes"][0]["options"]["clip"] == 1
    assert "(B, N, 3, 4, 4)" in cli("inspect", "m.onnx").out


def test_names_from_a_file_stay_text(cli):
    models.save(models.rename(graph.thresholded_relu_model(), "x", "[red]\x1b[2Jx"))
    assert r"[red]\x1b[2Jx" in cli("inspect", "m.onnx").out


def test_usage_and_version(cli):
    cli("runn").fails("No such command", code=2)
    cli("build", "m.onnx").fails("--output", code=2)
    assert cli("--version").out == f"opgraft {opgraft.__version__}\n"


def test_only_debug_shows_a_traceback(cli):
    cli("inspect", "absent.onnx").fails("does not exist")
    with pytest.raises(opgraft.OpgraftError):
        main(["inspect", "absent.onnx", "--debug"])
    assert logging.getLogger("opgraft").level == logging.NOTSET


def test_a_terminal_shows_progress(workdir):
    Path("in").mkdir()
    for name in "abc":
        np.save(f"in/{name}.npy", np.ones((1, 1), np.float32))
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "opgraft", "run", models.relu(), "-i", "in", "-o", "out"]
    subprocess.run(command, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"3/3" in os.read(reader, 1 << 16)
