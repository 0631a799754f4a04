import collections
import json
import types
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import opgraft
from opgraft import ArgumentError, MismatchError, OpgraftWarning
from opgraft.graph import convert
from tests.helpers import cases, models
from tests.helpers import quantised as q
from tests.helpers.memory import peak_bytes

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")

ROWS, IMAGES = q.samples((8, 32)), q.samples((2, 3, 16, 16))


def int8(model, inputs=ROWS, **options):
    result = convert(models.save(model), "q.onnx", precision="int8", inputs=inputs, **options)
    onnx.checker.check_model("q.onnx", full_check=True)
    return result


def kept(result):
    return {node.node: node.reason for node in result.kept_fp32}


@pytest.mark.parametrize("opset", [11, 18])
def test_the_nodes_are_placed_as_tensorrt_fuses_them(workdir, opset):
    result = int8(q.residual(opset), IMAGES)
    assert (result.precision, result.kept_fp32, result.calibration.layers) == ("int8", [], 6)
    assert result.calibration.share == pytest.approx(1)
    nodes = q.nodes_of("q.onnx")
    for name in q.layers_in_int8("q.onnx"):
        data, weight = (value.producer() for value in nodes[name].inputs[:2])
        integers, scales, zeros = (value.const_value.numpy() for value in weight.inputs)
        assert integers.dtype == zeros.dtype == np.int8
        assert scales.shape == integers.shape[:1]
        assert weight.attributes["axis"].value == 0
        top = 64 if name in result.calibration.seven_bit_layers else 127
        assert (np.abs(integers).reshape(len(scales), -1).max(axis=1) == top).all()
        scale, zero = (value.const_value.numpy() for value in data.inputs[1:])
        assert (scale.shape, zero.dtype, zero, zeros.any()) == ((), np.int8, 0, False)
        assert not any(map(q.is_rounded, nodes[name].inputs[2:]))
    read = {n.inputs[0].name for n in nodes.values() if n.op_type == "QuantizeLinear"}
    assert read == {"x", "a", "d", "f", "short", "k"}
    assert list(map(q.is_rounded, nodes["add3"].inputs)) == [False, True]
    assert list(map(q.is_rounded, nodes["add9"].inputs)) == [True, False]
    assert q.centred_cosine("q.onnx", "m.onnx", q.samples((2, 3, 16, 16), seed=2)) > 0.99


def other_layers():
    text = """(float[2, 8, 4, 4] x) => (float[2, 6, 8, 12] y) {
        a = ConvTranspose<strides = [2, 2]>(x, up)
        turned = Transpose(matrix)
        b = MatMul(a, turned)
        c = Transpose<perm = [0, 1, 3, 2]>(b)
        d = MatMul(c, b)
        y = MatMul(b, d)
    }"""
    return models.parse(text, **q.weights(up=(8, 6, 2, 2), matrix=(12, 8)))


def test_each_kind_of_layer_has_a_scale_for_each_output_channel(workdir):
    result = int8(other_layers(), q.samples((2, 8, 4, 4)))
    nodes = q.nodes_of("q.onnx")
    for name, channels in (("convtranspose0", 6), ("matmul2", 12)):
        weight = nodes[name].inputs[1].producer()
        assert (weight.attributes["axis"].value, weight.inputs[1].shape) == (1, (channels,))
    assert "transpose1" not in nodes
    assert list(kept(result)) == ["matmul4", "matmul5"]


@pytest.mark.parametrize(
    ("make", "shape", "ops"),
    [
        (q.residual, (2, 3, 16, 16), None),
        (other_layers, (2, 8, 4, 4), None),
        (models.linear, (4, 64), None),
        (models.linear, (4, 64), "standard"),
    ],
)
def test_it_builds_on_tensorrt_rtx(workdir, make, shape, ops):
    pytest.importorskip("tensorrt_rtx")
    int8(make(), q.samples(shape), ops=ops, min_cosine=0.9)
    assert len(q.layers_in_int8("q.onnx")) >= 2
    opgraft.build("q.onnx", "q.engine", backend="rtx", shapes={"x": shape})
    assert Path("q.engine").stat().st_size


