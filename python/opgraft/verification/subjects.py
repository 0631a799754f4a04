"""The model under test, and the ways in which it is run."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.engine.building.builder import build
from opgraft.engine.plan import Manifest
from opgraft.errors import ArgumentError, FileError, MissingFileError, OpgraftError
from opgraft.inputs.results import Origin, origin_of
from opgraft.onnx_model import custom_nodes, editing
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.analysis.dataflow import Flow
from opgraft.onnx_model.io.storage import digest, load_model, save_model
from opgraft.onnx_model.metadata import detector, versioned
from opgraft.onnx_model.tensors import output_specs
from opgraft.runtime.loader import ModelLike, engine_path, load
from opgraft.runtime.model import Model
from opgraft.runtime.ort.session import PROVIDERS, choose_device
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support import files
from opgraft.support.libraries import import_ort
from opgraft.verification.reports import Feed, Rounding
from opgraft.verification.runnable import ModelCopy, Runnable, holds_floats


def source_of(
    engine: files.PathLike, manifest: Manifest | None, given: files.PathLike | None
) -> ir.Model:
    """Find the ONNX model that an engine was built from."""
    if given is None and manifest and manifest.source.path:
        recorded = files.as_path(engine, "engine").resolve().parent / manifest.source.path
        given = recorded if recorded.is_file() else None
    if given is None:
        raise MissingFileError(
            f"cannot find the ONNX model that {engine} was built from; name it with `onnx_path`"
        )
    source = load_model(given)
    if manifest and digest(source) != manifest.source.sha256:
        raise FileError(
            f"{given} is not the model that {engine} was built from; name that one with "
            "`onnx_path`, or rebuild the engine"
        )
    return source


def cpu_runtime() -> str:
    return f"ONNX Runtime {import_ort().__version__}, {PROVIDERS['cpu']}"


class RunnableEngine(Runnable):
    """Shows an engine's inner values, by building it again with them as outputs."""

    shows_cheaply = False

    def __init__(
        self, graph: ir.Model, engine: EngineModel, plugins: Sequence[files.PathLike]
    ) -> None:
        super().__init__(graph, loaded=engine)
        self._engine, self._plugins = engine, plugins

    def can_show(self, value: ir.Value) -> bool:
        # TensorRT works out integers that are shapes on the host, and may refuse them as outputs.
        return holds_floats(value)

    def values(
        self, feed: Feed, names: Iterable[str], forced: Feed | None = None
    ) -> dict[str, Any]:
        engine, manifest, names = self._engine, self._engine.manifest, list(names)
        shapes = {
            spec.name: np.ravel(feed[spec.name]).tolist()
            if spec.name in engine.value_inputs
            else np.shape(feed[spec.name])
            for spec in engine.inputs
        }
        standard = bool(manifest and any(n.implementation == "standard" for n in manifest.nodes))
        with tempfile.TemporaryDirectory() as folder:
            source, plan = Path(folder, "layers.onnx"), Path(folder, "layers.engine")
            save_model(ModelCopy(self.graph).computing([*self._outputs, *names]), source)
            build(
                source,
                plan,
                shapes={name: (shape, shape, shape) for name, shape in shapes.items()},
                backend=manifest.backend if manifest else "auto",
                tf32=manifest.tf32 if manifest else True,
                plugins=self._plugins,
                allow_standard=standard,
            )
            with load(plan, plugins=self._plugins) as rebuilt:
                found = rebuilt.run(feed)
        return {name: found[name] for name in names}


def _one_node(engine: EngineModel) -> ir.Model:
    """Stand in for an engine's ONNX model, of which only the inputs and outputs are known."""
    inputs, outputs = (
        [ir.val(spec.name, ir.DataType.from_numpy(spec.dtype), spec.shape) for spec in specs]
        for specs in (engine.inputs, engine.outputs)
    )
    node = ir.node("Engine", inputs, domain="tensorrt", outputs=outputs, name="engine")
    opsets = {"": 18, node.domain: 1}
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports=opsets, name="engine")
    record = {detector.KEY: engine.detections.model_dump_json()} if engine.detections else {}
    return ir.Model(graph, ir_version=9, metadata_props=record)


