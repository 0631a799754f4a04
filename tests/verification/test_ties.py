"""A choice between equal scores may go either way. A wrong one may not."""

import numpy as np
import pytest

import opgraft
from opgraft import MismatchError
from tests.helpers import models
from tests.helpers.checks import against, halved, normal

CONSTANTS = {"k": np.array([3]), "table": normal(21, 5), "zero": np.float32(0)}
HEADS = {
    "int64[n] y": "y = ArgMax<axis = 1, keepdims = 0>(s)",
    "int64[n, 1] y": "y = ArgMin<axis = -1>(s)",
    "int32[21, 1] y": "i = ArgMax(s) t = Transpose(i) y = Cast<to = 6>(t)",
    "int64[n, 3] y": "v, y = TopK(s, k)",
    "float[n, 3, 5] y": "v, i = TopK<largest = 0>(s, k) y = Gather(table, i)",
    "bool[n, 21] y": "y = Greater(s, zero)",
}


def chooser(output, weights):
    text = f"(float[n, 8] x) => ({output}) {{ s = MatMul(x, w) {HEADS[output]} }}"
    return models.parse(text, w=weights, **{n: v for n, v in CONSTANTS.items() if n in text})


@pytest.mark.parametrize("output", HEADS)
def test_near_ties_pass_and_the_repair_does_not_chase_them(output):
    x = normal(8000, 8, seed=1)
    x[1::2] = x[::2] * 1.0002
    result, kept = halved(chooser(output, normal(8, 21)), {"x": x})
    assert result.cases[0].outputs[0].ties > 0 and not kept


@pytest.mark.parametrize("output", HEADS)
def test_a_wrong_choice_fails(output):
    good = normal(8, 21)
    bad = good.copy()
    bad[:, [2, 5]] = good[:, [5, 2]]
    halved(chooser(output, bad), verify=False)
    report = against("h.onnx", chooser(output, good), {"x": normal(200, 8)})
    assert not report.passed and " wrong)" in report.cases[0].outputs[0].problem


def test_an_offset_makes_no_ties():
    text = "(float[n, 9] x) => (int64[n, 1] y) { s = Add(x, k) y = ArgMax<axis = 1>(s) }"
    model, inputs = models.parse(text, k=np.float32(2000)), {"x": normal(50, 9)}
    assert halved(model, inputs)[1] == {"add0"}


def test_a_fault_after_a_tie_is_still_found():
    text = """(float[2, 3] x) => (float[2, 1] y) {{
        i = ArgMax<axis = 1, select_last_index = {}>(x) y = Gather(table, i) }}"""
    table, inputs = (
        np.array([1, 2, 3], np.float32),
        {"x": np.array([[5, 5, 1], [0, 1, 2]], np.float32)},
    )
    reference = models.parse(text.format(0), table=table)
    assert against(models.parse(text.format(1), table=table), reference, inputs).passed
    assert not against(models.parse(text.format(1), table=table * 2), reference, inputs).passed


def test_exact_ties_against_pytorch():
    torch = pytest.importorskip("torch")

    class Top(torch.nn.Module):
        def forward(self, x):
            values, indices = x.relu().topk(8)
            return values, indices, (x * 2).relu().topk(7).indices[:, 1:].T // 2

    class Shifted(torch.nn.Module):
        def forward(self, x):
            return (x.roll(1, 1) if torch.compiler.is_exporting() else x).argmax(1)

    x = torch.from_numpy(normal(4, 10))
    assert opgraft.export(Top(), x, "m.onnx").cases[0].outputs[1].ties > 0
    with pytest.raises(MismatchError, match="picks index"):
        opgraft.export(Shifted(), x, "m.onnx")


@pytest.mark.parametrize("inner", [False, True])
def test_ties_at_our_thresholds_hide_no_fault_in_half_precision(inner):
    def model(scale):
        text = f"""(float[8, 64] x) => (float[8, n] y) {{
            a = MatMul(x, up) b = opgraft.ThresholdedReluEx<threshold = 0.3, value = -1.0>(a)
            y = {"MatMul(b, down)" if inner else "Mul(b, k)"} }}"""
        down, k = normal(2048, 16, scale=0.02 * scale), np.float32(scale)
        return models.parse(text, up=normal(64, 2048, scale=0.125), down=down, k=k)

    inputs = {"x": normal(8, 64, seed=1)}
    result, kept = halved(model(1), inputs)
    assert result.cases[0].outputs[0].ties > 0 and not kept
    halved(model(1.1), verify=False)
    assert not against("h.onnx", model(1), inputs).passed
