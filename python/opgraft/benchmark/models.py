"""The models to be timed: how each is loaded, and what is known of it without running it."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.engine.profiles import MAX_EXTENT, Profile, choose_profile
from opgraft.errors import ArgumentError, FileError
from opgraft.inputs.generated.shapes import default_shapes
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis.dataflow import Flow, bodies
from opgraft.onnx_model.analysis.shapes import ShapeWalker
from opgraft.onnx_model.io import external_data
from opgraft.onnx_model.io.storage import inline_functions, load_model
from opgraft.onnx_model.metadata import detector
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base import nodes
from opgraft.runtime.loader import engine_path, load
from opgraft.runtime.model import Model
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.verification import cases
from opgraft.verification.subjects import source_of

_LARGE_WEIGHT = 1024  # elements
# The inputs of each operator whose values decide the size of its results.
_SIZE_SLOTS: dict[str, Collection[int]] = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "ConstantOfShape"), (0,)),
    **dict.fromkeys(("ImageDecoder", "NonZero", "StringNormalizer", "StringSplit", "Unique"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "Compress", "DFT", "Expand"), (1,)),
    **dict.fromkeys(("OneHot", "Pad", "Split", "SplitToSequence", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("Range", "NonMaxSuppression", "MelWeightMatrix"), range(5)),
    **dict.fromkeys(("Resize", "Slice", "Upsample"), range(1, 5)),
    "If": (0,),
    "MaxUnpool": (2,),
    "Reshape": (1,),
    "STFT": (1, 3),
}
_READING_NO_VALUES = {"EyeLike", "RandomNormalLike", "RandomUniformLike"}

Extents = dict[str, Shape]  # for an input that decides an engine's shapes, its values


class ModelInfo:
    """One of the models to be timed. It holds neither weights nor a runtime's memory."""

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self.path, self.options, self.engine = path, options, None  # the options are for `load`
        self.profiles: list[Profile] = []
        self.value_inputs: set[str] = set()
        if engine_path(path):
            with self.load() as engine:
                assert isinstance(engine, EngineModel)
            self.engine, self.profiles = engine, engine.profiles
            self.inputs, self.defaults, self.limits = engine.inputs, engine.defaults, engine.limits
            self.value_inputs, self.detections = engine.value_inputs, engine.detections
            model = None
            with contextlib.suppress(FileError):
                model = source_of(path, engine.manifest, None)
        else:
            model = load_model(path)
            self.inputs, self.defaults = tensors.input_specs(model), tensors.default_specs(model)
            self.limits = read_limits(model, str(path))
            outputs = [spec.name for spec in tensors.output_specs(model)]
            self.detections = detector.read_detections(model.metadata_props, outputs)
        self.graph = model  # an engine's ONNX model may be gone
        if model:
            external_data.replace_tensors(model, _blank)

    def load(self) -> Model:
        return load(self.path, **self.options)

    def _profile(self, given: Mapping[str, Shape]) -> Profile:
        with contextlib.suppress(ArgumentError):
            return self.profiles[choose_profile(self.profiles, given) if given else 0]
        return self.profiles[0]

    def typical(self, given: Mapping[str, Shape]) -> Extents:
        """Choose shapes for the inputs that have none, to suit those that are given."""
        if not self.engine:
            assert self.graph
            return default_shapes(self.graph, given) | dict(given)
        _, best = next(cases.points([self._profile(given)], self.limits, ("opt",)))
        shaped = [spec for spec in self.inputs if spec.name not in self.value_inputs]
        return best | tensors.guess_shapes(shaped, given, best) | dict(given)

    def nearest(self, extents: Extents, given: Mapping[str, Shape]) -> Extents:
        """Move the shapes that are not given towards some that this model takes."""
        moved = dict(extents)
        for spec in self.inputs:
            if self.engine:
                low, _, high = self._profile(given)[spec.name]
            else:
                low = tuple(e if isinstance(e, int) else 0 for e in spec.shape or ())
                high = tuple(e if isinstance(e, int) else MAX_EXTENT for e in spec.shape or ())
            if spec.name not in given and len(low) == len(extents.get(spec.name, ())) > 0:
                moved[spec.name] = tuple(map(int, np.clip(extents[spec.name], low, high)))
        return self.limits.nearest(moved, keep=given)


def _blank(weight: ir.TensorProtocol) -> ir.TensorProtocol:
    """Keep only a large weight's type and shape. A small one may hold sizes, so it is copied."""
    if weight.dtype == ir.DataType.STRING:
        return weight
    zeros = np.broadcast_to(np.zeros((), weight.dtype.numpy()), weight.shape.numpy())
    values = zeros if weight.size >= _LARGE_WEIGHT else weight.numpy().copy()
    return ir.Tensor(values, weight.dtype, name=weight.name)


def _passes_values(value: ir.Value, _: ir.Value, node: ir.Node | None) -> bool:
    if node and node.op_type == "CastLike":
        return value is node.inputs[0]
    return not (node and node.op_type in _READING_NO_VALUES)


def _inputs_that_decide_sizes(node: ir.Node) -> list[ir.Value | None]:
    if node.op_type == "Loop":
        count, condition = [*node.inputs, None][:2]
        return [count, condition, condition and bodies(node)[0].outputs[0]]
    slots = _SIZE_SLOTS.get(node.op_type, ())
    if node.domain == nodes.DOMAIN:
        slots = nodes.record_of(node).description.size_inputs
    return [value for slot, value in enumerate(node.inputs) if slot in slots]


def work_that_depends_on_values(info: ModelInfo, shapes: Mapping[str, Shape]) -> str | None:
    """Describe an output's size, or else a loop, that depends on the inputs' values."""
    if not info.graph:
        return None
    model = inline_functions(info.graph)
    flow, walker = Flow(model), ShapeWalker(model, shapes, trust_declared=True)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    varying = flow.downstream(inputs, _passes_values)
    causes = {
        output: node
        for node in model.graph.all_nodes()
        if any(value in varying for value in _inputs_that_decide_sizes(node))
        for output in node.outputs
    }
    loops = [node for node in causes.values() if node.op_type == "Loop"]
    unknown = [value for value in causes if walker.shape(value) is None]
    starts = flow.downstream(unknown, lambda _, value, __: walker.shape(value) is None)
    named = {size for spec in tensors.input_specs(model) for size in spec.shape or ()} - {None}
    for value, spec in zip(model.graph.outputs, tensors.output_specs(model), strict=True):
        is_open = spec.shape is None or any(not isinstance(n, int) for n in {*spec.shape} - named)
        if value in starts and is_open:
            node = causes[starts[value]]
            return (
                f"the size of output {spec.name!r} depends on the inputs' values, through node "
                f"{nodes.label(node)!r} ({node.op_type})"
            )
    # A detector's loops are those of NMS, and it is timed on real images.
    if loops and not info.detections:
        name = nodes.label(loops[0])
        return f"the number of iterations of {name!r} depends on the inputs' values"
    return None
