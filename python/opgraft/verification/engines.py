"""Shows an engine's inner values, by building it again with them as outputs."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from opgraft.engine.building.builder import build
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import saving
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.metadata import detector
from opgraft.runtime.loader import load
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support import files
from opgraft.verification.runnable import Feed, Runnable, showing


def as_one_node(engine: EngineModel) -> onnx.ModelProto:
    """Stand in for an engine's ONNX model, of which only the inputs and outputs are known."""
    inputs, outputs = (
        [
            helper.make_tensor_value_info(s.name, helper.np_dtype_to_tensor_dtype(s.dtype), s.shape)
            for s in specs
        ]
        for specs in (engine.inputs, engine.outputs)
    )
    taken, made = ([value.name for value in values] for values in (inputs, outputs))
    node = helper.make_node("Engine", taken, made, domain="tensorrt")
    model = helper.make_model(helper.make_graph([node], "engine", inputs, outputs))
    model.opset_import.append(helper.make_opsetid(node.domain, 1))
    if engine.detections:
        model.metadata_props.add(key=detector.KEY, value=engine.detections.model_dump_json())
    return model


class RunnableEngine(Runnable):
    shows_cheaply = False

    def __init__(
        self,
        graph: ir.Model,
        path: Path | None,
        engine: EngineModel,
        plugins: Sequence[files.PathLike],
    ) -> None:
        super().__init__(graph, path, loaded=engine)
        self._engine, self._plugins = engine, plugins

    def can_show(self, value: ir.Value) -> bool:
        # TensorRT works out integers that are shapes on the host, and may refuse them as outputs.
        return (
            editing.is_tensor(value) and value.dtype is not None and value.dtype.is_floating_point()
        )

    def values(self, feed: Feed, names: Collection[str]) -> dict[str, Any]:
        engine, manifest = self._engine, self._engine.manifest
        shapes = {
            spec.name: np.ravel(feed[spec.name]).tolist()
            if spec.name in engine.value_inputs
            else np.shape(feed[spec.name])
            for spec in engine.inputs
        }
        standard = bool(manifest and any(n.implementation == "standard" for n in manifest.nodes))
        proto = Source(editing.to_proto(showing(self.graph, names)), self.path).with_weights()
        with tempfile.TemporaryDirectory() as folder:
            source, plan = Path(folder, "layers.onnx"), Path(folder, "layers.engine")
            saving.save_model(proto, source)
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
