"""Finds the ranges of the values that INT8 rounds, on samples other than those that check it.

ONNX Runtime's `quantize_static` would run the model in a session that lacks our operators, hold
every sample's activations at once, and quantise a value for all of its readers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opgraft.errors import ArgumentError
from opgraft.inputs.samples import Feed, Samples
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
            peak = np.abs(
                edges[np.searchsorted(counts.cumsum(), [tail, counts.sum() - tail])]
            ).max()
        return np.array(self._ends[name], np.float64).clip(-peak, peak)
