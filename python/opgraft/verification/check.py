"""Takes a model through its trials, and makes the report of `verify`."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from opgraft.errors import OpgraftError, RunError, about, reworded
from opgraft.inputs.samples import Run, Samples
from opgraft.runtime.model import OnConversion
from opgraft.verification import layers
from opgraft.verification.cases import CheckInputs
from opgraft.verification.compare.comparison import Trial, random_output_warnings
from opgraft.verification.judge import Judge, Pool, make_case
from opgraft.verification.references import GraphReference, Reference
from opgraft.verification.reports import Case, Difference, Progress, Report, Unchecked
from opgraft.verification.runnable import Runnable
from opgraft.verification.subjects import Subject


@dataclass
class Check:
    subject: Subject
    reference: Reference
    judge: Judge
    inputs: CheckInputs
    samples: Samples | None
    progress: Progress

    def __post_init__(self) -> None:
        self._ways, self._pool = self.subject.ways(self.reference.is_independent), Pool()
        self._cases: list[Case] = []
        self._errors: dict[Path, OpgraftError] = {}
        # The first failure, or else the first trial. Its layers are the ones to compare.
        self._example: tuple[Trial, Runnable] | None = None

    def _failures(self) -> list[str]:
        """Name the outputs that fail in the first case that does."""
        first = next((case.failures for case in self._cases if case.failures), [])
        return [output.name for output in first]

    def _compare(self, trial: Trial, on_conversion: OnConversion, forms: bool) -> None:
        for way, tested in self._ways.items():
            if not (forms or tested.kernels):
                continue
            actual = tested.run(trial.inputs, (), None if way else on_conversion)
            found = self.judge.compare(trial, actual, tested, pool=None if way else self._pool)
            case = replace(make_case(trial, found), label=f"{trial.label}{way}")
            if self._example is None or (case.failures and not self._failures()):
                self._example = trial, tested
            if case.failures or not way:
                self._cases.append(case)
            if case.failures:
                break

    def _compare_usual(self, on_conversion: OnConversion) -> None:
        samples, feeds = self.samples, self.inputs.default()
        default = (Run(label, dict(feed), number) for number, (label, feed) in enumerate(feeds))
        for run in samples.runs() if samples else default:
            self.progress(f"checking {run.label}", run.number, len(samples or ()) or run.number + 1)
            try:
                if run.error:
                    raise run.error
                # The standard forms are slow, and one sample of each size shows them well.
                self._compare(self.reference.trial(run), on_conversion, forms=not self._cases)
                self.inputs.note(run.label, run.feed)
            except OpgraftError as failed:
                if not samples:
                    raise
                error = run.error or samples.failure(failed)
                for path in (sample.path for sample in run.members):
                    self._errors[path] = reworded(error, about(path, error))
        if self._example is None:
            raise next(iter(self._errors.values()))

    def _compare_others(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self.progress(f"checking {trial.label}", len(self._cases), len(self._cases) + 1)
            try:
                self._compare(trial, None, forms=True)
            except RunError as error:  # the reference ran on these inputs
                failure = Difference(next(iter(trial.expected)), False, problem=str(error))
                self._cases.append(make_case(trial, [failure]))

    def run(self, on_conversion: OnConversion) -> None:
        reference, inputs = self.reference, self.inputs
        self._compare_usual(on_conversion)
        if reference.takes_any_inputs and not self._failures():
            sized = inputs.at_other_sizes(lambda name, feed: reference.trial(Run(name, dict(feed))))
            self._compare_others(sized)
        if isinstance(reference, GraphReference):
            is_exact = self.subject.rounding is None
            self._compare_others(reference.coverage.further_trials(inputs, fruitless_too=is_exact))
        self._cases += self._pool.failed_cases()

    def _trace(self, trial: Trial, tested: Runnable, asked: bool) -> layers.Trace:
        failed = self._failures()
        if trial.origin is None and (asked or (failed and tested.shows_cheaply)):
            # Unasked, it must not hide the failure that it is there to explain.
            with contextlib.suppress(*(() if asked else (OpgraftError,))):
                sides = self.subject.graph, tested, self.judge.reference
                return layers.trace(*sides, trial.inputs, failed, self.progress)
        return layers.Trace([], {})

    def _warnings(self, trial: Trial) -> list[str]:
        subject, reference = self.subject, self.reference
        found = [*reference.warnings, *reference.coverage.warnings()]
        found += reference.hints if self._failures() else []
        if self._failures() and subject.is_opaque and trial.origin:
            found.append(
                "the engine's ONNX model was not found, so no witness could run; name it with "
                "`onnx_path`"
            )
        # Without VNNI, x86 adds pairs of products in 16 bits. Checks turn those kernels off.
        if subject.loaded and subject.on_cpu and subject.runnable.is_quantised:
            exact = Trial("", trial.inputs, subject.runnable.run(trial.inputs))
            found += [
                f"the model's integer products overflow in ONNX Runtime on this CPU ({one}), and "
                "the check ran without that fault; to run it here, quantise with reduce_range=True"
                for one in self.judge.compare(
                    exact, subject.loaded.run(trial.inputs), share=math.inf
                )
                if not one.passed
            ][:1]
        found += random_output_warnings(self.judge.tolerances(trial.origin))
        return list(dict.fromkeys([*found, *subject.warnings()]))

    def _not_shown(self) -> list[str]:
        reference, inputs = self.reference, self.inputs
        unknown = [*reference.not_shown, *reference.coverage.not_shown(), *inputs.untried()]
        if self.subject.loaded is None:
            unknown.append("whether it loads: ONNX Runtime's CPU provider lacks its bfloat16 nodes")
        if not inputs.is_given:
            used = source.label if (source := inputs.source()) else "generated"
            cost = "what INT8 has cost" if self.subject.runnable.is_quantised else "how it does"
            unknown.append(f"{cost} on your own inputs: these were {used}; pass `inputs`")
        return unknown

    def report(self, with_layers: bool) -> Report:
        assert self._example is not None
        reference, (trial, tested) = self.reference, self._example
        trace = self._trace(trial, tested, with_layers)
        showed_nothing = reference.proves_nothing or reference.coverage.showed_nothing
        return Report(
            not (self._failures() or self._errors or showed_nothing),
            self.subject.description,
            reference.description,
            max((one.tolerance for one in self.judge.tolerances(trial.origin).values()), default=0),
            self._cases,
            self.subject.rounding,
            reference.shown,
            self._not_shown(),
            self._warnings(trial),
            trace.culprit,
            trace.layers if with_layers else [],
            self.samples.preparation if self.samples else [],
            [Unchecked(str(path), error.kind, str(error)) for path, error in self._errors.items()],
        )
