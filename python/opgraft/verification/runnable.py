"""A graph in ONNX Runtime whose inner values can be shown or replaced."""

from collections.abc import Collection, Iterable
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.analysis.dataflow import MOVING_OPS
from opgraft.onnx_model.io import serde, storage
from opgraft.onnx_model.metadata.detector import Detections, read_detections
from opgraft.onnx_model.metadata.size_limits import Limits, read_limits
from opgraft.onnx_model.passes import opset
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.nodes import DOMAIN
from opgraft.runtime.model import Model, OnConversion, check_input_names
from opgraft.runtime.ort.model import OrtModel
from opgraft.verification.reports import Feed

_OPEN_SESSIONS = 8
_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
# ONNX Runtime has float64 kernels for these. Other nodes, such as Conv, stay in float32.
_FLOAT64_OPS = (MOVING_OPS - {"DepthToSpace", "SpaceToDepth"}) | {
    *("Abs", "Add", "CumSum", "Div", "Exp", "Gemm", "Log", "MatMul", "Mul", "Neg", "Pow", "Relu"),
    *("Reciprocal", "ReduceMean", "ReduceSum", "Sigmoid", "Softmax", "Sqrt", "Sub", "Tanh"),
}


def holds_floats(value: ir.Value) -> bool:
    return editing.is_tensor(value) and value.dtype is not None and value.dtype.is_floating_point()


def main_values(model: ir.Model) -> dict[str, ir.Value]:
    computed = (value for node in model.graph for value in editing.outputs(node))
    return {editing.name(value): value for value in (*editing.given(model.graph), *computed)}


class ModelCopy(editing.Editor):
    """A copy of a model to experiment with. The values named in `inputs` become inputs."""

    def __init__(self, model: ir.Model, inputs: Iterable[str] = ()) -> None:
        self.model = serde.copy(model)
        super().__init__(self.model)
        self.graph, self.values = self.model.graph, main_values(self.model)
        for name in inputs:
            if not (old := self.values[name]).is_graph_input():
                self.graph.initializers.pop(name, None)
                old.name, new = self.fresh(f"{name}_unused"), ir.Value(name=name, type=old.type)
                old.replace_all_uses_with(new, replace_graph_outputs=True)
                self.graph.inputs.append(new)
                self.values[name] = new

    def add(
        self, op_type: str, *inputs: Any, before: ir.Node | None = None, **attributes: Any
    ) -> ir.Value:
        """Add a node, by default at the end. Numbers and arrays become float32 constants."""
        operands = [
            value
            if isinstance(value, ir.Value)
            else self.add("Constant", before=before, value=ir.Tensor(np.array(value, np.float32)))
            for value in inputs
        ]
        result = ir.Value(name=self.fresh(op_type))
        node = ir.node(op_type, operands, attributes, outputs=[result])
        self.graph.insert_before(before, node) if before else self.graph.append(node)
        return result

    def computing(self, names: Iterable[str]) -> ir.Model:
        """Return the model, with these values as its outputs and nothing that they do not need."""
        self.graph.outputs.clear()
        self.graph.outputs.extend(self.values[name] for name in dict.fromkeys(names))
        editing.remove_unused(self.model)
        return self.model


def fits_in_memory(model: ir.Model) -> bool:
    """Whether its weights can be serialised with its graph."""
    held = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in held if tensor) < storage.EXTERNAL_FROM_BYTES


def _stays_in_the_graph(weight: ir.TensorProtocol) -> bool:
    """A session reads external weights itself, and takes only NumPy's own types as inputs."""
    return isinstance(weight, ir.ExternalTensor) or weight.dtype.numpy().kind not in "biuf"


