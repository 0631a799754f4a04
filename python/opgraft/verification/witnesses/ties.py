"""The witness of a tied choice: the reference's own scores allow what the tested model chose.

The tested model's choices are forced on the reference. If its scores call each of them a tie, the
results that follow are the ones to compare with, however the choices are used.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import RESHAPING_OPS, Flow
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.passes import rewrites
from opgraft.operators.base import calling, nodes
from opgraft.operators.base.arrays import Array
from opgraft.verification.compare import statistics
from opgraft.verification.runnable import Runnable, holds_floats, main_values
from opgraft.verification.witnesses.dispute import Dispute
from opgraft.verification.witnesses.rounding import NMS_OPS

_RANKING = {"ArgMax", "ArgMin", "TopK"}
_COMPARING = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_FLOAT32_ROUNDING = 2**-19
_TIE_BREAKS = 8


def _names(values: Iterable[ir.Value]) -> list[str]:
    return list(map(editing.name, values))


def _reads(node: ir.Node) -> list[str]:
    return _names(editing.inputs(node))


def _choice(node: ir.Node) -> list[str]:
    """Name the results that hold a node's choice. TopK's first is only a copy of scores."""
    return _names(node.outputs[1:] if node.op_type == "TopK" else editing.outputs(node))


def _evidence(node: ir.Node) -> list[str]:
    """Name what must be seen of the tested model. For an NMS, that includes boxes and scores."""
    return _choice(node) + (_reads(node)[:2] if node.op_type in NMS_OPS else [])


def _axis(node: ir.Node) -> int:
    return node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)


def _costs(node: ir.Node, scores: Array) -> Array:
    """Return the scores along the last axis, signed so that the node picks the lowest."""
    prefers_large = node.op_type != "ArgMin" and node.attributes.get_int("largest") != 0
    return np.moveaxis(scores.astype(np.float64), _axis(node), -1) * (-1 if prefers_large else 1)


def _allowance(scores: Array, tolerance: float) -> Array:
    """How far each score may move. An offset that a whole row shares makes no ties."""
    spread = statistics.typical_spread(scores.reshape(-1, scores.shape[-1]))
    room = tolerance * (spread + np.abs(statistics.centred(scores)))
    return np.nan_to_num(room + _FLOAT32_ROUNDING * np.abs(scores), posinf=0)


def _ranking_fault(node: ir.Node, picks: Array, scores: Array, tolerance: float) -> str | None:
    picks = picks if picks.ndim == scores.ndim else np.expand_dims(picks, _axis(node))
    picks, costs = np.moveaxis(picks, _axis(node), -1), _costs(node, scores)
    if picks.shape[:-1] != costs.shape[:-1] or ((picks < 0) | (picks >= costs.shape[-1])).any():
        return "picks an index that does not exist"
    if (np.diff(np.sort(picks), axis=-1) == 0).any():
        return "picks one index twice"
    if not node.attributes.get_int("sorted", 1):
        picks = np.take_along_axis(picks, np.take_along_axis(costs, picks, -1).argsort(), -1)
    order = np.argsort(costs)[..., : picks.shape[-1]]
    got, best = (np.take_along_axis(costs, at, -1) for at in (picks, order))
    allowed = np.take_along_axis(_allowance(costs, tolerance), order, -1)
    wrong = ~((np.abs(got - best) <= allowed) | (got == best) | (picks == order))
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return (
        f"picks index {picks[at]}, whose score is {abs(got[at] - best[at]):.3g} away from that of "
        f"index {order[at]} ({wrong.sum()} wrong)"
    )


def _comparing_fault(
    node: ir.Node, answers: Array, a: Array, b: Array, tolerance: float
) -> str | None:
    a, b = np.broadcast_arrays(a.astype(np.float64), b.astype(np.float64))
    if answers.shape != a.shape:
        return "gives another shape"
    allowed = 2 * tolerance * statistics.typical_size(a - b) + _FLOAT32_ROUNDING * np.abs(a)
    near = np.isfinite(a) & (np.abs(a - b) <= allowed)
    if not (wrong := (answers != _COMPARING[node.op_type](a, b)) & ~near).any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"gives {answers[at]} for {a[at]:.6g} and {b[at]:.6g} ({wrong.sum()} wrong)"


class _Ties:
    """The nodes of the reference that choose, on the way to the outputs in dispute."""

    def __init__(self, dispute: Dispute, reference: Runnable) -> None:
        self._dispute, self._reference, self._feed = dispute, reference, dispute.trial.inputs
        self._tolerance, self._flow = dispute.limit.tolerance, Flow(reference.graph)
        graph, names = reference.graph.graph, {found.name for found in dispute.open}
        self._outputs = [value for value in graph.outputs if value.name in names]
        before = self._flow.upstream(self._outputs)
        self._nodes = [node for node in graph if any(value in before for value in node.outputs)]
        choosing = (n for n in self._nodes if n.op_type in (*_RANKING, *_COMPARING, *NMS_OPS))
        self._choosing = [node for node in choosing if holds_floats(editing.inputs(node)[0])]

    def _inner_choices(self, tested: Runnable) -> dict[str, Any]:
        known = main_values(tested.graph).keys()
        shown = (names for names in map(_evidence, self._choosing) if known >= set(names))
        return tested.values(self._feed, (name for names in shown for name in names))

    def _output_choices(self) -> dict[str, Any]:
        """An engine or a module shows only the choices that are outputs too."""
        given = {}
        for output in self._reference.graph.graph.outputs:
            value = output
            while (node := value.producer()) and node.op_type in (*RESHAPING_OPS, "Cast"):
                value = editing.inputs(node)[0]
            if node in self._choosing and value.name in _choice(node):
                given[editing.name(value)] = self._dispute.actual.get(editing.name(output))
        return {
            name: choice.reshape(own.shape).astype(own.dtype)
            for name, own in self._reference.values(self._feed, given).items()
            if isinstance(choice := given[name], np.ndarray) and choice.size == own.size
        }

    def _follow_steps(self, tested: Runnable, choices: dict[str, Any]) -> None:
        """Add the results of our elementwise thresholds, as tested where a value is near the step.

        In low precision so many values are near one that room for them all would hide faults.
        """
        twins = {n.name: _choice(n) for n in nodes.custom_nodes(tested.graph) if len(n.inputs) == 1}
        steps = [node for node in self._nodes if node.name in twins]
        seen = tested.values(self._feed, [twins[node.name][0] for node in steps])
        for node in steps:
            names = *_reads(node), *_choice(node)
            x, y = self._reference.values(self._feed, names, choices).values()
            room = self._tolerance * (statistics.typical_size(x) + np.abs(np.nan_to_num(x)))
            operator, options = nodes.record_of(node).description, nodes.node_options(node)
            either = [calling.call(operator, [x + step], options)[0] for step in (room, -room)]
            low, high = np.sort(either, axis=0)
            if (theirs := seen[twins[node.name][0]]).shape == y.shape:
                followed = np.where(high - low > 2.5 * room, theirs.clip(low, high), y)
                choices[names[1]] = followed.astype(y.dtype)

    def _nms_fault(self, node: ir.Node, seen: dict[str, Any], given: list[Array]) -> str | None:
        """Move the boxes and scores towards the tested ones, within the tolerance, and rerun it."""
        moved, (boxes, scores) = dict(zip(_reads(node), given, strict=True)), given[:2]
        sides = np.abs(boxes[..., 2:] - boxes[..., :2]).max(axis=-1, keepdims=True)
        box_room = self._tolerance / 2 * sides + _FLOAT32_ROUNDING * np.abs(boxes)
        rooms = box_room, _allowance(scores, self._tolerance)
        for name, own, room in zip(_reads(node), given, rooms, strict=False):
            if seen[name].shape != own.shape:
                return "reads another number of boxes"
            moved[name] = seen[name].clip(own - room, own + room).astype(own.dtype)
        again = self._reference.values(self._feed, _choice(node), moved)
        if all(np.array_equal(again[name], seen[name]) for name in again):
            return None
        return "keeps other boxes than the reference's scores and overlaps allow"

    def _fault(self, node: ir.Node, seen: dict[str, Any], given: list[Array]) -> str | None:
        choice = seen[_choice(node)[0]]
        if node.op_type in NMS_OPS:
            return self._nms_fault(node, seen, given)
        if node.op_type in _RANKING:
            return _ranking_fault(node, choice, given[0], self._tolerance)
        return _comparing_fault(node, choice, given[0], given[1], self._tolerance)

    def follow_choices(self) -> None:
        dispute, tested = self._dispute, self._dispute.tested
        seen = self._inner_choices(tested) if tested else self._output_choices()
        followed = [node for node in self._choosing if seen.keys() >= set(_evidence(node))]
        choices = {name: seen[name] for node in followed for name in _choice(node)}
        if tested and not dispute.limit.is_float32:
            self._follow_steps(tested, choices)
        if not choices:
            return
        shown = [*dispute.trial.expected, *(name for node in followed for name in _reads(node))]
        found = self._reference.values(self._feed, shown, choices)
        for node in followed:
            given = [found[name] for name in _reads(node)]
            if fault := given[0].size and self._fault(node, seen, given):
                spoilt = _names(self._flow.downstream(node.outputs).keys() & self._outputs)
                dispute.problems |= dict.fromkeys(spoilt, f"node {node.name!r} {fault}")
                return
        if dispute.hold_to(found, "tied choice"):
            dispute.choices = choices

    def shift_thresholds(self) -> None:
        """A threshold inside one of our kernels is moved either way."""
        dispute, rounds_inputs = self._dispute, not self._dispute.limit.is_float32
        for amount in (self._tolerance / 4, -self._tolerance / 4):
            model = serde.copy(self._reference.graph)
            if not (dispute.open and rewrites.shift_thresholds(model, amount, rounds_inputs)):
                return
            shifted, names = self._reference.like(model), dispute.trial.expected
            dispute.admit(shifted.values(self._feed, names, dispute.choices), "tied choice")

    def break_hidden_ties(self) -> None:
        """Where a ranking cannot be seen, find the integers that change with its tied picks."""
        forced, rng = self._dispute.choices, np.random.default_rng(0)
        rankings = (node for node in self._choosing if node.op_type in _RANKING)
        hidden = {n: (_reads(n)[0], _choice(n)[0]) for n in rankings if _choice(n)[0] not in forced}
        integers = _names(v for v in self._outputs if v.dtype and v.dtype.is_integer())
        if self._dispute.tested or not (hidden and integers):
            return
        own = self._reference.values(self._feed, sum(hidden.values(), ()), forced)
        for turn in range(_TIE_BREAKS):
            choices = dict(forced)
            for node, (scores, picks) in hidden.items():
                costs = _costs(node, own[scores])
                lean = np.linspace(0, 1, costs.shape[-1])
                lean = lean[::-1] if turn == 0 else lean if turn == 1 else rng.permutation(lean)
                room = self._tolerance * statistics.typical_spread(statistics.as_rows(costs))
                order = np.lexsort(np.broadcast_arrays(lean, costs + lean * room))
                order = order[..., : own[picks].size * costs.shape[-1] // max(costs.size, 1)]
                choices[picks] = np.moveaxis(order, -1, _axis(node)).reshape(own[picks].shape)
            outputs = self._reference.values(self._feed, integers, choices)
            self._dispute.admit(outputs, "tied choice")


def tied_choice(dispute: Dispute, reference: Runnable | None) -> None:
    dispute.accept_ties(choices_are_known=True)  # it needs no run
    if dispute.open and (ties := reference and _Ties(dispute, reference)):
        for step in (ties.follow_choices, ties.shift_thresholds, ties.break_hidden_ties):
            # Choices that the reference cannot run with are no ties.
            with contextlib.suppress(OpgraftError):
                if dispute.open:
                    step()
    dispute.accept_ties(bool(dispute.choices))
