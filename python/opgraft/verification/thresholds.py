"""Allows for values that rest on a threshold of one of our nodes, which may fall either way."""

from functools import partial

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.passes import rewrites
from opgraft.operators.base import calling, nodes
from opgraft.operators.base.arrays import Array
from opgraft.verification.comparison import TOLERANCES, Outputs
from opgraft.verification.runnable import Feed, Runnable
from opgraft.verification.scales import scale_of


def is_coarse(tolerance: float) -> bool:
    return tolerance > TOLERANCES["tf32"]


def with_shifted_thresholds(
    graph: Runnable, feed: Feed, forced: Feed, tolerance: float
) -> list[Outputs]:
    """Run with the thresholds moved either way. What then changes rests on a tie."""
    if not nodes.custom_nodes(graph.outline):
        return []
    shift = partial(rewrites.shift_thresholds, rounds_inputs=is_coarse(tolerance))
    return [
        graph.run_altered(feed, forced, edit=partial(shift, amount=amount))
        for amount in (tolerance / 4, -tolerance / 4)
    ]


def _near_the_threshold(node: ir.Node, x: Array, window: float) -> Array | None:
    proto = ir.to_proto(node)
    record, options = nodes.record_of(proto), nodes.node_options(proto)
    above, below = (record.shifted(options, amount, True) for amount in (window, -window))
    if above is None or below is None:
        return None
    near = np.not_equal(*(calling.call(record.description, [x], o)[0] for o in (above, below)))
    return near if near.shape == x.shape else None


def _splice(editor: editing.Editor, node: ir.Node, x: Array, y: Array, slack: Array) -> None:
    """Give the node the result `y` wherever its input is within `slack` of `x`."""
    graph, (own_x,), (own_y,) = node.graph, editing.inputs(node), node.outputs
    assert graph is not None and own_y.dtype is not None
    dtype = own_y.dtype.numpy()
    added: list[ir.Node] = []

    def add(op_type: str, *inputs: ir.Value | Array) -> ir.Value:
        values = []
        for given in inputs:
            if isinstance(given, np.ndarray):
                held = ir.Tensor(given.astype(dtype), name=editor.fresh("tested"))
                given = ir.val(held.name, held.dtype, held.shape, const_value=held)
                graph.register_initializer(given)
            values.append(given)
        added.append(ir.node(op_type, values, outputs=[ir.Value(name=editor.fresh("tie"))]))
        return added[-1].outputs[0]

    uses = own_y.uses()
    result = add("Where", add("Less", add("Abs", add("Sub", own_x, x)), slack), y, own_y)
    result.type = own_y.type
    graph.insert_after(node, added)
    for user, slot in uses:
        user.replace_input_with(slot, result)
    if own_y.is_graph_output():
        editing.take_over_output(own_y, result)


def following_its_ties(
    reference: Runnable, tested: Runnable, feed: Feed, tolerance: float
) -> Runnable:
    """Return the reference, made to fall as the tested model does at each elementwise threshold.

    In half precision so many values are near one that an allowance for them all would hide faults.
    """
    graph = editing.copy(reference.graph)
    twins = {n.name: n for n in tested.graph.graph if n.domain == nodes.DOMAIN}
    ours = [n for n in graph.graph if n.domain == nodes.DOMAIN and n.name in twins]
    editor, spliced = editing.Editor(graph), False
    pairs = {
        node: [
            editing.name(v) for v in (*editing.inputs(twins[node.name]), *twins[node.name].outputs)
        ]
        for node in ours
        if len(node.inputs) == len(node.outputs) == 1 and node.outputs[0].dtype is not None
    }
    found = tested.values(feed, {n for pair in pairs.values() for n in pair}) if pairs else {}
    for node, names in pairs.items():
        x, y = (found[name] for name in names)
        window = tolerance * max(scale_of(x).typical, 0.5)
        if (near := _near_the_threshold(node, x, window)) is not None:
            _splice(editor, node, x, y, near * (window + tolerance * np.abs(np.nan_to_num(x))))
            spliced = True
    return reference.like(graph) if spliced else reference
