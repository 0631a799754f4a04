"""Inputs that tell a node how to work: shapes, axes, scales and counts. Few values are valid."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opgraft.inputs.generated.uses import Use
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base.arrays import Array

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
_RULES: dict[tuple[str, int], Rule] = {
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
    if not (rule := _RULES.get((use.node.op_type, use.slot))) or not 0 < size <= _LONGEST:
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
