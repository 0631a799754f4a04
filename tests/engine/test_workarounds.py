"""What TensorRT-RTX refuses as it stands, and builds after a workaround.

No engine runs here, so ONNX Runtime shows that the model which was parsed gives the same results.
"""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import opgraft
from opgraft import OpgraftWarning
from tests.helpers import cases, models
from tests.helpers.parsed import assert_same_results, build_and_keep

pytest.importorskip("tensorrt_rtx")

IMAGE = np.array([0, 1, 2, 7, 100, 127, 128, 129, 200, 254, 255, 3], np.uint8).reshape(1, 2, 2, 3)
WEIGHTS = {
    "bgr": np.array([2, 1, 0]),
    "zero": np.array([0]),
    "one": np.array([1]),
    "pads": np.array([0, 1, 1, 0, 0, 1, 1, 0]),
    "scales": np.float32([1, 2, 2, 1]),
    "grey": np.uint8(114),
    "gain": np.float32(0.7),
    "yes": np.True_,
    "twice": np.int64(2),
}
BRANCHES = """<
    then_branch = t () => (uint8[1, 2, 2, 3] u) { u = Transpose<perm = [0, 2, 1, 3]>(x) },
    else_branch = e () => (uint8[1, 2, 2, 3] v) { v = Identity(x) }>"""
BODY = """<body = b (int64 i, bool go, uint8[1, 2, 2, 3] now) => (bool on, uint8[1, 2, 2, 3] next)
    { on = Identity(go) next = Add(now, x) }>"""
UINT8_GRAPHS = {
    "permute, then float": ("float", "a = Transpose<perm = [0, 3, 1, 2]>(x) y = Cast<to = 1>(a)"),
    "flip, crop and pad": (
        "float",
        """a = Gather<axis = 3>(x, bgr) b = Slice(a, zero, one, one) c = Pad(b, pads, grey)
        d = Unsqueeze(c, zero) e = Concat<axis = 0>(d, d) y = CastLike(e, gain)""",
    ),
    "nearest resize": ("uint8", 'y = Resize<mode = "nearest">(x, "", scales)'),
    "threshold": ("uint8", "a = Greater(x, grey) y = Where(a, x, grey)"),
    "labels": ("int64", "a = Flatten(x) y = Cast<to = 7>(a)"),
    "back to pixels": (
        "uint8",
        "a = Cast<to = 1>(x) b = Mul(a, gain) c = Cast<to = 2>(b) y = Transpose(c)",
    ),
    "overflow": ("uint8", "a = Mul(x, x) b = Sub(a, grey) c = Add(b, x) y = Div(c, grey)"),
    "a mask from a test": ("uint8", "a = Less(x, grey) b = Cast<to = 2>(a) y = Mul(b, x)"),
    "through int16": ("float", "a = Cast<to = 5>(x) b = Mul(a, a) y = Cast<to = 1>(b)"),
    "a branch": (
        "float",
        f"m = ReduceMax<keepdims = 0>(x) c = Less(grey, m) a = If{BRANCHES}(c) y = Cast<to = 1>(a)",
    ),
    "a loop": ("uint8", f"y = Loop{BODY}(twice, yes, x)"),
    "a loop with no condition": ("uint8", f'y = Loop{BODY}(twice, "", x)'),
}


@pytest.mark.parametrize("name", UINT8_GRAPHS)
def test_uint8_between_the_layers(name):
    result, body = UINT8_GRAPHS[name]
    used = {key: value for key, value in WEIGHTS.items() if key in body}
    model = models.parse(f"(uint8[n, 2, 2, 3] x) => ({result}[] y) {{ {body} }}", **used)
    manifest, parsed = build_and_keep(model, shapes={"x": IMAGE.shape})
    assert [tensor.dtype for tensor in manifest.inputs] == [
        "uint8"
    ] and manifest.precision == "fp32"
    assert manifest.outputs[0].dtype == np.dtype(result.replace("float", "float32")).name
    assert_same_results(parsed, model, {"x": IMAGE})


