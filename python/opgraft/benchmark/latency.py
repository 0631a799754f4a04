"""Warm latency and throughput of a loaded model."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opgraft.benchmark.breakdown import Breakdown
from opgraft.runtime import interruption
from opgraft.runtime.model import Model, OnConversion, check_input_names, prepare_value, shape_of

MIN_RUNS = 5
MAX_RUNS = 1_000_000


@dataclass
class Result:
    """One model at one size."""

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
    items_per_second: float | None  # along the first input's first axis
    samples: int  # `shapes` are the first one's
    output_shapes: dict[str, tuple[int, ...]]  # likewise
    advice: str | None = None
    table: int = 0  # the models in one table got the same inputs
    size: int = 0  # its place in the sweep
    speed: float | None = None  # against the table's first model, at this size
    made_up: bool = False
    inputs: str = "given"  # or "made up", "example images" or "sample photographs"
    preparation: list[str] = field(default_factory=list)  # of images
    layers: Breakdown | None = None


def _batch_size(sample: Mapping[str, Any]) -> int | None:
    """A vector is more often one signal than many samples."""
    return next((v.shape[0] for v in sample.values() if getattr(v, "ndim", 0) > 1), None)


def _timings(
    model: Model, samples: Sequence[Mapping[str, Any]], seconds: float, runs: int | None
) -> list[tuple[float, float, float]]:
    def at_least(count: int, seconds: float) -> Iterator[tuple[float, float, float]]:
        deadline = time.perf_counter() + seconds
        for done, inputs in enumerate(itertools.islice(itertools.cycle(samples), MAX_RUNS)):
            # Whole rounds, so that every sample has the same weight.
            enough = done >= count and (not seconds or done % len(samples) == 0)
            if interruption.is_stopped() or (enough and time.perf_counter() >= deadline):
                return
            timing = model.time(inputs)
            yield timing.total, timing.compute, timing.copies

    for _ in at_least(2, min(seconds / 10, 0.2)):
        pass
    return list(at_least(runs, 0) if runs else at_least(max(MIN_RUNS, len(samples)), seconds))


def shapes_of(values: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(value) for name, value in values.items()}


def describe_shapes(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items())


def _converted(model: Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Convert once, so that the figures are the model's and not a cast's."""
    specs = check_input_names(model.inputs, inputs, model.defaults)
    return {spec.name: prepare_value(spec, inputs[spec.name]) for spec in specs}


def compute_ms(model: Model, inputs: Mapping[str, Any]) -> float:
    return model.time(_converted(model, inputs)).compute * 1e3


def measure(
    name: str,
    model: Model,
    inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    seconds: float = 2.0,
    runs: int | None = None,
    on_conversion: OnConversion = None,
) -> Result:
    """Time `runs` runs, or as many as fit in `seconds`, after warming up. Samples take turns."""
    given = inputs if isinstance(inputs, Sequence) else [inputs]
    outputs = [shapes_of(model.run(sample, on_conversion=on_conversion)) for sample in given]
    samples = [_converted(model, sample) for sample in given]
    # One call for the whole loop, so that no switch between threads is timed.
    timings = interruption.call(_timings, model, samples, seconds, runs)
    total, compute, copies = np.array(timings).T * 1e3
    p50, p90, p99 = np.percentile(total, [50, 90, 99]).tolist()
    rate, batches = float(1e3 / total.mean()), list(map(_batch_size, given))
    items = None if None in batches else rate * sum(filter(None, batches)) / len(batches)
    result = Result(
        name,
        model.runtime,
        shapes_of(samples[0]),
        len(timings),
        p50,
        p90,
        p99,
        float(np.median(compute)),
        float(np.median(copies)),
        rate,
        items,
        min(len(samples), len(timings)),
        outputs[0],
    )
    if (share := result.copies_ms / p50) > 0.5:
        result.advice = (
            f"copies to and from the GPU take {min(share, 1):.0%} of a run; pass torch or CuPy "
            "arrays with `device_outputs=True`, or compare with --device cpu"
        )
    return result
