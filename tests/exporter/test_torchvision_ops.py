"""torchvision's NMS and RoIAlign become our operators in any module."""

import inspect
import math
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import opgraft
from tests.helpers.sessions import session

pytest.importorskip("torchvision")
from torchvision import ops
from torchvision.ops import batched_nms as suppress

COUNT = {0: "n"}
NMS = "torchvision.ops.nms -> FixedNms"
BATCHED_NMS = "torchvision.ops.batched_nms -> FixedNms"
ROI_ALIGN = "torchvision.ops.roi_align -> PyramidRoiAlign"
POOLER = "torchvision.ops.MultiScaleRoIAlign -> PyramidRoiAlign"


class Calls(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, a, b, c):
        return self.function(a, b, c, **self.layers)


def random_boxes(count, low=0.0, high=100.0, side=40.0):
    corners = low + torch.rand(count, 2) * (high - low)
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * side], 1)


def candidates(count, **options):
    return random_boxes(count, **options), torch.rand(count), torch.randint(3, (count,))


def op_types(path="m.onnx"):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_as_pytorch(module, inputs, path="m.onnx", libraries=(True, False), atol=0):
    with torch.no_grad():
        expected = module(*inputs)
    feed = {name: tensor.numpy() for name, tensor in zip("abc", inputs, strict=True)}
    for library in libraries:
        results = session(onnx.load(path), library=library).run(None, feed)
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=atol, strict=True)


def every_nms(boxes, scores, labels):
    good = scores > 0.5
    return (
        ops.nms(boxes, scores, 0.1),
        suppress(boxes, scores, labels, 0.1),
        ops.batched_nms(boxes[good], scores[good], idxs=labels[good], iou_threshold=0.5)[:100],
    )


@pytest.fixture(scope="module")
def nms_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("nms") / "m.onnx"
    result = opgraft.export(Calls(every_nms), candidates(60), path, dynamic_shapes=[COUNT] * 3)
    assert (sorted(result.replaced), result.limits) == ([BATCHED_NMS, NMS], [])
    assert op_types(path).count("FixedNms") == 3 and "NonMaxSuppression" not in op_types(path)
    return path


def tied():
    boxes, scores, labels = candidates(300, high=12, side=8)
    return boxes.round(), (scores * 4).round() / 4, labels


def masked():
    boxes, scores, labels = candidates(50)
    scores[:20], scores[30] = -torch.inf, torch.nan
    return boxes, scores, labels


def not_finite():
    boxes, scores, labels = candidates(2500)
    boxes[0, 1], boxes[1, 2] = torch.nan, torch.inf
    return boxes, scores, labels


CANDIDATES = {
    "none": lambda: candidates(0),
    "one": lambda: candidates(1),
    "none above the threshold": lambda: (random_boxes(9), torch.zeros(9), torch.arange(9)),
    "the most that torchvision shifts": lambda: candidates(1000, low=-150),
    "one more": lambda: candidates(1001, low=-150),
    "thousands that stay": lambda: candidates(5000, high=4000),
    "all negative": lambda: candidates(200, low=-100, high=-50),
    "equal scores, and overlaps at the threshold": tied,
    "scores that are not finite": masked,
    "boxes that are not finite": not_finite,
}


@pytest.mark.parametrize("kind", CANDIDATES)
def test_nms_keeps_the_same_boxes_as_pytorch(nms_file, kind):
    assert_as_pytorch(Calls(every_nms), CANDIDATES[kind](), nms_file)


def test_equal_scores_among_many_boxes_keep_the_order_of_their_indices():
    """Past 1000 boxes, torchvision leaves that order to an unstable sort."""
    boxes, scores, labels = candidates(1500)
    inputs = boxes, (scores * 8).round(), labels
    module = Calls(lambda *given: (suppress(*given, 0.5),))
    opgraft.export(module, inputs, "m.onnx")
    with opgraft.load("m.onnx") as model:
        (kept,) = model.run(dict(zip("abc", inputs, strict=True))).values()
    assert kept.tolist() == sorted(module(*inputs)[0].tolist(), key=lambda i: (-inputs[1][i], i))


def test_a_builder_that_needs_fixed_shapes_shows_the_call_to_use(nms_file):
    pytest.importorskip("tensorrt_rtx")
    shapes = {"a": (60, 4), "b": (60,), "c": (60,)}
    with pytest.raises(opgraft.OpgraftError, match=r"opgraft\.torch\.fixed_nms\(.*max_outputs="):
        opgraft.build(nms_file, "m.engine", shapes=shapes, backend="rtx")


def test_float64_keeps_close_scores_and_far_boxes_apart():
    def inputs(count, origin):
        boxes, scores, labels = candidates(count)
        return boxes.double() + origin, 0.6 + scores.argsort().double() * 1e-12, labels.double()

    module = Calls(every_nms)
    opgraft.export(module, inputs(40, 0), "m.onnx", dynamic_shapes=[COUNT] * 3)
    for count, origin in ((0, 0), (300, 1e9), (300, -80), (1200, 0)):
        assert_as_pytorch(module, inputs(count, origin))


