"""What a node accepts in an input."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from opgraft.inputs.generated.uses import Use
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.record import Maker, boxes


@dataclass(frozen=True)
class Between:
    """Both ends are included."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False

    def __and__(self, other: "Between") -> "Between":
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Between(low, high, self.whole or other.whole) if low <= high else self


ANYTHING = Between()
_POSITIVE = Between(0.1)
_SHARE = Between(0.1, 0.6)


def _index(count: int | None, first: int = 0) -> Between:
    """Where the count is not known, 0 and 1 are indices into nearly anything."""
    return Between(first, max(first, first + (2 if count is None else count) - 1), whole=True)


def _along_axis(use: Use) -> Between:
    return _index(use.extent(0, use.attribute("axis", 0)))


def _length(count: int | None) -> Between:
    return _index(count or 1, first=1)


def _power_base(use: Use) -> Between:
    exponent = use.constant(1)
    if exponent is None:
        return _POSITIVE
    return _POSITIVE if np.any(exponent.astype(float) % 1) or np.any(exponent < 0) else ANYTHING


def _write_index(use: Use) -> Between:
    axis = use.attribute("axis", -2)
    return _index((use.extent(0, axis) or 1) - (use.extent(1, axis) or 1) + 1)


def _classes(use: Use) -> Between:
    depth = use.constant(1)
    return _index(None if depth is None or depth.size != 1 else int(depth.item()))


_RULES: dict[tuple[str, int], Between | Callable[[Use], Between]] = {
    **{(name, 0): _POSITIVE for name in ("Log", "Reciprocal", "ReduceLogSum", "Sqrt")},
    **{(name, 0): Between(-0.95, 0.95) for name in ("Acos", "Asin", "Atanh")},
    **{
        (name, 1): _along_axis
        for name in ("Gather", "GatherElements", "Scatter", "ScatterElements")
    },
    **{(name, 1): Between(0.01, 0.1) for name in ("DequantizeLinear", "QuantizeLinear")},
    **{
        (name, slot): Between(0.01, 0.1)
        for name in ("QLinearConv", "QLinearMatMul")
        for slot in (1, 4)
    },
    **{(name, 6): Between(0.5, 1) for name in ("QLinearConv", "QLinearMatMul")},
    **{
        (name, 4): lambda use: _length(use.extent(0, use.attribute("layout", 0)))
        for name in ("GRU", "LSTM", "RNN")
    },
    **{
        (name, slot): rule
        for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for slot, rule in ((1, lambda use: _index(use.extent(0, 1))), (2, _POSITIVE))
    },
    ("Acosh", 0): Between(1.1),
    ("ArrayFeatureExtractor", 1): lambda use: _index(use.extent(0, -1)),
    ("Attention", 6): lambda use: _length(use.extent(1, -2)),
    ("BatchNormalization", 4): _POSITIVE,
    ("Bernoulli", 0): Between(0, 1),
    ("BitShift", 1): _index(8),
    ("Clip", 1): Between(-1, 0),
    ("Clip", 2): Between(0.5),
    ("Div", 1): Between(0.25),
    ("Dropout", 1): _SHARE,
    ("EmbedLayerNormalization", 0): lambda use: _index(use.extent(2, 0)),
    ("GatherBlockQuantized", 1): lambda use: _index(use.extent(0, use.attribute("gather_axis", 0))),
    ("GridSample", 1): Between(-1.1, 1.1),
    ("Mod", 1): Between(0.25),
    ("NonMaxSuppression", 1): Between(0, 1),
    ("NonMaxSuppression", 3): _SHARE,
    ("NonMaxSuppression", 4): Between(0, 0.1),
    ("OneHot", 0): _classes,
    ("Pow", 0): _power_base,
    ("Pow", 1): Between(0, 3),
    ("ReverseSequence", 1): lambda use: _length(use.extent(0, use.attribute("time_axis", 0))),
    ("RoiAlign", 2): lambda use: _index(use.extent(0, 0) or 1),
    ("RotaryEmbedding", 3): lambda use: _index(use.extent(1, 0)),
    ("TensorScatter", 2): _write_index,
}


def accepted(uses: Iterable[Use]) -> Between:
    """Return a range that suits every one of the nodes."""
    between = ANYTHING
    for use in uses:
        rule = _RULES.get((use.node.op_type, use.slot), ANYTHING)
        between &= rule if isinstance(rule, Between) else rule(use)
    return between


def _distinct(rng: np.random.Generator, limit: int, count: int) -> Array:
    """Two writes to one place would leave the result to the runtime."""
    return np.asarray(rng.choice(limit, count, replace=count > limit))


def _coordinates(use: Use) -> Maker:
    def make(rng: np.random.Generator, shape: Shape) -> Array | None:
        extents = use.extents(0)[use.attribute("batch_dims", 0) :]
        sides = [extent or 1 for extent in extents[: shape[-1]]] if shape else []
        if shape != use.shape(1) or not sides or len(sides) != shape[-1]:
            return np.zeros(shape, np.int64)
        places = _distinct(rng, math.prod(sides), math.prod(shape[:-1]))
        return np.stack(np.unravel_index(places, sides), axis=-1).reshape(shape)

    return make


