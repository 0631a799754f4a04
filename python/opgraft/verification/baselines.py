"""What `verify` holds a model to. The usual kind is an ONNX graph; `peers.py` has the others."""

import abc
from collections.abc import Callable, Iterator
from dataclasses import replace

import onnx_ir as ir

from opgraft.inputs.files.results import Origin
from opgraft.inputs.samples import Run
from opgraft.verification import wording
from opgraft.verification.comparison import TOLERANCES, Difference, Outputs
from opgraft.verification.evidence import Evidence
from opgraft.verification.references import Reference
from opgraft.verification.runnable import Feed, Runnable
from opgraft.verification.standards import Standards, standards_of
from opgraft.verification.subjects import Subject
from opgraft.verification.trials import Trial, differences
from opgraft.verification.variations import Feeds

MakeUp = Callable[[int], Feeds]
Allowed = Callable[[Feed], bool]


def standards_between(
    subject: Subject, graph: ir.Model, other: Origin, tolerance: float | None
) -> Standards:
    """Return the graph's standards, unless one side is coarser than anything in it."""
    tf32 = subject.tf32 or other.tf32
    standards = standards_of(graph, tolerance, tf32)
    unseen = [subject.precision, "tf32" if tf32 else "fp32"] if subject.is_opaque else []
    coarsest = max([other.precision, *unseen], key=TOLERANCES.__getitem__)
    if any(TOLERANCES[one.precision] >= TOLERANCES[coarsest] for one in standards.values()):
        return standards
    own = TOLERANCES[coarsest] if tolerance is None else tolerance
    return {n: replace(one, precision=coarsest, tolerance=own) for n, one in standards.items()}


class Baseline(abc.ABC):
    runnable: Runnable | None = None  # its graph, if it has one
    is_independent = True  # of the tested file
    description: str
    standards: Standards  # those of the latest trial

    @abc.abstractmethod
    def trial(self, run: Run) -> Trial: ...

    @abc.abstractmethod
    def differences(self, trial: Trial, actual: Outputs, tested: Runnable) -> list[Difference]: ...

    def further_trials(self, make_up: MakeUp, given: bool, allowed: Allowed) -> Iterator[Trial]:
        """Look for inputs that show what those so far have not."""
        return iter(())

    @property
    @abc.abstractmethod
    def nothing_is_finite(self) -> bool: ...

    @abc.abstractmethod
    def warnings(self, failed: bool) -> list[str]: ...

    @abc.abstractmethod
    def scope(self) -> tuple[list[str], list[str]]:
        """Return what a pass shows, and what it does not."""


class GraphBaseline(Baseline):
    """An ONNX graph, run on the CPU in float32."""

    runnable: Runnable

    def __init__(
        self, subject: Subject, reference: Reference, tolerance: float | None, origin: Origin
    ) -> None:
        self._subject, self._reference = subject, reference
        self.runnable, self.is_independent = reference.runnable, reference.is_other_file
        self.description = wording.describe_reference(subject, reference)
        self._evidence = Evidence(reference.runnable)
        graph = self.runnable.graph if subject.is_opaque else subject.graph
        self.standards = standards_between(subject, graph, origin, tolerance)

    def trial(self, run: Run) -> Trial:
        return Trial(run.label, run.feed, self._evidence.run(run.feed))

    def differences(self, trial: Trial, actual: Outputs, tested: Runnable) -> list[Difference]:
        return differences(trial, actual, self.standards, tested, self.runnable)

    def further_trials(self, make_up: MakeUp, given: bool, allowed: Allowed) -> Iterator[Trial]:
        exact = self._subject.rounding is None
        return self._evidence.further_trials(
            make_up, given=given, fruitless_too=exact, allowed=allowed
        )

    @property
    def nothing_is_finite(self) -> bool:
        return self._evidence.nothing_is_finite

    def warnings(self, failed: bool) -> list[str]:
        return [*self._reference.warnings, *self._evidence.gaps()]

    def scope(self) -> tuple[list[str], list[str]]:
        return wording.scope(self._subject, self._reference)
