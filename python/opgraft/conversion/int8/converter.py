"""Converts a graph to INT8: by rules, by the user's wishes and by measuring."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.conversion import kept_fp32
from opgraft.conversion.int8 import calibration, quantization
from opgraft.conversion.int8.calibration import METHODS, Calibration, Part, Quantiser
from opgraft.conversion.int8.quantization import Plan
from opgraft.conversion.kept_fp32 import SHARE, SHARE_AFTER_ONE_FAULT, Reasons
from opgraft.conversion.pipeline import KEPT_BYTES, Baseline, Pipeline, size_of
from opgraft.errors import ArgumentError, MismatchError
from opgraft.inputs.samples import Samples
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import dataflow
from opgraft.onnx_model.metadata import versioned
from opgraft.onnx_model.passes.opset import at_opset
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.verification import layers
from opgraft.verification.compare import parts, statistics, tensors
from opgraft.verification.compare.comparison import TOLERANCES, Trial
from opgraft.verification.compare.statistics import Similarity
from opgraft.verification.judge import Judge, Pool
from opgraft.verification.reports import Case, Difference, Feed
from opgraft.verification.runnable import (
    ModelCopy,
    Runnable,
    fits_in_memory,
    holds_floats,
    main_values,
)

MIN_COSINE = 0.99

_HELD_OUT = "held-out samples"
_MOST_NAMED = 5
_MOST_ADDED_TRIALS = 4
_FIRST_SUSPECTS = 4
_SAMPLES_PER_SUSPECT = 3
_HOPELESS = 3  # a method that was this many times worse than the best does not catch up
_MOST_TIMED_RUNS, _TIMED_SECONDS = 20, 1.0


def tolerance_for(min_cosine: float) -> float | None:
    """A cosine below the usual one widens INT8's tolerance as much as it widens the error."""
    widening = math.sqrt((1 - min_cosine) / (1 - MIN_COSINE))
    return TOLERANCES["int8"] * widening if min_cosine < MIN_COSINE else None


def _failing(trial: Trial, judge: Judge) -> float:
    return 2.0 if judge.case(trial, judge.runnable).failures else 0.0


def _pooled(judge: Judge, trials: Iterable[Trial]) -> float:
    """Judge the trials together first, since that needs no witnesses."""
    pool = Pool()
    doubtful = [
        t for t in trials if judge.case(t, judge.runnable, share=math.inf, pool=pool).failures
    ]
    share = max((output.share for output in pool.case().outputs), default=0.0)
    return share + (share <= 1 and any(_failing(trial, judge) for trial in doubtful))


@dataclass
class _Scores:
    """How similar some values are to the source's, part by part."""

    by_sample: dict[str, dict[str, tensors.Similarities]] = field(default_factory=dict)
    top1: dict[str, list[float]] = field(default_factory=dict)  # by value, for each sample

    def cosines(self, labels: Collection[str] = ()) -> dict[str, float | None]:
        """Give each value the cosine of its worst part, on these samples or on all."""
        totals = tensors.pooled([self.by_sample[label] for label in labels or self.by_sample])
        return {name: statistics.lowest_cosine(own.values()) for name, own in totals.items()}

    def loss(self, labels: Collection[str] = ()) -> float:
        """One minus the lowest cosine."""
        return max((1 - c for c in self.cosines(labels).values() if c is not None), default=0.0)

    def differences(self) -> list[Difference]:
        top1 = {name: float(np.mean(shares)) for name, shares in self.top1.items()}
        return [
            Difference(name, True, precision="int8", cosine=cosine, top1=top1.get(name))
            for name, cosine in self.cosines().items()
        ]


def _is_choice(value: ir.Value, node: ir.Node, moved: Collection[ir.Value]) -> bool:
    """Whether it is an index or a switch that was made from scores, as by TopK or an NMS."""
    if value.dtype == ir.DataType.BOOL:
        return any(user.op_type in ("Compress", "If") for user in value.consumers())
    integers = editing.is_tensor(value) and value.dtype is not None and value.dtype.is_integer()
    sources = (source.dtype for source in dataflow.reads(node) if source in moved)
    return integers and any(not (dtype and dtype.is_integer()) for dtype in sources)


def _shows_rounding(value: ir.Value) -> bool:
    # ONNX cannot infer the types after an operator that it does not know.
    return holds_floats(value) or value.type is None


