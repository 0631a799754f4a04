"""A comparison that proves nothing does not pass in silence."""

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import OpgraftWarning, graph
from tests.helpers import models
from tests.helpers.checks import against, halved, normal

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")


def one(body, output="float[a, b] y", **weights):
    return models.parse(
        f"(float[4, 8] x) => ({output}) {{ {body} }}",
        **{n: np.float32(v) for n, v in weights.items()},
    )


@pytest.mark.parametrize("factor", [np.nan, np.inf])
def test_nothing_finite_fails(factor):
    with pytest.warns(OpgraftWarning, match="'y' was all NaN or infinite"):
        assert not opgraft.verify(one("y = Mul(x, k)", k=factor)).passed


@pytest.mark.parametrize(
    ("model", "flaw"),
    [
        (one("y = Mul(x, k)", k=0), "0 throughout"),
        (one("z = Mul(x, k) y = Exp(z)", k=0), "1 throughout"),
        (one("z = Mul(x, k) y = Add(z, bias)", k=0, bias=np.arange(8)), "the same"),
        (one("z = Mul(x, k) m = ReduceMean(z) y = Sigmoid(m)", k=0), "0.5 throughout"),
        (one("b = Greater(x, k) y = NonZero(b)", "int64[2, n] y", k=1e9), "empty"),
    ],
)
def test_a_constant_or_empty_output_warns_in_every_command(model, flaw):
    with pytest.warns(OpgraftWarning, match=flaw):
        assert opgraft.verify(model).warnings
    with pytest.warns(OpgraftWarning, match=flaw):
        assert halved(model)[0].warnings


@pytest.mark.parametrize("threshold", [6.0, 500.0])
def test_other_inputs_are_tried_first(threshold):
    model = graph.thresholded_relu_model(threshold=threshold, rank=2)
    assert opgraft.verify(model, device="cpu").passed
    form = model.functions[0]
    form.node[-1].output[0] = "right"
    form.node.append(onnx.helper.make_node("Neg", ["right"], form.output))
    report = opgraft.verify(model, device="cpu")
    assert not report.passed and "larger inputs" in report.cases[-1].label


def test_a_form_that_gives_nothing_is_not_taken_for_a_lack_of_evidence():
    model = graph.thresholded_relu_model(threshold=6.0, rank=2)
    where = next(node for node in model.functions[0].node if node.op_type == "Where")
    where.input[1] = where.input[2]
    with pytest.warns(OpgraftWarning, match="no input exercised"):
        assert not opgraft.verify(model, device="cpu").passed


def test_nan_on_both_sides_hides_no_fault():
    good, bad = (one("s = Add(x, k) y = Sqrt(s)", k=k) for k in (-8, -9))
    with pytest.warns(OpgraftWarning, match="largely NaN"):
        assert not against(bad, good).passed


def test_nan_on_the_users_own_inputs_is_reported_although_others_work():
    with pytest.warns(OpgraftWarning, match="on the inputs given"):
        opgraft.verify(one("y = Sqrt(x)"), {"x": -np.ones((4, 8))})


def branching(condition, then, otherwise):
    return models.parse(
        f"""(float[4, 8] x, bool flag) => (float[4, 8] y) {{ {condition}
        y = If(c) <then_branch = a () => (float[4, 8] p) {{ p = {then}(x) }},
                   else_branch = b () => (float[4, 8] q) {{ q = {otherwise}(x) }}> }}""",
        zero=np.float32(0),
    )


@pytest.mark.parametrize(
    "condition", ["c = Identity(flag)", "s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)"]
)
def test_both_branches_are_taken(condition):
    good = branching(condition, "Sin", "Cos")
    assert against(good, good).passed
    for bad in (("Neg", "Cos"), ("Sin", "Neg")):
        assert not against(branching(condition, *bad), good).passed


def test_a_branch_that_cannot_be_reached_is_named():
    never = "a = Abs(x) s = ReduceSum<keepdims = 0>(a) c = Less(s, zero)"
    with pytest.warns(OpgraftWarning, match="two branches of node 'if3'"):
        opgraft.verify(branching(never, "Sin", "Cos"))


def test_a_node_that_no_input_exercised_is_named():
    model = one("r = opgraft.ThresholdedReluEx<threshold = 1e9>(x) y = Add(x, r)")
    with pytest.warns(OpgraftWarning, match="no input exercised node 'thresholdedreluex0'"):
        opgraft.verify(model)


@pytest.mark.parametrize(
    "model",
    [
        one("y = Shape(x)", "int64[2] y"),
        one("s = Shape(x) y = ConstantOfShape(s)"),
        one("y = ReduceMean<keepdims = 0>(x)", "float y"),
        one("m = ReduceMean(x) y = Greater(m, k)", "bool[1, 1] y", k=5),
    ],
)
def test_outputs_that_may_well_be_constant_raise_no_alarm(model):
    assert opgraft.verify(model).passed


def test_far_inputs_judge_only_the_output_that_needs_them():
    model = one("y = Mul(x, x) s = Sub(x, k) z = Relu(s)", "float[4, 8] y, float[4, 8] z", k=300)
    result, kept = halved(model, {"x": normal(4, 8)})
    assert [[o.name for o in case.outputs] for case in result.cases] == [["y", "z"], ["z"]]
    assert "mul0" not in kept


@pytest.mark.parametrize("noise", ["RandomNormalLike(x)", "Dropout(x, half, yes)"])
def test_random_outputs_are_named_and_the_others_still_checked(noise):
    def model(op):
        text = f"""(float[4, 8] x) => (float[4, 8] y, float[4, 8] z) {{
            n = {noise} y = Add(x, n) z = {op}(x) }}"""
        return models.parse(text, half=np.float32(0.5), yes=np.array(True))

    with pytest.warns(OpgraftWarning, match="'y' depends on the random node"):
        assert against(model("Sin"), model("Sin")).passed
        assert not against(model("Cos"), model("Sin")).passed
        assert not halved(model("Sin"), {"x": normal(4, 8)})[1] & {"add1", "sin2"}
