"""Warm latency and throughput of a loaded model."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opgraft.moved import earlier_names
from opgraft.runtime.model import Model, OnConversion, prepare_input

MIN_RUNS = 5
MAX_RUNS = 1_000_000


@dataclass(frozen=True)
class Measurement:
    model: str
    runtime: str
    shapes: dict[str, tuple[int, ...]]
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    compute_ms: float  # median
    copies_ms: float  # median, to and from the GPU
    runs_per_second: float
    advice: str | None = None


def _advice(share_of_copies: float) -> str | None:
    if share_of_copies <= 0.5:
        return None
    return (
        f"copies to and from the GPU take {min(share_of_copies, 1):.0%} of a run; pass torch or "
        "CuPy arrays with `device_outputs=True`, or compare with --device cpu"
    )


def measure(
    name: str,
    model: Model,
    inputs: Mapping[str, Any],
    *,
    seconds: float = 2.0,
    runs: int | None = None,
    on_conversion: OnConversion = None,
) -> Measurement:
    """Time `runs` runs, or as many as fit in `seconds`, after warming up."""
    model.run(inputs, on_conversion=on_conversion)
    # Converted once, so that the figures are the model's and not a cast's.
    ready = {spec.name: prepare_input(spec, inputs[spec.name]) for spec in model.inputs}
    warm_until = time.perf_counter() + min(seconds / 10, 0.2)
    warmups = 0
    while warmups < 2 or time.perf_counter() < warm_until:
        model.time(ready)
        warmups += 1

    timings: list[tuple[float, float, float]] = []
    deadline = time.perf_counter() + seconds
    while len(timings) < (runs or MAX_RUNS):
        timing = model.time(ready)
        timings.append((timing.total, timing.compute, timing.copies))
        if runs is None and len(timings) >= MIN_RUNS and time.perf_counter() > deadline:
            break
    total, compute, copies = np.array(timings).T * 1e3
    p50, p90, p99 = np.percentile(total, [50, 90, 99]).tolist()
    return Measurement(
        name,
        model.runtime,
        {name: array.shape for name, array in ready.items()},
        len(timings),
        p50,
        p90,
        p99,
        float(np.median(compute)),
        float(np.median(copies)),
        float(1e3 / total.mean()),
        _advice(float(np.median(copies)) / p50),
    )


if not TYPE_CHECKING:  # which would then accept any name
    __getattr__ = earlier_names(__name__)
