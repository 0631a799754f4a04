"""Holds a model to the results that it should give."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.io.loading import Source
from opgraft.runtime.model import shape_of
from opgraft.verification import near_ties, thresholds, ties
from opgraft.verification.comparison import TOLERANCES, Difference, Outputs
from opgraft.verification.departures import DetectionStandard
from opgraft.verification.detections import judge_detections
from opgraft.verification.reports import Case
from opgraft.verification.runnable import Feed, Runnable
from opgraft.verification.sensitivity import Nudges
from opgraft.verification.standards import Standards, standards_of

# A difference of more allowances than this is not worth a run in float64.
_MOST_FROM_ROUNDING = 10


@dataclass(frozen=True)
class Trial:
    label: str
    inputs: Feed
    expected: Outputs  # an output that is left out is not judged
    nudges: dict[tuple[Runnable, str], Nudges] = field(default_factory=dict, compare=False)
    # Computes expected outputs again, without their rounding errors.
    exact: Callable[[], Outputs] | None = field(default=None, compare=False)


def _nudges(graph: Runnable, trial: Trial, forced: Feed, precision: str) -> Nudges:
    nudges = Nudges(graph, trial.inputs, forced, precision)
    return nudges if forced else trial.nudges.setdefault((graph, precision), nudges)


def _detection_standard(standards: Standards, expected: Outputs) -> DetectionStandard | None:
    group = [one for name, one in standards.items() if one.detections and name in expected]
    declared = group[0].detections if group else None
    if declared and declared.masks not in expected:
        declared = declared.model_copy(update={"masks": None})
    if not declared or len(group) < len(declared.outputs):
        return None
    coarsest = max(group, key=lambda one: TOLERANCES[one.precision])
    return DetectionStandard(declared, coarsest.precision, coarsest.tolerance)


def differences(
    trial: Trial,
    actual: Outputs,
    standards: Standards,
    tested: Runnable | None,
    reference: Runnable | None = None,
    share: float = 1.0,
) -> list[Difference]:
    """Compare every output. With no `reference`, the trial's results came from no ONNX graph.

    Ties and sensitive elements cost further runs, so they are looked for only where an output uses
    more than `share` of its allowance, and only in a `tested` graph.
    """
    paired: list[Difference] = []
    if standard := _detection_standard(standards, trial.expected):
        graph = reference or tested
        shaken = near_ties.shaken_runs(graph.run, trial.inputs, standard.is_exact) if graph else ()
        paired = judge_detections(standard, actual, trial.expected, shaken, reference is not None)
        listed = standard.declared.outputs
        rest = {name: value for name, value in trial.expected.items() if name not in listed}
        trial = replace(trial, expected=rest)
    return [*paired, *_by_element(trial, actual, standards, tested, reference, share)]


def _by_element(
    trial: Trial,
    actual: Outputs,
    standards: Standards,
    tested: Runnable | None,
    reference: Runnable | None,
    share: float,
) -> list[Difference]:
    expected = trial.expected
    found = {
        name: standards[name].judge(name, actual.get(name), expected[name])
        if name in standards
        else Difference(name, False, problem="the output is missing")
        for name in expected
    }
    failed = [name for name, d in found.items() if d.share > share and not d.problem]
    if not failed or tested is None:
        return list(found.values())

    tolerance, settled = max(standards[name].tolerance for name in failed), ties.Settlement()
    if reference and tested.shows_cheaply and thresholds.is_coarse(tolerance):
        with contextlib.suppress(OpgraftError):
            following = thresholds.following_its_ties(reference, tested, trial.inputs, tolerance)
            if following is not reference:
                expected, reference = following.run(trial.inputs), following
                trial = Trial(trial.label, trial.inputs, expected)
                for name in failed:
                    again = standards[name].judge(name, actual[name], expected[name])
                    found[name] = replace(again, ties=max(found[name].wrong - again.wrong, 0))
                if not (failed := [name for name in failed if found[name].share > share]):
                    return list(found.values())
    graph, theirs, other = (reference, actual, tested) if reference else (tested, expected, None)
    # Choices that the graph cannot run with are no ties.
    with contextlib.suppress(OpgraftError):
        settled = ties.settle(graph, trial.inputs, failed, theirs, other, tolerance)
    if settled.outputs:
        actual, expected = (actual, settled.outputs) if reference else (settled.outputs, expected)
    shifted = thresholds.with_shifted_thresholds(graph, trial.inputs, settled.forced, tolerance)
    for name in failed:
        if name in settled.problems:
            found[name] = replace(found[name], passed=False, problem=settled.problems[name])
            continue
        standard, again = standards[name], found[name]
        judge = partial(
            standard.judge, name, actual[name], expected[name], [s[name] for s in shifted]
        )
        if shifted or settled.outputs:
            again = judge()
        hidden = not (other and other.shows_cheaply)
        if hidden and not again.passed and np.asarray(expected[name]).dtype.kind in "iu":
            unsure = ties.open_elements(graph, trial.inputs, name, settled.forced, tolerance)
            if unsure is not None:
                sure = standard.judge(
                    name, np.where(unsure, expected[name], actual[name]), expected[name]
                )
                again = replace(sure, ties=again.wrong - sure.wrong)
        if share < again.share < math.inf and isinstance(actual[name], np.ndarray):
            # What counts is how far the graph moves from its own result.
            base = 0 if reference else expected[name] - actual[name]
            for runs in _nudges(graph, trial, settled.forced, standard.precision).growing():
                if (again := judge([run[name] + base for run in runs])).share <= share:
                    break
        found[name] = replace(again, ties=again.ties + settled.ties.get(name, 0))
    return list(found.values())


def make_case(trial: Trial, found: list[Difference]) -> Case:
    shapes = {name: shape_of(value) for name, value in trial.inputs.items()}
    return Case(trial.label, shapes, found)


class Judge:
    """Holds one model, on the CPU, to results that were not computed from an ONNX graph."""

    def __init__(self, source: Source, tolerance: float | None = None, tf32: bool = False) -> None:
        self.graph = editing.from_proto(source.model)
        self.runnable = Runnable.as_stored(self.graph, source.path)
        self.standards = standards_of(self.graph, tolerance, tf32)

    def differences(self, trial: Trial, actual: Outputs) -> list[Difference]:
        found = differences(trial, actual, self.standards, self.runnable)
        failed = [difference for difference in found if not difference.passed]
        narrowly = all(
            d.precision == "fp32" and not d.problem and d.share <= _MOST_FROM_ROUNDING
            for d in failed
        )
        if failed and narrowly and trial.exact and (exact := trial.exact()):
            trial = replace(trial, expected={**trial.expected, **exact})
            again = differences(trial, actual, self.standards, self.runnable)
            return again if all(difference.passed for difference in again) else found
        return found

    def fault(self, trial: Trial) -> str | None:
        """Say how the model departs from the trial, if it does."""
        try:
            found = self.differences(trial, self.runnable.run(trial.inputs))
        except OpgraftError as error:
            return str(error)
        return next((str(difference) for difference in found if not difference.passed), None)


def compare_with_ties(
    source: Source, inputs: Mapping[str, Any], actual: Outputs, expected: Outputs, tolerance: float
) -> list[Difference]:
    """Compare outputs of `source` at one tolerance."""
    return Judge(source, tolerance).differences(Trial("", inputs, expected), actual)
