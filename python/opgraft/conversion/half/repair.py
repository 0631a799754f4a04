"""Finds the fewest nodes that must stay in float32 for half precision to meet its tolerance."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opgraft.conversion.half.casts import Halver
from opgraft.conversion.half.rules import Reasons
from opgraft.conversion.search import fewest
from opgraft.errors import MismatchError, OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import dataflow
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS
from opgraft.onnx_model.analysis.precisions import FLOAT16
from opgraft.verification import layers
from opgraft.verification.comparison import Difference, is_broken
from opgraft.verification.layers import Trace
from opgraft.verification.reports import Case, Progress
from opgraft.verification.runnable import Feed, Runnable, main_values
from opgraft.verification.standards import standards_of
from opgraft.verification.trials import Trial, differences, make_case

# Each step upstream from a node that multiplies the error makes a node this much less suspect.
_FADING = 0.8


class Suspects:
    """The half-precision nodes that the `failed` outputs depend on."""

    def __init__(self, halver: Halver, kept: Collection[str], failed: Collection[str]) -> None:
        self._model, self._flow = halver.model, dataflow.Flow(halver.model)
        self._format = halver.half
        self._half = halver.convertible.keys() - kept
        before = self._flow.upstream(v for v in self._model.graph.outputs if v.name in failed)
        self.nodes = {
            name: node
            for name, node in halver.convertible.items()
            if name in self._half and any(value in before for value in node.outputs)
        }
        self._carriers = {
            n: node for n, node in self.nodes.items() if node.op_type in dataflow.EXACT_OPS
        }

    def overflowing(self, trace: Trace, feed: Feed) -> Reasons:
        peaks = {layer.value: layer.peak for layer in trace.layers}
        for name, given in feed.items():
            if isinstance(given, np.ndarray) and given.dtype.kind == "f":
                peaks[name] = float(np.abs(given).max(initial=0, where=np.isfinite(given)))
        values, reasons = main_values(self._model), Reasons()
        for name, peak in peaks.items():
            if peak > self._format.largest and name in values:
                reason = f"{name!r} reaches {peak:.3g}, which would overflow {self._format.name}"
                for node in (values[name].producer(), *values[name].consumers()):
                    if node is not None and node.name in self.nodes:
                        reasons.setdefault(editing.name(node), reason)
        return reasons

    def ranked(self, trace: Trace) -> list[str]:
        """A node multiplies the rounding of those before it, so they share its blame."""
        blame: dict[ir.Node | None, float] = {}
        for node in reversed(self._model.graph):
            blame[node] = max(blame.get(node, 0), trace.blame.get(editing.name(node), 0))
            passed_on = blame[node] * (1 if node.op_type in dataflow.EXACT_OPS else _FADING)
            for value in dataflow.reads(node):
                if value.dtype == ir.DataType.FLOAT:
                    blame[value.producer()] = max(blame.get(value.producer(), 0), passed_on)
            blame |= {
                inner: blame[node] for body in dataflow.bodies(node) for inner in body.all_nodes()
            }
        rounding = (name for name in self.nodes if name not in self._carriers)
        return sorted(rounding, key=lambda name: -blame[self.nodes[name]])

    def bridges(self, chosen: Iterable[str]) -> list[str]:
        """A node that computes nothing new needs float32 only between two others that have it."""
        half = self._half - set(chosen)

        def carried(_: ir.Value, __: ir.Value, node: ir.Node | None) -> bool:
            return node is None or node.name in self._carriers

        floats = [v for v in editing.all_values(self._model) if v.dtype == ir.DataType.FLOAT]
        made = (v for v in floats if getattr(v.producer(), "name", None) not in half)
        read = (
            v
            for v in floats
            if v.is_graph_output() or any(n.name not in half for n in v.consumers())
        )
        after, before = self._flow.downstream(made, carried), self._flow.upstream(read, carried)
        return [
            name
            for name, node in self._carriers.items()
            if any(value in after and value in before for value in node.outputs)
        ]


# A GPU adds in another order, and other inputs round otherwise. So some allowance is left over.
SHARE = 0.9
SHARE_AFTER_ONE_FAULT = 0.5
_NODES_OF_ONE_FAULT = 16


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
        self._last: tuple[set[str], ir.Model, Runnable] | None = None

    def _candidate(self, trial: Trial, more: Iterable[str]) -> tuple[ir.Model, Runnable]:
        self._runs += 1
        if self._progress:
            self._progress(
                f"measuring {self._halver.half.name} on {trial.label}", self._runs - 1, self._runs
            )
        kept = {*self.kept, *more}
        if self._last is None or self._last[0] != kept:
            graph = self._halver.halve(kept)
            self._last = kept, graph, Runnable.as_stored(graph)
        return self._last[1:]

    def _try(
        self, trial: Trial, more: Iterable[str] = (), simulated: bool = True, share: float = SHARE
    ) -> _Outcome:
        graph, runnable = self._candidate(trial, more)
        runnable = runnable if simulated else Runnable(graph, optimize=True)
        try:
            standards = standards_of(graph, self._tolerance)
            found = differences(
                trial, runnable.run(trial.inputs), standards, runnable, self._reference, share
            )
        except OpgraftError as error:
            found = [Difference(name, False, problem=str(error)) for name in trial.expected]
        return _Outcome(graph, runnable, found)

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
        failed = [output.name for output in outcome.over(SHARE)]
        trace, suspects = (
            self._trace(trial, outcome, failed),
            Suspects(self._halver, self.kept, failed),
        )
        if overflowing := suspects.overflowing(trace, trial.inputs):
            self.kept |= overflowing
            if not (outcome := self._try(trial)).over(SHARE):
                return outcome
            trace, suspects = (
                self._trace(trial, outcome, failed),
                Suspects(self._halver, self.kept, failed),
            )

        tiny = {layer.node: layer.peak for layer in trace.layers if layer.event == "underflow"}
        worst = outcome.over(SHARE)[0].name
        for name in self._search(trial, outcome, suspects, suspects.ranked(trace), failed):
            self.kept[name] = (
                f"its result is at most {tiny[name]:.3g}, which would underflow float16"
                if name in tiny and self._halver.half.has_short_range
                else f"its rounding puts {worst!r} outside the tolerance"
            )
        return self._try(trial)

    def _search(
        self,
        trial: Trial,
        outcome: _Outcome,
        suspects: Suspects,
        ranked: list[str],
        failed: list[str],
    ) -> list[str]:
        def meets(share: float, more: Iterable[str]) -> bool:
            found = self._try(trial, more, share=share)
            return not found.over(max(share, SHARE)) and all(
                o.name not in failed for o in found.over(share)
            )

        def passes(chosen: Sequence[str]) -> bool:
            return meets(share, [*chosen, *suspects.bridges(chosen)])

        def fewest_of(names: Sequence[str], beside: Sequence[str]) -> list[str]:
            count = len(self._halver.convertible)
            return fewest(names, lambda some: passes([*beside, *some]), count)

        # A fault in one place is mended well. An error from everywhere is only brought in bounds.
        share, heavy = SHARE_AFTER_ONE_FAULT, list[str]()
        if passes(ranked[:_NODES_OF_ONE_FAULT]):
            ranked = ranked[:_NODES_OF_ONE_FAULT]
        else:
            best = self._try(trial, suspects.nodes)
            if failures := best.over(1):
                raise MismatchError(
                    f"no choice of float32 nodes meets the tolerance ({trial.label}), so nothing "
                    f"was written:\n  {failures[0]}\nConvert a model that is all in float32, "
                    "raise --tolerance, or pass --no-verify"
                )
            if not outcome.over(share := 1 if best.over(SHARE) else SHARE):
                return []
            light = [name for name in ranked if suspects.nodes[name].op_type not in HEAVY_OPS]
            if 0 < len(light) < len(ranked):
                # The heavy nodes have the speed, so they are chosen with every light one's help.
                if not passes(light):
                    heavy = fewest_of([name for name in ranked if name not in light], light)
                ranked = light
        chosen = heavy if heavy and passes(heavy) else [*heavy, *fewest_of(ranked, heavy)]
        every, anyway = [*chosen, *suspects.bridges(chosen)], set(suspects.bridges(()))
        nearby = [name for name in every if name not in anyway]
        return nearby if anyway and meets(share, nearby) else every

    def _make_it_run(self, trial: Trial) -> None:
        """The simulation has no float16 kernels, so it cannot show that a runtime lacks one."""
        # The CPU provider lacks nearly all of bfloat16's, so there it can show nothing.
        if self._halver.half != FLOAT16 or not self._try(trial, simulated=False).over(1):
            return
        nodes = Suspects(self._halver, self.kept, trial.expected).nodes

        def of_types(op_types: Sequence[str]) -> list[str]:
            return [name for name, node in nodes.items() if node.op_type in op_types]

        def passes(op_types: Sequence[str]) -> bool:
            return not self._try(trial, of_types(op_types), simulated=False).over(1)

        op_types = sorted({n.op_type for n in nodes.values()}, key=lambda t: (t in HEAVY_OPS, t))
        for name in of_types(fewest(op_types, passes, len(nodes)) if passes(op_types) else []):
            self.kept[name] = "ONNX Runtime cannot run it rightly in float16"

    def harden(self, trial: Trial) -> None:
        """Keep the light nodes that break an output altogether on inputs that are only a guess."""

        def broken(more: Iterable[str]) -> list[str]:
            graph, runnable = self._candidate(trial, more)
            standards = standards_of(graph)
            try:
                actual = runnable.run(trial.inputs)
            except OpgraftError:  # such as an input that float16 cannot hold
                return []
            judged = (name for name in trial.expected if not standards[name].random_node)
            return [name for name in judged if is_broken(actual[name], trial.expected[name])]

        if not (failed := broken(())):
            return
        outcome = _Outcome(*self._candidate(trial, ()), [])
        suspects = Suspects(self._halver, self.kept, failed)
        light = {name for name, node in suspects.nodes.items() if node.op_type not in HEAVY_OPS}
        if broken(light):
            return

        def passes(chosen: Sequence[str]) -> bool:
            return not broken([*chosen, *suspects.bridges(chosen)])

        ranked = [n for n in suspects.ranked(self._trace(trial, outcome, failed)) if n in light]
        if passes(ranked := ranked[:_NODES_OF_ONE_FAULT]):
            chosen = fewest(ranked, passes, len(self._halver.convertible))
            reason = f"it breaks {failed[0]!r} on {trial.label}, and no real ones were given"
            self.kept |= dict.fromkeys([*chosen, *suspects.bridges(chosen)], reason)

    def run(self, trials: Callable[[], Iterable[Trial]]) -> list[Case]:
        """Add to `kept` until every trial passes. A change may upset an earlier trial."""
        while True:
            cases, settled = list[Case](), None
            for trial in trials():
                outcome = self._try(trial)
                if outcome.over(SHARE):
                    outcome = self._mend(trial, outcome)
                settled = len(self.kept) if settled is None else settled
                # Other inputs run other nodes only if the graph branches.
                if not cases or list(self._halver.model.graph.subgraphs()):
                    self._make_it_run(trial)
                cases.append(make_case(trial, outcome.outputs))
            if settled in (None, len(self.kept)):
                return cases