class Runnable:
    """`graph` is as `editing.normalized` gives it. `loaded` is the same, as a user loads it."""

    shows_cheaply = True

    def __init__(
        self,
        graph: ir.Model,
        *,
        kernels: bool = True,
        optimize: bool = False,
        loaded: Model | None = None,
    ) -> None:
        self.graph, self._loaded, self.kernels, self._optimize = graph, loaded, kernels, optimize
        self._device = loaded.device if loaded else "cpu"
        self._outputs = tuple(map(editing.name, graph.graph.outputs))
        self._sessions: dict[object, tuple[Model, dict[str, Array]]] = {}

    @classmethod
    def as_stored(cls, graph: ir.Model) -> "Runnable":
        """Run a graph on the CPU with its half precision really rounded."""
        if precisions.has_halves(graph):
            return cls(precisions.widened(graph, rounded=True))
        return cls(graph, optimize=True)

    @classmethod
    def in_float32(cls, graph: ir.Model, kernels: bool = True) -> "Runnable":
        """Run a graph on the CPU with no half precision and no optimiser, as a reference."""
        wide = precisions.widened(graph, rounded=False) if precisions.has_halves(graph) else graph
        return cls(wide, kernels=kernels)

    def in_float64(self) -> "Runnable":
        copy, wide = ModelCopy(self.graph), dict[ir.Value, ir.Value]()
        for node in list(copy.graph):
            if node.domain or node.op_type not in _FLOAT64_OPS or node.outputs[0].dtype != _FLOAT:
                continue
            for slot, value in enumerate(node.inputs):
                if value is not None and value.dtype == _FLOAT:
                    wide[value] = wide.get(value) or copy.cast(value, _DOUBLE)
                    node.replace_input_with(slot, wide[value])
            for value in node.outputs:
                uses, narrow = value.uses(), copy.cast(value, _FLOAT)
                editing.retype(value, _DOUBLE)
                wide[narrow] = value
                for user, slot in uses:
                    user.replace_input_with(slot, narrow)
                if value.is_graph_output():
                    editing.take_over_output(value, narrow)
        return self.like(copy.model)

    def like(self, graph: ir.Model) -> "Runnable":
        return Runnable(graph, kernels=self.kernels, optimize=self._optimize)

    def _open(self, graph: ir.Model) -> tuple[Model, dict[str, Array]]:
        """With its weights as inputs, a session opens at once and copies none of them."""
        # A GPU provider wants its weights as constants, and so do the CPU's fused int8 kernels.
        fused = self._optimize and self.is_quantised and fits_in_memory(graph)
        as_constants = fused or self._device != "cpu"
        graph, weights = serde.without_weights(
            graph, lambda w: as_constants or _stays_in_the_graph(w), in_place=True
        )
        if not self.kernels:
            opset.add_missing_forms(graph)
        elif self._device == "cpu":  # they are often larger than the graph, and would not run
            for key in [key for key in graph.functions if key[0] == DOMAIN]:
                del graph.functions[key]
        options: dict[str, Any] = {"kernels": self.kernels, "optimize": self._optimize}
        session = OrtModel(graph, self._device, arena=False, exact_int8=True, **options)
        return session, {name: weight.numpy() for name, weight in weights.items()}

    def _run(
        self, feed: Feed, names: Iterable[str], forced: Feed, on_conversion: OnConversion = None
    ) -> dict[str, Any]:
        names = tuple(names)
        if (opened := self._sessions.pop(key := (names, tuple(forced)), None)) is None:
            opened = self._open(ModelCopy(self.graph, forced).computing(names))
        self._sessions = dict([*self._sessions.items(), (key, opened)][-_OPEN_SESSIONS:])
        session, weights = opened
        inputs = {**weights, **self._unshared(feed), **forced}
        return session.run(inputs, on_conversion=on_conversion)

    def run(
        self, feed: Feed, shown: Collection[str] = (), on_conversion: OnConversion = None
    ) -> dict[str, Any]:
        """Return the outputs, and the values named in `shown`."""
        if self._loaded and not shown and not (self.is_quantised and self._device == "cpu"):
            return self._loaded.run(self._unshared(feed), on_conversion=on_conversion)
        check_input_names(self.inputs, feed, self.defaults)
        return self._run(feed, [*self._outputs, *shown], {}, on_conversion)

    def values(
        self, feed: Feed, names: Iterable[str], forced: Feed | None = None
    ) -> dict[str, Any]:
        """Compute these values and nothing after them, with those in `forced` replaced."""
        return self._run(feed, wanted, forced or {}) if (wanted := list(names)) else {}

    def sizes(self, feed: Feed, names: Collection[str]) -> dict[str, int]:
        """Count these values' elements, without holding them."""
        counting = ModelCopy(self.graph)
        counts = [editing.name(counting.add("Size", counting.values[name])) for name in names]
        found = self.like(counting.model).values(feed, counts)
        return dict(zip(names, map(int, found.values()), strict=True))

    def can_show(self, value: ir.Value) -> bool:
        return value.type is None or editing.is_tensor(value)

    @cached_property
    def is_quantised(self) -> bool:
        return any(precisions.is_quantised(node.op_type) for node in self.graph.graph.all_nodes())

    @cached_property
    def _writes_to_inputs(self) -> bool:
        """ONNX Runtime updates a training BatchNormalization's statistics where they lie."""
        every = self.graph.graph.all_nodes()
        return any(n.op_type == "BatchNormalization" and len(n.outputs) > 1 for n in every)

    def _unshared(self, feed: Feed) -> Feed:
        return deepcopy(feed) if self._writes_to_inputs else feed

    @cached_property
    def inputs(self) -> tuple[tensors.TensorSpec, ...]:
        return tensors.input_specs(self.graph)

    @cached_property
    def defaults(self) -> tuple[tensors.TensorSpec, ...]:
        return tensors.default_specs(self.graph)

    @cached_property
    def limits(self) -> Limits:
        return read_limits(self.graph)

    @cached_property
    def detections(self) -> Detections | None:
        return read_detections(self.graph.metadata_props, self._outputs)
