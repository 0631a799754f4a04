"""Users' own operators in an export: their translations and their standard forms."""

import importlib.util
import re

import numpy as np
import onnx
import pytest
import torch
from onnxscript import opset18 as op
from torch import Tensor

import opgraft
from opgraft import ArgumentError, MismatchError, OpgraftError, OpgraftWarning
from opgraft.torch import thresholded_relu
from tests.helpers.export_zoo import Lambda
from tests.helpers.parsed import assert_same_results, build_and_keep
from tests.helpers.sessions import session

HAS_RTX = importlib.util.find_spec("tensorrt_rtx")
BATCH = {"x": {0: "batch"}}
X = torch.linspace(-2, 2, 12).reshape(3, 4)


def plain_bend(x, slope, power=2):
    return x + slope * x**power


@torch.library.custom_op("own::bend", mutates_args=())
def bend(x: Tensor, slope: float, power: int = 2) -> Tensor:
    return plain_bend(x, slope, power)


bend.register_fake(lambda x, slope, power=2: torch.empty_like(x))


def plain_mix(x, mode, bias, scale, axes):
    y = thresholded_relu(x * scale if mode == "up" else x / scale, 0.1)
    return y if bias is None else y + bias, y.sum(list(axes))


@torch.library.custom_op("own::mix", mutates_args=())
def mix(
    x: Tensor, mode: str, bias: Tensor | None, scale: Tensor, axes: list[int]
) -> tuple[Tensor, Tensor]:
    return plain_mix(x, mode, bias, scale, axes)


mix.register_fake(lambda x, mode, bias, scale, axes: (torch.empty_like(x), x.sum(axes)))


def described(x):
    return torch.onnx.ops.symbolic(
        "own::Bend", [x], {"slope": 0.5}, dtype=x.dtype, shape=x.shape, version=1
    )


