"""The one pipeline of `export` and `convert`: change a graph, check it, and save it.

A file is written only if the very bytes in it give the right results.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from opgraft.conversion.kept_fp32 import KeptNode
from opgraft.errors import MismatchError, OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io import serde, storage
from opgraft.onnx_model.metadata.detector import IMAGES_KEY
from opgraft.onnx_model.metadata.versioned import SOURCE_KEY
from opgraft.runtime.ort.model import OrtModel
from opgraft.support import files
from opgraft.verification import layers
from opgraft.verification.cases import CheckInputs, Feeds
from opgraft.verification.compare.comparison import Trial, random_output_warnings
from opgraft.verification.coverage import GraphCoverage
from opgraft.verification.judge import Judge, Pool
from opgraft.verification.reports import Case, Feed, Progress, Rounding
from opgraft.verification.runnable import Runnable

# Trials are kept up to this size, and computed again beyond it.
KEPT_BYTES = 1 << 28


def size_of(*values: Iterable[object]) -> int:
    return sum(getattr(value, "nbytes", 0) for some in values for value in some)


@dataclass(frozen=True)
class AccuracyLimit:
    """How much accuracy on labelled data a conversion may cost."""

    measure_drop: Callable[[Runnable], float]
    max_drop: float


@dataclass
class Baseline:
    """The source's results on the trials that `verify` makes, so that both give one verdict."""

    judge: Judge  # of the unconverted model
    inputs: CheckInputs
    coverage: GraphCoverage
    given: Feeds | None = None  # the user's inputs, which are read anew on each pass
    known: Sequence[Trial] = ()  # trials that take their place, and already have other sizes
    accuracy: AccuracyLimit | None = None

    def __post_init__(self) -> None:
        self._kept, self._room = dict[str, Trial](), KEPT_BYTES
        self.first = next(self.trials())

    def trial(self, label: str, feed: Feed) -> Trial:
        if (trial := self._kept.get(label)) is None:
            trial = self.coverage.trial(label, feed)
            size = size_of(feed.values(), trial.expected.values())
            if size <= self._room or not self._kept:
                self._kept[label], self._room = trial, self._room - size
        return trial

    @cached_property
    def _others(self) -> list[Trial]:
        """Other sizes and values. They follow from a whole pass over the usual trials."""
        sized = self.inputs.at_other_sizes(self.coverage.trial)
        return [*sized, *self.coverage.further_trials(self.inputs)]

    def trials(self) -> Iterator[Trial]:
        yield from self.known
        if not self.known:
            for label, feed in self.given or self.inputs.default():
                self.inputs.note(label, feed)
                yield self.trial(label, feed)
            yield from self._others

    def extremes(self) -> Iterator[Trial]:
        """With no real inputs, these stand in for the ones that float16 is likeliest to fail on."""
        for label, feed in self.inputs.extremes():
            with contextlib.suppress(OpgraftError):
                yield Trial(label, feed, self.judge.reference.run(feed), origin=None)


@dataclass
class Pipeline:
    """A model on its way to a file. Without a `baseline`, nothing is measured or checked."""

    model: ir.Model  # as `editing.normalized` gives it
    stored: ir.Model  # what is written: the model as it was given, until a step changes it
    baseline: Baseline | None
    progress: Progress
    cases: list[Case] = field(default_factory=list)
    is_checked: bool = True  # the model as it now is has passed `cases`, if there are any
    kept: list[KeptNode] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    accuracy_drop: float | None = None

    @property
    def rounding(self) -> Rounding | None:
        return "simulated" if self.cases and precisions.has_halves(self.model) else None

    def change(self, model: ir.Model, kept: list[KeptNode], cases: list[Case]) -> None:
        """Go on with a model of a lower precision, which has passed these cases."""
        self.model = self.stored = model
        self.kept, self.cases, self.is_checked = kept, cases, True

    def apply(self, step: Callable[[ir.Model], int]) -> int:
        """`step` changes a model in place without changing its results, and counts its changes."""
        if changes := step(model := serde.copy(self.model)):
            self.model = self.stored = editing.normalized(model, keep_plugins=True)
            self.is_checked = False
        return changes

    def save(self, path: files.PathLike, origin: str = "", original: Path | None = None) -> None:
        """`origin` describes a conversion's source, which moves to `original` if it is replaced."""
        model = serde.copy(self.stored)
        if origin:
            model.metadata_props[SOURCE_KEY] = origin
            model.metadata_props.pop(IMAGES_KEY, None)  # only the first file holds them
        storage.save_model(model, path, self._check, keep_original_as=original)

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
        if limit := baseline.accuracy:
            self.accuracy_drop = limit.measure_drop(Runnable.as_stored(self.model))
            if self.accuracy_drop > limit.max_drop:
                raise MismatchError(
                    f"the result loses {self.accuracy_drop:.4f} of AP, so it was not written; name "
                    "layers in `keep_fp32`, or raise `max_drop`"
                )

    def _compare(self, baseline: Baseline, saved: ir.Model) -> None:
        """The CPU provider hides float16's rounding, and has hardly any bfloat16 kernels."""
        judge, found = baseline.judge.for_model(self.model), list[Case]()
        loaded = tested = judge.runnable
        if not precisions.has_bfloat16(self.model):
            loaded = Runnable(self.model, optimize=True, loaded=OrtModel(saved, "cpu"))
        if not (self.cases and self.is_checked):
            tested, pool = tested if precisions.has_halves(self.model) else loaded, Pool()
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
