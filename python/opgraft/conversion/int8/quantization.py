"""Puts QuantizeLinear and DequantizeLinear nodes into a graph, since TensorRT 11 has no flag."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opgraft.conversion.kept_fp32 import FLOAT, Reasons, positions
from opgraft.errors import ArgumentError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import EXACT_OPS, HEAVY_OPS, Flow, only_moves
from opgraft.onnx_model.io import serde
from opgraft.operators.base.arrays import Array

OPSET = 13  # the first with a scale for each channel
LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Site:
    """An input of a node that can be INT8: a layer's data, or the shortcut of a residual Add."""

    node: ir.Node
    slot: int = 0
    follows: str | None = None  # for an Add, the convolution that it is fused into

    @property
    def value(self) -> ir.Value:
        return editing.inputs(self.node)[self.slot]

    @property
    def weight(self) -> ir.Value | None:
        return None if self.follows else self.node.inputs[1]

    @property
    def axis(self) -> int:
        """The weight's axis of output channels."""
        transposed = self.node.attributes.get_int("transB")
        return 0 if transposed or self.node.op_type == "Conv" else 1

    @property
    def result(self) -> ir.Value | None:
        """What ONNX Runtime's integer kernel for the node writes, unless it can write floats."""
        if self.node.op_type not in ("Add", "Conv", "Gemm"):
            return None
        reader = editing.only_reader(self.node.outputs[0])
        return (reader if reader and reader.op_type in ("Clip", "Relu") else self.node).outputs[0]


def _varying(model: ir.Model) -> set[ir.Value]:
    """Find the values that an input or chance can change, if only through a shape."""
    found = set(model.graph.inputs)
    for node in model.graph:
        sampled = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        if sampled or node.op_type in ("If", "Loop", "Scan") or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _after_loops(model: ir.Model, flow: Flow) -> set[ir.Value]:
    """Find the values that hold the elements which a loop gave, even one in a standard form."""
    looping = {
        key
        for key, function in model.functions.items()
        if any(node.op_type == "Loop" for node in function.all_nodes())
    }
    loops = (n for n in model.graph if n.op_type == "Loop" or n.op_identifier() in looping)
    results = (value for node in loops for value in node.outputs)
    return set(flow.downstream(results, lambda _, __, n: n is None or n.op_type in EXACT_OPS))


def _convolution_before(value: ir.Value) -> ir.Node | None:
    """Return the convolution whose result this is, unless another node reads that too."""
    node = value.producer()
    if node is None or len(value.uses()) > 1 or value.is_graph_output():
        return None
    if node.op_type == "BatchNormalization":
        return _convolution_before(editing.inputs(node)[0])
    return node if node.op_type == "Conv" else None


def _broadcasts(add: ir.Node) -> bool:
    a, b = (editing.inferred_shape(value) for value in editing.inputs(add))
    if a is None or b is None:
        return False
    return len(a) != len(b) or any((x == 1) != (y == 1) for x, y in zip(a, b, strict=True))


