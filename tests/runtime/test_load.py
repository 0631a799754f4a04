"""`opgraft.load(...).run` on ONNX models."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import from_dtype

import opgraft
from opgraft import ArgumentError, OpgraftError, graph
from tests.doubles.machine import plug_in
from tests.helpers import cases, models

PROVIDERS = {"cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}
INTEGERS = ["bool", "uint8", "int8", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]


@functools.cache
def identity(kind):
    return opgraft.load(models.parse(f"({kind}[n] x) => ({kind}[n] y) {{ y = Identity(x) }}"))


@pytest.mark.parametrize(
    ("kind", "given", "expected", "how"),
    [
        ("int32", np.array([-(2**31), 7]), [-(2**31), 7], "no value changed"),
        ("uint8", np.array([True, False]), [1, 0], "no value changed"),
        ("bool", np.array([1, 0]), [True, False], "no value changed"),
        ("int64", np.array([3.0], np.float32), [3], "no value changed"),
        ("float", np.array([0.5], np.float16), [0.5], "no value changed"),
        ("float", np.array([0.1, np.inf]), [np.float32(0.1), np.inf], "rounded"),
        ("bfloat16", np.array([1.001], np.float32), [1], "rounded"),
    ],
)
def test_a_conversion_is_made_and_reported(kind, given, expected, how):
    seen = []
    assert identity(kind).run({"x": given}, on_conversion=seen.append)["y"].tolist() == expected
    assert len(seen) == 1 and f"from {given.dtype}" in str(seen[0]) and how in str(seen[0])


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("int32", [1, 2**31, 2**40], r"x\[1\] is 2147483648, which int32 cannot hold"),
        ("uint8", [-1], r"x\[0\] is -1"),
        ("bool", [0, 2], r"x\[1\] is 2"),
        ("int64", [1.0, 2.5], r"x\[1\] is 2.5"),
        ("int64", [2.0**63], r"x\[0\] is 9.2"),
        ("float", [2**24 + 1], r"x\[0\] is 16777217"),
        ("float16", [1e5], r"x\[0\] is 100000.0, which float16"),
        ("float", ["1"], "must be float32, got <U1"),
        ("float", np.zeros(1, "V4"), "must be float32"),
        ("float", [1j], "must be float32, got complex128"),
    ],
)
def test_a_conversion_that_would_change_a_value_is_refused(kind, given, message):
    with pytest.raises(ArgumentError, match=message):
        identity(kind).run({"x": given})


@pytest.mark.parametrize("source", INTEGERS + FLOATS)
@given(data=st.data())
def test_conversion_succeeds_exactly_when_the_value_survives(source, data):
    value = data.draw(from_dtype(np.dtype(source)))
    for target in INTEGERS + ([] if source in FLOATS else FLOATS):
        with np.errstate(all="ignore"):
            survives = np.array(value).astype(target).item() == value.item()  # Python is exact
        try:
            kind = {"float32": "float", "float64": "double"}.get(target, target)
            assert identity(kind).run({"x": np.array([value])})["y"].item() == value.item()
        except ArgumentError:
            assert not survives


def test_a_right_input_is_not_copied_and_outputs_are_the_callers(monkeypatch):
    model, x = identity.__wrapped__("float"), np.arange(4, dtype=np.float32)
    fed, run = [], ort.InferenceSession.run
    monkeypatch.setattr(ort.InferenceSession, "run", lambda *a: (fed.append(a[2]), run(*a))[1])
    first = model.run({"x": x})["y"]
    assert fed[0]["x"] is x
    model.run({"x": x + 1})
    x[:] = 9
    assert first.tolist() == [0, 1, 2, 3] and first.flags.writeable


def test_text_tensors():
    assert identity("string").run({"x": ["a", "é"]})["y"].tolist() == ["a", "é"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda i: i.pop("matches"), r"missing input 'matches' \(int64 \(B, N\)\)"),
        (lambda i: i.update(roi=i.pop("rois")), "no input 'roi'; did you mean 'rois'"),
        (lambda i: i.update(rois=i["rois"][0]), r"'rois' must have shape \(B, N, 4\), got \(5, 4"),
        (lambda i: i.update(matches=i["matches"][:, :2]), "matches must have N = 5"),
    ],
)
def test_bad_inputs(change, message):
    inputs = cases.make_inputs()
    change(inputs)
    with pytest.raises(ArgumentError, match=message):
        opgraft.load(graph.mask_target_model(num_classes=1), device="cpu").run(inputs)


def test_other_mistakes():
    with pytest.raises(ArgumentError, match="inputs must be a dict such as {'x': ...}"):
        identity("float").run(np.zeros(2))
    with pytest.raises(ArgumentError, match="unknown device 'gpu'"):
        opgraft.load(models.linear(), device="gpu")
    with pytest.raises(ArgumentError, match="must be given as a path, got bytes"):
        opgraft.load(b"\x08")
    with identity.__wrapped__("float") as model:
        pass
    with pytest.raises(OpgraftError, match="closed"):
        model.run({"x": [1]})


def test_the_callers_model_is_left_alone():
    model = graph.thresholded_relu_model()
    before = model.SerializeToString()
    opgraft.load(model, threads=1)
    assert model.SerializeToString() == before


def test_sixteen_threads_give_the_answers_of_one():
    inputs = [cases.make_inputs(seed, rois=40, size=(90, 120)) for seed in range(16)]
    proto = graph.mask_target_model(num_classes=8)
    with opgraft.load(proto, threads=1) as model:
        expected = [model.run(feed) for feed in inputs]
    with opgraft.load(proto, threads=4) as model, ThreadPoolExecutor(16) as pool:
        np.testing.assert_equal(list(pool.map(model.run, inputs * 4)), expected * 4)


@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_a_missing_provider_is_never_a_fall_back(request, monkeypatch, recwarn, device):
    if PROVIDERS["cuda"] in ort.get_available_providers():
        pytest.skip("this is about the CPU build of ONNX Runtime")
    model = models.parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    with pytest.raises(OpgraftError, match=f"needs {PROVIDERS[device]}.*onnxruntime-gpu"):
        opgraft.load(model, device=device)
    monkeypatch.setattr(ort, "get_available_providers", lambda: list(PROVIDERS.values()))
    plug_in(monkeypatch, None)
    with pytest.raises(OpgraftError, match="needs a GPU, and the NVIDIA driver sees no GPU"):
        opgraft.load(model, device=device)
    # ONNX Runtime itself carries on with the CPU when a listed provider does not start.
    request.getfixturevalue("machine")
    with pytest.raises(OpgraftError, match=f"{PROVIDERS[device]} did not start"):
        opgraft.load(model, device=device)
