"""Whether the inputs of a check have shown anything."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import Flow
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array
from opgraft.verification.cases import CheckInputs
from opgraft.verification.compare.comparison import Comparator, Trial
from opgraft.verification.compare.statistics import is_floating
from opgraft.verification.reports import Feed, Outputs
from opgraft.verification.runnable import Runnable

_NOT_FINITE = "all NaN or infinite"
_FEWEST_EQUAL_INTEGERS = 8  # a few labels or flags may well be equal
_MOST_NAN = 1 / 3


class Tally:
    """Tells whether the results that a value has had say anything about how it is computed."""

    def __init__(self, may_be_constant: bool = False, node: ir.Node | None = None) -> None:
        """The value is an output, or else one that must vary for `node` to have been used."""
        self._may_be_constant, self.node = may_be_constant, node
        self._is_condition = node is not None and node.op_type == "If"
        self._varies, self._finite, self._has_nan, self._floating = False, 0, False, False
        self._ranges: set[tuple[float, float]] = set()
        self.is_one_number = False

    def add(self, value: Any) -> None:
        if self._varies or value is None:
            return
        if isinstance(value, list):
            for item in value:
                self.add(item)
        elif isinstance(value, dict) or np.asarray(value).dtype.kind in "OU":
            self._varies = True
        elif np.size(value):
            self._add_numbers(np.asarray(value))

    def _add_numbers(self, value: Array) -> None:
        good = np.isfinite(value)
        finite = value if good.all() else value[good]
        self._floating, self._finite = is_floating(value), self._finite + finite.size
        if not finite.size or np.isnan(value).mean() > _MOST_NAN:
            self._has_nan = True
            return
        low, high = float(finite.min()), float(finite.max())
        self._ranges.add((low, high))
        self.is_one_number = value.size == 1
        # A network whose units are all dead gives every row its biases.
        same_rows = value.ndim > 1 and len(value) > 1 and (value[1:] == value[0]).all()
        self._varies = len(self._ranges) > 1 or (low < high and not same_rows)

    @property
    def has_only_nan(self) -> bool:
        return self._has_nan and not self._ranges

    @property
    def flaw(self) -> str | None:
        if self.has_only_nan:
            return "largely NaN" if self._finite else _NOT_FINITE
        if self._varies or self._may_be_constant:
            return None
        if not self._ranges:
            return "empty"
        ((low, high),) = self._ranges
        if not (self._floating or self._is_condition) and self._finite < _FEWEST_EQUAL_INTEGERS:
            return None
        return f"{low:g} throughout" if low == high else "the same"

    def gap(self, name: str) -> str:
        if not (node := self.node):
            return f"output {name!r} was {self.flaw} on every input tried, which proves nothing"
        if self._is_condition:
            return f"no input took one of the two branches of node {node.name!r} (If)"
        return f"no input exercised node {node.name!r} ({node.op_type}): its result was {self.flaw}"


class Coverage:
    """Keeps track of which outputs the expected results have put to use."""

    def __init__(self, comparator: Comparator | None) -> None:
        self._comparator = comparator
        self.tallies: dict[str, Tally] = {}
        self._emptiness: list[str | None] = []

    def add(self, expected: Outputs) -> None:
        selected = self._comparator.select(expected) if self._comparator else []
        if self._comparator and selected:
            self._emptiness.append(self._comparator.why_empty(expected))
        for name in expected.keys() - selected:
            self.tallies.setdefault(name, Tally()).add(expected[name])

    @property
    def why_empty(self) -> str | None:
        """What the comparator says, if every result was empty."""
        return self._emptiness[0] if self._emptiness and all(self._emptiness) else None

    def _is_useless(self, tally: Tally) -> bool:
        return tally.flaw == _NOT_FINITE

    @property
    def showed_nothing(self) -> bool:
        if self._emptiness:
            return self.why_empty is not None
        return bool(self.tallies) and all(map(self._is_useless, self.tallies.values()))

    def _gaps(self) -> list[str]:
        return [one.gap(name) for name, one in self.tallies.items() if one.has_only_nan]

    def warnings(self) -> list[str]:
        found = [f"{gap}; check it with other inputs" for gap in self._gaps()]
        return [*found, *filter(None, [self.why_empty])]

    def not_shown(self) -> list[str]:
        flaws = {name: tally.flaw for name, tally in self.tallies.items() if tally.flaw}
        return [f"whether output {n!r} follows the inputs: it was {flaws[n]}" for n in flaws]


class GraphCoverage(Coverage):
    """Runs the reference graph, and also keeps track of its branches and of our nodes in it."""

    def __init__(self, reference: Runnable, comparator: Comparator | None) -> None:
        super().__init__(comparator)
        self.reference, graph = reference, reference.graph.graph
        self._flow = Flow(reference.graph)
        varying = self._flow.downstream(v for v in graph.inputs if not v.is_initializer())
        self._outputs = {editing.name(value): value for value in graph.outputs}
        selected = comparator.select(self._outputs) if comparator else []
        self.tallies = {
            n: Tally(v not in varying) for n, v in self._outputs.items() if n not in selected
        }
        self._inner: dict[str, Tally] = {}
        for node in () if selected else graph:  # a detection has used them all
            value = node.inputs[0] if node.op_type == "If" else node.outputs[0]
            if (node.op_type == "If" or node.domain == nodes.DOMAIN) and value in varying:
                self._inner[editing.name(value)] = Tally(node=node)
        self._nan_on_given: set[str] = set()

    def _is_useless(self, tally: Tally) -> bool:
        return tally.flaw is not None and not tally.is_one_number

    def _unproven(self) -> dict[str, Tally]:
        return {name: tally for name, tally in (self.tallies | self._inner).items() if tally.flaw}

    def trial(self, label: str, feed: Feed) -> Trial:
        inner = [name for name, tally in self._inner.items() if tally.flaw]
        shown = [name for name in inner if name not in feed and name not in self._outputs]
        found = {**feed, **self.reference.run(feed, shown)}
        for name in inner:
            self._inner[name].add(found[name])
        self.add(expected := {name: found[name] for name in self._outputs})
        return Trial(label, feed, expected, origin=None)

    def further_trials(
        self,
        inputs: CheckInputs,
        *,
        fruitless_too: bool = False,
        evaluate: Callable[[Feed], Outputs] | None = None,
    ) -> Iterator[Trial]:
        """Try other values while something is unproven.

        Args:
            fruitless_too: yield those on which the reference stays constant, as a wrong one may.
            evaluate: gives the expected results in place of the reference.
        """
        if inputs.is_given:
            self._nan_on_given = {name for name, one in self.tallies.items() if one.has_only_nan}
        others = inputs.other_values()
        while (before := self._unproven()) and (other := next(others, None)):
            try:
                given = Trial(*other, evaluate(other[1])) if evaluate else None
            except Exception:  # generated inputs may not suit the user's code
                continue
            with contextlib.suppress(OpgraftError):
                own = self.trial(*other)
                still = self._unproven()
                # Such inputs may be far from real ones, so they judge only what needs them.
                judged = self._reached({n: one for n, one in before.items() if n not in still})
                judged = judged or (self._reached(before) if fruitless_too else [])
                trial = given or own
                if expected := {n: trial.expected[n] for n in judged if n in trial.expected}:
                    yield replace(trial, expected=expected, is_realistic=False)

    def _reached(self, tallies: Mapping[str, Tally]) -> list[str]:
        results = (value for one in tallies.values() if one.node for value in one.node.outputs)
        after = self._flow.downstream(results)
        return [name for name, value in self._outputs.items() if name in tallies or value in after]

    def _gaps(self) -> list[str]:
        unproven = self._unproven()
        return [unproven[name].gap(name) for name in sorted(unproven)] + [
            f"output {name!r} is NaN or infinite on the inputs given, so only generated ones count"
            for name in sorted(self._nan_on_given - unproven.keys())
        ]
