"""The one comparison that `export`, `convert` and `verify` share.

A result must be within the tolerance of the expected one. A larger difference passes only if a
witness explains it, and the witness is then named in the result.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.inputs.results import Origin
from opgraft.runtime.model import shape_of
from opgraft.verification.compare import comparison
from opgraft.verification.compare.comparison import Comparator, Dispute, Tolerances, Trial
from opgraft.verification.compare.tensors import TensorComparator
from opgraft.verification.reports import Case, Difference, Outputs
from opgraft.verification.runnable import Runnable
from opgraft.verification.witnesses import WITNESSES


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


@dataclass
class Pool:
    """What the runs of one check add up to."""

    runs: list[tuple[Comparator, Tolerances, Any]] = field(default_factory=list)  # with summaries

    def case(self) -> Case:
        found = []
        for comparator, tolerances in {run[0]: run[1] for run in self.runs}.items():
            summaries = [summary for own, _, summary in self.runs if own is comparator]
            found += _with_limits(comparator.pool(summaries, tolerances), tolerances)
        return Case("all inputs together", {}, found)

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
        self.model, self.comparator = model, comparator
        self.reference = reference or Runnable.in_float32(model)
        self._tensors = TensorComparator(self.reference)
        self._tolerance, self._tf32, self._precision = tolerance, tf32, precision
        self._tolerances: dict[Origin | None, Tolerances] = {}

    @cached_property
    def runnable(self) -> Runnable:
        """The model on the CPU, with its half precision really rounded."""
        return Runnable.as_stored(self.model)

    def for_model(self, model: ir.Model) -> "Judge":
        """Return a judge of another model, with the same reference and settings."""
        settings = self._tolerance, self._tf32, self.comparator
        other = Judge(model, *settings, reference=self.reference, precision=self._precision)
        other._tensors = self._tensors
        return other

    def tolerances(self, origin: Origin | None = None) -> Tolerances:
        if origin not in self._tolerances:
            other, graphs = origin or Origin(), (self.model, self.reference.graph)
            precision = comparison.coarsest(self._precision, other.precision)
            tolerance, tf32 = self._tolerance, self._tf32 or other.tf32
            self._tolerances[origin] = comparison.tolerances_of(*graphs, tolerance, tf32, precision)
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
        tolerances, rest = self.tolerances(trial.origin), dict(trial.expected)
        found: list[Difference] = []
        tested = tested if tested and tested.shows_cheaply else None
        graphs = self.model, tested, self.reference if trial.origin is None else None
        for comparator in filter(None, (self.comparator, self._tensors)):
            if not (expected := rest and {n: rest.pop(n) for n in comparator.select(rest)}):
                continue
            own = replace(trial, expected=expected) if rest or found else trial
            with np.errstate(all="ignore"):
                dispute = Dispute(own, actual, comparator, tolerances, share, *graphs)
                found += self._settle(dispute).values()
                if pool is not None and trial.is_realistic:
                    pool.runs.append((comparator, tolerances, dispute.comparison.summary()))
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

    def _settle(self, dispute: Dispute) -> dict[str, Difference]:
        through_the_graph = () if dispute.reference else (self._settle_through_the_graph,)
        for witness in (*WITNESSES, *through_the_graph):
            with contextlib.suppress(OpgraftError):  # a graph that does not run is no evidence
                if dispute.open:
                    witness(dispute)
        for one in dispute.open:
            if not (one.passed or one.problem):
                dispute.found[one.name] = replace(one, problem=dispute.problems.get(one.name))
        return dispute.found

    def _settle_through_the_graph(self, dispute: Dispute) -> None:
        """Results of a module, an engine or an earlier run can be neither rerun nor looked into.

        So both sides are held to the reference graph, each with half of the tolerance.
        """
        trial, tolerances = dispute.trial, dispute.tolerances
        between = dispute.actual
        if dispute.tested is None or dispute.tested.graph is not self.reference.graph:
            between = self.reference.run(trial.inputs)
            tolerances = {n: replace(t, tolerance=t.tolerance / 2) for n, t in tolerances.items()}
        if not between.keys() >= trial.expected.keys():
            return
        own = Trial(trial.label, trial.inputs, {n: between[n] for n in trial.expected}, origin=None)
        leg = partial(replace, dispute, trial=own, tolerances=tolerances, reference=self.reference)
        legs = [
            self._settle(leg(actual=side, tested=by))
            for side, by in ((trial.expected, None), (dispute.actual, dispute.tested))
        ]
        for name in (one.name for one in dispute.open):
            witnessed = [one[name] for one in legs if one[name].witnesses]
            if witnessed and all(one[name].passed for one in legs):
                dispute.found[name] = witnessed[0]
            elif problem := legs[0][name].problem:
                dispute.problems[name] = problem
