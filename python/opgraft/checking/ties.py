"""Judges the choices that a model makes, such as an ArgMax's, by the scores behind them.

The other side's choices are forced on a graph. If the graph's own scores call each a tie, the
outputs that follow from them are the ones to compare with, however the choices are used.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.checking import scales
from opgraft.checking.comparison import Outputs
from opgraft.checking.runnable import Feed, Runnable, main_values
from opgraft.graph import editing
from opgraft.graph.flow import RESHAPING_OPS, Flow
from opgraft.ops.arrays import Array

_RANKING = {"ArgMax", "ArgMin", "TopK"}
_COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_FLOAT32 = np.dtype(np.float32)


@dataclass
class Settlement:
    forced: dict[str, Array] = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)  # the graph's, under those choices
    ties: dict[str, int] = field(default_factory=dict)  # by output
    problems: dict[str, str] = field(default_factory=dict)  # by output


def _ranking_fault(node: ir.Node, picks: Array, scores: Array, tolerance: float) -> str | None:
    top_k = node.op_type == "TopK"
    axis = node.attributes.get_int("axis", -1 if top_k else 0)
    falling = node.op_type != "ArgMin" and node.attributes.get_int("largest") != 0
    picks = picks if picks.ndim == scores.ndim else np.expand_dims(picks, axis)
    picks, scores = np.moveaxis(picks, axis, -1), np.moveaxis(scores.astype(np.float64), axis, -1)
    if (np.diff(np.sort(picks), axis=-1) == 0).any():
        return "picks one index twice"
    ranks = -scores if falling else scores
    order = np.argsort(ranks)[..., : picks.shape[-1]] if top_k else ranks.argmin(-1, keepdims=True)
    if not node.attributes.get_int("sorted", 1):
        picks = np.take_along_axis(picks, np.take_along_axis(ranks, picks, -1).argsort(), -1)
    scale = scales.scale_of(scores)
    around = scales.centred(scores, scale.counts(scores))
    got, best, height = (
        np.take_along_axis(a, at, -1)
        for a, at in ((scores, picks), (scores, order), (around, order))
    )
    spread = scales.spread_of(scores.reshape(-1, scores.shape[-1]), scale)
    allowed = tolerance * (spread + np.abs(height))
    allowed += scales.rounding_share(_FLOAT32, scores.size, tolerance) * np.abs(best)
    near = np.isfinite(best) & (np.abs(got - best) <= allowed)
    wrong = ~(near | (got == best) | (picks == order))
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return (
        f"picks index {picks[at]}, which scores {got[at]:.6g}, where index {order[at]} scores "
        f"{best[at]:.6g} ({wrong.sum()} wrong)"
    )


def _comparing_fault(
    node: ir.Node, answers: Array, a: Array, b: Array, tolerance: float
) -> str | None:
    a, b = np.broadcast_arrays(a.astype(np.float64), b.astype(np.float64))
    test = {"Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less}
    rounding = scales.rounding_share(_FLOAT32, a.size, tolerance)
    allowed = 2 * tolerance * scales.scale_of(a - b).typical + rounding * np.abs(a)
    near = np.isfinite(a) & (np.abs(a - b) <= allowed)
    wrong = (answers != test.get(node.op_type, np.less_equal)(a, b)) & ~near
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"gives {answers[at]} for {a[at]:.6g} and {b[at]:.6g} ({wrong.sum()} wrong)"


def _choosing_nodes(graph: ir.Model, among: Collection[ir.Value]) -> dict[str, ir.Node]:
    return {
        editing.name(node.outputs[-1]): node
        for node in graph.graph
        if node.op_type in _RANKING | _COMPARING and not node.domain and node.outputs[-1] in among
        if (dtype := editing.inputs(node)[0].dtype) is not None and dtype.is_floating_point()
    }


def _read_from_outputs(graph: ir.Model, names: Collection[str], outputs: Outputs) -> dict[str, Any]:
    found = {}
    for output in graph.graph.outputs:
        value, node = output, output.producer()
        while node is not None and node.op_type in (*RESHAPING_OPS, "Cast"):
            value = editing.inputs(node)[0]
            node = value.producer()
        if value.name in names and output.name in outputs:
            found[editing.name(value)] = outputs[editing.name(output)]
    return found


def settle(
    graph: Runnable,
    feed: Feed,
    failed: Collection[str],
    theirs: Outputs,
    other: Runnable | None,
    tolerance: float,
) -> Settlement:
    """`theirs` are the other side's outputs, and `other` shows its inner values, if it can."""
    flow, values, settlement = Flow(graph.graph), main_values(graph.graph), Settlement()
    choosing = _choosing_nodes(graph.graph, flow.upstream(values[name] for name in failed))
    choices = _read_from_outputs(graph.graph, choosing, theirs)
    if other is not None and other.shows_cheaply:
        hidden = [n for n in main_values(other.graph) if n in choosing and n not in choices]
        choices |= other.values(feed, hidden) if hidden else {}
    if not choices:
        return settlement
    reads = {n: [editing.name(v) for v in editing.inputs(choosing[n])] for n in choices}
    own = graph.values(feed, [*choices, *(names[0] for names in reads.values())])
    for name, choice in choices.items():
        if choice.size == own[name].size:
            choice, node = choice.reshape(own[name].shape).astype(own[name].dtype), choosing[name]
            axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
            if node.op_type in _COMPARING or (
                ((choice >= 0) & (choice < own[reads[name][0]].shape[axis])).all()
            ):
                settlement.forced[name] = choice
    if all(np.array_equal(choice, own[name]) for name, choice in settlement.forced.items()):
        return Settlement()

    shown = {read for name in settlement.forced for read in reads[name]}
    settlement.outputs = found = graph.run_altered(feed, settlement.forced, shown)
    for name, choice in settlement.forced.items():
        node, given = choosing[name], [found[read] for read in reads[name]]
        with np.errstate(all="ignore"):
            fault = (
                _ranking_fault(node, choice, given[0], tolerance)
                if node.op_type in _RANKING
                else _comparing_fault(node, choice, given[0], given[1], tolerance)
            )
        reached = flow.downstream([values[name]])
        for output in (output for output in failed if values[output] in reached):
            if fault:
                settlement.problems.setdefault(output, f"node {node.name!r} {fault}")
            changed = int((choice != own[name]).sum())
            settlement.ties[output] = settlement.ties.get(output, 0) + changed
    return settlement
