"""Moved to `opgraft.onnx_model.io.loading`."""

from opgraft.onnx_model.io.loading import EXTERNAL_FROM_BYTES as EXTERNAL_FROM_BYTES
from opgraft.onnx_model.io.loading import place_for_original as place_for_original
from opgraft.onnx_model.io.loading import save_model as save_model
