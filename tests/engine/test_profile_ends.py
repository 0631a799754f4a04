"""Sizes at which a model cannot run: stored limits are enforced, and other faults are found."""

import shlex
import sys
import warnings

import numpy as np
import onnxruntime as ort
import pytest

import opgraft
from opgraft import ArgumentError, OpgraftError, OpgraftWarning
from tests.helpers import models

WEIGHTS = {
    "table": np.ones((16, 4), np.float32),
    "ids": np.arange(16)[None],
    "kernel": np.ones((1, 1, 5), np.float32),
    "fours": np.array([0, -1, 4]),
    "first": np.int64(0),
    "step": np.int64(1),
    "zero": np.array([0]),
    "one": np.array([1]),
    "eight": np.array([8]),
}
LENGTH = "n = Shape<start = 1, end = 2>(x) t = Squeeze(n) f = Cast<to = 1>(x)"
POSITIONS = "r = Range(first, t, step) y = Gather(table, r)"
BRANCH = f"""y = If<then_branch = a () => (float[] z) {{ {POSITIONS.replace("y =", "z =")} }},
    else_branch = b () => (float[] v) {{ v = Identity(table) }}>(c)"""
# Each graph, with the node that fails, a length at which it does, and lengths at which it runs.
GRAPHS = {
    "sliced positions": ("p = Slice(ids, zero, n, one) y = Add(x, p)", "Add", 17, (1, 16)),
    "counted positions": (POSITIONS, "Gather", 17, (1, 16)),
    "positions from the padding": (
        """e = Equal(x, step) k = Not(e) i = Cast<to = 7>(k) r = CumSum(i, step)
        y = Gather(table, r)""",
        "Gather",
        16,
        (1, 15),
    ),
    "after one of our nodes": (
        "a = opgraft.ThresholdedReluEx(f) y = MatMul(a, table)",
        "MatMul",
        15,
        (16, 16),
    ),
    "a linear layer": ("y = Gemm(f, table)", "Gemm", 17, (16, 16)),
    "a window": ("a = Unsqueeze(f, one) y = Conv(a, kernel)", "Conv", 4, (5, 900)),
    "a multiple": ("y = Reshape(f, fours)", "Reshape", 18, (4, 16)),
    "top k": ("y, i = TopK(f, eight)", "TopK", 7, (8, 99)),
    "in a branch that the size takes": (
        f"c = Greater(t, step) {BRANCH}",
        "Gather",
        17,
        (1, 16),
    ),
}


def of_tokens(body):
    model = models.parse(f"(int64[b, t] x) => (float[] y) {{ {LENGTH} {body} }}", **WEIGHTS)
    model.graph.output[0].ClearField("type")
    return model


@pytest.fixture
def faults(machine):
    """The imaginary builder takes any profile, so only our own warnings remain."""

    def find(model, low, high, batch=1):
        with warnings.catch_warnings(record=True, action="always") as caught:
            opgraft.build(model, "m.engine", shapes={"x": ((1, low), (1, low), (batch, high))})
        return [str(one.message) for one in caught if "cannot run" in str(one.message)]

    return find


def runs(model, length):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # The optimiser would turn a Gather past the end into a Slice that is silently short.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    try:
        return bool(session.run(None, {"x": np.full((1, length), 3)}))
    except Exception:
        return False


@pytest.mark.parametrize("name", GRAPHS)
def test_a_fault_is_found_where_onnx_runtime_fails_and_only_there(faults, name):
    body, op_type, bad, (low, high) = GRAPHS[name]
    model = of_tokens(body)
    assert [runs(model, length) for length in (low, high, bad)] == [True, True, False]
    assert faults(model, low, high, batch=64) == []
    (said,) = faults(model, min(low, bad), max(high, bad))
    end = "maximum" if bad > high else "minimum"
    assert f"the profile's {end}, x=1x{bad}" in said and f"({op_type}) fails" in said


def test_an_old_opset(faults):
    text = """(int64[b, t] x) => (int64[b, t] y) {
        s = Shape(x) t = Gather(s, step) n = Unsqueeze<axes = [0]>(t)
        p = Slice(ids, zero, n, one) y = Add(x, p)
    }"""
    model = models.parse(text, 11, **WEIGHTS)
    assert not faults(model, 1, 16) and "(1, 17) and (1, 16)" in faults(model, 1, 17)[0]


def test_what_the_data_decides_is_no_fault(faults):
    branch = f"m = ReduceMax<keepdims = 0>(x) c = Greater(m, step) {BRANCH}"
    for body in (branch, "y = Gather(table, x)"):
        assert faults(of_tokens(body), 1, 99) == []


def test_huge_sizes_are_followed_without_their_memory(faults):
    model = of_tokens(
        "r = Range(first, t, step) s = Mul(r, x) p = Slice(ids, zero, n, one) y = Add(s, p)"
    )
    assert "(Add) fails" in faults(model, 1, 2**31 - 1, batch=2**31 - 1)[0]


def test_build_warns_and_needs_no_onnx_runtime(monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model, healthy = of_tokens(POSITIONS), {"x": ((1, 1), (1, 8), (4, 16))}
    with warnings.catch_warnings(action="error", category=OpgraftWarning):
        opgraft.build(model, "m.engine", shapes=healthy, backend="rtx")
    with pytest.warns(
        OpgraftWarning, match="profile 2's maximum, x=1x32: node 'gather4'.*index 31"
    ):
        opgraft.build(model, "m.engine", shapes=[healthy, {"x": (1, 32)}], backend="rtx")


def test_a_failed_build_names_the_node_too():
    pytest.importorskip("tensorrt_rtx")
    shapes = {"x": (1, 2)}
    with pytest.raises(OpgraftError, match=r"maximum, x=1x2: node 'gemm3' \(Gemm\)"):
        opgraft.build(
            of_tokens(GRAPHS["a linear layer"][0]), "m.engine", shapes=shapes, backend="rtx"
        )


SIZES = {"batch": [["x", 0]], "t": [["x", 1]]}
RULES = [[">=", "batch", 3], ["<=", "t", 20], ["!=", ["%", "t", 8], 0]]


@pytest.fixture
def limited(machine):
    model = opgraft.graph.thresholded_relu_model(rank=2)
    return models.save(models.with_limits(model, SIZES, RULES))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((1, 1), (4, 9), (8, 20)), "minimum, batch is 1 .* batch >= 3"),
        (((3, 1), (4, 8), (8, 20)), "optimum, t is 8 .* t % 8 != 0"),
        (((3, 1), (4, 9), (8, 21)), "maximum, t is 21 .* t <= 20"),
    ],
)
def test_stored_limits_are_enforced(limited, shapes, message):
    with pytest.raises(ArgumentError, match=f"at the profile's {message}"):
        opgraft.build(limited, "m.engine", shapes={"x": shapes})


def test_the_suggested_flags_keep_the_limits_and_the_manifest_has_them(limited, cli):
    flags = shlex.split(cli("build", limited, "-o", "m.engine").err.splitlines()[-1])
    stored = cli("build", limited, "-o", "m.engine", *flags, "--json").json()["size_limits"]
    assert stored == {"version": 1, "sizes": SIZES, "rules": RULES}