class Subject:
    """A model under test.

    Args:
        source: as stored. For an engine, the model that it was built from, if that was found.
        loaded: None if the model has bfloat16 nodes that the CPU provider lacks.
    """

    def __init__(
        self, source: ir.Model | None, loaded: Model | None, plugins: Sequence[files.PathLike]
    ) -> None:
        self.loaded, self.is_opaque = loaded, source is None
        self.is_engine = isinstance(loaded, EngineModel)
        if isinstance(loaded, EngineModel):
            graph = editing.normalized(source, keep_plugins=True) if source else _one_node(loaded)
            self.runnable: Runnable = RunnableEngine(graph, loaded, plugins)
        else:
            assert source is not None
            graph = editing.normalized(source)
            self.runnable = Runnable(graph, optimize=True, loaded=loaded)
        self.source, self.graph = source or graph, graph
        self.outputs = loaded.outputs if loaded else output_specs(self.source)
        self.origin = origin_of(loaded) if loaded else Origin(runtime=cpu_runtime())
        kinds = " and ".join(sorted(set(loaded.implementations.values()))) if loaded else ""
        self.description = f"{self.origin.runtime} with {kinds}" if kinds else self.origin.runtime
        self.on_cpu = loaded is None or loaded.device == "cpu"
        self.is_calibrated = versioned.CALIBRATION_KEY in graph.metadata_props  # by `convert`
        self.rounding: Rounding | None = None
        if precisions.has_halves(graph):
            self.rounding = "simulated" if self.on_cpu else "gpu"

    def ways(self, with_forms: bool) -> dict[str, Runnable]:
        """List what is run, by what follows a case's label. The later ones show if they fail."""
        ways = {"": self.runnable}
        if self.rounding == "simulated":
            ways = {"": Runnable.as_stored(self.graph)}
            ways |= {", as the CPU provider runs it": self.runnable} if self.loaded else {}
        if with_forms and self.on_cpu and custom_nodes.has_standard_forms(self.source):
            ways[", with its standard forms"] = Runnable(ways[""].graph, kernels=False)
        return ways

    def warnings(self) -> list[str]:
        """The simulation rounds a value by its type, which an unknown operator hides."""
        values = list(editing.all_values(self.graph)) if self.rounding == "simulated" else []
        halves = (value for value in values if value.dtype in precisions.HALVES)
        after = Flow(self.graph).downstream(halves, lambda _, result, __: result.type is None)
        return [
            f"the type of {value.name!r} is unknown, so it and what follows were not rounded; "
            "declare it in the model, or verify on a GPU"
            for value in values
            if value.type is None and value in after and value.uses()
        ][:1]


@contextlib.contextmanager
def open_subject(
    model: ModelLike,
    device: str,
    onnx_path: files.PathLike | None,
    plugins: Sequence[files.PathLike],
    allow_host_code: bool,
    needs_graph: bool,
) -> Iterator[Subject]:
    loaded: Model | None = None
    try:
        loaded = load(model, device=device, plugins=plugins, allow_host_code=allow_host_code)
    except ArgumentError:
        raise
    except OpgraftError:
        if engine_path(model) or choose_device(device) != "cpu":
            raise
        if not precisions.has_bfloat16(editing.normalized(load_model(model))):
            raise
    with loaded or contextlib.nullcontext():
        source = None
        if isinstance(loaded, EngineModel):
            with contextlib.suppress(*(() if needs_graph or onnx_path else (FileError,))):
                source = source_of(files.as_path(model, "engine"), loaded.manifest, onnx_path)
        else:
            source = load_model(model)
        yield Subject(source, loaded, plugins)
