"""The results of the model that is being converted, which the converted one is held to."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.verification.coverage import GraphCoverage, at_other_sizes
from opgraft.verification.judge import Judge, Pool, Trial
from opgraft.verification.reports import Case, Feed
from opgraft.verification.runnable import Runnable
from opgraft.verification.variations import CheckInputs, Feeds

# Trials are kept up to this size, and computed again beyond it.
KEPT_BYTES = 1 << 28


def size_of(*values: Iterable[object]) -> int:
    return sum(getattr(value, "nbytes", 0) for some in values for value in some)


@dataclass(frozen=True)
class AccuracyLimit:
    """How much accuracy on labelled data a conversion may cost."""

    measure_drop: Callable[[Runnable], float]
    max_drop: float


class Baseline:
    """The same trials as `verify` would make, so that both come to the same verdict.

    Args:
        judge: one of the unconverted model.
        given: the user's inputs, which are read anew on each pass.
        known: trials that take the place of those, and already have other sizes.
        coverage: what those have put to use.
    """

    def __init__(
        self,
        judge: Judge,
        inputs: CheckInputs,
        given: Feeds | None,
        known: Sequence[Trial] = (),
        coverage: GraphCoverage | None = None,
    ) -> None:
        self.judge, self.inputs, self._given, self._known = judge, inputs, given, known
        self.coverage = coverage or GraphCoverage(judge.reference, judge.comparator)
        self._kept: dict[str, Trial] = {}
        self._room = KEPT_BYTES
        self.first = next(self.usual())

    def trial(self, label: str, feed: Feed) -> Trial:
        if (trial := self._kept.get(label)) is None:
            trial = self.coverage.trial(label, feed)
            if (
                size := size_of(feed.values(), trial.expected.values())
            ) <= self._room or not self._kept:
                self._kept[label], self._room = trial, self._room - size
        return trial

    def usual(self) -> Iterator[Trial]:
        feeds = () if self._known else self._given or self.inputs.default()
        for trial in self._known or (self.trial(*one) for one in feeds):
            self.inputs.note(trial.label, trial.inputs)
            yield trial

    @cached_property
    def others(self) -> list[Trial]:
        """Other sizes and values. They follow from a whole pass over the usual trials."""
        sized = at_other_sizes(self.inputs, self.coverage.trial)
        return [] if self._known else [*sized, *self.coverage.further_trials(self.inputs)]

    def trials(self, pool: Pool) -> Iterator[tuple[Trial, Pool | None]]:
        """Yield every trial, with the pool that it counts towards."""
        yield from ((trial, pool) for trial in self.usual())
        yield from ((trial, None) for trial in self.others)

    def extremes(self) -> Iterator[Trial]:
        """With no real inputs, these stand in for the ones that float16 is likeliest to fail on."""
        for label, feed in self.inputs.extremes():
            with contextlib.suppress(OpgraftError):
                yield Trial(label, feed, self.judge.reference.run(feed), origin=None)

    def cases(self, model: ir.Model, tested: Runnable) -> list[Case]:
        """Compare a model on every trial."""
        judge, pool = self.judge.for_model(model), Pool()
        found = [judge.case(trial, tested, pool=own) for trial, own in self.trials(pool)]
        return found + pool.failed_cases()
