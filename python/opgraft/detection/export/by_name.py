"""`opgraft.torch.load_detector`: a detector from its name, a checkpoint and class names."""

import csv
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opgraft.detection.coco import read_categories
from opgraft.detection.export.recipe import Images
from opgraft.detection.models.detector import BACKGROUND, Detector, PixelKind, name_each_label
from opgraft.detection.models.family import Family
from opgraft.errors import ArgumentError, FileError, install_extra, require
from opgraft.onnx_model.metadata.detector import MaskKind
from opgraft.support import files

SOURCES = ("torchvision", "hf")

_UNUSED = "N/A"  # torchvision's name for a label that COCO skips
# A detection is unchanged if it keeps its label, and its box and score stay this close.
_SAME_BOX_IOU, _SAME_SCORE = 0.9, 0.02
_CHANGED_SHARE = 0.1  # fewer than these may cross a threshold for any small reason
_EPS_IMAGES = 4


def _by_label(categories: Mapping[Any, str], family: Family) -> list[str]:
    """A category's id is its label if the highest ones are equal. Otherwise their order counts."""
    if not all(isinstance(key, int) for key in categories):
        return list(categories.values())
    if min(categories) >= 0 and max(categories) == family.classes - 1:
        unused = {0: BACKGROUND} if family.background else {}
        return [(unused | dict(categories)).get(label, _UNUSED) for label in range(family.classes)]
    return [categories[key] for key in sorted(categories)]


def read_class_names(path: files.PathLike, family: Family) -> list[str]:
    """Read a COCO file, a JSON list, or a list with the names in one column or in one row."""
    text = files.read_text(path, "file of class names").strip()
    if text.startswith("{"):
        categories = read_categories(path)
        names = _by_label(categories, family) if categories else []
    elif text.startswith("[") and text.endswith("]"):
        try:
            names = json.loads(text)
        except ValueError as error:
            raise FileError(f"{path} is not a JSON list of names ({error}); correct it") from None
    elif (lines := text.splitlines())[1:] and Path(path).suffix.lower() != ".csv":
        names = [line.strip() for line in lines if line.strip()]
    else:
        rows = csv.reader(lines, delimiter=max(",;\t", key=text.count), skipinitialspace=True)
        table = list(filter(None, ([cell.strip() for cell in row if cell.strip()] for row in rows)))
        if len(table) > 1 and any(len(row) > 1 for row in table):
            raise FileError(f"{path} has several columns; keep only the one with the class names")
        names = [cell for row in table for cell in row]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise FileError(f"{path} does not name every class; write one name on each line")
    return names


def _unmatched(found: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Tensor:
    """Say which detections of the first image the other result lacks."""
    from torchvision.ops import box_iou

    a, b = (
        {name: one[name][0, : one["counts"][0]] for name in ("boxes", "scores", "labels")}
        for one in (found, other)
    )
    same = (a["labels"][:, None] == b["labels"]) & (box_iou(a["boxes"], b["boxes"]) > _SAME_BOX_IOU)
    matched: Tensor = (same & ((a["scores"][:, None] - b["scores"]).abs() < _SAME_SCORE)).any(1)
    return ~matched


def _require_harmless_eps(detector: Detector, inputs: Any) -> None:
    """No checkpoint says which of two epsilons it was trained with. Ask if that matters."""
    from opgraft.detection.export.torchvision_models import PYTORCH_EPS, normalisations

    layers = normalisations(detector.model)
    taken = layers[0].eps
    if min(layer.running_var.min() for layer in layers) > 1e4 * PYTORCH_EPS:
        return  # no layer's scale changes by more than float16's rounding

    def detect(image: Tensor, eps: float) -> dict[str, Tensor]:
        for layer in layers:
            layer.eps = eps
        found: dict[str, Tensor] = detector(image)
        return found

    remedy = (
        "Give the setting eps=0 (on the command line, --arg eps=0) if training started from "
        f"torchvision's COCO weights, and eps={PYTORCH_EPS} if it did not"
    )
    compared = 0
    for image in (image[None] for batch in Images(detector, inputs).batches for image in batch):
        other, own = detect(image, PYTORCH_EPS - taken), detect(image, taken)
        lost, gained = _unmatched(own, other), _unmatched(other, own)
        changed = torch.cat([lost, gained])
        if changed.sum() > _CHANGED_SHARE * len(changed) or lost[:1].any() or gained[:1].any():
            raise ArgumentError(
                "a checkpoint does not hold BatchNorm's epsilon, and this one's detections depend "
                f"on it. {remedy}"
            )
        if (compared := compared + bool(len(changed))) == _EPS_IMAGES:
            break
    if not compared:
        raise ArgumentError(
            "the model finds nothing in the photographs, so they do not show whether BatchNorm's "
            f"epsilon matters; pass photographs of its own kind of objects as `inputs`. {remedy}"
        )


def load_detector(
    name: str | None,
    /,
    *,
    checkpoint: files.PathLike | None = None,
    classes: Sequence[str] | files.PathLike = (),
    inputs: Any = None,
    masks: MaskKind = "crops",
    pixels: PixelKind = "uint8",
    **settings: Any,
) -> Detector:
    """Build a `Detector` by name. Its `assumed` has the settings that a checkpoint left open.

    Args:
        name: "torchvision:NAME", "hf:NAME" or "hf:FOLDER". With None, a checkpoint of an R-CNN
            with a ResNet-50 names its model.
        checkpoint: your weights for torchvision's model. No code in the file is run.
        classes: the class names, a file that lists them, or a COCO file.
        inputs: photographs that show whether BatchNorm's epsilon matters.
        masks: as for `Detector`.
        pixels: as for `Detector`.
        settings: the model's own, such as `min_size`, and `anchor_sizes`, `aspect_ratios`, `eps`.
    """
    source, _, model_name = (name or "torchvision:").partition(":")
    if source not in SOURCES or (name and not model_name):
        raise ArgumentError(f"write torchvision:NAME, hf:NAME or hf:FOLDER, got {name!r}")
    if source == "hf":
        from opgraft.detection.export import hub

        model, names, assumed = hub.load(model_name, checkpoint and Path(checkpoint), settings)
        open_eps = False
    else:
        require("torchvision", install_extra("torchvision"))
        from opgraft.detection.export import torchvision_models

        model, names, assumed = torchvision_models.load(model_name or None, checkpoint, settings)
        built = assumed.get("model", model_name)
        open_eps = "eps" in assumed and built in torchvision_models.ZERO_EPS_MODELS
    detector = Detector(model, masks=masks, pixels=pixels)
    if settings.get("num_classes", detector.family.classes) != detector.family.classes:
        raise ArgumentError(
            f"num_classes is {settings['num_classes']}, but the weights are for "
            f"{detector.family.classes} with the background; leave the setting out"
        )
    if isinstance(classes, str | os.PathLike):
        classes = read_class_names(classes, detector.family)
    detector.class_names = name_each_label(classes or names, detector.family)
    detector.assumed = assumed
    if open_eps:
        # Masks have no part in this.
        _require_harmless_eps(Detector(model, masks="crops", pixels=pixels), inputs)
    return detector