class _Scorer:
    """Scores the float outputs that INT8 can move, and the scores behind every other result.

    Among near ties, INT8 picks other boxes or tokens than the source, and what follows from them
    would not line up. So a quantised graph is given the source's choices.
    """

    def __init__(self, plan: Plan, source: Judge, inputs: Part) -> None:
        graph, tolerances = plan.model.graph, source.tolerances()
        flow = dataflow.Flow(plan.model)
        moved = flow.downstream(site.node.outputs[0] for site in plan.sites.values())
        known = main_values(source.reference.graph)
        made = [(v, n) for n in graph for v in editing.outputs(n) if v in moved and v.name in known]
        choices = [value for value, node in made if _is_choice(value, node, moved)]
        steady = [v for v in graph.outputs if not tolerances[editing.name(v)].random_node]
        behind = flow.upstream([*steady, *choices], lambda _, after, __: not _shows_rounding(after))
        self._judged = [editing.name(v) for v, _ in made if v in behind and _shows_rounding(v)]
        if not self._judged:
            raise ArgumentError(
                "no output can show what INT8 costs, since each is random or follows from no "
                "quantised layer; pass `verify=False`, or cut the model earlier with `outputs`"
            )
        masks = (node.inputs[0] for node in graph if node.op_type == "Where")
        masks = (mask for mask in masks if mask in moved and mask.name in known)
        self._choices = list(dict.fromkeys(map(editing.name, (*choices, *masks))))
        self.inputs, self._source = inputs, source.reference
        self._parts = parts.Parts(source.reference, self._judged)
        self._kept: dict[str, tuple[dict[str, Any], dict[str, parts.Labels]]] = {}
        self._room = KEPT_BYTES

    def _expect(self, label: str, feed: Feed) -> tuple[dict[str, Any], dict[str, parts.Labels]]:
        if label in self._kept:
            return self._kept[label]
        expected = self._source.values(feed, [*self._judged, *self._choices])
        floats = (name for name in self._judged if statistics.is_floating(expected[name]))
        filled = (name for name in floats if expected[name].size)
        labels = {name: self._parts.labels(feed, name, expected[name].shape) for name in filled}
        if (size := size_of(expected.values(), labels.values())) <= self._room:
            self._kept[label], self._room = (expected, labels), self._room - size
        return expected, labels

    def score(
        self,
        graph: ir.Model,
        only: Collection[str] | None = None,
        runner: Callable[[ir.Model], Runnable | Model] = Runnable,
    ) -> _Scores:
        """`only` names the samples to run. The usual `runner` does just what the nodes say."""
        forced = sorted(main_values(graph).keys() & set(self._choices))
        tested, scores = runner(ModelCopy(graph, forced).computing(self._judged)), _Scores()
        for label, feed in self.inputs:
            if only is not None and label not in only:
                continue
            expected, labels = self._expect(label, feed)
            actual = tested.run({**feed, **{name: expected[name] for name in forced}})
            scores.by_sample[label] = {}
            for name in labels:
                got, want = actual[name], expected[name]
                got = got if got.shape == want.shape else np.full_like(want, np.nan)
                with np.errstate(all="ignore"):
                    pieces = parts.split(labels[name], got, want)
                    scores.by_sample[label][name] = {n: Similarity.of(*two) for n, _, two in pieces}
                if (share := statistics.top1(got, want)) is not None:
                    scores.top1.setdefault(name, []).append(share)
        return scores


@dataclass(frozen=True)
class _Choice:
    graph: ir.Model
    method: str
    seven_bit_layers: set[str]
    kept: Reasons  # beside those of the quantiser
    cases: list[Case]


