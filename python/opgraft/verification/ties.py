"""Judges the choices that a model makes, such as an ArgMax's, by the scores behind them.

The other side's choices are forced on a graph. If the graph's own scores call each a tie, the
outputs that follow from them are the ones to compare with, however the choices are used.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import RESHAPING_OPS, Flow
from opgraft.operators.base.arrays import Array
from opgraft.verification.choices import axis_of, comparing_fault, leaning_picks, ranking_fault
from opgraft.verification.comparison import Outputs
from opgraft.verification.runnable import Feed, Runnable, main_values

_RANKING = {"ArgMax", "ArgMin", "TopK"}
_COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_LEANINGS = 8


@dataclass
class Settlement:
    forced: dict[str, Array] = field(default_factory=dict)
    outputs: Outputs = field(default_factory=dict)  # the graph's, under those choices
    ties: dict[str, int] = field(default_factory=dict)  # by output
    problems: dict[str, str] = field(default_factory=dict)  # by output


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
            axis = axis_of(node)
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
                ranking_fault(node, choice, given[0], tolerance)
                if node.op_type in _RANKING
                else comparing_fault(node, choice, given[0], given[1], tolerance)
            )
        reached = flow.downstream([values[name]])
        for output in (output for output in failed if values[output] in reached):
            if fault:
                settlement.problems.setdefault(output, f"node {node.name!r} {fault}")
            changed = int((choice != own[name]).sum())
            settlement.ties[output] = settlement.ties.get(output, 0) + changed
    return settlement


def open_elements(
    graph: Runnable, feed: Feed, name: str, settled: Feed, tolerance: float
) -> Array | None:
    """Mark the elements of an output that change when ties are broken otherwise.

    This is for a side whose choices cannot be seen, and are not outputs as they are.
    """
    among = Flow(graph.graph).upstream([main_values(graph.graph)[name]])
    hidden = {
        choice: (node, editing.name(editing.inputs(node)[0]))
        for choice, node in _choosing_nodes(graph.graph, among).items()
        if node.op_type in _RANKING and choice not in settled
    }
    if not hidden:
        return None
    own = graph.run_altered(feed, settled, [*hidden, *(scores for _, scores in hidden.values())])
    rng, changes = np.random.default_rng(0), np.zeros(np.shape(own[name]), bool)
    for turn in range(_LEANINGS):
        forced = dict(settled)
        for choice, (node, scores) in hidden.items():
            axis = axis_of(node)
            lean = np.linspace(0, 1, own[scores].shape[axis])
            lean = lean[::-1] if turn == 0 else lean if turn == 1 else rng.permutation(lean)
            forced[choice] = leaning_picks(node, own[scores], own[choice], tolerance, lean)
        if np.shape(other := graph.run_altered(feed, forced)[name]) == changes.shape:
            changes |= other != own[name]
    return changes
