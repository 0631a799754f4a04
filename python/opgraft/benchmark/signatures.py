"""Finds where the values of a model's inputs decide how much work it does."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from opgraft.engine.profiles import MAX_EXTENT, Profile
from opgraft.errors import ArgumentError
from opgraft.inputs.generated.shapes import default_shapes
from opgraft.inputs.generated.uses import InputUses, weightless
from opgraft.onnx_model import tensors
from opgraft.onnx_model.io.loading import read_model
from opgraft.onnx_model.metadata.detector import read_detections
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base import nodes
from opgraft.runtime.loader import engine_path
from opgraft.runtime.model import InputNames, Model, names_of
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.runtime.tensorrt.session import choose_profile
from opgraft.verification import cases

Extents = dict[str, Shape]  # for an input that decides an engine's shapes, its values

_DATA_FIELDS = "raw_data", "float_data", "double_data", "int32_data", "int64_data"


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Empty the weights that an outline leaves out. Only a new message gives the memory back."""
    small = {weight.name for weight in tensors.outline(model).graph.initializer}
    for weight in model.graph.initializer:
        for name in () if weight.name in small else _DATA_FIELDS:
            weight.ClearField(name)
    return onnx.ModelProto.FromString(model.SerializeToString())


class Entrant:
    """One of the models to be timed. It holds neither weights nor a runtime's memory."""

    def __init__(self, path: Path, load: Callable[[Path], Model]) -> None:
        self.path, self.engine = path, None
        self.profiles: list[Profile] = []
        self.value_inputs: set[str] = set()
        if engine_path(path):
            with load(path) as engine:
                assert isinstance(engine, EngineModel)
            self.engine, self.profiles = engine, engine.profiles
            self.inputs, self.defaults, self.limits = engine.inputs, engine.defaults, engine.limits
            self.value_inputs, source = engine.value_inputs, cases.findable_source(engine, path)
        else:
            source = read_model(path)
            self.inputs = tensors.input_specs(source.model)
            self.defaults = tensors.default_specs(source.model)
            self.limits = read_limits(source.model, source.name)
        # An engine's ONNX model may be gone.
        self.graph = _without_weights(source.model) if source else None
        self.detections = self.engine.detections if self.engine else None
        if self.graph:
            metadata = {entry.key: entry.value for entry in self.graph.metadata_props}
            self.detections = read_detections(metadata, [v.name for v in self.graph.graph.output])

    @property
    def input_names(self) -> InputNames:
        return names_of(self.inputs, self.defaults)

    def check(self, extents: Mapping[str, Shape]) -> None:
        cases.check_fit(self.engine or self, extents)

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


# The inputs of each operator whose values decide the size of its results.
_SIZE_SLOTS: dict[str, Collection[int]] = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "ConstantOfShape"), (0,)),
    **dict.fromkeys(("ImageDecoder", "NonZero", "StringNormalizer", "StringSplit", "Unique"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "Compress", "DFT", "Expand"), (1,)),
    **dict.fromkeys(("OneHot", "Pad", "Split", "SplitToSequence", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("Range", "NonMaxSuppression", "MelWeightMatrix"), range(5)),
    **dict.fromkeys(("Resize", "Slice", "Upsample"), range(1, 5)),
    "MaxUnpool": (2,),
    "Reshape": (1,),
    "STFT": (1, 3),
}
_READ_ONLY_SIZES = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}


def _size_slots(node: onnx.NodeProto) -> Collection[int]:
    if node.domain == nodes.DOMAIN:
        return nodes.record_of(node).description.size_inputs
    return _SIZE_SLOTS.get(node.op_type, ())


class Dependence:
    """Follows the inputs' values through the graph, to the nodes that turn values into sizes."""

    def __init__(self, model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> None:
        self._sketch, specs = InputUses(model, shapes), tensors.input_specs(model)
        self._values = {spec.name for spec in specs}
        self._sizes: dict[str, onnx.NodeProto] = {}  # with the node at which that began
        self.loops: dict[str, None] = {}  # whose number of turns depends on the values
        self._follow(weightless(model).graph)
        given = {extent for spec in specs for extent in spec.shape or () if extent is not None}
        self.outputs = {
            spec.name: self._sizes[spec.name]
            for spec in tensors.output_specs(model)
            if spec.name in self._sizes
            and (spec.shape is None or any(not isinstance(e, int) for e in {*spec.shape} - given))
        }

    def _mark_sizes(self, names: Iterable[str], cause: onnx.NodeProto) -> None:
        for name in names:
            if self._sketch.shape(name) is None:
                self._sizes.setdefault(name, cause)

    def _pass_on(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        for source, target in zip(sources, targets, strict=False):
            if source in self._values:
                self._values.add(target)
            if source in self._sizes:
                self._mark_sizes([target], self._sizes[source])

    def _follow_bodies(self, node: onnx.NodeProto, bodies: Sequence[onnx.GraphProto]) -> None:
        for body in bodies:
            takes, gives = ([value.name for value in side] for side in (body.input, body.output))
            self._pass_on(node.input, takes)
            self._follow(body)
            if node.op_type == "Loop":
                self._pass_on(gives, takes[1:])
                self._follow(body)
                count, condition = [*node.input, ""][:2]
                if {count, condition, condition and gives[0]} & self._values:
                    self.loops[nodes.label(node)] = None
                    self._mark_sizes(node.output[len(node.input) - 2 :], node)
                    self._values.update(node.output)
            self._pass_on(gives[node.op_type == "Loop" :], node.output)
        if node.op_type == "If" and node.input[0] in self._values:
            self._values.update(node.output)
            self._mark_sizes(node.output, node)

    def _follow(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            if bodies := [a.g for a in node.attribute if a.HasField("g")]:
                self._follow_bodies(node, bodies)
                continue
            cause = next((self._sizes[name] for name in node.input if name in self._sizes), None)
            read = [] if node.op_type in _READ_ONLY_SIZES else list(node.input)
            read = read[:1] if node.op_type == "CastLike" else read
            slots = _size_slots(node)
            if cause is None and any(n in self._values for i, n in enumerate(read) if i in slots):
                cause = node
            if cause is not None:
                self._mark_sizes(node.output, cause)
            if cause is not None or not self._values.isdisjoint(read):
                self._values.update(filter(None, node.output))
