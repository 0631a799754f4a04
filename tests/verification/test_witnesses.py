"""A difference beyond the tolerance passes only with a witness, which the report names."""

import numpy as np
import onnx
import pytest

import opgraft
from tests.helpers import models
from tests.helpers.checks import against, halved, normal

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")

W = normal(128, 64, scale=0.1)


def cancelling(rows):
    """Inputs whose first rows have a large part that the layer cancels."""
    x = normal(100, 128, seed=1)
    x[:rows] += 2000 * np.linalg.svd(W)[0][:, -1]
    return {"x": x}


def layer(ending="y = Identity(p)", **constants):
    text = f"(float[100, 128] x) => (float[100, 64] y) {{ p = MatMul(x, w) {ending} }}"
    return models.parse(text, w=W, **constants)


def test_a_float64_run_shows_that_the_reference_is_the_one_that_rounds():
    text = "(float[50] x) => (float[50] y) {{ {} y = Mul(b, gain) }}"

    def model(body, gain=1):
        return models.parse(text.format(body), k=np.float32(3e4), gain=np.float32(gain))

    rounding = model("a = Add(x, k) b = Sub(a, k)")
    (found,) = against(model("b = Min(x, k)"), rounding).cases[0].outputs
    assert found.passed and found.witnesses == ("float64 run",)
    assert not against(model("b = Min(x, k)", 1.002), rounding).passed


def test_an_unstable_row_passes_and_is_named(cli):
    np.savez("in.npz", **cancelling(2))
    halved(models.save(layer()), verify=False)
    (found,) = cli("verify", "h.onnx", "-i", "in.npz", "--json").json()["cases"][0]["outputs"]
    assert found["witnesses"] == ["unstable value"] and 0 < found["sensitive"] <= 128
    assert "witness: unstable value" in cli("verify", "h.onnx", "-i", "in.npz").out


@pytest.mark.parametrize(("row", "by"), [(2, 0.5), (0, 20), (0, np.inf)])
def test_noise_excuses_neither_a_stable_row_nor_a_far_larger_error(row, by):
    error = np.zeros((100, 1), np.float32)
    error[row] = by
    halved(layer("y = Add(p, error)", error=error), verify=False)
    assert not against("h.onnx", layer(), cancelling(2)).passed


def test_an_output_that_is_mostly_unstable_fails_and_is_repaired():
    halved(models.save(layer()), verify=False)
    assert not opgraft.verify("h.onnx", cancelling(100)).passed
    assert halved("m.onnx", cancelling(100))[1] >= {"matmul0"}


def test_with_witnesses_too_a_lower_tolerance_is_never_kinder():
    halved(models.save(layer()), verify=False)
    tolerances = 1e-4, 0.003, 0.01, 0.029, 0.03, 0.031, 0.3
    verdicts = [opgraft.verify("h.onnx", cancelling(2), tolerance=t).passed for t in tolerances]
    assert verdicts == sorted(verdicts) and not verdicts[0] and verdicts[3]


def suppressing(gain=1.0, iou=0.5, shift=0.0):
    text = f"""(float[1, 3, 4] b, float[1, 3] s, int64[1, 3] groups) => (int64[1, 3] y) {{
        boxes = Add(b, shift) scores = Mul(s, gain)
        y, n = opgraft.FixedNms<iou_threshold = {iou}, max_outputs = 3>(boxes, scores, groups) }}"""
    gains, shifts = (
        np.float32([1, gain, 1]),
        np.float32([[0], [shift], [0]]) * np.float32([0, 0, 1, 0]),
    )
    return models.parse(text, gain=gains, shift=shifts)


@pytest.mark.parametrize(
    ("second", "change", "passed"),
    [
        ((90, 0.9), {"gain": 1.00001}, True),  # equal scores
        ((90, 0.8), {"gain": 1.2}, False),
        ((50, 0.8), {"shift": 0.001}, True),  # an overlap of exactly the threshold
        ((45, 0.8), {"shift": 6}, False),
        ((55, 0.8), {"iou": 0.6}, False),
    ],
)
def test_nms_may_keep_another_box_only_at_a_tie(second, change, passed):
    boxes = [[[0, 0, 100, 100], [0, 0, second[0], 100], [200, 0, 300, 100]]]
    inputs = {"b": boxes, "s": [[0.9, second[1], 0.3]], "groups": [[0, 0, 0]]}
    (found,) = against(suppressing(**change), suppressing(), inputs).cases[0].outputs
    assert found.passed == passed and found.witnesses == (("tied choice",) if passed else ())


def test_a_file_cannot_call_its_own_results_random():
    text = "(float[4, 8] x) => (float[4, 8] y) {{ {} }}"
    noisy = models.parse(text.format("n = RandomNormalLike(x) y = Add(x, n)"))
    assert not against(noisy, models.parse(text.format("y = Identity(x)"))).passed


def test_a_file_cannot_store_a_limit_for_itself():
    rows = [{"x": normal(100, 128, seed=seed)} for seed in range(4)]
    opgraft.convert(models.save(layer()), "q.onnx", precision="int8", inputs=rows)
    model = onnx.load("q.onnx")
    (scales,) = (tensor for tensor in model.graph.initializer if tensor.name == "w_scale")
    scales.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(scales), "w_scale"))
    (note,) = (entry for entry in model.metadata_props if entry.key == "opgraft.calibration")
    note.value = '{"format_version": 1, "method": "min-max", "noise": {"y": 1000.0}}'
    assert not opgraft.verify(models.save(model, "q.onnx"), rows).passed
    assert not opgraft.verify("q.onnx").passed


def test_a_power_of_two_scale_changes_no_verdict_of_a_witness():
    for error, passed in ((0, True), (0.5, False)):
        for scale in (2.0**-4, 1, 2.0**3):
            inputs = {"x": cancelling(2)["x"] * scale}
            shift = np.float32(error * scale * (np.arange(100) == 5))[:, None]
            halved(layer("y = Add(p, shift)", shift=shift), verify=False)
            assert against("h.onnx", layer(), inputs).passed == passed
