"""What we are measured against, and the plain sessions that run both sides."""

import ctypes
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import opgraft
from opgraft import _native
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.nodes import make_model, tensor
from opgraft.runtime.ort.session import PROVIDERS

_LINE_BYTES = 64
_LEVEL_FLAGS = {"avx512": ["-mavx512f"], "avx2": ["-mavx2"]}


def session(model: onnx.ModelProto, threads: int, device: str = "cpu") -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(opgraft.ort_library())
    return onnxruntime.InferenceSession(model.SerializeToString(), options, [PROVIDERS[device]])


def file_session(path: Path, threads: int, profile: Path | None = None, device: str = "cpu") -> Any:
    """A session as a user would open it, with our library."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.register_custom_ops_library(opgraft.ort_library())
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return onnxruntime.InferenceSession(path, options, [PROVIDERS[device]])


def openvino(path: Path, feed: dict[str, Array], threads: int) -> Any:
    """Compile a file for the shapes of `feed`. On some CPUs the default would be bfloat16."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in feed.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    return core.compile_model(model, "CPU", settings)


def onnx_thresholded_relu() -> onnx.ModelProto:
    node = onnx.helper.make_node("ThresholdedRelu", ["x"], ["y"])
    return make_model([node], [tensor("x", "float32", ["n"])], [tensor("y", "float32", ["n"])])


def aligned_floats(shape: Sequence[int]) -> Array:
    size = math.prod(shape) * 4
    memory = np.zeros(size + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + size].view(np.float32).reshape(shape)


def streaming_fill(outputs: Sequence[Array], threads: int) -> Callable[[], object]:
    """Compile streaming_fill.cpp for the vector width that our kernels use."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fill.so")
        flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-fopenmp", "-shared", "-fPIC"]
        flags += _LEVEL_FLAGS.get(_native.cpu_level(), [])
        source = Path(__file__).with_name("streaming_fill.cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", path], check=True)
        fill = ctypes.CDLL(str(path)).streaming_fill
    fill.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    return lambda: fill(*(out.ctypes.data for out in outputs), outputs[0].size, threads)


def plugin_caller() -> Callable[..., int]:
    """Compile plugin_caller.cpp against the shipped plugin library."""
    if not _native.TENSORRT_HEADERS_VERSION:
        raise ImportError("the TensorRT plugins were not built")
    library = Path(opgraft.tensorrt_library(int(_native.TENSORRT_HEADERS_VERSION.split(".")[0])))
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "caller.so"), Path(__file__).with_name("plugin_caller.cpp")
        flags = ["-shared", "-Xcompiler=-fPIC,-Wall,-Wextra,-Werror", f"-L{library.parent}"]
        flags += [f"-l:{library.name}", f"-Xlinker=-rpath,{library.parent}"]
        flags += ["-isystem", os.environ.get("TENSORRT_INCLUDE_DIR", "/usr/local/include")]
        subprocess.run(["nvcc", source, *flags, "-o", path], check=True)
        enqueue = ctypes.CDLL(str(path)).enqueue_mask_target
    enqueue.argtypes = [ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p]
    return enqueue


def project_batch(
    project: Callable[..., Any], inputs: dict[str, Array], device: str = "cpu"
) -> Callable[[], list[Any]]:
    """Call a `project_masks_on_boxes` image by image, as Mask R-CNN's loss does."""
    import torch

    tensors = (torch.from_numpy(inputs[n]).to(device) for n in ("gt_masks", "rois", "matches"))
    images = list(zip(*tensors, strict=True))
    return lambda: [project(*image, 28) for image in images]


def between_pointwise_steps(threshold: Callable[..., Any]) -> Callable[[Any], Any]:
    """A compiled function that takes one pass over its tensor if `threshold` fuses."""
    import torch

    return torch.compile(lambda x: threshold(x * 2 + 1, 1.0, 0.0) * 0.5, fullgraph=True)
