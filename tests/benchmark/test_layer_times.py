"""`bench --layers`, on ONNX Runtime's real profiler and on the TensorRT double."""

import json
from dataclasses import replace
from pathlib import Path

import matplotlib.image
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import opgraft
from opgraft import graph
from opgraft.benchmark.layers import ort_profile
from opgraft.onnx_model.metadata import versioned
from opgraft.operators.base import nodes
from opgraft.runtime.ort.model import OrtModel
from opgraft.runtime.ort.session import PROVIDERS
from tests.helpers import models, rigs

RNG = np.random.default_rng(0)
FAR = "more than 15% from a plain run"
QUICK = "--runs", 5, "--json"


def weights(*shape):
    return (RNG.standard_normal(shape) / 30).astype(np.float32)


def profile(cli, model, *flags):
    path = model if isinstance(model, str) else models.save(model)
    threads = [] if path.endswith("engine") else ["--threads", 1]
    (result,) = cli("bench", path, "--layers", *threads, *QUICK, *flags).json()["results"]
    layers = result["layers"]
    # This note depends on the machine's noise. A test below gives it fixed times.
    layers["notes"] = [note for note in layers["notes"] if FAR not in note]
    return layers


def by_name(layers):
    return {node["name"]: node for node in layers["nodes"]}


def findings(layers, kind):
    return [finding for finding in layers["findings"] if finding["kind"] == kind]


def in_modules(model, *modules):
    for node, module in zip(model.graph.node, modules, strict=True):
        node.metadata_props.add(key="opgraft.module", value=module)
    return model


def residual():
    """Its second convolution does 121 times the work of the others."""
    text = """(float[1, 16, 48, 48] x) => (float[1, 16, 48, 48] y) {
        a = Conv(x, small)
        b = Relu(a)
        c = Conv<pads = [5, 5, 5, 5]>(b, large)
        d = Add(c, b)
        e = Relu(d)
        y = Conv(e, last)
    }"""
    sizes = {"small": 1, "large": 11, "last": 1}
    model = models.parse(text, **{n: weights(16, 16, k, k) for n, k in sizes.items()})
    return in_modules(model, "stem.conv", "stem.act", "body.0.conv", "body.0", "body.0", "head")


def test_a_planted_slow_node_comes_first_under_its_own_name(cli):
    layers = profile(cli, residual())
    assert layers["nodes"][0]["name"] == "conv2" and layers["nodes"][0]["share"] > 0.5
    assert [layers[key][0]["name"] for key in ("operators", "modules", "blocks")] == [
        "Conv",
        "body.0.conv",
        "body.0",
    ]
    own = [node for node in layers["nodes"] if not node["added"]]
    assert by_name(layers)["conv0"]["fused"] == ["relu1"]
    assert by_name(layers)["conv2"]["fused"] == ["add3", "relu4"]
    assert sorted(node["name"] for node in own) == ["conv0", "conv2", "conv5"]
    for key in ("nodes", "operators", "modules"):
        times = [item["ms"] for item in layers[key]]
        assert times == sorted(times, reverse=True)
        assert sum(times) == pytest.approx(layers["nodes_ms"])
        assert sum(item["share"] for item in layers[key]) == pytest.approx(1)
    assert layers["overhead"] == pytest.approx(layers["profiled_ms"] / layers["plain_ms"] - 1)
    assert layers["findings"] == layers["notes"] == []


@pytest.mark.parametrize(
    ("node_us", "is_far"), [(840, True), (860, False), (1140, False), (1160, True)]
)
def test_a_sum_that_is_far_from_a_plain_run_is_noted(cli, monkeypatch, node_us, is_far):
    def retimed(folder, read=ort_profile.read_events):
        return [event | {"dur": node_us} for event in read(folder)]

    def one_millisecond(model, inputs, time=OrtModel.time):
        return replace(time(model, inputs), total=1e-3, compute=1e-3)

    monkeypatch.setattr(ort_profile, "read_events", retimed)
    monkeypatch.setattr(OrtModel, "time", one_millisecond)
    path = models.save(models.parse("(float[9] x) => (float[9] y) { y = Sin(x) }"))
    layers = cli("bench", path, "--layers", *QUICK).json()["results"][0]["layers"]
    assert (layers["plain_ms"], layers["nodes_ms"]) == pytest.approx((1, node_us / 1e3))
    assert [FAR in note for note in layers["notes"]] == [True] * is_far


