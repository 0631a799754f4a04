"""Runs a model under ONNX Runtime's profiler, and traces each step back to the model's nodes.

A value that is in both the model and the optimised graph is a boundary in both. So an optimised
node computes what the model computes between that node's result and the nearest boundaries.
"""

import itertools
import json
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opgraft.benchmark import breakdown
from opgraft.benchmark.breakdown import Drive, Origin, Profile, Step, is_heavy, origin_of
from opgraft.benchmark.latency import compute_ms
from opgraft.benchmark.models import ModelInfo
from opgraft.errors import OpgraftError
from opgraft.onnx_model import custom_nodes, editing, tensors
from opgraft.onnx_model.analysis.dataflow import Flow, bodies
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.io.storage import load_model, parse_model
from opgraft.onnx_model.metadata import size_limits
from opgraft.runtime.ort.model import OrtModel
from opgraft.runtime.ort.session import PROVIDERS, choose_device

_NODE_TAG, _VALUE_TAG = re.compile("@n[0-9]+@"), re.compile("@v[0-9]+@")
_BLOCKED_LAYOUT = "com.microsoft.nchwc"
_COPIES = "MemcpyFromHost", "MemcpyToHost", "ReorderInput", "ReorderOutput"
_ADDED_CAST = "InsertedPrecisionFreeCast"
_SUMMAND_SLOT = 3
_SUFFIX = "_kernel_time"
_DEVICES = {provider: device for device, provider in PROVIDERS.items()}
_WITH_BODIES = "BeamSearch", "GreedySearch", "If", "Loop", "Sampling", "Scan"
_LONGEST_SHAPE = 16
_NO_LIBRARY = "pass its ONNX Runtime library with `opgraft bench --plugin`"
_LAUNCHES_ONLY = (
    "this ONNX Runtime was built without CUPTI, so a GPU node's time is only what its launch "
    "takes. Set CUDA_LAUNCH_BLOCKING=1 to make each launch wait for its kernel"
)
_OPAQUE = (
    "TensorRT runs each of its parts as one step. For the layers inside, build an engine and time "
    "that with `opgraft bench --layers`"
)

Event = dict[str, Any]  # of the profiler


class _Tags:
    """`tagged` is a copy of the model in which every node and value has a tag as its name.

    ONNX Runtime builds new names around the old ones in many ways, and a tag can be found in all
    of them. Tags also keep users' names out of its profile, in which it does not escape quotes.
    """

    def __init__(self, model: ir.Model) -> None:
        self.tagged = serde.copy(model)
        self.nodes: dict[str, ir.Node] = {}  # the model's own, by tag
        self._values: dict[str, ir.Value] = {}
        self.positions = {node: number for number, node in enumerate(model.graph.all_nodes())}
        for node, twin in zip(self.positions, self.tagged.graph.all_nodes(), strict=True):
            twin.name = f"@n{len(self.nodes)}@"
            self.nodes[twin.name] = node
        twins = list(editing.all_values(self.tagged))
        for value, tagged in zip(editing.all_values(model), twins, strict=True):
            tagged.name = f"@v{len(self._values)}@"
            self._values[tagged.name] = value
        inner = (node for body in self.tagged.functions.values() for node in body.all_nodes())
        for number, node in enumerate(inner):
            node.name = f"inner_{number}"
        pairs = zip(model.graph.inputs, self.tagged.graph.inputs, strict=True)
        self.input_tags = {editing.name(value): editing.name(twin) for value, twin in pairs}
        # These two records name the inputs.
        self.tagged.metadata_props.pop(size_limits.KEY, None)
        shapes = {self.input_tags.get(n, n): s for n, s in tensors.example_shapes(model).items()}
        tensors.record_example_shapes(self.tagged, shapes)
        # The rest are constants, which ONNX Runtime computes once as it loads the model.
        inputs = [value for graph in model.graphs() for value in graph.inputs]
        sizes = (n.outputs[0] for n in self.positions if n.op_type in ("Shape", "Size"))
        self.varying = Flow(model).downstream([*inputs, *sizes])

    def node_in(self, name: str | None) -> ir.Node | None:
        found = _NODE_TAG.search(name or "")
        return found and self.nodes[found[0]]

    def values_in(self, *named: ir.Value | ir.Node) -> list[ir.Value]:
        return [self._values[tag] for item in named for tag in _VALUE_TAG.findall(item.name or "")]


def _is_copy_or_cast(name: str, op_type: str) -> bool:
    """Whether ONNX Runtime added this node, to copy or convert a tensor."""
    return op_type in _COPIES or (op_type == "Cast" and name.startswith(_ADDED_CAST))


def _is_added(node: ir.Node) -> bool:
    return _is_copy_or_cast(node.name or "", node.op_type)


def _after_only_reader(value: ir.Value, *op_types: str) -> ir.Value:
    """Return the result of the value's one reader if it is of such a type, or else the value."""
    readers = [use.node for use in value.uses()]
    return readers[0].outputs[0] if len(readers) == 1 and readers[0].op_type in op_types else value


