"""Traces each node of ONNX Runtime's optimised graph back to the nodes of the model.

A value that is in both graphs divides both at the same place. So an optimised node computes what
the model computes between its result and the nearest such values before it.
"""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from dataclasses import replace

import onnx

from opgraft.benchmark.layers.steps import Origin, is_heavy, origin_of, principal
from opgraft.engine.building.parsing import name_nodes
from opgraft.onnx_model.analysis.contents import module_of
from opgraft.onnx_model.editing import MODULE_KEY
from opgraft.operators.base import nodes
from opgraft.runtime.ort.session import NOTES_THAT_CHOOSE_KERNELS

# Gives every node and value a tag as its name, which shows in whatever ONNX Runtime calls them.
# Its optimisers build new names around the old ones, in many ways. A tag can be found in all of
# them. It also keeps users' names out of the profile, in which ONNX Runtime does not escape quotes.


NODE_TAG, VALUE_TAG = re.compile("@n[0-9]+@"), re.compile("@v[0-9]+@")


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


class Tags:
    """Renames a model in place, and remembers its graph."""

    def __init__(self, model: onnx.ModelProto) -> None:
        # By tag, in the graph's order: each node under its own name, with its values' tags.
        self.nodes: dict[str, onnx.NodeProto] = {}
        self.producers: dict[str, str] = {}
        self.readers: dict[str, list[str]] = {}
        self._numbers = itertools.count()
        name_nodes(model)
        scope = ChainMap({"": ""})
        self._rename(model.graph, scope)
        self.values = dict(scope)  # of the main graph
        for function in model.functions:
            for node in (node for graph in nodes.graphs(function) for node in graph.node):
                node.name = f"inner_{next(self._numbers)}"
        # The other notes name the inputs.
        kept = [note for note in model.metadata_props if note.key in NOTES_THAT_CHOOSE_KERNELS]
        del model.metadata_props[:]
        model.metadata_props.extend(kept)

    def _rename(self, graph: onnx.GraphProto, scope: ChainMap[str, str]) -> None:
        weights = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        made = [value.name for value in graph.input] + [weight.name for weight in weights]
        for name in filter(None, (*made, *(name for node in graph.node for name in node.output))):
            scope[name] = f"@v{next(self._numbers)}@"
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = scope.get(value.name, value.name)
        for weight in weights:
            weight.name = scope[weight.name]
        for node in graph.node:
            module = onnx.StringStringEntryProto(key=MODULE_KEY, value=module_of(node))
            for names in (node.input, node.output):
                names[:] = [scope.get(name, name) for name in names]
            tag = f"@n{next(self._numbers)}@"
            self.nodes[tag] = onnx.NodeProto(
                name=node.name,
                op_type=node.op_type,
                input=node.input,
                output=node.output,
                metadata_props=[module],
            )
            node.name = tag
            self.producers |= dict.fromkeys(filter(None, node.output), tag)
            for name in node.input:
                self.readers.setdefault(name, []).append(tag)
            for body in bodies(node):
                self._rename(body, scope.new_child())


_BLOCKED_LAYOUT = "com.microsoft.nchwc"
_COPIES = "MemcpyFromHost", "MemcpyToHost", "ReorderInput", "ReorderOutput"
_ADDED_CAST = "InsertedPrecisionFreeCast"
_SUMMAND_SLOT = 3


def is_added(name: str, op_type: str) -> bool:
    return op_type in _COPIES or (op_type == "Cast" and name.startswith(_ADDED_CAST))


