"""Converts between protobuf and onnx-ir, for files, sessions and ONNX's type inference.

Use these functions in place of onnx-ir's own, which know neither maps nor sparse tensors. What a
file says only to satisfy ONNX's checker is gone from a model in memory.
"""

import contextlib
import io
import logging
import os
from collections.abc import Callable, Iterator
from copy import copy as shallow_copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from opgraft.errors import OpgraftError
from opgraft.onnx_model.io import external_data
from opgraft.onnx_model.io.external_data import FileTensor
from opgraft.operators.base import nodes

# onnx-ir logs what is odd about a graph. Without a handler, Python would print that.
logging.getLogger("onnx_ir.serde").addHandler(logging.NullHandler())

# What converters write for a dimension of any size. Runtimes take two with one name to be equal.
_PLACEHOLDERS = frozenset({"", "?", "*", "-1", "None", "null", "unk", "unknown"})
_LARGE_ELEMENTS = 1024  # a smaller tensor may hold shapes or axes, which inference must read
_HEADER = "ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string"
_PROTOBUF_LIMIT = 2**31

PATH = "opgraft.path"  # in a model's `meta`: the file that it was read from
TYPE = "opgraft.type"  # in a value's `meta`: a type that onnx-ir cannot hold, such as a map
_DATA_TYPES = frozenset(ir.DataType)

Weights = dict[str, ir.TensorProtocol]


def _invalid_graph(cause: object) -> OpgraftError:
    while isinstance(cause, BaseException) and cause.__cause__:
        cause = cause.__cause__
    return OpgraftError(f"the model's graph is invalid: {cause!s:.500}; export it again")


def graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph or a function in protobuf, and all of its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
                for inner in attribute.graphs or [attribute.g]:
                    yield from graphs(inner)


def _decode(message: Any, field: str) -> None:
    """Old converters write names that are not UTF-8, and protobuf returns those as bytes."""
    if isinstance(name := getattr(message, field), bytes):
        setattr(message, field, name.decode(errors="backslashreplace"))


