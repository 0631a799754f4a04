import pytest
import torch

import opgraft.torch
from tests.helpers import cases

detection = pytest.importorskip("torchvision.models.detection")


@pytest.mark.parametrize("rois", [0, 20])
@pytest.mark.parametrize("masks", [torch.uint8, torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("boxes", [torch.float32, torch.float64])
def test_the_drop_in_equals_the_original(boxes, masks, rois):
    given = {n: torch.from_numpy(a[0]) for n, a in cases.make_inputs(rois=rois).items()}
    arguments = given["gt_masks"].to(masks), given["rois"].to(boxes), given["matches"], 28
    torch.testing.assert_close(
        opgraft.torch.project_masks_on_boxes(*arguments),
        detection.roi_heads.project_masks_on_boxes(*arguments),
        atol=cases.TOLERANCE,
        rtol=0,
    )


def test_the_drop_in_compiles_and_exports(tmp_path):
    class Project(torch.nn.Module):
        def forward(self, gt_masks, rois, matches):
            return opgraft.torch.project_masks_on_boxes(gt_masks, rois, matches, 7)

    given = {n: a[0] for n, a in cases.make_inputs().items() if n != "cls_targets"}
    arguments = tuple(torch.from_numpy(given[n]) for n in ("gt_masks", "rois", "matches"))
    expected = Project()(*arguments)
    compiled = torch.compile(Project(), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), expected)
    opgraft.export(Project(), arguments, tmp_path / "m.onnx")
    with opgraft.load(tmp_path / "m.onnx", device="cpu") as model:
        (crops,) = model.run(given).values()
    assert torch.equal(torch.from_numpy(crops), expected)


@pytest.mark.stress
def test_a_training_step_of_mask_rcnn_has_the_same_losses(monkeypatch):
    torch.manual_seed(0)
    model = detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=3, min_size=128, box_batch_size_per_image=32
    )
    boxes = torch.tensor([[10.0, 10, 70, 90], [60, 30, 120, 100]])
    masks = torch.zeros(2, 128, 128, dtype=torch.uint8)
    masks[0, 20:80, 15:50] = masks[1, 30:70, 70:120] = 1
    images = [torch.rand(3, 128, 128)]

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        losses = model(images, [{"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": masks}])
        sum(losses.values()).backward()
        return losses, model.roi_heads.mask_predictor.mask_fcn_logits.bias.grad.clone()

    def ours(*arguments):
        crops.append(opgraft.torch.project_masks_on_boxes(*arguments))
        return crops[-1]

    expected, crops = step(), []
    monkeypatch.setattr(detection.roi_heads, "project_masks_on_boxes", ours)
    torch.testing.assert_close(step(), expected)
    assert 0.2 < crops[0].mean() < 0.8
