"""`opgraft.torch.fixed_nms`: called, traced, compiled, exported and built."""

import numpy as np
import onnx
import pytest
import torch

import opgraft
from opgraft import ArgumentError
from opgraft.torch import fixed_nms
from tests.helpers.nms_cases import assert_equal, reference, scene
from tests.helpers.sessions import session

OPTIONS = {"iou_threshold": 0.5, "max_outputs": 30, "score_threshold": 0.1}


def tensors(inputs):
    return tuple(map(torch.from_numpy, inputs))


def check(function, inputs):
    assert_equal([t.numpy() for t in function(*tensors(inputs))], reference(inputs, OPTIONS))


class Suppress(torch.nn.Module):
    def forward(self, boxes, scores, groups):
        return fixed_nms(boxes, scores, groups, **OPTIONS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types_and_strides_are_converted(dtype):
    boxes, scores, groups = tensors(scene(200, batch=2))
    given = boxes.to(dtype).requires_grad_()[:, ::2], scores.to(dtype)[:, ::2], groups[:, ::2] > 0
    with torch.autocast("cpu"):
        outputs = Suppress()(*given)
    expected = reference([t.detach().float().numpy() for t in given], OPTIONS)
    assert_equal([t.numpy() for t in outputs], expected)


def test_refusals():
    boxes, scores, groups = tensors(scene(5))
    with pytest.raises(ArgumentError, match=r"scores must be a torch\.Tensor"):
        Suppress()(boxes, scores.numpy(), groups)
    with pytest.raises(ArgumentError, match="groups must be int32 or int64"):
        Suppress()(boxes, scores, scores)
    with pytest.raises(ArgumentError, match="add a batch axis"):
        Suppress()(boxes[0], scores[0], groups[0])
    with pytest.raises(ArgumentError, match="move them to one device"):
        Suppress()(boxes, scores, groups.to("meta"))


def test_shapes_are_known_without_any_data():
    indices, counts = Suppress()(*(t.to("meta") for t in tensors(scene(9, batch=3))))
    assert (indices.shape, counts.shape, indices.dtype) == ((3, 30), (3,), torch.int64)


def test_one_compiled_graph_serves_every_size():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        Suppress(), backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True
    )
    check(compiled, scene(50, batch=2))
    check(compiled, scene(300, batch=3))
    assert len(graphs) == 1


def test_fx_records_one_call():
    traced = torch.fx.symbolic_trace(Suppress())
    assert [node.target for node in traced.graph.nodes].count(fixed_nms) == 1
    check(traced, scene(50))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_calls_it():
    def suppress(boxes, scores, groups):
        return fixed_nms(boxes, scores, groups, iou_threshold=0.5, max_outputs=30)

    boxes, scores, groups = scene(20)
    inputs = [boxes, scores * -3e38, groups]
    outputs = [t.numpy() for t in torch.jit.script(suppress)(*tensors(inputs))]
    assert_equal(outputs, reference(inputs, {"iou_threshold": 0.5, "max_outputs": 30}))
    check(torch.jit.trace(Suppress(), tensors(scene(9))), scene(50, batch=2))


class Head(torch.nn.Module):
    """Scores come from layers that float16 suits, and boxes from sums that it would move."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 16))

    def forward(self, boxes, features, groups):
        scores = self.layers(features)[..., 0]
        return scores, *fixed_nms(boxes + 5000, scores, groups, iou_threshold=0.5, max_outputs=30)


def head_inputs(count, batch):
    boxes, _, groups = scene(count, batch=batch, objects=6)
    features = np.random.default_rng(0).standard_normal((batch, count, 8), np.float32)
    return {"boxes": boxes, "features": features, "groups": groups}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path, example = tmp_path_factory.mktemp("nms") / "m.onnx", head_inputs(40, 2)
    sizes = {name: {0: "batch", 1: "count"} for name in example}
    opgraft.export(Head().eval(), tensors(example.values()), path, dynamic_shapes=sizes)
    return path


def test_an_export_verifies_on_made_up_inputs(exported, cli):
    result = cli("verify", exported)
    assert result.code == 0 and "our kernels agree" in result.out


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_export_runs_and_builds_at_other_sizes(exported, tmp_path, precision):
    path = exported
    if precision == "fp16":
        # The check would put both layers back in float32, since rounding swaps near scores.
        path = tmp_path / "half.onnx"
        opgraft.convert(exported, path, precision="fp16", verify=False)

    model, feed = onnx.load(path), head_inputs(400, 3)
    opgraft.convert(path, "plain.onnx", ops="standard", verify=False)
    inlined = onnx.load("plain.onnx")
    for each, library in ((model, True), (model, False), (inlined, False)):
        scores, *outputs = session(each, library=library).run(None, feed)
        inputs = feed["boxes"] + 5000, scores, feed["groups"]
        assert_equal(outputs, reference(inputs, {"iou_threshold": 0.5, "max_outputs": 30}))

    pytest.importorskip("tensorrt_rtx")
    shapes = {
        name: [(*front, *array.shape[2:]) for front in ((1, 1), (1, 4700), (4, 90_000))]
        for name, array in feed.items()
    }
    manifest = opgraft.build(path, tmp_path / "m.engine", shapes=shapes, backend="rtx")
    assert manifest.precision == precision
    assert [output.shape[1:] for output in manifest.outputs[1:]] == [[30], []]
