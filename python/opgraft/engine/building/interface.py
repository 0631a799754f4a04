"""A model's inputs and outputs: as TensorRT needs them declared, and as it then builds them."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import TensorProto

from opgraft.engine.backend import numpy_dtype
from opgraft.engine.file import manifest
from opgraft.engine.profiles import MAX_RANK, Profile, shape_text
from opgraft.engine.workarounds.integers import CARRIERS
from opgraft.errors import ArgumentError, OpgraftError, OpgraftWarning
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis.shapes import ShapeWalker
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import nodes

_ENDS = ("minimum", "optimum", "maximum")


def _ends(
    profiles: Sequence[Profile], specs: Sequence[TensorSpec]
) -> Iterator[tuple[str, dict[str, Shape]]]:
    """Yield each different set of the dynamic inputs' shapes, with its name."""
    seen: list[dict[str, Shape]] = [{}]
    for number, profile in enumerate(profiles, 1):
        owner = f"profile {number}'s" if len(profiles) > 1 else "the profile's"
        dynamic = [
            spec.name
            for spec in specs
            if spec.is_dynamic
            and spec.name in profile
            and all(map(spec.accepts, profile[spec.name]))
        ]
        for end in (2, 0, 1):
            if (shapes := {name: profile[name][end] for name in dynamic}) not in seen:
                seen.append(shapes)
                yield f"{owner} {_ENDS[end]}", shapes


def enforce(limits: Limits, profiles: Sequence[Profile], specs: Sequence[TensorSpec]) -> None:
    for name, shapes in _ends(profiles, specs):
        try:
            limits.check(shapes)
        except ArgumentError as error:
            raise ArgumentError(f"at {name}, {error}") from None


def impossible(source: Source, profiles: Sequence[Profile]) -> list[str]:
    """Describe the ends at which a node cannot run. TensorRT accepts many of them."""
    model = source.ir()
    found: dict[ir.Node, str] = {}
    regardless: set[ir.Node] | None = None
    for name, shapes in _ends(profiles, tensors.input_specs(source.model)):
        for node, cause in ShapeWalker(model, shapes).faults():
            # ONNX is stricter than the runtimes. A fault at any size is no fault of the profile.
            if regardless is None:
                trial = ShapeWalker(model, {})
                regardless = {fault.node for fault in trial.faults()}
            if node not in regardless:
                sizes = ", ".join(f"{tensor}={shape_text(s)}" for tensor, s in shapes.items())
                found.setdefault(
                    node,
                    f"the model cannot run at {name}, {sizes}: node {nodes.label(node)!r} "
                    f"({node.op_type}) fails, as {cause}",
                )
                break
    return list(found.values())


_ENGINE_TYPES = {
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, *CARRIERS),
}


def _drop_defaults(graph: onnx.GraphProto, named: Collection[str]) -> None:
    """An engine has no optional inputs. One with a default is a constant, unless it is named."""
    inputs = {value.name for value in graph.input if value.name in named}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in inputs:
            del graph.initializer[index]
    constants = {weight.name for weight in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in constants:
            del graph.input[index]


def _unusable_type(value: onnx.ValueInfoProto) -> str | None:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind not in (None, "tensor_type"):
        return f"of type {kind.removesuffix('_type').replace('_', ' ')}"
    if tensor.elem_type and tensor.elem_type not in _ENGINE_TYPES:
        known = tensor.elem_type in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(tensor.elem_type).lower() if known else tensor.elem_type
        return f"of type {name}"
    if len(tensor.shape.dim) > MAX_RANK:
        return f"of rank {len(tensor.shape.dim)}"
    return None


def _check_types(graph: onnx.GraphProto) -> None:
    faults = [
        f"{role} {value.name!r} is {fault}"
        for role, values in (("input", graph.input), ("output", graph.output))
        for value in values
        if (fault := _unusable_type(value))
    ]
    faults += [f"input {v.name!r} has no type" for v in graph.input if not v.type.ListFields()]
    if faults:
        raise OpgraftError(
            f"{', and '.join(faults)}. An engine takes and gives only tensors of up to {MAX_RANK} "
            "dimensions that hold bool, signed integers, uint8, or floats of 16 bits or more; "
            "change the model's interface, or run it in ONNX Runtime"
        )


def _check_wiring(model: onnx.ModelProto) -> None:
    made = {"", *(name for node in nodes.all_nodes(model) for name in node.output)}
    for graph in nodes.graphs(model.graph):
        made |= nodes.given_names(graph) | {w.values.name for w in graph.sparse_initializer}
    for node in nodes.all_nodes(model):
        missing = [name for name in node.input if name not in made]
        if missing or not node.output or (node.op_type == "Constant" and not node.attribute):
            fault = f"reads {missing[0]!r}, which nothing makes" if missing else "gives nothing"
            raise OpgraftError(
                f"the model's graph is invalid: node {nodes.label(node)!r} {fault}; export it again"
            )


def _fix_ranks(model: onnx.ModelProto, profile: Profile) -> None:
    """Give inputs of any rank the rank of their profile."""
    open_ranks = {spec.name for spec in tensors.input_specs(model) if spec.shape is None}
    for value in tensors.any_rank_values(model):
        value.type.tensor_type.ClearField("shape")
        value.doc_string = ""
    for value in model.graph.input:
        if value.name in open_ranks and value.name in profile:
            value.type.tensor_type.shape.SetInParent()
            for _ in profile[value.name].min:
                value.type.tensor_type.shape.dim.add()


def declare(model: onnx.ModelProto, profiles: Sequence[Profile]) -> None:
    """Settle, in place, all that ONNX Runtime lets a model leave open and TensorRT does not."""
    _drop_defaults(model.graph, {name for profile in profiles for name in profile})
    model.ir_version = max(model.ir_version, 4)  # before which every weight had to be an input
    _check_wiring(model)
    _check_types(model.graph)
    _fix_ranks(model, profiles[0])


def describe(tensor: Any, specs: Sequence[TensorSpec], is_input: bool) -> manifest.Tensor:
    """Describe a network tensor, with the model's names for its dynamic dimensions."""
    spec = next((spec for spec in specs if spec.name == tensor.name), None)
    dtype = numpy_dtype(tensor.name, tensor.dtype)
    if spec and spec.dtype not in (dtype, tensors.UNKNOWN):
        warnings.warn(
            f"{tensor.name!r} is {spec.dtype} in the model, and TensorRT makes it {dtype}",
            OpgraftWarning,
            stacklevel=2,
        )
    extents = list(tensor.shape)
    declared = spec.shape if spec and spec.shape and len(spec.shape) == len(extents) else None
    return manifest.Tensor(
        name=tensor.name,
        dtype=dtype.name,
        shape=[
            extent if extent >= 0 else name if isinstance(name, str) else None
            for extent, name in zip(extents, declared or [None] * len(extents), strict=True)
        ],
        decides_shapes=is_input and tensor.is_shape_tensor,
    )
