"""The one pipeline of `export` and `convert`: change a graph, check it, and save it.

A file is written only if the very bytes in it give the right results.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from opgraft.conversion.baseline import AccuracyLimit, Baseline
from opgraft.conversion.half.converter import HalfPrecisionConverter
from opgraft.conversion.int8.converter import Calibration, Int8Converter
from opgraft.conversion.kept_fp32 import KeptNode
from opgraft.errors import MismatchError, OpgraftError
from opgraft.inputs.samples import Samples
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.precisions import BY_PRECISION
from opgraft.onnx_model.io import saving, serde
from opgraft.onnx_model.passes import rounding
from opgraft.runtime.ort.model import OrtModel
from opgraft.support import files
from opgraft.verification import layers
from opgraft.verification.compare.tolerances import random_output_warnings
from opgraft.verification.reports import Case, Progress, Rounding
from opgraft.verification.runnable import Runnable

# Changes a model in place without changing its results, and counts its changes.
Step = Callable[[ir.Model], int]


@dataclass
class Pipeline:
    """Call its methods in their order. Without a `baseline`, nothing is measured or checked."""

    model: ir.Model  # as `editing.normalized` gives it
    baseline: Baseline | None
    progress: Progress | None = None
    accuracy: AccuracyLimit | None = None
    stored: ir.Model | None = None  # the model as it was given, until a step changes it
    cases: list[Case] = field(default_factory=list)  # that the model, as it now is, has passed
    kept: list[KeptNode] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    calibration: Calibration | None = None
    accuracy_drop: float | None = None
    _is_checked: bool = True  # by `cases`, if there are any

    @property
    def rounding(self) -> Rounding | None:
        return "simulated" if self.cases and rounding.has_halves(self.model) else None

    def _change(self, model: ir.Model, is_checked: bool) -> None:
        self.model, self.stored, self._is_checked = model, None, is_checked

    def apply(self, step: Step) -> int:
        model = serde.copy(self.model)
        if changes := step(model):
            self._change(editing.normalized(model, keep_plugins=True), is_checked=False)
        return changes

    def to_half(self, precision: str, patterns: Sequence[str], keep_io: bool = True) -> None:
        is_measured = self.baseline is not None and self.baseline.inputs.is_given
        half = BY_PRECISION[precision]
        converter = HalfPrecisionConverter(self.model, half, patterns, keep_io, not is_measured)
        self.cases = converter.repair(self.baseline, self.progress) if self.baseline else []
        self._change(converter.result(), is_checked=True)
        self.kept = converter.kept()

    def to_int8(
        self, samples: Samples, patterns: Sequence[str], min_cosine: float, for_cpu: bool
    ) -> None:
        is_checked = bool(self.baseline)
        converter = Int8Converter(self.model, patterns, samples, is_checked, self.progress, for_cpu)
        if self.baseline:
            self.cases = converter.repair(self.baseline, min_cosine, self.accuracy)
        self._change(converter.result(), is_checked=True)
        self.kept = converter.kept()
        self.calibration = converter.summary()
        self.warnings += converter.warnings()
        self.warnings += converter.speed_warnings(self.model) if for_cpu else []

    def save(
        self,
        path: files.PathLike,
        metadata: Mapping[str, str | None] | None = None,
        keep_original_as: Path | None = None,
    ) -> None:
        """`metadata` is added to the file's. None removes an entry."""
        model = serde.copy(self.stored or self.model)
        for key, value in (metadata or {}).items():
            model.metadata_props.pop(key, None)
            model.metadata_props.update({key: value} if value else {})
        saving.save_model(model, path, self._check, keep_original_as=keep_original_as)

    def _check(self, saved: ir.Model) -> None:
        if (baseline := self.baseline) is None:
            return
        try:
            for tested in self._ways(saved):
                self._compare(baseline, tested)
        except MismatchError:
            raise
        except OpgraftError as error:
            raise MismatchError(
                f"the result does not run, so it was not written: {error}"
            ) from error
        if (nothing := baseline.coverage.why_empty) and not baseline.inputs.is_given:
            raise MismatchError(f"the result was not written: {nothing}")
        if self.accuracy:
            self._check_accuracy(self.accuracy)

    def _ways(self, saved: ir.Model) -> list[Runnable]:
        """The CPU provider hides float16's rounding, and has hardly any bfloat16 kernels."""
        is_new = not (self.cases and self._is_checked)
        simulated = [Runnable.as_stored(self.model)] if rounding.has_halves(self.model) else []
        if rounding.has_bfloat16(self.model):
            return simulated
        loaded = Runnable(self.model, optimize=True, loaded=OrtModel(saved, "cpu"))
        return [*simulated, loaded] if is_new else [loaded]

    def _compare(self, baseline: Baseline, tested: Runnable) -> None:
        if self.cases and self._is_checked:
            # One more run shows that the file is the graph that has passed.
            found = [baseline.judge.for_model(self.model).case(baseline.first, tested)]
        else:
            found = baseline.cases(self.model, tested)
            self.cases, self._is_checked = self.cases or found, True
        if failed := next((case for case in (*self.cases, *found) if case.failures), None):
            lines = [str(failed.failures[0]), *self._culprit(baseline, tested, failed)]
            raise MismatchError(
                f"the result differs from its source ({failed.label}, {failed.shapes}), so it was "
                "not written:\n  " + "\n  ".join(lines) + "\nStart from a float32 model, raise "
                "`tolerance`, or pass `verify=False`"
            )

    def _culprit(self, baseline: Baseline, tested: Runnable, failed: Case) -> list[str]:
        trials = (trial for some in (baseline.usual(), baseline.others) for trial in some)
        trial = next((trial for trial in trials if trial.label == failed.label), baseline.first)
        names, reference = [output.name for output in failed.failures], baseline.judge.reference
        culprit = layers.trace(self.model, tested, reference, trial.inputs, names).culprit
        return [str(culprit)] if culprit else []

    def _check_accuracy(self, accuracy: AccuracyLimit) -> None:
        self.accuracy_drop = accuracy.measure_drop(Runnable.as_stored(self.model))
        if self.accuracy_drop > accuracy.max_drop:
            raise MismatchError(
                f"the result loses {self.accuracy_drop:.4f} of AP, so it was not written; name "
                "layers in `keep_fp32`, or raise `max_drop`"
            )

    def notes(self) -> list[str]:
        """Say what the check has left out."""
        if self.baseline is None:
            return self.warnings
        random = random_output_warnings(self.baseline.judge.tolerances())
        return [*self.warnings, *random, *self.baseline.coverage.warnings()]
