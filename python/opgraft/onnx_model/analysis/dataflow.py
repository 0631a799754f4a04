"""Which values depend on which, into subgraphs and out of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from opgraft.onnx_model import editing

# Where the speed comes from.
HEAVY_OPS = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
# These keep every element of their first input, in order.
RESHAPING_OPS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# These only pick and move elements.
MOVING_OPS = RESHAPING_OPS | {
    *("Concat", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "Pad", "Slice"),
    *("SpaceToDepth", "Split", "Tile", "Transpose", "Where"),
}
# Their results are among their inputs' values, so they round nothing.
EXACT_OPS = MOVING_OPS | {"Abs", "MaxPool", "Neg", "Relu"}
_READING_NO_VALUES = {"Shape", "Size"}

# From, to, and the node that computes one from the other. None: a subgraph hands the value over.
Step = tuple[ir.Value, ir.Value, ir.Node | None]
Allowed = Callable[[ir.Value, ir.Value, ir.Node | None], bool]
Reached = dict[ir.Value, ir.Value]


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [body for _, body in editing.subgraphs(node)]


def reads(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and every value that its subgraphs read."""
    found = editing.inputs(node)
    for body in bodies(node):
        found += [value for inner in body for value in reads(inner)]
    return found


def _handed_over(node: ir.Node, body: ir.Graph) -> Iterator[tuple[ir.Value | None, ir.Value]]:
    lead = int(node.op_type == "Loop")  # its body also takes a counter, and returns a condition
    carried = len(node.inputs) - (lead or node.attributes.get_int("num_scan_inputs", 0) or 0)
    yield from zip(node.inputs, body.inputs, strict=False)
    yield from zip(body.outputs[lead:], node.outputs, strict=False)
    if node.op_type in ("Loop", "Scan"):
        yield from zip(body.outputs[:carried], body.inputs[lead:], strict=False)


def _steps(node: ir.Node) -> Iterator[Step]:
    if subgraphs := bodies(node):
        for body in subgraphs:
            yield from ((a, b, None) for a, b in _handed_over(node, body) if a is not None)
        conditions = {"If": node.inputs, "Loop": [*node.inputs[:2], *subgraphs[0].outputs[:1]]}
        sources = [value for value in conditions.get(node.op_type, ()) if value is not None]
    else:
        sources = [] if node.op_type in _READING_NO_VALUES else editing.inputs(node)
    yield from ((a, b, node) for a in sources for b in editing.outputs(node))


class Flow:
    def __init__(self, model: ir.Model) -> None:
        self._after: dict[ir.Value, list[Step]] = defaultdict(list)
        self._before: dict[ir.Value, list[Step]] = defaultdict(list)
        for node in model.graph.all_nodes():
            for step in _steps(node):
                self._after[step[0]].append(step)
                self._before[step[1]].append(step)

    def downstream(self, starts: Iterable[ir.Value], allowed: Allowed | None = None) -> Reached:
        """Map the starts, and each value that follows from one by allowed steps, to that start."""
        return self._spread(starts, allowed, forwards=True)

    def upstream(self, starts: Iterable[ir.Value], allowed: Allowed | None = None) -> Reached:
        return self._spread(starts, allowed, forwards=False)

    def _spread(
        self, starts: Iterable[ir.Value], allowed: Allowed | None, forwards: bool
    ) -> Reached:
        reached = {value: value for value in starts}
        waiting, steps = list(reached), self._after if forwards else self._before
        while waiting:
            value = waiting.pop()
            for step in steps.get(value, ()):
                other = step[1] if forwards else step[0]
                if other not in reached and (allowed is None or allowed(*step)):
                    reached[other] = reached[value]
                    waiting.append(other)
        return reached


def only_moves(_: ir.Value, __: ir.Value, node: ir.Node | None) -> bool:
    return node is None or node.op_type in MOVING_OPS
