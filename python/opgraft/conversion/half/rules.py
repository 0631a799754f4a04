"""Finds the nodes that must stay in float32 whatever a measurement says, each with its reason."""

import math
import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from opgraft.conversion.kept_fp32 import Reasons
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, Flow, only_moves
from opgraft.onnx_model.analysis.precisions import FLOAT16, HalfFormat, is_quantised
from opgraft.operators.base import nodes

_SUMS = {"CumSum", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
# These overflow float16 on ordinary data, which generated inputs may not show.
_GROWING = _SUMS | {"Exp", "Pow"}
# These bring a value of any size back into float16's range.
_BOUNDING = {"Cos", "Div", "Erf", "Log", "LogSoftmax", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"}
_BOUNDING |= {f"{kind}Normalization" for kind in ("Group", "Instance", "Layer", "Lp", "RMS")}
_STEPS = {"Ceil", "Floor", "Mod", "Round"}
# The inputs that hold boxes or positions. float16 is a whole pixel out beyond 2048.
_COORDINATES = {
    "GridSample": (1,),
    "MaxRoiPool": (1,),
    "NonMaxSuppression": (0,),
    "Range": (0, 1, 2),
    "RoiAlign": (1,),
}
# These stay float32 beside a float16 image.
_SCALES = {"Resize": (1, 2), "Upsample": (1,)}
# A product with a matrix this small moves boxes around; a larger one predicts them. A vector
# only scales them, as a rotary embedding's frequencies do.
_LARGEST_TRANSFORM = 64
_LARGEST_LOSS = 0.01
_INLINED = re.compile(r".*?_standard(_\d+)?/")

FLOAT = ir.DataType.FLOAT


def _is_wide_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer() and value.dtype.bitwidth > 8


def _is_layer(node: ir.Node | None) -> bool:
    if node is None or node.op_type not in HEAVY_OPS:
        return False
    shapes = [v.const_value.shape.numpy() for v in editing.inputs(node) if v.const_value]
    return node.op_type not in ("MatMul", "Einsum") or any(
        math.prod(shape) > max(_LARGEST_TRANSFORM, *shape) for shape in shapes
    )


def wide_slots(node: ir.Node) -> tuple[int, ...]:
    """Return the inputs that stay float32 while the node itself runs in half precision."""
    if node.domain != nodes.DOMAIN:
        return _SCALES.get(node.op_type, ())
    record = nodes.record_of(node)
    return tuple(map(record.description.input_names.index, record.float32_inputs))


def _inputs_at(node: ir.Node, slots: tuple[int, ...]) -> list[ir.Value]:
    return [v for slot, v in enumerate(node.inputs) if v is not None and slot in slots]


def _read_by_choosing_forms(model: ir.Model) -> Iterator[ir.Value]:
    """An inlined standard form that gives only indices, as an NMS does, must see exact boxes."""
    forms: dict[str, list[ir.Node]] = {}
    for node in model.graph.all_nodes():
        if prefix := _INLINED.match(editing.name(node)):
            forms.setdefault(prefix[0], []).append(node)
    for members in forms.values():
        inside = set(members)
        made = [value for node in members for value in editing.outputs(node)]
        leaving = [
            value
            for value in made
            if value in model.graph.outputs or not inside.issuperset(value.consumers())
        ]
        if all(map(_is_wide_integer, leaving)):
            yield from (*made, *(value for node in members for value in editing.inputs(node)))


def _loss(array: np.typing.NDArray[np.float32], half: HalfFormat) -> str | None:
    """Say what `half` would do to a constant as a whole. Measuring finds the subtler losses."""
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    if not math.isfinite(peak):
        return _loss(array[np.isfinite(array)], half)
    if peak > half.largest:
        return f"holds {peak:.6g}, which would overflow {half.name}"
    if abs(float(half.dtype.type(peak)) - peak) > _LARGEST_LOSS * peak:
        return f"holds at most {peak:.3g}, which is too small for {half.name}"
    # From 2²⁴ on every float32 is a whole number, as is a fill such as -1e9.
    counts = half.whole_up_to < peak < 2**24 and (array % 1 == 0).all()
    if counts and (array.astype(half.dtype) != array).any():
        return f"holds whole numbers that {half.name} would round"
    return None


def _lossy_constants(model: ir.Model, half: HalfFormat) -> Iterator[tuple[ir.Value, str]]:
    for value in editing.all_values(model):
        node, held = value.producer(), []
        if value.dtype != FLOAT:
            continue
        if value.const_value is not None:
            held = [value.const_value.numpy()]
        elif node and node.domain == nodes.DOMAIN:
            held = list(map(np.array, nodes.record_of(node).magnitudes(nodes.node_options(node))))
        elif node and node.op_type == "ConstantOfShape" and "value" in node.attributes:
            held = [node.attributes["value"].value.numpy()]
        elif node and node.op_type in ("Clip", "Pad") and node.attributes:  # before opset 11
            held = [np.array(a.value) for a in node.attributes.values() if type(a.value) is float]
        if loss := next(filter(None, (_loss(array, half) for array in held)), None):
            yield value, f"{editing.name(node or value)!r} {loss}"


def _sums_a_dynamic_size(node: ir.Node) -> bool:
    data = editing.inputs(node)
    shape = editing.inferred_shape(data[0])
    if shape is None:
        return True
    axes = node.attributes.get_ints("axes") or range(len(shape))
    if len(data) > 1 and (constant := editing.constant(data[1])) is not None:
        axes = constant.numpy().ravel().tolist() or axes
    return any(shape.is_dynamic(axis) for axis in axes if -len(shape) <= axis < len(shape))


def _unbounded(model: ir.Model, cautious: bool, half: HalfFormat) -> Iterator[tuple[ir.Value, str]]:
    """Yield the floats that `half` may not hold, on some input or at some size."""
    yield from _lossy_constants(model, half)
    for node in model.graph.all_nodes():
        given, label = editing.inputs(node), repr(node.name)
        if not node.outputs or node.outputs[0].dtype != FLOAT:
            continue
        if node.op_type in ("Cast", "CastLike") and _is_wide_integer(given[0]):
            yield node.outputs[0], f"{label} makes floats of integers, which must stay exact"
        elif node.op_type in _STEPS or node.op_type == "Range":
            yield node.outputs[0], f"{label} gives whole numbers, which must stay exact"
        elif not half.has_short_range:
            continue
        elif node.op_type in _SUMS and _sums_a_dynamic_size(node):
            yield node.outputs[0], f"{label} adds up a dynamic size, and so may overflow"
        elif node.op_type in _GROWING and cautious:
            yield node.outputs[0], f"{label} may overflow on real inputs, and none were given"


def positions(model: ir.Model, flow: Flow) -> dict[ir.Value, ir.Value]:
    """Find the floats that become coordinates or indices, back to the last learned layer."""
    starts = list(_read_by_choosing_forms(model))
    for node in model.graph.all_nodes():
        starts += _inputs_at(node, (*_COORDINATES.get(node.op_type, ()), *wide_slots(node)))
        cast = node.op_type in ("Cast", "CastLike") and _is_wide_integer(node.outputs[0])
        if cast or node.op_type in (*_STEPS, "Equal"):
            starts += editing.inputs(node)[: 1 if cast else None]
    return flow.upstream(
        (value for value in starts if value.dtype == FLOAT),
        lambda source, _, node: source.dtype == FLOAT and not _is_layer(node),
    )


def _around_quantisation(model: ir.Model, flow: Flow) -> Iterator[ir.Node]:
    """A Cast between these and their Q or DQ nodes would break the runtimes' fused kernels."""
    marks = [node for node in model.graph.all_nodes() if is_quantised(node.op_type)]
    read = [value for node in marks for value in editing.inputs(node) if value.dtype == FLOAT]
    made = [value for node in marks for value in editing.outputs(node) if value.dtype == FLOAT]
    users = [user for value in flow.downstream(made, only_moves) for user in value.consumers()]
    yield from (*marks, *users, *filter(None, (value.producer() for value in read)))


def nodes_to_keep(model: ir.Model, *, cautious: bool, half: HalfFormat = FLOAT16) -> Reasons:
    """`cautious`: no real inputs will be measured."""
    flow, reasons = Flow(model), Reasons()

    def keep(node: ir.Node | None, reason: str) -> None:
        if node is not None:
            reasons.setdefault(editing.name(node), reason)

    for quantised in _around_quantisation(model, flow):
        keep(quantised, "it belongs to a quantised layer")
    for value in positions(model, flow):
        keep(value.producer(), "its result becomes coordinates or indices")
    for node in model.graph.all_nodes():
        if node.op_type in _COORDINATES:
            keep(node, "it reads coordinates")

    why = dict(reversed(list(_unbounded(model, cautious, half))))
    direct = flow.downstream(why, only_moves)

    def takes_it_wide(value: ir.Value, node: ir.Node | None) -> bool:
        if node is None:
            return True
        if node.op_type not in HEAVY_OPS:
            exempt = wide_slots(node)
            return any(v is value and slot not in exempt for slot, v in enumerate(node.inputs))
        # A heavy node takes float16 from a float32 neighbour, since that is where the speed is.
        if value in direct and direct[value].is_initializer():
            return True
        transforms = value in direct or any(map(editing.is_weight, editing.inputs(node)))
        return transforms and not _is_layer(node)

    def stays_wide(source: ir.Value, result: ir.Value, node: ir.Node | None) -> bool:
        bounded = node is not None and node.op_type in _BOUNDING
        if node is not None and node.op_type == "Div" and source is node.inputs[0]:
            bounded = not any(editing.is_weight(value) for value in editing.inputs(node))
        return result.dtype == FLOAT and not bounded and takes_it_wide(source, node)

    for value, start in flow.downstream(why, stays_wide).items():
        keep(value.producer(), why[start])
        for user in value.consumers():
            if takes_it_wide(value, user):
                keep(user, why[start])
    return reasons
