"""Trains a small Mask R-CNN on drawn shapes, with opgraft's mask targets. Needs pycocotools.

python export/shapes.py train -o shapes.pt
opgraft export export/shapes.py:make --arg checkpoint=shapes.pt -o shapes.onnx
python export/shapes.py score shapes.onnx
python export/shapes.py draw -o scene.png

Training takes a few minutes on two cores, and is seeded.
"""

import argparse
import contextlib
import io
import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from checkpoints import read_weights
from detections import coco_results, png_bytes, run_lengths
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn, roi_heads
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, masks_to_boxes

import opgraft.torch
from opgraft.support import files

CLASSES = ("background", "ellipse", "rectangle", "triangle")
SIDE = 128
STEPS = 700

_CHANNELS = 32
_BATCH = 4
_HELD_OUT = 100
_TRAINING_SEED, _HELD_OUT_SEED, _EXAMPLE_SEED = 0, 1, 2

Detect = Callable[[NDArray[np.float32]], Mapping[str, Any]]


class Scene(NamedTuple):
    image: NDArray[np.float32]  # (3, height, width)
    masks: NDArray[np.bool_]
    labels: list[int]


def _outline(rng: np.random.Generator, label: int, side: int) -> NDArray[np.bool_]:
    width, height = side * rng.uniform(0.17, 0.4) * rng.uniform(0.8, 1.25, 2)
    left, top = rng.uniform(0, side - width), rng.uniform(0, side - height)
    right, bottom, mask = left + width, top + height, Image.new("1", (side, side))
    pen = ImageDraw.Draw(mask)
    if CLASSES[label] == "triangle":
        tip, base = (top, bottom) if rng.random() < 0.5 else (bottom, top)
        pen.polygon([(left, base), (right, base), (rng.uniform(left, right), tip)], fill=1)
    else:
        getattr(pen, CLASSES[label])((left, top, right, bottom), fill=1)
    return np.array(mask)


def scenes(seed: int, side: int = SIDE) -> Iterator[Scene]:
    """Yield bright shapes on a dark, noisy ground. Later ones may cover a little of the earlier."""
    rng = np.random.default_rng(seed)
    while True:
        image = np.zeros((side, side, 3)) + rng.uniform(0.05, 0.3, 3)
        masks: list[NDArray[np.bool_]] = []
        labels: list[int] = []
        for label in rng.integers(1, len(CLASSES), rng.integers(2, 7)).tolist():
            mask = _outline(rng, label, side)
            if all((mask & other).sum() < 0.1 * min(mask.sum(), other.sum()) for other in masks):
                image[mask] = rng.permutation([1, *rng.uniform(0.2, 1, 2)]) * rng.uniform(0.6, 1)
                masks, labels = [*(other & ~mask for other in masks), mask], [*labels, label]
        image = (image + rng.normal(0, 0.03, image.shape)).clip(0, 1)
        yield Scene(image.transpose(2, 0, 1).astype(np.float32), np.stack(masks), labels)


