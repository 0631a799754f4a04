"""Which convolutions `load` gives to our Winograd kernel, and that it says so."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import _native
from opgraft.onnx_model.io.loading import load_model
from opgraft.onnx_model.metadata import detector
from opgraft.runtime.ort.model import OrtModel
from tests.helpers import models
from tests.helpers.sessions import session

RNG = np.random.default_rng(0)
FEED = {"x": RNG.standard_normal((2, 64, 9, 10), np.float32)}
CONV = "Conv<pads = [1, 1, 1, 1]>"


@pytest.fixture(autouse=True)
def for_any_model(monkeypatch):
    monkeypatch.setenv("OPGRAFT_WINOGRAD", "1")


def network(body, outputs="y", inputs="", weights=(64, 64, 3, 3)):
    declared = ", ".join(f"float[?, ?, ?, ?] {name}" for name in outputs.split())
    return models.parse(
        f"(float[n, 64, h, w] x{inputs}) => ({declared}) {{ {body} }}",
        k=RNG.standard_normal(weights, np.float32) / 24,
        bias=RNG.standard_normal(weights[0], np.float32),
    )


def by_winograd(loaded):
    return [name for name, how in loaded.implementations.items() if "Winograd" in how]


def checked(model, path=None, feed=FEED):
    """Compare with ONNX Runtime's own kernels, and return the nodes that ours computed."""
    expected = session(model, library=False).run(None, feed)
    with opgraft.load(path or model, device="cpu") as loaded:
        results, ours = list(loaded.run(feed).values()), by_winograd(loaded)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=3e-5, strict=True)
    assert all(map(np.array_equal, results, expected)) != bool(ours), "the report is untrue"
    return ours


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"y = {CONV}(x, k)", "y"),
        (f'no_bias = {CONV}(x, k, "") y = Neg(no_bias)', "y"),
        ('y = Conv<pads = [1, 1, 1, 1], kernel_shape = [3, 3], auto_pad = "NOTSET">(x, k)', "y"),
        (f"a = {CONV}(x, k, bias) y = Relu(a)", "y"),
        (f"a = {CONV}(x, k, bias) y = Relu(a)", "y a"),
        (f"a = {CONV}(x, k, bias) b = Relu(a) y = Add(a, b)", "y"),
        (f"a = {CONV}(x, k) b = Relu(a) c = {CONV}(b, k) d = Relu(c) y = Add(d, b)", "y"),
        (
            f"""a = {CONV}(x, k) y = Relu(a) go = Constant<value = bool {{1}}>()
            z = If(go) <then_branch = t () => (float[?, ?, ?, ?] p) {{ p = Neg(a) }},
                        else_branch = e () => (float[?, ?, ?, ?] q) {{ q = Abs(x) }}>""",
            "y z",
        ),
    ],
)
def test_the_results_stay_the_same(body, outputs):
    assert len(checked(network(body, outputs))) == body.count("Conv")


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("pads = [0, 0, 0, 0]", (64, 64, 3, 3)),
        ("group = 1", (64, 64, 3, 3)),
        ("pads = [1, 1, 1, 0]", (64, 64, 3, 3)),
        ("pads = [1, 1, 1, 1], strides = [1, 2]", (64, 64, 3, 3)),
        ("pads = [1, 1, 1, 1], dilations = [2, 2]", (64, 64, 3, 3)),
        ("pads = [1, 1, 1, 1], group = 2", (64, 32, 3, 3)),
        ("pads = [1, 1, 1, 1]", (64, 64, 3, 5)),
        ("pads = [1, 1, 1, 1]", (8, 64, 3, 3)),
    ],
)
def test_other_convolutions_are_left_alone(attributes, weights):
    assert not checked(network(f"y = Conv<{attributes}>(x, k, bias)", weights=weights))


def test_wide_groups_are_left_alone():
    body = "d = Concat<axis = 1>(x, x) y = Conv<pads = [1, 1, 1, 1], group = 2>(d, k)"
    assert not checked(network(body, weights=(128, 64, 3, 3)))


