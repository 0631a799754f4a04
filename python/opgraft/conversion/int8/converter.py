"""Converts a graph to INT8: by rules, by the user's wishes and by measuring."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opgraft.conversion.baseline import AccuracyLimit, Baseline
from opgraft.conversion.int8 import holdout, quantization
from opgraft.conversion.int8.layer_search import Int8Evaluator, Int8LayerSearch
from opgraft.conversion.int8.quantization import Plan
from opgraft.conversion.kept_fp32 import SHARE, KeptNode, asked_for, listed
from opgraft.conversion.options import MIN_COSINE
from opgraft.errors import ArgumentError, MismatchError
from opgraft.inputs.samples import Samples
from opgraft.onnx_model import editing
from opgraft.onnx_model.metadata import conversion
from opgraft.onnx_model.passes.opset import at_opset
from opgraft.runtime.ort.model import OrtModel
from opgraft.support.libraries import import_ort
from opgraft.verification.compare.tolerances import TOLERANCES
from opgraft.verification.judge import Judge, Pool, Trial
from opgraft.verification.reports import Case, Feed, Progress
from opgraft.verification.runnable import Runnable, fits_in_memory

_MOST_NAMED = 5
_MOST_ADDED_TRIALS = 4
_MOST_TIMED_RUNS, _TIMED_SECONDS = 20, 1.0

Weights = Mapping[str, quantization.Weight]


@dataclass(frozen=True)
class Calibration:
    """How a model was quantised to INT8."""

    method: str  # ONNX Runtime's, by which the ranges were chosen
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


class _Acceptance:
    """Measures a quantised graph on the held-out samples, and on any others that it has failed.

    Outputs that have a comparator of their own are judged by that alone. For other outputs, the
    cosine on the held-out samples must be high enough as well.
    """

    def __init__(
        self,
        baseline: Baseline,
        evaluator: Int8Evaluator,
        allowed_loss: float,
        accuracy: AccuracyLimit | None,
    ) -> None:
        self._baseline, self._accuracy = baseline, accuracy
        self.by_cosine = baseline.judge.comparator is None
        self.cases, self.together = list[Case](), Pool().case()  # of the latest whole check
        # Each gives the share of its allowance that the judge's model uses.
        self._measures: dict[object, Callable[[Judge], float]] = {
            "held out": (lambda judge: evaluator.evaluate(judge.model).loss() / allowed_loss)
            if self.by_cosine
            else (lambda judge: _pooled(judge, (baseline.trial(*one) for one in evaluator.inputs)))
        }

    def _accuracy_share(self, judge: Judge) -> float:
        """It passes up to the limit itself, since the labelled images are the ones that count."""
        if (limit := self._accuracy) is None:
            return 0.0
        return SHARE * limit.measure_drop(judge.runnable) / max(limit.max_drop, 1e-12)

    def share(self, graph: ir.Model) -> float:
        judge, share = self._baseline.judge.for_model(graph), 0.0
        for measure in self._measures.values():
            share = share if share > 1 else max(share, measure(judge))
        return share

    def learns_from(self, graph: ir.Model) -> bool:
        """Check a graph as `verify` will. Remember what it fails, and say whether that is new."""
        judge, pool, measures = self._baseline.judge.for_model(graph), Pool(), self._measures
        self.cases, known = [], len(measures)
        for number, trial in enumerate(self._baseline.trials()):
            self.cases.append(case := judge.case(trial, judge.runnable, pool=pool))
            if case.failures:
                measures[number] = functools.partial(_failing, trial)
            if len(measures) == known + _MOST_ADDED_TRIALS:
                return True
        self.together = pool.case()
        if any(output.share > SHARE for output in self.together.outputs):
            measures["together"] = lambda judge: _pooled(judge, self._baseline.trials())
        if "accuracy" not in measures and self._accuracy_share(judge) > SHARE:
            measures["accuracy"] = self._accuracy_share
        return len(measures) > known


class Int8Converter:
    """Making one calibrates it. With `hold_out`, some samples are kept for `repair`."""

    def __init__(
        self,
        graph: ir.Model,
        patterns: Sequence[str],
        samples: Samples,
        hold_out: bool,
        progress: Progress | None,
        for_cpu: bool,
    ) -> None:
        import_ort()  # which says how to install it
        from opgraft.conversion.int8 import calibration

        self._plan = plan = Plan(at_opset(graph, quantization.OPSET), for_cpu)
        asked = asked_for(graph, patterns)
        self._reasons = plan.obstacles | {n: why for n, why in asked.items() if n in plan.sites}
        if not (sites := quantization.active_sites(plan, self._reasons)):
            why = "".join(f"\n  {kept.node}: {kept.reason}" for kept in self.kept()[:_MOST_NAMED])
            raise ArgumentError(
                "the model has no convolution or matrix product that can be INT8, so nothing was "
                f'written; use `precision="fp16"`{why}'
            )
        self._source, self._progress = Runnable(plan.model), progress or (lambda *_: None)
        calibrating, self._held_out = holdout.split(samples, self._source, hold_out)
        self._feed = feed = next(iter(calibrating))[1]
        self._quantise_weights = functools.partial(
            calibration.quantise_weights, sites, self._source, feed, progress=self._progress
        )
        # ONNX Runtime fails to load a shared weight of 8 bits where it must avoid saturating.
        # With 7 bits, its fastest kernels are right on every CPU.
        self._narrow = set(sites) if for_cpu else plan.sharing_weights()
        self._weights = self._quantise_weights(self._narrow)
        self._ranges = calibration.Ranges(sites, self._source, calibrating, self._progress)
        self._grids = functools.cache(functools.partial(self._ranges.grids, unsigned=for_cpu))
        self._work = _work(plan, self._source, feed)
        self._methods, self._method = calibration.METHODS, calibration.METHODS[0]
        self._min_cosine: float | None = None
        self._constant: list[str] = []

    def _quantised(self, weights: Weights, method: str, kept: Collection[str]) -> ir.Model:
        every = {*self._reasons, *kept}
        return quantization.quantised(self._plan, every, self._grids(method), weights)

    def _search(
        self, weights: Weights, acceptance: _Acceptance, evaluator: Int8Evaluator
    ) -> tuple[str, list[str]]:
        candidates = functools.partial(self._quantised, weights)
        work = {name: self._work[name] for name in weights}
        while True:
            settings = acceptance.share, self._source, evaluator, work, self._progress
            method, kept = Int8LayerSearch(candidates, *settings).run(self._methods)
            if not acceptance.learns_from(candidates(method, kept)):
                return method, kept

    def repair(
        self, baseline: Baseline, min_cosine: float, accuracy: AccuracyLimit | None
    ) -> list[Case]:
        """Choose the method and the layers to keep in float32, and return the comparisons."""
        evaluator = Int8Evaluator(self._plan, baseline.judge, self._held_out)
        acceptance = _Acceptance(baseline, evaluator, max(1 - min_cosine, 1e-12), accuracy)
        method, kept = self._search(self._weights, acceptance, evaluator)
        graph = self._quantised(self._weights, method, kept)
        scores = evaluator.evaluate(graph, runner=Runnable.as_stored)
        bearable = max(scores.loss() / SHARE, SHARE * (1 - max(min_cosine, MIN_COSINE)))
        cases = [acceptance.together, *acceptance.cases]
        if evaluator.evaluate(graph, runner=_as_others_load_it).loss() > bearable:
            # Without VNNI, x86 adds pairs of products in 16 bits, for which 7-bit weights are safe.
            narrow = self._narrow | self._plan.fused_on_cpus()
            weights = self._quantise_weights(narrow)
            with contextlib.suppress(MismatchError):  # `load` runs the 8-bit model correctly
                method, kept = self._search(weights, acceptance, evaluator)
                self._narrow, self._weights = narrow, weights
                graph = self._quantised(weights, method, kept)
                scores = evaluator.evaluate(graph, runner=Runnable.as_stored)
                cases = [acceptance.together, *acceptance.cases]
        self._method, self._min_cosine = method, min_cosine
        spoilt = f"a cosine of {min_cosine}" if acceptance.by_cosine else "the detections"
        self._reasons |= dict.fromkeys(kept, f"INT8 there spoils {spoilt}")
        failed = [case for case in cases[1:] if case.failures]
        if not acceptance.by_cosine:
            return [cases[0], *failed]
        if scores.loss() > 1 - min_cosine:
            raise MismatchError(
                f"the result's cosine is {1 - scores.loss():.6f} once ONNX Runtime has optimised "
                "it, so it was not written; lower `min_cosine`, or name more layers in `keep_fp32`"
            )
        self._constant = [name for name, cosine in scores.cosines().items() if cosine is None]
        held_out = Case("held-out samples", cases[1].shapes, scores.differences())
        return [held_out, *failed, *cases[:1] * bool(cases[0].failures)]

    def result(self) -> ir.Model:
        graph = self._quantised(self._weights, self._method, ())
        note = conversion.CalibrationNote(method=self._method)
        graph.metadata_props[conversion.CALIBRATION_KEY] = note.model_dump_json()
        return graph

    def kept(self) -> list[KeptNode]:
        """List the convolutions and products that stay in float32, in the graph's order."""
        return listed(self._plan.model.graph.all_nodes(), self._reasons)

    def summary(self) -> Calibration:
        layers = [name for name in self._work if name not in self._reasons]
        return Calibration(
            self._method,
            self._ranges.samples,
            len(self._held_out),
            self._min_cosine,
            len(layers),
            sum(self._work[name] for name in layers),
            [name for name in layers if name in self._narrow],
        )

    def warnings(self) -> list[str]:
        found = [
            f"{name!r} did not vary on the held-out samples, which proves nothing; try other inputs"
            for name in self._constant
        ]
        if labels := self._ranges.not_finite:
            found.append(
                f"the model computes NaN or infinity on {', '.join(labels[:_MOST_NAMED])}; those "
                "values were left out of the calibration"
            )
        return found

    def speed_warnings(self, result: ir.Model) -> list[str]:
        """Time the result beside its source, as `load` runs them."""
        if not fits_in_memory(self._plan.model):
            return []
        with OrtModel(self._plan.model, "cpu") as source, OrtModel(result, "cpu") as quantised:
            before, after = (_milliseconds(model, self._feed) for model in (source, quantised))
        slower = (
            f"INT8 is slower than float32 on this CPU: {after:.3g} ms against {before:.3g} ms. Use "
            "the float32 model here. A CPU with VNNI instructions gains more from INT8"
        )
        return [slower] if after > before else []


def _milliseconds(model: OrtModel, feed: Feed) -> float:
    """Return the best of a few runs. The first one also sets memory aside."""
    times = [model.time(feed).total for _ in range(2)]
    while len(times) < _MOST_TIMED_RUNS and sum(times) < _TIMED_SECONDS:
        times.append(model.time(feed).total)
    return min(times) * 1000


def _as_others_load_it(graph: ir.Model) -> OrtModel | Runnable:
    return OrtModel(graph, "cpu") if fits_in_memory(graph) else Runnable(graph)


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
