"""Takes a model through its trials, and makes the report of `verify`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from opgraft.errors import OpgraftError, about, reworded
from opgraft.inputs.files.paths import Sample
from opgraft.inputs.samples import Samples
from opgraft.runtime.model import OnConversion
from opgraft.verification import layers as layer_by_layer
from opgraft.verification import wording
from opgraft.verification.baselines import Baseline
from opgraft.verification.quantised import saturation
from opgraft.verification.reports import Case, Progress, Report, Unchecked
from opgraft.verification.runnable import Runnable
from opgraft.verification.standards import random_outputs
from opgraft.verification.subjects import Subject
from opgraft.verification.trials import Trial, make_case


@dataclass
class Check:
    subject: Subject
    baseline: Baseline
    on_conversion: OnConversion
    progress: Progress | None
    cases: list[Case] = field(default_factory=list)
    errors: dict[Path, OpgraftError] = field(default_factory=dict)
    telling: tuple[Trial, Runnable, list[str]] | None = None  # the first failure, or first case

    def __post_init__(self) -> None:
        self._ways = self.subject.ways(self.baseline.is_independent)

    def judge(self, trial: Trial) -> None:
        for way, tested in self._ways.items():
            actual = tested.run(trial.inputs, (), None if way else self.on_conversion)
            case = make_case(trial, self.baseline.differences(trial, actual, tested))
            if case.failures or not way:
                self.cases.append(replace(case, label=f"{case.label}{way}"))
            if self.telling is None or (case.failures and not self.telling[2]):
                self.telling = trial, tested, [output.name for output in case.failures]
            if case.failures:
                break

    def announce(self, label: str, done: int, total: int) -> None:
        if self.progress:
            self.progress(f"checking {label}", done, total)

    def judge_made_up(self, trials: Iterator[Trial]) -> None:
        for trial in trials:
            self.announce(trial.label, len(self.cases), len(self.cases) + 1)
            self.judge(trial)

    def judge_given(self, samples: Samples) -> None:
        """One bad file does not keep the others from being checked."""

        def set_aside(sample: Sample, error: OpgraftError) -> None:
            if len(samples.files) == 1:
                raise error
            self.errors[sample.path] = reworded(error, about(sample.path, error))

        for run in samples.runs(set_aside):
            self.announce(run.label, run.number, len(samples))
            try:
                self.judge(self.baseline.trial(run))
            except OpgraftError as error:
                if not run.members:
                    raise
                advised = samples.images.advising(error)
                for sample in run.members:
                    set_aside(sample, advised)
        if self.telling is None:
            raise next(iter(self.errors.values()))

    def trace(self, asked: bool) -> layer_by_layer.Trace:
        assert self.telling is not None
        (trial, tested, failed), reference = self.telling, self.baseline.runnable
        if reference and (asked or (failed and tested.shows_cheaply)):
            # Unasked, it must not hide the failure that it is there to explain.
            with contextlib.suppress(*(() if asked else (OpgraftError,))):
                return layer_by_layer.trace(
                    self.subject.graph, tested, reference, trial.inputs, failed, self.progress
                )
        return layer_by_layer.Trace([], {})

    def report(self, layers: bool, samples: Samples | None) -> Report:
        assert self.telling is not None
        subject, baseline, (trial, _, failed) = self.subject, self.baseline, self.telling
        notes, standards = baseline.warnings(bool(failed)), baseline.standards
        if subject.loaded and subject.on_cpu and subject.runnable.is_quantised:
            notes += saturation(subject.loaded, subject.runnable, trial, standards)
        found = self.trace(layers)
        shown, unknown = baseline.scope()
        return Report(
            not (failed or self.errors or baseline.nothing_is_finite),
            subject.description,
            baseline.description,
            max((standard.tolerance for standard in standards.values()), default=0.0),
            self.cases,
            subject.rounding,
            shown,
            unknown + wording.never_shown(subject, made_up=samples is None),
            [*notes, *random_outputs(standards), *wording.unrounded(subject)],
            found.culprit,
            found.layers if layers else [],
            samples.preparation if samples else [],
            [Unchecked(str(path), e.kind, str(e)) for path, e in self.errors.items()],
        )