def test_masks_that_are_permuted_on_their_way_to_one_of_our_nodes():
    text = """(float[2, 5, 4] rois, uint8[2, 37, 23, 3] x, int64[2, 5] matches) => (float[] y) {
        masks = Transpose<perm = [0, 3, 2, 1]>(x)
        y, weights = opgraft.MaskTarget<num_classes = 0>(rois, masks, matches, matches)
    }"""
    given, model = cases.make_inputs(), models.parse(text)
    inputs = {
        "rois": given["rois"],
        "x": given["gt_masks"].transpose(0, 3, 2, 1),
        "matches": given["matches"],
    }
    manifest, parsed = build_and_keep(model)
    assert [node.op_type for node in manifest.nodes] == ["MaskTarget"]
    assert_same_results(parsed, model, inputs, atol=1e-5)


def test_int16_samples_arrive_as_int32():
    model = models.parse("(int16[3] x) => (float[3] y) { a = Add(x, x) y = Cast<to = 1>(a) }")
    with pytest.warns(OpgraftWarning, match="'x' is int16 in the model.* makes it int32"):
        _, parsed = build_and_keep(model)
    assert_same_results(parsed, model, {"x": np.int16([-32768, 20000, -5])})


def test_arithmetic_whose_overflow_would_change_is_still_refused():
    model = models.parse("(uint32[3] x) => (uint32[1] y) { y = ReduceSum(x) }")
    with pytest.raises(opgraft.OpgraftError, match="cannot"):
        opgraft.build(model, "m.engine", backend="rtx")


@pytest.mark.parametrize(
    ("opset", "outputs", "body"),
    [
        (18, "y", "unused = Det(x) y = Relu(x)"),
        (18, "y", "y, unused = MaxPool<kernel_shape = [2, 2]>(x)"),
        (18, "y, float[] m", "y, m = LayerNormalization(x, w)"),
        (18, "y", "y = CenterCropPad<axes = [2, 3]>(x, size)"),
        (23, "y", "k = Neg(x) v = Relu(x) y = Attention(x, k, v)"),
        (23, "y", "k = Neg(x) v = Relu(x) y = Attention<softcap = 2.0>(x, k, v)"),
    ],
)
def test_unused_results_go_and_operators_give_way_to_their_definitions(opset, outputs, body):
    weights = {"w": np.float32([1, 2, 3, 4]), "size": np.array([2, 6])}
    model = models.parse(
        f"(float[1, 2, 4, 4] x) => (float[] {outputs}) {{ {body} }}", opset, **weights
    )
    _, parsed = build_and_keep(model)
    x = np.random.default_rng(0).normal(size=(1, 2, 4, 4)).astype(np.float32)
    assert_same_results(parsed, model, {"x": x}, atol=1e-6)


def test_a_model_that_builds_keeps_its_fused_operators():
    text = "(float[2, 4] x) => (float[2, 4] y) { y = LayerNormalization(x, w) }"
    _, parsed = build_and_keep(models.parse(text, w=np.ones(4, np.float32)))
    assert [node.op_type for node in parsed.graph.node] == ["LayerNormalization"]


def test_a_quantised_model_with_an_integer_bias_in_another_file():
    text = """(float[2, 4] x) => (float[2, 4] y) {
        q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(weight, scale, zero) b = DequantizeLinear<axis = 0>(bias, scales)
        y = Gemm(a, w, b)
    }"""
    model = models.parse(
        text,
        scale=np.float32(0.1),
        zero=np.int8(0),
        weight=np.arange(16, dtype=np.int8).reshape(4, 4),
        bias=np.int32([-70000, 3, 0, 900]),
        scales=np.float32([0.01, 0.02, 0.03, 0.04]),
    )
    Path("deep").mkdir()
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, "deep/m.onnx", save_as_external_data=True, size_threshold=0)
    manifest, parsed = build_and_keep("deep/m.onnx")
    onnx.load_external_data_for_model(parsed, "deep")
    assert manifest.precision == "int8"
    assert_same_results(parsed, model, {"x": np.linspace(-1, 1, 8, dtype="f4").reshape(2, 4)})


def test_a_local_function_with_a_standard_name_is_not_taken_for_that_operator():
    model = models.parse("(float[2] x) => (float[2] y) { y = acme.Relu(x) }")
    body = [helper.make_node("Neg", ["a"], ["b"])]
    opsets = [helper.make_opsetid("", 18)]
    model.functions.append(helper.make_function("acme", "Relu", ["a"], ["b"], body, opsets))
    assert [node.op_type for node in build_and_keep(model)[1].graph.node] == ["Neg"]


