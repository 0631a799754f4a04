"""Profiles one model on the inputs that it was timed on, and compares the two results."""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opgraft.benchmark import latency
from opgraft.benchmark.layers import engine_profile, ort_profile
from opgraft.benchmark.layers.findings import Findings
from opgraft.benchmark.layers.steps import Breakdown, Run, Step, Totals, flattened
from opgraft.benchmark.models import ModelInfo, ModelLoader
from opgraft.engine.building.parsing import name_nodes
from opgraft.errors import OpgraftError
from opgraft.inputs.samples import Feed
from opgraft.runtime.model import Model
from opgraft.support import files

_WARM_UP = 2
# A run writes about 600 bytes for each call of each node, and all of it is read back.
_MOST_RUNS = 40
_MOST_SECONDS = 2.0
_CLOSE_ENOUGH = 0.15

Event = dict[str, Any]  # of a trace file


@dataclass(frozen=True)
class Timeline:
    title: str
    runs: Sequence[Run]


def _median_steps(runs: Sequence[Sequence[Step]], scale: float) -> list[Step]:
    steps = []
    for calls in zip(*runs, strict=True):
        inner = _median_steps([call.inner for call in calls], scale)
        own = statistics.median(call.own_ms for call in calls) * scale
        span = own + sum(step.span for step in inner)
        steps.append(replace(calls[0], span=span, on_device=None, inner=inner))
    return steps


def _typical(runs: Sequence[Run]) -> Sequence[Run]:
    """Divide the median run's time among the steps, in proportion to their medians.

    A pause of the whole process is then spread over the nodes, and not blamed on one of them.
    """
    if len({tuple(step.origin for step in flattened(run.steps)) for run in runs}) > 1:
        return runs  # they took different paths
    steps = [run.steps for run in runs]
    whole = statistics.median(sum(step.ms for step in run) for run in steps)
    parts = sum(step.ms for step in _median_steps(steps, 1))
    return [replace(runs[0], steps=_median_steps(steps, whole / parts if parts else 1))]


def profile(
    info: ModelInfo,
    loader: ModelLoader,
    feeds: Sequence[Feed],
    plain: latency.Measurement,
    seconds: float,
) -> tuple[Breakdown, Timeline]:
    chosen, spans = feeds[:: -(-len(feeds) // _MOST_RUNS)], list[float]()

    def drive(model: Model, prepare: Callable[[Feed], Feed]) -> None:
        def run(feed: Feed) -> float:
            return model.time(latency.converted(model, prepare(feed))).compute * 1e3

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
    if info.engine:
        found = engine_profile.profile(info, loader, drive)
    else:
        found = ort_profile.profile(info.path, loader, drive)
    # ONNX Runtime stops recording at a million events.
    if not (runs := found.runs[_WARM_UP:] or found.runs[-1:]):
        raise OpgraftError(
            f"{found.profiler}'s profiler recorded no whole run of {info.path}, as happens when "
            "a loop has very many iterations; use smaller inputs, or leave out `layers`"
        )
    notes = list(found.notes)
    if len(chosen) < len(feeds):
        notes.append(f"{len(chosen)} of the {len(feeds)} samples were profiled, at even steps")
    if loader.cuda_graph:
        notes.append("the profiled runs use no CUDA graph, whose replay hides its layers")
    if len(feeds) == 1:
        totals = Totals(_typical(runs))
        plain_ms, profiled_ms = plain.compute_ms, statistics.median(spans)
    else:  # samples differ, and a median would leave some out
        totals = Totals(runs)
        plain_ms, profiled_ms = (
            1e3 / plain.runs_per_second - plain.copies_ms,
            statistics.mean(spans),
        )
    if abs(totals.ms / plain_ms - 1) > _CLOSE_ENOUGH:
        notes.append(
            f"the sum is more than {_CLOSE_ENOUGH:.0%} from a plain run, as with tiny nodes or a "
            "busy machine, so trust the order of the slowest nodes more than their times"
        )
    breakdown = Breakdown(
        found.profiler,
        len(runs),
        totals.ms,
        plain_ms,
        profiled_ms,
        profiled_ms / plain_ms - 1,
        totals.nodes(),
        totals.operators(),
        totals.modules(),
        totals.blocks(),
        Findings(found, totals, info.graph, plain).all(),
        notes,
    )
    return breakdown, Timeline(f"{plain.model}: {latency.describe_shapes(plain.shapes)}", runs)


def _slices(steps: Sequence[Step], start: int, end: int) -> Iterator[Event]:
    """Times are whole nanoseconds here, since a viewer drops slices that overlap at all."""
    for step in steps:
        begins = min(max(round(step.start * 1e6), start), end)
        start = min(begins + round(step.span * 1e6), end)
        origin = step.origin
        details = {"module": origin.module, "ran_as": step.ran_as, "provider": step.provider}
        details |= {"op_type": origin.op_type, "fused": ", ".join(origin.fused)}
        extra = {} if step.on_device is None else {"gpu_ms": step.on_device}
        yield {
            "name": origin.node,
            "cat": origin.op_type,
            "ts": begins,
            "dur": start - begins,
            "args": details | extra,
        }
        yield from _slices(step.inner, begins, start)


def _events(process: int, timeline: Timeline) -> Iterator[Event]:
    track = {"pid": process, "tid": process}
    yield {"name": "process_name", "ph": "M", "args": {"name": timeline.title}} | track
    zero = round(timeline.runs[0].start * 1e6)
    for number, run in enumerate(timeline.runs):
        start, end = round(run.start * 1e6), round((run.start + run.span) * 1e6)
        whole: Event = {"name": f"run {number}", "cat": "run", "ts": start, "dur": end - start}
        for event in (whole, *_slices(run.steps, start, end)):
            times = {"ts": (event["ts"] - zero) / 1e3, "dur": event["dur"] / 1e3}
            yield event | times | {"ph": "X"} | track


def write_trace(path: Path, timelines: Sequence[Timeline]) -> None:
    """Each model at each size is one track."""
    events = [event for n, line in enumerate(timelines, 1) for event in _events(n, line)]
    files.write_bytes(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
