"""Measures how similar a quantised graph's values are to the source's."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.conversion.int8.calibration import Part
from opgraft.conversion.int8.quantization import Plan
from opgraft.conversion.pipeline import KEPT_BYTES, size_of
from opgraft.errors import ArgumentError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import dataflow
from opgraft.runtime.model import Model
from opgraft.verification.compare import parts, statistics, tensors
from opgraft.verification.compare.statistics import Similarity
from opgraft.verification.judge import Judge
from opgraft.verification.reports import Difference, Feed
from opgraft.verification.runnable import ModelCopy, Runnable, holds_floats, main_values


@dataclass
class Scores:
    """How similar some values are to the source's, part by part."""

    by_sample: dict[str, dict[str, tensors.Similarities]] = field(default_factory=dict)
    top1: dict[str, list[float]] = field(default_factory=dict)  # by value, for each sample

    def cosines(self, labels: Collection[str] = ()) -> dict[str, float | None]:
        """Give each value the cosine of its worst part, on these samples or on all."""
        totals = tensors.pooled([self.by_sample[label] for label in labels or self.by_sample])
        return {name: statistics.lowest_cosine(own.values()) for name, own in totals.items()}

    def loss(self, labels: Collection[str] = ()) -> float:
        """One minus the lowest cosine."""
        return max((1 - c for c in self.cosines(labels).values() if c is not None), default=0.0)

    def differences(self) -> list[Difference]:
        top1 = {name: float(np.mean(shares)) for name, shares in self.top1.items()}
        return [
            Difference(name, True, precision="int8", cosine=cosine, top1=top1.get(name))
            for name, cosine in self.cosines().items()
        ]


def _is_choice(value: ir.Value, node: ir.Node, moved: Collection[ir.Value]) -> bool:
    """Whether it is an index or a switch that was made from scores, as by TopK or an NMS."""
    if value.dtype == ir.DataType.BOOL:
        return any(user.op_type in ("Compress", "If") for user in value.consumers())
    integers = editing.is_tensor(value) and value.dtype is not None and value.dtype.is_integer()
    sources = (source.dtype for source in dataflow.reads(node) if source in moved)
    return integers and any(not (dtype and dtype.is_integer()) for dtype in sources)


def _shows_rounding(value: ir.Value) -> bool:
    # ONNX cannot infer the types after an operator that it does not know.
    return holds_floats(value) or value.type is None


class Scorer:
    """Scores the float outputs that INT8 can move, and the scores behind every other result.

    Among near ties, INT8 picks other boxes or tokens than the source, and what follows from them
    would not line up. So a quantised graph is given the source's choices.
    """

    def __init__(self, plan: Plan, source: Judge, inputs: Part) -> None:
        graph, tolerances = plan.model.graph, source.tolerances()
        flow = dataflow.Flow(plan.model)
        moved = flow.downstream(site.node.outputs[0] for site in plan.sites.values())
        known = main_values(source.reference.graph)
        made = [(v, n) for n in graph for v in editing.outputs(n) if v in moved and v.name in known]
        choices = [value for value, node in made if _is_choice(value, node, moved)]
        steady = [v for v in graph.outputs if not tolerances[editing.name(v)].random_node]
        behind = flow.upstream([*steady, *choices], lambda _, after, __: not _shows_rounding(after))
        self._judged = [editing.name(v) for v, _ in made if v in behind and _shows_rounding(v)]
        if not self._judged:
            raise ArgumentError(
                "no output can show what INT8 costs, since each is random or follows from no "
                "quantised layer; pass `verify=False`, or cut the model earlier with `outputs`"
            )
        masks = (node.inputs[0] for node in graph if node.op_type == "Where")
        masks = (mask for mask in masks if mask in moved and mask.name in known)
        self._choices = list(dict.fromkeys(map(editing.name, (*choices, *masks))))
        self.inputs, self._source = inputs, source.reference
        self._parts = parts.Parts(source.reference, self._judged)
        self._kept: dict[str, tuple[dict[str, Any], dict[str, parts.Labels]]] = {}
        self._room = KEPT_BYTES

    def _expect(self, label: str, feed: Feed) -> tuple[dict[str, Any], dict[str, parts.Labels]]:
        if label in self._kept:
            return self._kept[label]
        expected = self._source.values(feed, [*self._judged, *self._choices])
        floats = (name for name in self._judged if statistics.is_floating(expected[name]))
        labels = {
            n: self._parts.labels(feed, n, expected[n].shape) for n in floats if expected[n].size
        }
        if (size := size_of(expected.values(), labels.values())) <= self._room:
            self._kept[label], self._room = (expected, labels), self._room - size
        return expected, labels

    def score(
        self,
        graph: ir.Model,
        only: Collection[str] | None = None,
        runner: Callable[[ir.Model], Runnable | Model] = Runnable,
    ) -> Scores:
        """`only` names the samples to run. The usual `runner` does just what the nodes say."""
        forced = sorted(main_values(graph).keys() & set(self._choices))
        tested, scores = runner(ModelCopy(graph, forced).computing(self._judged)), Scores()
        for label, feed in self.inputs:
            if only is not None and label not in only:
                continue
            expected, labels = self._expect(label, feed)
            actual = tested.run({**feed, **{name: expected[name] for name in forced}})
            scores.by_sample[label] = {}
            for name in labels:
                got, want = actual[name], expected[name]
                got = got if got.shape == want.shape else np.full_like(want, np.nan)
                with np.errstate(all="ignore"):
                    pieces = parts.split(labels[name], got, want)
                    scores.by_sample[label][name] = {n: Similarity.of(*two) for n, _, two in pieces}
                if (share := statistics.top1(got, want)) is not None:
                    scores.top1.setdefault(name, []).append(share)
        return scores
