"""Writes a model only if the very bytes to be written give the right results."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from opgraft.conversion.int8.layer_search import Examination
from opgraft.errors import MismatchError, OpgraftError
from opgraft.onnx_model.io import saving
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.passes import rounding
from opgraft.runtime.ort.model import OrtModel
from opgraft.support import files
from opgraft.verification import layers
from opgraft.verification.comparison import Difference
from opgraft.verification.reports import Case
from opgraft.verification.runnable import Runnable
from opgraft.verification.standards import standards_of
from opgraft.verification.trials import Trial, differences, make_case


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
        if rounding.has_bfloat16(graph)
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


def _check_quantised(
    source: Source, graph: ir.Model, examination: Examination, min_cosine: float
) -> list[Case]:
    _, feed = next(iter(examination.inputs))
    with OrtModel(source, "cpu") as loaded:
        loaded.run(feed)
    marks = examination.mark(graph, runner=partial(Runnable, optimize=True))
    if (cosine := 1 - marks.loss) < min_cosine:
        raise MismatchError(
            f"the result's cosine is {cosine:.6f} once ONNX Runtime has optimised it, so it was "
            "not written; lower --min-cosine, or name further layers with --keep-fp32"
        )
    found = [
        Difference(name, True, precision="int8", cosine=sums.cosine, top1=sums.top1)
        for name, sums in marks.sums.items()
    ]
    return [Case("held-out samples", make_case(Trial("", feed, {}), []).shapes, found)]


def _write(
    proto: onnx.ModelProto,
    path: files.PathLike,
    judge: Callable[[Source], list[Case]],
    keep_original_as: Path | None,
) -> list[Case]:
    cases: list[Case] = []

    def check(source: Source) -> None:
        try:
            cases.extend(judge(source))
        except MismatchError:
            raise
        except OpgraftError as error:
            raise MismatchError(
                f"the result does not run, so it was not written: {error}"
            ) from error

    saving.save_model(proto, path, check, keep_original_as=keep_original_as)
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
    judge = partial(_check, graph=graph, reference=reference, trials=trials, tolerance=tolerance)
    return _write(proto, path, judge, keep_original_as)


def write_quantised(
    proto: onnx.ModelProto,
    graph: ir.Model,
    path: files.PathLike,
    examination: Examination,
    min_cosine: float,
    keep_original_as: Path | None,
) -> list[Case]:
    judge = partial(_check_quantised, graph=graph, examination=examination, min_cosine=min_cosine)
    return _write(proto, path, judge, keep_original_as)
