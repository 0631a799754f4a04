"""Our nodes from a call of `torch.onnx.export` that is not ours."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import opgraft
import opgraft.torch
from tests.helpers.sessions import session

pytestmark = pytest.mark.filterwarnings("ignore")
OPERATORS = {"FixedNms", "MaskTarget", "PasteMasks", "PyramidRoiAlign", "ThresholdedReluEx"}


class EveryOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu, self.norm = opgraft.torch.ThresholdedRelu(0.1, -0.3), nn.InstanceNorm2d(2)
        self.crop = opgraft.torch.MaskTarget(num_classes=0, mask_size=4, preset="detectron2")

    def forward(self, image, boxes, scores):
        features = self.norm(self.relu(image))
        groups = torch.zeros_like(scores, dtype=torch.int64)
        kept, _ = opgraft.torch.fixed_nms(boxes, scores, groups, iou_threshold=0.5, max_outputs=2)
        crops = opgraft.torch.pyramid_roi_align([features], boxes, scales=[1.0], output_size=3)
        pasted = opgraft.torch.paste_masks(crops[:, :, 0], boxes, image.shape[2:])
        return kept, pasted, self.crop(boxes, image, groups, groups)[0]


def inputs(height):
    generator = torch.Generator().manual_seed(height)
    corners = torch.rand(1, 3, 2, generator=generator) * 4
    return {
        "image": torch.randn(1, 2, height, 8, generator=generator),
        "boxes": torch.cat([corners, corners + 3], 2),
        "scores": torch.rand(1, 3, generator=generator),
    }


def our_operators(model):
    return {node.op_type for node in model.graph.node if node.domain == "opgraft"}


def assert_right(module, libraries=(True, False)):
    model, feed = onnx.load("m.onnx"), inputs(12)
    assert our_operators(model) == OPERATORS
    for library in libraries:
        results = session(model, library=library).run(None, {n: t.numpy() for n, t in feed.items()})
        for actual, expected in zip(results, module(**feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_default_exporter_takes_our_table():
    module = EveryOperator().eval()
    program = torch.onnx.export(
        module,
        tuple(inputs(8).values()),
        dynamic_shapes=({2: "height"}, None, None),
        custom_translation_table=opgraft.torch.translations(),
    )
    opgraft.torch.add_standard_forms(program)
    program.save("m.onnx")
    onnx.checker.check_model("m.onnx", full_check=True)
    assert_right(module)


@pytest.mark.parametrize("opset", [14, 18])
def test_the_torchscript_exporter(opset):
    module, example = EveryOperator().eval(), inputs(8)
    options = {"dynamo": False, "opset_version": opset}
    with opgraft.torch.legacy_translations():
        torch.onnx.export(
            module,
            tuple(example.values()),
            "m.onnx",
            input_names=list(example),
            dynamic_axes={"image": {2: "height"}},
            **options,
        )
    if opset == 18:  # as Optimum opens it, before anything else can be called
        assert_right(module, [False])
    opgraft.torch.add_standard_forms("m.onnx")
    onnx.checker.check_model("m.onnx", full_check=True)
    assert_right(module)
    torch.onnx.export(module.relu, (example["image"],), "after.onnx", **options)
    assert not our_operators(onnx.load("after.onnx"))


@pytest.mark.stress
def test_external_weights_stay_where_they_are(workdir):
    module = nn.Sequential(nn.Linear(64, 64), opgraft.torch.ThresholdedRelu(0.1)).eval()
    x, table = torch.randn(2, 64), opgraft.torch.translations()
    torch.onnx.export(module, (x,), "m.onnx", external_data=True, custom_translation_table=table)
    before = (workdir / "m.onnx.data").read_bytes()
    opgraft.torch.add_standard_forms("m.onnx", {"own::Absent": abs})
    assert (workdir / "m.onnx.data").read_bytes() == before
    assert (workdir / "m.onnx").stat().st_size < len(before)
    assert opgraft.verify("m.onnx").passed
