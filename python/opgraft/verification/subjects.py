"""The model under test, and the ways in which it is run."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opgraft.errors import ArgumentError, FileError, OpgraftError
from opgraft.inputs.files.results import origin_of
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import custom_nodes
from opgraft.onnx_model.io.loading import Source, read_model
from opgraft.onnx_model.passes import rounding as simulation
from opgraft.onnx_model.tensors import TensorSpec, output_specs
from opgraft.operators.base import standard_forms
from opgraft.runtime.loader import ModelLike, engine_path, load
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.runtime.ort.session import PROVIDERS, choose_device
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support import files
from opgraft.support.libraries import import_ort
from opgraft.verification import cases
from opgraft.verification.engines import RunnableEngine, as_one_node
from opgraft.verification.reports import Rounding
from opgraft.verification.runnable import Runnable


def cpu_runtime() -> str:
    return f"ONNX Runtime {import_ort().__version__}, {PROVIDERS['cpu']}"


def on_cpu(source: Source, *, kernels: bool = True) -> OrtModel:
    """Load a copy of a model on the CPU. Without the kernels, the optimiser is off too."""
    model = copy.deepcopy(source.model)
    if not kernels:
        standard_forms.add_missing_forms(model)
    return OrtModel(Source(model, source.path), "cpu", kernels=kernels, optimize=kernels)


@dataclass(frozen=True)
class Subject:
    source: Source  # for an engine, the model that it was built from
    graph: ir.Model
    loaded: Model | None  # None: it has bfloat16 nodes that the CPU provider lacks
    runnable: Runnable
    is_opaque: bool = False  # an engine with no ONNX file: `source` has only its tensors

    @property
    def is_engine(self) -> bool:
        return isinstance(self.loaded, EngineModel)

    @property
    def on_cpu(self) -> bool:
        return self.loaded is None or self.loaded.device == "cpu"

    @property
    def signature(self) -> Model | Runnable:
        return self.loaded or self.runnable

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.loaded.outputs if self.loaded else output_specs(self.source.model)

    @property
    def precision(self) -> str:
        return origin_of(self.loaded).precision if self.loaded else "bf16"

    @property
    def rounding(self) -> Rounding | None:
        if not simulation.has_halves(self.graph):
            return None
        return "simulated" if self.on_cpu else "gpu"

    @property
    def tf32(self) -> bool:
        manifest = self.loaded.manifest if isinstance(self.loaded, EngineModel) else None
        return not self.on_cpu and (manifest is None or manifest.tf32)

    @property
    def description(self) -> str:
        kinds = sorted(set(self.loaded.implementations.values())) if self.loaded else []
        runtime = self.loaded.runtime if self.loaded else cpu_runtime()
        return f"{runtime}{' with ' if kinds else ''}{' and '.join(kinds)}"

    def ways(self, with_forms: bool) -> dict[str, Runnable]:
        """List what is run, by what follows a case's label. The later ones show if they fail."""
        ways, path = {"": self.runnable}, self.source.path
        if self.rounding == "simulated":
            ways = {"": Runnable.as_stored(self.graph, path)}
            ways |= {", as the CPU provider runs it": self.runnable} if self.loaded else {}
        if with_forms and self.on_cpu and custom_nodes.has_standard_forms(self.source.model):
            ways[", with its standard forms"] = Runnable(ways[""].graph, path, kernels=False)
        return ways


@contextlib.contextmanager
def open_subject(
    model: ModelLike,
    device: str,
    onnx_path: files.PathLike | None,
    plugins: Sequence[files.PathLike],
    allow_host_code: bool,
    needs_graph: bool = True,
) -> Iterator[Subject]:
    loaded: Model | None = None
    try:
        loaded = load(model, device=device, plugins=plugins, allow_host_code=allow_host_code)
    except ArgumentError:
        raise
    except OpgraftError:
        if engine_path(model) or choose_device(device) != "cpu":
            raise
        graph = editing.from_proto(read_model(model).model)
        if not simulation.has_bfloat16(graph):
            raise
    with loaded or contextlib.nullcontext():
        if isinstance(loaded, EngineModel):
            path, is_opaque = files.as_path(model, "engine"), False
            try:
                source = cases.source_of(path, loaded.manifest, onnx_path)
            except FileError:
                if needs_graph or onnx_path is not None:
                    raise
                source, is_opaque = Source(as_one_node(loaded), path), True
            graph = editing.from_proto(source.model, keep_plugins=True)
            runnable: Runnable = RunnableEngine(graph, source.path, loaded, plugins)
            yield Subject(source, graph, loaded, runnable, is_opaque)
        else:
            source = read_model(model)
            graph = editing.from_proto(source.model)
            runnable = Runnable(graph, source.path, optimize=True, loaded=loaded)
            yield Subject(source, graph, loaded, runnable)
