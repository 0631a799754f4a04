"""The results of the model that is being converted, which the result is held to."""

import contextlib
import itertools
from collections.abc import Iterator

from opgraft.errors import ArgumentError, FileError, OpgraftError
from opgraft.inputs.samples import Samples
from opgraft.onnx_model.io.loading import Source
from opgraft.verification import cases, variations
from opgraft.verification.evidence import Evidence
from opgraft.verification.runnable import Runnable
from opgraft.verification.trials import Trial
from opgraft.verification.variations import Feeds


class Baseline:
    """Samples are read one at a time, and only the first is held."""

    def __init__(self, source: Source, runnable: Runnable, samples: Samples | None) -> None:
        self.runnable, self._source, self._samples = runnable, source, samples
        self.evidence = Evidence(runnable)
        label, feed = next(iter(self._made_up(0) if samples is None else samples))
        self.first = Trial(label, feed, self.evidence.run(feed))
        self._further: list[Trial] = []

    def _made_up(self, attempt: int) -> Feeds:
        return cases.generate(self.runnable, self._source, None, attempt=attempt)

    def trials(self) -> Iterator[Trial]:
        yield self.first
        for label, feed in itertools.islice(self._samples or (), 1, None):
            yield Trial(label, feed, self.evidence.run(feed))
        given = self._samples is not None
        self._further += self.evidence.further_trials(self._made_up, given=given)
        yield from self._further

    def extremes(self) -> Iterator[Trial]:
        """With no real inputs, these stand in for the ones that float16 is likeliest to fail on."""
        if self._samples is None:
            for label, feed in variations.extremes(self.first.inputs, self._made_up):
                with contextlib.suppress(OpgraftError):
                    yield Trial(label, feed, self.runnable.run(feed))


def try_baseline(source: Source, runnable: Runnable, samples: Samples | None) -> Baseline | str:
    """Return the reason if the source cannot be run. A fault in the user's inputs is raised."""
    try:
        return Baseline(source, runnable, samples)
    except OpgraftError as error:
        failed_to_run = "to run" in str(error)
        if samples is not None and (isinstance(error, ArgumentError | FileError) or failed_to_run):
            raise
        advice = f". {cases.MADE_UP}" if failed_to_run else ""
        return f"the result is unchecked, since {source.name} cannot be run here: {error}{advice}"
