import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import opgraft
from opgraft import OpgraftError
from opgraft.graph import saving
from opgraft.ops.masks import INPUT_NAMES
from opgraft.torch import MaskTarget, ThresholdedRelu
from support import cases
from support.sessions import session

pytestmark = pytest.mark.usefixtures("workdir")

BATCH = {"x": {0: "batch"}}
X = torch.linspace(-2, 2, 12).reshape(3, 4)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def both_ways(feed):
    model = onnx.load("m.onnx")
    onnx.checker.check_model(model, full_check=True)
    return [session(model, library=library).run(None, feed) for library in (True, False)]


@pytest.mark.parametrize("path", cases.vectors("mask"))
def test_recorded_mask_vectors(path):
    data, options = cases.read_vector(path)
    feed = {name: data[name] for name in INPUT_NAMES}
    opgraft.export(MaskTarget(**options), feed, "m.onnx")
    for outputs in both_ways(feed):
        cases.assert_matches_vector(outputs, data)


@pytest.mark.parametrize("path", cases.vectors("relu"))
def test_recorded_relu_vectors(path):
    data, options = cases.read_vector(path)
    opgraft.export(ThresholdedRelu(**options), data["x"], "m.onnx")
    for (y,) in both_ways({"x": data["x"]}):
        cases.assert_same(y, data["y"])


def test_dynamic_dimensions_keep_their_names_and_are_tried_at_a_second_shape():
    shapes = {name: {0: "B", 1: "N"} for name in INPUT_NAMES}
    shapes["gt_masks"] = {0: "B", 1: "M", 2: "H", 3: "W"}
    module = MaskTarget(num_classes=2)
    report = opgraft.export(module, cases.make_inputs(), "m.onnx", dynamic_shapes=shapes)
    assert {spec.name: spec.shape for spec in (*report.inputs[:2], report.outputs[0])} == {
        "rois": ("B", "N", 4),
        "gt_masks": ("B", "M", "H", "W"),
        "mask_targets": ("B", "N", 2, 28, 28),
    }
    assert [case.label for case in report.cases] == ["example", "second shape"]
    inputs = cases.make_inputs(batch=1, rois=0, masks=1, size=(5, 6))
    for outputs in both_ways(inputs):
        cases.assert_matches_reference(outputs, inputs, num_classes=2)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: -x, ["output"]),
        (lambda x: (-x, x + 1), ["output_0", "output_1"]),
        (lambda x: {"low": -x, "more": [x + 1, None], "x": x * 2}, ["low", "more_0", "x_out"]),
    ],
)
def test_outputs_are_named_after_what_the_module_returns(function, names):
    assert [spec.name for spec in opgraft.export(Lambda(function), X, "m.onnx").outputs] == names


@pytest.mark.parametrize(
    "module",
    [
        nn.Threshold(0.5, -7),
        nn.Threshold(0.5, -7, True),
        Lambda(lambda x: torch.threshold(x, 0, 3)),
    ],
    ids=["module", "in place", "function"],
)
def test_torchs_own_threshold(module):
    name = opgraft.export(module, X, "m.onnx").inputs[0].name
    x = X.clone()
    x[0, :3] = torch.tensor([torch.nan, 0.5, 0])
    for (y,) in both_ways({name: x.numpy()}):
        cases.assert_same(y, module(x.clone()).numpy())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_module_is_left_as_it_was(precision):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), ThresholdedRelu(0.1))
    module[2].eval()
    before = copy.deepcopy(module.state_dict())
    assert opgraft.export(module, X, "m.onnx", precision=precision).precision == precision
    assert [layer.training for layer in module] == [True, True, False, True]
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert str(Path(__file__).parent).encode() not in Path("m.onnx").read_bytes()


def test_large_weights_go_into_external_data(monkeypatch):
    monkeypatch.setattr(saving, "EXTERNAL_FROM_BYTES", 10_000)
    opgraft.export(nn.Sequential(nn.Linear(4, 4000), ThresholdedRelu(0.1)), X, "m.onnx")
    assert len(list(Path().glob("m.onnx.*.data"))) == 1 and opgraft.verify("m.onnx").passed


@pytest.mark.stress
def test_weights_past_2_gb():
    module = nn.Sequential(nn.Linear(4, 24_000), nn.Linear(24_000, 24_000), ThresholdedRelu(0.1))
    opgraft.export(module, X, "m.onnx")
    assert next(Path().glob("*.data")).stat().st_size > 2**31
    y = opgraft.load("m.onnx").run({"input": X.numpy()})["output"]
    assert np.mean(np.abs(y - module(X).detach().numpy()) < 1e-4) > 0.999


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x.reshape(12), {"dynamic_shapes": BATCH}, "asked to be dynamic, but the model"),
        (lambda x: x * len(x), {"dynamic_shapes": BATCH}, "asked to be dynamic, but the model"),
        (lambda x: x if len(x) > 9 else -x, {"dynamic_shapes": BATCH}, "dynamic|differs"),
        (lambda x: x if x.shape[0] > 3 else -x, {"dynamic_shapes": BATCH}, "differs from the"),
        (lambda x: torch.linalg.eigvalsh(x.T @ x), {}, "eigh.*an operator that ONNX lacks"),
        (lambda x: x if x.sum() > 0 else -x, {}, "cannot trace.*torch.where"),
        (lambda x: x + torch.rand_like(x), {}, "differs from the module.*not written"),
        (lambda x: x @ x, {}, "fails on the example inputs"),
        (lambda x: None, {}, "returns no tensors"),
        (lambda x: -x, {"dynamic_shapes": {"z": {0: "n"}}}, "names no input: 'z'"),
        (lambda x: -x, {"dynamic_shapes": {"x": {2: "n"}}}, "has no axis 2"),
        (lambda x: -x, {"precision": "half"}, "unknown precision"),
    ],
)
def test_a_failure_is_short_and_leaves_the_earlier_file(capfd, function, options, message):
    Path("m.onnx").write_text("earlier")
    with pytest.raises(OpgraftError, match=f"(?s){message}") as caught:
        opgraft.export(Lambda(function), X, "m.onnx", **options)
    assert len(str(caught.value)) < 600 and capfd.readouterr() == ("", "")
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_an_example_of_size_one_is_dynamic_or_an_error():
    try:
        opgraft.export(Lambda(lambda x: x + 1), X[:1], "m.onnx", dynamic_shapes=BATCH)
    except OpgraftError as error:
        assert "a size of 2 or more" in str(error)
    else:
        assert opgraft.load("m.onnx").inputs[0].shape == ("batch", 4)


@pytest.mark.parametrize(
    ("factory", "phrase", "code"),
    [
        ("model.py", "write FILE.py:FACTORY", 2),
        ("other.py:make", "other.py does not exist", 1),
        ("model.py:mak", "did you mean 'make'", 1),
        (
            "model.py:broken",
            "broken() raised ZeroDivisionError: division by zero (at model.py:3)",
            1,
        ),
        ("model.py:bare", "must return (module, example_inputs)", 1),
    ],
)
def test_bad_factories(cli, factory, phrase, code):
    source = "def make(): ...\ndef broken():\n    1 / 0\ndef bare(): return 3\n"
    Path("model.py").write_text(source)
    cli("export", factory, "-o", "m.onnx").fails(phrase, code=code)
