"""Moved to `opgraft.onnx_model.analysis.precisions`."""

from opgraft.onnx_model.analysis.precisions import HALVES as HALVES
from opgraft.onnx_model.analysis.precisions import TYPE_ATTRIBUTES as TYPE_ATTRIBUTES
from opgraft.onnx_model.analysis.precisions import has_bfloat16 as has_bfloat16
from opgraft.onnx_model.analysis.precisions import has_halves as has_halves
from opgraft.onnx_model.analysis.precisions import widened as widened
