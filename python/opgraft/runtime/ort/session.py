"""Opens an ONNX Runtime session on the provider that was asked for, or says why it cannot."""

import contextlib
import importlib
import io
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from opgraft import _native
from opgraft.errors import ArgumentError, DependencyError, OpgraftError, OpgraftWarning
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import custom_nodes
from opgraft.onnx_model.analysis.precisions import precision
from opgraft.onnx_model.io import external_data
from opgraft.onnx_model.io.loading import Source, inline_functions
from opgraft.onnx_model.metadata import conversion, detector
from opgraft.onnx_model.passes import rewrites
from opgraft.operators import records
from opgraft.operators.base import nodes
from opgraft.runtime import processes
from opgraft.runtime.cuda.driver import Stream, cannot_capture
from opgraft.runtime.ort import winograd
from opgraft.support import gpu, plugin_libraries
from opgraft.support.libraries import import_ort, ort_library, tensorrt_library

_NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)|Op with name .* type \((\w+)")


def refusal(serialized: bytes, name: str, error: Exception) -> OpgraftError | None:
    """Return None if the `error` of loading the model has another cause."""
    missing = _NO_KERNEL.search(str(error))
    if not missing or precision(onnx.ModelProto.FromString(serialized)) != "bf16":
        return None
    return OpgraftError(
        f"{name} computes in bfloat16, and ONNX Runtime's CPU provider has no bfloat16 kernel for "
        f"its {missing[1] or missing[2]} nodes. For a GPU, use the engine that `opgraft build` "
        "makes. On the CPU, run the float32 model; `opgraft verify` checks this one by simulation"
    )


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


PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
NOTES_THAT_CHOOSE_KERNELS = conversion.CALIBRATION_KEY, detector.KEY


def explain(error: Exception, doing: str) -> OpgraftError:
    """Keep the part of ONNX Runtime's message that is about the model."""
    # A message that quotes a path which is not UTF-8 arrives as an error about that.
    said = os.fsdecode(error.object) if isinstance(error, UnicodeDecodeError) else str(error)
    text = " ".join(said.split())
    if ours := re.search(rf"opgraft ({'|'.join([*records(), winograd.OP_TYPE])}): .*", text):
        return ArgumentError(ours[0].removeprefix("opgraft "))
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    if newest := re.search(r"Opset (\d+) is under development.*till opset (\d+)", text):
        return OpgraftError(
            f"the model has opset {newest[1]}, and this ONNX Runtime runs none past {newest[2]}; "
            f"upgrade it, or export the model with --opset {newest[2]}"
        )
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


def _default_threads() -> int:
    """Left to itself, ONNX Runtime pins a thread to each core of the machine, allowed or not."""
    allowed = len(os.sched_getaffinity(0))
    return 0 if allowed == os.cpu_count() else allowed


class Recipe:
    """All that opens a session, in this process or another. Making one rewrites the model.

    `configure` has the last word on the `SessionOptions`.
    """

    # For a model that was pickled before these existed.
    _libraries: tuple[Path, ...] = ()
    _configure: Callable[[Any], None] | None = None

    def __init__(
        self,
        source: Source,
        device: str,
        threads: int | None,
        kernels: bool,
        optimize: bool = True,
        *,
        cuda_graph: bool = False,
        arena: bool = True,
        exact_int8: bool = False,
        configure: Callable[[Any], None] | None = None,
    ) -> None:
        self._libraries, model = plugin_libraries.ort_libraries(), source.model
        if self._libraries and not kernels:
            # They are still needed for the nodes that have no function.
            model = inline_functions(model)
        self.name, self.device, self.cuda_graph = source.name, device, cuda_graph
        self._threads, self._optimize, self._arena = threads, optimize, arena
        calibrated = any(entry.key == conversion.CALIBRATION_KEY for entry in model.metadata_props)
        self._exact_int8, self._configure = exact_int8 or calibrated, configure
        self._kernels = kernels and bool(nodes.custom_nodes(model))
        self.open_ranks: tuple[str, ...] = ()  # inputs whose rank `open` must be told
        for value in tensors.any_rank_values(model):
            value.type.tensor_type.ClearField("shape")
        if device == "tensorrt":
            self.open_ranks = tuple(
                s.name for s in tensors.input_specs(model) if s.is_plain and s.shape is None
            )
            if self._kernels:
                provider_options(needs_plugins=True)
                use_plugins(model)
        if device == "cuda" and self._kernels and not _native.CUDA_VERSION:
            warnings.warn(
                "opgraft was built without its CUDA kernels, so its nodes run on the CPU; put nvcc "
                "on PATH and reinstall it",
                OpgraftWarning,
                stacklevel=2,
            )
        chosen = winograd.convolutions(model) if device == "cpu" and kernels and optimize else {}
        self.by_winograd = [nodes.label(model.graph.node[place]) for place in chosen]
        self._kernels = self._kernels or bool(chosen)
        self._stamps = processes.stamp([*(data := source.data_files()), *self._libraries])
        following = external_data.links_followed(model, source.path)
        with following if data else contextlib.nullcontext() as self._folder:
            model = winograd.substituted(model, chosen) if chosen else model
            self._serialized = model.SerializeToString()

    def _providers(self, stream: int | None) -> list[tuple[str, dict[str, str]]]:
        """List the providers in order of preference."""
        providers: list[tuple[str, dict[str, str]]] = [(PROVIDERS["cpu"], {})]
        if self.device != "cpu":
            providers.insert(0, (PROVIDERS["cuda"], {}))
        if self.device == "tensorrt":
            providers.insert(0, (PROVIDERS["tensorrt"], provider_options(self._kernels)))
        if self.device == "cuda" and stream:
            providers[0][1].update(
                user_compute_stream=str(stream), enable_cuda_graph=str(int(self.cuda_graph))
            )
        return providers

    def _options(self, ort: Any) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = plugin_libraries.FATAL_ONLY  # errors arrive as exceptions too
        options.intra_op_num_threads = self._threads or _default_threads()
        options.enable_cpu_mem_arena = options.enable_mem_pattern = self._arena
        if self._exact_int8:
            options.add_session_config_entry("session.x64quantprecision", "1")
        if not self._optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Paths go as bytes, since they need not be UTF-8.
        if self._folder:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", os.fsencode(self._folder)
            )
        if self._kernels and self.device != "tensorrt":
            options.register_custom_ops_library(os.fsencode(ort_library()))
        for library in self._libraries:
            plugin_libraries.register(options, library)
        if self._configure:
            self._configure(options)
        return options

    def open(self, stream: int | None = None, ranks: Sequence[int] = ()) -> Any:
        ort, serialized, providers = import_ort(), self._serialized, self._providers(stream)
        processes.check_unchanged(self._stamps)
        if ranks:
            named = dict(zip(self.open_ranks, ranks, strict=True))
            serialized = with_ranks(serialized, named)
        if self.device != "cpu":
            # Finds CUDA and cuDNN where pip put them. The check below reports what it misses.
            with contextlib.redirect_stdout(io.StringIO()):
                ort.preload_dlls()
        if self.device == "tensorrt":
            preload()
        try:
            session = ort.InferenceSession(
                serialized, self._options(ort), providers, enable_fallback=False
            )
        except OpgraftError:
            raise
        except Exception as error:
            raise self._explain(error) from error
        if session.get_providers()[0] != PROVIDERS[self.device]:
            raise DependencyError(
                f"{PROVIDERS[self.device]} did not start, usually because a CUDA, cuDNN or "
                "TensorRT library is missing; `opgraft doctor` says which, and device='cpu' needs "
                "none"
            )
        session.disable_fallback()
        return session

    def _explain(self, error: Exception) -> OpgraftError:
        if self.cuda_graph and "graph capture" in str(error):
            return cannot_capture("ONNX Runtime runs some of its nodes on the CPU")
        if "escapes model directory" in str(error):
            return external_data.outside(self.name)
        if "Domain already set" in str(error):
            names = ", ".join(library.name for library in self._libraries)
            return ArgumentError(
                f"two of the libraries ({names}) have operators in one domain, which ONNX Runtime "
                "does not allow; pass one of them, or link their kernels into one library"
            )
        if missing := explain_missing_plugin(error):
            return missing
        if plugin_libraries.UNREGISTERED in str(error):
            with plugin_libraries.using_plugins(self._libraries):
                missing = custom_nodes.unimplemented(onnx.ModelProto.FromString(self._serialized))
        elif self.device == "cpu":
            missing = refusal(self._serialized, self.name, error)
        return missing or explain(error, f"to load {self.name}")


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
    recipe = Recipe(source, device, threads, kernels, optimize, cuda_graph=cuda_graph, arena=arena)
    return recipe.open(stream)


class Sessions:
    """A model's session. Where the provider needs the inputs' ranks, one for each set of those."""

    def __init__(self, recipe: Recipe, stream: Stream | None = None) -> None:
        self._recipe, self._stream = recipe, stream
        self._by_ranks: dict[tuple[int, ...], Any] = {}
        processes.watch(self)
        self.only = None if recipe.open_ranks else self._open(())

    def _open(self, ranks: tuple[int, ...]) -> Any:
        session = self._recipe.open(self._stream.handle if self._stream else None, ranks)
        session.stream_in_use = self._stream  # which must outlive it
        return session

    def for_inputs(self, inputs: Mapping[str, Any]) -> Any:
        if self.only:
            return self.only
        ranks = tuple(len(inputs[name].shape) for name in self._recipe.open_ranks)
        return self._by_ranks.get(ranks) or self._by_ranks.setdefault(ranks, self._open(ranks))

    def after_fork(self) -> None:
        processes.never_destroy(self)
