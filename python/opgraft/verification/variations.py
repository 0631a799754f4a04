"""Other inputs to try, when the first ones do not show enough."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from opgraft.errors import OpgraftError
from opgraft.verification.runnable import Feed

Feeds = Iterable[tuple[str, Feed]]

_MOST_FLAGS = 8


def _made_up(make_up: Callable[[int], Feeds], attempt: int) -> list[Feed]:
    with contextlib.suppress(OpgraftError):
        return [feed for _, feed in make_up(attempt)]
    return []


def _peak(value: Any) -> float:
    floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return float(np.abs(value).max(initial=0)) if floats else 0.0


def _free_inputs(make_up: Callable[[int], Feeds]) -> set[str]:
    """Find the floats that may have any size. Scales and boxes stay as they are in each attempt."""
    pairs = zip(_made_up(make_up, 1), _made_up(make_up, 3), strict=False)
    return {
        name
        for small, large in pairs
        for name in small
        if _peak(large[name]) > 8 * _peak(small[name])
    }


def _scaled(feed: Feed, names: set[str], by: float) -> Feed:
    return {
        n: np.asarray(value * by, value.dtype) if n in names else value for n, value in feed.items()
    }


def others(first: Feed, make_up: Callable[[int], Feeds]) -> Iterator[tuple[str, Feed]]:
    """Yield (label, inputs), those nearest to `first` first."""
    singles = {
        n: np.asarray(v) for n, v in first.items() if np.isscalar(v) or getattr(v, "size", 0) == 1
    }
    flags = [n for n, v in singles.items() if v.dtype.kind in "biu" and v.item() in (0, 1)]
    for name in flags[:_MOST_FLAGS]:
        yield (
            f"{name} flipped",
            {**first, name: np.asarray(singles[name] == 0, singles[name].dtype)},
        )
    positive = _made_up(make_up, 1)
    yield from (("positive inputs", feed) for feed in positive)
    yield from (("larger inputs", feed) for feed in _made_up(make_up, 2))
    if free := _free_inputs(make_up):
        yield from (("negative inputs", _scaled(feed, free, -1)) for feed in positive)
    yield from (("far larger inputs", feed) for feed in _made_up(make_up, 3))


def extremes(first: Feed, make_up: Callable[[int], Feeds]) -> Iterator[tuple[str, Feed]]:
    """Real data has zeros, and pixels or coordinates in the hundreds. Made-up data has neither."""
    if free := _free_inputs(make_up):
        yield "inputs of zero", _scaled(first, free, 0)
        yield "inputs in the hundreds", _scaled(first, free, 250)