def tied_scores(*shape):
    """With many equal values, and more of -inf than a TopK may leave out."""
    scores = np.random.default_rng(0).integers(0, 500, shape).astype(np.float32)
    return np.where(scores < 300, -np.inf, scores)


@pytest.mark.parametrize(
    ("opset", "shape", "options", "k"),
    [(11, [2, 9000], "axis = -1", 5000), (20, [8000, 2], "axis = 0, largest = 0", 8000)],
)
def test_a_top_k_above_3840(opset, shape, options, k):
    text = f"(float{shape} x) => (float[] y, int64[] i) {{ y, i = TopK<{options}>(x, k) }}"
    model = models.parse(text, opset, k=np.array([k]))
    assert_same_results(build_and_keep(model)[1], model, {"x": tied_scores(*shape)})


def test_a_top_k_that_passes_3840_only_at_larger_sizes():
    text = """(float[n] x) => (float[] y, int64[] i) {
        n = Shape(x) k = Min(n, most) y, i = TopK(x, k)
    }"""
    model = models.parse(text, most=np.array([5000]))
    _, parsed = build_and_keep(model, shapes="x=1:100:9000")
    assert [node.op_type for node in parsed.graph.node].count("TopK") == 2
    for n in (1, 100, 3840, 3841, 9000):
        assert_same_results(parsed, model, {"x": tied_scores(n)})


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ('mode = "linear"', [1, 3, 9, 7]),
        ('mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1', [1, 3, 9, 50]),
        ('mode = "linear", coordinate_transformation_mode = "align_corners"', [1, 3, 20, 5]),
        ('mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "not_larger"', [9, 9]),
        ('mode = "linear"', [1, 1, 0.4, 0.7]),
    ],
)
def test_an_antialiased_resize(options, target):
    target = np.array(target, np.float32 if min(target) < 1 else np.int64)
    inputs = '"", target' if target.dtype == np.float32 else '"", "", target'
    body = f"y = Resize<{options}, antialias = 1>(x, {inputs})"
    model = models.parse(f"(float[1, 3, h, w] x) => (float[] y) {{ {body} }}", target=target)
    _, parsed = build_and_keep(model, shapes="x=1x3x8x8:1x3x20x20:1x3x64x64")
    for size in [(20, 31), (57, 12)]:
        x = np.random.default_rng(0).random((1, 3, *size), np.float32)
        assert_same_results(parsed, model, {"x": x}, atol=1e-5)


def test_an_antialiased_resize_with_no_mode_is_not_made_linear():
    text = '(float[1, 3, 8, 8] x) => (float[] y) { y = Resize<antialias = 1>(x, "", scales) }'
    model = models.parse(text, scales=np.float32([1, 1, 0.5, 0.5]))
    with pytest.raises(opgraft.OpgraftError, match=r"\(Resize\).*ntialias"):
        build_and_keep(model)


def test_onnxs_deformable_convolution():
    text = """(float[1, 4, 8, 8] x, float[1, 36, 8, 4] offsets, float[1, 18, 8, 4] mask)
        => (float[] y) {
        y = DeformConv<offset_group = 2, pads = [1, 0, 1, 1], strides = [1, 2]>(
            x, w, offsets, b, mask)
    }"""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    model = models.parse(text, 20, w=normal((2, 4, 3, 3)), b=normal(2))
    shapes = {"x": (1, 4, 8, 8), "offsets": (1, 36, 8, 4), "mask": (1, 18, 8, 4)}
    inputs = {name: normal(shape) for name, shape in shapes.items()}
    actual = opgraft.load(build_and_keep(model)[1], device="cpu").run(inputs)["y"]
    np.testing.assert_allclose(actual, ReferenceEvaluator(model).run(None, inputs)[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_legacy_export_of_a_torchvision_detector_gets_the_remedy():
    torch = pytest.importorskip("torch")
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    sizes = {"min_size": 32, "max_size": 32, "score_thresh": 0}
    detector = detection.RetinaNet(backbone, 2, anchor_generator=anchors, **sizes).eval()
    torch.onnx.export(detector, ([torch.rand(3, 32, 32)],), "m.onnx", dynamo=False)
    with pytest.raises(opgraft.OpgraftError, match="Exporting it with opgraft will work"):
        opgraft.build("m.onnx", "m.engine", backend="rtx")
