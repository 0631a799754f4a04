"""How the benchmarks measure, and what they report."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], object]

MASK_TOLERANCE = 2e-4
ROUNDS = 21
# ONNX Runtime's and OpenMP's idle threads spin for a while, on the cores that the next call needs.
_SETTLE_SECONDS = 0.1


@dataclass(frozen=True)
class Workload:
    inputs: dict[str, Any]
    threads: int


@dataclass(frozen=True)
class Result:
    case: str
    ours: str = ""
    peer: str = ""
    outcome: str = ""
    target: str = ""
    met: bool | None = None  # None: it has no target, or did not run


def not_run(case: str, reason: object) -> Result:
    return Result(case, outcome=f"not run: {reason}")


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"


def faster(case: str, times: Sequence[float], at_least: float | None = None) -> Result:
    ours, peer = times
    result = case, duration(ours), duration(peer), f"{peer / ours:.3g}× as fast"
    if at_least is None:
        return Result(*result)
    return Result(*result, f"{at_least:g}× or more", peer / ours >= at_least)


def within(case: str, times: Sequence[float], at_most: float | None = None) -> Result:
    ours, peer = times
    result = case, duration(ours), duration(peer), f"{ours / peer:.3g}× the time"
    if at_most is None:
        return Result(*result)
    return Result(*result, f"{at_most:g}× or less", ours / peer <= at_most)


def bandwidth(case: str, times: Sequence[float], at_least: float | None = None) -> Result:
    ours, peer = times
    result = case, duration(ours), duration(peer), f"{peer / ours:.1%} of its bandwidth"
    if at_least is None:
        return Result(*result)
    return Result(*result, f"{at_least:.0%} or more", peer / ours >= at_least)


def check_agreement(ours: Sequence[Any], peer: Sequence[Any], tolerance: float = 0.0) -> None:
    for actual, expected in zip(ours, peer, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def timed(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def paired_medians(times: Sequence[Sequence[float]]) -> list[float]:
    """Reduce each call's times by round to one, so that their ratios are those within a round."""
    ratios = np.median(np.divide(times, times[-1]), axis=1)
    return [float(ratio) * statistics.median(times[-1]) for ratio in ratios]


def race(*calls: Call, seconds: float = 1.0, rounds: int = ROUNDS) -> list[float]:
    """Return each call's warm time. They take turns, and only times of one round are compared,
    because a shared machine's speed jumps between rounds by more than some calls differ."""
    medians: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, found in zip(calls, medians, strict=True):
            time.sleep(_SETTLE_SECONDS)
            call()
            deadline, times = time.perf_counter() + seconds / rounds, [timed(call)]
            while time.perf_counter() < deadline:
                times.append(timed(call))
            found.append(statistics.median(times))
    return paired_medians(medians)


def take_turns(*calls: Call, rounds: int = 5) -> list[float]:
    """As `race`, for warm calls that take a second or more. Each runs once in a round."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, found in zip(calls, times, strict=True):
            time.sleep(_SETTLE_SECONDS)
            found.append(timed(call))
    return paired_medians(times)


def _status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def resident_bytes() -> int:
    """Return the memory in use, without what malloc keeps for later and could reuse unseen."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def extra_peak_bytes(call: Call) -> int:
    """Return how far a call raises resident memory above where it stood, its result included."""
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    result = call()
    peak = _status_bytes("VmHWM")
    del result
    return peak - before
