"""The protocol for comparing outputs. Plain tensors and detections each have an implementation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from opgraft.inputs.results import Origin
from opgraft.verification.compare.tolerances import Tolerances
from opgraft.verification.reports import Difference, Feed, Outputs, WitnessName

# A value may be off by this many times what noise did to it, since a few runs miss the worst case.
NOISE_FACTOR = 3
# The usual number of runs under noise. A few open differences may be rare events, and get more.
NOISY_RUNS, MOST_NOISY_RUNS, FEW_DIFFERENCES = 3, 16, 12


@dataclass(frozen=True)
class Trial:
    """Inputs, and the results that they should give."""

    label: str
    inputs: Feed
    expected: Outputs  # an output that is left out is not judged
    exact: Callable[[], Outputs] | None = None  # computes the results again, in float64
    origin: Origin | None = field(default_factory=Origin)  # None: the reference graph gave them
    is_realistic: bool = True  # False: it does not count when all runs are judged together
    noisy_runs: dict[str, list[Outputs]] = field(default_factory=dict, init=False)  # by precision


class Comparison(Protocol):
    """The results of one run, beside the expected ones."""

    def differences(self) -> list[Difference]: ...

    def admit(self, other: Outputs, witness: WitnessName) -> None:
        """Accept the differences that `other`, a result of the reference too, shows as well."""

    def accept_ties(self, choices_are_known: bool) -> None:
        """Accept the ties that the expected results show. Known choices need no guess at them."""

    def needs_noise(self, runs: int) -> bool:
        """Say whether another run under noise may help, after this many."""

    def summary(self) -> Any:
        """Return the few numbers that `Comparator.pool` needs of this run."""


class Comparator(Protocol):
    def select(self, expected: Outputs) -> list[str]:
        """Name the outputs that it compares."""

    def compare(
        self, feed: Feed, actual: Outputs, expected: Outputs, tolerances: Tolerances
    ) -> Comparison:
        """`expected` holds the selected outputs only."""

    def pool(self, summaries: Sequence[Any], tolerances: Tolerances) -> list[Difference]:
        """Judge all runs together, for errors that are too small to see in one of them."""

    def why_empty(self, expected: Outputs) -> str | None:
        """Say why these results can show nothing, if it is so."""
