"""The steps of an export: trace a module, find the sizes that hold, and compare."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import onnx_ir as ir
from torch import Tensor, nn

from opgraft.conversion.pipeline import Baseline
from opgraft.errors import ArgumentError, MismatchError, OpgraftError
from opgraft.exporter import errors
from opgraft.exporter.dynamic_shapes.dimensions import Dimensions, Sizes
from opgraft.exporter.module.example import Example, resized
from opgraft.exporter.size_check import SizeCheck, is_relation
from opgraft.exporter.tracing import Traced, Tracer
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.metadata import size_limits
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.verification.cases import CheckInputs
from opgraft.verification.compare.comparison import Trial
from opgraft.verification.coverage import GraphCoverage
from opgraft.verification.judge import Judge, make_case
from opgraft.verification.reports import Case, Feed, Outputs, Progress


@dataclass
class Draft:
    """A traced graph, with what its check needs. `trials` starts with the example."""

    model: ir.Model
    trials: list[Trial]
    limits: Limits = field(default_factory=Limits)
    notes: list[str] = field(default_factory=list)
    stored_images: int = 0


MakeJudge = Callable[[ir.Model], Judge | None]  # None if the export is not to be checked


class ExportRecipe(Protocol):
    """What is traced, what the result is compared with, and on which inputs."""

    example: Example
    dimensions: Dimensions
    original: Example | None  # gives the expected results, if `example` itself is not to

    def draft(self, tracer: Tracer, make_judge: MakeJudge, progress: Progress) -> Draft: ...


def _larger_example(tracer: Tracer) -> Trial | None:
    """Traced at size 1, an axis is easily taken for one that broadcasts."""
    sizes = tracer.dimensions.sizes(tracer.example.tensors)
    grown = {name: max(size, 2) for name, size in sizes.items()}
    # Which axes Dim.AUTO leaves fixed depends on the sizes, so those are traced as they are.
    if grown == sizes or any(dynamic.optional for dynamic in tracer.dimensions.dynamic_axes):
        return None
    summed = dict(grown)
    # The largest size may be a sum, as a mask's length is of the old and the new tokens.
    total = max(sizes, key=sizes.__getitem__)
    for first, second in itertools.combinations(sizes.keys() - {total}, 2):
        if sizes[total] == sizes[first] + sizes[second]:
            summed[total] = max(summed[total], grown[first] + grown[second])
    shapes = map(tracer.dimensions.shapes, [grown] if summed == grown else [summed, grown])
    candidates = (inputs for one in shapes for inputs in resized(tracer.example.tensors, one))
    return tracer.reference.first_that_runs("example", candidates)


def user_checks(tracer: Tracer, check_inputs: Any) -> Iterator[tuple[Trial, Sizes]]:
    example, dimensions = tracer.example, tracer.dimensions
    several = isinstance(check_inputs, list | tuple | Iterator)
    for index, inputs in enumerate(check_inputs if several else [check_inputs]):
        label = f"check_inputs[{index}]"
        given = example.tensors_of(inputs, label)
        sizes = dimensions.sizes(given, label)
        for name, tensor, shape in zip(example.names, given, dimensions.shapes(sizes), strict=True):
            if list(tensor.shape) != shape:
                raise ArgumentError(
                    f"{name} has the shape {tuple(tensor.shape)} in {label}, but the file takes "
                    f"{tuple(shape)}; add the axes that vary to dynamic_shapes"
                )
        try:
            trial = tracer.reference.trial(label, given)
        except Exception as error:
            raise ArgumentError(
                f"the module fails on {label}{errors.summary(error)}; correct it"
            ) from error
        yield trial, sizes


class ModuleRecipe:
    """Traces any module, and compares the result with that module."""

    original: Example | None = None

    def __init__(self, module: nn.Module, inputs: Any, dynamic_shapes: Any, checks: Any) -> None:
        self.example = Example(module, inputs)
        self.dimensions = Dimensions(self.example, dynamic_shapes)
        self.metadata: dict[str, str] = {}  # for the graph, before it is first compared
        self._checks = checks

    def draft(self, tracer: Tracer, make_judge: MakeJudge, progress: Progress) -> Draft:
        example, dimensions, reference = self.example, self.dimensions, tracer.reference
        own = dimensions.sizes(example.tensors)
        checks = [(reference.example, own), *user_checks(tracer, self._checks)]
        trials = [trial for trial, _ in checks]

        def attempt(inputs: Sequence[Tensor]) -> tuple[Traced, Judge | None, bool]:
            traced = tracer.trace(inputs)
            traced.model.metadata_props.update(self.metadata)
            if judge := make_judge(traced.model) if dimensions.dynamic_axes else None:
                return traced, judge, not judge.fault(reference.example)
            return traced, None, all(size_limits.holds(term, own) for term in traced.conditions)

        right = False
        if larger := _larger_example(tracer):
            with contextlib.suppress(OpgraftError):
                traced, judge, right = attempt(example.tensors_from(larger.inputs))
        if not right:
            traced, judge, right = attempt(example.tensors)
        if not (judge and right):
            known = [*dimensions.declared, *filter(is_relation, traced.conditions)]
            limits = Limits(dimensions.axes(), tuple(dict.fromkeys(known)))
            return Draft(traced.model, trials, limits)
        check = SizeCheck(tracer, traced, judge, progress)
        limits = check.run(checks)
        return Draft(traced.model, [trials[0], *check.trials, *trials[1:]], limits, check.notes)


def _compare(
    judge: Judge, coverage: GraphCoverage, trial: Trial, is_example: bool
) -> tuple[Case, Trial]:
    """Return the case, and the trial with the graph's own results as the expected ones."""
    try:
        own = coverage.trial(trial.label, trial.inputs)
        case = make_case(trial, judge.compare(trial, own.expected, judge.runnable))
    except OpgraftError as error:
        raise MismatchError(
            f"the exported model does not run ({trial.label}, {make_case(trial, []).shapes}), so "
            f"it was not written:\n  {error}"
        ) from error
    if not case.failures:
        expected = {name: own.expected[name] for name in trial.expected}
        return case, replace(trial, expected=expected, exact=None, origin=None)
    if not is_example:
        remedy = (
            "Look for Python code that depends on a size or on the inputs' values, or declare the "
            "valid sizes with torch.export.Dim(name, min=, max=)"
        )
    elif precisions.has_halves(judge.model):
        remedy = 'Export the module in float32 with `precision="fp16"`, which repairs the rounding'
    else:
        remedy = "Look for state or Python's randomness in forward, or raise `tolerance`"
    raise MismatchError(
        f"the exported model differs from the module ({trial.label}, {case.shapes}), so it was not "
        f"written:\n  {case.failures[0]}\n{remedy}"
    )


def check_against_module(
    judge: Judge, trials: Sequence[Trial], evaluate: Callable[[Feed], Outputs], progress: Progress
) -> tuple[Baseline, list[Case]]:
    """Once the graph gives the module's results, it is the reference for any change.

    `evaluate` runs the module on other inputs.
    """
    coverage = GraphCoverage(judge.runnable, judge.comparator)
    inputs = CheckInputs(judge.runnable, judge.model, is_given=True)
    inputs.note(trials[0].label, trials[0].inputs)
    further = coverage.further_trials(inputs, fruitless_too=True, evaluate=evaluate)
    checked = []
    for number, trial in enumerate(itertools.chain(trials, further)):
        progress(f"checking {trial.label}", number, max(len(trials), number + 1))
        checked.append(_compare(judge, coverage, trial, number == 0))
    baseline = Baseline(judge, inputs, coverage, known=[trial for _, trial in checked])
    return baseline, [case for case, _ in checked]
