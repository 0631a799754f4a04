"""Runs an engine under TensorRT's profiler, and traces its layers back to the ONNX model."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opgraft.benchmark import breakdown
from opgraft.benchmark.breakdown import Drive, Origin, Profile, Step, enclosing, origin_of
from opgraft.benchmark.latency import compute_ms
from opgraft.benchmark.models import ModelInfo
from opgraft.engine.backend import TITLES
from opgraft.engine.plan import read_plan
from opgraft.inputs.samples import Feed
from opgraft.onnx_model import custom_nodes
from opgraft.onnx_model.analysis.contents import module_of
from opgraft.operators.base import nodes
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support.libraries import tensorrt_plugins

# A node that was written out in standard operators.
STANDARD_FORM = re.compile(r"(.+?)_standard(?:_[0-9]+)?/")

_PROFILE_SUFFIX = re.compile(r" \[profile [0-9]+\]")
_REFORMAT = re.compile(r"Reformatting CopyNode for (Input|Output) Tensor [0-9]+ to (.+)")
_REGION = re.compile(r"\{ForeignNode\[(.+)\.\.\.(.+)\]\}")
_JOINTS = re.compile(r" \+ | \|\| |, |PWN\(|\{ForeignNode\[|\]\}|\)|_myl[0-9]+_[0-9]+")
_METADATA = re.compile(r"\[ONNX Layer: ([^\x1e\x1f]*)\]")
_COPIES = {"DeviceToShapeHostCopy": "MemcpyToHost", "ShapeHostToDeviceCopy": "MemcpyFromHost"}
_NO_SOURCE = (
    "the ONNX model that it was built from is missing or changed, so layers have no modules"
)
_NO_DETAILS = (
    "some layers' names do not say which nodes they compute; use `opgraft build --layer-details`"
)


class _Origins:
    def __init__(self, graph: ir.Model | None, layers: Sequence[Mapping[str, Any]]) -> None:
        self._nodes = {node.name: node for node in graph.graph.all_nodes()} if graph else {}
        self._layers = {_PROFILE_SUFFIX.sub("", layer.get("Name", "")): layer for layer in layers}
        self.lack_details = False
        self.find = functools.cache(self._find)

    def _known(self, names: Sequence[str]) -> list[ir.Node]:
        forms = ((name, STANDARD_FORM.match(name)) for name in names)
        wholes = (form[1] if form and name not in self._nodes else name for name, form in forms)
        return [self._nodes[name] for name in dict.fromkeys(wholes) if name in self._nodes]

    def _find(self, name: str) -> Origin:
        layer = self._layers.get(name, {})
        kind = layer.get("LayerType", "layer")
        if reformat := _REFORMAT.fullmatch(name):
            near, side = self.find(reformat[2]), "before" if reformat[1] == "Input" else "after"
            title = f"Reformat {side} {near.node}"
            return Origin(title, "Reformat", near.module, added=True, serves=near.node)
        if copy := next((op for word, op in _COPIES.items() if word in f"{kind} {name}"), None):
            return Origin(name, copy, added=True)
        listed = self._known(_METADATA.findall(layer.get("Metadata", "")))
        if region := _REGION.fullmatch(name):
            # Only its first and last node are named, and neither stands for the whole region.
            self.lack_details |= not layer.get("Metadata")
            ends = [set(enclosing(module_of(node))) for node in self._known(region.groups())]
            shared = max(ends[0] & ends[1], key=len, default="") if len(ends) == 2 else ""
            return Origin(name, "ForeignNode", shared or None, tuple(map(nodes.label, listed)))
        parts = [name] if name in self._nodes else _JOINTS.split(name)
        if group := listed or self._known(parts):
            return origin_of(breakdown.principal(group, kind), group)
        self.lack_details |= "LayerType" not in layer
        return Origin(name, kind)


def profile(info: ModelInfo, drive: Drive) -> Profile:
    reported: list[list[tuple[str, float]]] = []

    def on_layer(name: str, ms: float) -> None:
        reported[-1].append((_PROFILE_SUFFIX.sub("", name), ms))

    def run(feed: Feed) -> float:
        reported.append([])
        return compute_ms(model, feed)

    plan, plugins = read_plan(info.path), tensorrt_plugins(info.options["plugins"])
    trusted = info.options.get("allow_host_code", False)
    with EngineModel(plan, plugins, trusted, on_layer=on_layer) as model:
        drive(run)
    origins, runs, clock = _Origins(info.graph, model.layers), [], 0.0
    # TensorRT gives no start times, so the layers are laid end to end.
    for layers in filter(None, reported):
        *starts, end = itertools.accumulate((ms for _, ms in layers), initial=clock)
        steps = [
            Step(origins.find(name), name, "tensorrt", start, ms)
            for (name, ms), start in zip(layers, starts, strict=True)
        ]
        runs.append(breakdown.whole_run(clock, end - clock, steps))
        clock = end
    ours = (name for name, how in model.implementations.items() if how == "standard form")
    forms = dict.fromkeys(ours, "build it with our plugins")
    if info.graph and not (plan.manifest and plan.manifest.plugin_libraries):
        marked = (operator for operator in custom_nodes.operators(info.graph) if operator.is_marked)
        remedy = "build it with `opgraft build --plugin`"
        forms = {label: remedy for operator in marked for label in operator.labels} | forms
    if plan.backend == "rtx":
        remedy = "TensorRT-RTX takes no plugins, so use `opgraft build --backend tensorrt`"
        forms = dict.fromkeys(forms, remedy)
    notes = [_NO_SOURCE] if info.graph is None else [_NO_DETAILS] * origins.lack_details
    return Profile(TITLES[plan.backend], "tensorrt", runs, forms, notes)
