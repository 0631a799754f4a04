from unittest import mock

import numpy as np
import pytest

import opgraft
from opgraft import graph
from tests.helpers import cases, models


@pytest.mark.parametrize("preset", ["gluoncv", "mxnet", "torchvision", "detectron2", "mmdet"])
def test_the_kernels_agree_with_the_standard_forms(cli, preset):
    report = cli("verify", models.mask_target(preset=preset), "--device=cpu", "--json").json()
    assert "CPU kernel" in report["tested"] and "standard form" in report["reference"]
    assert [output["passed"] for output in report["cases"][0]["outputs"]] == [True, True]


def test_a_wrong_standard_form_fails_with_its_place(cli):
    model = graph.thresholded_relu_model(rank=2)
    next(n for n in model.functions[0].node if n.op_type == "Greater").op_type = "GreaterOrEqual"
    np.savez("in.npz", x=np.array([[0, 2, 3], [0.5, 4, 1]], np.float32))
    result = cli("verify", models.save(model), "--inputs", "in.npz", "--device=cpu")
    row = next(line for line in result.out.splitlines() if line.startswith("given"))
    row = " ".join(row.split()[2:])
    assert result.code == 1 and row.startswith("y 1.00e+00 [1, 2] 0 1 fp32")
    assert row.endswith("FAILED: 1 wrong") and "node 'ThresholdedReluEx_y'" in result.out


def test_made_up_inputs_follow_the_shapes(cli):
    report = cli("verify", models.relu(), *models.RELU_FLAGS, "--json").json()
    assert [case["shapes"]["x"] for case in report["cases"]] == [[0, 1], [2, 8], [4, 16]]
    cli("verify", "m.onnx", *models.RELU_FLAGS, "--inputs", "in.npz").fails("either it or")


def generated(model, shapes):
    """Return the inputs that `verify` runs a model on."""
    run = (kind := type(opgraft.load(model, device="cpu"))).run
    with mock.patch.object(kind, "run", autospec=True, side_effect=run) as spy:
        opgraft.verify(model, shapes=shapes, device="cpu")
    return {name: spy.call_args_list[0].args[1][name] for name in shapes}


def test_made_up_inputs_are_valid():
    model = graph.mask_target_model(num_classes=3)
    shapes = {name: array.shape for name, array in cases.make_inputs(rois=200).items()}
    inputs = generated(model, shapes)
    x1, y1, x2, y2 = inputs["rois"].T
    assert (x1 >= 0).all() and (x1 < x2).all() and (y1 < y2).all()
    assert 30 < x2.max() <= 37 and 20 < y2.max() <= 23
    assert set(inputs["matches"].ravel()) == {0, 1, 2}
    assert set(inputs["cls_targets"].ravel()) == {0, 1, 2, 3}
    assert 0.05 < opgraft.mask_target(**inputs, num_classes=3)[0].mean() < 0.95

    text = "(int64[n] ids) => (float[n, 2] y) { y = Gather(table, ids) }"
    model = models.parse(text, table=np.zeros((7, 2), np.float32))
    ids = generated(model, {"ids": (99,)})["ids"]
    assert set(ids) == set(range(7))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float16", 3e-2)])
def test_the_tolerance_suits_the_precision(dtype, tolerance):
    report = opgraft.verify(graph.thresholded_relu_model(dtype=dtype), device="cpu")
    assert report.passed and report.tolerance == tolerance
