from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import ArgumentError, MismatchError
from opgraft.graph import convert
from tests.helpers import models
from tests.helpers import quantised as q

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")


def written(path="c.onnx"):
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def op_types(path="c.onnx"):
    return [node.op_type for node in written(path).graph.node]


@pytest.mark.parametrize(
    "line",
    [
        "m.onnx -o c.onnx --outputs p b",
        "m.onnx --outputs p b -o c.onnx",
        "--outputs p b m.onnx -o c.onnx",
        "m.onnx -o c.onnx --outputs p --outputs b",
        "m.onnx -o c.onnx --outputs p,b",
        "m.onnx -o c.onnx --outputs relu1 matmul2 b",
    ],
)
def test_a_model_is_cut_at_several_names(cli, line):
    models.save(q.stack())
    assert "3 nodes removed, checked against m.onnx" in cli("convert", *line.split()).out
    graph = written().graph
    assert [value.name for value in graph.output] == ["p", "b"]
    assert [weight.name for weight in graph.initializer] == ["first", "second"]
    assert graph.output[1].type.tensor_type.shape.dim[0].dim_param == "batch"
    (feed,), held = q.samples((3, 32), 1), q.weights(first=(32, 32), second=(32, 32))
    expected = np.maximum(feed["x"] @ held["first"], 0) @ held["second"]
    with opgraft.load("c.onnx", device="cpu") as model:
        np.testing.assert_allclose(model.run(feed)["b"], expected, atol=1e-5)


def test_a_cut_of_a_faulty_conversion_still_fails_against_the_original(workdir):
    model = q.stack("far = Add(c, by) near = Sub(far, by) y = Relu(near)", by=np.float32(2000))
    convert(models.save(model), "h.onnx", precision="fp16", verify=False)
    convert("h.onnx", "before.onnx", outputs=["c"])
    convert("h.onnx", "after.onnx", outputs="near", verify=False)
    assert opgraft.verify("before.onnx", device="cpu").passed
    report = opgraft.verify("after.onnx", device="cpu", layers=True)
    assert not report.passed
    assert report.reference.split(",")[0].endswith("m.onnx")


def test_what_cannot_run_is_cut_off_with_its_domain(workdir):
    result = convert(models.save(q.stack("y = acme.Unknown(c)")), "c.onnx", outputs=["c"])
    assert result.cases
    assert [opset.domain for opset in written().opset_import] == [""]


def test_our_function_goes_only_with_its_node(workdir):
    for name, functions in (("a", 0), ("b", 1)):
        convert(models.linear(), "c.onnx", outputs=[name])
        assert len(written().functions) == functions


def test_names_that_cannot_be_cut_at(cli):
    branches = """then_branch = t () => (inner) { inner = Neg(c) },
                  else_branch = e () => (other) { other = Abs(c) }"""
    model = models.save(q.stack(f"y = If<{branches}>(flag)", flag=np.array(True)))
    with pytest.raises(ArgumentError, match="inside a loop or a branch"):
        convert(model, "c.onnx", outputs=["inner"])
    with pytest.raises(ArgumentError, match="no value or node 'matmul9'; did you mean 'matmul"):
        convert(model, "c.onnx", outputs=["matmul9"])
    assert cli("convert", model, "stray", "-o", "c.onnx", "--fold").code == 2
    assert not Path("c.onnx").exists()


def foldable():
    text = """(float[batch, 128] x, float[128] shift) => (float[batch, 128] y) {
        turned = Transpose(w)
        doubled = Add(turned, turned)
        a = MatMul(x, doubled)
        b = opgraft.ThresholdedReluEx<threshold = 0.1>(a)
        size = Shape(b)
        width = Gather<axis = 0>(size, one)
        ones = ConstantOfShape<value = float[1] {1}>(width)
        c = Add(b, ones)
        moved = Neg(shift)
        y = Add(c, moved)
    }"""
    return models.parse(text, one=np.array([1]), **q.weights(w=(128, 128), shift=(128,)))


def test_folding_leaves_what_an_input_can_change(cli):
    result = cli("convert", models.save(foldable()), "-o", "c.onnx", "--fold")
    assert "checked against m.onnx" in result.out
    left = [op_type for op_type in op_types() if op_type != "Constant"]
    assert left == ["MatMul", "ThresholdedReluEx", "Add", "Neg", "Add"]
    assert written().functions == foldable().functions
    assert [node.domain for node in written().graph.node].count("opgraft") == 1


def test_folding_leaves_quantised_weights(workdir):
    convert(q.stack(), "q.onnx", precision="int8", inputs=q.samples((8, 32)))
    convert("q.onnx", "c.onnx", fold=True)
    assert len(q.layers_in_int8("c.onnx")) == 3


def test_a_wrong_fold_is_not_written(workdir, monkeypatch):
    from onnxscript import optimizer

    def spoil(model, **_):
        model.graph.node("relu1").op_type = "Abs"

    monkeypatch.setattr(optimizer, "fold_constants", spoil)
    with pytest.raises(MismatchError, match="relu1"):
        convert(q.stack(), "c.onnx", fold=True)
    assert not Path("c.onnx").exists()


def test_an_input_of_any_rank_is_not_folded_as_a_scalar(workdir):
    model = models.parse("(float x) => (int64[n] y) { y = Shape(x) }")
    model.graph.input[0].doc_string = "any rank"
    convert(model, "c.onnx", fold=True, verify=False)
    assert op_types() == ["Shape"]
    assert opgraft.load("c.onnx").run({"x": np.ones((2, 3), "f4")})["y"].tolist() == [2, 3]
