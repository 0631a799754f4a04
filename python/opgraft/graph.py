"""Our ONNX nodes, their standard forms, and conversions of whole models."""

from opgraft.api.convert import convert
from opgraft.onnx_model.passes.opset import add_standard_forms_to_proto as add_standard_forms
from opgraft.operators.fixed_nms.record import fixed_nms_model, fixed_nms_node
from opgraft.operators.mask_target.record import mask_target_model, mask_target_node
from opgraft.operators.paste_masks.record import paste_masks_model, paste_masks_node
from opgraft.operators.pyramid_roi_align.record import (
    pyramid_roi_align_model,
    pyramid_roi_align_node,
)
from opgraft.operators.thresholded_relu.record import thresholded_relu_model, thresholded_relu_node

__all__ = [
    "add_standard_forms",
    "convert",
    "fixed_nms_model",
    "fixed_nms_node",
    "mask_target_model",
    "mask_target_node",
    "paste_masks_model",
    "paste_masks_node",
    "pyramid_roi_align_model",
    "pyramid_roi_align_node",
    "thresholded_relu_model",
    "thresholded_relu_node",
]