def _scattered(use: Use) -> Maker:
    def make(rng: np.random.Generator, shape: Shape) -> Array | None:
        axis = use.attribute("axis", 0)
        if shape != use.shape(1) or not (limit := use.extent(0, axis)) or not math.prod(shape):
            return None
        others = np.delete(shape, axis).tolist()
        steps = _distinct(rng, limit, shape[axis])
        return np.moveaxis((rng.integers(0, limit, (*others, 1)) + steps) % limit, -1, axis)

    return make


def maker(use: Use) -> Maker | None:
    """Return what makes the input, if its values depend on each other, as a box's do."""
    node = use.node
    if node.domain == nodes.DOMAIN:
        record, shapes = nodes.record_of(node), map(use.shape, range(len(node.inputs)))
        makers = record.makers(nodes.node_options(node), [shape or () for shape in shapes])
        return makers.get(record.description.input_names[use.slot])
    match node.op_type, use.slot:
        case "RoiAlign", 1:
            scale = use.attribute("spatial_scale", 1.0) or 1.0
            return boxes([(use.extent(0, axis) or 1) / scale for axis in (2, 3)])
        case "NonMaxSuppression", 0:
            return boxes([64, 64])
        case "GatherND" | "ScatterND", 1:
            return _coordinates(use)
        case "Scatter" | "ScatterElements", 1:
            return _scattered(use)
        case "MaxUnpool", 1:
            return lambda rng, shape: rng.permutation(math.prod(shape)).reshape(shape)
    return None


# Given a use and the length of its operand, a rule returns the whole operand.
Rule = Callable[[Use, int], Sequence[float]]

_LONGEST = 1024
_ANY_EXTENT = 2


def _data(use: Use) -> list[int]:
    return [_ANY_EXTENT if extent is None else extent for extent in use.extents(0)]


def _declared(use: Use, guess: Sequence[int]) -> list[int]:
    """The result's shape as far as the model states it, and otherwise the guess."""
    if len(use.result) != len(guess):
        return list(guess)
    return [g if extent is None else extent for extent, g in zip(use.result, guess, strict=True)]


def _each(value: float) -> Rule:
    return lambda use, length: [value] * length


def _reshape(use: Use, length: int) -> list[int]:
    data = _data(use)
    target = dict(enumerate(use.result)) if len(use.result) == length else {}
    target |= use.fixed_entries(1)
    if not use.attribute("allowzero", 0):
        target |= {axis: data[axis] for axis in range(len(data)) if target.get(axis) == 0}
    known = {axis: extent for axis, extent in target.items() if extent is not None}
    free = [axis for axis in range(length) if axis not in known]
    left = math.prod(data) // (abs(math.prod(known.values())) or 1)
    for axis in free:
        known[axis] = math.gcd(left, data[axis] if axis < len(data) else 1)
        left //= known[axis] or 1
    if free and -1 not in known.values():
        known[free[-1]] = known[free[-1]] * left if use.shape(0) is not None else -1
    return [known[axis] for axis in range(length)]


def _expand(use: Use, length: int) -> list[int]:
    extents = [1] * length + [_ANY_EXTENT if n == 1 else n or 1 for n in use.extents(0)]
    return _declared(use, extents[len(extents) - length :])


def _axes_of(use: Use, length: int, slot: int | None = None) -> list[int]:
    constant = None if slot is None else use.constant(slot)
    return list(use.attribute("axes", range(length)) if constant is None else constant.tolist())


def _new_sizes(use: Use, length: int) -> list[int]:
    data = _data(use) or [_ANY_EXTENT] * length
    leading = 2 if len(data) > 2 and not use.attribute("axes", None) else 0  # batch and channels
    sizes = _declared(use, [n if axis < leading else 2 * n for axis, n in enumerate(data)])
    return [sizes[axis] for axis in _axes_of(use, length)]


def _scales(use: Use, length: int) -> list[float]:
    data = _data(use) or [_ANY_EXTENT] * length
    pairs = zip(_new_sizes(use, length), _axes_of(use, length), strict=True)
    # A little over, where rounding the ratio would otherwise lose the last pixel.
    return [
        (size + 0.25 * bool(size % (data[axis] or 1))) / (data[axis] or 1) for size, axis in pairs
    ]


