"""Converts a graph to INT8: by rules, by the user's wishes and by measuring."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opgraft.conversion.half.repair import SHARE
from opgraft.conversion.int8 import holdout, quantization
from opgraft.conversion.int8.layer_search import Candidates, Examination, Marks, Sparing
from opgraft.conversion.int8.quantization import Plan
from opgraft.conversion.kept import KeptNode, asked_for, listed
from opgraft.conversion.options import MIN_COSINE
from opgraft.errors import ArgumentError, MismatchError
from opgraft.inputs.samples import Samples
from opgraft.onnx_model import editing
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.io.saving import EXTERNAL_FROM_BYTES
from opgraft.onnx_model.metadata import conversion
from opgraft.runtime.ort.model import OrtModel
from opgraft.support.libraries import import_ort
from opgraft.verification.reports import Progress
from opgraft.verification.runnable import Feed, Runnable

_MOST_NAMED = 5
# The relative error that goes with the usual cosine.
_ORDINARY_NOISE = math.sqrt(2 * (1 - MIN_COSINE))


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


class Quantising:
    """Making one calibrates, and with a `min_cosine` chooses the layers to leave in float32.

    `reference` is the graph that the result is held to.
    """

    def __init__(
        self,
        graph: ir.Model,
        reference: ir.Model,
        patterns: Sequence[str],
        samples: Samples,
        min_cosine: float | None,
        progress: Progress | None,
    ) -> None:
        import_ort()  # which says how to install it
        from opgraft.conversion.int8 import calibration

        self._plan = plan = Plan(editing.at_opset(graph, quantization.OPSET))
        asked = asked_for(graph, patterns)
        self._reasons = plan.obstacles | {n: why for n, why in asked.items() if n in plan.sites}
        if not (sites := quantization.active_sites(plan, self._reasons)):
            why = "".join(f"\n  {kept.node}: {kept.reason}" for kept in self.kept()[:_MOST_NAMED])
            raise ArgumentError(
                "the model has no convolution or matrix product that can be INT8, so nothing was "
                f"written; use --precision fp16{why}"
            )
        self._source, self._progress = Runnable(plan.model), progress or (lambda *_: None)
        calibrating, self._held_out = holdout.split(samples, self._source, min_cosine is not None)
        _, feed = next(iter(calibrating))
        self._quantise_weights = functools.partial(
            calibration.quantise_weights, sites, self._source, feed, progress=self._progress
        )
        # ONNX Runtime fails to load a shared weight of 8 bits where it must avoid saturating.
        self._narrow = plan.sharing_weights()
        self._weights = self._quantise_weights(self._narrow)
        self._ranges = calibration.Ranges(sites, self._source, calibrating, self._progress)
        self._scales = functools.cache(self._ranges.scales)
        self._work = _work(plan, self._source, feed)
        self._method, self._min_cosine = calibration.METHODS[0], min_cosine
        self._noise: dict[str, float] = {}
        self.examination = None
        if min_cosine is not None:
            self.examination = Examination(plan, reference, self._held_out)
            self._repair(self.examination, calibration.METHODS, min_cosine)

    def _candidates(self, weights: Mapping[str, quantization.Weight]) -> Candidates:
        return lambda method, spared: quantization.quantised(
            self._plan, {*self._reasons, *spared}, self._scales(method), weights
        )

    def _repair(self, examination: Examination, methods: Sequence[str], min_cosine: float) -> None:
        def search(weights: Mapping[str, quantization.Weight]) -> tuple[str, list[str], Marks]:
            work = {name: self._work[name] for name in weights}
            candidates = self._candidates(weights)
            sparing = Sparing(candidates, self._source, examination, work, self._progress)
            method, spared = sparing.run(methods, min_cosine)
            return method, spared, sparing.marks(method, spared)

        method, spared, marks = search(self._weights)
        graph = self._candidates(self._weights)(method, spared)
        bearable = max(marks.loss / SHARE, SHARE * (1 - max(min_cosine, MIN_COSINE)))
        if examination.mark(graph, runner=_as_others_load_it).loss > bearable:
            # Without VNNI, x86 adds pairs of products in 16 bits, for which 7-bit weights are safe.
            narrow = self._narrow | self._plan.fused_on_cpus()
            weights = self._quantise_weights(narrow)
            with contextlib.suppress(MismatchError):  # `load` runs the 8-bit model rightly
                method, spared, marks = search(weights)
                self._narrow, self._weights = narrow, weights
        self._method = method
        self._reasons |= dict.fromkeys(spared, f"INT8 there spoils a cosine of {min_cosine}")
        self._noise = {n: max(s.worst, _ORDINARY_NOISE * s.spread) for n, s in marks.sums.items()}

    def result(self) -> ir.Model:
        graph = self._candidates(self._weights)(self._method, ())
        note = conversion.CalibrationNote(method=self._method, noise=self._noise)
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
            for name, noise in self._noise.items()
            if not noise
        ]
        if spoilt := self._ranges.spoilt:
            found.append(
                f"the model computes NaN or infinity on {', '.join(spoilt[:_MOST_NAMED])}; those "
                "values were left out of the calibration"
            )
        return found


def _as_others_load_it(graph: ir.Model) -> OrtModel | Runnable:
    held = (value.const_value for value in graph.graph.initializers.values())
    fits = sum(tensor.nbytes for tensor in held if tensor) < EXTERNAL_FROM_BYTES
    return OrtModel(Source(editing.to_proto(graph)), "cpu") if fits else Runnable(graph)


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
