"""Decides whether Triton may join several callers' requests into one batch."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opgraft.detection.inputs import input_source
from opgraft.detection.matching import comparator_for
from opgraft.engine.profiles import Profile
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.inputs.generated.shapes import default_shapes
from opgraft.inputs.generated.values import ATTEMPTS, make_inputs
from opgraft.inputs.samples import Samples
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base.arrays import Array
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.triton.served_model import ServedModel
from opgraft.verification.compare.comparison import TOLERANCES, Trial
from opgraft.verification.judge import Judge

DEFAULT_MAX_BATCH = 8

_LARGEST_BATCH = 2**31 - 1
_MOST_SIZES_TRIED = 4096
_DETECTOR_ROWS = 4
_LARGE_ROW = 1 << 20  # elements
_NO_BATCH_AXIS = "not every tensor has the batch axis first"

Arrays = Mapping[str, Array]
Shapes = Mapping[str, Shape]
Inputs = Sequence[str]  # the paths of photographs, for a detector


@dataclass(frozen=True)
class Batching:
    """The batches that a model allows."""

    limit: int  # the largest batch that its shapes allow, which may be 0
    why_limit: str
    risk: str  # why rows may depend on each other; empty once a run has shown that they do not
    default: int


def _may_be_batch_first(served: ServedModel) -> bool:
    """The inputs share their first axis, and every output's might be that one too."""
    shapes = [spec.shape or (0,) for spec in served.tensors]
    if served.value_inputs or not served.inputs or any(isinstance(s[0], int) for s in shapes):
        return False
    if (batch := shapes[0][0]) is None:
        return len(served.inputs) == 1
    leading = all(shape[0] == batch for shape in shapes[: len(served.inputs)])
    return leading and not any(batch in shape[1:] for shape in shapes)


def _with_rows(shapes: Shapes, rows: int) -> dict[str, Shape]:
    return {name: (rows, *shape[1:]) for name, shape in shapes.items()}


def _covered_batches(profiles: Sequence[Profile]) -> int:
    """The batcher may form any size from 1 up, so the profiles must cover them without a gap."""
    limit, ranges = 0, [profile.values() for profile in profiles]
    ends = [(max(r.min[0] for r in each), min(r.max[0] for r in each)) for each in ranges]
    for low, high in sorted(ends):
        if low <= limit + 1:
            limit = max(limit, high)
    return limit


def _limit(served: ServedModel) -> tuple[int, str]:
    limit, why = _LARGEST_BATCH, "Triton counts in 32 bits"
    if served.profiles:
        limit = _covered_batches(served.profiles)
        why = "its profiles end there" if limit else "its profiles do not cover a batch of 1"
    names = {spec.name: () for spec in served.inputs}
    for rows in range(1, min(limit, _MOST_SIZES_TRIED) + 1) if served.limits else ():
        if not served.limits.allows(_with_rows(names, rows)):
            return rows - 1, f"it was not exported for a batch of {rows}"
    return limit, why


def _equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _rows(arrays: Arrays, start: int, stop: int) -> dict[str, Array]:
    return {name: array[start:stop] for name, array in arrays.items()}


def _leak_between_rows(model: Model, first: Arrays, whole: Arrays, others: Sequence[Arrays]) -> str:
    """Replace every second row. No sum changes its order, so even the smallest leak shows."""
    constant = set(whole)
    for number, other in enumerate(others):
        kept, replaced = slice(number % 2, None, 2), slice(1 - number % 2, None, 2)
        feed = {name: array.copy() for name, array in other.items()}
        for name, array in feed.items():
            array[kept] = first[name][kept]
        for name, array in model.run(feed).items():
            if not _equal(array[kept], whole[name][kept]):
                if not _equal(model.run(first)[name], whole[name]):
                    return f"{name!r} varies from run to run, so its rows cannot be compared"
                return f"one row's inputs change another row of {name!r}"
            if not _equal(array[replaced], whole[name][replaced]):
                constant.discard(name)
    if constant:
        return f"{min(constant)!r} stayed the same for all generated inputs, which shows nothing"
    return ""


