"""Small detectors with random weights that still find things, and images for them."""

import functools
import re
import sys
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection import (
    FasterRCNN,
    MaskRCNN,
    faster_rcnn,
    keypoint_rcnn,
    mask_rcnn,
    rpn,
    ssd,
)
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, MultiScaleRoIAlign

from tests.helpers.processes import run

WIDTH, CLASSES = 8, 4


def photos(count, height, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.rand(count, 3, 9, 11, generator=generator)
    grain = 0.05 * torch.rand(count, 3, height, width, generator=generator)
    return (functional.interpolate(coarse, (height, width), mode="bicubic") + grain).clamp(0, 1)


def tiny(masks=True, strides=(4, 8, 16), v2=False, seed=0, keypoints=0, **settings):
    torch.manual_seed(seed)
    norm, stages, reached = nn.BatchNorm2d if v2 else FrozenBatchNorm2d, OrderedDict(), 1
    for stride in strides:
        layers = []
        while not layers or reached < stride:
            step = 1 + (reached < stride)
            narrow = WIDTH if stages or layers else 3
            layers.append(Conv2dNormActivation(narrow, WIDTH, stride=step, norm_layer=norm))
            reached *= step
        stages[str(len(stages))] = nn.Sequential(*layers)
    extra, names = (norm if v2 else None), list(stages)
    body = nn.Sequential(stages), {n: n for n in names}, [WIDTH] * len(names), WIDTH
    sizes = tuple((12 * (level + 1),) for level in range(len(names) + 1))
    parts = {
        "min_size": 64,
        "max_size": 100,
        "rpn_anchor_generator": AnchorGenerator(sizes, ((0.5, 1, 2),) * len(sizes)),
        "rpn_head": rpn.RPNHead(WIDTH, 3, conv_depth=1 + v2),
        "rpn_pre_nms_top_n_test": 60,
        "rpn_post_nms_top_n_test": 40,
        "box_roi_pool": MultiScaleRoIAlign(names, 3, 2, canonical_scale=40),
        "box_head": faster_rcnn.FastRCNNConvFCHead((WIDTH, 3, 3), [WIDTH], [16], norm)
        if v2
        else faster_rcnn.TwoMLPHead(WIDTH * 9, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "box_detections_per_img": 30,
        "box_score_thresh": 0.3,
    }
    if masks:
        parts |= {
            "mask_roi_pool": MultiScaleRoIAlign(names, 4, 2, canonical_scale=40),
            "mask_head": mask_rcnn.MaskRCNNHeads(WIDTH, [WIDTH], 1, extra),
            "mask_predictor": mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, CLASSES),
        }
    kind = MaskRCNN if masks else FasterRCNN
    if keypoints:
        kind = detection.KeypointRCNN
        parts |= {
            "keypoint_roi_pool": MultiScaleRoIAlign(names, 4, 2, canonical_scale=40),
            "keypoint_head": keypoint_rcnn.KeypointRCNNHeads(WIDTH, [WIDTH]),
            "keypoint_predictor": keypoint_rcnn.KeypointRCNNPredictor(WIDTH, keypoints),
        }
    return livened(kind(BackboneWithFPN(*body, norm_layer=extra), **parts | settings))


def one_stage(kind, **settings):
    """A RetinaNet, an FCOS or an SSD on two levels."""
    backbone = tiny(strides=(8,)).backbone
    settings = {"detections_per_img": 30, "topk_candidates": 40, "score_thresh": 0.3} | settings
    if kind == "SSD":
        backbone.out_channels = [WIDTH] * 2
        model = ssd.SSD(backbone, DefaultBoxGenerator([[2], [2, 3]]), (64, 48), CLASSES, **settings)
    else:
        ratios = (0.5, 1, 2) if kind == "RetinaNet" else (1,)
        norm = functools.partial(nn.GroupNorm, 2)
        head = (
            detection.retinanet.RetinaNetHead(WIDTH, 3, CLASSES, norm)
            if kind == "RetinaNet"
            else detection.fcos.FCOSHead(32, 1, CLASSES, 0)
        )
        if kind == "FCOS":
            head.classification_head = detection.fcos.FCOSClassificationHead(
                WIDTH, 1, CLASSES, 1, norm_layer=norm
            )
            head.regression_head = detection.fcos.FCOSRegressionHead(WIDTH, 1, 1, norm)
        anchors = AnchorGenerator(((12,), (24,)), (ratios,) * 2)
        settings = {"min_size": 64, "max_size": 100, "anchor_generator": anchors} | settings
        model = getattr(detection, kind)(backbone, CLASSES, head=head, **settings)
    return livened(model)


FAMILIES = {
    "RetinaNet": functools.partial(one_stage, "RetinaNet"),
    "FCOS": functools.partial(one_stage, "FCOS"),
    "SSD": functools.partial(one_stage, "SSD"),
    "KeypointRCNN": functools.partial(tiny, masks=False, strides=(8,), keypoints=3),
}


@torch.no_grad()
def livened(model):
    """As initialised, every score is about the same and every mask about 0.5."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif hasattr(layer, "running_var"):
            layer.running_var.uniform_(0.4, 0.8)
            layer.running_mean.normal_(0, 0.1)
            layer.bias.normal_(0, 0.1)
    if not hasattr(model, "rpn"):
        for name, bias in model.head.named_parameters():
            if name.endswith(("cls_logits.bias", "bbox_reg.bias")):
                bias.fill_(0.5 if "reg" in name else -1)
        return model.eval()
    model.rpn.head.bbox_pred.weight *= 0.2
    model.roi_heads.box_predictor.cls_score.weight *= 3
    model.roi_heads.box_predictor.cls_score.bias.zero_()[0] = -2
    return model.eval()


def layers_of_engine(path):
    """Build with the default profile. Only the builder's log names the kinds of its layers."""
    built = run(sys.executable, "-m", "opgraft", "--debug", "build", path, "-o", "m.engine")
    layers = re.findall(r"Layer\((\w+)\)", built.out + built.err)
    assert layers
    return layers


def assert_torchvisions(found, model, images, box=0.01, score=1e-4, mask=1e-3):
    """Each of torchvision's detections is there, and nothing else. Returns how many there are."""
    with torch.no_grad():
        expected = model(list(images))
    found = {name: torch.as_tensor(value) for name, value in found.items()}
    assert found["counts"].tolist() == [len(one["boxes"]) for one in expected]
    for image, want in enumerate(expected):
        count = len(want["boxes"])
        got = {name: value[image] for name, value in found.items() if name != "counts"}
        assert got.keys() == want.keys()
        assert not any(rows[count:].any() for rows in got.values())
        if not count:
            continue
        apart = (want["boxes"][:, None] - got["boxes"][:count]).abs().amax(2)
        errors, rows = (apart + 1e6 * (want["labels"][:, None] != got["labels"][:count])).min(1)
        assert errors.max() <= box and len(set(rows.tolist())) == count
        assert (got["scores"][rows] - want["scores"]).abs().max() <= score
        if "masks" in want:
            assert (got["masks"][rows] - want["masks"][:, 0]).abs().max() <= mask
        if "keypoints" in want:
            assert (got["keypoints"][rows] - want["keypoints"]).abs().max() <= box
            assert (got["keypoints_scores"][rows] - want["keypoints_scores"]).abs().max() <= mask
    return int(found["counts"].sum())
