"""`opgraft.load`: opens an ONNX model, an engine or a pickled model behind one interface."""

import copyreg
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opgraft.engine.plan import is_engine, read_plan
from opgraft.errors import ArgumentError, FileError, check_choice, warn
from opgraft.onnx_model import custom_nodes
from opgraft.onnx_model.io import serde, storage
from opgraft.operators.base.calling import thread_count
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.runtime.ort.session import parse
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support import files
from opgraft.support.libraries import Plugins, tensorrt_plugins, using_ort_plugins

DEVICES = ("auto", "cpu", "cuda", "tensorrt")
PICKLE_VERSION = 2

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
    provider_options: Mapping[str, Any] | None = None,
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
        provider_options: options for ONNX Runtime's GPU provider. They override ours.
    """
    given: Any = path_or_model_proto
    if isinstance(given, dict) and "pickle_version" in given:
        return _unpickle(given)
    check_choice("unknown device", device, DEVICES)
    if not isinstance(provider_options or {}, Mapping):
        raise ArgumentError(f"`provider_options` must be a dict, got {provider_options!r}")
    threads = None if threads is None else thread_count("threads", threads)
    if path := engine_path(given):
        if device == "cpu":
            raise ArgumentError(
                f"{path} is an engine, which needs a GPU; run its ONNX model on the CPU"
            )
        if provider_options:
            raise ArgumentError("an engine does not use ONNX Runtime; leave out `provider_options`")
        libraries = tensorrt_plugins(plugins)
        return EngineModel(read_plan(path), libraries, allow_host_code, bool(cuda_graph))
    options = {name: str(value) for name, value in (provider_options or {}).items()}
    return load_edited(
        given, None, device, threads, plugins, cuda_graph=bool(cuda_graph), provider_options=options
    )


def load_edited(
    given: ModelLike,
    edit: Callable[[ir.Model], object] | None,
    device: str = "auto",
    threads: int | None = None,
    plugins: Plugins = (),
    **options: Any,
) -> OrtModel:
    """Load an ONNX model after `edit` has changed its graph in place."""
    with using_ort_plugins(plugins):
        model = storage.load_model(given)
        try:
            if edit:
                edit(model)
            loaded = OrtModel(model, device, threads, **options)
            for note in custom_nodes.unused_libraries(model, storage.name_of(model)):
                warn(note)
        finally:
            serde.release_weights(model)
    return loaded


def _pickle(model: Model) -> tuple[Any, ...]:
    return load, ({"pickle_version": PICKLE_VERSION} | model._load_arguments(),)


# So a pickle names nothing of ours but `opgraft.load`.
load.__module__ = "opgraft"
copyreg.pickle(OrtModel, _pickle)
copyreg.pickle(EngineModel, _pickle)


def _unpickle(stored: dict[str, Any]) -> Model:
    if stored["pickle_version"] != PICKLE_VERSION:
        raise FileError("the model was pickled by a newer release of opgraft; upgrade opgraft")
    if "engine" in stored:
        files.check_unchanged(stored["stamps"])
        return load(stored["engine"], plugins=stored["plugins"], **stored["options"])
    if "onnx" not in stored:  # it was closed
        empty = ir.Model(ir.Graph([], [], nodes=[]), ir_version=9)
        with OrtModel(empty, "cpu", stamps={}) as closed:
            return closed
    with using_ort_plugins(stored["plugins"]), parse(stored["onnx"], stored["path"]) as graph:
        model = OrtModel(graph, **stored["options"], stamps=stored["stamps"])
    model.implementations = dict(stored["implementations"])
    return model


def load_version_1_engine(
    version: int, stamps: Any, path: Path, plugins: Any, allow_host_code: bool, cuda_graph: bool
) -> Model:
    files.check_unchanged(stamps)
    return load(path, plugins=plugins, allow_host_code=allow_host_code, cuda_graph=cuda_graph)


class Version1Model(OrtModel):
    """Reads the private state that release 0.1 pickled, and then becomes an `OrtModel`."""

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        stored: dict[str, Any] = {"pickle_version": PICKLE_VERSION}
        if old := state[1]["_recipe"]:
            options = {"device": old.device, "threads": old._threads, "cuda_graph": old.cuda_graph}
            stored |= {
                "onnx": old._serialized,
                "path": old._folder and old._folder / Path(old.name).name,
                "stamps": old._stamps,
                "plugins": getattr(old, "_libraries", ()),
                "options": options,
                "implementations": state[1]["implementations"],
            }
        # pickle has made this object already, so it cannot be replaced by another.
        vars(self).update(vars(_unpickle(stored)))
        self.__class__ = OrtModel  # type: ignore[assignment]
        self.reset_sessions()
