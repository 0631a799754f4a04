"""A profiled run, in the terms of the user's model and the same for every runtime."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from opgraft.inputs.samples import Feed
from opgraft.onnx_model.analysis.contents import module_of
from opgraft.operators.base.nodes import label

# In a fusion of several nodes, these take most of the time.
_HEAVY = "Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"

QUANTISERS = "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"
CONVERSIONS = "Cast", "Reformat", *QUANTISERS

# Makes the runs of a profile, with a function that does one run and returns its time.
Drive = Callable[[Callable[[Feed], float]], None]


@dataclass(frozen=True)
class Origin:
    """The node of the model that a runtime's step stands for."""

    node: str
    op_type: str
    module: str | None = None
    fused: tuple[str, ...] = ()  # further nodes that the step computes
    added: bool = False  # the runtime put it there, to copy or convert a tensor
    serves: str | None = None  # the node that it was added for


@dataclass(eq=False)
class Step:
    """One call of one of the runtime's own nodes or layers, or a whole run. Times are in ms."""

    origin: Origin
    ran_as: str
    provider: str
    start: float
    span: float  # on the profiler's clock, with the steps inside it
    inner: list["Step"] = field(default_factory=list)  # in a run, a loop or a branch
    on_device: float | None = None  # its kernels' time, where the profiler saw the GPU
    is_shape_arithmetic: bool = False
    # What it adds to a usual run, without the steps inside it. `weigh` sets these.
    ms: float = 0.0
    share: float = 0.0

    @property
    def own_time(self) -> float:
        if self.on_device is not None:
            return self.on_device
        return max(self.span - sum(step.span for step in self.inner), 0.0)


def whole_run(start: float, span: float, steps: list[Step]) -> Step:
    return Step(Origin("run", "run"), "run", "", start, span, steps)


@dataclass(frozen=True)
class Profile:
    profiler: str
    device: str
    runs: list[Step]
    standard_forms: dict[str, str]  # the nodes that run as one, each with its remedy
    notes: list[str]


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from flattened(step.inner)


def total_ms(steps: Iterable[Step]) -> float:
    return sum(step.ms for step in steps)


def total_share(steps: Iterable[Step]) -> float:
    return sum(step.share for step in steps)


def weigh(runs: Sequence[Step], one_sample: bool) -> Sequence[Step]:
    """Set the steps' `ms` and `share`, and return the runs that hold those steps.

    The times are means. But if all runs did the same work, the first stands for them, and the
    median run's time is divided among its steps in proportion to their medians. A pause of the
    whole process is then spread over the nodes, and not blamed on one of them.
    """
    calls = [list(flattened(run.inner)) for run in runs]
    times = [[step.own_time for step in steps] for steps in calls]
    if one_sample and len({tuple(step.origin for step in steps) for steps in calls}) == 1:
        runs, steps = runs[:1], calls[0]
        weights = list(map(statistics.median, zip(*times, strict=True)))
        whole = statistics.median(map(sum, times))
    else:
        steps, weights = list(itertools.chain(*calls)), list(itertools.chain(*times))
        whole = statistics.mean(map(sum, times))
    total = sum(weights) or 1
    for step, weight in zip(steps, weights, strict=True):
        step.ms, step.share = weight * (whole / total), weight / total
    return runs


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


def grouped(pairs: Iterable[tuple[str, Step]]) -> dict[str, list[Step]]:
    groups: dict[str, list[Step]] = {}
    for name, step in pairs:
        groups.setdefault(name, []).append(step)
    return groups


def node_times(steps: Iterable[Step], runs: int) -> list[NodeTime]:
    nodes = []
    for name, calls in grouped((step.origin.node, step) for step in steps).items():
        slowest = max(calls, key=lambda step: step.span)
        ran_as = collections.Counter(step.ran_as for step in calls)
        node = NodeTime(
            name,
            slowest.origin.op_type,
            slowest.origin.module,
            total_ms(flattened(calls)),
            total_share(flattened(calls)),
            min(ran_as.values()) / runs,
            list(dict.fromkeys(other for step in calls for other in step.origin.fused)),
            list(ran_as),
            slowest.provider,
            slowest.origin.added,
            node_times((inner for step in calls for inner in step.inner), runs),
        )
        nodes.append(node)
    return sorted(nodes, key=lambda node: -node.ms)


def group_times(pairs: Iterable[tuple[str, Step]]) -> list[GroupTime]:
    groups = [
        GroupTime(name, total_ms(steps), total_share(steps), len({s.origin.node for s in steps}))
        for name, steps in grouped(pairs).items()
    ]
    return sorted(groups, key=lambda group: -group.ms)


def enclosing(module: str | None) -> list[str]:
    """For a.b.c, return a, a.b and a.b.c."""
    return list(itertools.accumulate((module or "").split("."), "{}.{}".format))


def block_times(steps: Sequence[Step]) -> list[GroupTime]:
    holders = {name for step in steps for name in enclosing(step.origin.module)[:-1]}
    groups = group_times(
        (name, step) for step in steps for name in enclosing(step.origin.module) if name in holders
    )
    # A block that holds nothing but one other would only repeat it.
    repeats = {(group.name.rpartition(".")[0], group.nodes) for group in groups}
    return [group for group in groups if (group.name, group.nodes) not in repeats]
