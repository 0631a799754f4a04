"""Converts a graph to half precision, with the fewest nodes in float32 that meet the tolerance."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opgraft.conversion import kept_fp32
from opgraft.conversion.half.casts import CastInserter, gives_floats
from opgraft.conversion.kept_fp32 import FLOAT, SHARE, SHARE_AFTER_ONE_FAULT, Reasons, fewest
from opgraft.conversion.pipeline import Baseline, Pipeline
from opgraft.errors import MismatchError, OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import dataflow
from opgraft.onnx_model.analysis.dataflow import EXACT_OPS, HEAVY_OPS
from opgraft.onnx_model.analysis.precisions import FLOAT16, HalfFormat
from opgraft.onnx_model.passes.opset import at_opset
from opgraft.verification import layers
from opgraft.verification.compare.comparison import Trial
from opgraft.verification.compare.statistics import is_floating
from opgraft.verification.judge import Judge, Pool, make_case
from opgraft.verification.layers import Trace
from opgraft.verification.reports import Case, Difference, Feed, Progress
from opgraft.verification.runnable import Runnable, main_values

# Each step upstream from a node that multiplies the error makes a node this much less suspect.
_FADING = 0.8
_NODES_OF_ONE_FAULT = 16
_BROKEN = 0.2  # an error of this share of an output is no rounding


class _Suspects:
    """The half-precision nodes that the `failed` outputs depend on."""

    def __init__(
        self, inserter: CastInserter, kept: Collection[str], failed: Collection[str]
    ) -> None:
        self._model, self._flow = inserter.model, dataflow.Flow(inserter.model)
        self.failed, self._half = failed, inserter.convertible.keys() - kept
        before = self._flow.upstream(v for v in self._model.graph.outputs if v.name in failed)
        self.nodes = {
            name: node
            for name, node in inserter.convertible.items()
            if name in self._half and any(value in before for value in node.outputs)
        }
        self.light = {n for n, node in self.nodes.items() if node.op_type not in HEAVY_OPS}
        self._carriers = {n: node for n, node in self.nodes.items() if node.op_type in EXACT_OPS}

    def overflowing(self, trace: Trace, feed: Feed, half: HalfFormat) -> Reasons:
        peaks = {layer.value: layer.peak for layer in trace.layers}
        for name, given in feed.items():
            if isinstance(given, np.ndarray) and given.dtype.kind == "f":
                peaks[name] = float(np.abs(given).max(initial=0, where=np.isfinite(given)))
        values, reasons = main_values(self._model), Reasons()
        for name, peak in peaks.items():
            if peak > half.largest and name in values:
                reason = f"{name!r} reaches {peak:.3g}, which would overflow {half.name}"
                for node in (values[name].producer(), *values[name].consumers()):
                    if node is not None and node.name in self.nodes:
                        reasons.setdefault(editing.name(node), reason)
        return reasons

    def ranked(self, trace: Trace) -> list[str]:
        """A node multiplies the rounding of those before it, so they share its blame."""
        blame: dict[ir.Node | None, float] = {}
        for node in reversed(self._model.graph):
            blame[node] = max(blame.get(node, 0), trace.blame.get(editing.name(node), 0))
            passed_on = blame[node] * (1 if node.op_type in EXACT_OPS else _FADING)
            for value in dataflow.reads(node):
                if value.dtype == FLOAT:
                    blame[value.producer()] = max(blame.get(value.producer(), 0), passed_on)
            for body in dataflow.bodies(node):
                blame |= dict.fromkeys(body.all_nodes(), blame[node])
        rounding = (name for name in self.nodes if name not in self._carriers)
        return sorted(rounding, key=lambda name: -blame[self.nodes[name]])

    def bridged(self, chosen: Sequence[str]) -> list[str]:
        """Add each node that computes nothing new, if it lies between two that are in float32."""
        half = self._half - set(chosen)

        def carried(_: ir.Value, __: ir.Value, node: ir.Node | None) -> bool:
            return node is None or node.name in self._carriers

        floats = [v for v in editing.all_values(self._model) if v.dtype == FLOAT]
        made = (v for v in floats if getattr(v.producer(), "name", None) not in half)
        read = (v for v in floats if v.is_graph_output() or {n.name for n in v.consumers()} - half)
        between = self._flow.downstream(made, carried).keys() & self._flow.upstream(read, carried)
        return [*chosen, *(n for n, node in self._carriers.items() if between & set(node.outputs))]


@dataclass(frozen=True)
class _Outcome:
    outputs: list[Difference]
    pool: Pool

    def over(self, share: float) -> list[Difference]:
        every = *self.outputs, *self.pool.case().outputs
        return [output for output in every if not output.passed or output.share > share]


class _Repair:
    """Adds to `kept`, the nodes that stay in float32, what the baseline's trials need."""

    def __init__(
        self, inserter: CastInserter, baseline: Baseline, kept: Reasons, progress: Progress
    ) -> None:
        self._inserter, self._baseline, self.kept = inserter, baseline, kept
        self._progress, self._runs = progress, 0
        self._last: tuple[set[str], Judge] | None = None

    def _candidate(self, trial: Trial, more: Iterable[str]) -> Judge:
        """Return the judge of the graph that keeps these further nodes in float32."""
        self._runs += 1
        phase = f"measuring {self._inserter.half.name} on {trial.label}"
        self._progress(phase, self._runs - 1, self._runs)
        kept = {*self.kept, *more}
        if self._last is None or self._last[0] != kept:
            self._last = kept, self._baseline.judge.for_model(self._inserter.convert(kept))
        return self._last[1]

    def _try(
        self, trial: Trial, more: Iterable[str] = (), simulated: bool = True, share: float = SHARE
    ) -> _Outcome:
        judge, pool = self._candidate(trial, more), Pool()
        tested = judge.runnable if simulated else Runnable(judge.model, optimize=True)
        try:
            found = judge.case(trial, tested, share=share, pool=pool).outputs
        except OpgraftError as error:
            found = [Difference(name, False, problem=str(error)) for name in trial.expected]
        return _Outcome(found, pool)

    def _suspects(self, trial: Trial, failed: Sequence[str]) -> tuple[_Suspects, Trace]:
        judge, trace = self._candidate(trial, ()), Trace([], {})
        with contextlib.suppress(OpgraftError):  # such as an input that float16 cannot hold
            sides = judge.model, judge.runnable, judge.reference
            trace = layers.trace(*sides, trial.inputs, failed, self._progress)
        return _Suspects(self._inserter, self.kept, failed), trace

    def _fewest(self, ranked: Sequence[str], passes: Callable[[Sequence[str]], bool]) -> list[str]:
        return fewest(ranked, passes, len(self._inserter.convertible))

    def _repair(self, trial: Trial, outcome: _Outcome) -> _Outcome:
        failed, half = [output.name for output in outcome.over(SHARE)], self._inserter.half
        suspects, trace = self._suspects(trial, failed)
        if overflowing := suspects.overflowing(trace, trial.inputs, half):
            self.kept |= overflowing
            if not (outcome := self._try(trial)).over(SHARE):
                return outcome
            suspects, trace = self._suspects(trial, failed)

        tiny = {layer.node: layer.peak for layer in trace.layers if layer.event == "underflow"}
        for name in self._search(trial, outcome, suspects, suspects.ranked(trace)):
            self.kept[name] = (
                f"its result is at most {tiny[name]:.3g}, which would underflow float16"
                if name in tiny and half.has_short_range
                else f"its rounding puts {outcome.over(SHARE)[0].name!r} outside the tolerance"
            )
        return self._try(trial)

    def _search(
        self, trial: Trial, outcome: _Outcome, suspects: _Suspects, ranked: list[str]
    ) -> list[str]:
        def meets(more: Iterable[str]) -> bool:
            found = self._try(trial, more, share=share)
            aimed_at = (output for output in found.over(share) if output.name in suspects.failed)
            return not (found.over(max(share, SHARE)) or any(aimed_at))

        def passes(chosen: Sequence[str]) -> bool:
            return meets(suspects.bridged(chosen))

        # A fault in one place is repaired well. An error from everywhere is only brought in bounds.
        share, heavy = SHARE_AFTER_ONE_FAULT, list[str]()
        if passes(ranked[:_NODES_OF_ONE_FAULT]):
            ranked = ranked[:_NODES_OF_ONE_FAULT]
        else:
            best = self._try(trial, suspects.nodes)
            if failures := best.over(1):
                raise MismatchError(
                    f"no choice of float32 nodes meets the tolerance ({trial.label}), so nothing "
                    f"was written:\n  {failures[0]}\nConvert a model that is all in float32, "
                    "raise `tolerance`, or pass `verify=False`"
                )
            if not outcome.over(share := 1 if best.over(SHARE) else SHARE):
                return []
            light = [name for name in ranked if name in suspects.light]
            # The heavy nodes have the speed, so they are chosen with every light one's help.
            if 0 < len(light) < len(ranked) and not passes(light):
                others = [name for name in ranked if name not in suspects.light]
                heavy = self._fewest(others, lambda some: passes([*light, *some]))
            ranked = light or ranked
        chosen = list(heavy)
        if not (heavy and passes(heavy)):
            chosen += self._fewest(ranked, lambda some: passes([*heavy, *some]))
        every, anyway = suspects.bridged(chosen), set(suspects.bridged(()))
        nearby = [name for name in every if name not in anyway]
        return nearby if anyway and meets(nearby) else every

    def _make_it_run(self, trial: Trial) -> None:
        """The simulation has no float16 kernels, so it cannot show that a runtime lacks one."""
        # The CPU provider lacks nearly all of bfloat16's, so there it can show nothing.
        if self._inserter.half != FLOAT16 or not self._try(trial, simulated=False).over(1):
            return
        nodes = _Suspects(self._inserter, self.kept, trial.expected).nodes

        def of_types(op_types: Sequence[str]) -> list[str]:
            return [name for name, node in nodes.items() if node.op_type in op_types]

        def passes(op_types: Sequence[str]) -> bool:
            return not self._try(trial, of_types(op_types), simulated=False).over(1)

        op_types = sorted({n.op_type for n in nodes.values()}, key=lambda t: (t in HEAVY_OPS, t))
        for name in of_types(fewest(op_types, passes, len(nodes)) if passes(op_types) else []):
            self.kept[name] = "ONNX Runtime cannot run it correctly in float16"

    def harden(self, trial: Trial) -> None:
        """Keep the light nodes that break an output altogether on inputs that are only a guess."""

        def broken(more: Iterable[str]) -> list[str]:
            judge = self._candidate(trial, more)
            try:
                actual = judge.runnable.run(trial.inputs)
            except OpgraftError:  # such as an input that float16 cannot hold
                return []
            with np.errstate(all="ignore"):
                return [
                    name
                    for name, expected in trial.expected.items()
                    if is_floating(expected) and not judge.tolerances()[name].random_node
                    if layers.measure_gap(actual[name], expected).error > _BROKEN
                ]

        def passes(chosen: Sequence[str]) -> bool:
            return not broken(suspects.bridged(chosen))

        if not (failed := broken(())) or broken(_Suspects(self._inserter, self.kept, failed).light):
            return
        suspects, trace = self._suspects(trial, failed)
        ranked = [n for n in suspects.ranked(trace) if n in suspects.light][:_NODES_OF_ONE_FAULT]
        if passes(ranked):
            reason = f"it breaks {failed[0]!r} on {trial.label}, and no real ones were given"
            self.kept |= dict.fromkeys(suspects.bridged(self._fewest(ranked, passes)), reason)

    def run(self) -> list[Case]:
        """Add to `kept` until every trial passes. A change may upset an earlier trial."""
        branches = any(node.op_type == "If" for node in self._inserter.model.graph.all_nodes())
        while True:
            cases, pool, settled = list[Case](), Pool(), None
            for trial in self._baseline.trials():
                if (outcome := self._try(trial)).over(SHARE):
                    outcome = self._repair(trial, outcome)
                settled = len(self.kept) if settled is None else settled
                # Other inputs run other nodes only if the graph branches.
                if not cases or branches:
                    self._make_it_run(trial)
                cases.append(make_case(trial, outcome.outputs))
                pool.runs += outcome.pool.runs
            if settled == len(self.kept):
                return cases + pool.failed_cases()


