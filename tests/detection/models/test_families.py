"""RetinaNet, FCOS, SSD and Keypoint R-CNN in PyTorch, against torchvision's own results."""

import pytest
import torch
from torch import nn

import opgraft
from opgraft.torch import Detector

detection = pytest.importorskip("torchvision.models.detection")

from tests.helpers.detectors import FAMILIES, assert_torchvisions, one_stage, photos  # noqa: E402


@pytest.mark.parametrize("family", FAMILIES)
def test_it_finds_what_torchvision_finds(family):
    model = FAMILIES[family]()
    for shape in ((2, 60, 80), (1, 131, 77), (1, 40, 200)):
        images = photos(*shape)
        assert assert_torchvisions(Detector(model)(images), model, images) > 3
    frames = (images * 255).byte()
    found = Detector(model, pixels="uint8")(frames.permute(0, 2, 3, 1))
    assert assert_torchvisions(found, model, frames / 255) > 3


@pytest.mark.parametrize("family", ["RetinaNet", "FCOS", "SSD"])
@pytest.mark.parametrize("candidates", [3, 5000])
@pytest.mark.parametrize("threshold", [0.0, 0.6, 1.0])
def test_the_candidates_and_the_threshold_are_torchvisions(family, candidates, threshold):
    model = one_stage(family, topk_candidates=candidates, score_thresh=threshold)
    images = photos(2, 60, 80)
    count = assert_torchvisions(Detector(model)(images), model, images)
    assert (count == 0) == (threshold == 1)


class Mixed(nn.Module):
    """A head that needs all the levels at once."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, levels):
        return self.head([level + levels[-1].mean((2, 3), keepdim=True) for level in levels])


def test_a_head_of_ones_own_gets_all_the_levels():
    model, images = one_stage("RetinaNet"), photos(2, 60, 80)
    model.head = Mixed(model.head).eval()
    assert assert_torchvisions(Detector(model)(images), model, images) > 3


def test_keypoints_in_boxes_of_many_hundred_pixels():
    anchors = detection.anchor_utils.AnchorGenerator(((300,), (600,)), ((0.5, 1, 2),) * 2)
    model = FAMILIES["KeypointRCNN"](min_size=640, max_size=900, rpn_anchor_generator=anchors)
    images = photos(1, 640, 860)
    found = Detector(model)(images)
    assert (found["boxes"][..., 2:] - found["boxes"][..., :2]).max() > 500
    assert assert_torchvisions(found, model, images) > 3


@pytest.mark.parametrize("family", ["RetinaNet", "FCOS", "SSD"])
def test_what_it_cannot_follow_is_refused_by_name(family):
    model = one_stage(family)
    model.postprocess_detections = lambda *_: []
    with pytest.raises(opgraft.ArgumentError, match=rf"\({family}\): it overrides `postprocess_"):
        Detector(model)
    model = one_stage(family)
    model.anchor_generator.register_forward_hook(lambda *_: None)
    with pytest.raises(opgraft.ArgumentError, match="anchor_generator .* it has a hook"):
        Detector(model)


def test_anchors_that_the_head_was_not_made_for():
    model = one_stage("RetinaNet")
    model.anchor_generator = detection.anchor_utils.AnchorGenerator((12, 24), (0.5, 1))
    with pytest.raises(opgraft.ArgumentError, match="trained with other anchor_sizes"):
        Detector(model)


def test_other_models_are_refused_by_name():
    with pytest.raises(opgraft.ArgumentError, match="Linear is not supported; .* RetinaNet"):
        Detector(torch.nn.Linear(2, 2))
