"""`opgraft.verify`: holds a model to the best reference that there is, and says which that was."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opgraft import files
from opgraft.checking import cases, wording
from opgraft.checking import layers as layer_by_layer
from opgraft.checking.evidence import Evidence, Feeds
from opgraft.checking.quantised import saturation
from opgraft.checking.references import find_reference
from opgraft.checking.reports import Case, Progress, Report
from opgraft.checking.runnable import Runnable
from opgraft.checking.standards import check_tolerance, random_outputs, standards_of
from opgraft.checking.subjects import Subject, open_subject
from opgraft.checking.trials import Trial, differences, make_case
from opgraft.engine import profiles
from opgraft.errors import OpgraftError, OpgraftWarning
from opgraft.runtime.interruption import interruptible
from opgraft.runtime.loader import ModelLike
from opgraft.runtime.model import OnConversion


@contextlib.contextmanager
def _blaming_made_up_inputs(made_up: bool) -> Iterator[None]:
    try:
        yield
    except OpgraftError as error:
        if not made_up or "--inputs" in str(error):
            raise
        raise OpgraftError(f"{error}\nThe inputs were made up; pass --shape or --inputs") from error


def _trials(
    subject: Subject, evidence: Evidence, inputs: cases.Inputs | None, shapes: profiles.Shapes
) -> Iterator[Trial]:
    def made_up(attempt: int) -> Feeds:
        return cases.generate(subject.signature, subject.source, shapes, attempt=attempt)

    for label, feed in made_up(0) if inputs is None else cases.given(inputs, subject.signature):
        yield Trial(label, feed, evidence.run(feed))
    yield from evidence.further_trials(
        made_up, given=inputs is not None, fruitless_too=subject.rounding is None
    )


def verify(
    model: ModelLike,
    inputs: cases.Inputs | None = None,
    *,
    device: str = "auto",
    onnx_path: files.PathLike | None = None,
    shapes: profiles.Shapes = None,
    tolerance: float | None = None,
    plugins: Sequence[files.PathLike] = (),
    allow_host_code: bool = False,
    on_conversion: OnConversion = None,
    layers: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Compare a model with a reference on the CPU, and report the worst error of each output.

    The reference is `onnx_path`, or the original of a converted model or an engine, or else the
    model's own graph in float32 with our nodes' standard forms. The report says which, and what
    that can show. Half precision is really rounded, on the CPU too.

    Args:
        inputs: arrays by name, a list of those, or files or a folder as for `--inputs`. Without
            them, valid ones are made up: for an engine, at each profile's ends and optimum.
        onnx_path: the model to compare with. For an engine, the one that it was built from.
        shapes: the shapes of made-up inputs, as for `opgraft.build`.
        tolerance: replaces the one that suits each output's precision.
        layers: compare the inner values too. A failed ONNX model gets this unasked.
        progress: called with (phase, steps done, steps in all).
    """
    cases.refuse_both(inputs, shapes)
    check_tolerance(tolerance)
    with (
        interruptible(),
        open_subject(model, device, onnx_path, plugins, allow_host_code) as subject,
    ):
        named = None if subject.is_engine else onnx_path
        reference = find_reference(subject.source, subject.graph, named, not subject.on_cpu)
        standards = standards_of(subject.graph, tolerance, subject.tf32)
        evidence, ways = Evidence(reference.runnable), subject.ways(reference.is_other_file)
        results: list[Case] = []
        telling: tuple[Trial, Runnable, list[str]] | None = None  # the first failure, or first case
        with _blaming_made_up_inputs(inputs is None):
            for number, trial in enumerate(_trials(subject, evidence, inputs, shapes)):
                if progress:
                    progress(f"checking {trial.label}", number, number + 1)
                for way, tested in ways.items():
                    actual = tested.run(trial.inputs, (), None if way else on_conversion)
                    case = make_case(
                        trial, differences(trial, actual, standards, tested, reference.runnable)
                    )
                    if case.failures or not way:
                        results.append(replace(case, label=f"{case.label}{way}"))
                    if telling is None or (case.failures and not telling[2]):
                        telling = trial, tested, [output.name for output in case.failures]
                    if case.failures:
                        break
        assert telling is not None
        trial, tested, failed = telling
        found, notes = layer_by_layer.Trace([], {}), list(reference.warnings)
        if subject.loaded and subject.on_cpu and subject.runnable.is_quantised:
            notes += saturation(subject.loaded, subject.runnable, trial, standards)
        if layers or (failed and tested.shows_cheaply):
            # Unasked, it must not hide the failure that it is there to explain.
            with contextlib.suppress(*(() if layers else (OpgraftError,))):
                found = layer_by_layer.trace(
                    subject.graph, tested, reference.runnable, trial.inputs, failed, progress
                )

    notes += [*random_outputs(standards), *evidence.gaps(), *wording.unrounded(subject)]
    for note in notes:
        warnings.warn(note, OpgraftWarning, stacklevel=2)
    return Report(
        not failed and not evidence.nothing_is_finite,
        subject.description,
        wording.describe_reference(subject, reference),
        max((standard.tolerance for standard in standards.values()), default=0.0),
        results,
        subject.rounding,
        *wording.scope(subject, reference, made_up=inputs is None),
        notes,
        found.culprit,
        found.layers if layers else [],
    )