def test_a_pause_is_not_blamed_on_a_node(cli, monkeypatch):
    def paused(folder, read=ort_profile.read_events):
        events = read(folder)
        calls = [event for event in events if event["cat"] == "Node"]
        for number, event in enumerate(calls):
            run, place = divmod(number, 4)
            event["dur"] = (500 if place == 3 else 100) + 8000 * (place == run % 3)
        return events

    monkeypatch.setattr(ort_profile, "read_events", paused)
    text = "(float[9] x) => (float[9] y) { a = Sin(x) b = Sin(a) c = Sin(b) y = Cos(c) }"
    layers = profile(cli, models.parse(text))
    assert (layers["nodes"][0]["name"], layers["nodes"][0]["share"]) == (
        "cos3",
        pytest.approx(5 / 8),
    )
    assert layers["nodes_ms"] == pytest.approx(8.8)


def test_fusions_that_rename_everything_are_traced_back(cli):
    text = """(float[2, 8, 64] x) => (float[2, 8, 64] y) {
        p = MatMul(x, w)
        q = Add(p, bias)
        s = Softmax(q)
        mean = ReduceMean<axes = [-1]>(s)
        centred = Sub(s, mean)
        square = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(square)
        safe = Add(variance, tiny)
        deviation = Sqrt(safe)
        unit = Div(centred, deviation)
        scaled = Mul(unit, gain)
        y = Add(scaled, bias)
    }"""
    constants = {"two": np.float32(2), "tiny": np.float32(1e-5), "gain": weights(64)}
    model = models.parse(text, 17, w=weights(64, 64), bias=weights(64), **constants)
    found = {node["op_type"]: node for node in profile(cli, model)["nodes"]}
    assert found.keys() == {"MatMul", "Softmax", "LayerNormalization"}
    assert (found["MatMul"]["name"], found["MatMul"]["fused"]) == ("matmul0", ["add1"])
    assert len(found["LayerNormalization"]["fused"]) == 8


def test_quantised_convolutions_keep_their_own_rows(cli):
    text = """(float[1, 16, 9, 9] x) => (float[1, 16, 9, 9] y) {
        xq = QuantizeLinear(x, scale, zero)  xd = DequantizeLinear(xq, scale, zero)
        wd = DequantizeLinear(w, scale)  a = Conv(xd, wd)
        aq = QuantizeLinear(a, scale, zero)  ad = DequantizeLinear(aq, scale, zero)
        vd = DequantizeLinear(v, scale)  b = Conv(ad, vd)
        bq = QuantizeLinear(b, scale, zero)  y = DequantizeLinear(bq, scale, zero)
    }"""
    kernel = np.ones((16, 16, 1, 1), np.int8)
    model = models.parse(text, scale=np.float32(0.1), zero=np.uint8(128), w=kernel, v=-kernel)
    found = by_name(profile(cli, model))
    assert all("QLinearConv" in found[name]["ran_as"] for name in ("conv3", "conv7"))


@pytest.mark.parametrize("name", ["", 'a "b" \\ \n@n0@'])
def test_nodes_with_no_name_or_an_odd_one_stay_apart(cli, name):
    text = "(float[99, 99] x) => (float[99, 99] y) { a = Sin(x) b = Sin(a) y = Cos(b) }"
    model = models.rename(models.parse(text), "x", name or "x")
    for number, node in enumerate(model.graph.node):
        node.name = name * (number + 1)
    names = [name, name * 2, name * 3] if name else ["Sin_a", "Sin_b", "Cos_y"]
    assert by_name(profile(cli, model)).keys() == set(names)


