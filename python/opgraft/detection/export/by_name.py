"""`opgraft.torch.load_detector`: a detector from its name, a checkpoint and class names."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opgraft.detection.export.recipe import Images
from opgraft.detection.export.settings import UNUSED, Classes, checked_settings, read_class_names
from opgraft.detection.models.detector import BACKGROUND, Detector, PixelKind, name_each_label
from opgraft.errors import ArgumentError, FileError, install_extra, require
from opgraft.exporter.errors import first_line
from opgraft.onnx_model.metadata.detector import MaskKind
from opgraft.support import files

_HUB_SETTINGS = "size do_resize do_normalize image_mean image_std do_pad pad_size"
# A detection is unchanged if it keeps its label, and its box and score stay this close.
_SAME_BOX_IOU, _SAME_SCORE = 0.9, 0.02
_CHANGED_SHARE = 0.1  # fewer than these may cross a threshold for any small reason
_EPS_IMAGES = 4


def _detect(detector: Detector, image: Tensor, layers: list[Any], eps: float) -> dict[str, Tensor]:
    for layer in layers:
        layer.eps = eps
    found = detector(image[None])
    return {name: found[name][0, : found["counts"][0]] for name in ("boxes", "scores", "labels")}


def _require_harmless_eps(detector: Detector, inputs: Any) -> None:
    """No checkpoint says which of two epsilons it was trained with. Ask if that matters."""
    from torchvision.ops import box_iou

    from opgraft.detection.export.torchvision_models import PYTORCH_EPS, normalisations

    layers = normalisations(detector.model)
    taken = layers[0].eps
    if min(layer.running_var.min() for layer in layers) > 1e4 * PYTORCH_EPS:
        return  # no layer's scale changes by more than float16's rounding
    remedy = (
        "Give the setting eps=0 (on the command line, --arg eps=0) if training started from "
        f"torchvision's COCO weights, and eps={PYTORCH_EPS} if it did not"
    )
    compared = 0
    for image in (image for batch in Images(detector, inputs).batches for image in batch):
        other, own = (_detect(detector, image, layers, eps) for eps in (PYTORCH_EPS - taken, taken))
        same = box_iou(own["boxes"], other["boxes"]) > _SAME_BOX_IOU
        same &= own["labels"][:, None] == other["labels"]
        same &= (own["scores"][:, None] - other["scores"]).abs() < _SAME_SCORE
        lost, gained = ~same.any(1), ~same.any(0)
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


def _from_hub(auto_class: Any, name: str, part: str, **options: Any) -> Any:
    logging = require("transformers", install_extra("hf")).logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()  # `_load_hub` reports the weights that matter
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise FileError(
            f"cannot read the {part} of hf:{name} ({first_line(error)}); give a model's name on "
            "the Hub, or a folder to which save_pretrained wrote the model and its image "
            "processor. A model that brings its own code is not supported"
        ) from error
    finally:
        logging.set_verbosity(level)


def _load_hub(
    name: str, checkpoint: files.PathLike | None, settings: dict[str, Any]
) -> tuple[nn.Module, list[str]]:
    """Return one of transformers' detectors, and its class names.

    `settings` replace those of the image processor. No code that comes with the model is run.
    """
    from opgraft.detection.models.families.detr import Pipeline

    if checkpoint is not None:
        raise ArgumentError(
            "a model of transformers' takes no `checkpoint`; save the model and its image "
            "processor with save_pretrained(FOLDER), and export hf:FOLDER"
        )
    checked_settings(f"hf:{name}", settings, dict.fromkeys(_HUB_SETTINGS.split(), Any))
    require("torchvision", install_extra("hf"))  # without it, transformers resizes another way
    transformers = require("transformers", install_extra("hf"))
    name = str(Path(name).expanduser())  # no shell expands a ~ that follows "hf:"
    config = _from_hub(transformers.AutoConfig, name, "configuration")
    if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise ArgumentError(
            f"hf:{name} is a {config.model_type} model, which is not supported by name; that "
            "takes DETR and its relatives. Export any other module with a factory"
        )
    processor = _from_hub(transformers.AutoImageProcessor, name, "image processor", **settings)
    # Plain attention gives a smaller graph than PyTorch's fused one.
    options = {"dtype": "float32", "attn_implementation": "eager", "output_loading_info": True}
    auto_class = transformers.AutoModelForObjectDetection
    network, report = _from_hub(auto_class, name, "weights", **options)
    if missing := sorted(report["missing_keys"]):
        raise FileError(
            f"hf:{name} lacks {len(missing)} weights of a {type(network).__name__}, such as "
            f"{missing[0]}; export a model that was trained for object detection"
        )
    names = [str(config.id2label.get(label, UNUSED)) for label in range(config.num_labels)]
    unnamed = names == [f"LABEL_{label}" for label in range(config.num_labels)]
    return Pipeline(network, processor), [] if unnamed else names


def load_detector(
    name: str | None,
    /,
    *,
    checkpoint: files.PathLike | None = None,
    classes: Classes = (),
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
    if source not in ("torchvision", "hf") or (name and not model_name):
        raise ArgumentError(f"write torchvision:NAME, hf:NAME or hf:FOLDER, got {name!r}")
    if source == "hf":
        model, names = _load_hub(model_name, checkpoint, settings)
        assumed, open_eps = dict[str, Any](), False
    else:
        require("torchvision", install_extra("torchvision"))
        from opgraft.detection.export import torchvision_models

        model, names, assumed = torchvision_models.load(model_name or None, checkpoint, settings)
        built = assumed.get("model", model_name)
        open_eps = "eps" in assumed and built in torchvision_models.ZERO_EPS_MODELS
    detector = Detector(model, masks=masks, pixels=pixels)
    family = detector.family
    if settings.get("num_classes", family.classes) != family.classes:
        raise ArgumentError(
            f"num_classes is {settings['num_classes']}, but the weights are for {family.classes} "
            "with the background; leave the setting out"
        )
    classes = read_class_names(classes, family.classes, BACKGROUND if family.background else None)
    detector.class_names = name_each_label(classes or names, family)
    detector.assumed = assumed
    if open_eps:
        # Masks have no part in this.
        _require_harmless_eps(Detector(model, masks="crops", pixels=pixels), inputs)
    return detector
