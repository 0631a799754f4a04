"""A profiled run, in the terms of the user's model and the same for every runtime."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from opgraft.onnx_model.analysis.contents import module_of
from opgraft.operators.base.nodes import label

# In a fusion of several nodes, these take most of the time.
_HEAVY = "Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"

QUANTISERS = "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"
CONVERSIONS = "Cast", "Reformat", *QUANTISERS


@dataclass(frozen=True)
class Origin:
    """The node of the model that a runtime's step stands for."""

    node: str
    op_type: str
    module: str | None = None
    fused: tuple[str, ...] = ()  # further nodes that the step computes
    added: bool = False  # the runtime put it there, to copy or convert a tensor
    serves: str | None = None  # the node that it was added for


@dataclass
class Step:
    """One call of one of the runtime's own nodes or layers. Times are in milliseconds."""

    origin: Origin
    ran_as: str
    provider: str
    start: float
    span: float  # on the profiler's clock, with the steps inside it
    on_device: float | None = None  # its kernels' time, where the profiler saw the GPU
    is_shape_arithmetic: bool = False
    inner: list["Step"] = field(default_factory=list)  # in a loop or a branch

    @property
    def own_ms(self) -> float:
        if self.on_device is not None:
            return self.on_device
        return max(self.span - sum(step.span for step in self.inner), 0.0)

    @property
    def ms(self) -> float:
        return self.own_ms + sum(step.ms for step in self.inner)


@dataclass(frozen=True)
class Run:
    start: float
    span: float
    steps: list[Step]


@dataclass(frozen=True)
class Profile:
    profiler: str
    device: str
    runs: list[Run]
    implementations: dict[str, str]
    notes: list[str]


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from flattened(step.inner)


def is_heavy(op_type: str) -> bool:
    return any(word in op_type for word in _HEAVY)


def principal(group: Sequence[ir.Node], ran_as: str) -> ir.Node:
    """Of nodes that were fused, in the graph's order, choose the one to name the step after."""

    def rank(node: ir.Node) -> tuple[bool, bool, int]:
        kind = node.op_type
        return is_heavy(kind), kind not in CONVERSIONS, len(kind) * (kind in ran_as)

    return max(reversed(group), key=rank)


def origin_of(node: ir.Node, group: Iterable[ir.Node] = ()) -> Origin:
    others = [other for other in group if other is not node]
    # A rewrite often leaves the module's name on only some of the nodes that it makes.
    module = next(filter(None, map(module_of, (node, *others))), None)
    return Origin(label(node), node.op_type, module, tuple(map(label, others)))


@dataclass(frozen=True)
class NodeTime:
    """One node of the model. Times are per run, and a share is of the sum over all nodes."""

    name: str
    op_type: str
    module: str | None
    ms: float  # with the nodes inside it
    share: float
    calls: float
    fused: list[str]  # further nodes whose time is in this one's
    ran_as: list[str]  # the runtime's own operators or layers
    provider: str
    added: bool  # by the runtime
    inner: list["NodeTime"]  # for a loop or a branch


@dataclass(frozen=True)
class GroupTime:
    name: str
    ms: float
    share: float
    nodes: int


@dataclass(frozen=True)
class Finding:
    kind: str  # "cpu_fallback", "copies", "casts" or "standard_form"
    message: str
    nodes: list[str]
    ms: float


@dataclass(frozen=True)
class Breakdown:
    """Every list has the slowest first."""

    profiler: str
    runs: int
    nodes_ms: float  # the sum over all nodes
    plain_ms: float  # the computation of a run without the profiler
    profiled_ms: float  # a run with it, which includes its work between the nodes
    overhead: float  # profiled_ms / plain_ms - 1
    nodes: list[NodeTime]
    operators: list[GroupTime]
    modules: list[GroupTime]  # each with only its own nodes
    blocks: list[GroupTime]  # modules that hold others, each with all that is inside it
    findings: list[Finding]
    notes: list[str]


def _enclosing(module: str | None) -> Iterator[str]:
    parts = (module or "").split(".")
    return (".".join(parts[:length]) for length in range(1, len(parts)))


class Totals:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs, self._top = len(runs), [step for run in runs for step in run.steps]
        self.steps = list(flattened(self._top))
        self.ms = self.own_ms(self.steps)

    def own_ms(self, steps: Iterable[Step]) -> float:
        return sum(step.own_ms for step in steps) / self._runs

    def share(self, ms: float) -> float:
        return ms / self.ms if self.ms else 0.0

    def _node(self, steps: Sequence[Step]) -> NodeTime:
        slowest = max(steps, key=lambda step: step.span)
        origin, ms = slowest.origin, sum(step.ms for step in steps) / self._runs
        ran_as = collections.Counter(step.ran_as for step in steps)
        return NodeTime(
            origin.node,
            origin.op_type,
            origin.module,
            ms,
            self.share(ms),
            min(ran_as.values()) / self._runs,
            list(dict.fromkeys(name for step in steps for name in step.origin.fused)),
            list(ran_as),
            slowest.provider,
            origin.added,
            self.nodes([inner for step in steps for inner in step.inner]),
        )

    def nodes(self, steps: Sequence[Step] | None = None) -> list[NodeTime]:
        by_node: dict[str, list[Step]] = {}
        for step in self._top if steps is None else steps:
            by_node.setdefault(step.origin.node, []).append(step)
        return sorted(map(self._node, by_node.values()), key=lambda node: -node.ms)

    def _groups(self, pairs: Iterable[tuple[str, Step]]) -> list[GroupTime]:
        by_name: dict[str, list[Step]] = {}
        for name, step in pairs:
            by_name.setdefault(name, []).append(step)
        groups = [
            GroupTime(
                name, ms := self.own_ms(steps), self.share(ms), len({s.origin.node for s in steps})
            )
            for name, steps in by_name.items()
        ]
        return sorted(groups, key=lambda group: -group.ms)

    def operators(self) -> list[GroupTime]:
        return self._groups((step.origin.op_type, step) for step in self.steps)

    def modules(self) -> list[GroupTime]:
        if not any(step.origin.module for step in self.steps):
            return []
        return self._groups((step.origin.module or "(no module)", step) for step in self.steps)

    def blocks(self) -> list[GroupTime]:
        holders = {name for step in self.steps for name in _enclosing(step.origin.module)}
        groups = self._groups(
            (name, step)
            for step in self.steps
            for name in (*_enclosing(step.origin.module), step.origin.module or "")
            if name in holders
        )
        # A block that holds nothing but one other would only repeat it.
        repeats = {(group.name.rpartition(".")[0], group.nodes) for group in groups}
        return [group for group in groups if (group.name, group.nodes) not in repeats]