def _results(node: ir.Node, tags: _Tags) -> list[ir.Value]:
    """Return the model's values that an optimised node computes, where that is known."""
    if _is_added(node):
        return []
    if node.domain == _BLOCKED_LAYOUT and (named := tags.values_in(node)):
        # It is named after the result that it had before a sum and an activation were fused in.
        value = named[0]
        if len(node.inputs) > _SUMMAND_SLOT and node.op_type == "Conv":
            value = _after_only_reader(value, "Add", "Sum")
        activation, producer = node.attributes.get_string("activation"), value.producer()
        if activation and producer and producer.op_type != activation:
            value = _after_only_reader(value, activation)
        return [value]
    for writer in (node, *filter(_is_added, node.successors())):
        if found := [value for value in tags.values_in(*writer.outputs) if value.producer()]:
            return found
    return editing.outputs(tags.nodes[node.name]) if node.name in tags.nodes else []


class _Matcher:
    def __init__(self, optimised: ir.Model, tags: _Tags) -> None:
        self._tags, self._graphs = tags, list(optimised.graphs())
        self._results = {node: _results(node, tags) for node in optimised.graph.all_nodes()}
        weights = (weight for graph in self._graphs for weight in graph.initializers.values())
        self._boundaries = {*itertools.chain(*self._results.values()), *tags.values_in(*weights)}

    def _region(self, results: Iterable[ir.Value]) -> list[ir.Node]:
        """Return the model's nodes between these results and the boundaries before them."""
        found, waiting = set(), list(results)
        while waiting:
            if (node := waiting.pop().producer()) and node not in found:
                found.add(node)
                inputs = (value for value in editing.inputs(node) if value in self._tags.varying)
                waiting += [value for value in inputs if value not in self._boundaries]
        return sorted(found, key=self._tags.positions.__getitem__)

    def _clusters(self, graph: ir.Graph) -> dict[ir.Node, list[ir.Node]]:
        """A node whose result is new belongs with the next node that has a known result."""
        ends: dict[ir.Node, ir.Node] = {}
        for node in reversed(graph):
            later = (ends[reader] for reader in node.successors() if reader in ends)
            if end := node if self._results[node] else next(later, None):
                ends[node] = end
        members: dict[ir.Node, list[ir.Node]] = {}
        for node in graph:
            if node in ends and not _is_added(node):
                members.setdefault(ends[node], []).append(node)
        return members

    def _counterpart(self, node: ir.Node) -> ir.Node | None:
        """Return the model's node that this one is, wherever the optimiser has moved it."""
        original = self._tags.node_in(node.name)
        if original is None or node.name in self._tags.nodes:
            return original
        # A fusion is named after any of its parts, so the operator must be similar too.
        return original if original.op_type in node.op_type or is_heavy(original.op_type) else None

    def _origins_in(self, end: ir.Node, members: list[ir.Node]) -> dict[ir.Node, Origin]:
        known = {node: found for node in members if (found := self._counterpart(node))}
        rest = [node for node in self._region(self._results[end]) if node not in known.values()]
        unmatched = [node for node in members if node not in known]
        # The main node takes the time of the unmatched ones, and of the model's that are gone.
        main = max(
            reversed(members),
            key=lambda node: (is_heavy(node.op_type), (node in known) != bool(rest)),
        )
        origins = {node: origin_of(original) for node, original in known.items()}
        if main in known or rest:
            head = known[main] if main in known else breakdown.principal(rest, main.op_type)
            origin = origin_of(head, rest)
            is_new = head.op_type not in main.op_type and not is_heavy(head.op_type)
            if origin.fused and is_new and len(unmatched) == 1:
                origin = replace(origin, op_type=main.op_type)  # such as Gelu, made of five nodes
            origins |= dict.fromkeys([main, *unmatched], origin)
        return origins

    def _by_name_or_neighbour(self, node: ir.Node, found: dict[ir.Node, Origin]) -> Origin:
        if original := self._tags.node_in(node.name):
            return origin_of(original)
        readers = [found[reader] for reader in node.successors() if reader in found]
        writers = [found[writer] for writer in node.predecessors() if writer in found]
        if not (_is_added(node) and (readers or writers)):
            return Origin(node.name or node.op_type, node.op_type, added=_is_added(node))
        near, side = (readers[0], "before") if readers else (writers[0], "after")
        name = f"{node.op_type} {side} {near.node}"
        return Origin(name, node.op_type, near.module, added=True, serves=near.node)

    def origins(self) -> dict[ir.Node, Origin]:
        """Return the origin of each node of the optimised model."""
        found: dict[ir.Node, Origin] = {}
        for graph in self._graphs:
            for end, members in self._clusters(graph).items():
                found |= self._origins_in(end, members)
        return {n: found.get(n) or self._by_name_or_neighbour(n, found) for n in self._results}