class _Search:
    """Finds the method of calibration, and few further layers to keep in float32.

    A graph is measured on the held-out samples, and on any others that an earlier one has failed.
    Outputs that have a comparator of their own are judged by that alone. For other outputs, the
    cosine on the held-out samples must be high enough as well.
    """

    def __init__(
        self, quantiser: Quantiser, baseline: Baseline, held_out: Part, min_cosine: float
    ) -> None:
        self._quantiser, self._baseline, self._min_cosine = quantiser, baseline, min_cosine
        self._scorer = _Scorer(quantiser.plan, baseline.judge, held_out)
        self._by_cosine = baseline.judge.comparator is None
        # Each gives the share of its allowance that the judge's model uses.
        self._measures: dict[object, Callable[[Judge], float]] = {"held out": self._held_out_share}
        self._shares: dict[tuple[str, frozenset[str]], float] = {}

    def _held_out_share(self, judge: Judge) -> float:
        if self._by_cosine:
            return self._scorer.score(judge.model).loss() / max(1 - self._min_cosine, 1e-12)
        return _pooled(judge, (self._baseline.trial(*one) for one in self._scorer.inputs))

    def _accuracy_share(self, judge: Judge) -> float:
        """It passes up to the limit itself, since the labelled images are the ones that count."""
        if (limit := self._baseline.accuracy) is None:
            return 0.0
        return SHARE * limit.measure_drop(judge.runnable) / max(limit.max_drop, 1e-12)

    def _share(self, method: str, kept: Collection[str] = ()) -> float:
        if (key := (method, frozenset(kept))) not in self._shares:
            phase = f"checking {method} ranges, with {len(kept)} layers in float32"
            self._quantiser.progress(phase, len(self._shares), len(self._shares) + 1)
            judge, share = self._baseline.judge.for_model(self._quantiser.graph(method, kept)), 0.0
            for measure in self._measures.values():
                share = share if share > 1 else max(share, measure(judge))
            self._shares[key] = share
        return self._shares[key]

    def _ranked(self, method: str) -> list[str]:
        """List the layers worth leaving in float32, the most error for the least work first.

        Comparing the layers finds suspects in one run, but blames a clipped outlier on the later
        node where it shows. So each suspect is then measured as the only INT8 layer.
        """
        quantiser, progress = self._quantiser, self._quantiser.progress
        scores = self._scorer.score(graph := quantiser.graph(method))
        worst = sorted(scores.by_sample, key=lambda one: -scores.loss([one]))[:_SAMPLES_PER_SUSPECT]
        feed = next(feed for label, feed in self._scorer.inputs if label == worst[0])
        blame = layers.trace(graph, Runnable(graph), quantiser.source, feed, (), progress).blame
        every, count = sorted(quantiser.work, key=lambda name: -blame.get(name, 0)), _FIRST_SUSPECTS
        enough = SHARE * SHARE_AFTER_ONE_FAULT
        while count < len(every) and self._share(method, every[:count]) > enough:
            count *= 2
        worth = {}
        for number, name in enumerate(suspects := every[:count]):
            progress("measuring each layer alone", number, len(suspects))
            alone = quantiser.graph(method, set(every) - {name})
            # Beside its own work, a layer in float32 costs the conversions around it.
            cost = quantiser.work[name] + 1 / len(every)
            worth[name] = self._scorer.score(alone, worst).loss() / cost
        return sorted(worth, key=lambda name: -worth[name])

    def _fewest(self, method: str, ranked: Sequence[str]) -> list[str]:
        nodes = len(self._quantiser.plan.model.graph)
        return kept_fp32.fewest(ranked, lambda chosen: self._share(method, chosen) <= SHARE, nodes)

    def _choose(self) -> tuple[str, list[str]]:
        """Return the method, and the layers. Every method is tried before any layer is given up."""
        self._shares.clear()
        for method in METHODS:
            if self._share(method) <= SHARE:
                return method, []
        method = min(METHODS, key=self._share)
        chosen = self._fewest(method, ranked := self._ranked(method))
        if len(chosen) < len(self._quantiser.work):
            # The worst layers may have hidden which method suits the others.
            rivals = [m for m in METHODS if self._share(m) < _HOPELESS * self._share(method)]
            best = min([method, *rivals], key=lambda other: self._share(other, chosen))
            return best, chosen if best == method else self._fewest(best, chosen)
        if self._share(method, ranked[:-1]) > 1:
            raise MismatchError(
                f"no layer can be INT8, so nothing was written: the results differ too much even "
                f"with only node {ranked[-1]!r} in INT8. Lower `min_cosine`, give more `inputs`, "
                'or use `precision="fp16"`'
            )
        return method, ranked[:-1]

    def _check(self, graph: ir.Model) -> list[Case]:
        """Check a graph as `verify` will, and measure from now on what it fails.

        The first case is that of all trials together.
        """
        judge, pool, measures = self._baseline.judge.for_model(graph), Pool(), self._measures
        cases, known = [], len(measures)
        for number, trial in enumerate(self._baseline.trials()):
            cases.append(case := judge.case(trial, judge.runnable, pool=pool))
            if case.failures:
                measures[number] = functools.partial(_failing, trial)
            if len(measures) == known + _MOST_ADDED_TRIALS:
                return []
        if any(output.share > SHARE for output in pool.case().outputs):
            measures["together"] = lambda judge: _pooled(judge, self._baseline.trials())
        if "accuracy" not in measures and self._accuracy_share(judge) > SHARE:
            measures["accuracy"] = self._accuracy_share
        return [pool.case(), *cases]

    def _settle(self) -> _Choice:
        while True:
            known, (method, kept) = len(self._measures), self._choose()
            cases = self._check(graph := self._quantiser.graph(method, kept))
            if len(self._measures) == known:
                spoilt = f"a cosine of {self._min_cosine}" if self._by_cosine else "the detections"
                reasons = dict.fromkeys(kept, f"INT8 there spoils {spoilt}")
                return _Choice(graph, method, self._quantiser.seven_bit_layers, reasons, cases)

    def run(self) -> _Choice:
        choice, quantiser = self._settle(), self._quantiser
        scores = self._scorer.score(choice.graph, runner=Runnable.as_stored)
        bearable = max(scores.loss() / SHARE, SHARE * (1 - max(self._min_cosine, MIN_COSINE)))
        if self._scorer.score(choice.graph, runner=_as_others_load_it).loss() > bearable:
            # Without VNNI, x86 adds pairs of products in 16 bits, for which 7-bit weights are safe.
            quantiser.round_weights(choice.seven_bit_layers | quantiser.plan.fused_on_cpus())
            with contextlib.suppress(MismatchError):  # `load` runs the 8-bit model correctly
                choice = self._settle()
                scores = self._scorer.score(choice.graph, runner=Runnable.as_stored)
        summary, first, *_ = choice.cases
        if self._by_cosine:
            if scores.loss() > 1 - self._min_cosine:
                raise MismatchError(
                    f"the result's cosine is {1 - scores.loss():.6f} once ONNX Runtime has "
                    "optimised it, so it was not written; lower `min_cosine`, or name more layers "
                    "in `keep_fp32`"
                )
            summary = Case(_HELD_OUT, first.shapes, scores.differences())
        failed = [case for case in choice.cases if case.failures and case is not summary]
        return replace(choice, cases=[summary, *failed])


