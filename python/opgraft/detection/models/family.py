"""What `Detector` and `export` need to know about a kind of detector."""

import abc
import contextlib
import copy
import pkgutil
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opgraft.detection.models import boxes, preprocessing
from opgraft.errors import ArgumentError
from opgraft.exporter import errors

Outputs = dict[str, Tensor]
_Module = TypeVar("_Module", bound=nn.Module)

# A class of models, with its subclasses, and its family. These are names, so that a family and
# its library are imported only for a model that needs them.
FAMILIES = {
    "torchvision.models.detection.generalized_rcnn.GeneralizedRCNN": "rcnn:RCNN",
    "torchvision.models.detection.retinanet.RetinaNet": "retinanet:RetinaNet",
    "torchvision.models.detection.fcos.FCOS": "retinanet:FCOS",
    "torchvision.models.detection.ssd.SSD": "ssd:SSD",
    "opgraft.detection.models.families.detr.Pipeline": "detr:DETR",
}
WRONG_ANCHORS = (
    "it does not give a score and a box for each of {} anchors, so it may have been trained with "
    "other anchor_sizes or aspect_ratios"
)
_PROBE_SIDE = 256


class Family(abc.ABC):
    """Made from a model, which it refuses with an `ArgumentError` or measures.

    It keeps no layers. Each method gets the model again, or a copy of it, in eval mode.
    `images` are RGB, either uint8 (B, H, W, C) or floats (B, C, H, W): see `to_float`.
    """

    classes: int  # the number of labels, counted from 0
    background = True  # whether label 0 is the background
    channels = 3
    mask_size: int | None = None

    def thresholds(self, model: Any) -> Any:
        """Return what holds `detections_per_img`, and the `score_thresh` that each must exceed."""
        return model

    @abc.abstractmethod
    def detect(self, model: Any, images: Tensor) -> Outputs:
        """Preprocess and detect, with no shape that depends on the data. This is what is traced.

        It returns the outputs of `Detector.forward`, with `masks` as crops.
        """

    @abc.abstractmethod
    def run_original(self, model: Any, images: Tensor, paste: bool) -> list[Outputs]:
        """Run the library's own code, which the exported file is compared with.

        Each image gets its real rows, in falling score, and no `counts`. `paste` asks for masks
        (n, H, W) in place of crops.
        """

    def resized_size(self, model: Any, height: int, width: int) -> tuple[int, int] | None:
        """If the model starts with a plain bilinear resize, return the size that it makes."""
        return None


def family_name(model: Any) -> str | None:
    names = (f"{kind.__module__}.{kind.__qualname__}" for kind in type(model).__mro__)
    return next((FAMILIES[name] for name in names if name in FAMILIES), None)


def family_of(model: Any) -> Family:
    """Check that the model can be followed, and measure it."""
    if (name := family_name(model)) is None:
        hint = "; load the weights into the model first" if isinstance(model, Mapping) else ""
        raise ArgumentError(
            f"{type(model).__name__} is not supported; opgraft takes torchvision's MaskRCNN, "
            f"FasterRCNN, KeypointRCNN, RetinaNet, FCOS and SSD{hint}"
        )
    family: Family = pkgutil.resolve_name(f"{__package__}.families.{name}")(model)
    return family


def is_plain(layer: nn.Module, *kinds: type) -> bool:
    """Say whether the layer does just what one of these classes does."""
    if type(layer) not in kinds:
        return False
    return not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def eval_view(module: _Module) -> _Module:
    """Return the module in eval mode, with the same weights, and leave the original as it is.

    Switching the original and back would let another thread's call update its statistics.
    """
    if not any(layer.training for layer in module.modules()):
        return module
    if isinstance(module, torch.jit.ScriptModule):  # its mode is stored in C++
        return eval_copy(module)
    view = object.__new__(type(module))
    vars(view).update(vars(module))
    children = module._modules.items()
    view._modules = {name: None if child is None else eval_view(child) for name, child in children}
    view.training = False
    if isinstance(own := vars(module).get("forward"), types.MethodType) and own.__self__ is module:
        view.forward = types.MethodType(own.__func__, view)
    return view