class Plan:
    """The `sites` by their nodes' names, and why the other convolutions and products have none.

    TensorRT runs a layer in INT8 if its data and weights are quantised, and fuses the bias and the
    activation into it if its result is not. It fuses a residual Add if the shortcut is quantised.
    ONNX Runtime on a CPU does both only if the result is quantised too.
    """

    def __init__(self, model: ir.Model, for_cpu: bool) -> None:
        self.model, self._varying, flow = model, _varying(model), Flow(model)
        self._positions = positions(model, flow)
        self._coordinates = flow.downstream(self._positions, only_moves)
        self.for_cpu, self.after_loops = for_cpu, _after_loops(model, flow)
        self.sites, self.obstacles = dict[str, Site](), Reasons()
        self._depth: dict[ir.Node | None, int] = {}
        for node in model.graph.all_nodes():
            before = (self._depth.get(value.producer(), 0) for value in editing.inputs(node))
            self._depth[node] = 1 + max(before, default=0)
            if node.op_type in HEAVY_OPS and (obstacle := self._obstacle(node)):
                self.obstacles[editing.name(node)] = obstacle
            elif node.op_type in HEAVY_OPS:
                self.sites[editing.name(node)] = Site(node)
            elif node.op_type == "Add" and (site := self._shortcut(node)):
                self.sites[editing.name(node)] = site

    def active(self, kept: Collection[str]) -> dict[str, Site]:
        """A shortcut is quantised only to be fused, so it stays in float32 with its convolution."""
        return {n: s for n, s in self.sites.items() if n not in kept and s.follows not in kept}

    def rounded_values(self, kept: Collection[str]) -> list[str]:
        sites = self.active(kept).values()
        values = (value for site in sites for value in (site.value, self.for_cpu and site.result))
        return list(dict.fromkeys(editing.name(value) for value in values if value))

    def seven_bit_layers(self) -> set[str]:
        """With 7 bits, ONNX Runtime's fastest kernels are right on every CPU.

        It also fails to load a shared weight of 8 bits where it must avoid saturating.
        """
        readers = Counter(site.weight for site in self.sites.values())
        return {n for n, site in self.sites.items() if self.for_cpu or readers[site.weight] > 1}

    def fused_on_cpus(self) -> set[str]:
        """Name the layers for which ONNX Runtime may use its integer kernels."""
        rounded = {site.value for site in self.sites.values()}
        return {
            name
            for name, site in self.sites.items()
            if site.node.op_type in ("Gemm", "MatMul")
            or (site.node.op_type == "Conv" and site.node.outputs[0] in rounded)
        }

    def _obstacle(self, node: ir.Node) -> str | None:
        if node.domain or node.op_type not in LAYER_OPS:
            return "it has no INT8 form"
        data, weight = editing.inputs(node)[:2]
        shape = editing.inferred_shape(weight)
        if node.graph is not self.model.graph:
            return "it is inside a loop or a branch"
        if node.outputs[0] in self._positions:
            return "its result becomes coordinates or indices"
        if data in self._coordinates:
            return "it reads coordinates"
        if weight in self._varying or data not in self._varying:
            return "it does not multiply data by fixed weights"
        if weight.dtype != FLOAT:
            return "its weights are not float32"
        if shape is None or not shape.is_static() or 0 in shape:
            return "the shape of its weights is unknown, or empty"
        if node.op_type == "MatMul" and len(shape) != 2:
            return "its weights are not one matrix"
        if node.op_type == "ConvTranspose" and node.attributes.get_int("group", 1) != 1:
            return "its output channels do not lie along one axis of its weights"
        return None

    def _shortcut(self, add: ir.Node) -> Site | None:
        layers = [_convolution_before(value) for value in editing.inputs(add)]
        fused = [slot for slot, layer in enumerate(layers) if layer and layer.name in self.sites]
        if not fused or add.domain or add.graph is not self.model.graph or _broadcasts(add):
            return None
        # If both come from convolutions, the shortcut is the shorter branch.
        main = max(fused, key=lambda slot: self._depth[layers[slot]])
        site = Site(add, 1 - main, getattr(layers[main], "name", None))
        exact = site.value in self._coordinates or add.outputs[0] in self._positions
        return site if site.value in self._varying and not exact else None


def _scale(span: Any, steps: int) -> Array:
    """Any step will do for zeros."""
    scale = np.float64(span) / steps
    return np.where(scale < np.finfo(np.float32).tiny, 1, scale).astype(np.float32)


class Grid(NamedTuple):
    """An integer stands for `(integer - zero) * scale`. It has the type of `zero`."""

    scale: Array
    zero: Array


def data_grid(ends: Array, for_cpu: bool) -> Grid:
    """TensorRT needs a symmetric grid. An unsigned one covers only the values that occur."""
    low, high = ends
    if not for_cpu:
        return Grid(_scale(max(-low, high), 127), np.array(0, np.int8))
    scale = _scale(high - low, 255)
    return Grid(scale, np.array(round(-low / scale), np.uint8))


Weight = tuple[Array, Grid]  # the integers, and a scale for each output channel


def rounded_weight(site: Site, array: Array, has_seven_bits: bool) -> Weight:
    if not np.isfinite(array).all():
        raise ArgumentError(
            f"the weights of node {site.node.name!r} hold NaN or infinity, which INT8 cannot; "
            "correct the model, or name the node in `keep_fp32`"
        )
    others = tuple(axis for axis in range(array.ndim) if axis != site.axis)
    peaks = np.maximum(-array.min(others), array.max(others))
    scales = _scale(peaks, 64 if has_seven_bits else 127)
    integers = np.rint(array / np.expand_dims(scales, others)).astype(np.int8)
    return integers, Grid(scales, np.zeros(scales.shape, np.int8))


