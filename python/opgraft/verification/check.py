"""Takes a model through its trials, and makes the report of `verify`."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from opgraft.errors import OpgraftError, RunError, about, reworded
from opgraft.inputs.files.paths import Sample
from opgraft.inputs.samples import Run, Samples
from opgraft.runtime.model import OnConversion
from opgraft.verification import layers
from opgraft.verification.compare.tolerances import random_output_warnings
from opgraft.verification.coverage import at_other_sizes
from opgraft.verification.judge import Judge, Pool, Trial, make_case
from opgraft.verification.references import Reference
from opgraft.verification.reports import Case, Difference, Feed, Progress, Report, Unchecked
from opgraft.verification.runnable import Runnable
from opgraft.verification.subjects import Subject
from opgraft.verification.variations import CheckInputs


class _Example(NamedTuple):
    """The first failure, or else the first trial. Its layers are the ones to compare."""

    trial: Trial
    tested: Runnable
    failed: list[str]


class Check:
    def __init__(
        self,
        subject: Subject,
        reference: Reference,
        judge: Judge,
        inputs: CheckInputs,
        on_conversion: OnConversion,
        progress: Progress | None,
    ) -> None:
        self._subject, self._reference, self._judge, self._inputs = (
            subject,
            reference,
            judge,
            inputs,
        )
        self._on_conversion, self._progress = on_conversion, progress or (lambda *_: None)
        self._ways, self._pool = subject.ways(reference.is_independent), Pool()
        self._cases: list[Case] = []
        self._errors: dict[Path, OpgraftError] = {}
        self._example: _Example | None = None

    def _compare(self, trial: Trial, is_usual: bool) -> None:
        for way, tested in self._ways.items():
            actual = tested.run(
                trial.inputs, (), self._on_conversion if is_usual and not way else None
            )
            pool = self._pool if is_usual and not way else None
            case = make_case(trial, self._judge.compare(trial, actual, tested, pool=pool))
            if case.failures or not way:
                self._cases.append(replace(case, label=f"{case.label}{way}"))
            if self._example is None or (case.failures and not self._example.failed):
                self._example = _Example(trial, tested, [output.name for output in case.failures])
            if case.failures:
                break

    def _compare_usual(self, run: Run, total: int) -> None:
        self._progress(f"checking {run.label}", run.number, total)
        self._compare(self._reference.trial(run), is_usual=True)
        self._inputs.note(run.label, run.feed)

    def _compare_given(self, samples: Samples) -> None:
        """One bad file does not keep the others from being checked."""

        def set_aside(sample: Sample, error: OpgraftError) -> None:
            if len(samples.files) == 1:
                raise error
            self._errors[sample.path] = reworded(error, about(sample.path, error))

        for run in samples.runs(set_aside):
            try:
                self._compare_usual(run, len(samples))
            except OpgraftError as error:
                if not run.members:
                    raise
                for sample in run.members:
                    set_aside(sample, samples.images.advising(error))
        if self._example is None:
            raise next(iter(self._errors.values()))

    def _compare_others(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self._progress(f"checking {trial.label}", len(self._cases), len(self._cases) + 1)
            try:
                self._compare(trial, is_usual=False)
            except RunError as error:  # the reference ran on these inputs
                failure = Difference(next(iter(trial.expected)), False, problem=str(error))
                self._cases.append(make_case(trial, [failure]))

    def run(self, samples: Samples | None) -> None:
        def make_trial(label: str, feed: Feed) -> Trial:
            return self._reference.trial(Run(label, dict(feed)))

        if samples:
            self._compare_given(samples)
        else:
            for number, (label, feed) in enumerate(self._inputs.default()):
                self._compare_usual(Run(label, dict(feed), number), number + 1)
        self._cases += self._pool.failed_cases()
        if self._reference.takes_any_inputs:
            self._compare_others(at_other_sizes(self._inputs, make_trial))
            self._compare_others(self._reference.further_trials(self._inputs))

    def _trace(self, example: _Example, asked: bool) -> layers.Trace:
        trial, tested, failed = example
        failed = failed or [output.name for case in self._cases for output in case.failures]
        if trial.origin is None and (asked or (failed and tested.shows_cheaply)):
            # Unasked, it must not hide the failure that it is there to explain.
            with contextlib.suppress(*(() if asked else (OpgraftError,))):
                sides = self._subject.graph, tested, self._judge.reference
                return layers.trace(*sides, trial.inputs, failed, self._progress)
        return layers.Trace([], {})

    def _saturation(self, trial: Trial) -> list[str]:
        """Without VNNI, x86 adds pairs of products in 16 bits. Checks turn those kernels off."""
        subject = self._subject
        if not (subject.loaded and subject.on_cpu and subject.runnable.is_quantised):
            return []
        exact = Trial("", trial.inputs, subject.runnable.run(trial.inputs))
        found = self._judge.compare(exact, subject.loaded.run(trial.inputs), share=math.inf)
        return [
            f"the model's integer products overflow in ONNX Runtime on this CPU ({difference}), "
            "and the check ran without that fault; to run it here, quantise with reduce_range=True"
            for difference in found
            if not difference.passed
        ][:1]

    def _not_shown(self) -> list[str]:
        unknown = self._inputs.untried()
        if self._subject.loaded is None:
            unknown.append("whether it loads: ONNX Runtime's CPU provider lacks its bfloat16 nodes")
        if not self._inputs.is_given:
            source = self._inputs.source()
            used = source.label if source else "generated"
            cost = "what INT8 has cost" if self._subject.runnable.is_quantised else "how it does"
            unknown.append(f"{cost} on your own inputs: these were {used}; pass `inputs`")
        return unknown

    def report(self, with_layers: bool, samples: Samples | None) -> Report:
        assert self._example is not None
        subject, reference, example = self._subject, self._reference, self._example
        failed = any(case.failures for case in self._cases)
        tolerances = self._judge.tolerances(example.trial.origin)
        notes = [*reference.warnings(failed), *self._saturation(example.trial)]
        trace, (shown, unknown) = self._trace(example, with_layers), reference.scope()
        return Report(
            not (failed or self._errors or reference.showed_nothing),
            subject.description,
            reference.description,
            max((one.tolerance for one in tolerances.values()), default=0.0),
            self._cases,
            subject.rounding,
            shown,
            unknown + self._not_shown(),
            [*notes, *random_output_warnings(tolerances), *subject.warnings()],
            trace.culprit,
            trace.layers if with_layers else [],
            samples.preparation if samples else [],
            [Unchecked(str(path), error.kind, str(error)) for path, error in self._errors.items()],
        )
