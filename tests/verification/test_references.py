"""What a model is compared with, how it is run, and what each output is held to."""

import hashlib
import json
import shutil
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import opgraft
from opgraft import ArgumentError, OpgraftWarning, graph
from tests.helpers import cases, models
from tests.helpers.checks import against, halved, normal, really_rounded

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")


def through(code, body):
    text = f"""(float[8, 8] x) => (float[8, 8] y) {{
        h = Cast<to = {code}>(x) {body} y = Cast<to = 1>(r) }}"""
    return models.parse(text, opset=22)


@pytest.mark.parametrize("code", [10, 16])
def test_the_simulation_rounds_as_the_type_itself_does(code):
    model = through(code, "a = Mul(h, h) b = Add(a, h) c = Div(b, a) r = Sub(c, h)")
    inputs = {"x": normal(8, 8, scale=50)}
    expected = {"y": really_rounded(model, inputs)[0]}
    (found,) = opgraft.verify(model, inputs, expect=expected, device="cpu").cases[0].outputs
    assert found.passed and found.error == 0


def test_rounding_is_simulated_inside_subgraphs_and_functions():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "acme": 1]>
        g (float16[2] x, bool c) => (float16[2] y) {
            y = If(c) <then_branch = a () => (float16[2] p) { p = acme.Root(x) },
                       else_branch = b () => (float16[2] q) { q = Abs(x) }> }
        <domain: "acme", opset_import: ["": 18]> Root (v) => (r) { s = Mul(v, v) r = Sqrt(s) }""")
    feed = {"x": np.array([300, 3], np.float16), "c": np.array(True)}
    (found,) = opgraft.verify(model, feed, device="cpu").cases[0].outputs
    assert (found.actual, found.expected, found.wrong) == (np.inf, 300, 1)


def test_an_overflow_that_the_cpu_provider_hides_fails(cli):
    path = models.save(through(10, "s = Mul(h, h) r = Sqrt(s)"))
    np.savez("in.npz", x=normal(8, 8, scale=300))
    assert np.isfinite(opgraft.load(path, device="cpu").run(dict(np.load("in.npz")))["y"]).all()
    result = cli("verify", path, "--inputs", "in.npz", "--device=cpu")
    assert result.code == 1 and "simulated" in result.out
    assert "node 'mul1' (Mul) overflows" in result.out


def test_bfloat16_is_checked_although_it_does_not_load():
    text = "(bfloat16[4, 32] x) => (bfloat16[4, 32] y) { y = MatMul(x, w) }"
    report = opgraft.verify(
        models.parse(text, w=normal(32, 32).astype(ml_dtypes.bfloat16)), device="cpu"
    )
    assert report.passed and (report.tolerance, report.rounding) == (0.15, "simulated")
    assert report.cases[0].outputs[0].error > 0 and "whether it loads" in " ".join(report.not_shown)


def test_a_lone_file_says_what_was_not_shown(cli):
    path = models.save(models.parse("(float[8] x) => (float[8] y) { y = Sin(x) }"))
    result = cli("verify", path, "--device=cpu")
    assert result.code == 0 and not result.err and "reference: its own graph" in result.out
    assert "not shown: whether the graph itself is right" in result.out


def test_a_model_that_is_named_as_its_own_reference_is_not_called_independent():
    assert against(models.save(models.linear()), models.linear()).reference.startswith(
        "its own graph"
    )


def test_a_converted_file_finds_its_original_after_both_have_moved():
    Path("old/ü dir").mkdir(parents=True)
    graph.convert(
        models.save(models.linear(), "old/ü dir/a%20.onnx"), "old/b.onnx", precision="fp16"
    )
    graph.convert("old/b.onnx", "old/c.onnx", ops="standard")
    shutil.move("old", "new")
    for name in "bc":
        report = opgraft.verify(f"new/{name}.onnx", device="cpu")
        assert report.passed and "new/ü dir/a%20.onnx" in report.reference
        assert report.tolerance == 3e-2

    damaged = onnx.load("new/b.onnx")
    weight = damaged.graph.initializer[0]
    weight.raw_data = (-onnx.numpy_helper.to_array(weight)).tobytes()
    assert not opgraft.verify(models.save(damaged, "new/b.onnx"), device="cpu").passed


@pytest.mark.parametrize("fate", ["does not exist", "has changed", "upgrade opgraft"])
def test_an_original_that_cannot_be_had_is_reported(fate):
    halved(models.save(models.linear()))
    if fate == "does not exist":
        Path("m.onnx").unlink()
    elif fate == "has changed":
        models.save(models.linear(32))
    else:
        model = onnx.load("h.onnx")
        onnx.helper.set_model_props(model, {"opgraft.source": json.dumps({"format_version": 2})})
        models.save(model, "h.onnx")
    with pytest.warns(OpgraftWarning, match=fate):
        report = opgraft.verify("h.onnx", device="cpu")
    assert report.reference.startswith("its own graph in float32") and report.warnings


def test_the_stored_record_of_version_1_is_read():
    Path("y").mkdir()
    digest = hashlib.sha256(Path(models.save(models.linear(), "a b.onnx")).read_bytes()).hexdigest()
    record = f'{{"format_version":1,"sha256":"{digest}","path":"../a%20b.onnx"}}'
    onnx.helper.set_model_props(model := models.linear(), {"opgraft.source": record})
    assert "a b.onnx" in opgraft.verify(models.save(model, "y/m.onnx")).reference


def test_a_converted_files_own_standard_form_is_still_checked():
    graph.convert(models.save(models.linear()), "h.onnx", precision="fp16")
    model = onnx.load("h.onnx")
    next(n for n in model.functions[0].node if n.op_type == "Greater").op_type = "Less"
    report = opgraft.verify(models.save(model, "h.onnx"), device="cpu")
    assert not report.passed and report.cases[-1].label.endswith("with its standard forms")


def test_each_output_has_the_tolerance_of_its_own_way():
    text = """(float[8, 8] x) => (float[8, 8] y, float[8, 8] z, float[64] flat) {
        h = Cast<to = 10>(x) w = Cast<to = 1>(h) z = Mul(w, k) y = Mul(x, k)
        n = Size(h) s = Unsqueeze(n, zero) flat = Reshape(x, s) }"""
    good, bad = (models.parse(text, k=np.float32(k), zero=np.array([0])) for k in (1, 1.01))
    found = {o.name: (o.precision, o.passed) for o in against(bad, good).cases[0].outputs}
    assert found == {"y": ("fp32", False), "z": ("fp16", True), "flat": ("fp32", True)}


def test_our_nodes_scale_holds_for_their_own_outputs_only():
    text = """(float[B, N, 4] rois, uint8[B, M, H, W] gt_masks, int64[B, N] matches,
               int64[B, N] cls_targets) => (float[B, N, 1, 4, 4] loss) {
        t, w = opgraft.MaskTarget<num_classes = 0, mask_size = [4, 4]>(
            rois, gt_masks, matches, cls_targets)
        loss = Mul(t, k) }"""
    good, bad = (models.parse(text, k=np.float32(k)) for k in (5e-5, -2e-5))
    assert not against(bad, good, cases.make_inputs()).passed


def test_differing_tensors_are_listed():
    a = models.parse("(float[n, 4] x, float[2] u) => (float[n, 4] y) { y = Relu(x) }")
    b = models.parse(
        "(float[n, 5] x) => (int64[n, 5] y, float[n, 5] z) { y = Cast<to = 7>(x) z = Abs(x) }"
    )
    with pytest.raises(ArgumentError) as refusal:
        against(a, b)
    for part in (
        "'x' is float32 (n, 4)",
        "'u' is only in the model",
        "'y' is float32",
        "'z' is only in ref",
    ):
        assert part in str(refusal.value)


def test_every_sample_of_a_folder_is_checked(cli):
    text = "(float[4] x) => (float[4] y) {{ y = {}(x) }}"
    Path("samples").mkdir()
    np.savez("samples/a.npz", x=np.arange(4, dtype=np.float32))
    np.savez("samples/b.npz", x=np.arange(4, dtype=np.float32) - 2)
    files = [models.save(models.parse(text.format(op)), f"{op}.onnx") for op in ("Abs", "Relu")]
    result = cli("verify", files[0], "--onnx", files[1], "--inputs", "samples", "--json")
    found = [(c["label"], c["outputs"][0]["passed"]) for c in json.loads(result.out)["cases"]]
    assert result.code == 1 and found == [("a.npz", True), ("b.npz", False)]


def test_a_quantised_model_is_int8_and_stays_right_in_fp16(cli):
    text = """(float[1, 3, 16, 16] x) => (float[1, 8, 1, 1] y) {
        s = Tanh(x) a = Conv(s, w1) b = Relu(a) c = Conv(b, w2)
        d = GlobalAveragePool(c) y = Sin(d) }"""
    models.save(
        models.parse(text, w1=normal(8, 3, 3, 3, scale=0.3), w2=normal(8, 8, 3, 3, scale=0.1))
    )
    samples = [{"x": normal(1, 3, 16, 16, seed=seed)} for seed in range(4)]

    class Reader(quantization.CalibrationDataReader):
        rest = iter(samples)

        def get_next(self):
            return next(self.rest, None)

    quantization.quantize_static("m.onnx", "q.onnx", Reader(), op_types_to_quantize=["Conv"])
    assert cli("inspect", "q.onnx", "--json").json()["precision"] == "int8"
    report = opgraft.verify("q.onnx", samples, onnx_path="m.onnx", device="cpu")
    assert report.passed and report.cases[0].outputs[0].precision == "int8"
    assert graph.convert("q.onnx", "same.onnx", precision="fp32").precision == "int8"

    result, kept = halved("q.onnx", samples)
    assert result.precision == "int8" and {"conv1", "conv3"} <= kept and "sin5" not in kept
    before, after = (
        opgraft.load(p, device="cpu").run(samples[0])["y"] for p in ("q.onnx", "h.onnx")
    )
    np.testing.assert_allclose(after, before, atol=2e-3)


def test_int8_products_that_saturate_on_some_cpus_fail_no_check():
    text = """(float[16, 64] x) => (float[16, 32] y) {
        q = QuantizeLinear(x, s, middle) d = DequantizeLinear(q, s, middle)
        v = DequantizeLinear(w, s, zero) m = MatMul(d, v)
        r = QuantizeLinear(m, one, middle) y = DequantizeLinear(r, one, middle) }"""
    w = np.random.default_rng(0).choice(np.int8([-127, 127]), (64, 32))
    scales = {"s": np.float32(0.02), "one": np.float32(1)}
    model = models.parse(text, w=w, middle=np.uint8(128), zero=np.int8(0), **scales)
    warnings.filterwarnings("ignore", ".*overflow in ONNX Runtime on this CPU")
    assert opgraft.verify(model, device="cpu").passed and halved(model)[0].cases


def test_float8_is_named(cli):
    text = (
        "(float[8] x) => (float[8] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    )
    model = models.parse(text, opset=21, s=np.float32(0.1), z=np.zeros((), "float8_e4m3fn"))
    assert cli("inspect", models.save(model), "--json").json()["precision"] == "fp8"
    assert opgraft.verify(model, device="cpu").cases[0].outputs[0].precision == "fp8"