def export(function, **options):
    opgraft.export(Lambda(function), X, "m.onnx", **options)
    model = onnx.load("m.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


def run(model, x=X):
    return session(model, library=False).run(None, {"x": x.numpy()})


def test_nodes_with_other_attributes_share_one_function():
    def net(x):
        return bend(bend(x, 1), 0.25, 3)

    model = export(
        net,
        dynamic_shapes=BATCH,
        opset=17,
        translations={torch.ops.own.bend: "com.own::Bend"},
        standard_forms={bend: plain_bend},
    )
    assert [(n.domain, n.op_type) for n in model.graph.node] == [("com.own", "Bend")] * 2
    assert [function.name for function in model.functions] == ["Bend"]
    assert __file__.encode() not in model.SerializeToString()
    x = torch.randn(7, 4)
    np.testing.assert_allclose(run(model, x)[0], net(x), rtol=1e-5)
    (slope,) = (a for a in model.graph.node[0].attribute if a.name == "slope")
    slope.f = 0
    np.testing.assert_allclose(run(model, x)[0], bend(x, 0.25, 3), rtol=1e-5)
    if HAS_RTX:
        _, parsed = build_and_keep("m.onnx", shapes={"x": ((1, 4), (2, 4), (8, 4))})
        assert_same_results(parsed, onnx.load("m.onnx"), {"x": X.numpy()}, rtol=1e-6)


@pytest.mark.stress
def test_forms_that_take_other_steps_are_kept_apart():
    def net(x):
        y, sums = mix(x, "up", None, x.abs() + 1, [1])
        return mix(y, "down", x, x.abs() + 2, [0])[0], sums

    with pytest.warns(OpgraftWarning, match="several functions of that name"):
        model = export(net, standard_forms={mix: plain_mix})
    assert [(f.domain, f.name) for f in model.functions] == [("own", "mix")] * 2
    for actual, expected in zip(run(model), net(X), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    if HAS_RTX:
        assert_same_results(build_and_keep("m.onnx")[1], model, {"x": X.numpy()}, rtol=1e-6)


def test_a_translation_to_standard_operators_needs_no_form():
    def translate(x, slope: float, power: int = 2):
        return op.Add(x, op.Mul(op.Mul(x, x), slope))

    model = export(lambda x: bend(x, 0.5), translations={"own::bend": translate})
    assert {node.domain for node in model.graph.node} == {""}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_script_may_call_an_operator_of_the_users():
    script = torch.jit.trace(Lambda(lambda x: bend(x, 0.5)), X)
    opgraft.export(script, X, "m.onnx", standard_forms={bend: plain_bend})
    assert [node.op_type for node in onnx.load("m.onnx").graph.node] == ["bend"]


def test_a_symbolic_node_is_computed_by_its_form():
    def branching(x, slope):
        return plain_bend(x, slope) if slope > 0 else x

    model = export(lambda x: described(x) + 1, standard_forms={"own::Bend": branching})
    np.testing.assert_allclose(run(model)[0], plain_bend(X, 0.5) + 1, rtol=1e-6)


def test_a_wrong_form_is_refused(workdir):
    def net(x):
        return described(x) if torch.onnx.is_in_onnx_export() else plain_bend(x, 0.5)

    with pytest.raises(MismatchError, match="with the standard form of own::Bend"):
        export(net, standard_forms={"own::Bend": lambda x: x + x * x})
    assert not list(workdir.iterdir())


def test_a_node_with_no_implementation():
    options = {"translations": {bend: "own::Bend"}}
    remedies = r"node 'node_bend' \(own::Bend\).*`plugins`.*standard_forms=.*`translations`"
    with pytest.raises(OpgraftError, match=f"{remedies}.*verify=False"):
        export(lambda x: bend(x, 0.5), **options)
    with pytest.warns(OpgraftWarning, match="no own::Bent node.*it has own::Bend"):
        forms = {"own::Bent": plain_bend}
        export(lambda x: bend(x, 0.5), verify=False, standard_forms=forms, **options)
    for command in (opgraft.load, opgraft.verify):
        with pytest.raises(OpgraftError, match=remedies):
            command("m.onnx")
    opgraft.torch.add_standard_forms("m.onnx", {"own::Bend": plain_bend})
    np.testing.assert_allclose(run(onnx.load("m.onnx"))[0], plain_bend(X, 0.5), rtol=1e-6)


@pytest.mark.stress
def test_an_operator_with_no_translation_or_a_wrong_one():
    with pytest.raises(OpgraftError, match=r"uses own\.bend .*`translations`"):
        export(lambda x: bend(x, 0.5))
    with pytest.raises(ArgumentError, match=r"translation of own\.bend.*belongs in standard_forms"):
        export(lambda x: bend(x, 0.5), translations={bend: lambda x, slope: torch.sin(x)})


@pytest.mark.stress
@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda x, slope: (x + 1, x + 2), "returns 2 tensors, and the node has 1"),
        (lambda x, slope: x.double(), "returns float64 where the node gives float32"),
        (lambda x, gain: x * gain, "by name its attributes (slope, power)"),
        (lambda x, slope: torch.stack(list(x)), "only up to the size 3 of axis 0"),
        (lambda x: bend(x, 0.5), "it uses own::bend"),
    ],
)
def test_a_form_that_cannot_stand_in(form, message):
    with pytest.raises(OpgraftError, match=f"standard form of own::bend.*{re.escape(message)}"):
        export(lambda x: bend(x, 0.5), dynamic_shapes=BATCH, standard_forms={bend: form})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"translations": [bend]}, "must be a dict"),
        ({"translations": {plain_bend: "own::Bend"}}, "'plain_bend' in translations is not a"),
        ({"translations": {"own::absent": "own::Bend"}}, "is not a PyTorch operator"),
        ({"translations": {bend: "Bend"}}, "must be DOMAIN::TYPE"),
        ({"translations": {bend: "opgraft::Bend"}}, "a domain of your own"),
        ({"translations": {bend: 3}}, "or an ONNX Script function"),
        ({"standard_forms": {"own::Bend": "plain_bend"}}, "must be a function"),
        ({"translations": {bend: op.Relu}, "standard_forms": {bend: abs}}, "name the node"),
    ],
)
def test_bad_tables(options, message):
    with pytest.raises(ArgumentError, match=message):
        export(torch.relu, **options)