def test_weights_that_can_be_fed_are_left_alone():
    assert not checked(network(f"y = {CONV}(x, k)", inputs=", float[64, 64, 3, 3] k"))


def test_float16_is_left_alone():
    text = f"(float16[1, 64, 4, 4] x) => (float16[1, 64, 4, 4] y) {{ y = {CONV}(x, k) }}"
    model = models.parse(text, k=np.ones((64, 64, 3, 3), np.float16))
    assert not checked(model, feed={"x": np.ones((1, 64, 4, 4), np.float16)})


def test_weights_in_a_file_of_their_own():
    Path("in").mkdir()
    onnx.save(network(f"y = {CONV}(x, k, bias)"), "in/m.onnx", save_as_external_data=True)
    assert checked(onnx.load("in/m.onnx"), "in/m.onnx")


def test_threads_and_pickling_change_no_bit():
    model, feed = network(f"y = {CONV}(x, k)"), {"x": np.tile(FEED["x"], (1, 1, 4, 4))}
    one, three = (opgraft.load(model, device="cpu", threads=threads) for threads in (1, 3))
    for other in (three, pickle.loads(pickle.dumps(one))):
        assert by_winograd(other) and np.array_equal(other.run(feed)["y"], one.run(feed)["y"])


def test_a_reference_never_uses_it_and_the_graph_is_not_changed():
    model = network(f"y = {CONV}(x, k)")
    before = model.SerializeToString()
    assert by_winograd(OrtModel(load_model(model), "cpu"))
    assert not by_winograd(OrtModel(load_model(model), "cpu", kernels=False))
    assert not by_winograd(OrtModel(load_model(model), "cpu", optimize=False))
    assert model.SerializeToString() == before


def test_a_gpu_never_uses_it(machine):
    machine.install_cuda_provider()
    assert not by_winograd(opgraft.load(network(f"y = {CONV}(x, k)"), device="cuda"))


def as_detector(model):
    model.metadata_props.add(key=detector.KEY, value=detector.Detections().model_dump_json())
    return model


@pytest.mark.parametrize(
    ("switch", "level", "is_detector", "expected"),
    [
        ("", "avx2", True, True),
        ("", "avx2", False, False),
        ("", "portable", True, False),
        ("0", "avx2", True, False),
        (" 1 ", "portable", False, True),
    ],
)
def test_it_is_for_detectors_unless_told(monkeypatch, switch, level, is_detector, expected):
    monkeypatch.setenv("OPGRAFT_WINOGRAD", switch)
    monkeypatch.setattr(_native, "cpu_level", lambda: level)
    model = network(f"y = {CONV}(x, k)")
    assert bool(checked(as_detector(model) if is_detector else model)) == expected


def test_a_switch_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("OPGRAFT_WINOGRAD", "off")
    with pytest.raises(opgraft.OpgraftError, match="OPGRAFT_WINOGRAD must be 0 or 1, got 'off'"):
        opgraft.load(network(f"y = {CONV}(x, k)"), device="cpu")


def test_the_commands_say_so_and_profile_what_they_timed(cli, monkeypatch):
    monkeypatch.delenv("OPGRAFT_WINOGRAD")
    monkeypatch.setattr(_native, "cpu_level", lambda: "avx2")
    path = models.save(as_detector(network(f"a = {CONV}(x, k, bias) y = Relu(a)")))
    np.savez("in.npz", **FEED)
    assert "Winograd" in cli("run", path, "-i", "in.npz", "-o", "out.npz").out
    report = cli("verify", path, "-i", "in.npz")
    assert report.code == 0 and "Winograd" in report.out
    (result,) = cli("bench", path, "-i", "in.npz", "--layers", "--json", "--runs", 2).json()[
        "results"
    ]
    (node,) = result["layers"]["nodes"]
    assert (node["name"], node["fused"], node["ran_as"]) == ("conv0", ["relu1"], ["WinogradConv"])