def eval_copy(module: _Module) -> _Module:
    try:
        return copy.deepcopy(module).eval()
    except Exception as error:
        raise ArgumentError(
            f"the model cannot be copied ({errors.first_line(error)}); load its state_dict into a "
            "new one, and pass that"
        ) from error


def cannot_follow(part: str, owner: Any, why: str, remedy: str) -> ArgumentError:
    return ArgumentError(f"cannot follow {part} ({type(owner).__name__}): {why}; {remedy}")


def require_unchanged(part: str, owner: Any, usual: type, methods: str) -> None:
    """Refuse a part whose work `Detector` does itself, unless it is torchvision's own."""
    remedy = f"use torchvision's own {usual.__name__}, or do that step outside the model"
    if not isinstance(owner, usual):
        raise cannot_follow(part, owner, "it is not torchvision's", remedy)
    for method in methods.split():
        if getattr(getattr(owner, method), "__func__", None) is not getattr(usual, method):
            raise cannot_follow(part, owner, f"it overrides `{method}()`", remedy)
    if isinstance(owner, nn.Module) and (owner._forward_hooks or owner._forward_pre_hooks):
        raise cannot_follow(part, owner, "it has a hook, which would not run", "remove it")


@contextlib.contextmanager
def probing(model: nn.Module, part: str) -> Iterator[None]:
    """Name this part of the model in any error."""
    try:
        yield
    except Exception as error:
        why = errors.first_line(error).partition(";")[0].removeprefix("ValueError: ")
        remedy = "make it work as torchvision's own does"
        raise cannot_follow(part, model.get_submodule(part), why, remedy) from error


class TorchvisionFamily(Family):
    """The steps that all of torchvision's detectors share: the transform and the backbone."""

    def __init__(self, model: Any) -> None:
        from torchvision.models.detection.transform import GeneralizedRCNNTransform

        self.check_parts(model)
        methods = "forward normalize resize batch_images max_by_axis postprocess"
        require_unchanged("transform", model.transform, GeneralizedRCNNTransform, methods)
        self.channels = len(model.transform.image_mean)
        if self.channels <= 1:  # one mean serves any number of channels
            layers = (layer for layer in model.backbone.modules() if isinstance(layer, nn.Conv2d))
            self.channels = next((layer.in_channels for layer in layers), 1)
        model, sizing = eval_view(model), preprocessing.Sizing.of(model.transform)
        size = sizing.padded(sizing.fixed or (_PROBE_SIDE, _PROBE_SIDE))
        device = next((weight.device for weight in model.parameters()), None)
        with torch.no_grad():
            with probing(model, "backbone"):
                features = _features(model, torch.zeros(1, self.channels, *size, device=device))
            self.measure(model, features, size)

    @abc.abstractmethod
    def check_parts(self, model: Any) -> None:
        """Call `require_unchanged` for each part that `find` replaces."""

    @abc.abstractmethod
    def measure(self, model: Any, features: Outputs, size: tuple[int, int]) -> None:
        """Try the heads on the features of a blank image of this size, and set `classes`."""

    @abc.abstractmethod
    def find(self, model: Any, features: Outputs, size: tuple[int, int], ends: Tensor) -> Outputs:
        """Detect in the resized image. `size` includes its padding, and `ends` does not."""

    def resized_size(self, model: Any, height: int, width: int) -> tuple[int, int]:
        return preprocessing.Sizing.of(model.transform).resized(height, width)

    def detect(self, model: Any, images: Tensor) -> Outputs:
        prepared, ends = preprocessing.prepare(images, model.transform)
        found = self.find(
            model, _features(model, prepared), preprocessing.image_size(prepared), ends
        )
        ratios = boxes.corners(*preprocessing.image_size(images), ends) / ends
        found["boxes"] = found["boxes"] * ratios
        if (points := found.get("keypoints")) is not None:
            found["keypoints"] = torch.cat([points[..., :2] * ratios[:2], points[..., 2:]], -1)
        return found

    def run_original(self, model: Any, images: Tensor, paste: bool) -> list[Outputs]:
        return list(model(list(preprocessing.to_float(images))))


def _features(model: Any, images: Tensor) -> Outputs:
    found = model.backbone(boxes.in_type_of(images, model.backbone))
    return {"0": found} if isinstance(found, Tensor) else dict(found)
