"""Times work on the GPU, where it can with no share of the host's."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.measuring import ROUNDS, Call, paired_medians, race
from opgraft.runtime.cuda.driver import import_driver

# A job gets this many sets of buffers and takes them in turn, so that it reads none from the cache.
TURNS = 16

Job = Callable[[int], object]


def _capture(job: Job, turns: int) -> torch.cuda.CUDAGraph:
    job(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Held together, so that each turn's results have memory of their own.
        results = [job(turn) for turn in range(turns)]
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
    return float(start.elapsed_time(end)) / 1e3 / 4


def race_on_device(*jobs: Job, turns: int = TURNS) -> list[float]:
    """Return each job's time per turn, from replays of a CUDA graph."""
    graphs = [_capture(job, turns) for job in jobs]
    rounds = [[_seconds(graph) / turns for graph in graphs] for _ in range(ROUNDS)]
    return paired_medians(list(zip(*rounds, strict=True)))


def race_against_a_fill(job: Job, size: int, turns: int = TURNS) -> list[float]:
    """The peer writes `size` bytes, with the faster of a fill kernel and the driver's memset."""
    floats = torch.empty(turns, size // 4, device="cuda")

    def memset(turn: int) -> None:
        to, stream = floats[turn], torch.cuda.current_stream().cuda_stream
        assert not import_driver().cuMemsetD8Async(to.data_ptr(), 1, to.nbytes, stream)[0]

    ours, *fills = race_on_device(job, memset, lambda turn: floats[turn].fill_(1), turns=turns)
    return [ours, min(fills)]


def race_with_waits(*calls: Call) -> list[float]:
    """Return each call's wall time until the GPU is done, for peers that no graph can capture."""

    def finish(call: Call) -> None:
        call()
        torch.cuda.synchronize()

    return race(*(partial(finish, call) for call in calls))
