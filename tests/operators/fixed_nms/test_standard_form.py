"""FixedNms's standard form: its opsets and its memory."""

import onnx
import pytest

from opgraft.graph import add_standard_forms, fixed_nms_model
from tests.helpers.activations import activation_bytes
from tests.helpers.nms_cases import assert_equal, case
from tests.helpers.processes import ROOT, python
from tests.helpers.sessions import session

INPUTS = ("boxes", "scores", "groups")
# Mask R-CNN's two uses, and one that keeps all it can.
SIZES = [(4700, 1000), (90_000, 100), (90_000, 90_000)]


def check(name, opset=18):
    inputs, options, expected = case(name)
    model = fixed_nms_model(**options)
    model.opset_import[0].version = opset
    onnx.checker.check_model(add_standard_forms(model), full_check=True)
    feed = dict(zip(INPUTS, inputs, strict=True))
    assert_equal(session(model, library=False).run(None, feed), expected)


@pytest.mark.parametrize("opset", [16, 17, 21])
def test_it_suits_every_opset(opset):
    check("cut at max_outputs", opset)


@pytest.mark.parametrize(("boxes", "kept"), SIZES)
def test_its_memory_on_tensorrt_rtx(boxes, kept):
    shapes = {
        name: [(1, 0, *rest), (1, boxes, *rest), (4, boxes, *rest)]
        for name, rest in zip(INPUTS, [(4,), (), ()], strict=True)
    }
    model = fixed_nms_model(iou_threshold=0.5, max_outputs=kept)
    assert activation_bytes(model, shapes) / 4 < 20e6


@pytest.mark.stress
@pytest.mark.parametrize(("boxes", "kept"), SIZES)
def test_its_memory_in_onnx_runtime(boxes, kept):
    source = f"""
        from benchmarks.measuring import extra_peak_bytes
        from opgraft.graph import fixed_nms_model
        from tests.helpers.nms_cases import scene
        from tests.helpers.sessions import session

        runner = session(fixed_nms_model(iou_threshold=0.5, max_outputs={kept}), library=False)
        feed = dict(zip({INPUTS}, scene({boxes}, groups=5)))
        print(extra_peak_bytes(lambda: runner.run(None, feed)))
    """
    assert int(python(source, env={"PYTHONPATH": str(ROOT)}).out) < 50e6
