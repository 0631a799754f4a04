"""The onnx package's graphs of each operator, through the real TensorRT-RTX."""

import re
import warnings

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import OpgraftError
from tests.doubles.machine import plug_in
from tests.helpers import node_cases
from tests.helpers.parsed import assert_same_results, build_and_keep

pytest.importorskip("tensorrt_rtx")

RANDOM = re.compile("random|bernoulli|dropout")


def arrays(case):
    return {n: a for n, a in case.inputs.items() if isinstance(a, np.ndarray) and a.ndim <= 8}


def build(case):
    """Give each input its shape or, where `build` asks for them, its values."""
    shapes = {name: array.shape for name, array in arrays(case).items()}
    specs = {value.name: value.type.tensor_type.shape.dim for value in case.model.graph.input}
    shapes = {n: s for n, s in shapes.items() if not all(d.HasField("dim_value") for d in specs[n])}
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                return build_and_keep(case.model, shapes=shapes)[1]
        except OpgraftError as error:
            if not (asked := re.match("the values of input '(.*?)' decide", str(error))):
                raise
            shapes[asked[1]] = case.inputs[asked[1]].ravel().tolist()


def count_built(cases):
    """Also return the cases whose refusal blames the machine."""
    built, unclear = 0, []
    for case in cases:
        try:
            parsed = build(case)
        except OpgraftError as error:
            if re.search("driver|cudaError|crashed", str(error)):
                unclear.append(case)
            continue
        built += 1
        before, after = ([n.op_type for n in m.graph.node] for m in (case.model, parsed))
        if before != after and not RANDOM.search(case.name):
            half = any(array.dtype == np.float16 for array in case.inputs.values())
            tolerance = 1e-2 if half else 1e-4
            assert_same_results(parsed, case.model, case.inputs, tolerance, tolerance / 10)
    return built, unclear


def false_alarms(cases):
    """Make every float input dynamic, and try the one size at which the case is known to run."""
    for case in cases:
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        floats = {n: a.shape for n, a in arrays(case).items() if a.dtype.kind == "f"}
        for value in list(model.graph.input):
            if value.name in floats:
                for dimension in value.type.tensor_type.shape.dim:
                    dimension.Clear()
            elif value.name in arrays(case) and case.inputs[value.name].dtype.kind in "iub":
                constant = onnx.numpy_helper.from_array(case.inputs[value.name], value.name)
                model.graph.initializer.append(constant)
        with warnings.catch_warnings(record=True, action="always") as said:
            try:
                opgraft.build(model, "m.engine", shapes=floats, backend="tensorrt", force=True)
            except OpgraftError as error:
                warnings.warn(str(error), stacklevel=1)
        yield from ((case.name, one.message) for one in said if "cannot run at" in str(one.message))


def test_a_sample():
    built, unclear = count_built(node_cases.sample())
    assert built >= 19 and not unclear


def test_no_case_of_the_sample_is_said_to_fail(machine):
    assert not list(false_alarms(node_cases.sample()))


@pytest.mark.stress
def test_every_case_builds_or_is_refused_with_a_reason(monkeypatch):
    # None of them crashes the builder, and with a card there is no fork, which saves minutes.
    with monkeypatch.context() as patches:
        plug_in(patches, "GeForce")
        built, unclear = count_built(node_cases.everything())
    assert built >= 1170
    # A card's CUDA errors are shown, and this one has no driver. So those refusals are read again.
    assert [case.name for case in count_built(unclear)[1]] == []


@pytest.mark.stress
def test_no_case_is_said_to_fail_at_a_size_at_which_it_runs(machine):
    assert not list(false_alarms(node_cases.everything()))
