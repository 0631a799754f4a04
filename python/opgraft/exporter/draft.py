"""Traces a module, and finds the inputs to check it on and the sizes at which it holds."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir
from torch import Tensor, nn

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.exporter import errors
from opgraft.exporter.custom_ops.user_operators import UserOperators
from opgraft.exporter.dynamic_shapes.dimensions import Dimensions, Sizes
from opgraft.exporter.dynamic_shapes.search import is_relation
from opgraft.exporter.module.example import Example
from opgraft.exporter.module.isolation import Snapshot
from opgraft.exporter.module.reference import Reference
from opgraft.exporter.size_check import Progress, SizeCheck, resized
from opgraft.exporter.tracing.trace import Traced, Tracer
from opgraft.onnx_model.metadata import size_limits
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.verification.judge import Judge, Trial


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

    def reference(self, state: Snapshot, operators: UserOperators) -> Reference: ...

    def draft(
        self, reference: Reference, tracer: Tracer, make_judge: MakeJudge, progress: Progress | None
    ) -> Draft: ...


def _larger_examples(
    example: Example, dimensions: Dimensions, reference: Reference
) -> Iterator[list[Tensor]]:
    """Traced at size 1, an axis is easily taken for one that broadcasts."""
    sizes = dimensions.sizes(example.tensors)
    grown = {name: max(size, 2) for name, size in sizes.items()}
    summed = dict(grown)
    # The largest size may be a sum, as a mask's length is of the old and the new tokens.
    total = max(sizes, key=sizes.__getitem__, default="")
    for first, second in itertools.combinations(sizes.keys() - {total}, 2):
        if sizes[total] == sizes[first] + sizes[second]:
            summed[total] = max(summed[total], grown[first] + grown[second])
    for candidate in [summed, grown][: (grown != sizes) + (summed != grown)]:
        for inputs in resized(example.tensors, dimensions.shapes(candidate)):
            try:
                reference.trial("example", inputs)
            except Exception:
                continue
            yield inputs
            return


def user_checks(
    example: Example, dimensions: Dimensions, reference: Reference, check_inputs: Any
) -> Iterator[tuple[Trial, Sizes]]:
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
            trial = reference.trial(label, given)
        except Exception as error:
            raise ArgumentError(
                f"the module fails on {label}{errors.place_of(error)} "
                f"({errors.first_line(error)}); correct it"
            ) from error
        yield trial, sizes


class ModuleRecipe:
    """Traces any module, and compares the result with that module."""

    def __init__(self, module: nn.Module, inputs: Any, dynamic_shapes: Any, checks: Any) -> None:
        self.example = Example(module, inputs)
        self.dimensions = Dimensions(self.example, dynamic_shapes)
        self.metadata: dict[str, str] = {}  # for the graph, before it is first compared
        self._checks = checks

    def reference(self, state: Snapshot, operators: UserOperators) -> Reference:
        return operators.reference(self.example, state)

    def draft(
        self, reference: Reference, tracer: Tracer, make_judge: MakeJudge, progress: Progress | None
    ) -> Draft:
        example, dimensions = self.example, self.dimensions
        own = dimensions.sizes(example.tensors)
        checks = [
            (reference.example, own),
            *user_checks(example, dimensions, reference, self._checks),
        ]
        trials = [trial for trial, _ in checks]

        def attempt(inputs: Sequence[Tensor]) -> tuple[Traced, Judge | None, bool]:
            traced = tracer.trace(inputs)
            traced.model.metadata_props.update(self.metadata)
            if judge := make_judge(traced.model) if dimensions.dynamic_axes else None:
                return traced, judge, not judge.fault(reference.example)
            return traced, None, all(size_limits.holds(term, own) for term in traced.conditions)

        right = False
        # Which axes Dim.AUTO leaves fixed depends on the sizes, so those are traced as they are.
        if not any(dynamic.optional for dynamic in dimensions.dynamic_axes):
            for inputs in _larger_examples(example, dimensions, reference):
                with contextlib.suppress(OpgraftError):
                    traced, judge, right = attempt(inputs)
        if not right:
            traced, judge, right = attempt(example.tensors)
        if not (judge and right):
            known = [*dimensions.declared, *filter(is_relation, traced.conditions)]
            return Draft(
                traced.model, trials, Limits(dimensions.axes(), tuple(dict.fromkeys(known)))
            )
        check = SizeCheck(example, dimensions, reference, tracer, traced, judge, progress)
        limits = check.run(checks)
        return Draft(traced.model, [trials[0], *check.trials, *trials[1:]], limits, check.notes)