def _is_fragile(node: ir.Node) -> bool:
    """Whether it can take ordinary values out of float16's range."""
    if node.op_type == "Mul":
        return not any(map(editing.is_weight, editing.inputs(node)))
    return node.op_type in ("Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt")


def to_half(
    pipeline: Pipeline, half: HalfFormat, patterns: Sequence[str], keep_io: bool = True
) -> None:
    """Keep in float32 what the rules, the user's patterns and the measurements ask for."""
    inserter = CastInserter(at_opset(pipeline.model, half.opset), half, keep_io)
    baseline, cases = pipeline.baseline, []
    cautious = not (baseline and baseline.inputs.is_given)
    kept = kept_fp32.unfit_for_half(inserter.model, half, cautious)
    kept |= kept_fp32.asked_for(pipeline.model, patterns)
    if baseline:
        repair = _Repair(inserter, baseline, kept, pipeline.progress)
        cases, measured = repair.run(), len(kept)
        if half.has_short_range and any(map(_is_fragile, inserter.convertible.values())):
            for trial in baseline.extremes():
                repair.harden(trial)
        cases = repair.run() if len(kept) > measured else cases
    computing = [
        node
        for node in inserter.model.graph.all_nodes()
        if gives_floats(node) and node.op_type not in ("Constant", "If", "Loop", "Scan")
    ]
    formless = set(map(editing.name, computing)) - inserter.convertible.keys()
    reasons = kept | dict.fromkeys(formless, f"it has no {half.name} form")
    pipeline.change(inserter.convert(kept), kept_fp32.listed(computing, reasons), cases)
