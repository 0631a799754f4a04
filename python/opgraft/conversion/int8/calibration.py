"""Finds INT8's scales and weights. The ranges come from ONNX Runtime's calibration.

Its `quantize_static` would run the model in a session that lacks our operators, hold every sample's
activations at once, and quantise a value for all of its readers. So this uses only its histograms.
"""

import contextlib
import io
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from onnxruntime.quantization import quant_utils
from onnxruntime.quantization.calibrate import HistogramCollector

from opgraft.conversion.int8 import quantization
from opgraft.conversion.int8.holdout import Part
from opgraft.conversion.int8.quantization import Grid, Site
from opgraft.errors import ArgumentError
from opgraft.onnx_model import editing
from opgraft.operators.base.arrays import Array
from opgraft.verification.reports import Feed, Progress
from opgraft.verification.runnable import Runnable

MIN_MAX, _ENTROPY = "min-max", "entropy"
_PERCENTILES = {f"percentile {share}": share for share in (99.999, 99.99, 99.9)}
METHODS = (MIN_MAX, *_PERCENTILES, _ENTROPY)

_BINS = 8192
# The search for the least entropy takes the square of their number in Python.
_ENTROPY_BINS, _ENTROPY_LEVELS = 512, 128


def _scale(lowest: Any, highest: Any, steps: int = 127) -> Array:
    """Return the step of a symmetric grid that reaches both ends. Any step will do for zeros."""
    scale = np.maximum(-np.float64(lowest), highest) / steps
    return np.where(scale < np.finfo(np.float32).tiny, 1, scale).astype(np.float32)


def _weight(site: Site, array: Array, reduce_range: bool) -> quantization.Weight:
    if not np.isfinite(array).all():
        raise ArgumentError(
            f"the weights of node {site.node.name!r} hold NaN or infinity, which INT8 cannot; "
            "correct the model, or name the node in `keep_fp32`"
        )
    others = tuple(axis for axis in range(array.ndim) if axis != site.axis)
    scales = _scale(array.min(others), array.max(others), 64 if reduce_range else 127)
    integers = np.rint(array / np.expand_dims(scales, others)).astype(np.int8)
    return quantization.Weight(integers, scales)


def quantise_weights(
    sites: dict[str, Site],
    source: Runnable,
    feed: Feed,
    narrow: Collection[str],
    progress: Progress,
) -> dict[str, quantization.Weight]:
    """The `narrow` layers get 7 bits. A weight may be computed from constants."""
    layers = {name: (site, site.weight) for name, site in sites.items() if site.weight is not None}
    computed = [editing.name(w) for _, w in layers.values() if w.const_value is None]
    arrays = source.values(feed, computed) if computed else {}
    found: dict[str, quantization.Weight] = {}
    for name, (site, weight) in layers.items():
        progress("quantising weights", len(found), len(layers))
        held = weight.const_value
        array = arrays[editing.name(weight)] if held is None else held.numpy()
        found[name] = _weight(site, array, name in narrow)
    return found


class Ranges:
    """The values that the sites read, as histograms whose size does not depend on the inputs."""

    def __init__(
        self, sites: dict[str, Site], source: Runnable, inputs: Part, progress: Progress
    ) -> None:
        rounded = (value for site in sites.values() for value in (site.value, site.result) if value)
        self._names = list(dict.fromkeys(map(editing.name, rounded)))
        self._source, self._inputs, self._progress = source, inputs, progress
        self.samples, self.not_finite = 0, list[str]()
        # The collector adds bins for each value beyond the first sample's, without any limit.
        self._ends = dict.fromkeys(self._names, (0.0, 0.0))
        for label, values, is_finite in self._activations("finding ranges"):
            self.samples += 1
            self.not_finite += [] if is_finite else [label]
            for name, value in values.items():
                low, high = self._ends[name]
                self._ends[name] = value.min(initial=low), value.max(initial=high)
        peaks = {name: max(-low, high) for name, (low, high) in self._ends.items()}
        self._histograms = self._collector("percentile")
        ends = {name: np.array([-peak, peak], np.float32) for name, peak in peaks.items()}
        self._histograms.collect_value(ends)
        for _, values, _ in self._activations("calibrating"):
            self._histograms.collect_value(values)

    def _activations(self, phase: str) -> Iterator[tuple[str, dict[str, Array], bool]]:
        for number, (label, feed) in enumerate(self._inputs):
            self._progress(phase, number, len(self._inputs))
            found = self._source.run(feed, self._names)
            values = {name: found[name] for name in self._names}
            not_finite = {
                n: v[np.isfinite(v)] for n, v in values.items() if not np.isfinite(v).all()
            }
            yield label, values | not_finite, not not_finite

    @staticmethod
    def _collector(method: str, percentile: float = 100) -> HistogramCollector:
        return HistogramCollector(method, False, _BINS, _ENTROPY_LEVELS, percentile, "same")

    def grids(self, method: str, unsigned: bool) -> dict[str, Grid]:
        """TensorRT needs symmetric grids. Unsigned ones cover only the values that occur."""
        grids = {name: Grid.symmetric(scale) for name, scale in self._scales(method).items()}
        for name, grid in grids.items() if unsigned else ():
            low, high = np.clip(self._ends[name], -127 * grid.scale, 127 * grid.scale, dtype="f4")
            ends = np.array(low), np.array(high), np.array(0, np.uint8), np.array(255, np.uint8)
            zero, scale = quant_utils.compute_scale_zp(*ends)
            grids[name] = Grid(scale, zero)
        return grids

    def _scales(self, method: str) -> dict[str, Array]:
        histograms = self._histograms.get_histogram_dict()
        if method == MIN_MAX:
            return {name: _scale(*histogram[2:4]) for name, histogram in histograms.items()}
        if method == _ENTROPY:
            collector, step = self._collector("entropy"), _BINS // _ENTROPY_BINS
            collector.histogram_dict = {
                name: (counts.reshape(-1, step).sum(axis=1), edges[::step], *ends)
                for name, (counts, edges, *ends) in histograms.items()
            }
        else:
            collector = self._collector("percentile", _PERCENTILES[method])
            collector.histogram_dict = histograms
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            found = collector.compute_collection_result()
        return {name: _scale(*result[:2]) for name, result in found.items()}
