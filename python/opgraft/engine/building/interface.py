"""A model's inputs and outputs: how TensorRT needs them declared, and what it makes of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.engine import plan as manifest
from opgraft.engine.backend import numpy_dtype
from opgraft.engine.profiles import MAX_RANK, Profile, shape_text
from opgraft.errors import ArgumentError, OpgraftError, warn
from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.analysis.shapes import ShapeWalker
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import BFLOAT16

_POINTS = ("minimum", "optimum", "maximum")
# Booleans, signed integers, unsigned ones of up to 32 bits, and floats.
_ENGINE_TYPES = {BFLOAT16, *map(np.dtype, "?bhiqBHIefd")}


def profile_points(
    profiles: Sequence[Profile], specs: Sequence[TensorSpec]
) -> Iterator[tuple[str, dict[str, Shape]]]:
    """Yield each different set of the dynamic inputs' shapes, with its name."""
    seen: list[dict[str, Shape]] = [{}]
    for number, profile in enumerate(profiles, 1):
        owner = f"profile {number}'s" if len(profiles) > 1 else "the profile's"
        given = [spec for spec in specs if spec.is_dynamic and spec.name in profile]
        dynamic = [spec.name for spec in given if all(map(spec.accepts, profile[spec.name]))]
        for point in (2, 0, 1):
            if (shapes := {name: profile[name][point] for name in dynamic}) not in seen:
                seen.append(shapes)
                yield f"{owner} {_POINTS[point]}", shapes


def check_limits(limits: Limits, profiles: Sequence[Profile], specs: Sequence[TensorSpec]) -> None:
    for name, shapes in profile_points(profiles, specs):
        try:
            limits.check(shapes)
        except ArgumentError as error:
            raise ArgumentError(f"at {name}, {error}") from None


def find_shape_errors(model: ir.Model, profiles: Sequence[Profile]) -> list[str]:
    """Describe the profiles' shapes at which a node cannot run. TensorRT accepts many of them."""
    found: dict[ir.Node, str] = {}
    at_any_size: set[ir.Node] | None = None
    for name, shapes in profile_points(profiles, tensors.input_specs(model)):
        for node, cause in ShapeWalker(model, shapes).faults():
            # ONNX is stricter than the runtimes. An error at every size is not the profile's.
            if at_any_size is None:
                at_any_size = {fault.node for fault in ShapeWalker(model, {}).faults()}
            if node not in at_any_size:
                sizes = ", ".join(f"{tensor}={shape_text(s)}" for tensor, s in shapes.items())
                found.setdefault(
                    node,
                    f"the model cannot run at {name}, {sizes}: node {nodes.label(node)!r} "
                    f"({node.op_type}) fails, as {cause}",
                )
                break
    return list(found.values())


def _check_types(model: ir.Model) -> None:
    faults = []
    for role, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for spec in map(tensors.spec_of, values):
            is_inferred = role == "output" and spec.dtype == tensors.UNKNOWN
            is_tensor = spec.kind == "tensor" and not spec.optional
            if not (is_tensor and (is_inferred or spec.dtype in _ENGINE_TYPES)):
                faults.append(f"{role} {spec.name!r} is of type {spec.type_text}")
            elif len(spec.shape or ()) > MAX_RANK:
                faults.append(f"{role} {spec.name!r} is of rank {len(spec.shape or ())}")
    if faults:
        raise OpgraftError(
            f"{', and '.join(faults)}. An engine takes and gives only tensors of up to {MAX_RANK} "
            "dimensions that hold bool, signed integers, uint8, or floats of 16 bits or more; "
            "change the model's interface, or run it in ONNX Runtime"
        )


def _check_nodes(model: ir.Model) -> None:
    """The parser can crash on a broken graph."""
    known = set(editing.all_values(model))
    for node in model.graph.all_nodes():
        missing = [value.name for value in editing.inputs(node) if value not in known]
        if missing or not node.outputs or (node.op_type == "Constant" and not node.attributes):
            fault = f"reads {missing[0]!r}, which nothing makes" if missing else "gives nothing"
            raise OpgraftError(
                f"the model's graph is invalid: node {nodes.label(node)!r} {fault}; export it again"
            )


def _copy_passed_through(model: ir.Model) -> dict[str, str]:
    """An engine's tensors need different names, so an output that is an input becomes a copy."""
    graph, editor, renamed = model.graph, editing.Editor(model), {}
    outputs = list(dict.fromkeys(graph.outputs))
    graph.outputs.clear()
    for value in outputs:
        if value.is_graph_input():
            name = editor.fresh(f"{value.name}_output")
            renamed[name] = editing.name(value)
            copy = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=name))
            value = copy
        graph.outputs.append(value)
    return renamed


def declare(model: ir.Model, profiles: Sequence[Profile]) -> dict[str, str]:
    """Fix, in place, all that ONNX Runtime lets a model leave open and TensorRT does not.

    Returns the model's own name for each output that had to be renamed.
    """
    graph = model.graph
    model.ir_version = max(model.ir_version, 4)  # before which every weight had to be an input
    # An engine has no optional inputs. One with a default is a constant, unless a profile names it.
    for value in [value for value in graph.inputs if value.is_initializer()]:
        if any(value.name in profile for profile in profiles):
            del graph.initializers[editing.name(value)]
            value.const_value = None
        else:
            graph.inputs.remove(value)
    _check_nodes(model)
    _check_types(model)
    tensors.clear_any_rank(model)
    for value in (*graph.inputs, *graph.outputs):
        value.doc_string = None
        if value.shape is None and value.is_graph_input() and value.name in profiles[0]:
            value.shape = ir.Shape([None] * len(profiles[0][value.name].min))
    return _copy_passed_through(model)


def describe(tensor: Any, specs: Sequence[TensorSpec], is_input: bool) -> manifest.Tensor:
    """Describe a network tensor, with the model's names for its dynamic dimensions."""
    spec = next((spec for spec in specs if spec.name == tensor.name), None)
    dtype = numpy_dtype(tensor.name, tensor.dtype)
    if spec and spec.dtype not in (dtype, tensors.UNKNOWN):
        warn(f"{tensor.name!r} is {spec.dtype} in the model, and TensorRT makes it {dtype}")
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
