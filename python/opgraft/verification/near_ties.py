"""Tells which detections rest on a near-tie, so that a right implementation may lack them.

Two scores may be all but equal at any step: among the proposals, in suppression, or at the cut.
Such a detection changes when the image does by next to nothing, and a sound one does not.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opgraft.errors import OpgraftError
from opgraft.verification.comparison import Outputs, is_floating
from opgraft.verification.departures import Departure, DetectionStandard
from opgraft.verification.pairing import Found, overlaps
from opgraft.verification.runnable import Feed

_RUNS = 6
# As shares of the image's range. The coarse one is a grey level.
_FINE_NOISE, _COARSE_NOISE = 2e-6, 4e-3
_RIVALS_OVERLAP = 0.3
# Noise explains a departure if it moves the detection by at least this share of as much.
_COMPARABLE = 1 / 4


def shaken_runs(run: Callable[[Feed], Outputs], feed: Feed, exact: bool) -> Iterator[Outputs]:
    rng, size = np.random.default_rng(0), _FINE_NOISE if exact else _COARSE_NOISE

    def shaken(value: Any) -> Any:
        if not (isinstance(value, np.ndarray) and is_floating(value)):
            return value
        noise = rng.standard_normal(value.shape, np.float32) * np.abs(value).max(initial=0)
        return (value + size * noise).astype(value.dtype)

    with contextlib.suppress(OpgraftError):
        for _ in range(_RUNS):
            yield run({name: shaken(value) for name, value in feed.items()})


def _mirrored(departure: Departure) -> Departure:
    return replace(departure, actual_row=departure.expected_row, expected_row=departure.actual_row)


def _sound_pairs(departures: list[Departure]) -> set[tuple[int | None, int | None]]:
    rows = {(d.actual_row, d.expected_row) for d in departures}
    return rows - {(d.actual_row, d.expected_row) for d in departures if d.share > 1}


class Ties:
    """One image's departures. `open` holds those beyond their allowance that no tie explains."""

    def __init__(self, standard: DetectionStandard, actual: Found, expected: Found) -> None:
        self._standard, self.actual, self.expected = standard, actual, expected
        self.departures = standard.departures(actual, expected)
        self.open = [departure for departure in self.departures if departure.share > 1]
        self._lost = [d for d in self.open if d.actual_row is None]
        self._new = [d for d in self.open if d.expected_row is None]

    def _rivals(self, alone: Departure) -> list[Departure]:
        """Return the other side's lone detections that may be this one, found another way."""
        return [
            new if lost is alone else lost
            for lost in ([alone] if alone.actual_row is None else self._lost)
            for new in ([alone] if alone.expected_row is None else self._new)
            if self.expected.labels[lost.expected_row] == self.actual.labels[new.actual_row]
            and overlaps(self.expected.boxes[lost.expected_row], self.actual.boxes[new.actual_row])
            > _RIVALS_OVERLAP
        ]

    def excuse_the_cut(self, window: float) -> None:
        """Excuse those whose scores the other side may have found just too low."""

        def is_cut(alone: Departure) -> bool:
            if alone.actual_row is None:
                score, other = self.expected.scores[alone.expected_row], self.actual
            else:
                score, other = self.actual.scores[alone.actual_row], self.expected
            above = score - self._standard.declared.score_threshold
            last = other.scores.min(initial=np.inf) if other.is_full else -np.inf
            return bool(above >= -window and (above <= window or score <= last + window))

        self.open = [d for d in self.open if d.is_paired or not is_cut(d) or self._rivals(d)]

    def excuse_the_shaken(self, again: Found, of_expected: bool) -> None:
        """`again` is what one side found in the image with a little noise."""
        own, other = (self.expected, self.actual) if of_expected else (self.actual, self.expected)
        moves = self._standard.departures(again, own)
        sways = {(d.output, d.expected_row): d.error for d in moves}
        unchanged = {row for row, _ in _sound_pairs(moves)}
        agreeing = _sound_pairs(self._standard.departures(again, other))
        seen = {row for shaken, row in agreeing if shaken not in unchanged}

        def explained(departure: Departure) -> bool:
            turned = departure if of_expected else _mirrored(departure)
            if turned.expected_row is None:
                return turned.actual_row in seen
            sway = sways.get((turned.output, turned.expected_row), -1)
            return sway >= _COMPARABLE * turned.error or turned.actual_row in seen

        excused = list(filter(explained, self.open))
        excused += [rival for d in excused if not d.is_paired for rival in self._rivals(d)]
        self.open = [departure for departure in self.open if departure not in excused]