def _nested(events: Sequence[Event]) -> Iterator[Event]:
    """Yield the runs. Each event gets those inside it as "inner", and its kernels' "gpu_ms"."""
    waiting: list[Event] = []  # an event is written as it ends, so after those inside it
    latest: dict[str, Event] = {}
    for event in events:
        if event["cat"] == "Kernel":
            if parent := latest.get(event["args"].get("parent_name")):
                parent["gpu_ms"] = parent.get("gpu_ms", 0) + event["dur"] / 1e3
        elif event["name"] == "model_run":
            yield event | {"inner": waiting}
            waiting = []
        elif event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            inner = []
            if event["args"]["op_name"] in _WITH_BODIES:
                while waiting and waiting[-1]["ts"] > event["ts"]:
                    inner.append(waiting.pop())
            latest[event["name"]] = event | {"inner": inner[::-1]}
            waiting.append(latest[event["name"]])


def _is_shape_arithmetic(event: Event) -> bool:
    details = event["args"]
    tensors = [*details.get("input_type_shape", ()), *details.get("output_type_shape", ())]
    sizes = [math.prod(shape) for tensor in tensors for shape in tensor.values()]
    return details["op_name"] in ("Shape", "Size") or max(sizes, default=0) <= _LONGEST_SHAPE


class _Scope:
    """The optimised nodes that can run at one level: the main graph's, or one node's bodies'."""

    def __init__(self, graphs: Sequence[ir.Graph], origins: dict[ir.Node, Origin]) -> None:
        self._origins, self._inner = origins, dict[str, _Scope]()
        self._named: dict[str, ir.Node] = {}
        self._unnamed: dict[str, list[ir.Node]] = {}
        for node in (node for graph in graphs for node in graph):
            if node.name:
                self._named[node.name] = node
            else:
                self._unnamed.setdefault(node.op_type, []).append(node)

    def find(self, name: str, op_type: str) -> tuple[Origin | None, "_Scope"]:
        # The profiler invents a name for a node with none. Such nodes run in the file's order.
        if name not in self._named and self._unnamed.get(op_type):
            self._named[name] = self._unnamed[op_type].pop(0)
        if (node := self._named.get(name)) is None:
            return None, self
        if name not in self._inner:
            self._inner[name] = _Scope(bodies(node), self._origins)
        return self._origins[node], self._inner[name]


def _step(event: Event, scope: _Scope, tags: _Tags) -> Step:
    details = event["args"]
    name, op_type = event["name"].removesuffix(_SUFFIX), details["op_name"]
    origin, inner = scope.find(name, op_type)
    if origin is None and (original := tags.node_in(name)):
        origin = origin_of(original)
    return Step(
        origin or Origin(name, op_type, added=_is_copy_or_cast(name, op_type)),
        op_type,
        _DEVICES.get(details["provider"], details["provider"]),
        event["ts"] / 1e3,
        event["dur"] / 1e3,
        [_step(each, inner, tags) for each in event["inner"]],
        event.get("gpu_ms"),
        _is_shape_arithmetic(event),
    )


def read_events(folder: Path) -> list[Event]:
    """A session writes its profile as it is closed."""
    try:
        (written,) = folder.glob("profile*.json")
        return list(json.loads(written.read_text(errors="replace")))
    except ValueError as error:
        raise OpgraftError(
            f"ONNX Runtime left no readable profile in {folder.parent}; free some space there, or "
            "set TMPDIR to another folder"
        ) from error


def profile(info: ModelInfo, drive: Drive) -> Profile:
    original, device = load_model(info.path), choose_device(info.options.get("device", "auto"))
    editing.name_nodes(original)
    tags, implementations = _Tags(original), custom_nodes.implementations(original, kernels=True)
    with tempfile.TemporaryDirectory(prefix="opgraft-") as name:
        optimised = Path(name, "optimised.onnx")

        def configure(options: Any) -> None:
            options.enable_profiling, options.profile_file_prefix = True, f"{name}/profile"
            if device != "tensorrt":  # whose compiled nodes cannot be saved
                options.optimized_model_filepath = str(optimised)
                key = "session.optimized_model_external_initializers_file_name"
                options.add_session_config_entry(key, "weights")

        threads = info.options.get("threads")
        with OrtModel(tags.tagged, device, threads, configure=configure) as model:
            drive(lambda feed: compute_ms(model, {tags.input_tags[n]: v for n, v in feed.items()}))
        events = read_events(Path(name))
        scope = _Scope([], {})
        if optimised.exists():
            saved = serde.from_proto(parse_model(optimised), optimised)
            scope = _Scope([saved.graph], _Matcher(saved, tags).origins())
    runs = []
    for run in _nested(events):
        steps = [_step(event, scope, tags) for event in run["inner"]]
        runs.append(breakdown.whole_run(run["ts"] / 1e3, run["dur"] / 1e3, steps))
    forms = {name: _NO_LIBRARY for name, how in implementations.items() if how == "standard form"}
    notes = [_OPAQUE] if device == "tensorrt" else []
    sees_no_kernels = device != "cpu" and not any(event["cat"] == "Kernel" for event in events)
    if sees_no_kernels and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        notes.append(_LAUNCHES_ONLY)
    return Profile("ONNX Runtime", device, runs, forms, notes)
