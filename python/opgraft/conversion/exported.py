"""The last steps of an export: its precision, its check and its file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from opgraft import files
from opgraft.checking.comparison import TOLERANCES
from opgraft.checking.trials import Trial
from opgraft.checking.verification import Case, compare_with_ties, on_cpu
from opgraft.errors import MismatchError, OpgraftError
from opgraft.graph import nodes, saving, storage, tensors
from opgraft.graph.precision import convert_to_float16


@dataclass(frozen=True)
class Export:
    path: str
    precision: str
    inputs: tuple[tensors.TensorSpec, ...]
    outputs: tuple[tensors.TensorSpec, ...]
    custom_nodes: int
    cases: list[Case]  # the comparisons with the module


def _compare(source: storage.Source, trials: Sequence[Trial], tolerance: float) -> list[Case]:
    cases: list[Case] = []
    with on_cpu(source) as model:
        for trial in trials:
            label, feed, expected = trial.label, trial.inputs, trial.expected
            shapes = {name: array.shape for name, array in feed.items()}
            try:
                differences = compare_with_ties(source, feed, model.run(feed), expected, tolerance)
                faults = [str(d) for d in differences if not d.passed]
            except OpgraftError as error:
                differences, faults = [], [str(error)]
            if faults:
                remedy = (
                    "Look for Python code that depends on a size, or declare the valid sizes "
                    "with torch.export.Dim(name, min=, max=)"
                    if cases
                    else "Look for randomness or state in forward, or try fp32 or --tolerance"
                )
                raise MismatchError(
                    f"the exported model differs from the module ({label}, {shapes}), so it was "
                    f"not written:\n  {faults[0]}\n{remedy}"
                )
            cases.append(Case(label, shapes, differences))
    return cases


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
    progress: Callable[[str, int, int], None] | None = None,
) -> Export:
    """`trials` starts with the example. `tf32`: the module's results came from a GPU."""
    if precision == "fp16":
        convert_to_float16(model)
    found = tensors.precision(model)
    if tolerance is None:
        tolerance = TOLERANCES["tf32" if found == "fp32" and tf32 else found]
    cases: list[Case] = []
    saving.save_model(
        model,
        path,
        (lambda source: cases.extend(_compare(source, trials, tolerance))) if verify else None,
    )
    specs = tensors.input_specs(model), tensors.output_specs(model)
    return Export(str(path), found, *specs, len(nodes.custom_nodes(model)), cases)