def test_a_layer_after_a_standard_form_with_a_loop_builds(workdir):
    pytest.importorskip("tensorrt_rtx")
    text = """(float[1, 16, 8, 8] x, float[1, 8, 4] rois) => (float[8, 16, 7, 7] y) {
        pooled = opgraft.PyramidRoiAlign<scales = [0.25]>(rois, x, x, x, x, x)
        crops = Reshape(pooled, shape)
        y = Conv(crops, w)
    }"""
    model = models.parse(text, shape=np.array([-1, 16, 7, 7]), **q.weights(w=(16, 16, 1, 1)))
    rois = np.tile(np.float32([1, 2, 20, 25]), (1, 8, 1))
    int8(model, [feed | {"rois": rois} for feed in q.samples((1, 16, 8, 8), 4)])
    assert q.layers_in_int8("q.onnx") == ["conv2"]
    opgraft.build("q.onnx", "q.engine", backend="rtx")


def test_the_sensitive_layer_stays_in_float_and_is_listed(cli):
    flags = "--precision=int8", "--inputs", q.folder(ROWS)
    result = cli("convert", models.save(q.lopsided()), "-o", "q.onnx", *flags)
    assert "spoils a cosine of 0.99: matmul2 (MatMul)" in result.out
    assert "9 samples, 3 held out" in result.out
    assert q.layers_in_int8("q.onnx") == ["matmul0", "matmul4"]
    assert q.centred_cosine("q.onnx", "m.onnx", q.samples((8, 32), seed=2)) > 0.99

    result = cli("convert", "m.onnx", "-o", "all.onnx", *flags, "--min-cosine=0", "--json")
    (output,) = json.loads(result.out)["cases"][0]["outputs"]
    assert output["cosine"] < 0.95
    assert output["top1"] < 1
    assert len(q.layers_in_int8("all.onnx")) == 3


def test_an_offset_that_all_scores_share_hides_nothing(workdir):
    result = int8(q.lopsided("y = Add(c, offset)", offset=np.float32(100)))
    assert list(kept(result)) == ["matmul2"]


@pytest.mark.parametrize(
    ("ending", "outputs", "judged"),
    [
        ("y = ArgMax<axis = 1, keepdims = 0>(c)", "int64[batch] y", ["c"]),
        ("y = Greater(c, half)", "bool[batch, 32] y", ["c"]),
        ("v, i = TopK(c, five) y = GatherElements<axis=1>(q, i)", "float[batch, 5] y", ["c", "y"]),
    ],
)
def test_choices_are_judged_by_their_scores(workdir, ending, outputs, judged):
    result = int8(q.lopsided(ending, outputs, half=np.float32(0.5), five=np.array([5])))
    assert [output.name for output in result.cases[0].outputs] == judged
    assert list(kept(result)) == ["matmul2"]
    assert opgraft.verify("q.onnx", ROWS, device="cpu").passed


def test_one_number_for_each_sample_is_judged_across_the_samples(workdir):
    model = q.lopsided("y = MatMul(c, last)", "float[batch, 1] y", last=np.ones((32, 1), "f"))
    assert "matmul2" in kept(int8(model, q.samples((1, 32), 32)))


def test_another_method_is_tried_before_a_layer_is_given_up(workdir):
    feeds = q.samples((1024, 32), 4)
    for feed in feeds:
        feed["x"][0, 0] = 150
    ignoring = q.weights(first=(32, 32))["first"] * (np.arange(32) > 0)[:, None]
    result = int8(q.stack("y = Tanh(c)", first=ignoring), feeds)
    assert result.calibration.method.startswith("percentile")
    assert not result.kept_fp32
    # Where the outlier matters, clipping it makes that row wrong, however few such rows there are.
    with pytest.raises(MismatchError, match="no layer can be INT8"):
        int8(q.stack("y = Tanh(c)"), feeds)


