"""Converts a graph to half precision: by rules, by the user's wishes and by measuring."""

from collections.abc import Sequence

import onnx_ir as ir

from opgraft.conversion.baseline import Baseline
from opgraft.conversion.half.casts import CastInserter, gives_floats
from opgraft.conversion.half.repair import Repair
from opgraft.conversion.half.rules import nodes_to_keep
from opgraft.conversion.kept_fp32 import KeptNode, asked_for, listed
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.precisions import Half
from opgraft.onnx_model.passes.opset import at_opset
from opgraft.verification.reports import Case, Progress


def _is_fragile(node: ir.Node) -> bool:
    """Whether it can take ordinary values out of float16's range."""
    if node.op_type == "Mul":
        return not any(map(editing.is_weight, editing.inputs(node)))
    return node.op_type in ("Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt")


class HalfPrecisionConverter:
    """`cautious`: no real inputs will be measured."""

    def __init__(
        self, graph: ir.Model, half: Half, patterns: Sequence[str], keep_io: bool, cautious: bool
    ) -> None:
        self._inserter = CastInserter(at_opset(graph, half.opset), keep_io=keep_io, half=half)
        by_rule = nodes_to_keep(self._inserter.model, cautious=cautious, half=half)
        self._reasons = by_rule | asked_for(graph, patterns)

    def repair(self, baseline: Baseline, progress: Progress | None) -> list[Case]:
        """Keep in float32 what the baseline's trials need, and return their comparisons."""
        repair = Repair(self._inserter, baseline, self._reasons, progress)
        cases = repair.run()
        measured = len(repair.kept)
        fragile = any(map(_is_fragile, self._inserter.convertible.values()))
        if fragile and self._inserter.half.has_short_range:
            for trial in baseline.extremes():
                repair.harden(trial)
        if len(repair.kept) > measured:
            cases = repair.run()
        self._reasons = repair.kept
        return cases

    def result(self) -> ir.Model:
        return self._inserter.convert(self._reasons)

    def kept(self) -> list[KeptNode]:
        """List the nodes that compute floats and stay in float32, in the graph's order."""
        computing = [
            node
            for node in self._inserter.model.graph.all_nodes()
            if gives_floats(node) and node.op_type not in ("Constant", "If", "Loop", "Scan")
        ]
        formless = set(map(editing.name, computing)) - self._inserter.convertible.keys()
        no_form = dict.fromkeys(formless, f"it has no {self._inserter.half.name} form")
        return listed(computing, self._reasons | no_form)