@pytest.mark.stress
def test_half_precision_does_not_round_the_boxes():
    def rescaled(boxes, scores, labels):
        return (suppress(boxes * 2, scores.sigmoid(), labels * 40, 0.5),)

    module = Calls(rescaled)
    opgraft.export(module, candidates(200, high=900, side=600), "m.onnx", precision="fp16")
    assert_as_pytorch(module, candidates(200, high=900, side=600))


@pytest.mark.stress
def test_float16_inputs_under_autocast():
    def in_half(boxes, scores, labels):
        with torch.autocast("cpu", torch.float16):
            return (ops.nms(boxes, scores, 0.5),)

    boxes, scores, labels = candidates(200)
    inputs = boxes.half(), scores.half(), labels
    assert opgraft.export(Calls(in_half), inputs, "m.onnx").replaced == [NMS]
    assert_as_pytorch(Calls(in_half), inputs)


@pytest.mark.stress
def test_an_opset_that_cannot_hold_our_operators_keeps_onnxs():
    module = Calls(lambda boxes, scores, _: (ops.nms(boxes, scores, 0.5),))
    assert not opgraft.export(module, candidates(9), "m.onnx", opset=13).replaced
    assert "NonMaxSuppression" in op_types()


def pooling(image, first, second, pooler, align):
    levels = {str(i): nn.functional.avg_pool2d(image, 2**i, ceil_mode=True) for i in range(1, 4)}
    kept = first[ops.nms(first, first[:, 0], 0.5)]
    numbered = torch.cat([torch.zeros_like(first[:, :1]), first], 1)
    return (
        pooler(levels, [kept, second], [image.shape[2:]] * 2),
        ops.roi_align(image, [first, first + 3], (2, 3), spatial_scale=0.3, aligned=True),
        align(image[:1], numbered),
    )


def test_roi_align_pools_as_pytorch_does():
    pooler = ops.MultiScaleRoIAlign(["1", "2", "3"], 3, 2, canonical_scale=32, canonical_level=2)
    module = Calls(pooling, pooler=pooler, align=ops.RoIAlign(2, 0.5, 2))
    example = torch.randn(2, 3, 64, 80), random_boxes(9), random_boxes(5)
    axes = [{2: "height", 3: "width"}, {0: "n"}, {0: "m"}]
    result = opgraft.export(module, example, "m.onnx", dynamic_shapes=axes)
    assert sorted(result.replaced) == [POOLER, NMS, ROI_ALIGN] and not result.warnings
    assert "RoiAlign" not in op_types() and pooler.scales is None
    module(*example)
    boxes = random_boxes(30, low=-20, side=120)
    boxes[0] = torch.tensor([30, 10, 20, 40])  # a negative area
    for others in (boxes, boxes[:0]):
        inputs = torch.randn(2, 3, 97, 50), random_boxes(20), others
        assert_as_pytorch(module, inputs, atol=1e-4)


@pytest.mark.stress
def test_boxes_that_name_their_images_keep_onnxs_roi_align():
    module = Calls(lambda image, rois, _: (ops.roi_align(image, rois, 2, sampling_ratio=2),))
    rois = torch.cat([torch.tensor([[1.0], [0], [1]]), random_boxes(3, high=9)], 1)
    inputs = torch.randn(2, 3, 30, 30), rois, torch.ones(1)
    assert not opgraft.export(module, inputs, "m.onnx").replaced
    assert "RoiAlign" in op_types()


def test_other_threads_get_torchvisions_own_functions_meanwhile():
    inputs, seen = candidates(30), []
    expected, code, source = suppress(*inputs, 0.5), suppress.__code__, inspect.getsource(suppress)

    def meanwhile():
        seen.append((suppress(*inputs, 0.5), inspect.getsource(suppress)))

    def forward(boxes, scores, labels):
        if torch.compiler.is_exporting():
            (other := threading.Thread(target=meanwhile)).start()
            other.join()
        return suppress(boxes, scores, labels, 0.5)

    assert opgraft.export(Calls(forward), inputs, "m.onnx").replaced == [BATCHED_NMS]
    assert seen and all(torch.equal(kept, expected) and text == source for kept, text in seen)
    assert suppress.__code__ is code and not vars(suppress)


def test_importing_torchvision_does_not_stop_pytorchs_strict_tracer():
    """The usual tracer fixes a size that `math` reads."""
    module = Calls(lambda a, b, c: (-a if math.sqrt(a.shape[0]) > 10 else a * 2,))
    opgraft.export(module, candidates(9), "m.onnx", dynamic_shapes=[COUNT] * 3, verify=False)
    assert_as_pytorch(module, candidates(16), libraries=[False])


FACTORY = """
import torch
from torchvision.ops import nms
class Net(torch.nn.Module):
    def forward(self, boxes):
        return nms(boxes, boxes[:, 0], 0.5)
def make():
    return Net(), torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9]])
"""


def test_the_command_lists_what_was_replaced(cli):
    Path("net.py").write_text(FACTORY)
    assert NMS in cli("export", "net.py:make", "-o", "m.onnx").out
