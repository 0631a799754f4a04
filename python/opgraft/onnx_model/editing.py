"""A model as an onnx-ir graph, with every value typed and every name unique, and back again."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass

from opgraft.errors import OpgraftError
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import custom_nodes
from opgraft.operators.base import nodes, standard_forms
from opgraft.operators.base.arrays import Array


class NamePool:
    """Hands out names that are not taken, each once."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._numbers = itertools.count(1)

    def fresh(self, wish: str) -> str:
        found = wish
        while found in self._taken:
            found = f"{wish}_{next(self._numbers)}"
        self._taken.add(found)
        return found


MODULE_KEY = nodes.MODULE_KEY

_LARGE_BYTES = 1 << 14
_FUSED = (
    "Attention",
    "Conv",
    "Embedding",
    "Gelu",
    "Gemm",
    "MatMul",
    "NBits",
    "Norm",
    "Normalization",
)
_MAPS = "opgraft.maps"
_SHAPE = "opgraft.shape"


def name(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def outputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name]


def given(graph: ir.Graph) -> list[ir.Value]:
    """Return the values that no node computes."""
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values()]))


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from given(graph)
        yield from (value for node in graph for value in outputs(node))


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def is_weight(value: ir.Value) -> bool:
    """One that is also an input is only a default."""
    return value.is_initializer() and not value.is_graph_input()


def inferred_shape(value: ir.Value) -> ir.Shape | None:
    shape: ir.Shape | None = value.meta.get(_SHAPE)
    return shape


def declare_shape(value: ir.Value) -> None:
    """Give a value its inferred shape, if it has none, without the names that inference invents."""
    if value.shape is None and (inferred := inferred_shape(value)) is not None:
        value.shape = ir.Shape([None if str(n).startswith("unk__") else n for n in inferred])


def retype(value: ir.Value, dtype: ir.DataType) -> None:
    # Clones share their type objects, so one is never changed in place.
    def rebuilt(kind: ir.TypeProtocol | None) -> ir.TypeProtocol:
        if isinstance(kind, ir.SequenceType | ir.OptionalType):
            return type(kind)(rebuilt(kind.elem_type))
        return ir.TensorType(dtype)

    value.type = rebuilt(value.type)


class Editor(NamePool):
    """Adds nodes and values to a model, under names that it does not have yet."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__([*map(name, all_values(model)), *map(name, model.graph.all_nodes())])
        if "" not in model.opset_imports:
            model.opset_imports[""] = model.opset_imports.get("ai.onnx", 18)

    def apply(
        self,
        op_type: str,
        value: ir.Value,
        dtype: ir.DataType,
        inside: ir.Graph | None = None,
        **attributes: int,
    ) -> ir.Value:
        """Put a node of one input right after `value` is made, or first `inside` a subgraph."""
        suffix = dtype.numpy().name if op_type == "Cast" else op_type.lower()
        result = ir.Value(name=self.fresh(f"{value.name}_{suffix}"), type=ir.TensorType(dtype))
        label = self.fresh(f"{op_type.lower()}_{result.name}")
        node = ir.node(op_type, [value], attributes, outputs=[result], name=label)
        graph, producer = value.graph if inside is None else inside, value.producer()
        assert graph is not None
        if producer is not None and producer.graph is graph:
            graph.insert_after(producer, node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType, inside: ir.Graph | None = None) -> ir.Value:
        return self.apply("Cast", value, dtype, inside, to=int(dtype))


def take_over_output(old: ir.Value, new: ir.Value) -> None:
    """Make `new` the graph's output in place of `old`, under the same name."""
    graph = old.graph
    assert graph is not None
    old.name, new.name = new.name, old.name
    new.metadata_props.update(old.metadata_props)
    new.shape, new.doc_string = old.shape, old.doc_string
    old.shape = old.doc_string = None
    for slot, value in enumerate(graph.outputs):
        if value is old:
            graph.outputs[slot] = new


def remove_unused(model: ir.Model) -> None:
    """Drop the nodes and weights that no output needs. The inputs stay."""
    RemoveUnusedNodesPass()(model)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array[tuple(places.T) if places.ndim == 2 else np.unravel_index(places, array.shape)] = values
    return numpy_helper.from_array(array, sparse.values.name)


def _holds_map(kind: onnx.TypeProto) -> bool:
    inner = kind.WhichOneof("value")
    if inner in ("sequence_type", "optional_type"):
        return _holds_map(getattr(kind, inner).elem_type)
    return bool(inner == "map_type")


def _deserialize(proto: onnx.ModelProto) -> ir.Model:
    """onnx-ir has neither sparse tensors nor maps."""
    maps: dict[str, onnx.TypeProto] = {}
    for graph in nodes.graphs(proto.graph):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]
        for node in graph.node:
            if node.op_type == "Constant" and [a.name for a in node.attribute] == ["sparse_value"]:
                dense = _dense(node.attribute[0].sparse_tensor)
                node.attribute[0].CopyFrom(helper.make_attribute("value", dense))
    declared = [*proto.graph.input, *proto.graph.output, *proto.graph.value_info]
    for value in declared:
        if _holds_map(value.type):
            maps[value.name] = onnx.TypeProto.FromString(value.type.SerializeToString())
            value.ClearField("type")
    try:
        model = ir.serde.deserialize_model(proto)
    finally:
        for value in declared:
            if value.name in maps:
                value.type.CopyFrom(maps[value.name])
    model.meta[_MAPS] = maps
    return model


