"""Trains a small Mask R-CNN on drawn shapes, with opgraft's mask targets.

python export/shapes.py train -o shapes.pt
opgraft export export/shapes.py:make --arg checkpoint=shapes.pt -o shapes.onnx
python export/shapes.py score shapes.onnx
python export/shapes.py dataset -o val/
python export/shapes.py draw -o scene.png

Training takes a few minutes on two cores, and is seeded.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pycocotools import mask as rle
from torch import nn
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn, roi_heads
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, masks_to_boxes

import opgraft.torch

CLASSES = ("background", "ellipse", "rectangle", "triangle")
SIDE = 128
STEPS = 700

_CHANNELS = 32
_BATCH = 4
_TRAINING_SEED, _HELD_OUT_SEED, _EXAMPLE_SEED = 0, 1, 2


class Scene(NamedTuple):
    image: NDArray[np.float32]  # (3, height, width)
    masks: NDArray[np.bool_]
    labels: list[int]

    def frame(self) -> NDArray[np.uint8]:
        return np.rint(self.image.transpose(1, 2, 0) * 255).astype(np.uint8)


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


def small_backbone() -> BackboneWithFPN:
    widths = [3, 16, 32, 48, 64]
    stages: OrderedDict[str, nn.Module] = OrderedDict()
    for stage, (narrow, wide) in enumerate(itertools.pairwise(widths)):
        layers = [Conv2dNormActivation(narrow, wide, stride=2)]
        layers += [Conv2dNormActivation(wide, wide) for _ in range(min(stage, 2))]
        stages[f"stage{stage}"] = nn.Sequential(*layers)
    levels = {"stage1": "0", "stage2": "1", "stage3": "2"}
    return BackboneWithFPN(nn.Sequential(stages), levels, widths[2:], _CHANNELS)


def small_model() -> MaskRCNN:
    def pooler(size: int) -> MultiScaleRoIAlign:
        return MultiScaleRoIAlign(["0", "1", "2"], size, 2, canonical_scale=96)

    return MaskRCNN(
        small_backbone(),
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


def mask_targets(scene: Scene) -> dict[str, torch.Tensor]:
    masks = torch.from_numpy(scene.masks).to(torch.uint8)
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    return {"masks": masks, "boxes": boxes, "labels": torch.tensor(scene.labels)}


def train(
    steps: int = STEPS,
    make_model: Callable[[], nn.Module] = small_model,
    targets: Callable[[Scene], dict[str, torch.Tensor]] = mask_targets,
) -> nn.Module:
    torch.manual_seed(_TRAINING_SEED)
    model, drawn = make_model(), scenes(_TRAINING_SEED)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, steps, pct_start=0.15)
    ours = opgraft.torch.project_masks_on_boxes
    with mock.patch.object(roi_heads, "project_masks_on_boxes", ours):
        for step in range(1, steps + 1):
            batch = list(itertools.islice(drawn, _BATCH))
            losses = model([torch.from_numpy(s.image) for s in batch], list(map(targets, batch)))
            loss = torch.stack([*losses.values()]).sum()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 2)
            optimiser.step()
            schedule.step()
            if step % 100 == 0:
                print(f"step {step} of {steps}: loss {loss.item():.3f}", file=sys.stderr)
    return model.eval()


def write_dataset(
    folder: Path, count: int = 100, side: int = SIDE, seed: int = _HELD_OUT_SEED
) -> Path:
    """Save scenes that training never saw, and return the file of their COCO annotations."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; name a new folder")
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, scene in enumerate(itertools.islice(scenes(seed, side), count), 1):
        name = f"scene{number}.jpg"
        Image.fromarray(scene.frame()).save(folder / name, quality=90, subsampling=0)
        images.append({"id": number, "file_name": name, "height": side, "width": side})
        for mask, label in zip(scene.masks, scene.labels, strict=True):
            runs = rle.encode(np.asfortranarray(mask, np.uint8))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": label,
                    "iscrowd": 0,
                    "area": int(mask.sum()),
                    "bbox": rle.toBbox(runs).tolist(),
                    "segmentation": {"size": [side, side], "counts": runs["counts"].decode()},
                }
            )
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES) if label]
    document = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    (path := folder / "annotations.json").write_text(json.dumps(document) + "\n")
    return path


def make(
    checkpoint: str = "shapes.pt",
    pixels: Literal["float", "uint8"] = "float",
    masks: Literal["soft", "binary", "crops"] = "soft",
) -> tuple[nn.Module, Any]:
    model = small_model()
    model.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))
    drawn = itertools.islice(scenes(_EXAMPLE_SEED), 16)
    examples = np.stack([scene.frame() if pixels == "uint8" else scene.image for scene in drawn])
    detector = opgraft.torch.Detector(model, class_names=CLASSES, pixels=pixels, masks=masks)
    return detector, torch.from_numpy(examples)


def _save_weights(path: Path) -> None:
    # A wrong path fails here, before the minutes of training.
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file; name another output")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        torch.save(train().state_dict(), unfinished := Path(folder, path.name))
        unfinished.replace(path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="A small Mask R-CNN for drawn shapes.")
    commands = parser.add_subparsers(dest="command", required=True)
    weights = commands.add_parser("train", help="save trained weights")
    picture = commands.add_parser("draw", help="save a new scene as a PNG")
    dataset = commands.add_parser("dataset", help="save new scenes and their COCO annotations")
    for command in (weights, picture, dataset):
        command.add_argument("-o", "--output", type=Path, required=True)
    dataset.add_argument("--count", type=int, default=100)
    dataset.add_argument("--side", type=int, default=SIDE)
    commands.add_parser("score", help="print a model's mask AP").add_argument("model", type=Path)
    given = parser.parse_args(arguments)
    if given.command == "train":
        _save_weights(given.output)
    elif given.command == "draw":
        scene = next(s for s in scenes(3, 4 * SIDE) if len(s.labels) > len(set(s.labels)) + 1 > 3)
        Image.fromarray(scene.frame()).save(given.output, "PNG")
    elif given.command == "dataset":
        write_dataset(given.output, given.count, given.side)
    else:
        with tempfile.TemporaryDirectory() as folder:
            result = opgraft.evaluate(given.model, write_dataset(Path(folder)), folder)
        print(f"mask AP {result.mask_ap:.4f}")


if __name__ == "__main__":
    try:
        main()
    except (opgraft.OpgraftError, OSError) as error:
        sys.exit(f"error: {error}")
