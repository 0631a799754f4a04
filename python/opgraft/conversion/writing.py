"""Writes a model only if the very bytes to be written give the right results."""

from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from opgraft import files
from opgraft.checking import layers
from opgraft.checking.reports import Case
from opgraft.checking.runnable import Runnable
from opgraft.checking.standards import standards_of
from opgraft.checking.trials import Trial, differences, make_case
from opgraft.errors import MismatchError, OpgraftError
from opgraft.graph import saving, simulation
from opgraft.graph.storage import Source
from opgraft.runtime.ort_model import OrtModel


def _check(
    source: Source,
    graph: ir.Model,
    reference: Runnable,
    trials: Iterable[Trial],
    tolerance: float | None,
) -> list[Case]:
    standards, cases = standards_of(graph, tolerance), []
    # The CPU provider has hardly any bfloat16 kernels, so there the simulation is all that can run.
    tested = (
        Runnable.as_stored(graph)
        if simulation.has_bfloat16(graph)
        else Runnable(graph, optimize=True, loaded=OrtModel(source, "cpu"))
    )
    for trial in trials:
        case = make_case(
            trial, differences(trial, tested.run(trial.inputs), standards, tested, reference)
        )
        if case.failures:
            failed = [output.name for output in case.failures]
            culprit = layers.trace(graph, tested, reference, trial.inputs, failed).culprit
            lines = "\n  ".join(map(str, filter(None, [case.failures[0], culprit])))
            raise MismatchError(
                f"the result differs from its source ({case.label}, {case.shapes}), so it was not "
                f"written:\n  {lines}\nStart from a float32 model, "
                "raise --tolerance, or pass --no-verify"
            )
        cases.append(case)
    return cases


def write_checked(
    proto: onnx.ModelProto,
    graph: ir.Model,
    path: files.PathLike,
    reference: Runnable,
    trials: Iterable[Trial],
    tolerance: float | None,
    keep_original_as: Path | None = None,
) -> list[Case]:
    """`graph` is `proto` in another form."""
    cases: list[Case] = []

    def check(source: Source) -> None:
        try:
            cases.extend(_check(source, graph, reference, trials, tolerance))
        except MismatchError:
            raise
        except OpgraftError as error:
            raise MismatchError(
                f"the result does not run, so it was not written: {error}"
            ) from error

    saving.save_model(proto, path, check, keep_original_as=keep_original_as)
    return cases
