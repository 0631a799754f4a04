"""The witness of a tied choice: the reference's own scores allow what the tested model chose.

The tested model's choices are forced on the reference. If its scores call each of them a tie, the
results that follow are the ones to compare with, however the choices are used.
"""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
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
from opgraft.verification.witnesses.dispute import Dispute, Evidence

_RANKING = {"ArgMax", "ArgMin", "TopK"}
_COMPARING = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_NMS = {"FixedNms", "NonMaxSuppression"}
_FLOAT32_ROUNDING = 2**-19
_TIE_BREAKS = 8


def _names(values: Collection[ir.Value]) -> list[str]:
    return list(map(editing.name, values))


def _choice(node: ir.Node) -> list[str]:
    """Name the results that hold a node's choice. TopK's first is only a copy of scores."""
    return _names(node.outputs[1:] if node.op_type == "TopK" else editing.outputs(node))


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
        names = {found.name for found in dispute.open}
        self._outputs = [v for v in reference.graph.graph.outputs if v.name in names]
        before = self._flow.upstream(self._outputs)
        self._nodes = [n for n in reference.graph.graph if any(v in before for v in n.outputs)]
        self._choosing = [
            node
            for node in self._nodes
            if node.op_type in (*_RANKING, *_COMPARING, *_NMS)
            and holds_floats(editing.inputs(node)[0])
        ]
        self._seen: dict[str, Any] = {}  # values of the tested model

    def _read_inner_choices(self, tested: Runnable) -> list[ir.Node]:
        known = main_values(tested.graph)
        wanted = {
            node: _choice(node) + _names(editing.inputs(node)[:2] if node.op_type in _NMS else [])
            for node in self._choosing
        }
        wanted = {node: names for node, names in wanted.items() if known.keys() >= set(names)}
        if wanted:
            self._seen = tested.values(self._feed, [n for names in wanted.values() for n in names])
        return list(wanted)

    def _read_output_choices(self) -> list[ir.Node]:
        """An engine or a module shows only the choices that are outputs too."""
        given = {}
        for output in self._reference.graph.graph.outputs:
            value, node = output, output.producer()
            while node is not None and node.op_type in (*RESHAPING_OPS, "Cast"):
                value = editing.inputs(node)[0]
                node = value.producer()
            if node in self._choosing and node.op_type not in _NMS and value.name in _choice(node):
                given[editing.name(value)] = self._dispute.actual.get(editing.name(output))
        for name, own in self._reference.values(self._feed, given).items() if given else ():
            if isinstance(choice := given[name], np.ndarray) and choice.size == own.size:
                self._seen[name] = choice.reshape(own.shape).astype(own.dtype)
        return [node for node in self._choosing if _choice(node)[0] in self._seen]

    def _nms_fault(self, node: ir.Node, given: list[Array]) -> str | None:
        """Move the boxes and scores towards the tested ones, within the tolerance, and rerun it."""
        names, (boxes, scores) = _names(editing.inputs(node)), given[:2]
        sides = np.abs(boxes[..., 2:] - boxes[..., :2]).max(axis=-1, keepdims=True)
        box_room = self._tolerance / 2 * sides + _FLOAT32_ROUNDING * np.abs(boxes)
        moved = dict(zip(names, given, strict=True))
        for name, room in zip(names, (box_room, _allowance(scores, self._tolerance)), strict=False):
            own = moved[name]
            if self._seen[name].shape != own.shape:
                return "reads another number of boxes"
            moved[name] = self._seen[name].clip(own - room, own + room).astype(own.dtype)
        again = self._reference.values(self._feed, _choice(node), moved)
        if all(np.array_equal(again[name], self._seen[name]) for name in again):
            return None
        return "keeps other boxes than the reference's scores and overlaps allow"

    def _fault(self, node: ir.Node, given: list[Array]) -> str | None:
        choice = self._seen[_choice(node)[0]]
        if not given[0].size:
            return None
        if node.op_type in _NMS:
            return self._nms_fault(node, given)
        if node.op_type in _RANKING:
            return _ranking_fault(node, choice, given[0], self._tolerance)
        return _comparing_fault(node, choice, given[0], given[1], self._tolerance)

    def follow_choices(self) -> Iterator[Evidence]:
        dispute, tested = self._dispute, self._dispute.tested
        seen = self._read_inner_choices(tested) if tested else self._read_output_choices()
        choices = {name: self._seen[name] for node in seen for name in _choice(node)}
        if not choices:
            return
        reads = {node: _names(editing.inputs(node)) for node in seen}
        shown = [*dispute.trial.expected, *(name for names in reads.values() for name in names)]
        found = self._reference.values(self._feed, shown, choices)
        spoilt: dict[ir.Value, ir.Value] = {}
        for node, names in reads.items():
            with np.errstate(all="ignore"):
                fault = self._fault(node, [found[name] for name in names])
            if fault:
                spoilt |= self._flow.downstream(node.outputs)
                for output in _names([value for value in self._outputs if value in spoilt]):
                    dispute.problems.setdefault(output, f"node {node.name!r} {fault}")
        if not spoilt:
            dispute.choices = choices
            yield Evidence(found, replaces=True)

    def follow_thresholds(self, tested: Runnable) -> Iterator[Evidence]:
        """Make our elementwise thresholds fall as the tested ones did, where values are near them.

        In low precision so many values are near one that room for them all would hide faults.
        """
        twins = {node.name: node for node in nodes.custom_nodes(tested.graph)}
        names = {
            node.name: _names([*editing.inputs(twins[node.name]), *twins[node.name].outputs])
            for node in self._nodes
            if node.name in twins and len(node.inputs) == len(node.outputs) == 1
        }
        if not names:
            return
        seen = tested.values(self._feed, [name for pair in names.values() for name in pair])
        model = serde.copy(self._reference.graph)
        for node in [node for node in model.graph if node.name in names]:
            x, y = (seen[name].astype(np.float64) for name in names[node.name])
            room = self._tolerance * (statistics.typical_size(x) + np.abs(np.nan_to_num(x)))
            operator, options = nodes.record_of(node).description, nodes.node_options(node)
            above, below = (
                calling.call(operator, [x + step], options)[0] for step in (room, -room)
            )
            _splice(model, node, x, y, np.where(np.abs(above - below) > 2.5 * room, room, 0))
        self._dispute.reference = following = self._reference.like(model)
        self._dispute.trial = replace(self._dispute.trial)  # without the first graph's noisy runs
        yield Evidence(following.run(self._feed), replaces=True)

    def shift_thresholds(self) -> Iterator[Evidence]:
        """A threshold inside one of our kernels is moved either way."""
        for amount in (self._tolerance / 4, -self._tolerance / 4):
            model = serde.copy(self._reference.graph)
            if not rewrites.shift_thresholds(model, amount, not self._dispute.limit.is_float32):
                return
            names, choices = self._dispute.trial.expected, self._dispute.choices
            yield Evidence(self._reference.like(model).values(self._feed, names, choices))

    def break_hidden_ties(self) -> Iterator[Evidence]:
        """Where a ranking cannot be seen, find the integers that change with its tied picks."""
        forced = self._dispute.choices
        hidden = [
            n for n in self._choosing if n.op_type in _RANKING and _choice(n)[0] not in forced
        ]
        integers = [v for v in self._outputs if v.dtype is not None and v.dtype.is_integer()]
        if not (hidden and integers):
            return
        pairs = {node: (editing.name(editing.inputs(node)[0]), _choice(node)[0]) for node in hidden}
        own = self._reference.values(self._feed, [n for two in pairs.values() for n in two], forced)
        rng = np.random.default_rng(0)
        for turn in range(_TIE_BREAKS):
            choices = dict(forced)
            for node, (scores, picks) in pairs.items():
                costs = _costs(node, own[scores])
                lean = np.linspace(0, 1, costs.shape[-1])
                lean = lean[::-1] if turn == 0 else lean if turn == 1 else rng.permutation(lean)
                spread = statistics.typical_spread(statistics.as_rows(costs))
                order = np.lexsort(
                    np.broadcast_arrays(lean, costs + lean * self._tolerance * spread)
                )
                order = order[..., : own[picks].size * costs.shape[-1] // max(costs.size, 1)]
                choices[picks] = np.moveaxis(order, -1, _axis(node)).reshape(own[picks].shape)
            yield Evidence(self._reference.values(self._feed, _names(integers), choices))


def _splice(model: ir.Model, node: ir.Node, x: Array, y: Array, room: Array) -> None:
    """Give the node the result `y` wherever its input is within `room` of `x`."""
    editor, (own_x,), (own_y,) = editing.Editor(model), editing.inputs(node), node.outputs
    dtype, added = (own_y.dtype or ir.DataType.FLOAT).numpy(), list[ir.Node]()

    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = ir.Value(name=editor.fresh("tie"))
        added.append(ir.node(op_type, inputs, attributes, outputs=[result]))
        return result

    their_x, their_y, near = (
        add("Constant", value=ir.Tensor(a.astype(dtype))) for a in (x, y, room)
    )
    uses = own_y.uses()
    result = add("Where", add("Less", add("Abs", add("Sub", own_x, their_x)), near), their_y, own_y)
    result.type = own_y.type
    model.graph.insert_after(node, added)
    for user, slot in uses:
        user.replace_input_with(slot, result)
    if own_y.is_graph_output():
        editing.take_over_output(own_y, result)


def tied_choice(dispute: Dispute) -> Iterator[Evidence]:
    if dispute.reference is None:
        return
    if dispute.tested and not dispute.limit.is_float32:
        with contextlib.suppress(OpgraftError):
            yield from _Ties(dispute, dispute.reference).follow_thresholds(dispute.tested)
    ties = _Ties(dispute, dispute.reference)
    with contextlib.suppress(
        OpgraftError
    ):  # choices that the reference cannot run with are no ties
        yield from ties.follow_choices()
    yield from ties.shift_thresholds()
    if dispute.tested is None:
        yield from ties.break_hidden_ties()
