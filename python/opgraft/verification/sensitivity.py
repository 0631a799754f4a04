"""Measures how far each output moves when a model's learned weights are merely rounded otherwise.

Trained networks have a few elements, such as the box of an unsure query, that move far more than
the rest. No implementation in that precision can be held closer there.
"""

from collections.abc import Iterator

import numpy as np

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, Flow, only_moves
from opgraft.onnx_model.io.loading import Source
from opgraft.operators.base.arrays import Array
from opgraft.verification.comparison import Outputs
from opgraft.verification.runnable import Feed, Runnable, main_values

# The relative size of a last digit.
_STEPS = {"fp32": 2**-23, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}
_RUNS = 3
_PATTERN = 65521  # a prime, so that no row or filter repeats another's signs


def _nudge(weight: Array, factors: Array) -> Array:
    flat = np.resize(factors, weight.size)
    flat *= weight.ravel()
    return flat.astype(weight.dtype, copy=False).reshape(weight.shape)


def _learned_weights(runnable: Runnable) -> dict[str, Array]:
    """Return the large weights that convolutions and products read."""
    graph = runnable.graph
    read = (v for n in graph.graph.all_nodes() if n.op_type in HEAVY_OPS for v in editing.inputs(n))
    used = Flow(graph).upstream(
        read, lambda a, b, n: only_moves(a, b, n) or n.op_type == "Cast" if n else True
    )
    values, (_, weights) = main_values(graph), editing.without_weights(editing.copy(graph))
    return {n: w for n, w in weights.items() if values[n] in used and w.dtype.kind == "f"}


class Nudges:
    """Runs with every learned weight one last digit up or down, made as they are needed."""

    def __init__(self, runnable: Runnable, feed: Feed, forced: Feed, precision: str) -> None:
        self._made: list[Outputs] = []
        self._more = (
            _runs(runnable, feed, forced, _STEPS[precision]) if precision in _STEPS else iter(())
        )

    def growing(self) -> Iterator[list[Outputs]]:
        """Yield the runs so far, and then again after each further one."""
        if self._made:
            yield self._made
        for run in self._more:
            self._made.append(run)
            yield self._made


def _runs(runnable: Runnable, feed: Feed, forced: Feed, step: float) -> Iterator[Outputs]:
    if runnable.path and Source(runnable.outline, runnable.path).data_files():
        whole = Source(editing.to_proto(runnable.graph), runnable.path).with_weights()
        runnable = Runnable(editing.from_proto(whole))
    weights, rng = _learned_weights(runnable), np.random.default_rng(0)
    for _ in range(_RUNS if weights else 0):
        factors = (1 + step * rng.choice([-1, 1], _PATTERN)).astype(np.float32)
        yield runnable.run_altered(
            {n: _nudge(w, factors) for n, w in weights.items()} | dict(feed), forced
        )
