"""The interface of a witness: it is given a dispute, and runs the reference for evidence."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir

from opgraft.inputs.files.results import Origin
from opgraft.verification.compare.comparator import Comparison
from opgraft.verification.compare.tolerances import OutputTolerance
from opgraft.verification.reports import Difference, Feed, Outputs
from opgraft.verification.runnable import Runnable


@dataclass(frozen=True)
class Trial:
    """Inputs, and the results that they should give."""

    label: str
    inputs: Feed
    expected: Outputs  # an output that is left out is not judged
    exact: Callable[[], Outputs] | None = None  # computes the results again, in float64
    origin: Origin | None = field(default_factory=Origin)  # None: the reference graph gave them
    noisy_runs: dict[str, list[Outputs]] = field(default_factory=dict, init=False)  # by precision


@dataclass
class Dispute:
    """Results that differ from the expected ones."""

    trial: Trial
    actual: Outputs
    model: ir.Model  # the tested model, as stored
    tested: Runnable | None  # the same, if it can show its inner values
    reference: Runnable | None  # the graph that gave the expected results, if one did
    comparison: Comparison
    open: list[Difference]  # the differences that no witness has explained
    limit: OutputTolerance  # the widest of theirs
    choices: dict[str, Any] = field(default_factory=dict)  # tied ones that the reference follows
    problems: dict[str, str] = field(default_factory=dict)  # by output: a choice that was no tie


@dataclass(frozen=True)
class Evidence:
    """Other results that the reference gives for the same inputs."""

    outputs: Mapping[str, Any]
    replaces: bool = False  # the tested results are held to these, and not to the first ones


class Witness(Protocol):
    def __call__(self, dispute: Dispute) -> Iterator[Evidence]:
        """Yield evidence, the cheapest first. It is read only until the dispute is settled."""
