"""Converts a graph to float16: by rules, by the user's wishes and, where it can, by measuring."""

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opgraft.checking.reports import Case, Progress
from opgraft.checking.runnable import Runnable
from opgraft.checking.trials import Trial
from opgraft.conversion.repair import Repair
from opgraft.errors import ArgumentError, choices
from opgraft.graph import editing
from opgraft.graph.precision import Halver, gives_floats
from opgraft.graph.precision_plan import Reasons, nodes_to_keep


@dataclass(frozen=True)
class KeptNode:
    node: str
    op_type: str
    module: str | None
    reason: str


def read_patterns(keep_fp32: str | Sequence[str], precision: str | None) -> list[str]:
    patterns = [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32
    if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
        raise ArgumentError(
            f"keep_fp32 must be a list of patterns such as 'Softmax', got {keep_fp32!r}"
        )
    if patterns and precision != "fp16":
        raise ArgumentError("--keep-fp32 needs --precision fp16")
    return list(patterns)


def _labels(node: ir.Node) -> list[str]:
    """Its name, its type, and its module with each module around that."""
    parts = node.metadata_props.get(editing.MODULE_KEY, "").split(".")
    modules = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return [editing.name(node), node.op_type, *filter(None, modules)]


def _asked_for(model: ir.Model, patterns: Sequence[str]) -> Reasons:
    labels, reasons = [_labels(node) for node in model.graph.all_nodes()], Reasons()
    for pattern in patterns:
        found = [own[0] for own in labels if pattern in own or fnmatch.filter(own, pattern)]
        if not found:
            raise ArgumentError(
                f"--keep-fp32 {pattern!r} matches no node's name, type or module; "
                f"{choices(pattern, sorted({own[1] for own in labels}))}"
            )
        reasons |= dict.fromkeys(found, f"it matches {pattern!r}")
    return reasons


def _is_fragile(node: ir.Node) -> bool:
    """Whether it can take ordinary values out of float16's range."""
    if node.op_type == "Mul":
        return not any(map(editing.is_weight, editing.inputs(node)))
    return node.op_type in ("Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt")


class Halving:
    """`cautious`: no real inputs will be measured."""

    def __init__(
        self, graph: ir.Model, keep_io: bool, patterns: Sequence[str], cautious: bool
    ) -> None:
        self._halver = Halver(graph, keep_io=keep_io)
        self._reasons = nodes_to_keep(self._halver.model, cautious=cautious) | _asked_for(
            graph, patterns
        )

    def repair(
        self,
        reference: Runnable,
        trials: Callable[[], Iterable[Trial]],
        tolerance: float | None,
        progress: Progress | None,
        extremes: Iterable[Trial] = (),
    ) -> list[Case]:
        repair = Repair(self._halver, reference, self._reasons, tolerance, progress)
        cases = repair.run(trials)
        measured = len(repair.kept)
        if any(map(_is_fragile, self._halver.convertible.values())):
            for trial in extremes:
                repair.harden(trial)
        if len(repair.kept) > measured:
            cases = repair.run(trials)
        self._reasons = repair.kept
        return cases

    def result(self) -> ir.Model:
        return self._halver.halve(self._reasons)

    def kept(self) -> list[KeptNode]:
        """List the nodes that compute floats and stay in float32, in the graph's order."""
        found = []
        for node in self._halver.model.graph.all_nodes():
            name = editing.name(node)
            reason = (
                self._reasons.get(name)
                if name in self._halver.convertible
                else "it has no float16 form"
            )
            if (
                reason
                and gives_floats(node)
                and node.op_type not in ("Constant", "If", "Loop", "Scan")
            ):
                module = node.metadata_props.get(editing.MODULE_KEY)
                found.append(KeptNode(name, node.op_type, module, reason))
        return found