def test_a_cosine_out_of_reach_writes_nothing(workdir):
    with pytest.raises(MismatchError, match=r"no layer can be INT8.*Lower `min_cosine`"):
        int8(q.stack(), min_cosine=1)
    assert not Path("q.onnx").exists()
    with pytest.raises(ArgumentError, match="from 0 to 1"):
        int8(q.stack(), min_cosine=99)


def test_the_samples_that_check_it_do_not_calibrate_it(workdir):
    seen = []
    for number in range(4):
        feeds = [{"x": np.linspace(-100, 100, 32, dtype="f")[None]} for _ in range(4)]
        feeds[number]["x"][0, 0] = 110
        int8(q.stack(), feeds, min_cosine=0.5)
        scale = q.nodes_of("q.onnx")["matmul0"].inputs[0].producer().inputs[1].const_value
        seen.append(round(float(scale.numpy()) * 127))
    assert sorted(seen) == [100, 110, 110, 110]


def test_coordinates_are_never_quantised(workdir):
    text = """(float[B, N, 4] raw, uint8[B, M, H, W] gt_masks, int64[B, N] matches,
               int64[B, N] cls_targets) => (float[B, N, 1, 4, 4] z, float[B, N, 32] code) {
        rois = MatMul(raw, scale)
        t, w = opgraft.MaskTarget<num_classes = 0, mask_size = [4, 4]>(
            rois, gt_masks, matches, cls_targets)
        z = MatMul(t, mix)
        code = MatMul(rois, embedding)
    }"""
    held = q.weights(mix=(4, 4), embedding=(4, 32))
    inputs = cases.make_inputs()
    inputs["raw"] = inputs.pop("rois")
    result = int8(models.parse(text, scale=np.eye(4, dtype="f"), **held), [inputs] * 4)
    assert kept(result) == {
        "matmul0": "its result becomes coordinates or indices",
        "matmul3": "it reads coordinates",
    }
    nodes = q.nodes_of("q.onnx")
    (rounding,) = (node for node in nodes.values() if node.op_type == "QuantizeLinear")
    assert nodes["matmul2"].inputs[0].producer().inputs[0] is rounding.outputs[0]


def test_a_value_stays_exact_for_its_other_readers(workdir):
    model = q.stack(outputs="float[batch, 32] y, float[batch, 32] p")
    result = int8(model, keep_fp32=["matmul0"])
    assert kept(result) == {"matmul0": "it matches 'matmul0'"}
    with opgraft.load("q.onnx", device="cpu") as ours, opgraft.load(model, device="cpu") as source:
        np.testing.assert_allclose(ours.run(ROWS[0])["p"], source.run(ROWS[0])["p"], atol=1e-6)


def test_one_file_is_split_along_its_batch(cli):
    np.savez("all.npz", x=np.concatenate([feed["x"] for feed in ROWS]))
    done = int8(q.stack(), "all.npz").calibration
    assert (done.samples, done.held_out) == (9, 3)
    with pytest.raises(ArgumentError, match="needs two samples"):
        int8(q.stack(), q.samples((1, 32), 1))
    assert int8(q.stack(), q.samples((1, 32), 1), verify=False).cases == []


def test_a_folder_of_images_with_a_broken_one(cli):
    image = pytest.importorskip("PIL.Image")
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 20, 30, 3))):
        image.fromarray(pixels.astype(np.uint8)).save(f"photos/{number}.png")
    Path("photos/2.png").write_bytes(b"no picture")
    with pytest.raises(opgraft.FileError, match=r"2\.png"):
        int8(q.residual(), "photos", normalize="imagenet")
    Path("photos/2.png").unlink()
    result = int8(q.residual(), "photos", normalize="imagenet")
    assert (result.calibration.samples, result.calibration.held_out) == (6, 1)
    assert "0.485" in " ".join(result.preparation)


def test_a_sample_with_nan_is_named_and_spoils_no_scale(workdir):
    feeds = q.samples((8, 32))
    for feed in feeds:
        feed["x"][0, 0] = np.nan
    with pytest.warns(OpgraftWarning, match="NaN or infinity on sample"):
        int8(q.stack(), feeds, verify=False)
    assert q.centred_cosine("q.onnx", "m.onnx", ROWS) > 0.99


