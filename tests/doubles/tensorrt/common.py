"""Enums, callbacks and the plugin registry."""

import enum as _enum
import os as _os
import sys as _sys
from pathlib import Path as _Path

from onnx import TensorProto as _Onnx
from onnx import helper as _helper

from opgraft.operators import records as _records
from tests.doubles import card as _card

DataType = _enum.Enum(
    "DataType",
    {"HALF": _Onnx.FLOAT16, "BF16": _Onnx.BFLOAT16, "FP8": _Onnx.FLOAT8E4M3FN}
    | {name: getattr(_Onnx, name) for name in ("FLOAT", "INT8", "UINT8", "INT32", "INT64", "BOOL")},
)
NetworkDefinitionCreationFlag = _enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
BuilderFlag = _enum.Enum("BuilderFlag", "TF32 VERSION_COMPATIBLE")
ExecutionContextAllocationStrategy = _enum.Enum(
    "ExecutionContextAllocationStrategy", "STATIC USER_MANAGED"
)
PreviewFeature = _enum.Enum("PreviewFeature", "RUNTIME_ACTIVATION_RESIZE_10_10")
HardwareCompatibilityLevel = _enum.Enum("HardwareCompatibilityLevel", "NONE AMPERE_PLUS")
LayerType = _enum.Enum("LayerType", "PLUGIN_V3 IDENTITY")
LayerInformationFormat = _enum.Enum("LayerInformationFormat", "JSON")
ProfilingVerbosity = _enum.Enum("ProfilingVerbosity", "LAYER_NAMES_ONLY DETAILED")
MemoryPoolType = _enum.Enum("MemoryPoolType", "WORKSPACE")
TensorFormat = _enum.Enum("TensorFormat", "LINEAR")
TensorIOMode = _enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = _enum.Enum("TensorLocation", "DEVICE HOST")


class ILogger:
    Severity = _enum.Enum("Severity", "INTERNAL_ERROR ERROR WARNING")


class Logger(ILogger):
    def log(self, severity, msg):
        print(msg, file=_sys.stderr)


def nptype(trt_type):
    return _helper.tensor_dtype_to_np_dtype(trt_type.value).type


class IProgressMonitor:
    pass


class IProfiler:
    def report_layer_time(self, layer_name: str, ms):
        raise NotImplementedError


class IOutputAllocator:
    pass


class Dims(_card.Strict):
    def __init__(self, extents):
        self._extents = extents

    def __len__(self):
        return -1 if self._extents is None else len(self._extents)

    def __getitem__(self, axis):
        return self._extents[axis]


class IPluginRegistry(_card.Strict):
    def __init__(self):
        self._creators, self._loaded = set(), []

    def load_library(self, plugin_path):
        """A library named libNAME.so holds the plugin NAME."""
        plugin_path = _os.fsdecode(plugin_path)
        stem = _Path(plugin_path).stem.removeprefix("lib")
        names = set(_records()) if stem.startswith("opgraft") else {stem}
        if names & self._creators:
            return None
        self._creators |= names
        self._loaded.append(plugin_path)
        return object()

    def get_creator(self, name, version, namespace):
        return object() if name in self._creators else None


def get_plugin_registry():
    return _card.current.__dict__.setdefault("registry", IPluginRegistry())


def init_libnvinfer_plugins(logger, namespace):
    return True


def _version():
    return _sys.modules["tests.doubles.tensorrt"].__version__


def _fail(logger, message, result=None):
    logger.log(ILogger.Severity.ERROR, message)
    return result
