"""Finds the method of calibration and the fewest float32 layers with which INT8 is close enough."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.conversion.half.repair import SHARE, SHARE_AFTER_ONE_FAULT
from opgraft.conversion.int8.holdout import Part
from opgraft.conversion.int8.quantization import Plan
from opgraft.conversion.search import fewest
from opgraft.errors import ArgumentError, MismatchError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import dataflow
from opgraft.runtime.model import Model
from opgraft.verification import layers, runnable
from opgraft.verification.noise import Sums
from opgraft.verification.reports import Progress
from opgraft.verification.runnable import Feed, Runnable
from opgraft.verification.standards import standards_of

# The source's results are kept up to this size, and computed again beyond it.
_KEPT_BYTES = 1 << 28


@dataclass(frozen=True)
class Marks:
    sums: dict[str, Sums]  # by value
    by_sample: dict[str, float] = field(default_factory=dict)  # each one's loss

    @property
    def loss(self) -> float:
        """One minus the lowest cosine."""
        return _loss(self.sums.values())


def _loss(sums: Collection[Sums]) -> float:
    return max((1 - cosine for one in sums if (cosine := one.cosine) is not None), default=0.0)


def _holds_floats(value: ir.Value) -> bool:
    return editing.is_tensor(value) and value.dtype is not None and value.dtype.is_floating_point()


def _is_choice(value: ir.Value, node: ir.Node, moved: Collection[ir.Value]) -> bool:
    """Whether it is an index or a switch that was made from scores, as by TopK or an NMS."""
    if value.dtype == ir.DataType.BOOL:
        return any(user.op_type in ("Compress", "If") for user in value.consumers())
    integers = editing.is_tensor(value) and value.dtype is not None and value.dtype.is_integer()
    sources = (source.dtype for source in dataflow.reads(node) if source in moved)
    return integers and any(not (dtype and dtype.is_integer()) for dtype in sources)


def _floats_behind(starts: list[ir.Value], moved: Collection[ir.Value]) -> set[ir.Value]:
    found, seen, waiting = set[ir.Value](), set[ir.Value](), list(starts)
    while waiting:
        if (value := waiting.pop()) in moved and value not in seen:
            seen.add(value)
            # ONNX cannot infer the types after an operator that it does not know.
            if _holds_floats(value) or value.type is None:
                found.add(value)
            elif node := value.producer():
                waiting += dataflow.reads(node)
    return found


class Examination:
    """Judges the float outputs that INT8 can move, and the scores behind every other result.

    Among near ties, INT8 picks other boxes or tokens than the source, and what follows from them
    would not line up. So a quantised graph is given the source's choices.
    """

    def __init__(self, plan: Plan, source: ir.Model, inputs: Part) -> None:
        graph, standards = plan.model.graph, standards_of(plan.model)
        moved = dataflow.Flow(plan.model).downstream(s.node.outputs[0] for s in plan.sites.values())
        made = [(v, node) for node in graph for v in editing.outputs(node) if v in moved]
        choices = [value for value, node in made if _is_choice(value, node, moved)]
        steady = [v for v in graph.outputs if not standards[editing.name(v)].random_node]
        judged = _floats_behind([*steady, *choices], moved)
        self.judged = [editing.name(value) for value, _ in made if value in judged]
        if not self.judged:
            raise ArgumentError(
                "no output can show what INT8 costs, since each is random or follows from no "
                "quantised layer; pass --no-verify, or cut the model earlier with --outputs"
            )
        self._choices = list(map(editing.name, choices))
        self.inputs = inputs
        self._source = Runnable(runnable.showing(source, [*self.judged, *self._choices], only=True))
        self._expected: dict[str, dict[str, Any]] = {}
        self._room = _KEPT_BYTES

    def _expect(self, label: str, feed: Feed) -> dict[str, Any]:
        if label in self._expected:
            return self._expected[label]
        expected = self._source.run(feed)
        if (size := sum(np.asarray(value).nbytes for value in expected.values())) <= self._room:
            self._expected[label], self._room = expected, self._room - size
        return expected

    def mark(
        self,
        graph: ir.Model,
        only: Collection[str] | None = None,
        runner: Callable[[ir.Model], Runnable | Model] = Runnable,
    ) -> Marks:
        """`only` names the samples to run. The usual `runner` does just what the nodes say."""
        graph = runnable.showing(graph, self.judged, only=True)
        known = runnable.main_values(graph)
        runnable.force(graph, forced := [name for name in self._choices if name in known])
        tested, marks = runner(graph), Marks({name: Sums() for name in self.judged})
        for label, feed in self.inputs:
            if only is None or label in only:
                expected = self._expect(label, feed)
                actual = tested.run({**feed, **{name: expected[name] for name in forced}})
                own = [Sums.of(actual[name], expected[name]) for name in self.judged]
                for total, one in zip(marks.sums.values(), own, strict=True):
                    total.include(one)
                marks.by_sample[label] = _loss(own)
        return marks


# Makes the graph for a method, with these layers left in float32.
Candidates = Callable[[str, Collection[str]], ir.Model]

_FIRST_SUSPECTS = 4
_SAMPLES_PER_SUSPECT = 3
# A method that was this many times worse than the best does not catch up.
_HOPELESS = 3


class Sparing:
    """`work` has each layer's share of the multiplications."""

    def __init__(
        self,
        candidates: Candidates,
        source: Runnable,
        examination: Examination,
        work: Mapping[str, float],
        progress: Progress,
    ) -> None:
        self._candidates, self._source, self._examination = candidates, source, examination
        self._work, self._progress = work, progress
        self._marks: dict[tuple[str, frozenset[str]], Marks] = {}

    def marks(self, method: str, spared: Collection[str] = ()) -> Marks:
        if (key := (method, frozenset(spared))) not in self._marks:
            phase = f"checking {method} ranges, with {len(spared)} layers in float32"
            self._progress(phase, len(self._marks), len(self._marks) + 1)
            self._marks[key] = self._examination.mark(self._candidates(method, spared))
        return self._marks[key]

    def _ranked(self, method: str, allowed: float) -> list[str]:
        """List the layers worth leaving in float32, the most error for the least work first.

        Comparing the layers finds suspects in one run, but blames an outlier that is rounded off on
        the later node where it tells. So each suspect is then measured as the only INT8 layer.
        """
        losses = self.marks(method).by_sample
        worst = sorted(losses, key=lambda label: -losses[label])[:_SAMPLES_PER_SUSPECT]
        feed = next(feed for label, feed in self._examination.inputs if label == worst[0])
        graph = self._candidates(method, ())
        blame = layers.trace(graph, Runnable(graph), self._source, feed, (), self._progress).blame
        every = sorted(self._work, key=lambda name: -blame.get(name, 0))
        count, roomy = _FIRST_SUSPECTS, allowed * SHARE_AFTER_ONE_FAULT
        while count < len(every) and self.marks(method, every[:count]).loss > roomy:
            count *= 2
        worth = {}
        for number, name in enumerate(suspects := every[:count]):
            self._progress("measuring each layer alone", number, len(suspects))
            alone = self._candidates(method, set(every) - {name})
            # Beside its own work, a layer in float32 costs the conversions around it.
            cost = self._work[name] + 1 / len(every)
            worth[name] = self._examination.mark(alone, worst).loss / cost
        return sorted(worth, key=lambda name: -worth[name])

    def _fewest(self, method: str, ranked: Sequence[str], allowed: float) -> list[str]:
        def passes(chosen: Sequence[str]) -> bool:
            return self.marks(method, chosen).loss <= allowed

        return fewest(ranked, passes, len(self._source.graph.graph))

    def run(self, methods: Sequence[str], min_cosine: float) -> tuple[str, list[str]]:
        """Return the method, and the layers. Every method is tried before any layer is given up."""
        allowed, losses = SHARE * (1 - min_cosine), dict[str, float]()
        for method in methods:
            losses[method] = self.marks(method).loss
            if losses[method] <= allowed:
                return method, []
        method = min(losses, key=losses.__getitem__)
        chosen = self._fewest(method, ranked := self._ranked(method, allowed), allowed)
        if len(chosen) < len(self._work):
            # The worst layers may have hidden which method suits the others.
            rivals = [other for other in losses if losses[other] < _HOPELESS * losses[method]]
            best = min([method, *rivals], key=lambda other: self.marks(other, chosen).loss)
            return best, chosen if best == method else self._fewest(best, chosen, allowed)
        if (cosine := 1 - self.marks(method, ranked[:-1]).loss) < min_cosine:
            raise MismatchError(
                f"no layer can be INT8 at a cosine of {min_cosine}, so nothing was written: it is "
                f"{cosine:.6f} with only node {ranked[-1]!r} in INT8, and {1 - losses[method]:.6f} "
                "with every layer. Lower --min-cosine, give more --inputs, or use --precision fp16"
            )
        return method, ranked[:-1]
