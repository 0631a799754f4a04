"""Moved to `opgraft.onnx_model.metadata.versioned`."""

from opgraft.onnx_model.metadata.versioned import CALIBRATION_KEY as CALIBRATION_KEY
from opgraft.onnx_model.metadata.versioned import SOURCE_KEY as SOURCE_KEY
from opgraft.onnx_model.metadata.versioned import CalibrationNote as CalibrationNote
from opgraft.onnx_model.metadata.versioned import describe_origin as describe_origin
from opgraft.onnx_model.metadata.versioned import read_origin as read_origin