def small_model() -> MaskRCNN:
    widths = [3, 16, 32, 48, 64]
    stages: OrderedDict[str, nn.Module] = OrderedDict()
    for stage, (narrow, wide) in enumerate(itertools.pairwise(widths)):
        layers = [Conv2dNormActivation(narrow, wide, stride=2)]
        layers += [Conv2dNormActivation(wide, wide) for _ in range(min(stage, 2))]
        stages[f"stage{stage}"] = nn.Sequential(*layers)
    levels = {"stage1": "0", "stage2": "1", "stage3": "2"}

    def pooler(size: int) -> MultiScaleRoIAlign:
        return MultiScaleRoIAlign([*levels.values()], size, 2, canonical_scale=96)

    return MaskRCNN(
        BackboneWithFPN(nn.Sequential(stages), levels, widths[2:], _CHANNELS),
        min_size=SIDE,
        max_size=2 * SIDE,
        rpn_anchor_generator=AnchorGenerator(((20,), (32,), (48,), (72,)), ((0.7, 1.4),) * 4),
        rpn_pre_nms_top_n_train=100,
        rpn_pre_nms_top_n_test=100,
        rpn_post_nms_top_n_train=64,
        rpn_post_nms_top_n_test=64,
        box_roi_pool=pooler(7),
        box_head=faster_rcnn.TwoMLPHead(_CHANNELS * 7 * 7, 256),
        box_predictor=faster_rcnn.FastRCNNPredictor(256, len(CLASSES)),
        box_batch_size_per_image=32,
        box_positive_fraction=0.5,
        box_detections_per_img=20,
        mask_roi_pool=pooler(14),
        mask_head=mask_rcnn.MaskRCNNHeads(_CHANNELS, [_CHANNELS] * 2, 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(_CHANNELS, _CHANNELS // 2, len(CLASSES)),
    )


def _target(scene: Scene) -> dict[str, torch.Tensor]:
    masks = torch.from_numpy(scene.masks).to(torch.uint8)
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    return {"masks": masks, "boxes": boxes, "labels": torch.tensor(scene.labels)}


def train(steps: int = STEPS) -> MaskRCNN:
    torch.manual_seed(_TRAINING_SEED)
    model, drawn = small_model(), scenes(_TRAINING_SEED)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, steps, pct_start=0.15)
    ours = opgraft.torch.project_masks_on_boxes
    with mock.patch.object(roi_heads, "project_masks_on_boxes", ours):
        for step in range(1, steps + 1):
            batch = list(itertools.islice(drawn, _BATCH))
            losses = model([torch.from_numpy(s.image) for s in batch], list(map(_target, batch)))
            loss = torch.stack([*losses.values()]).sum()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 2)
            optimiser.step()
            schedule.step()
            if step % 100 == 0:
                print(f"step {step} of {steps}: loss {loss.item():.3f}", file=sys.stderr)
    return model.eval()


def mask_ap(detect: Detect) -> float:
    """Return COCO's mask AP on scenes that training never saw."""
    held_out = list(itertools.islice(scenes(_HELD_OUT_SEED), _HELD_OUT))
    truths: list[dict[str, Any]] = []
    results = []
    for image, scene in enumerate(held_out):
        results += coco_results(detect(scene.image[None]), image, scene.image.shape[1:])
        for mask, label in zip(scene.masks, scene.labels, strict=True):
            truth = {"id": len(truths) + 1, "image_id": image, "category_id": label, "iscrowd": 0}
            truths.append(truth | {"area": int(mask.sum()), "segmentation": run_lengths(mask)})
    if not results:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        known = COCO()
        known.dataset = {
            "info": {},
            "images": [{"id": n, "height": SIDE, "width": SIDE} for n in range(_HELD_OUT)],
            "categories": [{"id": label} for label in range(1, len(CLASSES))],
            "annotations": truths,
        }
        known.createIndex()
        evaluation = COCOeval(known, known.loadRes(results), "segm")
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
    return float(evaluation.stats[0])


def make(checkpoint: str = "shapes.pt") -> tuple[nn.Module, Any]:
    model = small_model()
    read_weights(checkpoint).load_into(model)
    examples = np.stack([scene.image for scene in itertools.islice(scenes(_EXAMPLE_SEED), 16)])
    return opgraft.torch.Detector(model, class_names=CLASSES), torch.from_numpy(examples)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="A small Mask R-CNN for drawn shapes.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in (("train", "save trained weights"), ("draw", "save a new scene as a PNG")):
        commands.add_parser(name, help=text).add_argument("-o", "--output", required=True)
    commands.add_parser("score", help="print a model's mask AP").add_argument("model", type=Path)
    given = parser.parse_args(arguments)
    if given.command == "score":
        with opgraft.load(given.model) as exported:
            print(f"mask AP {mask_ap(lambda images: exported.run({'images': images})):.4f}")
    elif given.command == "draw":
        scene = next(s for s in scenes(3, 4 * SIDE) if len(s.labels) > len(set(s.labels)) + 1 > 3)
        files.write_bytes(given.output, png_bytes(scene.image.transpose(1, 2, 0)))
    else:
        files.check_writable(given.output)
        detector = opgraft.torch.Detector(model := train())
        with files.writing(given.output) as (file,):
            torch.save(model.state_dict(), file)
        print(f"mask AP {mask_ap(lambda images: detector(torch.from_numpy(images))):.4f}")


if __name__ == "__main__":
    try:
        main()
    except opgraft.OpgraftError as error:
        sys.exit(f"error: {error}")
