"""The last steps of an export: the comparison with the module, and then the usual pipeline."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from opgraft.conversion.baseline import Baseline
from opgraft.conversion.kept_fp32 import KeptNode, read_patterns
from opgraft.conversion.pipeline import Pipeline
from opgraft.errors import MismatchError, OpgraftError, OpgraftWarning
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.passes import rounding
from opgraft.operators.base import nodes
from opgraft.runtime.interruption import interruptible
from opgraft.support import files
from opgraft.verification.coverage import GraphCoverage
from opgraft.verification.judge import Judge, Trial, make_case
from opgraft.verification.reports import Case, Feed, Outputs, Progress, Rounding
from opgraft.verification.variations import CheckInputs


@dataclass(frozen=True)
class Export:
    """What `export` did. `--json` prints it field by field."""

    path: str  # the ONNX file
    precision: str  # of the written model, such as "fp16"
    inputs: tuple[tensors.TensorSpec, ...]  # the file's inputs
    outputs: tuple[tensors.TensorSpec, ...]  # the file's outputs
    custom_nodes: int  # how many nodes are opgraft's operators
    cases: list[Case]  # the comparisons with the module
    rounding: Rounding | None = None  # how half precision was rounded for the check
    kept_fp32: list[KeptNode] = field(default_factory=list)  # the nodes left in float32
    warnings: list[str] = field(default_factory=list)  # such as what the check left out
    limits: list[str] = field(default_factory=list)  # on the sizes, as stored in the file
    stored_images: int = 0  # copies of the example images that a detector's file holds
    replaced: list[str] = field(default_factory=list)  # torchvision's operators that became ours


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
        return case, replace(own, expected={name: own.expected[name] for name in trial.expected})
    if not is_example:
        remedy = (
            "Look for Python code that depends on a size or on the inputs' values, or declare the "
            "valid sizes with torch.export.Dim(name, min=, max=)"
        )
    elif rounding.has_halves(judge.model):
        remedy = 'Export the module in float32 with `precision="fp16"`, which repairs the rounding'
    else:
        remedy = "Look for state or Python's randomness in forward, or raise `tolerance`"
    raise MismatchError(
        f"the exported model differs from the module ({trial.label}, {case.shapes}), so it was not "
        f"written:\n  {case.failures[0]}\n{remedy}"
    )


def _check_against_module(
    judge: Judge,
    trials: Sequence[Trial],
    evaluate: Callable[[Feed], Outputs],
    progress: Progress | None,
) -> Pipeline:
    """Once the graph gives the module's results, it is the reference for any change."""
    coverage = GraphCoverage(judge.runnable, judge.comparator)
    inputs = CheckInputs(judge.runnable, judge.model, is_given=True)
    inputs.note(trials[0].label, trials[0].inputs)
    further = coverage.further_trials(inputs, fruitless_too=True, evaluate=evaluate)
    checked = []
    for number, trial in enumerate(itertools.chain(trials, further)):
        if progress:
            progress(f"checking {trial.label}", number, max(len(trials), number + 1))
        checked.append(_compare(judge, coverage, trial, number == 0))
    baseline = Baseline(judge, inputs, None, [trial for _, trial in checked], coverage)
    return Pipeline(judge.model, baseline, progress, cases=[case for case, _ in checked])


def finish_export(
    model: ir.Model,
    judge: Judge,
    path: files.PathLike,
    trials: Sequence[Trial],
    *,
    precision: str,
    verify: bool,
    evaluate: Callable[[Feed], Outputs],
    keep_fp32: Sequence[str] = (),
    progress: Progress | None = None,
) -> Export:
    """`trials` starts with the example, and `evaluate` runs the module on other inputs."""
    patterns, pipeline = read_patterns(keep_fp32, precision), Pipeline(judge.model, None)
    with interruptible():
        if verify:
            pipeline = _check_against_module(judge, trials, evaluate, progress)
        pipeline.stored = model
        if precision in precisions.BY_PRECISION:
            pipeline.to_half(precision, patterns)
        pipeline.save(path)
    for note in (notes := pipeline.notes()):
        warnings.warn(note, OpgraftWarning, stacklevel=4)
    model = pipeline.stored or pipeline.model
    return Export(
        str(path),
        precisions.precision(model),
        tensors.input_specs(model),
        tensors.output_specs(model),
        len(nodes.custom_nodes(model)),
        pipeline.cases,
        pipeline.rounding,
        pipeline.kept,
        notes,
        read_limits(model).describe(),
    )
