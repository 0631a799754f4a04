"""Profiles one model on the inputs that it was timed on, and compares the two results."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from opgraft.benchmark import breakdown, latency
from opgraft.benchmark.breakdown import Breakdown, Step
from opgraft.benchmark.latency import Result
from opgraft.benchmark.layers import engine_profile, findings, ort_profile
from opgraft.benchmark.models import ModelInfo
from opgraft.errors import OpgraftError
from opgraft.inputs.samples import Feed
from opgraft.onnx_model.editing import name_nodes
from opgraft.support import files

_WARM_UP = 2
# A run writes about 600 bytes for each call of each node, and all of it is read back.
_MOST_RUNS = 40
_MOST_SECONDS = 2.0
_CLOSE_ENOUGH = 0.15


def profile(
    info: ModelInfo, feeds: Sequence[Feed], plain: Result, seconds: float
) -> tuple[Breakdown, list[Step]]:
    """Return where the time goes, and the profiled runs."""
    chosen, spans = feeds[:: -(-len(feeds) // _MOST_RUNS)], list[float]()

    def drive(run: Callable[[Feed], float]) -> None:
        for feed in itertools.islice(itertools.cycle(chosen), _WARM_UP):
            run(feed)
        deadline = time.perf_counter() + min(seconds, _MOST_SECONDS)
        while len(spans) < min(plain.runs, latency.MIN_RUNS) or (
            len(spans) + len(chosen) <= min(plain.runs, _MOST_RUNS)
            and time.perf_counter() < deadline
        ):
            spans.extend(map(run, chosen))

    if info.graph:
        name_nodes(info.graph)
    found = (engine_profile if info.engine else ort_profile).profile(info, drive)
    # ONNX Runtime stops recording at a million events.
    if not (runs := found.runs[_WARM_UP:] or found.runs[-1:]):
        raise OpgraftError(
            f"{found.profiler}'s profiler recorded no whole run of {info.path}, as happens when "
            "a loop has very many iterations; use smaller inputs, or leave out `layers`"
        )
    notes = list(found.notes)
    if len(chosen) < len(feeds):
        notes.append(f"{len(chosen)} of the {len(feeds)} samples were profiled, at even steps")
    if info.options.get("cuda_graph"):
        notes.append("the profiled runs use no CUDA graph, whose replay hides its layers")
    plain_ms, profiled_ms = plain.compute_ms, statistics.median(spans)
    if len(feeds) > 1:  # samples differ, and a median would leave some out
        plain_ms = 1e3 / plain.runs_per_second - plain.copies_ms
        profiled_ms = statistics.mean(spans)
    weighed = breakdown.weigh(runs, one_sample=len(feeds) == 1)
    top = [step for run in weighed for step in run.inner]
    every = list(breakdown.flattened(top))
    if abs(breakdown.total_ms(every) / plain_ms - 1) > _CLOSE_ENOUGH:
        notes.append(
            f"the sum is more than {_CLOSE_ENOUGH:.0%} from a plain run, as with tiny nodes or a "
            "busy machine, so trust the order of the slowest nodes more than their times"
        )
    modules = breakdown.group_times((step.origin.module or "(no module)", step) for step in every)
    result = Breakdown(
        found.profiler,
        len(runs),
        breakdown.total_ms(every),
        plain_ms,
        profiled_ms,
        profiled_ms / plain_ms - 1,
        breakdown.node_times(top, len(weighed)),
        breakdown.group_times((step.origin.op_type, step) for step in every),
        modules if any(step.origin.module for step in every) else [],
        breakdown.block_times(every),
        findings.find(every, found, info.graph, plain),
        notes,
    )
    return result, runs


def _slices(calls: Sequence[Step], zero: float, start: int, end: int) -> Iterator[dict[str, Any]]:
    """`start` and `end` are whole nanoseconds, since a viewer drops slices that overlap at all."""
    for step in calls:
        begins = min(max(round((step.start - zero) * 1e6), start), end)
        start = min(begins + round(step.span * 1e6), end)
        origin = step.origin
        details = {"module": origin.module, "ran_as": step.ran_as, "provider": step.provider}
        details |= {"op_type": origin.op_type, "fused": ", ".join(origin.fused)}
        extra = {} if step.on_device is None else {"gpu_ms": step.on_device}
        times = {"ph": "X", "ts": begins / 1e3, "dur": (start - begins) / 1e3}
        yield {"name": origin.node, "cat": origin.op_type, "args": details | extra} | times
        yield from _slices(step.inner, zero, begins, start)


def write_trace(path: Path, tracks: Sequence[tuple[Result, list[Step]]]) -> None:
    """Each model at each size is one track."""
    events = []
    for number, (result, runs) in enumerate(tracks, 1):
        title = f"{result.model}: {latency.describe_shapes(result.shapes)}"
        heading = {"name": "process_name", "ph": "M", "args": {"name": title}}
        for event in (heading, *_slices(runs, runs[0].start, 0, sys.maxsize)):
            events.append(event | {"pid": number, "tid": number})
    files.write_bytes(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
