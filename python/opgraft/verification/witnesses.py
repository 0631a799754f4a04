"""Evidence that a difference beyond the tolerance is no fault.

A witness runs the reference in another way, and hands the results to the dispute: in float64, with
the tested model's tied choices, or with noise of the size of the rounding.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, RESHAPING_OPS, Flow
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.passes import rewrites
from opgraft.operators.base import calling, nodes
from opgraft.operators.base.arrays import Array
from opgraft.verification.compare import statistics
from opgraft.verification.compare.comparison import Dispute
from opgraft.verification.reports import Outputs
from opgraft.verification.runnable import ModelCopy, Runnable, holds_floats, main_values

# A module's results that are off by more allowances are not worth copying it to float64.
_MOST_FROM_ROUNDING = 10

# Noise is uniform up to this power of two of each value: one unit in the last place. float32 gets a
# few, since each runtime adds in its own order. INT8's is one step of a typical weight.
_NOISE = {"fp32": -20, "tf32": -10, "fp16": -10, "bf16": -7, "int8": -6, "fp8": -3}
_INT8_STEPS = 127
_NMS_OPS = ("FixedNms", "NonMaxSuppression")
_KEPT_BYTES = 1 << 24

_RANKING = {"ArgMax", "ArgMin", "TopK"}
_COMPARING = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_FLOAT32_ROUNDING = 2**-19
_TIE_BREAKS = 8


def _float64_run(dispute: Dispute) -> None:
    """The tested model may be nearer to the true results than the float32 reference is."""
    trial, worst = dispute.trial, max(one.share for one in dispute.open)
    if dispute.limit.precision != "fp32" or math.isinf(worst):
        return
    if dispute.reference:
        dispute.hold_to(dispute.reference.in_float64().run(trial.inputs), "float64 run")
    elif trial.exact and worst <= _MOST_FROM_ROUNDING:
        dispute.hold_to({**trial.expected, **trial.exact()}, "float64 run")


def _add_noise(copy: ModelCopy, tested: ir.Model, precision: str) -> bool:
    """Make the layers read and write noisy values, and say whether there are any.

    Only layers get noise. Where a lighter node loses digits, it must be kept in float32.
    """
    seeds = itertools.count(1.0)

    def disturb(node: ir.Node, slot: int, size: float, of_range: bool = False) -> None:
        if (value := node.inputs[slot]) is not None and value.dtype == ir.DataType.FLOAT:
            add = partial(copy.add, before=node)
            noise = add("RandomUniformLike", value, low=-size, high=size, seed=next(seeds))
            scale = add("ReduceMax", add("Abs", value), keepdims=0) if of_range else value
            node.replace_input_with(slot, add("Add", value, add("Mul", noise, scale)))

    size, is_int8 = 2.0 ** _NOISE[precision], precision == "int8"
    layers = [node for node in copy.graph if node.op_type in HEAVY_OPS]
    rounding = [node for node in tested.graph if is_int8 and node.op_type == "DequantizeLinear"]
    quantised = {user.name for node in rounding for user in node.outputs[0].consumers()}
    layers = [node for node in layers if node.name in quantised] or layers
    for node, slot in [use for layer in layers if not is_int8 for use in layer.outputs[0].uses()]:
        if node.graph is copy.graph and node.op_type not in (*HEAVY_OPS, "Shape"):
            disturb(node, slot, size)
    for node in layers:
        disturb(node, 0, 1 / _INT8_STEPS if is_int8 else size, is_int8)
        disturb(node, min(1, len(node.inputs) - 1), size)
    # Equal scores are a tie in any precision.
    for node, slot in itertools.product([n for n in copy.graph if n.op_type in _NMS_OPS], (0, 1)):
        disturb(node, slot, 2.0 ** _NOISE["fp32"])
    return next(seeds) > 1


def _noisy_runs(dispute: Dispute, reference: Runnable, precision: str) -> Iterator[Outputs]:
    """Each dispute has a session of its own, whose noise then depends on no earlier run."""
    if _add_noise(copy := ModelCopy(reference.graph, dispute.choices), dispute.model, precision):
        runnable = reference.like(copy.model)
        while True:
            yield runnable.run({**dispute.trial.inputs, **dispute.choices})


def _unstable_value(dispute: Dispute) -> None:
    """A trained network has a few results, such as an unsure box, that any rounding moves far."""
    if dispute.reference is None:
        return
    # A repair tries many graphs on one trial. INT8's noise depends on the layers that each has.
    precision = dispute.limit.precision
    reusable = not dispute.choices and precision != "int8"
    kept = dispute.trial.noisy_runs.setdefault(precision, []) if reusable else []
    new = itertools.islice(_noisy_runs(dispute, dispute.reference, precision), len(kept), None)
    runs = itertools.chain(list(kept), new)
    for number in itertools.count():
        is_needed = dispute.open and dispute.comparison.needs_noise(number)
        if not is_needed or (outputs := next(runs, None)) is None:
            return
        size = sum(getattr(value, "nbytes", 0) for value in outputs.values())
        if number == len(kept) and size * (number + 1) < _KEPT_BYTES:
            kept.append(outputs)
        dispute.admit(outputs, "unstable value")


def _reads(node: ir.Node) -> list[str]:
    return [editing.name(value) for value in editing.inputs(node)]


def _choice(node: ir.Node) -> list[str]:
    """Name the results that hold a node's choice. TopK's first is only a copy of scores."""
    results = node.outputs[1:] if node.op_type == "TopK" else editing.outputs(node)
    return [editing.name(value) for value in results]


def _evidence(node: ir.Node) -> list[str]:
    """Name what must be seen of the tested model. For an NMS, that includes boxes and scores."""
    return _choice(node) + (_reads(node)[:2] if node.op_type in _NMS_OPS else [])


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


def _ranking_fault(node: ir.Node, picks: Array, read: list[Array], tolerance: float) -> str | None:
    costs = _costs(node, read[0])
    picks = np.moveaxis(picks, _axis(node), -1) if picks.ndim == costs.ndim else picks[..., None]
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


def _comparing_fault(node: ir.Node, got: Array, read: list[Array], tolerance: float) -> str | None:
    a, b = np.broadcast_arrays(*(side.astype(np.float64) for side in read))
    if got.shape != a.shape:
        return "gives another shape"
    allowed = 2 * tolerance * statistics.typical_size(a - b) + _FLOAT32_ROUNDING * np.abs(a)
    near = np.isfinite(a) & (np.abs(a - b) <= allowed)
    if not (wrong := (got != _COMPARING[node.op_type](a, b)) & ~near).any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"gives {got[at]} for {a[at]:.6g} and {b[at]:.6g} ({wrong.sum()} wrong)"


class _Ties:
    """The nodes of the reference that choose, on the way to the outputs in dispute.

    The tested model's choices are forced on the reference. If its scores call each of them a tie,
    the results that follow are the ones to compare with, however the choices are used.
    """

    def __init__(self, dispute: Dispute, reference: Runnable) -> None:
        self._dispute, self._reference, self._feed = dispute, reference, dispute.trial.inputs
        self._tolerance, self._flow = dispute.limit.tolerance, Flow(reference.graph)
        graph, names = reference.graph.graph, {found.name for found in dispute.open}
        self._outputs = [value for value in graph.outputs if value.name in names]
        before = self._flow.upstream(self._outputs)
        self._nodes = [node for node in graph if any(value in before for value in node.outputs)]
        choosing = (n for n in self._nodes if n.op_type in (*_RANKING, *_COMPARING, *_NMS_OPS))
        self._choosing = [node for node in choosing if holds_floats(editing.inputs(node)[0])]

    def _visible_choices(self) -> dict[str, Any]:
        """An engine or a module shows only the choices that are outputs too."""
        if tested := self._dispute.tested:
            known = main_values(tested.graph).keys()
            shown = (names for names in map(_evidence, self._choosing) if known >= set(names))
            return tested.values(self._feed, itertools.chain.from_iterable(shown))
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
        if node.op_type in _NMS_OPS:
            return self._nms_fault(node, seen, given)
        find = _ranking_fault if node.op_type in _RANKING else _comparing_fault
        return find(node, seen[_choice(node)[0]], given, self._tolerance)

    def follow_choices(self) -> None:
        dispute, tested = self._dispute, self._dispute.tested
        seen = self._visible_choices()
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
                for output in self._flow.downstream(node.outputs).keys() & self._outputs:
                    dispute.problems[editing.name(output)] = f"node {node.name!r} {fault}"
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
        integers = [editing.name(v) for v in self._outputs if v.dtype and v.dtype.is_integer()]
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


def _tied_choice(dispute: Dispute) -> None:
    dispute.accept_ties(choices_are_known=True)  # it needs no run
    if dispute.open and dispute.reference:
        ties = _Ties(dispute, dispute.reference)
        for step in (ties.follow_choices, ties.shift_thresholds, ties.break_hidden_ties):
            # Choices that the reference cannot run with are no ties.
            with contextlib.suppress(OpgraftError):
                if dispute.open:
                    step()
    dispute.accept_ties(bool(dispute.choices))


WITNESSES = _float64_run, _tied_choice, _unstable_value
