"""The nodes that a conversion leaves in float32: those that the user names, and the list of all."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opgraft.conversion.half.rules import Reasons
from opgraft.errors import ArgumentError, choices
from opgraft.onnx_model import editing


@dataclass(frozen=True)
class KeptNode:
    """A node that stays in float32, and why."""

    node: str  # its name in the graph
    op_type: str  # such as "Softmax"
    module: str | None  # in PyTorch, where the export recorded it
    reason: str  # in a few words


def listed(nodes: Iterable[ir.Node], reasons: Reasons) -> list[KeptNode]:
    return [
        KeptNode(name, node.op_type, node.metadata_props.get(editing.MODULE_KEY), reasons[name])
        for node in nodes
        if (name := editing.name(node)) in reasons
    ]


def read_patterns(keep_fp32: str | Sequence[str], precision: str | None) -> list[str]:
    patterns = [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32
    if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
        raise ArgumentError(
            f"keep_fp32 must be a list of patterns such as 'Softmax', got {keep_fp32!r}"
        )
    if patterns and precision in (None, "fp32"):
        raise ArgumentError("--keep-fp32 needs --precision fp16, bf16 or int8")
    return list(patterns)


def _labels(node: ir.Node) -> list[str]:
    """Its name, its type, and its module with each module around that."""
    parts = node.metadata_props.get(editing.MODULE_KEY, "").split(".")
    modules = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return [editing.name(node), node.op_type, *filter(None, modules)]


def asked_for(model: ir.Model, patterns: Sequence[str]) -> Reasons:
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
