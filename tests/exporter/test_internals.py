"""The parts of an export that no model reaches quickly, or at all, through `opgraft.export`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import opgraft
from opgraft.exporter.module.reference import Snapshot
from opgraft.exporter.size_check import LimitSearch, Outcome
from opgraft.onnx_model.io import serde, storage
from opgraft.onnx_model.io.storage import load_model
from opgraft.onnx_model.metadata import size_limits
from opgraft.onnx_model.passes.opset import raise_opset
from opgraft.operators import records
from opgraft.torch import ThresholdedRelu, thresholded_relu
from tests.helpers.export_zoo import Lambda
from tests.helpers.sessions import session
from tools.operator_examples import example_model, reference_of

X = torch.linspace(-2, 2, 12).reshape(3, 4)


def search(outcome, sizes, traced):
    found = LimitSearch({name: ((name, 0),) for name in sizes}, outcome, lambda _: [])
    found.run(sizes, traced, [])
    found.try_ones(sizes)
    return found.limits().describe()


def test_a_bound_moves_to_where_the_module_stops_working():
    def outcome(sizes):
        return Outcome.RIGHT if sizes["n"] >= 400 else Outcome.REFUSED

    assert search(outcome, {"n": 16000}, [(">=", "n", 10), (">=", "n", 720)]) == ["n >= 400"]


def test_a_bound_stays_where_sizes_beyond_it_may_agree_by_chance():
    def outcome(sizes):
        return Outcome.RIGHT if sizes["n"] < 337 else Outcome.WRONG

    assert search(outcome, {"n": 4}, [("<=", "n", 300)]) == ["n <= 300"]


@pytest.mark.parametrize("term", [(">=", ("max", "h", "w"), 32), ("<=", ("min", "h", "w"), 999)])
def test_an_assumption_that_breaks_only_where_two_sizes_move(term):
    def outcome(sizes):
        return Outcome.RIGHT if size_limits.holds(term, sizes) else Outcome.WRONG

    assert search(outcome, {"h": 200, "w": 300}, [term]) == [size_limits.text(term)]


def test_other_sizes_are_tried_within_a_relation():
    tried = []

    def outcome(sizes):
        tried.append(sizes)
        return Outcome.RIGHT if sizes["total"] == sizes["a"] + sizes["b"] else Outcome.REFUSED

    relation = ("==", "total", ("+", "a", "b"))
    found = search(outcome, {"total": 8, "a": 5, "b": 3}, [(">=", "b", 2), relation])
    assert found == ["total == a + b"] and {"total": 6, "a": 5, "b": 1} in tried


def test_large_weights_go_into_external_data(monkeypatch):
    monkeypatch.setattr(storage, "EXTERNAL_FROM_BYTES", 10_000)
    opgraft.export(nn.Sequential(nn.Linear(4, 4000), ThresholdedRelu(0.1)), X, "m.onnx")
    assert len(list(Path().glob("m.onnx.*.data"))) == 1 and opgraft.verify("m.onnx").passed


def test_a_custom_operator_may_be_an_attribute():
    @torch.library.custom_op("state_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    module = torch.nn.Linear(2, 2)
    module.step, module.kernels = twice, {torch._C.DispatchKey.CPU: []}
    state = Snapshot(module)
    module.kernels[torch._C.DispatchKey.CPU].append(1)
    assert state.changes() == ["kernels.DispatchKey.CPU"]


@pytest.mark.parametrize("opset", [16, 23])
@pytest.mark.parametrize("op_type", records())
def test_each_standard_form_holds_at_other_opsets(op_type, opset):
    record = records()[op_type]
    example = reference_of(record).EXAMPLES[0]
    inputs = example.make_inputs(record)
    model = example_model(record, example.attributes, inputs)
    feed = dict(zip(record.description.input_names, inputs, strict=True))
    expected = session(model, library=False).run(None, feed)
    model.opset_import[0].version, model.ir_version = opset, 11
    onnx.checker.check_model(opgraft.graph.add_standard_forms(model), full_check=True)
    for actual, wanted in zip(session(model, library=False).run(None, feed), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.stress
def test_raising_keeps_functions_weights_and_module_names():
    def net(x, conv):
        y = thresholded_relu(conv(x), 0.1).mean(1, keepdim=True)
        return torch.onnx.ops.symbolic("own::Top", [y], {"gain": 2.0}, dtype=y.dtype, shape=[2, 1])

    forms = {"own::Top": lambda y, gain: gain * y.amax((2, 3))}
    module, x = Lambda(net, conv=nn.Conv2d(3, 64, 3)), torch.randn(2, 3, 6, 6)
    opgraft.export(module, x, "m.onnx", opset=16, standard_forms=forms)
    (expected,) = session(onnx.load("m.onnx"), library=False).run(None, {"x": x.numpy()})
    raise_opset(raised := load_model("m.onnx"), 22)
    model = serde.to_proto(raised)
    onnx.checker.check_model(model, full_check=True)
    assert [body.opset_imports[""] for body in (raised, *raised.functions.values())] == [22] * 3
    assert [(e.key, e.value) for e in model.graph.node[0].metadata_props] == [
        ("opgraft.module", "layers.conv")
    ]
    (actual,) = session(model, library=False).run(None, {"x": x.numpy()})
    np.testing.assert_array_equal(actual, expected)
