"""A graph in ONNX Runtime whose inner values can be shown or replaced."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.analysis.precisions import is_quantised
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.io.saving import EXTERNAL_FROM_BYTES
from opgraft.onnx_model.metadata.detector import Detections, read_detections
from opgraft.onnx_model.metadata.size_limits import Limits, read_limits
from opgraft.onnx_model.passes import rounding
from opgraft.operators.base import standard_forms
from opgraft.operators.base.arrays import Array
from opgraft.runtime.model import InputNames, Model, OnConversion, check_input_names, names_of
from opgraft.runtime.ort.model import OrtModel

Feed = Mapping[str, Any]


def main_values(model: ir.Model) -> dict[str, ir.Value]:
    computed = (value for node in model.graph for value in editing.outputs(node))
    return {editing.name(value): value for value in (*editing.given(model.graph), *computed)}


def showing(model: ir.Model, names: Collection[str], *, only: bool = False) -> ir.Model:
    """Return a copy with these values as further outputs, or as its only ones."""
    model = editing.copy(model)
    values, outputs = main_values(model), model.graph.outputs
    wanted = dict.fromkeys([*(() if only else outputs), *(values[name] for name in names)])
    outputs.clear()
    outputs.extend(wanted)
    if only:
        RemoveUnusedNodesPass()(model)
    return model


def force(model: ir.Model, names: Collection[str]) -> None:
    """Make inputs of these values."""
    editor, values = editing.Editor(model), main_values(model)
    for name in names:
        old, new = values[name], ir.Value(name=name, type=values[name].type)
        old.name = editor.fresh(f"{name}_unused")
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        model.graph.inputs.append(new)


def _fits(model: ir.Model) -> bool:
    held = (value.const_value for value in model.graph.initializers.values())
    return (
        sum(t.nbytes for t in held if t and not isinstance(t, ir.ExternalTensor))
        < EXTERNAL_FROM_BYTES
    )


class Runnable:
    """`path` leads to external weights. `loaded` is the same model as a user would load it."""

    shows_cheaply = True

    def __init__(
        self,
        graph: ir.Model,
        path: Path | None = None,
        *,
        kernels: bool = True,
        optimize: bool = False,
        loaded: Model | None = None,
    ) -> None:
        self.graph, self.path, self._loaded = graph, path, loaded
        self._kernels, self._optimize = kernels, optimize
        self._device = loaded.device if loaded else "cpu"
        self._sessions: dict[tuple[str, ...], tuple[Model, dict[str, Array]]] = {}

    @classmethod
    def as_stored(cls, graph: ir.Model, path: Path | None = None) -> "Runnable":
        """Run a graph on the CPU with its half precision really rounded."""
        halves = rounding.has_halves(graph)
        return cls(
            rounding.widened(graph, rounded=True) if halves else graph, path, optimize=not halves
        )

    def like(self, graph: ir.Model) -> "Runnable":
        return Runnable(graph, self.path, kernels=self._kernels, optimize=self._optimize)

    @cached_property
    def outline(self) -> onnx.ModelProto:
        """The model without its large weights."""
        declared = {value.name for value in self.graph.graph.inputs}
        proto, weights = editing.without_weights(editing.copy(self.graph))
        for index, value in reversed(list(enumerate(proto.graph.input))):
            if value.name in weights:
                kind, shape = value.type.tensor_type.elem_type, weights[value.name].shape
                proto.graph.initializer.add(name=value.name, data_type=kind, dims=shape)
                if value.name not in declared:
                    del proto.graph.input[index]
        return proto

    def _open(
        self, graph: ir.Model, edit: Callable[[onnx.ModelProto], object] | None = None
    ) -> tuple[Model, dict[str, Array]]:
        # A GPU provider wants its weights as constants, and so do the CPU's fused int8 kernels.
        embed = self._device != "cpu" or (self._optimize and self.is_quantised and _fits(graph))
        proto, weights = (editing.to_proto(graph), {}) if embed else editing.without_weights(graph)
        if not self._kernels:
            standard_forms.add_missing_forms(proto)
        if edit:
            edit(proto)
        options: dict[str, Any] = {
            "kernels": self._kernels,
            "optimize": self._optimize,
            "arena": False,
            "exact_int8": True,
        }
        return OrtModel(Source(proto, self.path), self._device, None, **options), weights

    def run(
        self, feed: Feed, shown: Collection[str] = (), on_conversion: OnConversion = None
    ) -> dict[str, Any]:
        """Return the outputs, and the values named in `shown`."""
        feed = self._spared(feed)
        if self._loaded and not shown and not (self.is_quantised and self._device == "cpu"):
            return self._loaded.run(feed, on_conversion=on_conversion)
        check_input_names(self.inputs, feed, self.defaults)
        if (key := tuple(shown)) not in self._sessions:
            self._sessions = {key: self._open(showing(self.graph, shown))}
        session, weights = self._sessions[key]
        return session.run({**weights, **feed}, on_conversion=on_conversion)

    def run_altered(
        self,
        feed: Feed,
        forced: Feed,
        shown: Collection[str] = (),
        edit: Callable[[onnx.ModelProto], object] | None = None,
    ) -> dict[str, Any]:
        """Run once, with the values in `forced` replaced."""
        graph = showing(self.graph, shown)
        force(graph, forced)
        return self._run_once(graph, {**feed, **forced}, edit)

    @cached_property
    def is_quantised(self) -> bool:
        return any(is_quantised(node.op_type) for node in self.graph.graph.all_nodes())

    @cached_property
    def _writes_to_inputs(self) -> bool:
        """ONNX Runtime updates a training BatchNormalization's statistics where they lie."""
        return any(
            node.op_type == "BatchNormalization" and len(node.outputs) > 1
            for node in self.graph.graph.all_nodes()
        )

    def _spared(self, feed: Feed) -> Feed:
        return copy.deepcopy(feed) if self._writes_to_inputs else feed

    def can_show(self, value: ir.Value) -> bool:
        return value.type is None or editing.is_tensor(value)

    def values(self, feed: Feed, names: Collection[str]) -> dict[str, Any]:
        """Compute these values, and nothing after them."""
        return self._run_once(showing(self.graph, names, only=True), feed)

    def sizes(self, feed: Feed, names: Collection[str]) -> dict[str, int]:
        """Count these values' elements, without holding them."""
        graph = editing.copy(self.graph)
        editor, values = editing.Editor(graph), main_values(graph)
        counts = {
            n: editing.name(editor.apply("Size", values[n], ir.DataType.INT64)) for n in names
        }
        found = self._run_once(showing(graph, counts.values(), only=True), feed)
        return {name: int(found[count]) for name, count in counts.items()}

    def _run_once(
        self, graph: ir.Model, feed: Feed, edit: Callable[[onnx.ModelProto], object] | None = None
    ) -> dict[str, Any]:
        session, weights = self._open(graph, edit)
        with session:
            return session.run({**weights, **self._spared(feed)})

    @cached_property
    def inputs(self) -> tuple[tensors.TensorSpec, ...]:
        return tensors.input_specs(self.outline)

    @cached_property
    def defaults(self) -> tuple[tensors.TensorSpec, ...]:
        return tensors.default_specs(self.outline)

    @property
    def detections(self) -> Detections | None:
        return read_detections(
            self.graph.metadata_props, [v.name or "" for v in self.graph.graph.outputs]
        )

    @property
    def input_names(self) -> InputNames:
        return names_of(self.inputs, self.defaults)

    @cached_property
    def limits(self) -> Limits:
        return read_limits(self.outline)
