"""float16 keeps in float32 what it must, and no more."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import opgraft
from opgraft import ArgumentError, MismatchError, OpgraftWarning
from tests.helpers import models
from tests.helpers.checks import halved, normal, really_rounded

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")

X = normal(6, 16)
W, EYE = normal(16, 16, scale=0.25, seed=1), np.eye(16, dtype=np.float32)


def between_layers(body, **weights):
    text = f"(float[6, 16] x) => (float[6, 16] y) {{ a = MatMul(x, w) {body} y = MatMul(b, w) }}"
    return models.parse(
        text, w=W, **{name: np.asarray(v, np.float32) for name, v in weights.items()}
    )


def assert_right(model, inputs, tolerance=0.02):
    onnx.checker.check_model("h.onnx", full_check=True)
    for got, want in zip(
        really_rounded("h.onnx", inputs), really_rounded(model, inputs), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max())


@pytest.mark.parametrize(
    ("body", "weights", "needed", "reason"),
    [
        ("b = Tanh(a)", {}, set(), None),
        (
            "s = Mul(a, k) q = Mul(s, s) r = Sqrt(q) b = Div(r, k)",
            {"k": 400},
            {"mul2", "sqrt3"},
            "overflow",
        ),
        (
            "s = Mul(a, k) q = Mul(s, s) r = Sqrt(q) b = Div(r, k)",
            {"k": 6.2e-5},
            {"mul2", "sqrt3"},
            "underflow",
        ),
        ("s = Add(a, k) b = Sub(s, k)", {"k": 1000}, {"add1", "sub2"}, "its rounding"),
        ("r = Relu(a) m = Max(r, k) b = Log(m)", {"k": 1e-10}, {"max2", "log3"}, "too small"),
        (
            "s = MatMul(a, k) b = MatMul(s, j)",
            {"k": EYE * 1e-9, "j": EYE * 1e9},
            {"matmul1", "matmul2"},
            "float16",
        ),
    ],
)
def test_only_the_nodes_that_need_it_are_kept(body, weights, needed, reason):
    model = between_layers(body, **weights)
    result, kept = halved(model, {"x": X})
    assert kept == needed and result.precision == "fp16" and result.rounding == "simulated"
    assert not needed or any(reason in node.reason for node in result.kept_fp32)
    assert_right(model, {"x": X})


def test_with_faults_everywhere_only_the_product_at_fault_is_kept():
    steps = (f"s{i} = Add(v{i}, k) v{i + 1} = Sub(s{i}, k)" for i in range(12))
    body = f"v0 = MatMul(a, w) {' '.join(steps)} t = Add(v12, k) b = MatMul(t, centring)"
    model = between_layers(body, k=1000, centring=EYE - 1 / 16)
    kept = halved(model, {"x": X})[1]
    assert {name for name in kept if name.startswith("matmul")} == {"matmul27"}
    assert_right(model, {"x": X})


def test_nodes_that_only_move_values_are_kept_only_between_others():
    model = between_layers(
        "t = Transpose(a) s = Add(t, k) u = Transpose(s) d = Sub(u, k) b = Abs(d)", k=1000
    )
    assert halved(model, {"x": X})[1] == {"add2", "transpose3", "sub4"}


@pytest.mark.parametrize("external", [False, True])
def test_one_unstable_row_of_a_trained_layer_keeps_it_in_float16(external):
    w = normal(128, 64, scale=0.1)
    x = normal(100, 128, seed=1)
    x[7] += 2000 * np.linalg.svd(w)[0][:, -1]  # a direction that the layer cancels
    model = models.parse("(float[100, 128] x) => (float[100, 64] y) { y = MatMul(x, w) }", w=w)
    onnx.save(model, "m.onnx", save_as_external_data=external)
    result, kept = halved("m.onnx", {"x": x})
    assert not kept and 0 < result.cases[0].outputs[0].sensitive <= 64
    assert opgraft.verify("h.onnx", {"x": x}, device="cpu").passed
    assert halved("m.onnx", {"x": x}, tolerance=0.002)[1] == {"matmul0"}


def test_one_small_weight_among_large_ones_survives():
    scale = np.where(np.arange(16) == 3, 1e-9, 1)
    model = between_layers("q = Abs(a) s = Mul(q, k) b = Log(s)", k=scale)
    assert halved(model, {"x": X})[1] >= {"mul2", "log3"}
    assert_right(model, {"x": X})


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ({"x": np.arange(5001, 5009)}, "f = Cast<to = 1>(x) y = Add(f, one)"),
        ({"x": np.arange(5001, 5009, dtype=np.float32)}, "y = Add(x, one)"),
        ({"x": np.arange(8, dtype=np.float32) * 1001.5}, "s = Add(x, one) y = Floor(s)"),
        ({"x": np.arange(8)}, "y = Gather(ids, x)"),
    ],
)
def test_integers_in_floats_stay_exact(inputs, body):
    kind = "int64" if inputs["x"].dtype == np.int64 else "float"
    ids = np.arange(50_001, 50_009, dtype=np.float32)
    model = models.parse(f"({kind}[8] x) => (float[8] y) {{ {body} }}", one=np.float32(1), ids=ids)
    halved(model, inputs)
    assert_right(model, inputs, tolerance=0)


def test_a_sum_over_a_dynamic_size_holds_at_any_size():
    text = "(float[{}, 16] x) => (float[1, 1] y) {{ q = Mul(x, x) s = ReduceSum(q) y = Log(s) }}"
    assert not halved(models.parse(text.format(6)), {"x": X})[1]
    model = models.parse(text.format("n"))
    assert halved(model, {"x": X})[1] == {"reducesum1", "log2"}
    assert_right(model, {"x": normal(9000, 16)})


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("q = Mul(x, x) m = ReduceMean(q) r = Sqrt(m) y = Div(x, r)", X * 120),
        ("a = Abs(x) s = Add(a, tiny) r = Reciprocal(s) y = Mul(x, r)", X * (X > 0)),
        ("e = Mul(tiny, tiny) a = Abs(x) s = Add(a, e) y = Log(s)", X * (X > 0)),
        ("p = Softmax(x) y = Log(p)", X * 8),
    ],
)
def test_with_no_inputs_it_still_holds_on_zeros_and_large_values(body, x):
    model = models.parse(
        f"(float[6, 16] x) => (float[6, 16] y) {{ {body} }}", tiny=np.float32(1e-5)
    )
    halved(model)
    assert_right(model, {"x": x})


def test_a_rotary_embedding_holds_at_far_positions():
    text = """(int64[4, 1] x) => (float[4, 128] y) {
        p = Cast<to = 1>(x) s = Div(p, two) a = MatMul(s, frequencies) y = Sin(a) }"""
    frequencies = np.geomspace(1, 1e-4, 128, dtype=np.float32)[None]
    model = models.parse(text, two=np.float32(2), frequencies=frequencies)
    halved(model)
    assert_right(model, {"x": np.array([[1001], [1500], [2999], [7777]])})


def test_nodes_after_one_of_onnx_runtimes_own_are_converted_and_checked():
    model = between_layers("g = Gelu(a) q = Mul(g, g) b = Sqrt(q)")
    model.graph.node[1].domain = "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    assert halved(model, {"x": X})[1] == {"gelu1"}
    assert halved(model, {"x": X * 300})[1] == {"gelu1", "mul2", "sqrt3"}


def test_a_later_sample_may_need_more():
    model = between_layers("q = Mul(a, a) b = Sqrt(q)")
    result, kept = halved(model, [{"x": X}, {"x": X * 300}, {"x": X * 2}])
    assert kept == {"mul1", "sqrt2"} and len(result.cases) == 3


LOOP = """(float[6, 16] x) => (float[6, 16] y) {{
    y = Loop(n, yes, x) <body = b (int64 i, bool c, float[6, 16] v) => (bool d, float[6, 16] u) {{
        d = Identity(c)
        u = If(c) <then_branch = t () => (float[6, 16] r) {{ m = MatMul(v, w) {} }},
                   else_branch = e () => (float[6, 16] r) {{
                       m = Shape(v) r = Reshape(v, m) }}> }}> }}"""


@pytest.mark.parametrize(
    ("rest", "needed"),
    [
        ("r = Tanh(m)", set()),
        ("s = Mul(m, k) q = Mul(s, s) o = Sqrt(q) r = Div(o, k)", {"Mul_q", "Sqrt_o"}),
    ],
)
def test_subgraphs_are_converted_and_repaired(rest, needed):
    model = models.parse(
        LOOP.format(rest), w=W, n=np.array(2), yes=np.array(True), k=np.float32(400)
    )
    assert halved(model, {"x": X})[1] == needed
    weights = {weight.name: weight.data_type for weight in onnx.load("h.onnx").graph.initializer}
    assert weights["w"] == TensorProto.FLOAT16
    assert_right(model, {"x": X})


def test_other_peoples_functions_are_converted_unless_they_name_a_plugin():
    text = """<ir_version: 9, opset_import: ["": 18, "acme": 1]>
        g (float[6, 16] x) => (float[6, 16] y) {
            a = acme.Plain(x) y = acme.Fused<plugin_namespace = "acme">(a) }
        <domain: "acme", opset_import: ["": 18]> Plain (v) => (r) { r = Sin(v) }
        <domain: "acme", opset_import: ["": 18]> Fused <plugin_namespace>
            (v) => (r) { r = Cos(v) }"""
    halved(onnx.parser.parse_model(text))
    assert [n.op_type for n in onnx.load("h.onnx").graph.node] == ["Cast", "Sin", "Cast", "Fused"]


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "k = HannWindow(n) y = Mul(x, k)",
        "i = Cast<to = 6>(x) k = EyeLike<dtype = 1>(i) y = Add(x, k)",
        "i = BitCast<to = 6>(x) k = BitCast<to = 1>(i) y = Mul(x, k)",
        "s = SplitToSequence(x) t = ConcatFromSequence<axis = 0>(s) y = Sin(t)",
        "s = Shape(x) k = ConstantOfShape<value = float[1] {2}>(s) y = Mul(x, k)",
    ],
)
def test_the_result_loads(body, verify):
    model = models.parse(f"(float[4, 4] x) => (float[4, 4] y) {{ {body} }}", 26, n=np.array(4))
    halved(model, verify=verify)
    got, want = (
        opgraft.load(m, device="cpu").run({"x": X[:4, :4]})["y"] for m in ("h.onnx", model)
    )
    np.testing.assert_allclose(got, want, atol=0.01)


def test_sparse_weights_and_an_input_with_a_default():
    model = models.parse(
        "(float[6, 16] x, float k) => (float[6, 16] y) { a = MatMul(x, w) y = Mul(a, k) }",
        k=np.float32(2),
    )
    values = onnx.numpy_helper.from_array(np.arange(1, 17, dtype=np.float32), "w")
    places = onnx.numpy_helper.from_array(np.arange(16) * 17)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [16, 16]))
    halved(model)
    y = opgraft.load("h.onnx", device="cpu").run({"x": X, "k": np.float32(3)})["y"]
    np.testing.assert_allclose(y, X * np.arange(1, 17) * 3, rtol=5e-3)


def test_keep_fp32_takes_names_types_and_modules(cli):
    model = between_layers("s = Sin(a) c = Cos(s) b = Tanh(c)")
    model.graph.node[3].metadata_props.add(key="opgraft.module", value="head.act")
    for patterns, expected in [
        (["Sin"], {"sin1"}),
        (["matmul*", "head"], {"matmul0", "matmul4", "tanh3"}),
    ]:
        assert halved(model, keep_fp32=patterns)[1] == expected
    path = models.save(model)
    result = cli("convert", path, "-o", "o.onnx", "--precision=fp16", "--keep-fp32", "Tanh")
    assert "since it matches 'Tanh': tanh3 (Tanh in head.act)" in result.out
    cli("convert", path, "-o", "o.onnx", "--precision=fp16", "--keep-fp32=Tan").fails(
        "did you mean 'Tanh'"
    )
    with pytest.raises(ArgumentError, match="needs `precision` fp16"):
        opgraft.graph.convert(model, "o.onnx", ops="standard", keep_fp32="Sin")


def test_float16_inputs_and_outputs_widen_where_they_must():
    model = models.parse("(float[6, 16] x) => (float[6, 16] y) { s = Sin(x) y = Mul(x, s) }")
    halved(model, {"x": X * 1e5}, fp16_io=True)
    assert_right(model, {"x": X * 1e5})


def test_it_fails_only_if_no_choice_is_right_and_then_writes_nothing(workdir):
    text = "(float16[4] x) => (float[4] y) { q = Mul(x, x) r = Sqrt(q) y = Cast<to = 1>(r) }"
    with pytest.raises(MismatchError, match="no choice of float32 nodes"):
        halved(models.parse(text), {"x": np.array([1, 2, 3, 300], np.float16)})
    assert not list(workdir.iterdir())


def test_a_source_that_cannot_run_is_converted_with_a_warning(cli):
    model = models.parse("(float[4] x) => (float[4] y) { s = Sin(x) y = acme.Magic(s) }")
    with pytest.warns(OpgraftWarning, match="unchecked"):
        result, _ = halved(model)
    assert result.precision == "fp16" and not result.cases
    said = cli("convert", models.save(model), "-o", "o.onnx", "--precision=fp16", "--no-verify")
    assert said.code == 0 and not said.err and "not verified" in said.out


def test_wrong_inputs_are_an_error_and_not_a_reason_to_skip_the_check(workdir):
    with pytest.raises(ArgumentError, match="must have shape"):
        halved(between_layers("b = Sin(a)"), {"x": X[:2]})
    assert not list(workdir.iterdir())


@pytest.mark.parametrize("faults", [{0}, {0, 1, 2}, {2, 13}, {15}])
def test_the_search_finds_exactly_what_is_needed(faults):
    offsets = ["k" if step in faults else "j" for step in range(16)]
    steps = (f"s{i} = Add(v{i}, {k}) v{i + 1} = Sub(s{i}, {k})" for i, k in enumerate(offsets))
    model = between_layers(f"v0 = Tanh(a) {' '.join(steps)} b = Tanh(v16)", k=1000, j=0.01)
    needed = {name for i in faults for name in (f"add{2 * i + 2}", f"sub{2 * i + 3}")}
    assert halved(model, {"x": X})[1] == needed


def test_an_export_repairs_itself():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 16) for _ in range(3)]
    layers[0].weight.data *= 1000
    layers[1].weight.data *= 1000
    module = torch.nn.Sequential(*layers[:2], torch.nn.LayerNorm(16), layers[2])
    result = opgraft.export(module, torch.from_numpy(X), "h.onnx", precision="fp16")
    assert [kept.module for kept in result.kept_fp32] == ["1", "2"]
    expected = module(torch.from_numpy(X)).detach().numpy()
    np.testing.assert_allclose(really_rounded("h.onnx", {"input": X})[0], expected, atol=0.01)
