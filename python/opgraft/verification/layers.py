"""Compares two graphs value by value, and finds the node at which they part."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import dataflow, precisions
from opgraft.operators.base.nodes import MODULE_KEY
from opgraft.verification.compare.comparison import TOLERANCES
from opgraft.verification.compare.statistics import blocks, is_floating
from opgraft.verification.reports import Feed, Layer, Progress
from opgraft.verification.runnable import Runnable, main_values

# The values held at once, on each side. The graphs run again for each such batch.
BATCH_ELEMENTS = 1 << 26

# What rounding alone adds at a node, as a share of the tolerance.
_NOISE = 1 / 100
_WORST = 1e3
# A score below minus this may be masked, and then does no harm as minus infinity. That only guides
# the search for the node at fault, and decides no check.
_MASKED = 9000
# The error of a quantised input is that of the layer which it was quantised for.
_NEVER_BLAMED = ("Constant", "DequantizeLinear")


@dataclass(frozen=True)
class Gap:
    error: float
    peak: float
    event: Literal["overflow", "underflow", "shape"] | None = None


def measure_gap(actual: Any, expected: Any) -> Gap:
    """The error is the root mean square of the difference, over that of the expected values."""
    if actual.shape != expected.shape:
        return Gap(1.0, 0.0, "shape")
    if not is_floating(expected) or not expected.size:
        return Gap(float(np.mean(actual != expected)) if expected.size else 0.0, 0.0)
    peak = max(float(expected.max()), -float(expected.min()))
    is_ordinary = peak < _MASKED  # then it is also finite
    wrong, right, lost, peak = 0.0, 0.0, 0.0, peak if is_ordinary else 0.0
    for _, pieces in blocks(actual.reshape(-1, 1), expected.reshape(-1, 1)):
        got, want = (piece.ravel().astype(np.float64) for piece in pieces)
        if not is_ordinary:
            peak = max(peak, np.abs(want).max(initial=0, where=np.isfinite(want)))
            counted = np.isfinite(want) & ~((want < -_MASKED) & (got < want / 2))
            got, want = got[counted], want[counted]
        apart = got - want
        off, size = float(np.einsum("i,i", apart, apart)), float(np.einsum("i,i", want, want))
        lost += float(np.square(want[got == 0]).sum()) if off > 1e-4 * size else 0
        wrong, right = wrong + off, right + size
    if not math.isfinite(wrong):
        return Gap(_WORST, float(peak), "overflow")
    error = min(math.sqrt(wrong / right), _WORST) if right else float(wrong > 0)
    tiny = lost > wrong / 2 and peak < np.finfo(np.float16).smallest_normal
    return Gap(error, float(peak), "underflow" if tiny else None)


def _batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    batch: list[str] = []
    held = 0
    for name, size in sizes.items():
        if batch and held + size > BATCH_ELEMENTS:
            yield batch
            batch, held = [], 0
        batch.append(name)
        held += size
    yield batch


def _measure(
    names: list[str], tested: Runnable, reference: Runnable, feed: Feed, progress: Progress | None
) -> dict[str, Gap]:
    gaps: dict[str, Gap] = {}
    for batch in _batches(reference.sizes(feed, names)) if names else ():
        if progress:
            progress("comparing layers", len(gaps), len(names))
        actual, expected = tested.values(feed, batch), reference.values(feed, batch)
        with np.errstate(all="ignore"):
            gaps |= {name: measure_gap(actual.pop(name), expected.pop(name)) for name in batch}
    return gaps


@dataclass(frozen=True)
class Trace:
    layers: list[Layer]
    # By node: how many times it multiplies the error, counting only what reaches a failed output.
    blame: dict[str, float]

    @property
    def culprit(self) -> Layer | None:
        worst = max(self.layers, key=lambda layer: self.blame[layer.node], default=None)
        return worst if worst and self.blame[worst.node] > 0 else None


def _maker(node: ir.Node, known: Collection[str], theirs: Mapping[str, ir.Value]) -> ir.Node:
    """Pass the blame from a Cast to the node before it, and to a node that the reference lacks."""
    for value in editing.inputs(node):
        earlier = value.producer()
        if earlier is None or value.name in known or earlier.op_type in _NEVER_BLAMED:
            continue
        twin = theirs.get(editing.name(node.outputs[0]))
        unchanged = twin is not None and getattr(twin.producer(), "op_type", None) == node.op_type
        if (node.op_type == "Cast" and not unchanged) or (unchanged and earlier.op_type != "Cast"):
            return earlier
    return node


def trace(
    graph: ir.Model,
    tested: Runnable,
    reference: Runnable,
    feed: Feed,
    failed: Collection[str],
    progress: Progress | None = None,
) -> Trace:
    """`graph` is the tested model as it is stored. With no `failed` outputs, all of them count."""
    theirs, runs = main_values(reference.graph), main_values(tested.graph)
    body = [node for node in graph.graph if node.op_type != "Constant"]
    names = [
        editing.name(value)
        for node in body
        for value in editing.outputs(node)
        if value.name in theirs and tested.can_show(runs[editing.name(value)])
        if reference.can_show(theirs[editing.name(value)])
    ]
    gaps = _measure(names, tested, reference, feed, progress)
    lowest = precisions.of_values(graph, dataflow.Flow(graph))

    known = set(gaps)
    error: dict[ir.Value, float] = {}
    inherited: dict[ir.Node, float] = {}
    for node in body:
        errors_read = (error.get(value, 0.0) for value in dataflow.reads(node))
        inherited[node] = max(errors_read, default=0.0)
        for value in editing.outputs(node):
            gap = gaps.get(editing.name(value))
            error[value] = gap.error if gap else inherited[node]
            # A float16 output is cast under its old name, and later nodes read what went in.
            inner = editing.inputs(node)[0] if node.op_type == "Cast" else None
            if gap and inner is not None and inner.name not in gaps:
                error[inner] = gap.error
                known.add(editing.name(inner))
    # An error matters as far as it survives on some way to an output.
    surviving = {
        value: _WORST for value in graph.graph.outputs if value.name in failed or not failed
    }
    layers, blame = [], dict[str, float]()
    for node in reversed(body):
        for value in editing.outputs(node):
            gap = gaps.get(editing.name(value))
            reach = min(surviving.get(value, 0.0), gap.error if gap else _WORST)
            for source in dataflow.reads(node):
                surviving[source] = max(surviving.get(source, 0.0), reach)
            if gap:
                maker = _maker(node, gaps if node.op_type == "Cast" else known, theirs)
                layer = Layer(
                    editing.name(maker),
                    maker.op_type,
                    maker.metadata_props.get(MODULE_KEY),
                    editing.name(value),
                    gap.error,
                    inherited[node],
                    gap.peak,
                    gap.event if inherited[node] < 0.5 else None,
                )
                layers.append(layer)
                times = reach / (inherited[node] + _NOISE * TOLERANCES[lowest[value]])
                # These round nothing. They only drop large values, beside which an error was small.
                times *= node.op_type not in ("Clip", "Relu") or gap.error > 10 * inherited[node]
                blame[layer.node] = max(blame.get(layer.node, 0.0), times)
    return Trace(layers[::-1], blame)