def _effect_of_batch(graph: ir.Model, model: Model, feed: Arrays, whole: Arrays, rows: int) -> str:
    """Compare the results for a whole batch with those for its parts."""
    # Both runs quantise alike, so the wide tolerances of 8-bit models would only hide faults.
    tolerance = min(TOLERANCES[precisions.precision(graph)], TOLERANCES["fp16"])
    comparator = comparator_for(graph)
    judge = Judge(graph, None if comparator else tolerance, comparator=comparator)
    for start, stop in itertools.pairwise(sorted({0, 1, rows // 2, rows})):
        part, expected = _rows(feed, start, stop), _rows(whole, start, stop)
        actual = model.run(part)
        for found in judge.compare(Trial("", part, expected), actual, judge.runnable):
            if not found.passed:
                return f"a row of {found.name!r} depends on the batch's size or its place in it"
    return ""


def _dependence(graph: ir.Model, model: Model, shapes: Shapes, limit: int, inputs: Inputs) -> str:
    """Say how the rows of a batch depend on each other, or return an empty string."""
    if inputs and not model.detections:
        raise ArgumentError("`inputs` is only for a detector's photographs; leave it out")
    given = Samples(inputs, model) if inputs else None
    record = model.detections
    if record and (images := input_source(model, graph.metadata_props, given)):
        # A detector takes seconds for each image. Its work, and so its rounding, depends on what
        # it finds in the whole batch, so only the comparison with a tolerance is possible.
        rows = min(limit, _DETECTOR_ROWS)
        shapes = _with_rows(shapes, rows)
        whole = model.run(feed := make_inputs(model.inputs, shapes, graph) | images.fill(shapes))
        if not whole[record.counts].any():
            return f"it finds nothing in the {images.label}; pass photographs as `inputs`"
        return _effect_of_batch(graph, model, feed, whole, rows)
    large = any(np.prod(shape[1:]) > _LARGE_ROW for shape in shapes.values())
    rows = min(limit, DEFAULT_MAX_BATCH // 2 if large else DEFAULT_MAX_BATCH)
    first, *others = (
        make_inputs(model.inputs, _with_rows(shapes, rows), graph, seed, attempt=attempt)
        for seed, attempt in enumerate([0, *range(ATTEMPTS)])
    )
    whole = model.run(first)
    if odd := [name for name, array in whole.items() if array.shape[:1] != (rows,)]:
        return f"{odd[0]!r} does not have one row for each row of the inputs"
    leak = _leak_between_rows(model, first, whole, others)
    return leak or _effect_of_batch(graph, model, first, whole, rows)


def _risk(served: ServedModel, limit: int, inputs: Inputs) -> str:
    try:
        graph, profile = served.graph(), served.profiles[0] if served.profiles else {}
        shapes = default_shapes(graph, {name: span.opt for name, span in profile.items()})
        if not all(shapes.values()):
            return "its ONNX model has a scalar input"
        with OrtModel(graph, "cpu") as model:
            return _dependence(graph, model, shapes, limit, inputs)
    except OpgraftError as error:
        if inputs:
            raise
        return f"no run could show that its rows are independent ({error})"


def find_batching(served: ServedModel, inputs: Inputs) -> Batching:
    """Look at a model's shapes and, if they allow batches, run it on the CPU."""
    if served.flat or not _may_be_batch_first(served):
        return Batching(0, _NO_BATCH_AXIS, _NO_BATCH_AXIS, 0)
    limit, why = _limit(served)
    risk = _risk(served, limit, inputs) if limit > 1 else "" if limit else why
    if risk and len({(spec.shape or (0,))[0] for spec in served.tensors}) > 1:
        return Batching(0, f"{_NO_BATCH_AXIS}: {risk}", risk, 0)
    usual = limit if served.profiles else min(limit, DEFAULT_MAX_BATCH)
    return Batching(limit, why, risk, 0 if risk else usual)
