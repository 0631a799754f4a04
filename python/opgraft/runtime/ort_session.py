"""Opens an ONNX Runtime session on the provider that was asked for, or says why it cannot."""

import contextlib
import io
import re
import warnings
from typing import Any

from opgraft import _native, gpu
from opgraft.errors import ArgumentError, DependencyError, OpgraftError, OpgraftWarning, require
from opgraft.graph import nodes, rewrites, tensors
from opgraft.graph.storage import Source
from opgraft.libraries import ort_library, tensorrt_library
from opgraft.operators import records
from opgraft.runtime.driver import cannot_capture

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
# The TensorRT that onnxruntime-gpu links, and the domain in which it offers plugins.
PROVIDER_TENSORRT_MAJOR = 10
_PLUGIN_DOMAIN = "trt.plugins"
_FATAL_ONLY = 4


def import_ort() -> Any:
    return require(
        "onnxruntime",
        'install it with `pip install ".[cpu]"` or `pip install ".[gpu]"` in the opgraft folder',
    )


def explain(error: Exception, doing: str) -> OpgraftError:
    """Keep the part of ONNX Runtime's message that is about the model."""
    text = " ".join(str(error).split())
    if ours := re.search(rf"opgraft ({'|'.join(records())}): .*", text):
        return ArgumentError(ours[0].removeprefix("opgraft "))
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    if "Failed to allocate memory" in text or "bad_alloc" in text:
        return OpgraftError(f"ONNX Runtime ran out of memory {doing}; use smaller inputs")
    return OpgraftError(f"ONNX Runtime failed {doing}: {text[:800]}")


def choose_device(device: str) -> str:
    ort = import_ort()
    available = ort.get_available_providers()
    if device == "auto":
        return "cuda" if PROVIDERS["cuda"] in available and gpu.driver().gpus else "cpu"
    if PROVIDERS[device] not in available:
        raise DependencyError(
            f"device {device!r} needs {PROVIDERS[device]}, which this ONNX Runtime lacks; run "
            "`pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
        )
    if device != "cpu" and not gpu.driver().gpus:
        raise OpgraftError(
            f"device {device!r} needs a GPU, and {gpu.driver().problem}; {gpu.NO_GPU_REMEDY}"
        )
    return device


def _providers(source: Source, device: str, kernels: bool) -> list[tuple[str, dict[str, str]]]:
    """List the providers in order of preference, and rewrite the model for the first."""
    providers: list[tuple[str, dict[str, str]]] = [(PROVIDERS["cpu"], {})]
    if device != "cpu":
        providers.insert(0, (PROVIDERS["cuda"], {}))
    if device == "cuda" and kernels and not _native.CUDA_VERSION:
        warnings.warn(
            "opgraft was built without its CUDA kernels, so its nodes run on the CPU; put nvcc on "
            "PATH and reinstall it",
            OpgraftWarning,
            stacklevel=2,
        )
    if device == "tensorrt":
        options = {}
        if kernels:
            options["trt_extra_plugin_lib_paths"] = tensorrt_library(
                PROVIDER_TENSORRT_MAJOR, autoload=True
            )
            rewrites.prepare_for_plugins(source.model)
            rewrites.move_to_domain(source.model, _PLUGIN_DOMAIN)
        providers.insert(0, (PROVIDERS["tensorrt"], options))
    return providers


def open_session(
    source: Source,
    device: str,
    threads: int | None,
    kernels: bool,
    optimize: bool = True,
    *,
    stream: int | None = None,
    cuda_graph: bool = False,
    arena: bool = True,
) -> Any:
    """Open a session on the model, which this rewrites. Without `kernels`, the functions run."""
    ort, model = import_ort(), source.model
    kernels = kernels and bool(nodes.custom_nodes(model))
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # errors arrive as exceptions too
    options.intra_op_num_threads = threads or 0
    options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if source.path:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path",
            str(source.path.absolute().parent),
        )
    for value in tensors.any_rank_values(model):
        value.type.tensor_type.ClearField("shape")
    providers = _providers(source, device, kernels)
    if device == "cuda" and stream:
        providers[0][1].update(
            user_compute_stream=str(stream), enable_cuda_graph=str(int(cuda_graph))
        )
    if device != "cpu":
        # Finds CUDA and cuDNN where pip put them. The check below reports what it misses.
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
    try:
        if kernels and device != "tensorrt":
            options.register_custom_ops_library(ort_library())
        session = ort.InferenceSession(
            model.SerializeToString(), options, providers, enable_fallback=False
        )
    except Exception as error:
        if cuda_graph and "graph capture" in str(error):
            raise cannot_capture("ONNX Runtime runs some of its nodes on the CPU") from error
        raise explain(error, f"to load {source.name}") from error
    if session.get_providers()[0] != PROVIDERS[device]:
        raise DependencyError(
            f"{PROVIDERS[device]} did not start, usually because a CUDA, cuDNN or TensorRT library "
            "is missing; `opgraft doctor` says which, and device='cpu' needs none"
        )
    session.disable_fallback()
    return session
