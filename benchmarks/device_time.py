"""Times work on the GPU alone, with no share of the host's."""

from collections.abc import Callable

import torch

from benchmarks.measuring import ROUNDS, paired_medians

# A job gets this many sets of buffers and takes them in turn, so that it reads none from the cache.
TURNS = 16

Job = Callable[[int], object]


def _capture(job: Job) -> torch.cuda.CUDAGraph:
    job(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Held together, so that each turn's results have memory of their own.
        results = [job(turn) for turn in range(TURNS)]
    del results
    return graph


def _seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The first replays keep the device busy while the timed ones are queued.
    for event in (start, end):
        for _ in range(4):
            graph.replay()
        event.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / (4 * TURNS)


def race_on_device(*jobs: Job) -> list[float]:
    """Return each job's time per turn, from replays of a CUDA graph."""
    graphs = [_capture(job) for job in jobs]
    rounds = [[_seconds(graph) for graph in graphs] for _ in range(ROUNDS)]
    return paired_medians(list(zip(*rounds, strict=True)))
