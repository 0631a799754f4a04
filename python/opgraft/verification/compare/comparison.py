"""The terms of a comparison: each output's tolerance, the trial, and who compares the results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from opgraft.errors import ArgumentError
from opgraft.inputs.results import Origin
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, Flow, only_moves
from opgraft.operators.base import nodes
from opgraft.operators.base.record import Record
from opgraft.support.numbers import real_number
from opgraft.verification.reports import Difference, Feed, Outputs, WitnessName
from opgraft.verification.runnable import Runnable

# An element may be off by tolerance * (its own size + the typical size in its part of the output).
TOLERANCES = {"fp32": 2e-4, "tf32": 5e-3, "fp16": 3e-2, "bf16": 1.5e-1, "int8": 0.3, "fp8": 0.4}
# A value may be off by this many times what noise did to it, since a few runs miss the worst case.
NOISE_FACTOR = 3
# The usual number of runs under noise. A few open differences may be rare events, and get more.
NOISY_RUNS, MOST_NOISY_RUNS, FEW_DIFFERENCES = 3, 16, 12

_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")


def coarsest(*names: str) -> str:
    return max(names, key=TOLERANCES.__getitem__)


def check_tolerance(given: float | None) -> None:
    if given is not None and not 0 <= real_number("tolerance", given) < math.inf:
        raise ArgumentError(f"`tolerance` must be a number of 0 or more, got {given!r}")


@dataclass(frozen=True)
class OutputTolerance:
    precision: str
    tolerance: float
    least_scale: float = 0.0  # the output is judged as if its values were at least this large
    dtype: np.dtype[Any] | None = None  # as stored; a simulation returns a wider type
    random_node: str | None = None  # the node that makes its values random

    @property
    def factor(self) -> float:
        """The tolerance, as a multiple of the usual one for its precision."""
        return self.tolerance / TOLERANCES[self.precision]

    @property
    def is_8_bit(self) -> bool:
        return self.precision in ("int8", "fp8")

    @property
    def is_float32(self) -> bool:
        return self.precision in ("fp32", "tf32")


Tolerances = dict[str, OutputTolerance]  # by output


def _is_zero(value: ir.Value | None) -> bool:
    return (constant := editing.constant(value)) is not None and not constant.numpy().any()


def _is_random(node: ir.Node) -> bool:
    if node.op_type != "Dropout":
        return node.op_type.startswith(_RANDOM_OPS) and not node.domain
    ratio, training = (*node.inputs, None, None)[1:3]
    return training is not None and not _is_zero(training) and not _is_zero(ratio)


def _random_nodes(model: ir.Model, flow: Flow) -> dict[str, str]:
    """Name the random node behind each output that has one."""
    sources = {
        v: node for node in model.graph.all_nodes() if _is_random(node) for v in node.outputs
    }
    reached = flow.downstream(sources)
    behind = {editing.name(v): sources[reached[v]] for v in model.graph.outputs if v in reached}
    return {name: f"{node.name!r} ({node.op_type})" for name, node in behind.items()}


def _least_scales(model: ir.Model, flow: Flow) -> dict[str, float]:
    """An operator's own scale holds for its results, and not for what is computed from them."""
    scales = {
        value: scale
        for node in nodes.custom_nodes(model)
        if (scale := nodes.record_of(node).least_scale) > Record.least_scale
        for value in node.outputs
    }
    reached = flow.downstream(scales, only_moves)
    return {editing.name(v): scales[reached[v]] for v in model.graph.outputs if v in reached}


def tolerances_of(
    model: ir.Model, reference: ir.Model, tolerance: float | None, tf32: bool, other_precision: str
) -> Tolerances:
    """Only the precisions come from the tested `model`, so that it cannot set its own limits.

    Args:
        tf32: a GPU may round the float32 products, which our standard forms have too.
        other_precision: that of the other side. It counts if it is coarser than all of `model`.
    """
    flow, reference_flow = Flow(model), Flow(reference)
    lowest = precisions.of_values(model, flow)
    products = [n for n in model.graph.all_nodes() if n.op_type in HEAVY_OPS]
    products += nodes.custom_nodes(model)
    rounded = flow.downstream(node.outputs[0] for node in products if tf32)
    random = _random_nodes(reference, reference_flow)
    scales = _least_scales(reference, reference_flow)

    outputs, found = model.graph.outputs, Tolerances()
    own = [coarsest(lowest[value], "tf32" if value in rounded else "fp32") for value in outputs]
    if coarsest(*own, other_precision) not in own:
        own = [other_precision] * len(own)
    for value, precision in zip(outputs, own, strict=True):
        name, dtype = editing.name(value), value.dtype.numpy() if value.dtype else None
        limit = TOLERANCES[precision] if tolerance is None else tolerance
        least_scale = scales.get(name, 0)
        found[name] = OutputTolerance(precision, limit, least_scale, dtype, random.get(name))
    return found