def _as_others_load_it(graph: ir.Model) -> OrtModel | Runnable:
    return OrtModel(graph, "cpu") if fits_in_memory(graph) else Runnable(graph)


def _milliseconds(graph: ir.Model, feed: Feed) -> float:
    """Return the best of a few runs as `load` makes them. The first one also sets memory aside."""
    with OrtModel(graph, "cpu") as model:
        times = [model.time(feed).total for _ in range(2)]
        while len(times) < _MOST_TIMED_RUNS and sum(times) < _TIMED_SECONDS:
            times.append(model.time(feed).total)
    return min(times) * 1000


def _warnings(quantiser: Quantiser, choice: _Choice) -> Iterator[str]:
    for output in (o for case in choice.cases if case.label == _HELD_OUT for o in case.outputs):
        if output.cosine is None:
            yield (
                f"{output.name!r} did not vary on the held-out samples, which proves nothing; try "
                "other inputs"
            )
    if labels := list(quantiser.ranges.not_finite):
        yield (
            f"the model computes NaN or infinity on {', '.join(labels[:_MOST_NAMED])}; those "
            "values were left out of the calibration"
        )
    if quantiser.plan.for_cpu and fits_in_memory(source := quantiser.plan.model):
        before, after = (_milliseconds(graph, quantiser.feed) for graph in (source, choice.graph))
        if after > before:
            yield (
                f"INT8 is slower than float32 on this CPU: {after:.3g} ms against {before:.3g} ms. "
                "Use the float32 model here. A CPU with VNNI instructions gains more from INT8"
            )


def to_int8(
    pipeline: Pipeline, samples: Samples, patterns: Sequence[str], min_cosine: float, for_cpu: bool
) -> Calibration:
    plan, baseline = Plan(at_opset(pipeline.model, quantization.OPSET), for_cpu), pipeline.baseline
    asked, nodes = kept_fp32.asked_for(pipeline.model, patterns), list(plan.model.graph.all_nodes())
    kept = plan.obstacles | {name: why for name, why in asked.items() if name in plan.sites}
    if not plan.active(kept):
        named = kept_fp32.listed(nodes, kept)[:_MOST_NAMED]
        why = "".join(f"\n  {one.node}: {one.reason}" for one in named)
        raise ArgumentError(
            "the model has no convolution or matrix product that can be INT8, so nothing was "
            f'written; use `precision="fp16"`{why}'
        )
    source = Runnable(plan.model)
    calibrating, held_out = calibration.split(samples, source, checked=bool(baseline))
    quantiser = Quantiser(plan, kept, source, calibrating, pipeline.progress)
    if baseline:
        choice = _Search(quantiser, baseline, held_out, min_cosine).run()
    else:
        choice = _Choice(quantiser.graph("min-max"), "min-max", plan.seven_bit_layers(), {}, [])
    note = versioned.CalibrationNote(method=choice.method)
    choice.graph.metadata_props[versioned.CALIBRATION_KEY] = note.model_dump_json()
    pipeline.change(choice.graph, kept_fp32.listed(nodes, kept | choice.kept), choice.cases)
    pipeline.warnings += _warnings(quantiser, choice)
    work = {name: share for name, share in quantiser.work.items() if name not in choice.kept}
    return Calibration(
        choice.method,
        len(calibrating),
        len(held_out),
        min_cosine if baseline else None,
        len(work),
        sum(work.values()),
        [name for name in work if name in choice.seven_bit_layers],
    )
