"""Tidies what a model declares about its values, in place, changing no result."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing, tensors
from opgraft.operators.base import nodes

# Where its own rule does not suit: the first may hide further constants, and the second is random.
_WANTED = {"ConstantOfShape": True, "Bernoulli": False}


def fold(model: ir.Model) -> ir.Model:
    """Return a folded copy. Quantised weights stay so, and no large constant is made of a small."""
    from onnxscript import optimizer  # which takes a second

    model = editing.copy(model)
    # Its own inference stops at the first node that is not ONNX's.
    for value in editing.all_values(model):
        editing.declare_shape(value)
    # A standard form serves every node of its type, so it has nothing to fold.
    functions = dict(model.functions)
    model.functions.clear()
    try:
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            input_size_limit=sys.maxsize,
            should_fold=lambda node: _WANTED.get(node.op_type),
        )
    except (RuntimeError, ir.passes.PassError) as error:
        raise OpgraftError(
            f"cannot fold the model's constants: {error.__cause__ or error}; leave --fold out"
        ) from error
    model.functions.update(functions)
    editing.remove_unused(model)
    # The new nodes need names, and their values types.
    return editing.from_proto(editing.to_proto(model), keep_plugins=True)


def _dimensions(kind: onnx.TypeProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    if (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        yield from _dimensions(getattr(kind, which).elem_type)
    else:
        yield from kind.tensor_type.shape.dim


def _decode(message: Any, field: str) -> None:
    if isinstance(name := getattr(message, field), bytes):
        setattr(message, field, name.decode(errors="backslashreplace"))


def decode_names(model: onnx.ModelProto) -> None:
    """Escape names that are not UTF-8. Old converters write them, and they arrive as bytes."""
    for graph in nodes.graphs(model.graph):
        values = (*graph.input, *graph.output, *graph.value_info)
        for named in (graph, *values, *graph.initializer, *graph.node):
            _decode(named, "name")
        for dimension in (d for value in values for d in _dimensions(value.type)):
            _decode(dimension, "dim_param")
        for names in (names for node in graph.node for names in (node.input, node.output)):
            for slot, name in enumerate(names):
                if isinstance(name, bytes):
                    names[slot] = name.decode(errors="backslashreplace")


def clear_placeholders(model: onnx.ModelProto) -> None:
    """Make dimensions such as "?" unknown. Runtimes take two of the same name to be equal."""
    for graph in nodes.graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            for dimension in _dimensions(value.type):
                if (
                    dimension.WhichOneof("value") == "dim_param"
                    and dimension.dim_param in tensors.PLACEHOLDERS
                ):
                    dimension.ClearField("dim_param")


def _is_untyped(kind: onnx.TypeProto) -> bool:
    return kind.WhichOneof("value") in (None, "tensor_type") and not kind.tensor_type.elem_type


def declare_output_types(model: onnx.ModelProto) -> None:
    """Give outputs that are only names the type that ONNX infers, where it infers one."""
    if not (untyped := [value for value in model.graph.output if _is_untyped(value.type)]):
        return
    outline = tensors.outline(model)
    del outline.graph.output[:]
    with contextlib.suppress(OpgraftError):  # the runtime will say what is wrong with the graph
        types = tensors.value_types(outline)
        for value in untyped:
            if value.name in types and not _is_untyped(types[value.name]):
                value.type.CopyFrom(types[value.name])
                if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField(
                    "shape"
                ):
                    value.type.tensor_type.shape.SetInParent()
                    value.doc_string = nodes.ANY_RANK
