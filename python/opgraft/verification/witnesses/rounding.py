"""The two witnesses of rounding: the reference without it, and the reference with more of it."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, MOVING_OPS
from opgraft.onnx_model.io import serde
from opgraft.verification.reports import Outputs
from opgraft.verification.runnable import Runnable, with_inputs
from opgraft.verification.witnesses.dispute import Dispute, Evidence

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
# ONNX Runtime has float64 kernels for these. Other nodes, such as Conv, stay in float32.
_FLOAT64_OPS = (MOVING_OPS - {"DepthToSpace", "SpaceToDepth"}) | {
    *("Abs", "Add", "CumSum", "Div", "Exp", "Gemm", "Log", "MatMul", "Mul", "Neg", "Pow", "Relu"),
    *("Reciprocal", "ReduceMean", "ReduceSum", "Sigmoid", "Softmax", "Sqrt", "Sub", "Tanh"),
}
# A module's results that are off by more allowances are not worth copying it to float64.
_MOST_FROM_ROUNDING = 10

# Noise is uniform up to this share of each value: one unit in the last place. float32 gets a few,
# since each runtime adds in its own order. INT8's is for weights, and is one step of a typical one.
_NOISE = {
    "fp32": 2**-20,
    "tf32": 2**-10,
    "fp16": 2**-10,
    "bf16": 2**-7,
    "int8": 2**-6,
    "fp8": 2**-3,
}
_INT8_STEPS = 127
_NMS_OPS = ("FixedNms", "NonMaxSuppression")
_KEPT_BYTES = 1 << 24


def _in_float64(model: ir.Model) -> ir.Model:
    model = serde.copy(model)
    editor, wide = editing.Editor(model), dict[ir.Value, ir.Value]()
    for node in list(model.graph):
        if node.domain or node.op_type not in _FLOAT64_OPS or node.outputs[0].dtype != _FLOAT:
            continue
        for slot, value in enumerate(node.inputs):
            if value is not None and value.dtype == _FLOAT:
                wide[value] = wide.get(value) or editor.cast(value, _DOUBLE)
                node.replace_input_with(slot, wide[value])
        for value in node.outputs:
            uses, narrow = value.uses(), editor.cast(value, _FLOAT)
            editing.retype(value, _DOUBLE)
            wide[narrow] = value
            for user, slot in uses:
                user.replace_input_with(slot, narrow)
            if value.is_graph_output():
                editing.take_over_output(value, narrow)
    return model


def float64_run(dispute: Dispute) -> Iterator[Evidence]:
    """The tested model may be nearer to the true results than the float32 reference is."""
    trial, reference = dispute.trial, dispute.reference
    if dispute.limit.precision != "fp32" or any(math.isinf(one.share) for one in dispute.open):
        return
    if reference:
        yield Evidence(reference.like(_in_float64(reference.graph)).run(trial.inputs), True)
    elif trial.exact and all(found.share <= _MOST_FROM_ROUNDING for found in dispute.open):
        yield Evidence({**trial.expected, **trial.exact()}, True)


def _layers(reference: ir.Model, tested: ir.Model, precision: str) -> list[ir.Node]:
    """Only layers get noise. Where a lighter node loses digits, it must be kept in float32."""
    layers = [node for node in reference.graph if node.op_type in HEAVY_OPS]
    quantised = {
        user.name
        for node in tested.graph
        if node.op_type == "DequantizeLinear" and precision == "int8"
        for user in node.outputs[0].consumers()
    }
    return [node for node in layers if node.name in quantised] or layers


def _with_noise(reference: ir.Model, tested: ir.Model, precision: str) -> ir.Model | None:
    """Return a copy whose layers read and write noisy values, if it has any layers."""
    model = serde.copy(reference)
    editor, seeds = editing.Editor(model), itertools.count(1.0)

    def apply(after: list[ir.Node], op_type: str, *inputs: ir.Value, **options: float) -> ir.Value:
        result = ir.Value(name=editor.fresh("noisy"))
        after.append(ir.node(op_type, inputs, options, outputs=[result]))
        return result

    def noisy(value: ir.Value, size: float, of_range: bool) -> tuple[ir.Value, list[ir.Node]]:
        add = partial(apply, added := list[ir.Node]())
        noise = add("RandomUniformLike", value, low=-size, high=size, seed=next(seeds))
        scale = add("ReduceMax", add("Abs", value), keepdims=0) if of_range else value
        return add("Add", value, add("Mul", noise, scale)), added

    def disturb(node: ir.Node, slot: int, size: float, of_range: bool = False) -> None:
        if (value := node.inputs[slot]) is not None and value.dtype == _FLOAT:
            result, added = noisy(value, size, of_range)
            model.graph.insert_before(node, added)
            node.replace_input_with(slot, result)

    size, is_int8 = _NOISE[precision], precision == "int8"
    layers = _layers(model, tested, precision)
    readers = [use for node in layers if not is_int8 for use in node.outputs[0].uses()]
    for node, slot in readers:
        if node.graph is model.graph and node.op_type not in (*HEAVY_OPS, "Shape"):
            disturb(node, slot, size)
    for node in layers:
        disturb(node, 0, 1 / _INT8_STEPS if is_int8 else size, is_int8)
        disturb(node, min(1, len(node.inputs) - 1), size)
    # Equal scores are a tie in any precision.
    for node in [node for node in model.graph if node.op_type in _NMS_OPS]:
        disturb(node, 0, _NOISE["fp32"])
        disturb(node, 1, _NOISE["fp32"])
    return model if next(seeds) > 1 else None


def _noisy_runs(dispute: Dispute, reference: Runnable) -> Iterator[Outputs]:
    """Each dispute has a session of its own, whose noise then depends on no earlier run."""
    following = with_inputs(reference.graph, dispute.choices)
    if noisy := _with_noise(following, dispute.model, dispute.limit.precision):
        runnable = reference.like(noisy)
        while True:
            yield runnable.run({**dispute.trial.inputs, **dispute.choices})


def unstable_value(dispute: Dispute) -> Iterator[Evidence]:
    """A trained network has a few results, such as an unsure box, that any rounding moves far."""
    if dispute.reference is None:
        return
    # A repair tries many graphs on one trial. INT8's noise depends on the layers that each has.
    reusable = not dispute.choices and dispute.limit.precision != "int8"
    kept = dispute.trial.noisy_runs.setdefault(dispute.limit.precision, []) if reusable else []
    runs = itertools.chain(
        list(kept), itertools.islice(_noisy_runs(dispute, dispute.reference), len(kept), None)
    )
    for number in itertools.count():
        if not dispute.comparison.needs_noise(number) or (outputs := next(runs, None)) is None:
            return
        size = sum(getattr(value, "nbytes", 0) for value in outputs.values())
        if number == len(kept) and size * (number + 1) < _KEPT_BYTES:
            kept.append(outputs)
        yield Evidence(outputs)