class _Tracer:
    """For one graph of the optimised model. Its nodes go by their positions."""

    def __init__(self, graph: onnx.GraphProto, tags: Tags, dividers: set[str]) -> None:
        self._nodes, self._tags = list(graph.node), tags
        self._readers: dict[str, list[int]] = {}
        for index, node in enumerate(self._nodes):
            for name in filter(None, node.input):
                self._readers.setdefault(name, []).append(index)
        self._added = [is_added(node.name, node.op_type) for node in self._nodes]
        self.results = list(map(self._results, range(len(self._nodes))))
        self._dividers = dividers
        dividers.update(value for found in self.results for value in found)
        dividers.update(
            tag for weight in graph.initializer for tag in VALUE_TAG.findall(weight.name)
        )

    def _next(self, index: int) -> list[int]:
        return [i for name in self._nodes[index].output for i in self._readers.get(name, ())]

    def _only_reader(self, value: str, *op_types: str) -> str:
        """Return the result of the value's one reader if it is of such a type, or the value."""
        readers = [self._tags.nodes[tag] for tag in self._tags.readers.get(value, ())]
        return (
            readers[0].output[0] if len(readers) == 1 and readers[0].op_type in op_types else value
        )

    def _results(self, index: int) -> list[str]:
        """Return the model's values that a node gives, where that is known."""
        node = self._nodes[index]
        if self._added[index]:
            return []
        if node.domain == _BLOCKED_LAYOUT and (named := VALUE_TAG.findall(node.name)):
            # It is named after the result that it had before it took in a sum and an activation.
            value = named[0]
            if len(node.input) > _SUMMAND_SLOT and node.op_type == "Conv":
                value = self._only_reader(value, "Add", "Sum")
            for attribute in (a for a in node.attribute if a.name == "activation"):
                made_by = self._tags.nodes[self._tags.producers[value]].op_type
                if made_by != (activation := attribute.s.decode()):
                    value = self._only_reader(value, activation)
            return [value]
        copies = [self._nodes[i] for i in self._next(index) if self._added[i]]
        for giver in (node, *copies):
            found = [tag for name in giver.output for tag in VALUE_TAG.findall(name)]
            if found := [tag for tag in found if tag in self._tags.producers]:
                return found
        return list(self._tags.nodes[node.name].output) if node.name in self._tags.nodes else []

    def _region(self, values: Iterable[str], varying: set[str]) -> list[str]:
        found, waiting = set(), list(values)
        while waiting:
            if (tag := self._tags.producers.get(waiting.pop())) and tag not in found:
                found.add(tag)
                inputs = self._tags.nodes[tag].input
                waiting += [
                    name for name in inputs if name in varying and name not in self._dividers
                ]
        return sorted(found, key=lambda tag: int(tag[2:-1]))

    def _clusters(self) -> Iterator[tuple[int, list[int]]]:
        """A node with a result of ONNX Runtime's own belongs with the next that has a known one."""
        ends: dict[int, int] = {}
        for index in reversed(range(len(self._nodes))):
            later = (ends[i] for i in self._next(index) if i in ends)
            if (end := index if self.results[index] else next(later, None)) is not None:
                ends[index] = end
        members: dict[int, list[int]] = {}
        for index, end in sorted(ends.items()):
            if not self._added[index]:
                members.setdefault(end, []).append(index)
        yield from members.items()

    def _named(self, index: int) -> str | None:
        found = NODE_TAG.search(self._nodes[index].name)
        return found and found[0]

    def _counterpart(self, index: int) -> str | None:
        """Return the model's node that this one is, wherever the optimiser has moved it."""
        node = self._nodes[index]
        if (tag := self._named(index)) is None or tag == node.name:
            return tag
        # A fusion is named after any of its parts, so the operator must be alike too.
        before = self._tags.nodes[tag].op_type
        return tag if before in node.op_type or is_heavy(before) else None

    def _origins_in(self, end: int, members: list[int], varying: set[str]) -> dict[int, Origin]:
        known = {i: self._tags.nodes[tag] for i in members if (tag := self._counterpart(i))}
        names = {node.name for node in known.values()}
        region = (self._tags.nodes[tag] for tag in self._region(self.results[end], varying))
        rest = [node for node in region if node.name not in names]
        strangers = [index for index in members if index not in known]
        # The main one answers for the strangers, and for the model's nodes that are gone.
        main = max(
            reversed(members),
            key=lambda i: (is_heavy(self._nodes[i].op_type), (i in known) != bool(rest)),
        )
        ran_as = self._nodes[main].op_type
        origins = {index: origin_of(node) for index, node in known.items()}
        if main in known or rest:
            head = known[main] if main in known else principal(rest, ran_as)
            origin = origin_of(head, rest)
            is_new = head.op_type not in ran_as and not is_heavy(head.op_type)
            if origin.fused and is_new and len(strangers) == 1:
                origin = replace(origin, op_type=ran_as)  # such as Gelu, made of five nodes
            origins |= dict.fromkeys([main, *strangers], origin)
        return origins

    def origins(self, varying: set[str]) -> list[Origin]:
        found: dict[int, Origin] = {}
        for end, members in self._clusters():
            found |= self._origins_in(end, members, varying)
        makers = {name: i for i, node in enumerate(self._nodes) for name in node.output}

        def otherwise(index: int) -> Origin:
            node = self._nodes[index]
            if tag := self._named(index):
                return origin_of(self._tags.nodes[tag])
            before = [makers[name] for name in node.input if name in makers]
            near = next((found[i] for i in (*self._next(index), *before) if i in found), None)
            if not self._added[index] or near is None:
                return Origin(node.name or node.op_type, node.op_type, added=self._added[index])
            side = "before" if any(found.get(i) is near for i in self._next(index)) else "after"
            name = f"{node.op_type} {side} {near.node}"
            return Origin(name, node.op_type, near.module, added=True, serves=near.node)

        return [found.get(index) or otherwise(index) for index in range(len(self._nodes))]


def _varying(tags: Tags, inputs: Iterable[str]) -> set[str]:
    """The rest are constants, which ONNX Runtime works out once as it loads the model."""
    found = set(inputs)
    for node in tags.nodes.values():
        if node.op_type in ("If", "Loop", "Scan") or not found.isdisjoint(node.input):
            found.update(node.output)
    return found


def trace_back(
    optimised: onnx.GraphProto, tags: Tags
) -> list[tuple[onnx.GraphProto, list[Origin]]]:
    """Return each graph of the optimised model with the origins of its nodes."""
    graphs, dividers = list(nodes.graphs(optimised)), set[str]()
    tracers = [_Tracer(graph, tags, dividers) for graph in graphs]
    varying = _varying(tags, (value.name for graph in graphs for value in graph.input))
    return [(graph, tracer.origins(varying)) for graph, tracer in zip(graphs, tracers, strict=True)]
