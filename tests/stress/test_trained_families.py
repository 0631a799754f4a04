"""Random weights hide mistakes, so a one-stage and a keypoint model are trained on the shapes."""

import functools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import opgraft
import opgraft.torch
from tests.helpers import coco
from tests.helpers.processes import ROOT

detection = pytest.importorskip("torchvision.models.detection")

pytestmark = pytest.mark.stress

shapes = runpy.run_path(str(ROOT / "export/shapes.py"))
SIDE, CLASSES = shapes["SIDE"], shapes["CLASSES"]
SIGMAS = [0.05, 0.05]


def retinanet():
    backbone = shapes["small_backbone"]()
    anchors = detection.anchor_utils.AnchorGenerator(((20,), (32,), (48,), (72,)), ((1.0,),) * 4)
    norm = functools.partial(torch.nn.GroupNorm, 4)
    head = detection.retinanet.RetinaNetHead(backbone.out_channels, 1, len(CLASSES), norm)
    for tower in head.children():
        tower.conv = tower.conv[:2]
    parts = {"anchor_generator": anchors, "head": head, "detections_per_img": 20}
    return detection.RetinaNet(backbone, len(CLASSES), SIDE, 2 * SIDE, **parts)


def keypoint_rcnn():
    """The example's Mask R-CNN, with keypoints in place of its masks."""
    model, parts = shapes["small_model"](), detection.keypoint_rcnn
    heads, width = model.roi_heads, model.backbone.out_channels
    heads.mask_roi_pool = heads.mask_head = heads.mask_predictor = None
    heads.keypoint_roi_pool = heads.box_roi_pool
    heads.keypoint_head = parts.KeypointRCNNHeads(width, [width] * 2)
    heads.keypoint_predictor = parts.KeypointRCNNPredictor(width, len(SIGMAS))
    return model


def keypoints_of(mask):
    """The centre of a shape's area, and the middle of its top row."""
    rows, columns = np.nonzero(mask)
    top = columns[rows == rows.min()].mean(), rows.min()
    return [[float(x) + 0.5, float(y) + 0.5, 2] for x, y in ((columns.mean(), rows.mean()), top)]


def targets(scene):
    points = torch.tensor(list(map(keypoints_of, scene.masks)))
    return shapes["mask_targets"](scene) | {"keypoints": points}


def held_out_scenes():
    """At another size than in training, so that resizing counts."""
    path = shapes["write_dataset"](Path("val"), side=200)
    document = json.loads(path.read_text())
    for entry in document["annotations"]:
        points = np.ravel(keypoints_of(coco.mask.decode(entry["segmentation"])))
        entry |= {"keypoints": points.tolist(), "num_keypoints": len(SIGMAS)}
    document["categories"] = [entry | {"sigmas": SIGMAS} for entry in document["categories"]]
    path.write_text(json.dumps(document))
    return path, {
        one["id"]: np.array(Image.open(f"val/{one['file_name']}")) for one in document["images"]
    }


@pytest.mark.parametrize(
    ("make", "steps", "kinds"),
    [(retinanet, 500, ["bbox"]), (keypoint_rcnn, 300, ["bbox", "keypoints"])],
)
def test_the_export_keeps_its_ap(make, steps, kinds):
    model, (annotations, frames) = shapes["train"](steps, make, targets), held_out_scenes()
    results = []
    for number, frame in frames.items():
        with torch.no_grad():
            results += coco.results_of(*model([torch.tensor(frame).permute(2, 0, 1) / 255]), number)
    detector = opgraft.torch.Detector(model, class_names=CLASSES, pixels="uint8")
    opgraft.export(detector, [f"val/scene{n}.jpg" for n in range(1, 9)], "fp32.onnx")
    opgraft.convert("fp32.onnx", "fp16.onnx", precision="fp16", inputs=["val/scene9.jpg"])
    for name in ("fp32.onnx", "fp16.onnx"):
        found = opgraft.evaluate(name, annotations, "val")
        for kind in kinds:
            expected = coco.average_precision(annotations, results, kind, SIGMAS)
            print(make.__name__, name, kind, expected, ours := getattr(found, coco.FIELDS[kind]))
            assert expected > 0.4 and abs(ours - expected) <= 0.002
