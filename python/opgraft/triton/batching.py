"""Decides whether Triton may join several callers' requests into one batch."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opgraft.detection.matching import comparator_for
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.inputs.generated.shapes import default_shapes
from opgraft.inputs.generated.values import make_inputs
from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io.loading import Source
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base.arrays import Array
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.triton.layouts import Layout
from opgraft.verification.compare.tolerances import TOLERANCES
from opgraft.verification.judge import Judge, Trial

DEFAULT_MAX_BATCH = 8

_LARGEST_BATCH = 2**31 - 1
_MOST_SIZES_TRIED = 4096
_LARGE_ROW = 1 << 20  # elements
_KINDS_OF_INPUT = 4  # the attempts of `make_inputs`
_NO_BATCH_AXIS = "not every tensor has the batch axis first"

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Batching:
    """What a model allows."""

    limit: int  # the largest batch that its shapes allow, which may be 0
    why_limit: str
    doubt: str  # why rows may depend on each other; empty once a run has shown that they do not
    default: int

    def check(self, wanted: int) -> None:
        if not 0 <= wanted <= self.limit:
            raise ArgumentError(
                f"--max-batch-size may be at most {self.limit} for this model, because "
                f"{self.why_limit}"
            )


def _may_be_batch_first(layout: Layout) -> bool:
    """The inputs share their first axis, and every output's might be that one too."""
    shapes = [spec.shape or (0,) for spec in (*layout.inputs, *layout.outputs)]
    if layout.value_inputs or not layout.inputs or any(isinstance(s[0], int) for s in shapes):
        return False
    if (batch := shapes[0][0]) is None:
        return len(layout.inputs) == 1
    leading = all(shape[0] == batch for shape in shapes[: len(layout.inputs)])
    return leading and not any(batch in shape[1:] for shape in shapes)


def _with_rows(shapes: Mapping[str, Shape], rows: int) -> dict[str, Shape]:
    return {name: (rows, *shape[1:]) for name, shape in shapes.items()}


def _limit(layout: Layout) -> tuple[int, str]:
    limit, why = _LARGEST_BATCH, "Triton counts in 32 bits"
    if layout.batch_limit is not None:
        limit, why = layout.batch_limit, "its profiles end there"
        why = why if limit else "its profiles do not cover a batch of 1"
    names = {spec.name: () for spec in layout.inputs}
    for rows in range(1, min(limit, _MOST_SIZES_TRIED) + 1) if layout.limits else ():
        if not layout.limits.allows(_with_rows(names, rows)):
            return rows - 1, f"it was not exported for a batch of {rows}"
    return limit, why


def _equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _rows(arrays: Arrays, start: int, stop: int) -> dict[str, Array]:
    return {name: array[start:stop] for name, array in arrays.items()}


def _dependence(
    model: Model, source: Source, feeds: list[Arrays], rows: int, tolerance: float
) -> str:
    """Say how the rows depend on each other, or return an empty string."""
    first, *others = feeds
    whole = model.run(first)
    if odd := [name for name, array in whole.items() if array.shape[:1] != (rows,)]:
        return f"{odd[0]!r} does not have one row for each row of the inputs"

    # With the shapes unchanged no sum is reordered, so even the slightest leak shows.
    # A detector's counts and labels may well stay the same while its boxes move.
    unmoved = {model.detections.boxes} if model.detections else set(whole)
    for number, other in enumerate(others):
        kept, replaced = slice(number % 2, None, 2), slice(1 - number % 2, None, 2)
        feed = {name: array.copy() for name, array in other.items()}
        for name, array in feed.items():
            array[kept] = first[name][kept]
        for name, array in model.run(feed).items():
            if not _equal(array[kept], whole[name][kept]):
                if not _equal(model.run(first)[name], whole[name]):
                    return f"{name!r} varies from run to run, so no run can show its rows apart"
                return f"one row's inputs change another row of {name!r}"
            if not _equal(array[replaced], whole[name][replaced]):
                unmoved.discard(name)

    graph = editing.normalized(source.ir())
    comparator = comparator_for(graph)
    judge = Judge(graph, None if comparator else tolerance, comparator=comparator)
    for start, stop in itertools.pairwise(sorted({0, 1, rows // 2, rows})):
        part, expected = _rows(first, start, stop), _rows(whole, start, stop)
        actual = model.run(part)
        for found in judge.compare(Trial("", part, expected), actual, judge.runnable):
            if not found.passed:
                return f"a row of {found.name!r} depends on the batch's size or its place in it"
    if unmoved:
        return f"{min(unmoved)!r} stayed the same for all generated inputs, which shows nothing"
    return ""


def _rows_to_try(model: Model, shapes: Mapping[str, Shape]) -> int:
    if model.detections:  # it enlarges even a small image, and takes seconds for each
        return 2
    large = any(np.prod(shape[1:]) > _LARGE_ROW for shape in shapes.values())
    return DEFAULT_MAX_BATCH // 2 if large else DEFAULT_MAX_BATCH


def _doubt(layout: Layout, limit: int) -> str:
    try:
        source = layout.graph()
        shapes = default_shapes(source.model, layout.known_shapes)
        if not all(shapes.values()):
            return "its ONNX model has a scalar input"
        # Both runs quantise alike, so the wide tolerances of 8-bit models would only hide faults.
        tolerance = min(TOLERANCES[precisions.precision(source.model)], TOLERANCES["fp16"])
        with OrtModel(source, "cpu") as model:
            rows = min(limit, _rows_to_try(model, shapes))
            specs, shapes = tensors.input_specs(source.model), _with_rows(shapes, rows)
            feeds: list[Arrays] = [
                make_inputs(specs, shapes, source.model, seed, attempt=attempt)
                for seed, attempt in enumerate([0, *range(_KINDS_OF_INPUT)])
            ]
            return _dependence(model, source, feeds, rows, tolerance)
    except OpgraftError as error:
        cause = str(error).partition("; ")[0]
        return f"no run could show that its rows are independent ({cause})"


def examine(layout: Layout) -> Batching:
    """Look at a model's shapes and, if they allow batches, run it on the CPU."""
    if layout.flat or not _may_be_batch_first(layout):
        return Batching(0, _NO_BATCH_AXIS, _NO_BATCH_AXIS, 0)
    limit, why = _limit(layout)
    doubt = _doubt(layout, limit) if limit > 1 else "" if limit else why
    if doubt and len({(spec.shape or (0,))[0] for spec in (*layout.inputs, *layout.outputs)}) > 1:
        return Batching(0, f"{_NO_BATCH_AXIS}: {doubt}", doubt, 0)
    usual = min(limit, DEFAULT_MAX_BATCH) if layout.batch_limit is None else limit
    return Batching(limit, why, doubt, 0 if doubt else usual)
