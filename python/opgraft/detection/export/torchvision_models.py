"""Builds one of torchvision's detectors from its name, a checkpoint and settings."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import pydantic
from torch import nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from opgraft.detection.export.checkpoints import Checkpoint, read_checkpoint
from opgraft.detection.export.settings import Share, checked_settings
from opgraft.errors import ArgumentError, OpgraftError, choices
from opgraft.support import files

PYTORCH_EPS = 1e-5
# torchvision sets BatchNorm's epsilon to 0 when it loads its weights for these.
ZERO_EPS_MODELS = (
    "fasterrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn",
    "keypointrcnn_resnet50_fpn",
    "retinanet_resnet50_fpn",
)

_Count = pydantic.PositiveInt
_Number = pydantic.FiniteFloat
_Length = pydantic.confloat(gt=0, allow_inf_nan=False)
_PerLevel: Any = list[_Length | list[_Length]] | _Length  # type: ignore[valid-type]
# The type of each setting that torchvision's signatures do not give by a default.
_TYPES: dict[str, Any] = {
    "min_size": _Count | list[_Count],
    "max_size": _Count,
    "image_mean": list[_Number],
    "image_std": list[_Length],  # type: ignore[valid-type]
    "size_divisible": _Count,
    "fixed_size": tuple[_Count, _Count],
    "bbox_reg_weights": tuple[_Length, _Length, _Length, _Length],  # type: ignore[valid-type]
    "num_classes": _Count,
    "num_keypoints": _Count,
}
_OWN_TYPES: dict[str, Any] = {
    "anchor_sizes": _PerLevel,
    "aspect_ratios": _PerLevel,
    "eps": Share,
    "checkpoint_key": str,
}
# Where a model keeps the settings that no checkpoint holds.
_PLACES = {
    "min_size": "transform.min_size",
    "max_size": "transform.max_size",
    "image_mean": "transform.image_mean",
    "image_std": "transform.image_std",
    "box_score_thresh": "roi_heads.score_thresh",
    "box_nms_thresh": "roi_heads.nms_thresh",
    "box_detections_per_img": "roi_heads.detections_per_img",
    "score_thresh": "score_thresh",
    "nms_thresh": "nms_thresh",
    "detections_per_img": "detections_per_img",
}


def _setting_types(name: str) -> dict[str, Any]:
    """torchvision ignores an argument that it does not know, so they are checked here."""
    kind = inspect.signature(models.get_model_builder(name)).return_annotation
    parameters = inspect.signature(kind).parameters
    types: dict[str, Any] = {key: _TYPES[key] for key in parameters if key in _TYPES}
    for key, parameter in parameters.items():
        if type(parameter.default) in (int, float):
            number = Share if "thresh" in key else _Number
            types.setdefault(key, _Count if type(parameter.default) is int else number)
    if kind is not detection.ssd.SSD:  # whose size is fixed
        types |= {key: _TYPES[key] for key in ("size_divisible", "fixed_size")}
    return types | _OWN_TYPES


def _name_for(checkpoint: Checkpoint) -> str | None:
    """Tell the R-CNNs with a ResNet-50 apart by their layers."""
    if not (checkpoint.has("roi_heads.") and checkpoint.has("backbone.body.layer4.")):
        return None
    heads = (kind for kind in ("mask", "keypoint") if checkpoint.has(f"roi_heads.{kind}_head."))
    version = "_v2" if checkpoint.has("roi_heads.box_head.0.") else ""
    return f"{next(heads, 'faster')}rcnn_resnet50_fpn{version}"


def _load(model: Any, name: str, checkpoint: Checkpoint) -> None:
    try:
        checkpoint.load_into(model)
    except ValueError as error:
        remedy = "build your own model in Python, load the weights, and give it to opgraft.export"
        if (other := _name_for(checkpoint)) not in (None, name):
            remedy = f"it looks like torchvision:{other}"
        raise ArgumentError(f"{checkpoint.path} does not fit {name} ({error}); {remedy}") from error
    if head := getattr(model, "head", None):
        # A one-stage head keeps its number of classes. Each anchor has those, and four offsets.
        scores, offsets = (
            [weight for key, weight in part.state_dict().items() if "ctrness" not in key][-1]
            for part in (head.classification_head, head.regression_head)
        )
        attribute = "num_columns" if isinstance(model, detection.ssd.SSD) else "num_classes"
        setattr(head.classification_head, attribute, len(scores) * 4 // len(offsets))


def _anchor_settings(generator: Any) -> dict[str, Any]:
    sizes = generator.scales if isinstance(generator, DefaultBoxGenerator) else generator.sizes
    return {"anchor_sizes": sizes, "aspect_ratios": generator.aspect_ratios}


def _with_anchors(old: Any, settings: Mapping[str, Any]) -> nn.Module:
    """One list of ratios serves every level. One list of sizes has a size for each level."""
    sizes, ratios = (settings.get(key, usual) for key, usual in _anchor_settings(old).items())
    sizes, ratios = (list[Any]([one] if np.isscalar(one) else one) for one in (sizes, ratios))
    levels = len(old.aspect_ratios)
    if all(map(np.isscalar, ratios)):
        ratios = [ratios] * levels
    by_scales = isinstance(old, DefaultBoxGenerator)
    for key, given, count in (
        ("anchor_sizes", sizes, levels + by_scales),
        ("aspect_ratios", ratios, levels),
    ):
        if len(given) != count:
            raise ArgumentError(
                f"{key} needs {count} entries, like the usual {_anchor_settings(old)[key]}, and "
                f"has {len(given)}"
            )
    ratios = [np.asarray(level).ravel().tolist() for level in ratios]
    generator: nn.Module = (
        DefaultBoxGenerator(ratios, scales=np.ravel(sizes).tolist(), steps=old.steps, clip=old.clip)
        if by_scales
        else AnchorGenerator([np.ravel(level).tolist() for level in sizes], ratios)
    )
    return generator


def normalisations(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, "running_var")]


def _pretrained(name: str, arguments: Mapping[str, Any]) -> tuple[nn.Module, list[str]]:
    weights = models.get_model_weights(name).DEFAULT
    try:
        return models.get_model(name, weights=weights, **arguments), weights.meta["categories"]
    except OSError as error:
        raise OpgraftError(
            f"cannot download {weights.url} ({error}); fetch it elsewhere, and pass it as "
            "`checkpoint`"
        ) from error
    except (ValueError, RuntimeError) as error:
        raise ArgumentError(
            f"cannot load torchvision's weights for {name} ({error}); for your own, pass "
            "`checkpoint`"
        ) from error


def load(
    name: str | None, path: files.PathLike | None, settings: Mapping[str, Any]
) -> tuple[nn.Module, list[str], dict[str, Any]]:
    """Return the model, its class names if they are known, and the settings that were assumed."""
    known = models.list_models(detection)
    if name is not None and name not in known:
        raise ArgumentError(f"torchvision has no detector {name!r}; {choices(name, known)}")
    key = settings.get("checkpoint_key")
    checkpoint = None if path is None else read_checkpoint(path, key if key is None else str(key))
    assumed: dict[str, Any] = {}
    if name is None:
        name = assumed["model"] = checkpoint and _name_for(checkpoint)  # type: ignore[assignment]
    if name not in known:
        raise ArgumentError(f"name the model, as torchvision:NAME; {choices('', known)}")
    assert name is not None
    settings = checked_settings(name, settings, types := _setting_types(name))
    arguments = {key: value for key, value in settings.items() if key not in _OWN_TYPES}
    model: Any
    if checkpoint is None:
        model, names = _pretrained(name, arguments)
    else:
        model, names = models.get_model(name, weights=None, weights_backbone=None, **arguments), []
        _load(model, name, checkpoint)
    owner = getattr(model, "rpn", model)
    if settings.keys() & {"anchor_sizes", "aspect_ratios"}:
        owner.anchor_generator = _with_anchors(owner.anchor_generator, settings)
    if checkpoint is not None:
        assumed |= {
            key: operator.attrgetter(at)(model) for key, at in _PLACES.items() if key in types
        }
        assumed |= _anchor_settings(owner.anchor_generator)
        assumed |= {"checkpoint_key": checkpoint.key} if checkpoint.key is not None else {}
        if layers := normalisations(model):
            assumed["eps"] = layers[0].eps
        # With torchvision's weights come frozen normalisations, which count no batches.
        if name in ZERO_EPS_MODELS and not checkpoint.has("backbone.body.bn1.num_batches_tracked"):
            assumed["eps"] = 0.0
    for layer in normalisations(model):
        layer.eps = (assumed | settings).get("eps", layer.eps)
    return model.eval(), names, {key: v for key, v in assumed.items() if key not in settings}
