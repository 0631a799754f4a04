"""The one pipeline of `export` and `convert`: change a graph, check it, and save it.

A file is written only if the very bytes in it give the right results.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from opgraft.conversion.baseline import AccuracyLimit, Baseline
from opgraft.conversion.half.converter import to_half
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
from opgraft.verification.judge import Pool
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
        half, progress = BY_PRECISION[precision], self.progress or (lambda *_: None)
        found = to_half(self.model, half, patterns, keep_io, self.baseline, progress)
        model, self.kept, self.cases = found
        self._change(model, is_checked=True)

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
            self._compare(baseline, saved)
        except MismatchError:
            raise
        except OpgraftError as error:
            raise MismatchError(
                f"the result does not run, so it was not written: {error}"
            ) from error
        if (nothing := baseline.coverage.why_empty) and not baseline.known:
            raise MismatchError(f"the result was not written: {nothing}")
        if self.accuracy:
            self.accuracy_drop = self.accuracy.measure_drop(Runnable.as_stored(self.model))
            if self.accuracy_drop > self.accuracy.max_drop:
                raise MismatchError(
                    f"the result loses {self.accuracy_drop:.4f} of AP, so it was not written; name "
                    "layers in `keep_fp32`, or raise `max_drop`"
                )

    def _compare(self, baseline: Baseline, saved: ir.Model) -> None:
        """The CPU provider hides float16's rounding, and has hardly any bfloat16 kernels."""
        judge, found = baseline.judge.for_model(self.model), list[Case]()
        loaded = tested = judge.runnable
        if not rounding.has_bfloat16(self.model):
            loaded = Runnable(self.model, optimize=True, loaded=OrtModel(saved, "cpu"))
        if not (self.cases and self._is_checked):
            tested, pool = tested if rounding.has_halves(self.model) else loaded, Pool()
            found = [judge.case(trial, tested, pool=pool) for trial in baseline.trials()]
            found += pool.failed_cases()
            self.cases = self.cases or found
        if tested is not loaded:  # one more run shows that the file is the graph that has passed
            found = [*found, judge.case(baseline.first, loaded)]
        if failed := next((case for case in (*self.cases, *found) if case.failures), None):
            trial = next((t for t in baseline.trials() if t.label == failed.label), baseline.first)
            names = [output.name for output in failed.failures]
            culprit = layers.trace(self.model, tested, judge.reference, trial.inputs, names).culprit
            lines = "".join(f"\n  {line}" for line in (failed.failures[0], culprit) if line)
            raise MismatchError(
                f"the result differs from its source ({failed.label}, {failed.shapes}), so it was "
                f"not written:{lines}\nStart from a float32 model, raise `tolerance`, or pass "
                "`verify=False`"
            )

    def notes(self) -> list[str]:
        """Say what the check has left out."""
        if self.baseline is None:
            return self.warnings
        random = random_output_warnings(self.baseline.judge.tolerances())
        return [*self.warnings, *random, *self.baseline.coverage.warnings()]
