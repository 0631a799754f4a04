"""What a witness is given: results that differ from the expected ones, and ways to testify."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from opgraft.inputs.files.results import Origin
from opgraft.verification.compare.comparator import Comparator, Comparison
from opgraft.verification.compare.tolerances import OutputTolerance, Tolerances
from opgraft.verification.reports import Difference, Feed, Outputs, WitnessName
from opgraft.verification.runnable import Runnable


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


def _credited(before: Difference, after: Difference, witness: WitnessName) -> Difference:
    """Return `after`, with the witnesses that brought it about."""
    explained = max(before.wrong - after.wrong, after.passed > before.passed)
    named = [*before.witnesses, *after.witnesses, *[witness] * (explained > 0)]
    return replace(
        after,
        ties=max(after.ties, before.ties + explained * (witness == "tied choice")),
        sensitive=before.sensitive + explained * (witness == "unstable value"),
        witnesses=tuple(dict.fromkeys(named)),
    )


@dataclass
class Dispute:
    """A witness is a function of a dispute. It runs the reference, and hands in the results."""

    trial: Trial
    actual: Outputs
    comparator: Comparator
    tolerances: Tolerances
    share: float  # of its allowance, that an output may use without a witness
    model: ir.Model  # the tested model, as stored
    tested: Runnable | None  # the same, if it can show its inner values

    def __post_init__(self) -> None:
        self.choices: dict[str, Any] = {}  # tied ones that the reference follows
        self.problems: dict[str, str] = {}  # by output: a choice that was no tie
        self.comparison = self._compare_with(self.trial.expected)
        self.found = {one.name: one for one in self.comparison.differences()}

    def _compare_with(self, outputs: Outputs) -> Comparison:
        expected = {name: outputs[name] for name in self.trial.expected}
        return self.comparator.compare(self.trial.inputs, self.actual, expected, self.tolerances)

    @property
    def open(self) -> list[Difference]:
        """The differences that no witness has explained."""
        known = (one for name, one in self.found.items() if name in self.tolerances)
        return [one for one in known if one.share > self.share]

    @property
    def limit(self) -> OutputTolerance:
        """The widest tolerance among the open differences."""
        return max((self.tolerances[one.name] for one in self.open), key=lambda t: t.tolerance)

    def hold_to(self, outputs: Outputs, witness: WitnessName) -> bool:
        """Compare with these results instead, and say whether they are now the expected ones."""
        comparison = self._compare_with(outputs)
        after = comparison.differences()
        # The later witnesses run in float32, so a float64 run counts only where it is enough.
        if witness == "float64 run" or all(one.passed for one in self.found.values()):
            after = [one for one in after if one.passed]
        if replaces := witness != "float64 run" and len(after) == len(self.found):
            self.comparison = comparison
        self._record(after, witness)
        return replaces

    def admit(self, outputs: Outputs, witness: WitnessName) -> None:
        """Accept the differences that these results of the reference show as well."""
        self.comparison.admit(outputs, witness)
        self._record(self.comparison.differences(), witness)

    def accept_ties(self, choices_are_known: bool) -> None:
        self.comparison.accept_ties(choices_are_known)
        self._record(self.comparison.differences(), "tied choice")

    def _record(self, differences: list[Difference], witness: WitnessName) -> None:
        for after in differences:
            if "float64 run" not in (before := self.found[after.name]).witnesses:
                self.found[after.name] = _credited(before, after, witness)
