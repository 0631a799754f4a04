"""What ONNX Runtime's TensorRT provider needs beyond the others."""

import contextlib
import importlib
from collections.abc import Mapping

import onnx

from opgraft.errors import DependencyError, OpgraftError
from opgraft.graph import rewrites
from opgraft.libraries import tensorrt_library
from opgraft.operators import records

# The TensorRT that onnxruntime-gpu links, and the domain in which it offers plugins.
PROVIDER_TENSORRT_MAJOR = 10
_PLUGIN_DOMAIN = "trt.plugins"


def preload() -> None:
    """Open a TensorRT that pip installed. The provider looks only on the system's search path."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_libs")


def use_plugins(model: onnx.ModelProto) -> None:
    rewrites.prepare_for_plugins(model)
    rewrites.move_to_domain(model, _PLUGIN_DOMAIN)


def provider_options(needs_plugins: bool) -> dict[str, str]:
    """Name our plugins for every model, since the provider lists plugins once in a process."""
    try:
        library = tensorrt_library(PROVIDER_TENSORRT_MAJOR, autoload=True)
    except DependencyError:
        if needs_plugins:
            raise
        return {}
    return {"trt_extra_plugin_lib_paths": library}


def with_ranks(serialized: bytes, ranks: Mapping[str, int]) -> bytes:
    """Give inputs of any rank one rank, since NVIDIA's parser takes them for scalars."""
    model = onnx.ModelProto.FromString(serialized)
    for value in model.graph.input:
        if value.name in ranks:
            dimensions = [onnx.TensorShapeProto.Dimension()] * ranks[value.name]
            value.type.tensor_type.shape.CopyFrom(onnx.TensorShapeProto(dim=dimensions))
    return bytes(model.SerializeToString())


def explain_missing_plugin(error: Exception) -> OpgraftError | None:
    if not any(f"{_PLUGIN_DOMAIN}:{op_type}" in str(error) for op_type in records()):
        return None
    return OpgraftError(
        "the TensorRT provider lacks opgraft's plugins. It lists plugins once in a process, for "
        "its first session; load this model before you open a session of your own on that "
        "provider, or give that one trt_extra_plugin_lib_paths=opgraft.tensorrt_library("
        f"{PROVIDER_TENSORRT_MAJOR}, autoload=True). `opgraft doctor` checks the library itself"
    )
