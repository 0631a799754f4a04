"""The last steps of an export: its precision, its check and its file."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx

from opgraft.conversion.half.converter import Halving
from opgraft.conversion.kept import KeptNode, read_patterns
from opgraft.conversion.writing import write_checked
from opgraft.errors import MismatchError, OpgraftError, OpgraftWarning
from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.analysis.precisions import BY_PRECISION
from opgraft.onnx_model.io import saving
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.passes import rounding as simulation
from opgraft.operators.base import nodes
from opgraft.runtime.interruption import interruptible
from opgraft.support import files, protection
from opgraft.verification import cases
from opgraft.verification.comparison import Outputs
from opgraft.verification.evidence import Evidence
from opgraft.verification.reports import Case, Progress, Rounding
from opgraft.verification.runnable import Feed
from opgraft.verification.standards import random_outputs
from opgraft.verification.trials import Judge, Trial, make_case
from opgraft.verification.variations import Feeds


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
    judge: Judge, evidence: Evidence, trial: Trial, is_example: bool
) -> tuple[Case, Trial]:
    """Return the case, and the trial with the graph's own results as the expected ones."""
    try:
        actual = evidence.run(trial.inputs)
        case = make_case(trial, judge.differences(trial, actual))
        fault = str(case.failures[0]) if case.failures else None
    except OpgraftError as error:
        raise MismatchError(
            f"the exported model does not run ({trial.label}, {make_case(trial, []).shapes}), so "
            f"it was not written:\n  {error}"
        ) from error
    if fault is None:
        own = {name: actual[name] for name in trial.expected}
        return case, replace(trial, expected=own, exact=None)
    half = simulation.has_halves(judge.graph)
    remedy = (
        "Look for Python code that depends on a size or on the inputs' values, or declare the "
        "valid sizes with torch.export.Dim(name, min=, max=)"
        if not is_example
        else "Export the module in float32 with --precision fp16, which repairs the rounding"
        if half
        else "Look for state or Python's randomness in forward, or raise --tolerance"
    )
    raise MismatchError(
        f"the exported model differs from the module ({trial.label}, {case.shapes}), so it was not "
        f"written:\n  {fault}\n{remedy}"
    )


@protection.job()
def finish_export(
    model: onnx.ModelProto,
    path: files.PathLike,
    trials: Sequence[Trial],
    *,
    precision: str,
    verify: bool,
    tolerance: float | None,
    tf32: bool,
    keep_fp32: Sequence[str] = (),
    progress: Progress | None = None,
    evaluate: Callable[[Feed], Outputs] | None = None,
) -> Export:
    """`trials` starts with the example, and `evaluate` runs the module on other inputs.

    `tf32`: the module's results came from a GPU.
    """
    patterns, source = read_patterns(keep_fp32, precision), Source(model)
    checked, own, kept, notes = list[Case](), list[Trial](), list[KeptNode](), list[str]()
    with interruptible():
        judge = Judge(source, tolerance, tf32)
        graph, evidence = judge.graph, Evidence(judge.runnable)

        def made_up(attempt: int) -> Feeds:
            return cases.generate(judge.runnable, source, None, attempt=attempt)

        def every_trial() -> Iterator[Trial]:
            yield from trials
            yield from (
                evidence.further_trials(made_up, given=True, evaluate=evaluate, fruitless_too=True)
                if evaluate
                else ()
            )

        for number, trial in enumerate(every_trial() if verify else ()):
            if progress:
                progress(f"checking {trial.label}", number, max(len(trials), number + 1))
            case, as_the_graph_does = _compare(judge, evidence, trial, number == 0)
            checked.append(case)
            own.append(as_the_graph_does)
        if half := BY_PRECISION.get(precision):
            halving = Halving(graph, True, patterns, not verify, half)
            checked = halving.repair(judge.runnable, lambda: own, tolerance, progress)
            graph, kept = halving.result(), halving.kept()
            model = editing.to_proto(graph)
        if verify:
            write_checked(model, graph, path, judge.runnable, own[:1], tolerance)
            notes = [*random_outputs(judge.standards), *evidence.gaps()]
        else:
            saving.save_model(model, path)
    for note in notes:
        warnings.warn(note, OpgraftWarning, stacklevel=4)
    return Export(
        str(path),
        precisions.precision(model),
        tensors.input_specs(model),
        tensors.output_specs(model),
        len(nodes.custom_nodes(model)),
        checked,
        "simulated" if verify and simulation.has_halves(graph) else None,
        kept,
        notes,
        read_limits(model).describe(),
    )
