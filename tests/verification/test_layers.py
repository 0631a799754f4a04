"""Where it went wrong."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from tests.helpers import models, planting, rigs
from tests.helpers.checks import against, halved, normal
from tests.helpers.sessions import session

TOLERANCES = {"fp32": 2e-4, "fp16": 3e-2}
rig = rigs.fixture(rigs.DOUBLES + rigs.CARDS)


@pytest.mark.filterwarnings("ignore::opgraft.OpgraftWarning")
@pytest.mark.parametrize(
    ("count", "least"), [(1, 40), pytest.param(3, 219, marks=pytest.mark.stress)]
)
def test_planted_faults_are_all_caught_and_nearly_all_placed(count, least):
    rng, kinds, misplaced = np.random.default_rng(0), Counter(), []
    for healthy in list(planting.healthy_models())[:count]:
        inputs = {"x": normal(*opgraft.load(healthy).inputs[0].shape, seed=1)}
        (right,) = session(healthy, library=False).run(None, inputs)
        halved(models.save(healthy), verify=False)
        for precision, model in (("fp32", healthy), ("fp16", onnx.load("h.onnx"))):
            assert opgraft.verify(model, inputs, onnx_path="m.onnx", device="cpu").passed
            # With a margin, since this plain session does not round as float16 does.
            allowed = 1.25 * TOLERANCES[precision] * (np.abs(right) + np.median(np.abs(right)))
            for kind, node, faulty in planting.planted(model, rng):
                if (
                    np.abs(session(faulty, library=False).run(None, inputs)[0] - right) <= allowed
                ).all():
                    continue
                report = opgraft.verify(
                    faulty, inputs, onnx_path="m.onnx", device="cpu", layers=True
                )
                assert not report.passed, (precision, kind, node)
                kinds[kind] += 1
                if report.culprit.node != node:
                    misplaced.append((precision, kind, node, str(report.culprit)))
    print(kinds.total(), kinds, *misplaced, sep="\n")
    assert kinds.total() >= least and len(kinds) == 5 and len(misplaced) <= 0.05 * kinds.total()


def squaring(scale):
    text = """(float[4, 8] x) => (float[4, 8] y) {
        a = Sin(x) s = Mul(a, k) q = Mul(s, s) r = Sqrt(q) y = Div(r, k) }"""
    model = models.parse(text, k=np.float32(scale))
    model.graph.node[2].metadata_props.add(key="opgraft.module", value="block.0.norm")
    halved(models.save(model), verify=False)
    return "h.onnx"


@pytest.mark.parametrize(("scale", "event"), [(1000, "overflows"), (1e-4, "underflows")])
def test_a_failed_check_names_the_node_unasked(cli, scale, event):
    result = cli("verify", squaring(scale), "--device=cpu")
    assert result.code == 1 and f"node 'mul2' (Mul in block.0.norm) {event}" in result.out


def test_the_table_and_the_plot(cli):
    report = cli("verify", squaring(2), "--layers", "--plot", "e.png", "--json").json()
    assert [layer["node"] for layer in report["layers"]] == [
        "sin0",
        "mul1",
        "mul2",
        "sqrt3",
        "div4",
    ]
    assert all(0 < layer["error"] < 2e-3 for layer in report["layers"])
    assert Path("e.png").read_bytes()[:4] == b"\x89PNG"
    cli("verify", "h.onnx", "--plot", "e.txt").fails(".png", code=2)


def test_batches_give_the_same_answer(monkeypatch):
    whole = opgraft.verify(squaring(1000), layers=True, device="cpu").layers
    monkeypatch.setattr("opgraft.verification.layers.BATCH_ELEMENTS", 40)
    steps = []
    report = opgraft.verify(
        "h.onnx", layers=True, device="cpu", progress=lambda *step: steps.append(step)
    )
    assert report.layers == whole and [s[1:] for s in steps[-5:]] == [(n, 5) for n in range(5)]


def test_an_error_that_dies_out_is_not_blamed():
    text = """(float[4, 8] x) => (float[4, 8] y) {
        a = Mul(x, j) d = Mul(a, zero) b = Mul(x, k) y = Add(b, d) }"""
    good, bad = (
        models.parse(text, j=np.float32(j), k=np.float32(k), zero=np.float32(0))
        for j, k in ((1, 1), (-5, 1.01))
    )
    assert against(bad, good).culprit.node == "mul2"


def test_a_node_that_loses_rows_is_named():
    text = "(float[9, 4] x) => (float[n, 4] y) { a = Sin(x) b = Slice(a, s, e) y = Cos(b) }"
    good, bad = (models.parse(text, s=np.array([0]), e=np.array([end])) for end in (8, 7))
    assert (
        str(against(bad, good).culprit)
        == "node 'slice1' (Slice) gives another shape than the reference"
    )


def test_layers_on_a_gpu(rig):
    halved(models.save(models.linear()), verify=False)
    path = rig.prepare("h.onnx", {"x": ((1, 64), (2, 64), (4, 64))})
    report = opgraft.verify(path, {"x": normal(3, 64)}, layers=True)
    assert report.passed and report.rounding == "gpu" and "m.onnx" in report.reference
    assert [layer.op_type for layer in report.layers] == ["MatMul", "ThresholdedReluEx", "MatMul"]
    assert 0 < report.layers[0].error < 2e-3
