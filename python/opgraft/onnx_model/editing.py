"""Helpers for editing a graph: unique names, known types, and adding or replacing nodes."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from opgraft.onnx_model import custom_nodes
from opgraft.onnx_model.io import serde, storage
from opgraft.operators.base import nodes, writer
from opgraft.operators.base.writer import Value, Writer

_SHAPE = "opgraft.shape"  # in a value's `meta`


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


def name(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def outputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name]


def only_reader(value: ir.Value) -> ir.Node | None:
    if value.is_graph_output() or len(value.uses()) != 1:
        return None
    (reader,) = value.consumers()
    return reader if reader.graph is value.graph else None


def subgraphs(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    """Yield a node's branches or its body, each with the name of its attribute."""
    for key, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield key, attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from ((key, graph) for graph in attribute.as_graphs())


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of a weight or of a Constant node. Other values have none."""
    try:
        return None if value is None else ir.convenience.get_const_tensor(value)
    except ValueError:  # a malformed Constant, which the runtime will report
        return None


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


def known_shape(value: ir.Value | None) -> tuple[int | ir.SymbolicDim, ...] | None:
    """Return the declared shape, or else the inferred one."""
    if value is None:
        return None
    known = inferred_shape(value) if value.shape is None else value.shape
    return None if known is None else tuple(known)


def declare_shape(value: ir.Value) -> None:
    """Give a value its inferred shape, if it has none, without the names that inference invents."""
    if value.shape is None and (inferred := inferred_shape(value)) is not None:
        value.shape = ir.Shape([None if str(n).startswith("unk__") else n for n in inferred])


def retype(value: ir.Value, dtype: ir.DataType) -> None:
    value.type = copy.deepcopy(value.type)  # clones share their type objects
    value.dtype = dtype


class Editor(NamePool):
    """Adds nodes and values to a model, under names that it does not have yet."""

    def __init__(self, model: ir.Model) -> None:
        taken = {*map(name, all_values(model)), *map(name, model.graph.all_nodes())}
        # The nodes that replace one node share a prefix, which ends in a slash.
        super().__init__(taken | {text.rpartition("/")[0] for text in taken})
        self.opset = model.opset_imports.setdefault("", writer.OPSET)

    def cast(self, value: ir.Value, dtype: ir.DataType, inside: ir.Graph | None = None) -> ir.Value:
        """Put a Cast right after `value` is made, or first `inside` a subgraph."""
        result = ir.val(self.fresh(f"{value.name}_{dtype.numpy().name}"), dtype)
        label = self.fresh(f"cast_{result.name}")
        node = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=label)
        graph, producer = value.graph if inside is None else inside, value.producer()
        assert graph is not None
        if producer is not None and producer.graph is graph:
            graph.insert_after(producer, node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        return result


def replace_node(editor: Editor, node: ir.Node, write: Callable[..., Sequence[Value]]) -> None:
    """Replace a node by what `write(op, *inputs)` writes, in the operators of opset 18.

    An input that the node leaves out is None. The results take over the names of its outputs.
    """
    graph = node.graph
    assert graph is not None
    op = Writer(editor.fresh(f"{nodes.label(node)}_standard") + "/")
    results = write(op, *(value and op.value(value) for value in node.inputs))
    written, made = op.take(results, editor.opset), [result.raw for result in results]
    for new in written:
        new.metadata_props.update(node.metadata_props)
    for old, value in zip(node.outputs, made, strict=True):
        value.doc_string = old.doc_string
        value.meta.update(old.meta)
        value.metadata_props.update(old.metadata_props)
    ir.convenience.replace_nodes_and_values(graph, node, [node], written, node.outputs, made)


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


def name_nodes(model: ir.Model) -> None:
    """Give each node a name of its own. Runtimes report a node by its name alone."""
    taken: set[str] = set()
    counts = collections.Counter[str]()
    for node in model.graph.all_nodes():
        node.name = label = nodes.label(node)
        while node.name in taken:
            counts[label] += 1
            node.name = f"{label} #{counts[label] + 1}"
        taken.add(node.name)


def infer_types(model: ir.Model) -> None:
    """Give a type to each value for which ONNX can infer one. See also `inferred_shape`."""
    for value, inferred in serde.inferred_types(model).items():
        value.type = value.type or inferred.type
        value.meta[_SHAPE] = inferred.shape


def _is_worth_unpacking(tensor: ir.TensorProtocol) -> bool:
    """Protobuf copies a tensor each time that it is read."""
    is_plain = tensor.dtype != ir.DataType.STRING and tensor.dtype.numpy().isbuiltin == 1
    return isinstance(tensor, ir.TensorProtoTensor) and is_plain and tensor.nbytes >= 1 << 14


def normalized(model: ir.Model, *, keep_plugins: bool = False) -> ir.Model:
    """Return a copy with unique names, inferred types, and other people's functions inlined.

    The functions of nodes that a kernel can compute stay. With `keep_plugins`, so do those of
    nodes that name a TensorRT plugin.
    """
    model = serde.copy(model)
    kept = custom_nodes.with_standard_forms(model) | {
        (node.domain, node.op_type)
        for node in model.graph.all_nodes()
        if keep_plugins and "plugin_namespace" in node.attributes
    }
    storage.inline(model, lambda function: (function.domain, function.name) not in kept)
    for weight in model.graph.initializers.values():
        if (held := weight.const_value) is not None and _is_worth_unpacking(held):
            weight.const_value = ir.Tensor(held.numpy(), held.dtype, name=held.name)
    name_nodes(model)
    values, seen = list(all_values(model)), set()
    names = NamePool(map(name, values))
    for value in values:
        if value.name in seen:  # ONNX lets sibling subgraphs share names
            value.name = names.fresh(f"{value.name}_again")
        seen.add(value.name)
    infer_types(model)
    return model
