"""Opens an ONNX Runtime session on the provider that was asked for, or says why it cannot."""

import contextlib
import hashlib
import importlib
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opgraft import _native, errors
from opgraft.engine import profiles
from opgraft.errors import ArgumentError, DependencyError, OpgraftError, warn
from opgraft.onnx_model import custom_nodes, tensors
from opgraft.onnx_model.analysis.precisions import precision
from opgraft.onnx_model.io import external_data, serde, storage
from opgraft.onnx_model.metadata import detector, versioned
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.passes import rewrites
from opgraft.onnx_model.passes.cpu import KERNELS, optimize_for_cpu, undo_cpu_passes
from opgraft.operators import records
from opgraft.operators.base import nodes
from opgraft.runtime import interruption
from opgraft.runtime.cuda.driver import Stream, cannot_capture
from opgraft.support import files, gpu, libraries
from opgraft.support.libraries import import_ort, ort_library, reinstall_advice, tensorrt_library

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}

# The TensorRT that onnxruntime-gpu links, and the domain in which it offers plugins.
PROVIDER_TENSORRT_MAJOR = 10
_PLUGIN_DOMAIN = "trt.plugins"
# A run would use the wrong stream or GPU if the caller changed these.
_RESERVED_OPTIONS = {"device_id", "enable_cuda_graph", "user_compute_stream"}
_NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)|Op with name .* type \((\w+)")

InputShapes = Mapping[str, tuple[int | str | None, ...]]


def explain(error: Exception, loading_of: str | None = None) -> OpgraftError:
    """Keep the part of ONNX Runtime's message that is about the model."""
    # A message that quotes a path which is not UTF-8 arrives as an error about that.
    said = os.fsdecode(error.object) if isinstance(error, UnicodeDecodeError) else str(error)
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(said.split()))
    if ours := re.search(rf"opgraft ({'|'.join(records())}): .*", text):
        return ArgumentError(ours[0].removeprefix("opgraft "))
    if newest := re.search(r"Opset (\d+) is under development.*till opset (\d+)", text):
        return OpgraftError(
            f"the model has opset {newest[1]}, and this ONNX Runtime runs none past {newest[2]}; "
            f"upgrade it, or export the model with `opset={newest[2]}`"
        )
    kind: type[OpgraftError] = OpgraftError if loading_of else errors.RunError
    if loading_of and "NOT_IMPLEMENTED" in said:
        kind = errors.MissingKernelError
    doing = f"to load {loading_of}" if loading_of else "to run the model"
    if "Failed to allocate memory" in text or "bad_alloc" in text:
        return kind(f"ONNX Runtime ran out of memory {doing}; use smaller inputs")
    return kind(f"ONNX Runtime failed {doing}: {text[:800]}")


def choose_device(device: str) -> str:
    available = import_ort().get_available_providers()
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


