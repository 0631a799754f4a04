import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto

import opgraft
from opgraft import graph
from tests.helpers import cases, models
from tests.helpers.sessions import session

X = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)


def converted(cli, model, *flags):
    result = cli("convert", models.save(model), "-o", "out.onnx", *flags)
    assert result.code == 0, result.err
    onnx.checker.check_model("out.onnx", full_check=True)
    return onnx.load("out.onnx"), result


def answer(model, **inputs):
    with opgraft.load(model) as loaded:
        return next(iter(loaded.run(inputs).values()))


@pytest.mark.parametrize(("flags", "io"), [((), np.float32), (("--fp16-io",), np.float16)])
def test_fp16_keeps_inputs_and_outputs_unless_asked(cli, flags, io):
    model, _ = converted(cli, models.linear(), "--precision", "fp16", *flags)
    assert {weight.data_type for weight in model.graph.initializer} == {TensorProto.FLOAT16}
    specs = (*opgraft.load(model).inputs, *opgraft.load(model).outputs)
    assert [(spec.name, spec.dtype) for spec in specs] == [("x", io), ("y", io)]
    np.testing.assert_allclose(answer(model, x=X), answer(models.linear(), x=X), atol=5e-3)


@pytest.mark.parametrize("flags", [(), ("--fp16-io",), ("--ops", "standard")])
def test_fp16_leaves_computed_boxes_and_targets_exact(cli, flags):
    text = """(float[B, N, 4] raw, uint8[B, M, H, W] gt_masks, int64[B, N] matches,
               int64[B, N] cls_targets) => (float[B, N, 1, 4, 4] t, float[B, N, 1, 4, 4] z) {
        rois = MatMul(raw, scale)
        t, w = opgraft.MaskTarget<num_classes = 0, mask_size = [4, 4]>(
            rois, gt_masks, matches, cls_targets)
        z = MatMul(t, mix)
    }"""
    scale, mix = np.eye(4, dtype=np.float32) * 1.0001, np.ones((4, 4), np.float32)
    original = models.parse(text, scale=scale, mix=mix)
    model, _ = converted(cli, original, "--precision", "fp16", *flags)
    types = {weight.name: weight.data_type for weight in model.graph.initializer}
    assert (types["scale"], types["mix"]) == (TensorProto.FLOAT, TensorProto.FLOAT16)
    inputs = cases.make_inputs(size=(30, 1500))
    inputs["raw"] = inputs.pop("rois")
    np.testing.assert_allclose(answer(model, **inputs), answer(original, **inputs), atol=2e-4)


def test_a_weight_that_would_overflow_is_reported_and_kept(cli):
    text = "(float[2] x) => (float[2] y) { a = MatMul(x, small) y = MatMul(a, huge) }"
    eye = np.eye(2, dtype=np.float32)
    model, result = converted(
        cli, models.parse(text, small=eye, huge=eye * 1e6), "--precision=fp16"
    )
    assert "'huge' holds 1e+06, which would overflow float16: matmul1" in result.out
    assert answer(model, x=[1, 2]).tolist() == [1e6, 2e6]


def test_standard_ops_leave_no_function_and_no_domain(cli):
    model, result = converted(cli, models.linear(), "--ops", "standard")
    assert "1 nodes inlined" in result.out and not model.functions
    assert {o.domain for o in model.opset_import} == {n.domain for n in model.graph.node} == {""}
    cases.assert_same(answer(model, x=X), answer(models.linear(), x=X))


@pytest.mark.parametrize("opset", [10, 18])
@pytest.mark.parametrize("alpha", ["", "<alpha = 0.25>"])
def test_custom_ops_adopt_onnxs_own_node(cli, opset, alpha):
    text = f"(float[3, 64] x) => (float[3, 64] y) {{ y = ThresholdedRelu{alpha}(x) }}"
    original = models.parse(text, opset)
    model, _ = converted(cli, original, "--ops", "custom")
    assert [node.op_type for node in model.graph.node] == ["ThresholdedReluEx"]
    for library in (True, False):
        (y,) = session(model, library=library).run(None, {"x": X})
        cases.assert_same(y, answer(original, x=X))


def test_converting_twice_changes_nothing(cli):
    once, _ = converted(cli, models.linear(), "--precision=fp16")
    twice, _ = converted(cli, once, "--precision=fp16")
    cases.assert_same(answer(twice, x=X), answer(once, x=X))


def test_refusals(cli):
    path = models.save(graph.thresholded_relu_model(dtype="float16"))
    cli("convert", path, "-o", "o.onnx").fails("say what to change", code=2)
    cli("convert", path, "-o", "o.onnx", "--precision=fp32").fails("cannot be restored")
    cli("convert", path, "-o", "o.onnx", "--ops=custom", "--fp16-io").fails("--precision fp16")


def test_fp16_leaves_the_boxes_of_an_inlined_nms_exact(workdir):
    text = """(float[1, 6, 4] raw, float[1, 6] scores, int64[1, 6] groups) => (int64[1, 3] kept) {
        boxes = Abs(raw)
        kept, counts = opgraft.FixedNms<iou_threshold = 0.5, max_outputs = 3>(boxes, scores, groups)
    }"""
    graph.convert(models.parse(text), "standard.onnx", ops="standard", verify=False)
    assert graph.convert("standard.onnx", "h.onnx", precision="fp16").precision == "fp32"


def test_one_of_our_nodes_runs_in_half_precision_beside_exact_boxes(cli):
    text = """(float[1, 4, 8, 8] x, int64[1, 2, 4] corners) => (float[1, 2, 4, 7, 7] y) {
        f = Relu(x)
        rois = Cast<to = 1>(corners)
        y = opgraft.PyramidRoiAlign<scales = [0.25]>(rois, f, f, f, f, f)
    }"""
    converted(cli, models.parse(text), "--precision=fp16")
    (node,) = (
        n
        for n in ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load("out.onnx"))).graph
        if n.domain
    )
    assert [v.dtype for v in node.inputs] == [TensorProto.FLOAT] + 5 * [TensorProto.FLOAT16]
