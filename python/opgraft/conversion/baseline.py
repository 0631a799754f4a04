"""The results of the model that is being converted, which the converted one is held to."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from opgraft.errors import OpgraftError
from opgraft.verification.coverage import GraphCoverage
from opgraft.verification.judge import Judge, Trial
from opgraft.verification.reports import Feed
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


@dataclass
class Baseline:
    """The same trials as `verify` would make, so that both come to the same verdict."""

    judge: Judge  # of the unconverted model
    inputs: CheckInputs
    coverage: GraphCoverage
    given: Feeds | None = None  # the user's inputs, which are read anew on each pass
    known: Sequence[Trial] = ()  # trials that take their place, and already have other sizes

    def __post_init__(self) -> None:
        self._kept, self._room = dict[str, Trial](), KEPT_BYTES
        self.first = next(self.trials())

    def trial(self, label: str, feed: Feed) -> Trial:
        if (trial := self._kept.get(label)) is None:
            trial = self.coverage.trial(label, feed)
            size = size_of(feed.values(), trial.expected.values())
            if size <= self._room or not self._kept:
                self._kept[label], self._room = trial, self._room - size
        return trial

    @cached_property
    def _others(self) -> list[Trial]:
        """Other sizes and values. They follow from a whole pass over the usual trials."""
        sized = self.inputs.at_other_sizes(self.coverage.trial)
        return [*sized, *self.coverage.further_trials(self.inputs)]

    def trials(self) -> Iterator[Trial]:
        yield from self.known
        if not self.known:
            for label, feed in self.given or self.inputs.default():
                self.inputs.note(label, feed)
                yield self.trial(label, feed)
            yield from self._others

    def extremes(self) -> Iterator[Trial]:
        """With no real inputs, these stand in for the ones that float16 is likeliest to fail on."""
        for label, feed in self.inputs.extremes():
            with contextlib.suppress(OpgraftError):
                yield Trial(label, feed, self.judge.reference.run(feed), origin=None)
