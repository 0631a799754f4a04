import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.compiler import is_exporting as tracing
from torch.export import Dim

import opgraft
from opgraft import OpgraftError
from opgraft.torch import MaskTarget, ThresholdedRelu
from tests.helpers import cases
from tests.helpers.export_zoo import Lambda
from tests.helpers.sessions import session

INPUT_NAMES = "rois", "gt_masks", "matches", "cls_targets"
BATCH = {"x": {0: "batch"}}
X = torch.linspace(-2, 2, 12).reshape(3, 4)


def both_ways(feed):
    model = onnx.load("m.onnx")
    onnx.checker.check_model(model, full_check=True)
    return [session(model, library=library).run(None, feed) for library in (True, False)]


@pytest.mark.stress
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
        (lambda x: x if x.sum() > 0 else -x, {}, r"cannot trace.*test_export.py:\d+.*torch.where"),
        (lambda x: x.nope if tracing() else x, {}, r"export.py:\d+ \(AttributeError(?!.*branch)"),
        (lambda x: -x if tracing() else x, {}, "differs from the module.*not written"),
        (lambda x: x @ x, {}, r"fails on the example inputs at .*test_export.py:\d+"),
        (lambda x: None, {}, "returns no tensors"),
        (lambda x: -x, {"dynamic_shapes": {"z": {0: "n"}}}, "names no input: 'z'"),
        (lambda x: -x, {"dynamic_shapes": {"x": {2: "n"}}}, "has no axis 2"),
        (lambda x: -x, {"dynamic_shapes": {"x": {0: 1.5}}}, "must be a name or"),
        (lambda x: -x, {"dynamic_shapes": {"x": {0: Dim("n", min=4)}}}, "n >= 4.*has n = 3"),
        (lambda x: -x, {"check_inputs": [X[:2]]}, r"\(2, 4\) in check_inputs\[0\].*dynamic_shapes"),
        (lambda x: -x, {"check_inputs": [X.long()]}, "torch.int64 with 2 dimensions in check"),
        (lambda x: -x, {"precision": "half"}, "unknown precision"),
    ],
)
def test_a_failure_is_short_and_leaves_the_earlier_file(capfd, function, options, message):
    Path("m.onnx").write_text("earlier")
    with pytest.raises(OpgraftError, match=f"(?s){message}") as caught:
        opgraft.export(Lambda(function), X, "m.onnx", **options)
    assert len(str(caught.value)) < 600 and capfd.readouterr() == ("", "")
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_tensors_have_the_users_names_whatever_else_the_graph_holds():
    class Clashing(nn.Linear):
        def forward(self, T, t, weight, add, unused, **more):
            y = super().forward(T - t) + add * weight
            return {"bias": y, "add": add, "same y": y, "val_0": self.bias, "0": more["K"]["z"]}

    names = ["T", "t", "weight", "add", "unused"]
    example = {name: X + i for i, name in enumerate(names)} | {"K": {"z": X}}
    result = opgraft.export(Clashing(4, 4), example, "m.onnx")
    assert [spec.name for spec in result.inputs] == [*names, "K_z"]
    assert [spec.name for spec in result.outputs] == ["bias", "add_out", "same y", "val_0", "0"]
    onnx.checker.check_model("m.onnx", full_check=True)


def test_each_node_has_its_own_name_and_knows_its_module():
    inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    opgraft.export(nn.Sequential(inner, nn.Tanh()), X, "m.onnx")
    graph = onnx.load("m.onnx").graph
    notes = [{entry.key: entry.value for entry in node.metadata_props} for node in graph.node]
    assert notes == [{"opgraft.module": path} for path in ("0.0", "0.1", "1")]
    assert len({node.name for node in graph.node}) == 3
    assert {weight.name for weight in graph.initializer} == {"0.0.weight", "0.0.bias"}


def test_the_file_follows_a_branch_for_onnx_that_gives_other_results():
    module = Lambda(lambda x: x * 2 if torch.onnx.is_in_onnx_export() else x * 3)
    with pytest.warns(opgraft.OpgraftWarning, match="is_in_onnx_export"):
        opgraft.export(module, X, "m.onnx")
    cases.assert_same(both_ways({"x": X.numpy()})[0][0], X.numpy() * 2)


@pytest.mark.stress
@pytest.mark.parametrize("kind", ["bfloat16", "float64", "autocast"])
def test_other_float_types(kind):
    dtype = torch.float32 if kind == "autocast" else getattr(torch, kind)
    with torch.autocast("cpu", enabled=kind == "autocast"):
        result = opgraft.export(nn.Linear(4, 4).to(dtype), X.to(dtype), "m.onnx")
    assert result.outputs[0].dtype.name == kind.replace("autocast", "bfloat16")


def test_a_type_that_the_runtime_lacks_is_named():
    with pytest.raises(OpgraftError, match=r"computes in float64.*module.float\(\)"):
        opgraft.export(nn.Conv1d(3, 3, 2).double(), X[None].double(), "m.onnx")


@pytest.mark.stress
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("prepare", "count"),
    [(lambda net: torch.jit.freeze(torch.jit.script(net[:1].eval())), 0), (torch.jit.script, 1)],
    ids=["frozen", "with our operator"],
)
def test_unusual_scripts(capfd, prepare, count):
    script = prepare(nn.Sequential(nn.Linear(4, 4), ThresholdedRelu(0.1)))
    result = opgraft.export(script, X, "m.onnx", dynamic_shapes=[{0: "n"}])
    assert (result.custom_nodes, result.outputs[0].shape) == (count, ("n", 4))
    assert capfd.readouterr() == ("", "")


FACTORY = """
import torch
TABLE = torch.load("table.onnx")
class Net(torch.nn.Module):
    def forward(self, x):
        print("thinking")
        return x + TABLE[: x.shape[0]]
def make():
    return Net(), TABLE[:3], [{0: "n"}], [TABLE[:5]]
"""


def test_a_factory_gives_inputs_to_check_and_keeps_what_it_reads(cli):
    torch.save(torch.randn(6, 2), "table.onnx")
    Path("model.py").write_text(FACTORY)
    report = cli("export", "model.py:make", "-o", "m.onnx", "--json").json()
    assert report["limits"] == ["n <= 6"]
    assert {case["label"]: case["shapes"] for case in report["cases"]}["check_inputs[0]"] == {
        "x": [5, 2]
    }
    for source in (Path("model.py"), Path("table.onnx")):
        before = source.read_bytes()
        cli("export", "model.py:make", "-o", source).fails("input")
        assert source.read_bytes() == before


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