def random_output_warnings(tolerances: Tolerances) -> list[str]:
    return [
        f"output {name!r} depends on the random node {one.random_node}, so its values were not "
        "compared; pass the random numbers as an input to check them"
        for name, one in tolerances.items()
        if one.random_node
    ]


@dataclass(frozen=True)
class Trial:
    """Inputs, and the results that they should give."""

    label: str
    inputs: Feed
    expected: Outputs  # an output that is left out is not judged
    exact: Callable[[], Outputs] | None = None  # computes the results again, in float64
    origin: Origin | None = field(default_factory=Origin)  # None: the reference graph gave them
    is_realistic: bool = True  # False: it does not count when all runs are judged together
    noisy_runs: dict[str, list[Outputs]] = field(default_factory=dict, init=False)  # by precision


class Comparison(Protocol):
    """The results of one run, beside the expected ones."""

    def differences(self) -> list[Difference]: ...

    def admit(self, other: Outputs, witness: WitnessName) -> None:
        """Accept the differences that `other`, a result of the reference too, shows as well."""

    def accept_ties(self, choices_are_known: bool) -> None:
        """Accept the ties that the expected results show. Known choices need no guess at them."""

    def needs_noise(self, runs: int) -> bool:
        """Say whether another run under noise may help, after this many."""

    def summary(self) -> Any:
        """Return the few numbers that `Comparator.pool` needs of this run."""


class Comparator(Protocol):
    """Plain tensors and detections each have one."""

    def select(self, expected: Outputs) -> list[str]:
        """Name the outputs that it compares."""

    def compare(
        self, feed: Feed, actual: Outputs, expected: Outputs, tolerances: Tolerances
    ) -> Comparison:
        """`expected` holds the selected outputs only."""

    def pool(self, summaries: Sequence[Any], tolerances: Tolerances) -> list[Difference]:
        """Judge all runs together, for errors that are too small to see in one of them."""

    def why_empty(self, expected: Outputs) -> str | None:
        """Say why these results can show nothing, if it is so."""


@dataclass
class Dispute:
    """Results that may differ from the expected ones."""

    trial: Trial
    actual: Outputs
    comparator: Comparator
    tolerances: Tolerances
    share: float  # of its allowance, that an output may use without a witness
    model: ir.Model  # the tested model, as stored
    tested: Runnable | None  # the same, if it can show its inner values
    reference: Runnable | None  # the graph that gave the expected results, if one did

    def __post_init__(self) -> None:
        self.choices: dict[str, Any] = {}  # tied ones that the reference follows
        self.problems: dict[str, str] = {}  # by output: a choice that was no tie
        self.comparison = self._compare_with(self.trial.expected)
        self.found = {one.name: one for one in self.comparison.differences()}

    def _compare_with(self, outputs: Outputs) -> Comparison:
        expected = {name: outputs[name] for name in self.trial.expected}
        return self.comparator.compare(self.trial.inputs, self.actual, expected, self.tolerances)

    @property
    def open(self) -> list[Difference]:
        """The differences that no witness has explained."""
        known = (one for name, one in self.found.items() if name in self.tolerances)
        return [one for one in known if one.share > self.share]

    @property
    def limit(self) -> OutputTolerance:
        """The widest tolerance among the open differences."""
        return max((self.tolerances[one.name] for one in self.open), key=lambda t: t.tolerance)

    def hold_to(self, outputs: Outputs, witness: WitnessName) -> bool:
        """Compare with these results instead, and say whether they are now the expected ones."""
        comparison = self._compare_with(outputs)
        after = comparison.differences()
        # The later witnesses run in float32, so a float64 run counts only where it is enough.
        if witness == "float64 run" or all(one.passed for one in self.found.values()):
            after = [one for one in after if one.passed]
        if replaces := witness != "float64 run" and len(after) == len(self.found):
            self.comparison = comparison
        self._record(after, witness)
        return replaces

    def admit(self, outputs: Outputs, witness: WitnessName) -> None:
        """Accept the differences that these results of the reference show as well."""
        self.comparison.admit(outputs, witness)
        self._record(self.comparison.differences(), witness)

    def accept_ties(self, choices_are_known: bool) -> None:
        self.comparison.accept_ties(choices_are_known)
        self._record(self.comparison.differences(), "tied choice")

    def _record(self, differences: list[Difference], witness: WitnessName) -> None:
        """Keep these differences, with the witnesses that brought them about."""
        for after in differences:
            if "float64 run" in (before := self.found[after.name]).witnesses:
                continue
            explained = max(before.wrong - after.wrong, after.passed > before.passed)
            named = [*before.witnesses, *after.witnesses, *[witness] * (explained > 0)]
            self.found[after.name] = replace(
                after,
                ties=max(after.ties, before.ties + explained * (witness == "tied choice")),
                sensitive=before.sensitive + explained * (witness == "unstable value"),
                witnesses=tuple(dict.fromkeys(named)),
            )
