"""Which convolutions `load` gives to our Winograd kernel, and that it says so."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import _native
from opgraft.onnx_model.io.storage import load_model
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


@pytest.mark.parametrize(
    ("switch", "level", "expected"),
    [("", "avx2", True), ("", "portable", False), ("0", "avx2", False), (" 1 ", "portable", True)],
)
def test_it_needs_wide_vectors_unless_told(monkeypatch, switch, level, expected):
    monkeypatch.setenv("OPGRAFT_WINOGRAD", switch)
    monkeypatch.setattr(_native, "cpu_level", lambda: level)
    assert bool(checked(network(f"y = {CONV}(x, k)"))) == expected


def block():
    """A residual block, whose first layer has a stride."""
    body = f"""a = Conv<strides = [2, 2]>(x, p, bias) b = Relu(a) c = {CONV}(b, k) d = Relu(c)
        e = Conv(d, p, bias) f = Add(e, a) y = Relu(f)"""
    model = network(body)
    pointwise = RNG.standard_normal((64, 64, 1, 1), np.float32) / 8
    model.graph.initializer.append(onnx.numpy_helper.from_array(pointwise, "p"))
    return model


def test_the_file_for_a_cpu_is_what_load_runs_and_needs_no_library():
    model = block()
    assert opgraft.convert(model, "cpu.onnx", target="cpu").cases
    written = onnx.load("cpu.onnx")
    kinds = [node.op_type for node in written.graph.node]
    assert kinds == ["GemmConv", "Relu", "WinogradConv", "GemmConv"]
    onnx.checker.check_model(written, full_check=True)
    loaded = opgraft.load(model, device="cpu")
    assert loaded.implementations == opgraft.load("cpu.onnx", device="cpu").implementations
    assert np.array_equal(session(written, library=True).run(None, FEED)[0], loaded.run(FEED)["y"])
    plain, form = (session(one, library=False).run(None, FEED)[0] for one in (model, written))
    np.testing.assert_allclose(form, plain, atol=1e-5)
    np.testing.assert_allclose(loaded.run(FEED)["y"], plain, atol=3e-5)


def test_a_gpu_takes_the_file_for_a_cpu_too(machine):
    opgraft.convert(block(), "cpu.onnx", target="cpu", verify=False)
    opgraft.build("cpu.onnx", "m.engine", shapes={"x": [FEED["x"].shape] * 3})
    (expected,) = session(onnx.load("cpu.onnx"), library=False).run(None, FEED)
    for path, device in (("m.engine", "auto"), ("cpu.onnx", "cuda")):
        if device == "cuda":
            machine.install_cuda_provider()
        with opgraft.load(path, device=device) as loaded:
            assert not loaded.implementations
            np.testing.assert_allclose(loaded.run(FEED)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_pixel_spoils_only_what_the_plain_sum_spoils(bad):
    model, x = network(f"y = {CONV}(x, k)"), np.tile(FEED["x"], (1, 1, 3, 3))
    x[1, 5, 7, 8] = bad
    with opgraft.load(model, device="cpu") as loaded:
        spoiled = ~np.isfinite(loaded.run({"x": x})["y"])
        assert by_winograd(loaded)
    assert spoiled[1, :, 6:9, 7:10].all() and spoiled.sum() == 64 * 9


def test_a_switch_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("OPGRAFT_WINOGRAD", "off")
    with pytest.raises(opgraft.OpgraftError, match="OPGRAFT_WINOGRAD must be 0 or 1, got 'off'"):
        opgraft.load(network(f"y = {CONV}(x, k)"), device="cpu")


def test_the_commands_say_so_and_profile_what_they_timed(cli, monkeypatch):
    monkeypatch.delenv("OPGRAFT_WINOGRAD")
    monkeypatch.setattr(_native, "cpu_level", lambda: "avx2")
    path = models.save(network(f"a = {CONV}(x, k, bias) y = Relu(a)"))
    np.savez("in.npz", **FEED)
    assert "Winograd" in cli("run", path, "-i", "in.npz", "-o", "out.npz").out
    report = cli("verify", path, "-i", "in.npz")
    assert report.code == 0 and "Winograd" in report.out
    (result,) = cli("bench", path, "-i", "in.npz", "--layers", "--json", "--runs", 2).json()[
        "results"
    ]
    (node,) = result["layers"]["nodes"]
    assert (node["name"], node["fused"], node["ran_as"]) == ("conv0", ["relu1"], ["WinogradConv"])
