"""The families of detectors. A new one is a file here and a line in `FAMILIES`."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from opgraft.detection.models.family import Family
from opgraft.errors import ArgumentError

# A class of models, with its subclasses, and its family. These are names, so that a family and
# its library are imported only for a model that needs them.
FAMILIES = {
    "torchvision.models.detection.generalized_rcnn.GeneralizedRCNN": "rcnn:RCNN",
    "torchvision.models.detection.retinanet.RetinaNet": "retinanet:RetinaNet",
    "torchvision.models.detection.fcos.FCOS": "retinanet:FCOS",
    "torchvision.models.detection.ssd.SSD": "ssd:SSD",
    "opgraft.detection.models.families.detr.Pipeline": "detr:DETR",
}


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
    family: Family = pkgutil.resolve_name(f"{__name__}.{name}")(model)
    return family
