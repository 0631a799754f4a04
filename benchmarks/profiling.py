"""How near the sum over the nodes of `bench --layers` comes to a plain run."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import networks
from benchmarks.measuring import Result, Workload, duration
from opgraft.benchmark.job import Benchmark

_ROUNDS = 3


def agreement(name: str, model: Path, work: Workload) -> Result:
    job = Benchmark([model], {"device": "cpu", "threads": work.threads}, layers=True)
    rounds = [job.run()[0].layers for _ in range(_ROUNDS)]
    ratio, nodes, plain = statistics.median_low(
        (found.nodes_ms / found.plain_ms, found.nodes_ms, found.plain_ms)
        for found in rounds
        if found
    )
    return Result(
        f"The sum over the nodes of {name}, against a plain run",
        duration(nodes / 1e3),
        duration(plain / 1e3),
        f"{ratio - 1:+.1%}",
        "within 15%",
        abs(ratio - 1) <= 0.15,
    )


def resnet(work: Workload) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        yield agreement("ResNet-50", networks.export_trained_resnet(Path(folder)), work)


def distilbert(work: Workload) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        yield agreement("DistilBERT", networks.export_distilbert(Path(folder)), work)


CASES = (resnet, distilbert)
