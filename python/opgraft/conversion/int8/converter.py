"""Converts a graph to INT8: by rules, by the user's wishes and by measuring."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from opgraft.conversion.int8 import calibration, quantization
from opgraft.conversion.int8.calibration import METHODS, Part
from opgraft.conversion.int8.quantization import Grid, Plan, Weight
from opgraft.conversion.int8.scores import Scorer
from opgraft.conversion.kept_fp32 import (
    SHARE,
    SHARE_AFTER_ONE_FAULT,
    Reasons,
    asked_for,
    fewest,
    listed,
)
from opgraft.conversion.pipeline import Baseline, Pipeline
from opgraft.errors import ArgumentError, MismatchError
from opgraft.inputs.samples import Samples
from opgraft.onnx_model import editing
from opgraft.onnx_model.metadata import versioned
from opgraft.onnx_model.passes.opset import at_opset
from opgraft.runtime.ort.model import OrtModel
from opgraft.verification import layers
from opgraft.verification.compare.comparison import TOLERANCES
from opgraft.verification.judge import Judge, Pool, Trial
from opgraft.verification.reports import Case, Feed, Progress
from opgraft.verification.runnable import Runnable, fits_in_memory

MIN_COSINE = 0.99

_HELD_OUT = "held-out samples"
_MOST_NAMED = 5
_MOST_ADDED_TRIALS = 4
_FIRST_SUSPECTS = 4
_SAMPLES_PER_SUSPECT = 3
_HOPELESS = 3  # a method that was this many times worse than the best does not catch up
_MOST_TIMED_RUNS, _TIMED_SECONDS = 20, 1.0


@dataclass(frozen=True)
class Calibration:
    """How a model was quantised to INT8."""

    method: str  # by which the ranges were chosen
    samples: int  # that it was calibrated on
    held_out: int  # further samples, that it was checked on
    min_cosine: float | None  # None: it is unchecked
    layers: int  # that are in INT8
    share: float  # theirs, of the multiplications of all the layers that could be
    seven_bit_layers: list[str]  # those among them whose weights use half of the range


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


def _work(plan: Plan, source: Runnable, feed: Feed) -> dict[str, float]:
    """Return each layer's share of the multiplications on one sample."""
    counted = {}
    for name, site in plan.sites.items():
        if site.weight is not None and (shape := editing.inferred_shape(site.weight)):
            spreads = site.node.op_type == "ConvTranspose"
            value, axis = (site.value, 0) if spreads else (site.node.outputs[0], site.axis)
            extents = shape.numpy()
            counted[name] = editing.name(value), math.prod(extents) / extents[axis]
    sizes = source.sizes(feed, {value for value, _ in counted.values()})
    work = {name: sizes[value] * each for name, (value, each) in counted.items()}
    total = sum(work.values()) or 1
    return {name: count / total for name, count in work.items()}


class _Quantiser:
    """Calibrates a plan on `inputs`, and then makes graphs from it. `kept` never become INT8."""

    def __init__(
        self, plan: Plan, kept: Reasons, source: Runnable, inputs: Part, progress: Progress
    ) -> None:
        self.plan, self.kept, self.source, self.progress = plan, kept, source, progress
        self.feed = next(iter(inputs))[1]
        self.work = {n: w for n, w in _work(plan, source, self.feed).items() if n not in kept}
        self.round_weights(plan.seven_bit_layers())
        self._values, self._grids = plan.rounded_values(kept), dict[str, dict[str, Grid]]()
        self.ranges = calibration.Ranges(self._values, source, inputs, progress)

    def round_weights(self, seven_bit_layers: set[str]) -> None:
        self.seven_bit_layers, self._weights = seven_bit_layers, dict[str, Weight]()
        weights = {name: editing.inputs(self.plan.sites[name].node)[1] for name in self.work}
        # A weight may be computed from constants.
        computed = [editing.name(value) for value in weights.values() if value.const_value is None]
        arrays = self.source.values(self.feed, computed)
        for name, value in weights.items():
            self.progress("quantising weights", len(self._weights), len(weights))
            held, site = value.const_value, self.plan.sites[name]
            array = arrays[editing.name(value)] if held is None else held.numpy()
            self._weights[name] = quantization.rounded_weight(site, array, name in seven_bit_layers)

    def graph(self, method: str, kept: Collection[str] = ()) -> ir.Model:
        if method not in self._grids:
            self._grids[method] = {
                name: quantization.data_grid(self.ranges.of(name, method), self.plan.for_cpu)
                for name in self._values
            }
        every = {*self.kept, *kept}
        return quantization.quantised(self.plan, every, self._grids[method], self._weights)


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
        self, quantiser: _Quantiser, baseline: Baseline, held_out: Part, min_cosine: float
    ) -> None:
        self._quantiser, self._baseline, self._min_cosine = quantiser, baseline, min_cosine
        self._scorer = Scorer(quantiser.plan, baseline.judge, held_out)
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
        return fewest(ranked, lambda chosen: self._share(method, chosen) <= SHARE, nodes)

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


def _warnings(quantiser: _Quantiser, choice: _Choice) -> Iterator[str]:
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
    asked, nodes = asked_for(pipeline.model, patterns), list(plan.model.graph.all_nodes())
    kept = plan.obstacles | {name: why for name, why in asked.items() if name in plan.sites}
    if not plan.active(kept):
        why = "".join(f"\n  {one.node}: {one.reason}" for one in listed(nodes, kept)[:_MOST_NAMED])
        raise ArgumentError(
            "the model has no convolution or matrix product that can be INT8, so nothing was "
            f'written; use `precision="fp16"`{why}'
        )
    source = Runnable(plan.model)
    calibrating, held_out = calibration.split(samples, source, checked=bool(baseline))
    quantiser = _Quantiser(plan, kept, source, calibrating, pipeline.progress)
    if baseline:
        choice = _Search(quantiser, baseline, held_out, min_cosine).run()
    else:
        choice = _Choice(quantiser.graph("min-max"), "min-max", plan.seven_bit_layers(), {}, [])
    note = versioned.CalibrationNote(method=choice.method)
    choice.graph.metadata_props[versioned.CALIBRATION_KEY] = note.model_dump_json()
    pipeline.change(choice.graph, listed(nodes, kept | choice.kept), choice.cases)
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
