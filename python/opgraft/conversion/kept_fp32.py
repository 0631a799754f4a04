"""The nodes that a conversion leaves in float32: naming them, finding few, and listing them."""

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opgraft.errors import ArgumentError, choices
from opgraft.onnx_model import editing
from opgraft.operators.base.nodes import MODULE_KEY

Reasons = dict[str, str]  # why each node is kept, by its name

# A GPU adds in another order, and other inputs round otherwise. So some allowance is left over.
SHARE = 0.9
SHARE_AFTER_ONE_FAULT = 0.5

# Tests that pruning may spend: always this many, and more where the graph is small.
_FEWEST_TESTS = 10
_TESTED_NODES = 1200


@dataclass(frozen=True)
class KeptNode:
    """A node that stays in float32, and why."""

    node: str  # its name in the graph
    op_type: str  # such as "Softmax"
    module: str | None  # in PyTorch, where the export recorded it
    reason: str  # in a few words


def listed(nodes: Iterable[ir.Node], reasons: Reasons) -> list[KeptNode]:
    return [
        KeptNode(name, node.op_type, node.metadata_props.get(MODULE_KEY), reasons[name])
        for node in nodes
        if (name := editing.name(node)) in reasons
    ]


def read_patterns(keep_fp32: str | Sequence[str], precision: str | None) -> list[str]:
    patterns = [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32
    if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
        raise ArgumentError(
            f"`keep_fp32` must be a list of patterns such as 'Softmax', got {keep_fp32!r}"
        )
    if patterns and precision in (None, "fp32"):
        raise ArgumentError("`keep_fp32` needs `precision` fp16, bf16 or int8")
    return list(patterns)


def _labels(node: ir.Node) -> list[str]:
    """Its name, its type, and its module with each module around that."""
    parts = node.metadata_props.get(MODULE_KEY, "").split(".")
    modules = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return [editing.name(node), node.op_type, *filter(None, modules)]


def asked_for(model: ir.Model, patterns: Sequence[str]) -> Reasons:
    labels, reasons = [_labels(node) for node in model.graph.all_nodes()], Reasons()
    for pattern in patterns:
        found = [own[0] for own in labels if pattern in own or fnmatch.filter(own, pattern)]
        if not found:
            raise ArgumentError(
                f"`keep_fp32` {pattern!r} matches no node's name, type or module; "
                f"{choices(pattern, sorted({own[1] for own in labels}))}"
            )
        reasons |= dict.fromkeys(found, f"it matches {pattern!r}")
    return reasons


def fewest(ranked: Sequence[str], passes: Callable[[Sequence[str]], bool], nodes: int) -> list[str]:
    """Find a small set that passes a costly test. All of `ranked` pass, the likeliest first."""
    low, high = 0, min(2, len(ranked))
    while high < len(ranked) and not passes(ranked[:high]):
        low, high = high, min(2 * high, len(ranked))
    chosen, size = list(ranked[:high]), max((high - low) // 2, 1)
    budget = max(_FEWEST_TESTS, _TESTED_NODES // max(nodes, 1))
    # Leave out ever shorter runs, the least likely first.
    while size and budget:
        end = len(chosen)
        while end > 0 and budget and len(chosen) > 1:
            start = max(end - size, 0)
            rest, budget = chosen[:start] + chosen[end:], budget - 1
            if rest and passes(rest):
                chosen = rest
            end = start
        size //= 2
    return chosen
