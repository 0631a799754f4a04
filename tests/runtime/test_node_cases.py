"""What plain ONNX Runtime runs of the onnx package's operator tests, we run too."""

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import graph
from tests.helpers import node_cases
from tests.helpers.npz import flattened

# Many cases have an empty or a constant result, of which the checks rightly warn.
pytestmark = pytest.mark.filterwarnings("ignore::opgraft.OpgraftWarning")

# How many may need real inputs in place of generated ones.
SELECTIONS = [
    pytest.param((node_cases.sample, 0), id="sample"),
    pytest.param((node_cases.everything, 9), id="all", marks=pytest.mark.stress),
]


@pytest.fixture(params=SELECTIONS)
def failures(request, workdir):
    """Return what calls a check on each case, saved as m.onnx, and collects the errors."""

    def collect(check):
        found, cases = {}, select()
        assert len(cases) >= 30
        for case in cases:
            onnx.save(case.model, "m.onnx")
            try:
                check(case)
            except Exception as error:
                found[case.name] = error
        return found

    select, collect.allowed = request.param
    return collect


def test_run_on_arrays_and_on_files(failures, cli):
    def check(case):
        np.savez("in.npz", **flattened(case.inputs))
        with opgraft.load("m.onnx", device="cpu", threads=1) as model:
            results = model.run(case.inputs)
        assert cli("run", "m.onnx", "-i", "in.npz", "-o", "out.npz", "--threads=1").code == 0
        written = dict(np.load("out.npz")), flattened(case.outputs)
        for actual, expected in ((results, case.outputs), written):
            assert list(actual) == list(expected)
            node_cases.assert_close(list(actual.values()), list(expected.values()))

    assert failures(check) == {}


def test_inspect(failures, cli):
    def check(case):
        facts = cli("inspect", "m.onnx", "--json").json()
        assert [t["name"] for t in facts["inputs"]] == [v.name for v in case.model.graph.input]
        assert [t["name"] for t in facts["outputs"]] == list(case.outputs)

    assert failures(check) == {}


def test_verify_with_generated_inputs(failures):
    def check(case):
        report = opgraft.verify("m.onnx", device="cpu")
        # Some operators' results are empty or constant on any input, and `verify` fails those.
        is_void = any("proves nothing" in warning for warning in report.warnings)
        if any(one.failures for one in report.cases) or not (report.passed or is_void):
            raise AssertionError("it differs from itself")

    found = failures(check)
    assert {name: error for name, error in found.items() if "`inputs`" not in str(error)} == {}
    assert len(found) <= failures.allowed, found


def test_conversion_to_float16(failures):
    def check(case):
        graph.convert("m.onnx", "half.onnx", precision="fp16")
        with opgraft.load("half.onnx", device="cpu", threads=1) as model:
            assert list(model.run(case.inputs)) == list(case.outputs)

    assert failures(check) == {}