def test_functions_count_for_the_node_that_calls_them(cli):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "acme": 1]>
    g (float[64, 64] x) => (float[64, 64] y) { a = acme.F(x) b = Mish(a) y = acme.F(b) }
    <domain: "acme", opset_import: ["": 18]> F(p) => (q) { t = MatMul(p, p) q = Sin(t) }""")
    found = by_name(profile(cli, model))
    assert found.keys() == {"F_a", "Mish_b", "F_y"}
    assert found["F_y"]["ran_as"] == ["MatMul", "Sin"]


def looping():
    text = """(float[64, 64] x) => (float[64, 64] y) {
        a = Sin(x)
        y = Loop(turns, go, a) <body = b (int64 i, bool c, float[64, 64] s) => (bool d, float[64, 64] t) {
            d = Identity(c)
            product = MatMul(s, x)
            t = Tanh(product)
        }>
    }"""  # noqa: E501
    return models.parse(text, turns=np.int64(50), go=True)


def test_a_loop_holds_its_body_which_is_counted_once(cli):
    layers = profile(cli, looping())
    loop = layers["nodes"][0]
    assert by_name(layers).keys() == {"sin0", "loop1"} and loop["name"] == "loop1"
    assert {n["name"]: n["calls"] for n in loop["inner"]}["MatMul_product"] == 50
    assert sum(node["ms"] for node in loop["inner"]) < loop["ms"] < layers["nodes_ms"]
    assert sum(group["share"] for group in layers["operators"]) == pytest.approx(1)


def test_an_int8_file_is_profiled_with_the_kernels_that_were_timed(cli, monkeypatch):
    opened, open_session = [], ort.InferenceSession

    def recording(model, options, *rest, **keywords):
        opened.append(options)
        return open_session(model, options, *rest, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", recording)
    note = versioned.CalibrationNote(method="min-max").model_dump_json()
    model = residual()
    model.metadata_props.add(key=versioned.CALIBRATION_KEY, value=note)
    profile(cli, model)
    (profiled,) = (options for options in opened if options.enable_profiling)
    assert profiled.get_session_config_entry("session.x64quantprecision") == "1"


def test_external_weights_and_our_kernels(cli):
    Path("in").mkdir()
    onnx.save(models.linear(), "in/m.onnx", save_as_external_data=True, location="w.bin")
    layers = profile(cli, "in/m.onnx")
    assert by_name(layers)["thresholdedreluex1"]["ran_as"] == ["ThresholdedReluEx"]
    assert not layers["findings"]
    assert sorted(map(str, Path().rglob("*"))) == ["in", "in/m.onnx", "in/w.bin"]


def test_the_table_the_plot_and_the_trace(cli):
    paths = models.save(residual()), "--trace", "t.json", "--plot", "p.png"
    text = " ".join(cli("bench", *paths, "--runs", 5).out.split())
    assert all(words in text for words in ("fused with add3, relu4", "body.0.conv", "overhead"))
    assert matplotlib.image.imread("p.png").shape[0] > 500

    assert cli("bench", models.save(looping()), "--trace", "t.json", "--runs", 2).code == 0
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    ends = []
    for event in (event for event in events if event["ph"] == "X"):
        start, end = round(event["ts"] * 1e3), round((event["ts"] + event["dur"]) * 1e3)
        ends = [other for other in ends if other > start or other == end == start]
        assert start >= 0 and all(end <= other for other in ends), "Perfetto drops an overlap"
        ends.append(end)
    assert sum(event["name"] == "MatMul_product" for event in events) == 100
    cli("bench", "m.onnx", "--trace", "m.onnx").fails("would replace an input")
    cli("bench", "m.onnx", "--trace", "p.png", "--plot", "p.png").fails("the same file")


def test_a_standard_form_is_pointed_out(cli):
    graph.convert(models.relu(), "standard.onnx", ops="standard")
    (found,) = findings(profile(cli, "standard.onnx"), "standard_form")
    assert found["nodes"] == ["ThresholdedReluEx_y"] and "--ops standard" in found["message"]
    native = models.parse("(float[9] x) => (float[9] y) { y = ThresholdedRelu(x) }")
    (found,) = findings(profile(cli, native), "standard_form")
    assert "--ops custom" in found["message"]


def test_a_users_standard_form_is_pointed_out(cli):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "acme": 1]>
    g (float[9] x) => (float[9] y) { y = acme.Twirl(x) }
    <domain: "acme", opset_import: ["": 18]> Twirl(p) => (q) { t = Sin(p) q = Cos(t) }""")
    assert not profile(cli, model)["findings"], "a function that only groups nodes"
    model.functions[0].metadata_props.add(key=nodes.FORM_KEY, value=str(nodes.FORM_VERSION))
    (found,) = findings(profile(cli, model), "standard_form")
    assert found["nodes"] == ["Twirl_y"] and "--plugin" in found["message"]


