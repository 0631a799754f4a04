"""The costs in a profile that are easy to miss, each with its remedy."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from opgraft.benchmark.latency import Measurement
from opgraft.benchmark.layers.engine_profile import STANDARD_FORM
from opgraft.benchmark.layers.steps import (
    CONVERSIONS,
    QUANTISERS,
    Finding,
    Profile,
    Step,
    Totals,
    flattened,
)
from opgraft.onnx_model import editing
from opgraft.operators import records
from opgraft.operators.base import nodes

_MOST_NAMES = 4
# Below these shares of a run, a remedy would not show in its time.
_LEAST_FOR_CASTS = 0.02
_LEAST_FOR_TRANSFERS = 0.1
_HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def _names(steps: Sequence[Step]) -> list[str]:
    return list(dict.fromkeys(s.origin.node for s in sorted(steps, key=lambda s: -s.own_ms)))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more


def _is_added_cast(step: Step) -> bool:
    return step.origin.added and step.ran_as == "Cast"


def _low_precision_regions(model: ir.Model) -> dict[str, str]:
    """Give one name to all the nodes that pass half or quantised values to each other."""
    editing.infer_types(model)
    neighbours: dict[ir.Node, list[ir.Node]] = collections.defaultdict(list)
    for node in model.graph.all_nodes():
        for value in editing.inputs(node):
            if producer := value.producer():
                quantised = producer.op_type in QUANTISERS or node.op_type == "QuantizeLinear"
                if quantised or value.dtype in _HALVES:
                    neighbours[node].append(producer)
                    neighbours[producer].append(node)
    regions: dict[str, str] = {}
    for start in neighbours:
        waiting = [start]
        while waiting:
            if (name := nodes.label(node := waiting.pop())) not in regions:
                regions[name] = nodes.label(start)
                waiting += neighbours[node]
    return regions


class Findings:
    def __init__(
        self, profile: Profile, totals: Totals, model: ir.Model | None, plain: Measurement
    ) -> None:
        self._profile, self._totals, self._model, self._plain = profile, totals, model, plain
        self._replaceable = {record.replaces for record in records().values()}

    def _finding(self, kind: str, steps: Sequence[Step], fact: str, remedy: str) -> Finding:
        ms = self._totals.own_ms(steps)
        cost = f"{ms:.3f} ms, {self._totals.share(ms):.1%} of the time"
        return Finding(kind, f"{fact} ({cost}); {remedy}", _names(steps), ms)

    def _fallbacks(self) -> Iterator[Finding]:
        """ONNX Runtime keeps arithmetic on shapes on the CPU, because it is quicker there."""
        work = [s for s in self._totals.steps if not (s.origin.added or s.is_shape_arithmetic)]
        if self._profile.device != "cpu" and (steps := [s for s in work if s.provider == "cpu"]):
            types = _listed(list(dict.fromkeys(step.origin.op_type for step in steps)))
            yield self._finding(
                "cpu_fallback",
                steps,
                f"{_listed(_names(steps))} fell back to the CPU",
                f"the GPU provider has no kernel for {types} at this type and opset, so change "
                "one of those, or build an engine",
            )

    def _copies(self) -> Iterator[Finding]:
        if steps := [s for s in self._totals.steps if s.origin.op_type.startswith("Memcpy")]:
            yield self._finding(
                "copies",
                steps,
                f"the model copies between host and device, at {_listed(_names(steps))}",
                "each copy also waits for the GPU. Replace the nodes that run on the CPU, and "
                "those whose sizes depend on values",
            )
        if (share := self._plain.copies_ms / self._plain.p50_ms) >= _LEAST_FOR_TRANSFERS:
            message = (
                "copying the inputs and outputs between host and device takes "
                f"{self._plain.copies_ms:.3f} ms, {min(share, 1):.0%} of a plain run; pass torch "
                "or CuPy arrays with `device_outputs=True`"
            )
            yield Finding("copies", message, [], self._plain.copies_ms)

    def _matters(self, steps: Sequence[Step]) -> bool:
        return self._totals.share(self._totals.own_ms(steps)) >= _LEAST_FOR_CASTS

    def _added_casts(self) -> Iterator[Finding]:
        if self._matters(added := list(filter(_is_added_cast, self._totals.steps))):
            served = list(dict.fromkeys(s.origin.serves or s.origin.node for s in added))
            yield self._finding(
                "casts",
                added,
                f"ONNX Runtime has no float16 kernel here for {_listed(served)}, so it added casts "
                "that save nothing",
                "use the float32 model on this device, or keep those nodes in float32 with "
                "`opgraft convert --keep-fp32`",
            )

    def _own_casts(self) -> Iterator[Finding]:
        """Low precision about halves a layer's time, so a layer saves about what it now takes."""
        totals, regions = self._totals, _low_precision_regions(self._model) if self._model else {}
        by_region: dict[str, list[Step]] = {}
        for step in totals.steps:
            if region := regions.get(step.origin.serves or step.origin.node):
                by_region.setdefault(region, []).append(step)
        casts, layers = list[Step](), list[Step]()
        for steps in by_region.values():
            own = [s for s in steps if s.origin.op_type in CONVERSIONS and not _is_added_cast(s)]
            rest = [s for s in steps if s.origin.op_type not in CONVERSIONS]
            widened = {step.origin.serves for step in steps if _is_added_cast(step)}
            if totals.own_ms(own) > totals.own_ms(s for s in rest if s.origin.node not in widened):
                casts, layers = casts + own, layers + rest
        if self._matters(casts):
            between = f"{_listed(_names(layers))}, at {totals.own_ms(layers):.3f} ms, can save"
            yield self._finding(
                "casts",
                casts,
                f"the casts {_listed(_names(casts))} cost more than "
                + (between if layers else "they save, as no layer runs between them"),
                "keep that part in float32 with `opgraft convert --keep-fp32`",
            )

    def _standard_form_in(self, step: Step) -> tuple[str, str] | None:
        """Return the node whose standard form the step is part of, and the remedy."""
        names, implementations = (
            (step.origin.node, *step.origin.fused),
            self._profile.implementations,
        )
        written_out = [form[1] for form in map(STANDARD_FORM.match, names) if form]
        for name in (*names, *written_out):
            if implementations.get(name) == "standard form":
                return name, self._remedy(name)
        if written_out:
            return written_out[0], "use the file from before `opgraft convert --ops standard`"
        if step.origin.op_type in self._replaceable and self._profile.device != "tensorrt":
            return step.origin.node, "`opgraft convert --ops custom` puts ours there"
        return None

    def _standard_forms(self) -> Iterator[Finding]:
        forms: dict[str, dict[str, None]] = {}
        costs: dict[str, dict[int, Step]] = {}
        for step in self._totals.steps:
            if found := self._standard_form_in(step):
                name, remedy = found
                forms.setdefault(remedy, {})[name] = None
                costs.setdefault(remedy, {}).update((id(s), s) for s in flattened([step]))
        for remedy, names in forms.items():
            fact = f"a standard form runs where a kernel could, for {_listed(list(names))}"
            finding = self._finding("standard_form", list(costs[remedy].values()), fact, remedy)
            yield replace(finding, nodes=list(names))

    def _remedy(self, name: str) -> str:
        if self._profile.profiler == "ONNX Runtime":
            return "pass its ONNX Runtime library with `opgraft bench --plugin`"
        if self._profile.profiler == "TensorRT-RTX":
            return "TensorRT-RTX takes no plugins, so use `opgraft build --backend tensorrt`"
        own = self._model and name not in {node.name for node in nodes.custom_nodes(self._model)}
        return "build it with `opgraft build --plugin`" if own else "build it with our plugins"

    def all(self) -> list[Finding]:
        found = [
            *self._fallbacks(),
            *self._copies(),
            *self._added_casts(),
            *self._own_casts(),
            *self._standard_forms(),
        ]
        return sorted(found, key=lambda finding: -finding.ms)
