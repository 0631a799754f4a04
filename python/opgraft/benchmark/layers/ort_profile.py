"""Runs a model under ONNX Runtime's profiler, and reads what it wrote."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opgraft.benchmark.layers import fusions
from opgraft.benchmark.layers.fusions import Tags
from opgraft.benchmark.layers.steps import Origin, Profile, Run, Step, origin_of
from opgraft.benchmark.models import ModelLoader
from opgraft.engine.building.parsing import name_nodes
from opgraft.errors import OpgraftError
from opgraft.inputs.samples import Feed
from opgraft.onnx_model import custom_nodes
from opgraft.onnx_model.analysis.dataflow import bodies
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.io.loading import load_model, parse_model
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.runtime.ort.session import PROVIDERS, choose_device

_SUFFIX = "_kernel_time"
_DEVICES = {provider: device for device, provider in PROVIDERS.items()}
_WITH_BODIES = "BeamSearch", "GreedySearch", "If", "Loop", "Sampling", "Scan"
_LONGEST_SHAPE = 16
_LAUNCHES_ONLY = (
    "this ONNX Runtime was built without CUPTI, so a GPU node's time is only what its launch "
    "takes. Set CUDA_LAUNCH_BLOCKING=1 to make each launch wait for its kernel"
)
_OPAQUE = (
    "TensorRT runs each of its parts as one step. For the layers inside, build an engine and time "
    "that with `opgraft bench --layers`"
)


@dataclass
class _Call:
    event: dict[str, Any]
    inner: list["_Call"]
    kernels: list[float] = field(default_factory=list)


def _nested(events: Sequence[dict[str, Any]]) -> Iterator[_Call]:
    """Yield the runs. An event is written as it ends, so after those inside it."""
    waiting: list[_Call] = []
    latest: dict[str, _Call] = {}
    for event in events:
        if event["cat"] == "Kernel":
            if parent := latest.get(event["args"].get("parent_name")):
                parent.kernels.append(event["dur"] / 1e3)
        elif event["name"] == "model_run":
            yield _Call(event, waiting)
            waiting = []
        elif event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            inner: list[_Call] = []
            if event["args"]["op_name"] in _WITH_BODIES:
                while waiting and waiting[-1].event["ts"] > event["ts"]:
                    inner.append(waiting.pop())
            waiting.append(call := _Call(event, inner[::-1]))
            latest[event["name"]] = call


def _is_shape_arithmetic(event: dict[str, Any]) -> bool:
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


def _step(call: _Call, scope: _Scope, tags: Tags) -> Step:
    event, details = call.event, call.event["args"]
    name, op_type = event["name"].removesuffix(_SUFFIX), details["op_name"]
    origin, inner = scope.find(name, op_type)
    if origin is None and (original := tags.node_in(name)):
        origin = origin_of(original)
    return Step(
        origin or Origin(name, op_type, added=fusions.is_added(name, op_type)),
        op_type,
        _DEVICES.get(details["provider"], details["provider"]),
        event["ts"] / 1e3,
        event["dur"] / 1e3,
        sum(call.kernels) if call.kernels else None,
        _is_shape_arithmetic(event),
        [_step(each, inner, tags) for each in call.inner],
    )


def read_events(folder: Path) -> list[dict[str, Any]]:
    """A session writes its profile as it is closed."""
    try:
        (written,) = folder.glob("profile*.json")
        return list(json.loads(written.read_text(errors="replace")))
    except ValueError as error:
        raise OpgraftError(
            f"ONNX Runtime left no readable profile in {folder.parent}; free some space there, or "
            "set TMPDIR to another folder"
        ) from error


def profile(
    path: Path, loader: ModelLoader, drive: Callable[[Model, Callable[[Feed], Feed]], None]
) -> Profile:
    """`drive` makes the runs. It gets the model, and a function that renames inputs for it."""
    original, device = load_model(path), choose_device(loader.device)
    name_nodes(original)
    tags, implementations = Tags(original), custom_nodes.implementations(original, kernels=True)
    with tempfile.TemporaryDirectory(prefix="opgraft-") as name:
        optimised = Path(name, "optimised.onnx")

        def configure(options: Any) -> None:
            options.enable_profiling, options.profile_file_prefix = True, f"{name}/profile"
            if device != "tensorrt":  # whose compiled nodes cannot be saved
                options.optimized_model_filepath = str(optimised)
                key = "session.optimized_model_external_initializers_file_name"
                options.add_session_config_entry(key, "weights")

        with OrtModel(tags.tagged, device, loader.threads, configure=configure) as model:
            drive(model, lambda feed: {tags.input_tags[key]: value for key, value in feed.items()})
        events = read_events(Path(name))
        scope = _Scope([], {})
        if optimised.exists():
            saved = serde.from_proto(parse_model(optimised), optimised)
            scope = _Scope([saved.graph], fusions.trace_back(saved, tags))
    runs = [
        Run(
            run.event["ts"] / 1e3,
            run.event["dur"] / 1e3,
            [_step(c, scope, tags) for c in run.inner],
        )
        for run in _nested(events)
    ]
    notes = [_OPAQUE] if device == "tensorrt" else []
    sees_no_kernels = device != "cpu" and not any(event["cat"] == "Kernel" for event in events)
    if sees_no_kernels and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        notes.append(_LAUNCHES_ONLY)
    return Profile("ONNX Runtime", device, runs, implementations, notes)