class _Inserter(editing.Editor):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._graph = model.graph

    def _constants(self, name: str, **arrays: Array) -> list[ir.Value]:
        values = []
        for part, array in arrays.items():
            values.append(ir.val(self.fresh(f"{name}_{part}"), const_value=ir.Tensor(array)))
            self._graph.register_initializer(values[-1])
        return values

    def _add(
        self, op_type: str, name: str, inputs: list[ir.Value], before: ir.Node, **attributes: int
    ) -> ir.Value:
        dtype = inputs[2].dtype if op_type == "QuantizeLinear" else FLOAT
        result = ir.val(self.fresh(name), dtype)
        label = self.fresh(f"{op_type}_{result.name}")
        node = ir.node(op_type, inputs, attributes, outputs=[result], name=label)
        self._graph.insert_before(before, node)
        return result

    def clipped(self, value: ir.Value, scale: Array, before: ir.Node) -> ir.Value:
        """Clip to INT8's own range, which changes nothing.

        It keeps TensorRT-RTX from moving the QuantizeLinear into a loop, where the build fails.
        """
        name = editing.name(value)
        bounds = self._constants(name, lowest=np.array(scale * -128), highest=np.array(scale * 127))
        return self._add("Clip", f"{name}_clipped", [value, *bounds], before)

    def data(self, value: ir.Value, grid: Grid, before: ir.Node) -> ir.Value:
        steps = self._constants(name := editing.name(value), **grid._asdict())
        integers = self._add("QuantizeLinear", f"{name}_int8", [value, *steps], before)
        return self._add("DequantizeLinear", f"{name}_rounded", [integers, *steps], before)

    def result(self, value: ir.Value, grid: Grid, before: ir.Node) -> ir.Value:
        """Round a value for all of its readers. The graph must be sorted afterwards."""
        readers, rounded = value.uses(), self.data(value, grid, before)
        for reader, slot in readers:
            reader.replace_input_with(slot, rounded)
        editing.take_over_output(value, rounded)
        value.name = self.fresh(f"{rounded.name}_exact")
        return rounded

    def weight(self, name: str, weight: Weight, axis: int, before: ir.Node) -> ir.Value:
        inputs = self._constants(name, int8=weight[0], **weight[1]._asdict())
        return self._add("DequantizeLinear", f"{name}_rounded", inputs, before, axis=axis)


def _before_pooling(value: ir.Value, results: Collection[str]) -> str:
    """Name the value whose grid to use. MaxPool works on integers if it keeps their grid."""
    node = value.producer()
    source = editing.name(editing.inputs(node)[0]) if node and node.op_type == "MaxPool" else ""
    return source if source in results else editing.name(value)


def quantised(
    plan: Plan, kept: Collection[str], grids: Mapping[str, Grid], weights: Mapping[str, Weight]
) -> ir.Model:
    """Return a copy of the plan's model, in INT8 at each site that is not `kept`.

    `grids` are by the name of a value, and `weights` by that of a node. Only the sites read
    rounded values, apart from a site's `result` on a CPU.
    """
    model = serde.copy(plan.model)
    insert, nodes = _Inserter(model), {node.name: node for node in model.graph}
    data, shared = dict[str, ir.Value](), dict[tuple[str, int], ir.Value]()
    values, results = ir.convenience.create_value_mapping(model.graph), set[str]()
    for name, site in plan.active(kept).items():
        node, read = nodes[name], editing.name(site.value)
        if read not in data:
            value = editing.inputs(node)[site.slot]
            grid = grids[_before_pooling(site.value, results)]
            if site.value in plan.after_loops and not plan.for_cpu:
                value = insert.clipped(value, grid.scale, node)
            data[read] = insert.data(value, grid, node)
        node.replace_input_with(site.slot, data[read])
        if site.weight is not None:
            key = editing.name(site.weight), site.axis
            if key not in shared:
                shared[key] = insert.weight(key[0], weights[name], site.axis, node)
            node.replace_input_with(1, shared[key])
        if plan.for_cpu and site.result is not None:
            results.add(made := editing.name(site.result))
            data[made] = insert.result(values[made], grids[made], node)
    if results:
        model.graph.sort()
    editing.remove_unused(model)
    return model
