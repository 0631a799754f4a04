"""The real TensorRT-RTX, on a machine whose card it cannot run on."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import opgraft
from tests.doubles.machine import plug_in
from tests.helpers import cases, models, rigs

pytest.importorskip("tensorrt_rtx")

REASON = "does not support NVIDIA H200 (SM 9.0), so this card needs the full TensorRT"


def install(monkeypatch, name, capability):
    plug_in(monkeypatch, name, capability)
    monkeypatch.setitem(sys.modules, "tensorrt", None)


def diagnose(cli):
    return json.loads(cli("doctor", "--json").out)


@pytest.fixture
def h200(monkeypatch):
    install(monkeypatch, "NVIDIA H200", "9.0")


def words(text):
    return " ".join(text.split())


def test_doctor_says_so(h200, cli):
    report = diagnose(cli)
    abilities = report["abilities"]
    assert not abilities["run engines"] and abilities["build TensorRT-RTX engines"]
    (found,) = (check for check in report["checks"] if REASON in check["detail"])
    assert "opgraft[tensorrt]" in found["fix"]


def test_build_warns_and_writes_and_loading_gives_advice_that_works(h200, cli):
    result = cli("build", models.relu(), "-o", "m.engine", *models.RELU_FLAGS)
    assert result.code == 0 and REASON in words(result.err) and Path("m.engine").exists()
    for _ in ("with its manifest", "without"):
        result = cli("verify", "m.engine", "--onnx", "m.onnx")
        assert result.code == 1 and REASON in words(result.err) and "rebuild" not in result.err
        Path("m.engine.json").unlink(missing_ok=True)


def test_the_demo_says_so(h200, cli):
    np.savez("in.npz", **cases.make_inputs())
    assert REASON in cli("demo", "--inputs", "in.npz", "--json").json()["steps"][-1]["result"]


def test_the_gpu_tests_skip_so_that_their_stage_has_not_run(h200):
    with pytest.raises(pytest.skip.Exception, match="needs the full TensorRT"):
        rigs.require_engines("rtx")


@pytest.mark.parametrize("capability", ["7.5", "8.6", "12.0"])
def test_a_supported_card_gets_no_warning(monkeypatch, cli, capability):
    install(monkeypatch, "GeForce", capability)
    with warnings.catch_warnings():
        warnings.simplefilter("error", opgraft.OpgraftWarning)
        opgraft.build(models.relu(), "m.engine", shapes=models.RELU_SHAPES, backend="rtx")
    assert diagnose(cli)["abilities"]["run engines"]
