"""`opgraft.load`: opens an ONNX model or an engine behind one interface."""

import warnings

import onnx

from opgraft.engine.file.plan import is_engine, read_plan
from opgraft.errors import ArgumentError, OpgraftWarning, choices
from opgraft.onnx_model.analysis import custom_nodes
from opgraft.onnx_model.io.loading import read_model
from opgraft.operators.base.calling import thread_count
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support import files
from opgraft.support.plugin_libraries import Plugins, tensorrt_plugins, using_ort_plugins

DEVICES = ("auto", "cpu", "cuda", "tensorrt")

ModelLike = files.PathLike | onnx.ModelProto


def engine_path(model: ModelLike) -> files.PathLike | None:
    """Return the argument if it is the path of an engine."""
    if isinstance(model, onnx.ModelProto) or not is_engine(files.check_readable(model, "model")):
        return None
    return model


def load(
    path_or_model_proto: ModelLike,
    *,
    device: str = "auto",
    threads: int | None = None,
    plugins: Plugins = (),
    allow_host_code: bool = False,
    cuda_graph: bool = False,
) -> Model:
    """Load an ONNX model or a TensorRT engine, ready for `.run({name: array})`.

    Args:
        path_or_model_proto: an ONNX file, an engine file, or an ONNX model in memory.
        device: for ONNX, the provider: "cpu", "cuda" or "tensorrt". "auto" is CUDA where ONNX
            Runtime has it and there is a GPU. One that is named and missing is an error.
        threads: ONNX Runtime's CPU threads.
        plugins: the libraries of your own operators: ONNX Runtime's for an ONNX model, and
            TensorRT's for an engine. A list may hold both kinds. Loading one runs its code.
        allow_host_code: run code stored in the engine. Only for files that you trust.
        cuda_graph: capture the run once per shape, and replay it. That saves the launches' cost.
    """
    if device not in DEVICES:
        raise ArgumentError(f"unknown device {device!r}; {choices(device, DEVICES)}")
    threads = None if threads is None else thread_count("threads", threads)
    if path := engine_path(path_or_model_proto):
        libraries = tensorrt_plugins(plugins)
        if device == "cpu":
            raise ArgumentError(
                f"{path} is an engine, which needs a GPU; run its ONNX model on the CPU"
            )
        return EngineModel(read_plan(path), libraries, allow_host_code, bool(cuda_graph))
    with using_ort_plugins(plugins):
        source = read_model(path_or_model_proto)
        model = OrtModel(source, device, threads, cuda_graph=bool(cuda_graph))
        for note in custom_nodes.unused_libraries(source.model, source.name):
            warnings.warn(note, OpgraftWarning, stacklevel=2)
    return model
