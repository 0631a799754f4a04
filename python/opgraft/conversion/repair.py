"""Finds the fewest nodes that must stay in float32 for a float16 model to meet its tolerance."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opgraft.checking import layers
from opgraft.checking.comparison import Difference
from opgraft.checking.reports import Case, Progress
from opgraft.checking.runnable import Runnable, main_values
from opgraft.checking.standards import standards_of
from opgraft.checking.trials import Trial, differences, make_case
from opgraft.conversion.search import fewest
from opgraft.errors import MismatchError, OpgraftError
from opgraft.graph import editing, flow
from opgraft.graph.flow import EXACT_OPS
from opgraft.graph.precision import Halver
from opgraft.graph.precision_plan import FLOAT16_MAX, Reasons

# A GPU adds in another order, and other inputs round otherwise. So some allowance is left over.
_SHARE = 0.9
# Each step upstream from a node that multiplies the error makes a node this much less suspect.
_FADING = 0.8


@dataclass(frozen=True)
class _Outcome:
    graph: ir.Model
    runnable: Runnable
    outputs: list[Difference]

    def over(self, share: float) -> list[Difference]:
        return [output for output in self.outputs if not output.passed or output.share > share]


class Repair:
    def __init__(
        self,
        halver: Halver,
        reference: Runnable,
        kept: Reasons,
        tolerance: float | None,
        progress: Progress | None,
    ) -> None:
        self._halver, self._reference, self.kept = halver, reference, dict(kept)
        self._tolerance, self._progress, self._runs = tolerance, progress, 0
        self._flow = flow.Flow(halver.model)
        self._last: tuple[set[str], ir.Model, Runnable] | None = None

    def _try(self, trial: Trial, more: Iterable[str] = (), simulated: bool = True) -> _Outcome:
        self._runs += 1
        if self._progress:
            self._progress(f"measuring float16 on {trial.label}", self._runs - 1, self._runs)
        kept = {*self.kept, *more}
        if self._last is None or self._last[0] != kept:
            graph = self._halver.halve(kept)
            self._last = kept, graph, Runnable.as_stored(graph)
        _, graph, runnable = self._last
        runnable = runnable if simulated else Runnable(graph, optimize=True)
        try:
            standards = standards_of(graph, self._tolerance)
            found = differences(
                trial, runnable.run(trial.inputs), standards, runnable, self._reference, _SHARE
            )
        except OpgraftError as error:
            found = [Difference(name, False, problem=str(error)) for name in trial.expected]
        return _Outcome(graph, runnable, found)

    def _open(self, failed: Iterable[str]) -> dict[str, ir.Node]:
        """Return the float16 nodes that these outputs depend on."""
        model, names = self._halver.model, set(failed)
        before = self._flow.upstream(v for v in model.graph.outputs if v.name in names)
        return {
            name: node
            for name, node in self._halver.convertible.items()
            if name not in self.kept and any(value in before for value in node.outputs)
        }

    def _overflowing(self, trial: Trial, trace: layers.Trace) -> Reasons:
        peaks = {layer.value: layer.peak for layer in trace.layers}
        for name, given in trial.inputs.items():
            if isinstance(given, np.ndarray) and given.dtype.kind == "f":
                peaks[name] = float(np.abs(given).max(initial=0, where=np.isfinite(given)))
        values, reasons = main_values(self._halver.model), Reasons()
        for name, peak in peaks.items():
            if peak > FLOAT16_MAX and name in values:
                for node in filter(None, [values[name].producer(), *values[name].consumers()]):
                    reason = f"{name!r} reaches {peak:.3g}, which would overflow float16"
                    reasons.setdefault(editing.name(node), reason)
        return reasons

    def _suspects(self, trace: layers.Trace, nodes: dict[str, ir.Node]) -> list[str]:
        """A node multiplies the rounding of those before it, so they share its blame."""
        blame: dict[ir.Node | None, float] = {}
        for node in reversed(self._halver.model.graph):
            blame[node] = max(blame.get(node, 0), trace.blame.get(editing.name(node), 0))
            for value in flow.reads(node):
                blame[value.producer()] = max(blame.get(value.producer(), 0), _FADING * blame[node])
            blame |= {
                inner: blame[node] for body in flow.bodies(node) for inner in body.all_nodes()
            }
        return sorted(nodes, key=lambda name: -blame[nodes[name]])

    def _trace(self, trial: Trial, outcome: _Outcome, failed: Sequence[str]) -> layers.Trace:
        try:
            return layers.trace(
                outcome.graph,
                outcome.runnable,
                self._reference,
                trial.inputs,
                failed,
                self._progress,
            )
        except OpgraftError:  # such as an input that float16 cannot hold
            return layers.Trace([], {})

    def _mend(self, trial: Trial, outcome: _Outcome) -> _Outcome:
        failed = [output.name for output in outcome.over(_SHARE)]
        trace, nodes = self._trace(trial, outcome, failed), self._open(failed)
        if overflowing := {
            n: why for n, why in self._overflowing(trial, trace).items() if n in nodes
        }:
            self.kept |= overflowing
            if not (outcome := self._try(trial)).over(_SHARE):
                return outcome
            trace = self._trace(trial, outcome, failed)
            nodes = self._open(failed)

        best = self._try(trial, nodes)
        if failures := best.over(1):
            raise MismatchError(
                f"no choice of float32 nodes meets the tolerance ({trial.label}), so nothing was "
                f"written:\n  {failures[0]}\nLeave out --fp16-io, or raise --tolerance"
            )
        share = 1 if best.over(_SHARE) else _SHARE
        if not outcome.over(share):
            return outcome

        carriers = {name for name, node in nodes.items() if node.op_type in EXACT_OPS}

        def passes(more: Sequence[str]) -> bool:
            return not self._try(trial, [*more, *self._bridges(more, carriers)]).over(share)

        suspects = [name for name in self._suspects(trace, nodes) if name not in carriers]
        light = [name for name in suspects if nodes[name].op_type not in flow.HEAVY_OPS]
        if 0 < len(light) < len(suspects) and passes(light):
            suspects = light
        chosen = fewest(suspects, passes, len(self._halver.convertible))
        tiny = {layer.node: layer.peak for layer in trace.layers if layer.event == "underflow"}
        worst = outcome.over(share)[0].name
        bridges, anyway = self._bridges(chosen, carriers), set(self._bridges((), carriers))
        if anyway and not self._try(trial, {*chosen, *bridges} - anyway).over(share):
            bridges = [name for name in bridges if name not in anyway]
        for name in (*chosen, *bridges):
            self.kept[name] = (
                f"its result is at most {tiny[name]:.3g}, which would underflow float16"
                if name in tiny
                else f"its rounding puts {worst!r} outside the tolerance"
            )
        return self._try(trial)

    def _bridges(self, more: Iterable[str], carriers: set[str]) -> list[str]:
        """A node that computes nothing new needs float32 only between two others that have it."""
        model, convertible = self._halver.model, self._halver.convertible
        half = convertible.keys() - {*self.kept, *more}

        def carried(_: ir.Value, __: ir.Value, node: ir.Node | None) -> bool:
            return node is None or node.name in carriers

        floats = [v for v in editing.all_values(model) if v.dtype == ir.DataType.FLOAT]
        made = (v for v in floats if getattr(v.producer(), "name", None) not in half)
        read = (
            v
            for v in floats
            if v.is_graph_output() or any(n.name not in half for n in v.consumers())
        )
        between = (
            self._flow.downstream(made, carried).keys() & self._flow.upstream(read, carried).keys()
        )
        return [
            name
            for name in convertible
            if name in carriers and between & set(convertible[name].outputs)
        ]

    def _make_it_run(self, trial: Trial) -> None:
        """The simulation has no float16 kernels, so it cannot show that a runtime lacks one."""
        if not self._try(trial, simulated=False).over(1):
            return
        nodes = self._open(trial.expected)

        def of_types(op_types: Sequence[str]) -> list[str]:
            return [name for name, node in nodes.items() if node.op_type in op_types]

        def passes(op_types: Sequence[str]) -> bool:
            return not self._try(trial, of_types(op_types), simulated=False).over(1)

        op_types = sorted(
            {n.op_type for n in nodes.values()}, key=lambda t: (t in flow.HEAVY_OPS, t)
        )
        for name in of_types(fewest(op_types, passes, len(nodes))):
            self.kept[name] = "ONNX Runtime cannot run it rightly in float16"

    def run(self, trials: Callable[[], Iterable[Trial]]) -> list[Case]:
        """Add to `kept` until every trial passes. A change may upset an earlier trial."""
        while True:
            cases, settled = list[Case](), None
            for trial in trials():
                outcome = self._try(trial)
                if outcome.over(_SHARE):
                    outcome = self._mend(trial, outcome)
                if settled is None:
                    settled = len(self.kept)
                    self._make_it_run(trial)
                cases.append(make_case(trial, outcome.outputs))
            if settled in (None, len(self.kept)):
                return cases