def preload() -> None:
    """Open a TensorRT that pip installed. The provider looks only on the system's search path."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_libs")


@contextlib.contextmanager
def parse(serialized: bytes, path: files.PathLike | None) -> Iterator[ir.Model]:
    """Read a model back from its bytes. Its external weights lie beside `path`."""
    model = serde.from_proto(onnx.load_from_string(serialized), Path(path) if path else None)
    try:
        yield model
    finally:
        serde.release_weights(model)


@dataclass(frozen=True)
class SessionConfig:
    device: str
    threads: int | None = None
    kernels: bool = True  # if false, the standard forms run
    optimize: bool = True
    cuda_graph: bool = False
    arena: bool = True
    exact_int8: bool = False
    provider_options: Mapping[str, str] = field(default_factory=dict)
    configure: Callable[[Any], None] | None = None  # changes the `SessionOptions` last


class SessionFactory:
    """Holds a model as it was given, and opens sessions on it."""

    def __init__(self, model: ir.Model, config: SessionConfig) -> None:
        self.config, self.name = config, storage.name_of(model)
        self.libraries = libraries.ort_libraries()
        self.stamps = files.stamps([*external_data.data_files(model), *self.libraries])
        self.serialized, self._folder = serde.to_bytes(model)
        self.path = self._folder and self._folder / Path(self.name).name
        self.cpu_nodes: dict[str, str] = {}  # our kernel for each convolution that has one
        self._is_calibrated = versioned.CALIBRATION_KEY in model.metadata_props
        outputs = [spec.name for spec in tensors.output_specs(model)]
        self.detections = detector.read_detections(model.metadata_props, outputs)
        dynamic = [spec for spec in tensors.input_specs(model) if spec.is_plain and spec.is_dynamic]
        if self.detections and (config.cuda_graph or config.device == "tensorrt"):
            self.shape_dependent = dynamic
        else:
            any_rank = [spec for spec in dynamic if spec.shape is None]
            self.shape_dependent = any_rank if config.device == "tensorrt" else []
        if reserved := _RESERVED_OPTIONS.intersection(config.provider_options):
            raise ArgumentError(
                f"opgraft sets {min(reserved)!r} itself; leave it out of `provider_options`, and "
                "use `cuda_graph`, `stream` or CUDA_VISIBLE_DEVICES"
            )
        if config.device == "cpu" and config.provider_options:
            warn("the model runs on the CPU, so `provider_options` are not used")
        if config.device == "tensorrt" and config.kernels and nodes.custom_nodes(model):
            tensorrt_library(PROVIDER_TENSORRT_MAJOR, autoload=True)  # raises if it is missing

    def fixed_shapes(self, inputs: Mapping[str, Any]) -> InputShapes:
        """Return what a session for these inputs must know of their shapes."""
        shapes: dict[str, tuple[int | str | None, ...]] = {}
        for spec in self.shape_dependent:
            shape = tuple(inputs[spec.name].shape)
            if self.config.cuda_graph:
                # ONNX Runtime then folds all arithmetic on sizes, which it would do on the CPU.
                shapes[spec.name] = shape
            elif spec.shape is None:
                # NVIDIA's parser takes an input of unknown rank for a scalar.
                shapes[spec.name] = (None,) * len(shape)
            else:
                shapes[spec.name] = (shape[0], *spec.shape[1:])  # a profile for this batch
        return shapes

    def _rewritten(self, given: ir.Model, shapes: InputShapes) -> ir.Model:
        """Return the graph for the session: a changed copy, or else `given` itself."""
        config, model = self.config, given
        if self.libraries and not config.kernels:
            # The libraries are still needed for the nodes that have no function.
            model = storage.inline_functions(model)
        if config.device == "cpu" and config.kernels and config.optimize:
            if optimize_for_cpu(faster := serde.copy(model), with_forms=False):
                model = faster
            ours = (node for node in nodes.custom_nodes(model) if node.op_type in KERNELS)
            self.cpu_nodes = {nodes.label(node): KERNELS[node.op_type] for node in ours}
        if config.device == "cpu":
            return model
        model = serde.copy(model)
        undo_cpu_passes(model)
        for value in model.graph.inputs:
            if value.name and value.name in shapes:
                value.shape, value.doc_string = ir.Shape(shapes[value.name]), None
        if config.device == "tensorrt" and config.kernels and nodes.custom_nodes(model):
            rewrites.prepare_for_plugins(model)
            rewrites.move_to_domain(model, _PLUGIN_DOMAIN)
        return model

    def _tensorrt_options(self, model: ir.Model, serialized: bytes) -> dict[str, str]:
        options = {}
        # The provider lists plugins once in a process, so ours are named for every model.
        with contextlib.suppress(DependencyError):
            library = tensorrt_library(PROVIDER_TENSORRT_MAJOR, autoload=True)
            options["trt_extra_plugin_lib_paths"] = library
        # Without a profile, the provider builds its engine again for each larger image.
        profile = profiles.default_profile(model, self.detections, read_limits(model, self.name))
        specs = tensors.input_specs(model)
        if profile and all(spec.name in profile for spec in specs if spec.is_dynamic):
            for index, end in enumerate(("min", "opt", "max")):
                entries = (f"{name}:{profiles.shape_text(r[index])}" for name, r in profile.items())
                options[f"trt_profile_{end}_shapes"] = ",".join(entries)
        # The provider's own cache key leaves out the weights, so each model gets its own folder.
        key = hashlib.sha256(serialized)
        key.update(ascii((self.stamps, options, self.config.provider_options)).encode())
        if folder := files.cache_folder("tensorrt-provider", key.hexdigest()):
            options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}
        return options

    def _providers(
        self, model: ir.Model, serialized: bytes, stream: Stream | None
    ) -> list[tuple[str, dict[str, str]]]:
        """List the providers in order of preference."""
        config, options = self.config, {"cpu": dict[str, str]()}
        if config.device == "cpu":
            return [(PROVIDERS["cpu"], {})]
        # Tensor cores work on channels last. Otherwise cuDNN transposes around each convolution.
        options["cuda"] = {"prefer_nhwc": "1"} if precision(model) == "fp16" else {}
        if config.device == "tensorrt":
            options["tensorrt"] = self._tensorrt_options(model, serialized)
        elif stream:
            options["cuda"]["user_compute_stream"] = str(stream.handle)
            options["cuda"]["enable_cuda_graph"] = str(int(config.cuda_graph))
        options[config.device].update(config.provider_options)
        return [(PROVIDERS[device], chosen) for device, chosen in reversed(options.items())]

    def _session_options(self, model: ir.Model, folder: Path | None) -> Any:
        ort, config = import_ort(), self.config
        options = ort.SessionOptions()
        options.log_severity_level = libraries.FATAL_ONLY  # errors arrive as exceptions too
        # By default, ONNX Runtime pins a thread to each core, even one that we may not use.
        allowed = len(os.sched_getaffinity(0))
        default_threads = 0 if allowed == os.cpu_count() else allowed
        options.intra_op_num_threads = config.threads or default_threads
        options.enable_cpu_mem_arena = options.enable_mem_pattern = config.arena
        if config.exact_int8 or self._is_calibrated:
            options.add_session_config_entry("session.x64quantprecision", "1")
        if not config.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Paths go as bytes, since they need not be UTF-8.
        if folder:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", os.fsencode(folder)
            )
        if config.kernels and nodes.custom_nodes(model):
            options.register_custom_ops_library(os.fsencode(ort_library()))
        for library in self.libraries:
            libraries.register(options, library)
        if config.configure:
            config.configure(options)
        return options

    def open(self, stream: Stream | None, shapes: InputShapes, given: ir.Model | None) -> Any:
        """Pass the model as `given` if it is at hand, which saves parsing it again."""
        files.check_unchanged(self.stamps)
        ort, device = import_ort(), self.config.device
        with contextlib.ExitStack() as stack:
            given = given or stack.enter_context(parse(self.serialized, self.path))
            serialized, folder = self.serialized, self._folder
            if (model := self._rewritten(given, shapes)) is not given:
                stack.callback(serde.release_weights, model)
                serialized, folder = serde.to_bytes(model)
            if device != "cpu":
                # Finds CUDA and cuDNN where pip put them. The check below reports what it misses.
                with contextlib.redirect_stdout(io.StringIO()):
                    ort.preload_dlls()
            if device == "tensorrt":
                preload()
            options = self._session_options(model, folder)
            chosen = self._providers(model, serialized, stream)
            try:
                session = ort.InferenceSession(serialized, options, chosen, enable_fallback=False)
            except Exception as error:
                raise self._explain(model, error) from error
        if session.get_providers()[0] != PROVIDERS[device]:
            raise DependencyError(
                f"{PROVIDERS[device]} did not start, usually because a CUDA, cuDNN or TensorRT "
                'library is missing; `opgraft doctor` says which, and `device="cpu"` needs none'
            )
        session.disable_fallback()
        session.stream_in_use = stream  # which must outlive it
        return session

    def _explain(self, model: ir.Model, error: Exception) -> OpgraftError:
        text = str(error)
        if self.config.cuda_graph and "graph capture" in text:
            return cannot_capture("ONNX Runtime runs some of its nodes on the CPU")
        if "Domain already set" in text:
            names = ", ".join(library.name for library in self.libraries)
            return ArgumentError(
                f"two of the libraries ({names}) have operators in one domain, which ONNX Runtime "
                "does not allow; pass one of them, or link their kernels into one library"
            )
        if any(f"{_PLUGIN_DOMAIN}:{op_type}" in text for op_type in records()):
            return OpgraftError(
                "the TensorRT provider lacks opgraft's plugins, because it lists plugins only for "
                "the first session of a process; load this model before you open a session of "
                "your own, or give that one trt_extra_plugin_lib_paths=opgraft.tensorrt_library("
                f"{PROVIDER_TENSORRT_MAJOR}, autoload=True). `opgraft doctor` checks the library"
            )
        if libraries.UNREGISTERED in text:
            with libraries.using_plugins(self.libraries):
                return custom_nodes.unimplemented(model) or explain(error, self.name)
        missing = _NO_KERNEL.search(text)
        if missing and self.config.device == "cpu" and precision(model) == "bf16":
            return OpgraftError(
                f"{self.name} computes in bfloat16, and ONNX Runtime's CPU provider has no "
                f"bfloat16 kernel for its {missing[1] or missing[2]} nodes. For a GPU, use the "
                "engine that `opgraft build` makes. On the CPU, run the float32 model; `opgraft "
                "verify` checks this one by simulation"
            )
        return explain(error, self.name)


def warn_of_missing_kernels(model: ir.Model) -> None:
    if not _native.CUDA_VERSION and nodes.custom_nodes(model) and gpu.driver().gpus:
        warn(
            "this machine has a GPU, but opgraft was built without its CUDA kernels, so its nodes "
            f"run on the CPU; {reinstall_advice(plugins=False)}"
        )


def open_session(model: ir.Model, device: str, threads: int | None, kernels: bool) -> Any:
    """Return a bare session. Without `kernels`, the standard forms run."""
    return SessionFactory(model, SessionConfig(device, threads, kernels)).open(None, {}, model)


class SessionCache:
    """A model's session. One that depends on the inputs' shapes is replaced when they change."""

    def __init__(
        self, factory: SessionFactory, stream: Stream | None, model: ir.Model | None
    ) -> None:
        self._factory, self._stream = factory, stream
        self.only = None if factory.shape_dependent else factory.open(stream, {}, model)
        self._latest: tuple[InputShapes, Any] = {}, None
        interruption.watch_forks(self)

    def for_inputs(self, inputs: Mapping[str, Any]) -> Any:
        if self.only:
            return self.only
        shapes = self._factory.fixed_shapes(inputs)
        if (latest := self._latest)[0] != shapes:
            self._latest = latest = shapes, self._factory.open(self._stream, shapes, None)
        return latest[1]

    def after_fork(self) -> None:
        interruption.never_destroy(self)
