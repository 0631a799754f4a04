"""Converts a graph to half precision: by rules, by the user's wishes and by measuring."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from opgraft.conversion.half.casts import Halver, gives_floats
from opgraft.conversion.half.repair import Repair
from opgraft.conversion.half.rules import nodes_to_keep
from opgraft.conversion.kept import KeptNode, asked_for, listed
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.precisions import FLOAT16, Half
from opgraft.verification.reports import Case, Progress
from opgraft.verification.runnable import Runnable
from opgraft.verification.trials import Trial


def _is_fragile(node: ir.Node) -> bool:
    """Whether it can take ordinary values out of float16's range."""
    if node.op_type == "Mul":
        return not any(map(editing.is_weight, editing.inputs(node)))
    return node.op_type in ("Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt")


class Halving:
    """`cautious`: no real inputs will be measured."""

    def __init__(
        self,
        graph: ir.Model,
        keep_io: bool,
        patterns: Sequence[str],
        cautious: bool,
        half: Half = FLOAT16,
    ) -> None:
        self._halver = Halver(editing.at_opset(graph, half.opset), keep_io=keep_io, half=half)
        by_rule = nodes_to_keep(self._halver.model, cautious=cautious, half=half)
        self._reasons = by_rule | asked_for(graph, patterns)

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
        fragile = any(map(_is_fragile, self._halver.convertible.values()))
        if fragile and self._halver.half.has_short_range:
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
        computing = [
            node
            for node in self._halver.model.graph.all_nodes()
            if gives_floats(node) and node.op_type not in ("Constant", "If", "Loop", "Scan")
        ]
        formless = set(map(editing.name, computing)) - self._halver.convertible.keys()
        no_form = dict.fromkeys(formless, f"it has no {self._halver.half.name} form")
        return listed(computing, self._reasons | no_form)