def halves(middle):
    text = f"""(float[256, 256] x) => (float[256, 256] y) {{
        a = Cast<to = 10>(x)
        b = {middle}
        y = Cast<to = 1>(b)
    }}"""
    return models.parse(text)


def test_casts_that_save_nothing_are_pointed_out(cli):
    text = "(float16[256, 256] x) => (float16[256, 256] y) { y = Softmax(x) }"
    (found,) = findings(profile(cli, models.parse(text)), "casts")
    assert sorted(found["nodes"]) == ["Cast after softmax0", "Cast before softmax0"]
    assert "no float16 kernel here for softmax0" in found["message"]


@pytest.mark.parametrize(("layer_us", "expected"), [(150, [["cast0", "cast2"]]), (900, [])])
def test_casts_are_weighed_against_their_layer(cli, monkeypatch, layer_us, expected):
    def retimed(folder, read=ort_profile.read_events):
        return [
            event | {"dur": 100 if event["args"].get("op_name") == "Cast" else layer_us}
            for event in read(folder)
        ]

    monkeypatch.setattr(ort_profile, "read_events", retimed)
    found = findings(profile(cli, halves("Concat<axis = 0>(a)")), "casts")
    assert [sorted(finding["nodes"]) for finding in found] == expected


@pytest.mark.parametrize("cupti", [False, True])
def test_fallbacks_and_copies_on_a_gpu(cli, machine, monkeypatch, cupti):
    """The CPU's profile, rewritten as the CUDA provider would have written it."""

    def on_gpu(folder, read=ort_profile.read_events):
        events = []
        for event in read(folder):
            event["dur"] = 250  # the real times vary, and all of them enter each node's figure
            op_type = event["args"].get("op_name")
            cuda = event["args"] | {"provider": "CUDAExecutionProvider"}
            if op_type == "Det":
                copy = cuda | {"op_name": "MemcpyToHost"}
                events.append(event | {"name": "Memcpy_kernel_time", "args": copy})
            events.append(event | {"args": cuda} if op_type == "Sin" else event)
            if op_type == "Sin" and cupti:
                parent = {"parent_name": event["name"]}
                events.append({"cat": "Kernel", "name": "sin", "dur": 7e6, "args": parent})
        return events

    machine.install_cuda_provider()
    monkeypatch.setattr(ort_profile, "read_events", on_gpu)
    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING", raising=False)
    text = "(float[n, 9, 9] x) => (float[n] y, int64[3] s) { a = Sin(x) y = Det(a) s = Shape(a) }"
    layers = profile(cli, models.parse(text))
    assert [finding["nodes"] for finding in findings(layers, "cpu_fallback")] == [["det1"]]
    assert ["Memcpy"] in [finding["nodes"] for finding in findings(layers, "copies")]
    assert by_name(layers)["sin0"]["ms"] == (7000 if cupti else 0.25)
    assert any("CUDA_LAUNCH_BLOCKING" in note for note in layers["notes"]) != cupti


def test_the_tensorrt_provider_is_profiled_without_its_graph(cli, machine, monkeypatch):
    machine.install_cuda_provider()
    monkeypatch.setattr(ort, "get_available_providers", lambda: list(PROVIDERS.values()))
    text = "(float[9] x) => (float[9] y) { a = Sin(x) y = Cos(a) }"
    layers = profile(cli, models.parse(text), "--device", "tensorrt")
    assert by_name(layers).keys() == {"sin0", "cos1"} and "build an engine" in layers["notes"][0]


