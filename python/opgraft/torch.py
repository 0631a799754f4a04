"""The operators for PyTorch, on the CPU and CUDA kernels."""

# ruff: noqa: E402
import importlib

from opgraft.errors import install_extra, require

require("torch", install_extra("torch"))

from opgraft.detection.export.by_name import load_detector
from opgraft.detection.models.detector import Detector
from opgraft.exporter.custom_ops.other_exporters import add_standard_forms, legacy_translations
from opgraft.exporter.translation import translations
from opgraft.operators import FOLDERS
from opgraft.operators.fixed_nms.torch import fixed_nms
from opgraft.operators.mask_target.torch import MaskTarget, mask_target, project_masks_on_boxes
from opgraft.operators.paste_masks.torch import paste_masks
from opgraft.operators.pyramid_roi_align.torch import pyramid_roi_align
from opgraft.operators.thresholded_relu.torch import ThresholdedRelu, thresholded_relu

__all__ = [
    "Detector",
    "MaskTarget",
    "ThresholdedRelu",
    "add_standard_forms",
    "fixed_nms",
    "legacy_translations",
    "load_detector",
    "mask_target",
    "paste_masks",
    "project_masks_on_boxes",
    "pyramid_roi_align",
    "thresholded_relu",
    "translations",
]

# This registers `torch.ops.opgraft.*`, which a saved program needs before it loads.
for _folder in FOLDERS.values():
    importlib.import_module(f"opgraft.operators.{_folder}.torch")
