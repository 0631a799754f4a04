"""Builds one of torchvision's detectors from its name, a checkpoint and settings."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import pydantic
from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from opgraft.detection.export.checkpoints import read_checkpoint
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


def _name_for(weights: Mapping[str, Tensor]) -> str | None:
    """Tell the R-CNNs with a ResNet-50 apart by their layers."""

    def has(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in weights)

    if not (has("roi_heads.") and has("backbone.body.layer4.")):
        return None
    heads = (kind for kind in ("mask", "keypoint") if has(f"roi_heads.{kind}_head."))
    version = "_v2" if has("roi_heads.box_head.0.") else ""
    return f"{next(heads, 'faster')}rcnn_resnet50_fpn{version}"


def _take_widths(layer: Any, saved: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Give a layer the widths of the saved one, since those follow the classes and anchors."""
    is_depthwise = isinstance(layer, nn.Conv2d) and layer.groups > 1
    own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    for name, tensor in own:
        new = saved.get(prefix + name, tensor).shape
        if new != tensor.shape and (len(new), new[2:]) == (tensor.ndim, tensor.shape[2:]):
            tensor.data = tensor.new_empty(new)
    if isinstance(layer, nn.Conv2d):
        layer.groups = len(layer.weight) if is_depthwise else 1
        layer.out_channels = len(layer.weight)
        layer.in_channels = layer.weight.shape[1] * layer.groups


def _load_weights(model: Any, name: str, weights: Mapping[str, Tensor], path: object) -> None:
    # A training module may keep more, such as a loss's weights.
    own = {key: t for key, t in weights.items() if key.partition(".")[0] in model._modules}
    try:
        with contextlib.ExitStack() as hooks:
            for layer in model.modules():
                hooks.enter_context(layer.register_load_state_dict_pre_hook(_take_widths))
            model.load_state_dict(own)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:160]
        remedy = "build your own model in Python, load the weights, and give it to opgraft.export"
        if (other := _name_for(weights)) not in (None, name):
            remedy = f"it looks like torchvision:{other}"
        raise ArgumentError(f"{path} does not fit {name} ({cause}); {remedy}") from error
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


def _with_anchors(old: Any, settings: Mapping[str, Any]) -> Any:
    """One list of ratios serves every level. One list of sizes has a size for each level."""
    usual = _anchor_settings(old)
    given = (settings.get(key, value) for key, value in usual.items())
    sizes, ratios = (list[Any]([one] if np.isscalar(one) else one) for one in given)
    if all(map(np.isscalar, ratios)):
        ratios = [ratios] * len(old.aspect_ratios)
    for (key, entries), new in zip(usual.items(), (sizes, ratios), strict=True):
        if len(new) != len(entries):
            raise ArgumentError(
                f"{key} needs {len(entries)} entries, like the usual {entries}, and has {len(new)}"
            )
    ratios = [np.asarray(level).ravel().tolist() for level in ratios]
    if not isinstance(old, DefaultBoxGenerator):
        return AnchorGenerator([np.ravel(level).tolist() for level in sizes], ratios)
    scales = np.ravel(sizes).tolist()
    return DefaultBoxGenerator(ratios, scales=scales, steps=old.steps, clip=old.clip)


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


def _unsaved_settings(model: Any, name: str, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the model's values for all that its weights do not tell."""
    owner, prefix = (model.roi_heads, "box_") if hasattr(model, "roi_heads") else (model, "")
    settable = _setting_types(name)
    of_images = "min_size", "max_size", "image_mean", "image_std"
    of_detections = "score_thresh", "nms_thresh", "detections_per_img"
    found = {key: getattr(model.transform, key) for key in of_images if key in settable}
    found |= {prefix + key: getattr(owner, key) for key in of_detections}
    found |= _anchor_settings(getattr(model, "rpn", model).anchor_generator)
    # With torchvision's weights come frozen normalisations, which count no batches.
    if name in ZERO_EPS_MODELS and "backbone.body.bn1.num_batches_tracked" not in weights:
        found["eps"] = 0.0
    elif layers := normalisations(model):
        found["eps"] = layers[0].eps
    return found


def load(
    name: str | None, path: files.PathLike | None, settings: Mapping[str, Any]
) -> tuple[nn.Module, list[str], dict[str, Any]]:
    """Return the model, its class names if they are known, and the settings that were assumed."""
    known = models.list_models(detection)
    if name is not None and name not in known:
        raise ArgumentError(f"torchvision has no detector {name!r}; {choices(name, known)}")
    key = None if settings.get("checkpoint_key") is None else str(settings["checkpoint_key"])
    weights, key = ({}, None) if path is None else read_checkpoint(path, key)
    assumed: dict[str, Any] = {} if name else {"model": _name_for(weights)}
    if (name := name or assumed["model"]) is None or name not in known:
        raise ArgumentError(f"name the model, as torchvision:NAME; {choices('', known)}")
    settings = checked_settings(name, settings, _setting_types(name))
    arguments = {key: value for key, value in settings.items() if key not in _OWN_TYPES}
    names: list[str] = []
    if weights:
        model = models.get_model(name, weights=None, weights_backbone=None, **arguments)
        _load_weights(model, name, weights, path)
    else:
        model, names = _pretrained(name, arguments)
    if settings.keys() & {"anchor_sizes", "aspect_ratios"}:
        owner = getattr(model, "rpn", model)
        owner.anchor_generator = _with_anchors(owner.anchor_generator, settings)
    if weights:
        assumed |= _unsaved_settings(model, name, weights)
    if key is not None:
        assumed["checkpoint_key"] = key
    for layer in normalisations(model):
        layer.eps = (assumed | settings).get("eps", layer.eps)
    return model.eval(), names, {key: v for key, v in assumed.items() if key not in settings}