def _roi_or_scales(use: Use, length: int) -> Sequence[float]:
    if len(use.node.inputs) == 2:  # opset 10
        return _scales(use, length)
    return [0] * (length // 2) + [1] * (length // 2)


def _slice_ends(use: Use, length: int) -> list[int]:
    return [use.extent(0, axis) or _ANY_EXTENT for axis in _axes_of(use, length, 3)]


def _first_axes(use: Use, length: int) -> range:
    return range(length)


def _last_axes(use: Use, length: int) -> range:
    return range(-length, 0)


def _unit_axes(extents: Sequence[int | None], length: int) -> list[int]:
    return sorted(range(max(len(extents), length)), key=lambda i: extents[i : i + 1] != (1,))[
        :length
    ]


def _split(use: Use, length: int) -> list[int]:
    axis = use.attribute("axis", 0)
    whole = use.extent(0, axis) or 0
    if use.shape(1) == ():
        return [1]
    return [len(part) for part in np.array_split(np.empty((whole, 0)), length)]


def _pads(use: Use, length: int) -> list[int]:
    """One on both sides of the last two axes, which every mode takes."""
    axes = _axes_of(use, length // 2, 3)
    return 2 * [int(i >= len(axes) - 2 and use.extent(0, a) != 1) for i, a in enumerate(axes)]


def _top_count(use: Use, length: int) -> list[int]:
    axis = use.attribute("axis", -1)
    return [(use.result and use.result[axis]) or min(use.extent(0, axis) or 1, 3)]


def _grid_size(use: Use, length: int) -> list[int]:
    batch, *sides, _ = _declared(use, [_data(use)[0], *[4] * (length - 1)])
    return [batch, 1, *sides]


def _result_extent(axis: int, otherwise: int) -> Rule:
    return lambda use, _: [(use.result and use.result[axis]) or otherwise]


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_OPERANDS: dict[tuple[str, int], Rule] = {
    ("AffineGrid", 1): _grid_size,
    ("CenterCropPad", 1): _new_sizes,
    ("ConstantOfShape", 0): lambda use, length: _declared(use, [_ANY_EXTENT] * length),
    ("CumProd", 1): _last_axes,
    ("CumSum", 1): _last_axes,
    ("DFT", 1): _result_extent(-2, 16),
    ("DFT", 2): _each(-2),
    ("Dropout", 2): _each(False),
    ("Expand", 1): _expand,
    ("Loop", 0): _each(3),
    ("Loop", 1): _each(True),
    ("MaxUnpool", 2): _new_sizes,
    ("MelWeightMatrix", 0): _result_extent(1, 8),
    ("MelWeightMatrix", 1): lambda use, _: [2 * (((use.result and use.result[0]) or 9) - 1)],
    ("MelWeightMatrix", 2): _each(16_000),
    ("MelWeightMatrix", 3): _each(0),
    ("MelWeightMatrix", 4): _each(7_600),
    ("NonMaxSuppression", 2): _each(8),
    ("OneHot", 1): lambda use, length: _result_extent(use.attribute("axis", -1), 4)(use, length),
    ("OneHot", 2): lambda use, _: [0, 1],
    ("Pad", 1): _pads,
    ("Pad", 3): _first_axes,
    ("Range", 0): _each(0),
    ("Range", 1): _result_extent(0, 8),
    ("Range", 2): _each(1),
    ("Reshape", 1): _reshape,
    ("Resize", 1): _roi_or_scales,
    ("Resize", 2): _scales,
    ("Resize", 3): _new_sizes,
    ("STFT", 1): _each(8),
    ("STFT", 3): lambda use, _: [use.extent(2, 0) or 16],
    ("SequenceAt", 1): _each(0),
    ("SequenceErase", 1): _each(0),
    ("SequenceInsert", 2): _each(0),
    ("Slice", 1): _each(0),
    ("Slice", 2): _slice_ends,
    ("Slice", 3): _first_axes,
    ("Slice", 4): _each(1),
    ("Split", 1): _split,
    ("SplitToSequence", 1): _split,
    ("Squeeze", 1): lambda use, length: _unit_axes(use.extents(0), length),
    ("Tile", 1): _each(2),
    ("TopK", 1): _top_count,
    ("Unsqueeze", 1): lambda use, length: _unit_axes(use.result, length),
    ("Upsample", 1): _scales,
    **{(f"Reduce{name}", 1): _last_axes for name in _REDUCTIONS.split()},
    **{(f"{name}Window", 0): _result_extent(0, 16) for name in ("Blackman", "Hamming", "Hann")},
}


def operand(use: Use, shape: Shape) -> Array | None:
    """Return the values of an input that is an operand, or its share of one."""
    size = math.prod(shape)
    if not (rule := _OPERANDS.get((use.node.op_type, use.slot))) or not 0 < size <= _LONGEST:
        return None
    operand_shape = use.shape(use.slot)
    length = (use.start or 0) + size if operand_shape is None else math.prod(operand_shape)
    try:
        whole = list(rule(use, min(length, _LONGEST)))
    except (IndexError, ValueError, TypeError):
        return None  # the operand does not suit the node, as the runtime will say
    # Parts that were picked out of the input are most often its last, such as a height and a width.
    share = whole[-size:] if use.start is None else whole[use.start : use.start + size]
    return np.resize(share, shape) if share else None