def _make_names_unique(model: ir.Model) -> None:
    """ONNX lets sibling subgraphs share names, and nodes go without one."""
    editor = Editor(model)
    for node in model.graph.all_nodes():
        node.name = node.name or f"{node.op_type}_{node.outputs[0].name if node.outputs else ''}"
    for items in (list(all_values(model)), list(model.graph.all_nodes())):
        seen = set()
        for item in items:
            if item.name in seen:
                item.name = editor.fresh(f"{item.name}_again")
            seen.add(item.name)


def _stand_in_for_fused_nodes(outline: onnx.ModelProto) -> None:
    """ONNX does not know ONNX Runtime's own operators. A Reshape passes on a type, and no shape."""
    size = helper.make_tensor_value_info("opgraft.some_shape", onnx.TensorProto.INT64, [None])
    outline.graph.input.append(size)
    for node in nodes.all_nodes(outline):
        if node.domain == "com.microsoft" and node.op_type.endswith(_FUSED):
            like = node.input[2 if node.op_type.startswith("Embed") else 0]
            if not node.op_type.startswith("Q"):
                node.CopyFrom(helper.make_node("Reshape", [like, size.name], node.output[:1]))


def _infer_types(model: ir.Model) -> None:
    outline, _ = without_weights(copy(model))
    for declared in tensors.any_rank_values(outline):
        declared.type.tensor_type.ClearField("shape")
    _stand_in_for_fused_nodes(outline)
    # ONNX Runtime runs some graphs that ONNX calls invalid. Their values stay untyped.
    with contextlib.suppress(OpgraftError):
        types = tensors.value_types(outline)
        for value in all_values(model):
            if (kind := types.get(name(value))) and not _holds_map(kind):
                value.type = value.type or ir.serde.deserialize_type_proto_for_type(kind)
                value.meta[_SHAPE] = ir.serde.deserialize_type_proto_for_shape(kind)


def from_proto(proto: onnx.ModelProto, *, keep_plugins: bool = False) -> ir.Model:
    """Other people's functions are inlined. `keep_plugins` spares those that name a plugin."""
    try:
        model = _deserialize(proto)
        spared = {
            node.op_identifier()
            for node in model.graph.all_nodes()
            if keep_plugins and "plugin_namespace" in node.attributes
        }
        forms = custom_nodes.with_standard_forms(proto)
        spared |= {key for key in model.functions if key[0] == nodes.DOMAIN or key[:2] in forms}
        if model.functions.keys() - spared:
            InlinePass(lambda function: function.identifier() not in spared)(model)
        model.graph.sort()
    except (ir.serde.SerdeError, ir.passes.PassError, ValueError) as error:
        raise OpgraftError(
            f"the model's graph is invalid: {error.__cause__ or error}; export it again"
        ) from error
    if model.ir_version < 4:  # until then, every weight had to be an input too
        model.ir_version = 4
        for weight in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(weight)
    for weight in model.graph.initializers.values():
        # Protobuf copies a tensor each time that it is read.
        held = weight.const_value
        if isinstance(held, ir.TensorProtoTensor) and _can_be_fed(held):
            weight.const_value = ir.Tensor(held.numpy(), held.dtype, name=held.name)
    _make_names_unique(model)
    _infer_types(model)
    return model


def copy(model: ir.Model) -> ir.Model:
    """Return a model that can be edited apart. The two share their weights."""
    clone = model.clone()
    clone.meta.update(model.meta)
    return clone


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    maps = model.meta.get(_MAPS, {})
    for value in (*proto.graph.input, *proto.graph.output):
        if value.name in maps:
            value.type.CopyFrom(maps[value.name])
    return proto


def at_opset(model: ir.Model, version: int) -> ir.Model:
    """Return the model itself if its opset is that new, and otherwise a raised copy."""
    if model.opset_imports.get("", version) >= version:
        return model
    proto = to_proto(model)
    standard_forms.raise_opset(proto, version)
    return from_proto(proto, keep_plugins=True)


def _can_be_fed(tensor: ir.TensorProtocol) -> bool:
    return (
        tensor.dtype != ir.DataType.STRING
        and tensor.dtype.numpy().isbuiltin == 1
        and not isinstance(tensor, ir.ExternalTensor)
        and tensor.nbytes >= _LARGE_BYTES
    )


def without_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Turn the model's large weights into inputs, and return it with their values.

    A session then opens in milliseconds and copies no weight, whatever the model's size.
    """
    weights = {}
    for value in list(model.graph.initializers.values()):
        held = value.const_value
        if held is not None and _can_be_fed(held):
            weights[name(value)] = held.numpy()
            del model.graph.initializers[name(value)]
            value.const_value, value.shape = None, ir.Shape(held.shape.numpy())
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return to_proto(model), weights
