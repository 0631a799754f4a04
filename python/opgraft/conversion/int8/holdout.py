"""Splits the user's inputs into those that calibrate and those that check the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opgraft.errors import ArgumentError
from opgraft.inputs.samples import Feed, Samples
from opgraft.verification.runnable import Runnable

_ONE_IN = 4
# Each step of the search runs them all.
_MOST_HELD_OUT = 32
_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class Part:
    """Some of the samples, read anew on each pass."""

    samples: Samples
    numbers: Sequence[int]

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[tuple[str, Feed]]:
        return self.samples.take(self.numbers)


def _by_rows(samples: Samples, model: Runnable) -> Samples:
    """Cut a lone sample along the batch, where the model takes any number of rows."""
    ((_, feed),) = samples
    free = [spec.name for spec in model.inputs if spec.shape and not isinstance(spec.shape[0], int)]
    sizes = {len(feed[name]) for name in free if isinstance(feed[name], np.ndarray)}
    if len(sizes) != 1 or (rows := sizes.pop()) < 2:
        return samples
    pieces = np.array_split(range(rows), min(rows, max(_ONE_IN, rows // _ROWS_AT_ONCE)))
    cut = [feed | {name: feed[name][p[0] : p[-1] + 1] for name in free} for p in pieces]
    allowed = all(model.limits.allows({name: one[name].shape for name in free}) for one in cut)
    return Samples(cut, model) if allowed else samples


def split(samples: Samples, model: Runnable, checked: bool) -> tuple[Part, Part]:
    """Return the samples to calibrate on, and those held out."""
    samples = _by_rows(samples, model) if len(samples) == 1 else samples
    if checked and len(samples) < 2:
        raise ArgumentError(
            "INT8 needs two samples at the very least, one to calibrate on and one to check with; "
            "pass a folder of them as `inputs`, best a hundred or more"
        )
    held = min(max(len(samples) // _ONE_IN, 1), _MOST_HELD_OUT) if checked else 0
    # At random, since a folder is often in order of class.
    order = np.random.default_rng(0).permutation(len(samples)).tolist()
    return Part(samples, sorted(order[held:])), Part(samples, sorted(order[:held]))
