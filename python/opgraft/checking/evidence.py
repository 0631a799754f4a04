"""Notices comparisons that prove nothing, and looks for inputs on which they would."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from opgraft.checking.comparison import Outputs, is_finite, is_floating
from opgraft.checking.runnable import Feed, Runnable
from opgraft.checking.trials import Trial
from opgraft.errors import OpgraftError
from opgraft.graph import editing, nodes
from opgraft.graph.flow import Flow

Feeds = Iterable[tuple[str, Feed]]

_ATTEMPTS = {1: "positive inputs", 2: "larger inputs", 3: "far larger inputs"}
# A few labels or flags may well be equal.
_FEWEST_EQUAL_INTEGERS = 16
_NOT_FINITE = "all NaN or infinite"


class _Tally:
    """What one value has been so far."""

    def __init__(self, may_be_constant: bool) -> None:
        self._proven, self._may_be_constant = False, may_be_constant
        self._finite, self._other, self._floating = 0, 0, False
        self._seen: set[Any] = set()

    def add(self, value: Any) -> None:
        if isinstance(value, list):
            for item in value:
                self.add(item)
        elif not isinstance(value, np.ndarray) or value.dtype == object:
            self._proven |= value is not None
        elif value.size:
            self._floating = is_floating(value)
            good = np.isfinite(value)
            finite = value if good.all() else value[good]
            self._finite, self._other = (
                self._finite + finite.size,
                self._other + int(np.isnan(value).sum()),
            )
            self._other += 0 if finite.size else 1
            if finite.size:
                self._seen |= {float(finite.min()), float(finite.max())}
                self._proven |= len(self._seen) > 1 and 2 * np.isnan(value).mean() < 1.5

    @property
    def flaw(self) -> str | None:
        if self._proven:
            return None
        if self._other > 3 * self._finite:
            return "mostly NaN" if self._finite else _NOT_FINITE
        if self._may_be_constant:
            return None
        if not self._finite:
            return "empty"
        few = (
            self._finite == 1 and self._seen != {0}
            if self._floating
            else self._finite < _FEWEST_EQUAL_INTEGERS
        )
        return None if few or len(self._seen) > 1 else f"{min(self._seen):g} throughout"


class Evidence:
    """Runs the reference, and keeps track of which outputs and nodes its runs have put to use."""

    def __init__(self, reference: Runnable) -> None:
        self._reference, graph = reference, reference.graph.graph
        self._flow = Flow(reference.graph)
        varying = self._flow.downstream(v for v in graph.inputs if not v.is_initializer())
        self._outputs = {editing.name(value): value for value in graph.outputs}
        self._ours = {editing.name(n.outputs[0]): n for n in graph if n.domain == nodes.DOMAIN}
        watched = self._outputs | {name: node.outputs[0] for name, node in self._ours.items()}
        self._tallies = {name: _Tally(value not in varying) for name, value in watched.items()}

    def _unproven(self) -> list[str]:
        return [name for name, tally in self._tallies.items() if tally.flaw]

    def run(self, feed: Feed) -> dict[str, Any]:
        unproven = self._unproven()
        found = self._reference.run(feed, [name for name in unproven if name not in self._outputs])
        for name, tally in self._tallies.items():
            if name in found:
                tally.add(found[name])
        return {name: found[name] for name in self._outputs}

    def further_trials(
        self,
        make_up: Callable[[int], Feeds],
        evaluate: Callable[[Feed], Outputs] | None = None,
        fruitless_too: bool = False,
    ) -> Iterator[Trial]:
        """Try other inputs while something is unproven. `evaluate` replaces the reference.

        `fruitless_too`: yield those on which the reference stays constant, which may be its fault.
        """
        for attempt, label in _ATTEMPTS.items():
            trials, before = [], set(self._unproven())
            # Inputs that were made up may not suit the model.
            with contextlib.suppress(OpgraftError):
                for _, feed in make_up(attempt) if before else ():
                    outputs = self._tried(feed, evaluate)
                    # Such inputs may be far from real ones, so they judge only what needs them.
                    if not (judged := self._reached(before - set(self._unproven()))):
                        still = self._reached(before) if fruitless_too else []
                        judged = [name for name in still if is_finite(outputs.get(name))]
                    if expected := {name: outputs[name] for name in judged if name in outputs}:
                        trials.append(Trial(label, feed, expected))
            yield from trials

    def _tried(self, feed: Feed, evaluate: Callable[[Feed], Outputs] | None) -> Outputs:
        if evaluate is None:
            return self.run(feed)
        try:
            expected = evaluate(feed)
        except Exception as error:
            raise OpgraftError(str(error)) from error
        self.run(feed)
        return expected

    def _reached(self, proven: set[str]) -> list[str]:
        after = self._flow.downstream(self._ours[n].outputs[0] for n in proven & self._ours.keys())
        return [name for name, value in self._outputs.items() if name in proven or value in after]

    @property
    def nothing_is_finite(self) -> bool:
        flaws = [self._tallies[name].flaw for name in self._outputs]
        return bool(flaws) and all(flaw == _NOT_FINITE for flaw in flaws)

    def gaps(self) -> list[str]:
        def gap(name: str) -> str:
            flaw = self._tallies[name].flaw
            if name in self._ours:
                node = self._ours[name]
                return (
                    f"no input exercised node {node.name!r} ({node.op_type}): its result was {flaw}"
                )
            return f"output {name!r} was {flaw} on every input tried, which proves nothing"

        return [f"{gap(name)}; check it with real inputs" for name in self._unproven()]
