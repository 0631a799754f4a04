"""The two witnesses of rounding: the reference without it, and the reference with more of it."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, MOVING_OPS
from opgraft.verification.reports import Outputs
from opgraft.verification.runnable import ModelCopy, Runnable
from opgraft.verification.witnesses.dispute import Dispute

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
# ONNX Runtime has float64 kernels for these. Other nodes, such as Conv, stay in float32.
_FLOAT64_OPS = (MOVING_OPS - {"DepthToSpace", "SpaceToDepth"}) | {
    *("Abs", "Add", "CumSum", "Div", "Exp", "Gemm", "Log", "MatMul", "Mul", "Neg", "Pow", "Relu"),
    *("Reciprocal", "ReduceMean", "ReduceSum", "Sigmoid", "Softmax", "Sqrt", "Sub", "Tanh"),
}
# A module's results that are off by more allowances are not worth copying it to float64.
_MOST_FROM_ROUNDING = 10

# Noise is uniform up to this power of two of each value: one unit in the last place. float32 gets a
# few, since each runtime adds in its own order. INT8's is one step of a typical weight.
_NOISE = {"fp32": -20, "tf32": -10, "fp16": -10, "bf16": -7, "int8": -6, "fp8": -3}
_INT8_STEPS = 127
NMS_OPS = ("FixedNms", "NonMaxSuppression")
_KEPT_BYTES = 1 << 24


def _in_float64(model: ir.Model) -> ir.Model:
    copy, wide = ModelCopy(model), dict[ir.Value, ir.Value]()
    for node in list(copy.graph):
        if node.domain or node.op_type not in _FLOAT64_OPS or node.outputs[0].dtype != _FLOAT:
            continue
        for slot, value in enumerate(node.inputs):
            if value is not None and value.dtype == _FLOAT:
                wide[value] = wide.get(value) or copy.cast(value, _DOUBLE)
                node.replace_input_with(slot, wide[value])
        for value in node.outputs:
            uses, narrow = value.uses(), copy.cast(value, _FLOAT)
            editing.retype(value, _DOUBLE)
            wide[narrow] = value
            for user, slot in uses:
                user.replace_input_with(slot, narrow)
            if value.is_graph_output():
                editing.take_over_output(value, narrow)
    return copy.model


def float64_run(dispute: Dispute, reference: Runnable | None) -> None:
    """The tested model may be nearer to the true results than the float32 reference is."""
    trial, worst = dispute.trial, max(one.share for one in dispute.open)
    if dispute.limit.precision != "fp32" or math.isinf(worst):
        return
    if reference:
        exact = reference.like(_in_float64(reference.graph))
        dispute.hold_to(exact.run(trial.inputs), "float64 run")
    elif trial.exact and worst <= _MOST_FROM_ROUNDING:
        dispute.hold_to({**trial.expected, **trial.exact()}, "float64 run")


def _layers(reference: ir.Graph, tested: ir.Graph, precision: str) -> list[ir.Node]:
    """Only layers get noise. Where a lighter node loses digits, it must be kept in float32."""
    layers = [node for node in reference if node.op_type in HEAVY_OPS]
    rounding = [n for n in tested if n.op_type == "DequantizeLinear" and precision == "int8"]
    quantised = {user.name for node in rounding for user in node.outputs[0].consumers()}
    return [node for node in layers if node.name in quantised] or layers


def _add_noise(copy: ModelCopy, tested: ir.Model, precision: str) -> bool:
    """Make the layers read and write noisy values, and say whether there are any."""
    seeds = itertools.count(1.0)

    def disturb(node: ir.Node, slot: int, size: float, of_range: bool = False) -> None:
        if (value := node.inputs[slot]) is not None and value.dtype == _FLOAT:
            add = partial(copy.add, before=node)
            noise = add("RandomUniformLike", value, low=-size, high=size, seed=next(seeds))
            scale = add("ReduceMax", add("Abs", value), keepdims=0) if of_range else value
            node.replace_input_with(slot, add("Add", value, add("Mul", noise, scale)))

    size, is_int8 = 2.0 ** _NOISE[precision], precision == "int8"
    layers = _layers(copy.graph, tested.graph, precision)
    for node, slot in [use for layer in layers if not is_int8 for use in layer.outputs[0].uses()]:
        if node.graph is copy.graph and node.op_type not in (*HEAVY_OPS, "Shape"):
            disturb(node, slot, size)
    for node in layers:
        disturb(node, 0, 1 / _INT8_STEPS if is_int8 else size, is_int8)
        disturb(node, min(1, len(node.inputs) - 1), size)
    # Equal scores are a tie in any precision.
    for node, slot in itertools.product([n for n in copy.graph if n.op_type in NMS_OPS], (0, 1)):
        disturb(node, slot, 2.0 ** _NOISE["fp32"])
    return next(seeds) > 1


def _noisy_runs(dispute: Dispute, reference: Runnable, precision: str) -> Iterator[Outputs]:
    """Each dispute has a session of its own, whose noise then depends on no earlier run."""
    if _add_noise(copy := ModelCopy(reference.graph, dispute.choices), dispute.model, precision):
        runnable = reference.like(copy.model)
        while True:
            yield runnable.run({**dispute.trial.inputs, **dispute.choices})


def unstable_value(dispute: Dispute, reference: Runnable | None) -> None:
    """A trained network has a few results, such as an unsure box, that any rounding moves far."""
    if reference is None:
        return
    # A repair tries many graphs on one trial. INT8's noise depends on the layers that each has.
    precision = dispute.limit.precision
    reusable = not dispute.choices and precision != "int8"
    kept = dispute.trial.noisy_runs.setdefault(precision, []) if reusable else []
    new = itertools.islice(_noisy_runs(dispute, reference, precision), len(kept), None)
    runs = itertools.chain(list(kept), new)
    for number in itertools.count():
        is_needed = dispute.open and dispute.comparison.needs_noise(number)
        if not is_needed or (outputs := next(runs, None)) is None:
            return
        size = sum(getattr(value, "nbytes", 0) for value in outputs.values())
        if number == len(kept) and size * (number + 1) < _KEPT_BYTES:
            kept.append(outputs)
        dispute.admit(outputs, "unstable value")
