"""Finds the ranges that INT8 covers and rounds the weights, on samples that do not check it.

ONNX Runtime's `quantize_static` would run the model in a session that lacks our operators, hold
every sample's activations at once, and quantise a value for all of its readers.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opgraft.conversion.int8 import quantization
from opgraft.conversion.int8.quantization import Grid, Plan, Weight
from opgraft.conversion.kept_fp32 import Reasons
from opgraft.errors import ArgumentError
from opgraft.inputs.samples import Feed, Samples
from opgraft.onnx_model import editing
from opgraft.operators.base.arrays import Array
from opgraft.verification.reports import Progress
from opgraft.verification.runnable import Runnable

_PERCENTILES = {f"percentile {share}": share for share in (99.999, 99.99, 99.9)}
METHODS = ("min-max", *_PERCENTILES, "entropy")

_BINS = 8192
# The search for the least entropy takes the square of their number in Python.
_ENTROPY_BINS, _ENTROPY_LEVELS = 512, 128

_ONE_IN = 4
# Each step of the search runs them all.
_MOST_HELD_OUT = 32
_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class Calibration:
    """How a model was quantised to INT8."""

    method: str  # the one by which the ranges were chosen
    samples: int  # that it was calibrated on
    held_out: int  # further samples, that it was checked on
    min_cosine: float | None  # None: it is unchecked
    layers: int  # that are in INT8
    share: float  # theirs, of the multiplications of all the layers that could be
    seven_bit_layers: list[str]  # those among them whose weights use half of the range


@dataclass(frozen=True)
class Part:
    """Some of the samples, read anew on each pass."""

    samples: Samples
    numbers: Sequence[int]

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[tuple[str, Feed]]:
        return self.samples.take(self.numbers)


def _by_rows(samples: Samples, model: Runnable) -> Samples:
    """Cut a lone sample along the batch, where the model takes any number of rows."""
    ((_, feed),) = samples
    free = [spec.name for spec in model.inputs if spec.shape and not isinstance(spec.shape[0], int)]
    sizes = {len(feed[name]) for name in free if isinstance(feed[name], np.ndarray)}
    if len(sizes) != 1 or (rows := sizes.pop()) < 2:
        return samples
    pieces = np.array_split(range(rows), min(rows, max(_ONE_IN, rows // _ROWS_AT_ONCE)))
    cut = [feed | {name: feed[name][p[0] : p[-1] + 1] for name in free} for p in pieces]
    allowed = all(model.limits.allows({name: one[name].shape for name in free}) for one in cut)
    return Samples(cut, model) if allowed else samples


def split(samples: Samples, model: Runnable, checked: bool) -> tuple[Part, Part]:
    """Return the samples to calibrate on, and those held out."""
    samples = _by_rows(samples, model) if len(samples) == 1 else samples
    if checked and len(samples) < 2:
        raise ArgumentError(
            "INT8 needs two samples at the very least, one to calibrate on and one to check with; "
            "pass a folder of them as `inputs`, best a hundred or more"
        )
    held = min(max(len(samples) // _ONE_IN, 1), _MOST_HELD_OUT) if checked else 0
    # At random, since a folder is often in order of class.
    order = np.random.default_rng(0).permutation(len(samples)).tolist()
    return Part(samples, sorted(order[held:])), Part(samples, sorted(order[:held]))


def _least_entropy(counts: Array, edges: Array) -> Array:
    from onnxruntime.quantization.calibrate import HistogramCollector

    collector = HistogramCollector("entropy", False, _BINS, _ENTROPY_LEVELS, 100, "same")
    step = _BINS // _ENTROPY_BINS
    coarse = counts.reshape(-1, step).sum(axis=1), edges[::step], edges[0], edges[-1]
    with np.errstate(all="ignore"):
        return np.array(collector.get_entropy_threshold(coarse, _ENTROPY_LEVELS))


class Ranges:
    """The named values, as histograms whose size does not depend on the inputs."""

    def __init__(
        self, names: list[str], source: Runnable, inputs: Part, progress: Progress
    ) -> None:
        self.not_finite: dict[str, None] = {}  # the labels of samples that gave NaN or infinity

        def activations(phase: str) -> Iterator[tuple[str, Array]]:
            for number, (label, feed) in enumerate(inputs):
                progress(phase, number, len(inputs))
                for name, value in source.values(feed, names).items():
                    if not (finite := np.isfinite(value)).all():
                        self.not_finite[label], value = None, value[finite]
                    yield name, value

        self._ends = dict.fromkeys(names, (0.0, 0.0))
        for name, value in activations("finding ranges"):
            low, high = self._ends[name]
            self._ends[name] = value.min(initial=low), value.max(initial=high)
        self._peaks = {name: max(-low, high) for name, (low, high) in self._ends.items()}
        # Each end counts once, so that no histogram is empty.
        self._counts = {name: np.bincount([0, _BINS - 1]) for name in names}
        for name, value in activations("calibrating"):
            peak = self._peaks[name]
            self._counts[name] += np.histogram(value, _BINS, (-peak, peak))[0]

    def of(self, name: str, method: str) -> Array:
        """Return the lowest and the highest value to cover. Zero lies between them."""
        counts, peak = self._counts[name], self._peaks[name]
        edges = np.linspace(-peak, peak, _BINS + 1, dtype=np.float32)
        if method == "entropy" and peak:
            peak = np.abs(_least_entropy(counts, edges)).max()
        elif method in _PERCENTILES:
            tail = counts.sum() * (100 - _PERCENTILES[method]) / 200
            cuts = np.searchsorted(counts.cumsum(), [tail, counts.sum() - tail])
            peak = np.abs(edges[cuts]).max()
        return np.array(self._ends[name], np.float64).clip(-peak, peak)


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


class Quantiser:
    """Calibrates a plan on `inputs`, and then makes graphs from it. `kept` never become INT8."""

    def __init__(
        self, plan: Plan, kept: Reasons, source: Runnable, inputs: Part, progress: Progress
    ) -> None:
        self.plan, self.kept, self.source, self.progress = plan, kept, source, progress
        self.feed = next(iter(inputs))[1]
        self.work = {n: w for n, w in _work(plan, source, self.feed).items() if n not in kept}
        self.round_weights(plan.seven_bit_layers())
        self._values, self._grids = plan.rounded_values(kept), dict[str, dict[str, Grid]]()
        self.ranges = Ranges(self._values, source, inputs, progress)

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
