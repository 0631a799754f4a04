"""The nodes that a conversion leaves in float32: by the user's wish, by a search, and by rule."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opgraft.errors import ArgumentError, choices
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, Flow, only_moves
from opgraft.onnx_model.analysis.precisions import HalfFormat, is_quantised
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array

Reasons = dict[str, str]  # why each node is kept, by its name

# A GPU adds in another order, and other inputs round otherwise. So some allowance is left over.
SHARE = 0.9
SHARE_AFTER_ONE_FAULT = 0.5

# Tests that pruning may spend: always this many, and more where the graph is small.
_FEWEST_TESTS = 10
_TESTED_NODES = 1200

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


@dataclass(frozen=True)
class KeptNode:
    """A node that stays in float32, and why."""

    node: str  # its name in the graph
    op_type: str  # such as "Softmax"
    module: str | None  # in PyTorch, where the export recorded it
    reason: str  # in a few words


def listed(candidates: Iterable[ir.Node], reasons: Reasons) -> list[KeptNode]:
    return [
        KeptNode(name, node.op_type, node.metadata_props.get(nodes.MODULE_KEY), reasons[name])
        for node in candidates
        if (name := editing.name(node)) in reasons
    ]


def read_names(option: str, given: str | Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Iterable) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"`{option}` must be a name or a list of names, got {given!r}")
    return list(names)


def read_patterns(keep_fp32: str | Sequence[str], precision: str | None) -> list[str]:
    if keep_fp32 and precision in (None, "fp32"):
        raise ArgumentError("`keep_fp32` needs `precision` fp16, bf16 or int8")
    return read_names("keep_fp32", keep_fp32)


def _labels(node: ir.Node) -> list[str]:
    """Its name, its type, and its module with each module around that."""
    parts = node.metadata_props.get(nodes.MODULE_KEY, "").split(".")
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


def fewest(ranked: Sequence[str], passes: Callable[[Sequence[str]], bool], size: int) -> list[str]:
    """Find a small set that passes a costly test. All of `ranked` pass, the likeliest first."""
    low, high = 0, min(2, len(ranked))
    while high < len(ranked) and not passes(ranked[:high]):
        low, high = high, min(2 * high, len(ranked))
    chosen, run = list(ranked[:high]), max((high - low) // 2, 1)
    budget = max(_FEWEST_TESTS, _TESTED_NODES // max(size, 1))
    # Leave out ever shorter runs, the least likely first.
    while run:
        for end in range(len(chosen), 0, -run):
            rest = chosen[: max(end - run, 0)] + chosen[end:]
            if rest and budget:
                budget -= 1
                chosen = rest if passes(rest) else chosen
        run //= 2
    return chosen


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


def _read_by_choosing_forms(model: ir.Model) -> Iterator[ir.Value]:
    """An inlined standard form that gives only indices, as an NMS does, must see exact boxes."""
    forms: dict[str, list[ir.Node]] = {}
    for node in model.graph.all_nodes():
        if prefix := _INLINED.match(editing.name(node)):
            forms.setdefault(prefix[0], []).append(node)
    for members in forms.values():
        inside = set(members)
        made = [value for node in members for value in editing.outputs(node)]
        leaving = [v for v in made if v in model.graph.outputs or set(v.consumers()) - inside]
        if all(map(_is_wide_integer, leaving)):
            yield from (*made, *(value for node in members for value in editing.inputs(node)))


def _loss(array: Array, half: HalfFormat) -> str | None:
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


def _constants(value: ir.Value) -> list[Array]:
    """Return the numbers that a value is, or that its node's attributes put into it."""
    if value.const_value is not None:
        return [value.const_value.numpy()]
    if (node := value.producer()) is None:
        return []
    if node.domain == nodes.DOMAIN:
        return list(map(np.array, nodes.record_of(node).magnitudes(nodes.node_options(node))))
    if node.op_type == "ConstantOfShape" and "value" in node.attributes:
        return [node.attributes["value"].value.numpy()]
    bounds = node.attributes.values() if node.op_type in ("Clip", "Pad") else ()  # before opset 11
    return [np.array(bound.value) for bound in bounds if type(bound.value) is float]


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
    for value in editing.all_values(model):
        for array in _constants(value) if value.dtype == FLOAT else ():
            if loss := _loss(array, half):
                yield value, f"{editing.name(value.producer() or value)!r} {loss}"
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
        slots = _COORDINATES.get(node.op_type) or wide_slots(node)
        if node.op_type in ("Cast", "CastLike") and _is_wide_integer(node.outputs[0]):
            slots = (0,)
        elif node.op_type in (*_STEPS, "Equal"):
            slots = (0, 1)
        starts += [v for slot, v in enumerate(node.inputs) if v is not None and slot in slots]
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


def unfit_for_half(model: ir.Model, half: HalfFormat, cautious: bool) -> Reasons:
    """Find the nodes to keep whatever a measurement says. `cautious`: there are no real inputs."""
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