def test_memory_does_not_grow_with_the_folder_and_progress_counts_it(workdir):
    steps = []

    def peak(count):
        feeds = q.samples((2048, 32), count)
        feeds[0]["x"] *= 1e-4  # so that a histogram sized by the first sample would grow
        folder = q.folder(feeds, f"inputs{count}")
        return peak_bytes(
            lambda: int8(q.stack(), folder, verify=False, progress=lambda *step: steps.append(step))
        )

    assert peak(40) < peak(4) + 1e6
    assert ("calibrating", 39, 40) in steps


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--precision=int8"], "calibrated on real inputs"),
        (["--precision=int8", "-i", "inputs", "--tolerance=1"], "give --min-cosine"),
        (["--precision=int8", "-i", "inputs", "--min-cosine=.9", "--no-verify"], "give only one"),
        (["--precision=int8", "-i", "inputs", "--keep-fp32=MatMul"], "no convolution or matrix"),
        (["--precision=fp16", "--min-cosine=.9"], "needs --precision int8"),
    ],
)
def test_refusals(cli, flags, message):
    q.folder(ROWS[:2])
    result = cli("convert", models.save(q.stack()), "-o", "q.onnx", *flags)
    assert result.code == 1
    assert message in result.err
    assert not Path("q.onnx").exists()


def test_only_float32_is_quantised_and_the_rest_can_be_halved_afterwards(workdir):
    int8(q.lopsided())
    with pytest.raises(ArgumentError, match="in int8 already"):
        convert("q.onnx", "again.onnx", precision="int8", inputs=ROWS)
    convert("q.onnx", "mixed.onnx", precision="fp16", inputs=ROWS)
    assert q.layers_in_int8("mixed.onnx") == ["matmul0", "matmul4"]
    assert opgraft.verify("mixed.onnx", ROWS, device="cpu").passed


def test_verify_holds_a_file_to_its_own_tolerance_and_names_the_fault(workdir):
    int8(q.lopsided(), min_cosine=0)
    assert opgraft.verify("q.onnx", ROWS, device="cpu", tolerance=3).passed
    report = opgraft.verify("q.onnx", ROWS, device="cpu")
    assert (report.passed, report.culprit.node) == (False, "matmul2")

    int8(q.stack())
    model = onnx.load("q.onnx")
    (scales,) = (tensor for tensor in model.graph.initializer if tensor.name == "third_scale")
    scales.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(scales), scales.name))
    report = opgraft.verify(models.save(model, "wrong.onnx"), ROWS, device="cpu")
    assert (report.passed, report.culprit.node) == (False, "matmul4")


def test_made_up_inputs_outside_the_calibrated_ranges_raise_no_alarm(workdir):
    int8(q.stack(), [{"x": feed["x"] / 1000} for feed in ROWS])
    report = opgraft.verify("q.onnx", device="cpu")
    assert report.passed and "m.onnx" in report.reference
    assert any("what INT8 has cost" in fact for fact in report.not_shown)


def test_kernels_that_saturate_on_this_cpu_spoil_nothing(workdir):
    feeds = [{"x": np.abs(feed["x"]).clip(1, 1.5)} for feed in ROWS]
    model = q.stack(first=np.sign(q.weights(first=(32, 32))["first"]))
    int8(model, feeds)
    assert q.centred_cosine("q.onnx", "m.onnx", feeds) > 0.99
    assert not int8(model, feeds, verify=False).calibration.seven_bit_layers
    with opgraft.load("q.onnx", device="cpu") as ours, opgraft.load("m.onnx") as source:
        got, want = (side.run(feeds[0])["y"] for side in (ours, source))
    assert np.corrcoef(got.ravel(), want.ravel())[0, 1] > 0.99


