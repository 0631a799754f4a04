"""The one comparison that `export`, `convert` and `verify` share.

A result must be within the tolerance of the expected one. A larger difference passes only if a
witness explains it, and the witness is then named in the result.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.inputs.files.results import Origin
from opgraft.onnx_model import editing
from opgraft.runtime.model import shape_of
from opgraft.verification.compare.comparator import Comparator, Comparison
from opgraft.verification.compare.parts import Parts
from opgraft.verification.compare.tensors import TensorComparator
from opgraft.verification.compare.tolerances import TOLERANCES, Tolerances, tolerances_of
from opgraft.verification.reports import Case, Difference, Outputs, WitnessName
from opgraft.verification.runnable import Runnable
from opgraft.verification.witnesses.dispute import Dispute, Evidence, Witness
from opgraft.verification.witnesses.dispute import Trial as Trial
from opgraft.verification.witnesses.rounding import float64_run, unstable_value
from opgraft.verification.witnesses.ties import tied_choice

WITNESSES: dict[WitnessName, Witness] = {
    "float64 run": float64_run,
    "tied choice": tied_choice,
    "unstable value": unstable_value,
}


def make_case(trial: Trial, found: list[Difference]) -> Case:
    return Case(trial.label, {name: shape_of(v) for name, v in trial.inputs.items()}, found)


def _with_limits(found: Iterable[Difference], tolerances: Tolerances) -> list[Difference]:
    """Add to each difference what it was held to."""
    return [
        replace(one, precision=limit.precision, tolerance=limit.tolerance)
        if (limit := tolerances.get(one.name)) and one.precision is None
        else one
        for one in found
    ]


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


def _testimony(witness: Witness, dispute: Dispute) -> Iterator[Evidence]:
    with contextlib.suppress(OpgraftError):  # a graph that does not run is no evidence
        yield from witness(dispute)


@dataclass
class Pool:
    """What the runs of one check add up to."""

    summaries: dict[Comparator, list[Any]] = field(default_factory=dict)
    tolerances: Tolerances = field(default_factory=dict)

    def include(self, other: "Pool") -> None:
        for comparator, runs in other.summaries.items():
            self.summaries.setdefault(comparator, []).extend(runs)
        self.tolerances = other.tolerances

    def case(self, label: str = "all inputs together") -> Case:
        found = (d for c, runs in self.summaries.items() for d in c.pool(runs, self.tolerances))
        return Case(label, {}, _with_limits(found, self.tolerances))

    def failed_cases(self) -> list[Case]:
        return [case] if (case := self.case()).failures else []


class Judge:
    """Holds a model's results to the expected ones.

    Args:
        model: the tested model, as `editing.normalized` gives it.
        tolerance: replaces the one that suits each output's precision.
        tf32: one of the sides ran on a GPU that rounds float32 products.
        comparator: for outputs that are not compared element by element.
        reference: the graph that the witnesses run. By default it is `model` in float32.
        precision: one that a side has and `model` does not show.
    """

    def __init__(
        self,
        model: ir.Model,
        tolerance: float | None = None,
        tf32: bool = False,
        comparator: Comparator | None = None,
        *,
        reference: Runnable | None = None,
        precision: str = "fp32",
    ) -> None:
        self.model, self.comparator, self._given_reference = model, comparator, reference
        self._tolerance, self._tf32, self._precision = tolerance, tf32, precision
        self._tolerances: dict[Origin | None, Tolerances] = {}

    @cached_property
    def runnable(self) -> Runnable:
        """The model on the CPU, with its half precision really rounded."""
        return Runnable.as_stored(self.model)

    @cached_property
    def reference(self) -> Runnable:
        return self._given_reference or Runnable.in_float32(self.model)

    @cached_property
    def _tensors(self) -> TensorComparator:
        names = map(editing.name, self.reference.graph.graph.outputs)
        return TensorComparator(Parts(self.reference, list(names)))

    def for_model(self, model: ir.Model) -> "Judge":
        """Return a judge of another model, with the same reference and settings."""
        settings = self._tolerance, self._tf32, self.comparator
        other = Judge(model, *settings, reference=self.reference, precision=self._precision)
        other._tensors = self._tensors
        return other

    def tolerances(self, origin: Origin | None = None) -> Tolerances:
        if origin not in self._tolerances:
            other = origin or Origin()
            precision = max(self._precision, other.precision, key=TOLERANCES.__getitem__)
            graphs, tf32 = (self.model, self.reference.graph), self._tf32 or other.tf32
            self._tolerances[origin] = tolerances_of(*graphs, self._tolerance, tf32, precision)
        return self._tolerances[origin]

    def compare(
        self,
        trial: Trial,
        actual: Outputs,
        tested: Runnable | None = None,
        *,
        share: float = 1.0,
        pool: Pool | None = None,
    ) -> list[Difference]:
        """Compare every output that the trial has.

        Args:
            tested: what gave `actual`. Its inner values show its choices.
            share: witnesses are called where an output uses more than this of its allowance.
            pool: is given this run's summary.
        """
        tolerances, found, rest = self.tolerances(trial.origin), [], dict(trial.expected)
        tested = tested if tested and tested.shows_cheaply else None
        for comparator in filter(None, (self.comparator, self._tensors)):
            if not (expected := {name: rest.pop(name) for name in comparator.select(rest)}):
                continue
            own = replace(trial, expected=expected) if rest or found else trial
            comparison = comparator.compare(trial.inputs, actual, expected, tolerances)
            if pool is not None:
                pool.include(Pool({comparator: [comparison.summary()]}, tolerances))
            hearing = _Hearing(self, comparator, tolerances, share)
            found += hearing.settle(own, actual, tested, comparison)
        return _with_limits(found, tolerances)

    def case(self, trial: Trial, tested: Runnable, **options: Any) -> Case:
        """Run `tested` on a trial, and compare it. The options are those of `compare`."""
        return make_case(trial, self.compare(trial, tested.run(trial.inputs), tested, **options))

    def fault(self, trial: Trial) -> str | None:
        """Say how the model departs from the trial, if it does."""
        try:
            return next(map(str, self.case(trial, self.runnable).failures), None)
        except OpgraftError as error:
            return str(error)


@dataclass(frozen=True)
class _Hearing:
    """Calls the witnesses for the outputs of one comparator."""

    judge: Judge
    comparator: Comparator
    tolerances: Tolerances
    share: float

    def _open(self, found: Iterable[Difference]) -> list[Difference]:
        return [one for one in found if one.share > self.share and one.name in self.tolerances]

    def settle(
        self,
        trial: Trial,
        actual: Outputs,
        tested: Runnable | None,
        comparison: Comparison | None = None,
    ) -> list[Difference]:
        comparison = comparison or self._compare(trial, actual, trial.expected)
        found = {one.name: one for one in comparison.differences()}
        if not (unsettled := self._open(found.values())):
            return list(found.values())
        limit = max((self.tolerances[one.name] for one in unsettled), key=lambda t: t.tolerance)
        reference = self.judge.reference if trial.origin is None else None
        model = self.judge.model
        dispute = Dispute(trial, actual, model, tested, reference, comparison, unsettled, limit)
        for name, witness in WITNESSES.items():
            for evidence in _testimony(witness, dispute) if dispute.open else ():
                self._weigh(dispute, evidence, name, found)
                if not dispute.open:
                    break
        for one in dispute.open:
            if not one.passed and not one.problem and one.name in dispute.problems:
                found[one.name] = replace(one, problem=dispute.problems[one.name])
        if dispute.open and reference is None:
            with contextlib.suppress(OpgraftError):
                found |= self._through_the_graph(dispute)
        return list(found.values())

    def _compare(self, trial: Trial, actual: Outputs, expected: Outputs) -> Comparison:
        selected = {name: expected[name] for name in trial.expected}
        return self.comparator.compare(trial.inputs, actual, selected, self.tolerances)

    def _weigh(
        self, dispute: Dispute, evidence: Evidence, name: WitnessName, found: dict[str, Difference]
    ) -> None:
        comparison = dispute.comparison
        if evidence.replaces:
            comparison = self._compare(dispute.trial, dispute.actual, evidence.outputs)
        else:
            comparison.admit(evidence.outputs, name)
        # The later witnesses run in float32, so a float64 run counts only where it is enough.
        is_final = name == "float64 run"
        if not is_final:
            dispute.comparison = comparison
        before = {one.name: one for one in dispute.open}
        for after in comparison.differences():
            if after.name in before and (
                after.passed or not (is_final or before[after.name].passed)
            ):
                found[after.name] = _credited(before[after.name], after, name)
        dispute.open = self._open(found.values())

    def _through_the_graph(self, dispute: Dispute) -> dict[str, Difference]:
        """Results of a module, an engine or an earlier run can be neither rerun nor looked into.

        So both sides are held to the reference graph, each with half of the tolerance.
        """
        trial, graph = dispute.trial, self.judge.reference
        is_tested = dispute.tested is not None and dispute.tested.graph is graph.graph
        between = dispute.actual if is_tested else graph.run(trial.inputs)
        if not between.keys() >= trial.expected.keys():
            return {}
        own = Trial(trial.label, trial.inputs, {n: between[n] for n in trial.expected}, origin=None)
        halved = {
            n: replace(one, tolerance=one.tolerance / 2) for n, one in self.tolerances.items()
        }
        hearing = self if is_tested else replace(self, tolerances=halved)
        legs = hearing.settle(own, trial.expected, None)
        if not is_tested:
            legs += hearing.settle(own, dispute.actual, dispute.tested)
        found = {}
        for direct in dispute.open:
            both = [leg for leg in legs if leg.name == direct.name]
            if all(leg.passed for leg in both):
                found[direct.name] = max(both, key=lambda leg: len(leg.witnesses))
            elif not (direct.passed or direct.problem):
                found[direct.name] = replace(direct, problem=both[0].problem)
        return found
