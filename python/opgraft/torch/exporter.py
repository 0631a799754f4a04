"""`opgraft.export`: from a PyTorch module to a checked ONNX file."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opgraft import files
from opgraft.checking import trials as checking
from opgraft.checking.comparison import Outputs
from opgraft.checking.verification import check_tolerance
from opgraft.conversion.converter import check_precision
from opgraft.conversion.exported import Export, finish_export
from opgraft.errors import ArgumentError, OpgraftError, OpgraftWarning
from opgraft.graph import tensors
from opgraft.torch.dimensions import Dimensions
from opgraft.torch.example import Example, evaluating, to_numpy
from opgraft.torch.translation import first_line, to_onnx

Trial = tuple[str, Sequence[Tensor], Outputs]


@contextlib.contextmanager
def _quiet_torch() -> Iterator[None]:
    """torch prints whole graphs and pages of advice, which our errors sum up."""
    if logging.getLogger("opgraft").isEnabledFor(logging.DEBUG):
        yield
        return
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _trace(example: Example, dimensions: Dimensions) -> torch.export.ExportedProgram:
    shapes = dimensions.for_torch if dimensions.requests else None
    try:
        return torch.export.export(
            example.module, example.args, example.kwargs, dynamic_shapes=shapes, strict=False
        )
    except OpgraftError:
        raise
    except Exception as error:
        if re.search("Constraints violated|user-specified dim hint", str(error)):
            reasons = re.findall(r"^\s*- (.*)", str(error), re.MULTILINE) or [first_line(error)]
            reason = re.split(r"\. (?:If you're|Either|Make sure)", reasons[0])[0]
            raise dimensions.fixed_error(reason[:400].rstrip(".")) from error
        raise OpgraftError(
            f"torch.export cannot trace the module ({first_line(error)}); replace Python branches "
            "on tensor values with torch.where or torch.cond. --debug shows where"
        ) from error


def _working(
    example: Example, label: str, candidates: Sequence[Sequence[Tensor]]
) -> Iterator[Trial]:
    for inputs in candidates:
        # A size that the module itself refuses is no test of the export.
        with contextlib.suppress(Exception):
            yield label, inputs, example.call(inputs)


def _other_trials(
    example: Example, dimensions: Dimensions, program: torch.export.ExportedProgram
) -> list[Trial]:
    candidates, probes = dimensions.other_shapes(program)
    second = next(_working(example, "second shape", candidates), None)
    if candidates and second is None:
        warnings.warn(
            "the module ran at none of the other shapes tried, so only the example's was compared",
            OpgraftWarning,
            stacklevel=3,
        )
    return [*([second] if second else []), *_working(example, "outside the traced range", probes)]


def export(
    module: nn.Module,
    example_inputs: Any,
    path: files.PathLike,
    *,
    dynamic_shapes: Any = None,
    precision: str = "fp32",
    verify: bool = True,
    tolerance: float | None = None,
) -> Export:
    """Export a module, in eval mode, to ONNX. The module is left as it was.

    Args:
        example_inputs: a tensor, a tuple of arguments, or a dict of them by name.
        dynamic_shapes: such as `{"x": {0: "batch"}}`. `torch.export.Dim` works in place of a name.
        precision: "fp32", or "fp16" with float32 inputs and outputs.
        verify: run the file in ONNX Runtime and compare it with the module, at a second shape too
            if any is dynamic. If they differ, nothing is written.
        tolerance: replaces the one that suits the precision.
    """
    check_precision(precision)
    check_tolerance(tolerance)
    files.check_writable(path)
    example = Example(module, example_inputs)
    dimensions = Dimensions(example.by_name, dynamic_shapes, example.tensors)
    with evaluating(module):
        try:
            expected = example.call(example.tensors)
        except OpgraftError:
            raise
        except Exception as error:
            raise ArgumentError(
                f"the module fails on the example inputs ({first_line(error)}); correct them"
            ) from error
        if not expected:
            raise ArgumentError(
                "the module returns no tensors; return a tensor, or a tuple or dict of them"
            )
        with _quiet_torch():
            program = _trace(example, dimensions)
            model = to_onnx(program, list(expected))
        dimensions.apply_names(model)
        trials = (
            [("example", example.tensors, expected), *_other_trials(example, dimensions, program)]
            if verify
            else []
        )

    inputs = tensors.input_specs(model)
    tensors.record_example_shapes(
        model, {s.name: t.shape for s, t in zip(inputs, example.tensors, strict=True)}
    )
    named = [
        checking.Trial(
            label, {s.name: to_numpy(t) for s, t in zip(inputs, given, strict=True)}, out
        )
        for label, given, out in trials or [("example", example.tensors, expected)]
    ]
    return finish_export(
        model,
        path,
        named,
        precision=precision,
        verify=verify,
        tolerance=tolerance,
        # On a GPU, torch itself rounds float32 convolutions.
        tf32=any(tensor.is_cuda for tensor in example.tensors),
    )
