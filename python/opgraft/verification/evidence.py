"""Notices comparisons that prove nothing, and looks for inputs on which they would."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import Flow
from opgraft.operators.base import nodes
from opgraft.verification import variations
from opgraft.verification.comparison import Outputs
from opgraft.verification.runnable import Feed, Runnable
from opgraft.verification.standards import detections_of
from opgraft.verification.tallies import NOT_FINITE, Tally
from opgraft.verification.trials import Trial
from opgraft.verification.variations import Feeds

Evaluate = Callable[[Feed], Outputs]


def _watched(node: ir.Node) -> ir.Value | None:
    """Return the value that must vary for the node to have been put to use."""
    if node.domain == nodes.DOMAIN:
        return node.outputs[0]
    return node.inputs[0] if node.op_type == "If" else None


class Evidence:
    """Runs the reference, and keeps track of which outputs and nodes its runs have put to use."""

    def __init__(self, reference: Runnable) -> None:
        self._reference, graph = reference, reference.graph.graph
        self._flow = Flow(reference.graph)
        varying = self._flow.downstream(v for v in graph.inputs if not v.is_initializer())
        self._outputs = {editing.name(value): value for value in graph.outputs}
        self._tallies = {n: Tally(v not in varying) for n, v in self._outputs.items()}
        self._nodes: dict[str, ir.Node] = {}
        # A detection has been through every node, and no input that is made up gives one.
        self._detections, self._detected = detections_of(reference.graph), False
        for name in self._detections.outputs if self._detections else ():
            del self._tallies[name]
        for node in () if self._detections else graph:
            if (value := _watched(node)) in varying:
                self._nodes[editing.name(value)] = node
                self._tallies[editing.name(value)] = Tally(must_vary=node.op_type == "If")
        self._first: Feed = {}
        self._spoilt: dict[str, str] = {}

    def _unproven(self) -> list[str]:
        return [name for name, tally in self._tallies.items() if tally.flaw]

    def _output_flaws(self) -> dict[str, str | None]:
        return {n: self._tallies[n].flaw if n in self._tallies else None for n in self._outputs}

    def run(self, feed: Feed) -> dict[str, Any]:
        self._first = self._first or feed
        inner = [name for name in self._unproven() if name not in self._outputs]
        found = {**feed, **self._reference.run(feed, [name for name in inner if name not in feed])}
        for name in (*self._tallies.keys() & self._outputs, *inner):
            self._tallies[name].add(found[name])
        if self._detections:
            self._detected |= bool(found[self._detections.counts].any())
        return {name: found[name] for name in self._outputs}

    def further_trials(
        self,
        make_up: Callable[[int], Feeds],
        *,
        given: bool,
        evaluate: Evaluate | None = None,
        fruitless_too: bool = False,
        allowed: Callable[[Feed], bool] = lambda _: True,
    ) -> Iterator[Trial]:
        """Try other inputs while something is unproven.

        Args:
            given: the inputs so far were the user's.
            evaluate: replaces the reference.
            fruitless_too: yield those on which the reference stays constant, as a wrong one may.
            allowed: whether inputs lie within the ranges that the user gave.
        """
        flaws = {name: flaw or "" for name, flaw in self._output_flaws().items()}
        self._spoilt |= {name: flaw for name, flaw in flaws.items() if given and "NaN" in flaw}
        others = (other for other in variations.others(self._first, make_up) if allowed(other[1]))
        while (before := set(self._unproven())) and (other := next(others, None)):
            trial = None
            # Inputs that were made up may not suit the model.
            with contextlib.suppress(OpgraftError):
                outputs = self._tried(other[1], evaluate)
                # Such inputs may be far from real ones, so they judge only what needs them.
                if not (judged := self._reached(before - set(self._unproven()))):
                    judged = self._reached(before) if fruitless_too else []
                trial = Trial(*other, {name: outputs[name] for name in judged if name in outputs})
            if trial and trial.expected:
                yield trial

    def _tried(self, feed: Feed, evaluate: Evaluate | None) -> Outputs:
        if evaluate is None:
            return self.run(feed)
        try:
            expected = evaluate(feed)
        except Exception as error:
            raise OpgraftError(str(error)) from error
        self.run(feed)
        return expected

    def _reached(self, names: set[str]) -> list[str]:
        results = (value for n in names & self._nodes.keys() for value in self._nodes[n].outputs)
        after = self._flow.downstream(results)
        return [name for name, value in self._outputs.items() if name in names or value in after]

    @property
    def nothing_is_finite(self) -> bool:
        flaws = self._output_flaws().values()
        return bool(flaws) and all(flaw == NOT_FINITE for flaw in flaws)

    def _gap(self, name: str) -> str:
        flaw, node = self._tallies[name].flaw, self._nodes.get(name)
        if node is None:
            return f"output {name!r} was {flaw} on every input tried, which proves nothing"
        if node.op_type == "If":
            return f"no input took one of the two branches of node {node.name!r} (If)"
        return f"no input exercised node {node.name!r} ({node.op_type}): its result was {flaw}"

    def gaps(self) -> list[str]:
        unproven = self._unproven()
        found = [f"{self._gap(name)}; check it with other inputs" for name in unproven]
        if self._detections and not self._detected:
            found.append(
                "the model detected nothing in any image tried, which proves nothing; check it "
                "with images in which it finds objects"
            )
        return found + [
            f"output {name!r} is {flaw} on the inputs given, so only made-up ones checked it; "
            "correct the inputs or the model"
            for name, flaw in self._spoilt.items()
            if name not in unproven
        ]