def test_an_engines_layers_are_traced_back(cli, machine):
    opgraft.build(models.save(residual()), "m.engine")
    layers = profile(cli, "m.engine", "--trace", "t.json")
    assert layers["profiler"] == "TensorRT" and not layers["notes"]
    assert (layers["nodes"][0]["name"], layers["modules"][0]["name"]) == ("conv2", "body.0.conv")
    assert by_name(layers)["conv0"]["ran_as"] == ["conv0 + relu1"]
    assert by_name(layers)["Reformat before conv0"]["added"]
    assert "conv2" in Path("t.json").read_text()

    assert "no CUDA graph" in profile(cli, "m.engine", "--cuda-graph")["notes"][0]
    Path("m.onnx").unlink()
    layers = profile(cli, "m.engine")
    assert "conv0 + relu1" in by_name(layers) and "missing" in layers["notes"][0]


def test_generated_kernels_need_the_layers_details(cli, machine):
    models.save(models.parse("(float[9] x) => (float[9] y) { a = Sin(x) y = Cos(a) }"))
    assert cli("build", "m.onnx", "-o", "m.engine").code == 0
    assert "--layer-details" in profile(cli, "m.engine")["notes"][0]
    assert "--layer-details" in cli("inspect", "m.engine", "--layers").out
    assert cli("build", "m.onnx", "-o", "m.engine", "--layer-details").code == 0
    layers = profile(cli, "m.engine")
    assert [(n["name"], n["fused"]) for n in layers["nodes"]] == [("cos1", ["sin0"])]
    (layer,) = cli("inspect", "m.engine", "--layers", "--json").json()["layers"]
    assert (layer["op_type"], layer["outputs"][0]["name"]) == ("kgen", "y")


def test_an_engines_standard_form_is_pointed_out(cli, machine, monkeypatch):
    def missing(major):
        raise opgraft.errors.DependencyError("no plugins")

    opgraft.build(models.relu(), "m.engine", shapes=models.RELU_SHAPES)
    assert not findings(profile(cli, "m.engine"), "standard_form")
    monkeypatch.setattr(opgraft.engine.backend, "tensorrt_library", missing)
    with pytest.warns(match="standard form"):
        opgraft.build(
            "m.onnx", "m.engine", shapes=models.RELU_SHAPES, backend="tensorrt", allow_standard=True
        )
    layers = profile(cli, "m.engine")
    (found,) = findings(layers, "standard_form")
    assert found["nodes"] == list(by_name(layers)) == ["ThresholdedReluEx_y"]


@pytest.mark.parametrize(
    ("name", "notes", "weight", "module"),
    [
        ("/layer1/layer1.0/down/down.0/Conv", {}, "w", "layer1.0.down.0"),
        ("/encoder/layer.0/attention/self/Conv", {}, "w", "encoder.layer.0.attention.self"),
        ("n", {"pkg.torch.onnx.name_scopes": "['', 'a', 'a.b', 'conv2d']"}, "w", "a.b"),
        ("n", {"opgraft.module": "a.bn1"}, "a.conv1.weight", "a.conv1"),
        ("n", {"opgraft.module": "a.conv"}, "shared.conv.weight", "a.conv"),
        ("/Conv", {}, "conv.weight", None),
    ],
)
def test_modules_from_any_exporter(cli, name, notes, weight, module):
    text = "(float[1, 1, 1] x, float[1, 1, 1] w) => (float[1, 1, 1] y) { y = Conv(x, w) }"
    model = models.rename(models.parse(text), "w", weight)
    model.graph.node[0].name = name
    onnx.helper.set_metadata_props(model.graph.node[0], notes)
    (layer,) = cli("inspect", models.save(model), "--layers", "--json").json()["layers"]
    assert layer["module"] == module


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("tensorrt", id="gpu-profile-tensorrt"),
        pytest.param("rtx", id="gpu-profile-rtx"),
        pytest.param(None, id="gpu-profile-ort"),
    ],
)
def test_on_a_card(cli, backend):
    path = models.save(residual())
    if backend:
        rigs.require_engines(backend)
        opgraft.build(path, path := "m.engine", backend=backend, layer_details=True)
    else:
        rigs.require_provider()
    layers = profile(cli, path, "--trace", "t.json")
    traced = {name for node in layers["nodes"] for name in (node["name"], *node["fused"])}
    assert {"conv0", "conv2", "conv5"} <= traced and layers["nodes_ms"] > 0
    assert not findings(layers, "cpu_fallback")
    if backend:
        assert "conv2" in (layers["nodes"][0]["name"], *layers["nodes"][0]["fused"])