def _clean_dimensions(kind: onnx.TypeProto) -> None:
    if (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        return _clean_dimensions(getattr(kind, which).elem_type)
    for dimension in kind.tensor_type.shape.dim:
        _decode(dimension, "dim_param")
        is_named = dimension.HasField("dim_param")
        if dimension.dim_value < 0 or (is_named and dimension.dim_param in _PLACEHOLDERS):
            dimension.ClearField("value")


def _dense(sparse: onnx.SparseTensorProto, path: Path | None) -> onnx.TensorProto:
    values, places = (
        _with_its_file(ir.serde.deserialize_tensor(part), path).numpy()
        for part in (sparse.values, sparse.indices)
    )
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array[tuple(places.T) if places.ndim == 2 else np.unravel_index(places, array.shape)] = values
    return numpy_helper.from_array(array, sparse.values.name)


def _clean(graph: onnx.GraphProto, path: Path | None) -> dict[str, onnx.TypeProto]:
    """Make a graph fit for onnx-ir. Return the types that had to be taken out, by name."""
    graph.initializer.extend(_dense(sparse, path) for sparse in graph.sparse_initializer)
    del graph.sparse_initializer[:]
    declared, hidden = (*graph.input, *graph.output, *graph.value_info), {}
    for named in (graph, *declared, *graph.initializer, *graph.node):
        _decode(named, "name")
    for value in declared:
        _clean_dimensions(value.type)
        if value.doc_string == nodes.ANY_RANK:
            value.type.tensor_type.ClearField("shape")
        if not _fits_ir(value.type):
            hidden[value.name] = shallow_copy(value.type)
            value.ClearField("type")
    for node in graph.node:
        for names in (node.input, node.output):
            for slot, name in enumerate(names):
                if isinstance(name, bytes):
                    names[slot] = name.decode(errors="backslashreplace")
        if node.op_type == "Constant" and [a.name for a in node.attribute] == ["sparse_value"]:
            dense = _dense(node.attribute[0].sparse_tensor, path)
            node.attribute[0].CopyFrom(helper.make_attribute("value", dense))
    return hidden


def _fits_ir(kind: onnx.TypeProto) -> bool:
    if (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        item = getattr(kind, which).elem_type
        is_untyped = item.WhichOneof("value") in (None, "tensor_type")
        return _fits_ir(item) and not (is_untyped and not item.tensor_type.elem_type)
    return which != "map_type" and kind.tensor_type.elem_type in _DATA_TYPES


def _with_its_file(tensor: ir.TensorProtocol, path: Path | None) -> ir.TensorProtocol:
    return FileTensor(tensor, path) if isinstance(tensor, ir.ExternalTensor) else tensor


def from_proto(proto: onnx.ModelProto, path: Path | None = None) -> ir.Model:
    """Convert a model whose data files lie beside `path`. The result takes over `proto`."""
    try:
        hidden, *_ = [_clean(graph, path) for graph in graphs(proto.graph)]
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, IndexError) as error:
        raise _invalid_graph(error) from error
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.name in hidden:
            value.meta[TYPE] = hidden[value.name]
    if model.ir_version < 4:  # until then, every weight had to be listed as an input too
        for weight in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(weight)
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    with contextlib.suppress(ValueError):  # a graph with a cycle can still be inspected
        model.graph.sort()
    external_data.replace_tensors(model, lambda tensor: _with_its_file(tensor, path))
    model.meta[PATH] = path
    return model


def declaration(value: ir.Value) -> onnx.ValueInfoProto:
    """Return what a file says about an input or output. Unlike `value.type`, it can be a map."""
    if TYPE in value.meta:
        return onnx.ValueInfoProto(name=value.name, type=value.meta[TYPE])
    return ir.serde.serialize_value(value)


def to_proto(model: ir.Model, for_a_file: bool = True) -> onnx.ModelProto:
    """External weights stay references to their files."""
    proto, graph = ir.serde.serialize_model(model), model.graph
    proto.ir_version = max(model.ir_version, 4)
    declared = (*proto.graph.input, *proto.graph.output)
    for value, entry in zip((*graph.inputs, *graph.outputs), declared, strict=True):
        if TYPE in value.meta:
            entry.type.CopyFrom(value.meta[TYPE])
        if for_a_file and value.doc_string == nodes.ANY_RANK:
            entry.type.tensor_type.shape.SetInParent()
    return proto


def check_nodes(model: ir.Model) -> None:
    """Refuse a graph with a value that comes from nowhere, or a node that gives nothing."""
    read = [value for graph in model.graphs() for value in graph.outputs]
    for node in model.graph.all_nodes():
        if not node.outputs or (node.op_type == "Constant" and not node.attributes):
            raise _invalid_graph(f"node {nodes.label(node)!r} gives nothing")
        read += filter(None, node.inputs)
    for value in read:
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise _invalid_graph(f"no node computes {value.name!r}")


def copy(model: ir.Model) -> ir.Model:
    """Return a model that can be edited on its own.

    The two share their weights and our standard forms, which are replaced and never edited.
    """
    try:
        graph = model.graph.clone()
        functions = [f if f.domain == nodes.DOMAIN else f.clone() for f in model.functions.values()]
    except RuntimeError as error:
        check_nodes(model)
        raise _invalid_graph("its nodes form a cycle") from error
    clone = ir.Model(graph, functions=functions, **{key: getattr(model, key) for key in _HEADER})
    clone.metadata_props.update(model.metadata_props)
    clone.meta.update(model.meta)
    return clone


def _is_large(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is not None and tensor.size >= _LARGE_ELEMENTS


def without_weights(
    model: ir.Model, keep: Callable[[ir.TensorProtocol], bool] | None = None, in_place: bool = False
) -> tuple[ir.Model, Weights]:
    """Return a copy in which the large and the external weights are inputs, and those weights.

    The copy is quick to serialise, whatever the model's size. `keep` chooses weights that stay.
    """
    model, weights = model if in_place else copy(model), {}
    for name, value in list(model.graph.initializers.items()):
        held = value.const_value
        if held and (_is_large(held) or isinstance(held, FileTensor)) and not (keep and keep(held)):
            weights[name] = held
            del model.graph.initializers[name]
            value.const_value, value.shape = None, ir.Shape(held.shape.numpy())
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return model, weights


def release_weights(model: ir.Model) -> None:
    """Free the weights of a model that is no longer needed.

    A graph holds cycles of references, so they would stay until the garbage collector runs.
    """
    model.functions.clear()  # its copies may share them
    nothing = ir.Tensor(np.zeros(0, np.float32))
    external_data.replace_tensors(model, lambda _: nothing)


def _in_one_folder(model: ir.Model) -> tuple[ir.Model, Path | None]:
    """Runtimes follow no links, so name each data file from a folder that really holds it."""
    by_file = {tensor.file: tensor for tensor in external_data.file_tensors(model)}
    if not by_file:
        return model, None
    real = {file: tensor.real_file() for file, tensor in by_file.items()}
    folder = Path(os.path.commonpath([file.parent for file in real.values()]))

    def relocated(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, FileTensor):
            return tensor
        location = str(real[tensor.file].relative_to(folder))
        if not location.isprintable():  # protobuf takes only UTF-8
            return tensor.in_memory()
        place = location, tensor.offset, tensor.length
        return ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=tensor.name or "")

    model = model.clone()
    external_data.replace_tensors(model, relocated)
    return model, folder


def to_bytes(model: ir.Model) -> tuple[bytes, Path | None]:
    """Serialise a model for a session or a parser. Also return the folder of its data files."""
    model, folder = _in_one_folder(model)
    graph, rest = model.graph, shallow_copy(model)
    large = {name: w for name, w in graph.initializers.items() if _is_large(w.const_value)}
    rest.graph = ir.GraphView(  # type: ignore[assignment]
        graph.inputs,
        graph.outputs,
        nodes=graph,
        initializers=[w for name, w in graph.initializers.items() if name not in large],
        opset_imports=graph.opset_imports,
        name=graph.name,
    )
    # Protobuf merges messages that follow each other. So only one weight is copied at a time.
    with io.BytesIO() as buffer:
        buffer.write(to_proto(rest, for_a_file=False).SerializeToString())
        for name, weight in large.items():
            tensor, part = weight.const_value, onnx.ModelProto()
            assert tensor is not None
            is_inside = not isinstance(tensor, ir.ExternalTensor)
            if is_inside and buffer.tell() + tensor.nbytes >= _PROTOBUF_LIMIT:
                raise OpgraftError(
                    "the model has more than 2 GB of weights in memory, which protobuf cannot "
                    "hold; save it with external data, and pass the file"
                )
            ir.serde.serialize_tensor_into(entry := part.graph.initializer.add(), tensor)
            entry.name = name
            buffer.write(part.SerializeToString())
        return buffer.getvalue(), folder


# ONNX Runtime's own operators with these endings return the type of their first input.
_FUSED = (
    *("Attention", "Conv", "Embedding", "Gelu", "Gemm"),
    *("MatMul", "NBits", "Norm", "Normalization"),
)


def _replace_fused_nodes(proto: onnx.ModelProto) -> None:
    """ONNX does not know ONNX Runtime's own operators. A Reshape passes on a type, and no shape."""
    size = helper.make_tensor_value_info("opgraft.some_shape", onnx.TensorProto.INT64, [None])
    proto.graph.input.append(size)
    for node in (node for graph in graphs(proto.graph) for node in graph.node):
        is_fused = node.domain == "com.microsoft" and node.op_type.endswith(_FUSED)
        if is_fused and not node.op_type.startswith("Q"):
            like = node.input[2 if node.op_type.startswith("Embed") else 0]
            node.CopyFrom(helper.make_node("Reshape", [like, size.name], node.output[:1]))


def inferred_types(model: ir.Model, data_prop: bool = False) -> dict[ir.Value, ir.TypeAndShape]:
    """Run ONNX's inference. Return nothing if it rejects the graph, which a runtime may not."""
    proto = to_proto(without_weights(model)[0], for_a_file=False)
    _replace_fused_nodes(proto)
    try:
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=data_prop)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    found = {}
    for graph, inferred in zip(model.graphs(), graphs(proto.graph), strict=True):
        entries = (*inferred.input, *inferred.value_info, *inferred.output)
        kinds = {e.name: e.type for e in entries if e.type.WhichOneof("value") and _fits_ir(e.type)}
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if kind := kinds.get(value.name):
                found[value] = ir.TypeAndShape(
                    ir.serde.deserialize_type_proto_for_type(kind),
                    ir.serde.deserialize_type_proto_for_shape(kind),
                )
        for weight in graph.initializers.values():
            found[weight] = ir.TypeAndShape(weight.type, weight.shape)
    return found