def test_a_shared_weight_is_stored_once(workdir):
    result = int8(q.stack("y = MatMul(c, first)"), min_cosine=0.9)
    nodes = q.nodes_of("q.onnx")
    assert nodes["matmul0"].inputs[1] is nodes["matmul5"].inputs[1]
    assert {"matmul0", "matmul5"} <= set(result.calibration.seven_bit_layers)


def test_without_its_original_a_file_is_not_said_to_pass(cli):
    int8(q.stack())
    Path("m.onnx").unlink()
    with warnings.catch_warnings(action="ignore"):
        result = cli("verify", "q.onnx")
    assert result.code == 1 and "showed nothing" in result.out and "passed" not in result.out


def test_scores_beside_boxes_in_one_output_survive(workdir):
    ending = "scores = Sigmoid(c) boxes = Add(a, grid) y = Concat<axis = 1>(boxes, scores)"
    grid = np.linspace(0, 64000, 32, dtype="f")
    result = int8(q.lopsided(ending, "float[batch, 64] y", grid=grid))
    assert list(kept(result)) == ["matmul2"] and opgraft.verify("q.onnx", ROWS).passed
    int8(q.lopsided(ending, "float[batch, 64] y", grid=grid), verify=False)
    assert not opgraft.verify("q.onnx", ROWS).passed


def test_for_a_cpu_every_layer_runs_in_an_integer_kernel(workdir):
    model = q.residual()
    model.graph.node.insert(2, onnx.helper.make_node("MaxPool", ["r"], ["a"], kernel_shape=[2, 2]))
    model.graph.node[1].output[0] = "r"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "INT8 is slower")
        result = int8(model, IMAGES, target="cpu")
    assert not result.kept_fp32 and len(result.calibration.seven_bit_layers) == 6
    assert q.centred_cosine("q.onnx", "m.onnx", q.samples((2, 3, 16, 16), seed=2)) > 0.99
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, "fused.onnx"
    ort.InferenceSession("q.onnx", options, ["CPUExecutionProvider"])
    kinds = collections.Counter(node.op_type for node in onnx.load("fused.onnx").graph.node)
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["QGemm"]) == (5, 2, 1)
    # Only the image and the pooled features are rounded by a node of their own.
    assert kinds["QuantizeLinear"] == 2 and not kinds["Relu"]


@pytest.mark.parametrize(("seconds", "warns"), [(0.003, True), (0.001, False)])
def test_int8_that_is_slower_on_this_cpu_is_reported(workdir, monkeypatch, seconds, warns):
    def time(model, inputs):
        return types.SimpleNamespace(total=seconds if model.precision == "int8" else 0.002)

    monkeypatch.setattr(type(opgraft.load(q.stack(), device="cpu")), "time", time)
    with warnings.catch_warnings(action="ignore"):
        said = " ".join(int8(q.stack(), target="cpu").warnings)
    assert ("slower than float32 on this CPU: 3 ms against 2 ms" in said) if warns else not said


@pytest.mark.parametrize("gain", [0.0, 0.75, 1.25])
@pytest.mark.parametrize(
    "joining",
    [
        "y = Concat<axis = 1>(boxes, scores)",
        "j = Concat<axis = 1>(boxes, scores) size = Abs(grid) u = Tile(size, two) y = Mul(j, u)",
        "j = Concat<axis = 1>(scores, boxes) y = Max(j, zero)",
    ],
)
def test_scores_beside_boxes_are_judged_alone(workdir, joining, gain):
    def model(gain):
        ending = f"s = Sigmoid(c) scores = Mul(s, gain) boxes = Add(a, grid) {joining}"
        held = {"grid": np.linspace(100, 640, 32, dtype="f"), "zero": np.float32(0), "two": [2]}
        held = {name: np.array(value) for name, value in held.items() if name in ending}
        return q.stack(ending, "float[batch, 64] y", gain=np.float32(gain), **held)

    for own in (1, gain):
        int8(model(own), verify=False)
        report = opgraft.verify("q.onnx", ROWS, onnx_path=models.save(model(1), "right.onnx"))
        assert report.passed == (own == 1)
