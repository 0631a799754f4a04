"""The nodes that read a model's inputs, and the values that each of them accepts."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.shapes import Extents, ShapeWalker
from opgraft.onnx_model.io.storage import inline_functions
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.record import boxes

# These pass on all values of their first input, in order.
_IN_ORDER = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# These pass on some values of the inputs in these slots.
_IN_PART = {
    **dict.fromkeys(("Expand", "Gather", "Slice", "Split", "Tile", "Transpose"), (0,)),
    "Where": (1, 2),
}
_LONGEST_VECTOR = 64
_LONGEST_OPERAND = 1024
_ANY_EXTENT = 2


def _uncast(value: ir.Value | None) -> ir.Value | None:
    node = value and value.producer()
    return node.inputs[0] if node and node.op_type in ("Cast", "CastLike") else value


def _constant(value: ir.Value | None) -> Array | None:
    held = editing.constant(_uncast(value))
    return None if held is None or held.size > _LONGEST_OPERAND else held.numpy()


def _offset(walker: ShapeWalker, concat: ir.Node, slot: int) -> int | None:
    """Return where one of a Concat's inputs begins in the result."""
    if len(concat.inputs) > _LONGEST_VECTOR:
        return None
    shapes = [walker.shape(value) for value in concat.inputs[:slot]]
    return None if None in shapes else sum(math.prod(shape or ()) for shape in shapes)


@dataclass(frozen=True)
class Use:
    """One node that reads the values of an input, perhaps after they were cast or moved about."""

    walker: ShapeWalker
    node: ir.Node
    slot: int
    start: int | None = 0  # where the input lies in the operand, if it lies there whole

    def _input(self, slot: int) -> ir.Value | None:
        return self.node.inputs[slot] if slot < len(self.node.inputs) else None

    def extents(self, slot: int) -> Extents:
        """Return what is known of an operand's shape, which is () if nothing is."""
        return self.walker.extents(self._input(slot)) or ()

    def extent(self, slot: int, axis: int) -> int | None:
        extents = self.extents(slot)
        return extents[axis] if -len(extents) <= axis < len(extents) else None

    def shape(self, slot: int) -> Shape | None:
        return self.walker.shape(self._input(slot))

    def constant(self, slot: int) -> Array | None:
        return _constant(self._input(slot))

    @property
    def result(self) -> Extents:
        return self.walker.extents(self.node.outputs[0]) or ()

    def attribute(self, name: str, default: Any) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def fixed_entries(self, slot: int) -> dict[int, Any]:
        """Return the constants, by position, in an operand that is joined from several vectors."""
        vector = _uncast(self._input(slot))
        concat = vector.producer() if vector else None
        if concat is None or concat.op_type != "Concat":
            return {}
        entries: dict[int, Any] = {}
        for place, part in enumerate(concat.inputs):
            values, start = _constant(part), _offset(self.walker, concat, place)
            if values is not None and start is not None:
                entries |= enumerate(values.ravel().tolist(), start)
        return entries


class InputUses:
    """The uses of each input of a model, at given input shapes."""

    def __init__(self, model: ir.Model, shapes: Mapping[str, Shape]) -> None:
        model = inline_functions(model)
        self._inputs = {value.name: value for value in model.graph.inputs}
        self._walker = ShapeWalker(model, shapes, trust_declared=True)

    def readers(self, name: str) -> Iterator[Use]:
        """Yield the nodes that read an input as it is, or cast."""
        for node, slot in self._inputs[name].uses() if name in self._inputs else ():
            after_cast = node.outputs[0].uses() if node.op_type == "Cast" else ()
            yield from (Use(self._walker, *reader) for reader in ((node, slot), *after_cast))

    def uses(self, name: str) -> Iterator[Use]:
        """Yield the nodes that an input's values reach unchanged, the nearest first."""
        waiting: deque[tuple[ir.Value, int | None]] = deque()
        if name in self._inputs:
            waiting.append((self._inputs[name], 0))
        seen: set[ir.Value] = set()
        while waiting:
            value, start = waiting.popleft()
            for node, slot in value.uses():
                if node.op_type in _IN_ORDER and slot == 0:
                    moved = start
                elif node.op_type == "Concat":
                    before = None if start is None else _offset(self._walker, node, slot)
                    moved = None if start is None or before is None else before + start
                elif slot in _IN_PART.get(node.op_type, ()):
                    moved = None
                else:
                    yield Use(self._walker, node, slot, start)
                    continue
                waiting += [(output, moved) for output in node.outputs if output not in seen]
                seen.update(node.outputs)


@dataclass(frozen=True)
class Between:
    """Both ends are included."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False

    def __and__(self, other: "Between") -> "Between":
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Between(low, high, self.whole or other.whole) if low <= high else self


_POSITIVE = Between(0.1)
_SHARE = Between(0.1, 0.6)
_QUANTISED_LAYERS = "QLinearConv", "QLinearMatMul"
# By operator and input.
_RANGES = {
    **{(name, 0): _POSITIVE for name in ("Log", "Reciprocal", "ReduceLogSum", "Sqrt")},
    **{(name, 0): Between(-0.95, 0.95) for name in ("Acos", "Asin", "Atanh")},
    **{(name, 1): Between(0.01, 0.1) for name in ("DequantizeLinear", "QuantizeLinear")},
    **{(name, 1): Between(0.25) for name in ("Div", "Mod")},
    **{(name, 2): _POSITIVE for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")},
    **{(name, slot): Between(0.01, 0.1) for name in _QUANTISED_LAYERS for slot in (1, 4)},
    **{(name, 6): Between(0.5, 1) for name in _QUANTISED_LAYERS},
    ("Acosh", 0): Between(1.1),
    ("BatchNormalization", 4): _POSITIVE,
    ("Bernoulli", 0): Between(0, 1),
    ("BitShift", 1): Between(0, 7),
    ("Clip", 1): Between(-1, 0),
    ("Clip", 2): Between(0.5),
    ("Dropout", 1): _SHARE,
    ("GridSample", 1): Between(-1.1, 1.1),
    ("NonMaxSuppression", 1): Between(0, 1),
    ("NonMaxSuppression", 3): _SHARE,
    ("NonMaxSuppression", 4): Between(0, 0.1),
    ("Pow", 1): Between(0, 3),
}
# Operands that are valid with this value throughout.
_SETTINGS = {
    **{(name, 1): 0 for name in ("SequenceAt", "SequenceErase", "Slice")},
    **{("MelWeightMatrix", slot): n for slot, n in enumerate((8, 16, 16_000, 0, 7_600))},
    ("DFT", 2): -2,
    ("Dropout", 2): False,
    ("Loop", 0): 3,
    ("Loop", 1): True,
    ("NonMaxSuppression", 2): 8,
    ("Range", 0): 0,
    ("Range", 2): 1,
    ("SequenceInsert", 2): 0,
    ("Slice", 4): 1,
    ("STFT", 1): 8,
    ("Tile", 1): 2,
}


def _index(count: int | None) -> Between:
    """Where the count is not known, 0 and 1 are indices into nearly anything."""
    return Between(0, 1 if count is None else max(count - 1, 0), whole=True)


def _length(most: int | None) -> Between:
    return Between(1, most or 1, whole=True)


def _range(use: Use) -> Between:
    match use.node.op_type, use.slot:
        case "Gather" | "GatherElements" | "Scatter" | "ScatterElements", 1:
            return _index(use.extent(0, use.attribute("axis", 0)))
        case "GatherBlockQuantized", 1:
            return _index(use.extent(0, use.attribute("gather_axis", 0)))
        case "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss", 1:
            return _index(use.extent(0, 1))
        case "ArrayFeatureExtractor", 1:
            return _index(use.extent(0, -1))
        case "EmbedLayerNormalization", 0:
            return _index(use.extent(2, 0))
        case "RoiAlign", 2:
            return _index(use.extent(0, 0) or 1)
        case "RotaryEmbedding", 3:
            return _index(use.extent(1, 0))
        case "OneHot", 0:
            depth = use.constant(1)
            return _index(None if depth is None or depth.size != 1 else int(depth.item()))
        case "TensorScatter", 2:
            axis = use.attribute("axis", -2)
            return _index((use.extent(0, axis) or 1) - (use.extent(1, axis) or 1) + 1)
        case "GRU" | "LSTM" | "RNN", 4:
            return _length(use.extent(0, use.attribute("layout", 0)))
        case "Attention", 6:
            return _length(use.extent(1, -2))
        case "ReverseSequence", 1:
            return _length(use.extent(0, use.attribute("time_axis", 0)))
        case "Pow", 0:
            exponent = use.constant(1)
            if exponent is None or np.any(exponent.astype(float) % 1) or np.any(exponent < 0):
                return _POSITIVE
    return _RANGES.get((use.node.op_type, use.slot), Between())


def accepted(uses: Iterable[Use]) -> Between:
    """Return a range that suits every one of the nodes."""
    between = Between()
    for use in uses:
        between &= _range(use)
    return between


def _data(use: Use) -> list[int]:
    return [_ANY_EXTENT if extent is None else extent for extent in use.extents(0)]


def _declared(use: Use, guess: Sequence[int]) -> list[int]:
    """The result's shape as far as the model states it, and otherwise the guess."""
    if len(use.result) != len(guess):
        return list(guess)
    return [g if extent is None else extent for extent, g in zip(use.result, guess, strict=True)]


def _reshaped(use: Use, length: int) -> list[int]:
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


def _axes(use: Use, length: int, slot: int | None = None) -> list[int]:
    constant = None if slot is None else use.constant(slot)
    return list(use.attribute("axes", range(length)) if constant is None else constant.tolist())


def _resized(use: Use, length: int) -> list[tuple[int, int]]:
    """Return the old and the new size of each axis that the node names."""
    data = _data(use) or [_ANY_EXTENT] * length
    leading = 2 if len(data) > 2 and not use.attribute("axes", None) else 0  # batch and channels
    sizes = _declared(use, [n if axis < leading else 2 * n for axis, n in enumerate(data)])
    return [(data[axis] or 1, sizes[axis]) for axis in _axes(use, length)]


def _operand(use: Use, length: int) -> Sequence[float]:
    """Return a whole operand that tells a node how to work: a shape, axes, scales or a count."""
    match use.node.op_type, use.slot:
        case "Reshape", 1:
            return _reshaped(use, length)
        case "ConstantOfShape", 0:
            return _declared(use, [_ANY_EXTENT] * length)
        case "Expand", 1:
            extents = [1] * length + [_ANY_EXTENT if n == 1 else n or 1 for n in use.extents(0)]
            return _declared(use, extents[len(extents) - length :])
        case "AffineGrid", 1:
            batch, *sides, _ = _declared(use, [_data(use)[0], *[4] * (length - 1)])
            return [batch, 1, *sides]
        case ("CenterCropPad", 1) | ("MaxUnpool", 2) | ("Resize", 3):
            return [new for _, new in _resized(use, length)]
        case "Resize", 1 if len(use.node.inputs) > 2:  # the region. Opset 10 has its scales here
            return [0] * (length // 2) + [1] * (length // 2)
        case "Resize" | "Upsample", 1 | 2:
            # A little over, where rounding the ratio would otherwise lose the last pixel.
            return [(new + 0.25 * bool(new % old)) / old for old, new in _resized(use, length)]
        case "Pad", 1:  # one on both sides of the last two axes, which every mode takes
            axes = _axes(use, length // 2, 3)
            return 2 * [int(axis in axes[-2:] and use.extent(0, axis) != 1) for axis in axes]
        case "Slice", 2:
            return [use.extent(0, axis) or _ANY_EXTENT for axis in _axes(use, length, 3)]
        case "Split" | "SplitToSequence", 1:
            whole = np.empty((use.extent(0, use.attribute("axis", 0)) or 0, 0))
            return [1] if use.shape(1) == () else list(map(len, np.array_split(whole, length)))
        case "TopK", 1:
            axis = use.attribute("axis", -1)
            return [(use.result and use.result[axis]) or min(use.extent(0, axis) or 1, 3)]
        case ("Range", 1) | ("BlackmanWindow" | "HammingWindow" | "HannWindow", 0):
            return [(use.result and use.result[0]) or 8]
        case "DFT", 1:
            return [(use.result and use.result[-2]) or 16]
        case "STFT", 3:
            return [use.extent(2, 0) or 16]
        case "OneHot", 1:
            return [(use.result and use.result[use.attribute("axis", -1)]) or 4]
        case ("OneHot", 2) | ("Pad" | "Slice", 3):
            return range(length)
        case "Squeeze" | "Unsqueeze" as name, 1:
            longer = use.extents(0) if name == "Squeeze" else use.result
            units = [axis for axis, extent in enumerate(longer) if extent == 1]
            return [*units, *(axis for axis in range(length) if axis not in units)][:length]
        case name, 1 if name.startswith(("Cum", "Reduce")):
            return range(-length, 0)
        case key if key in _SETTINGS:
            return [_SETTINGS[key]] * length
    return []


def _share_of_operand(use: Use, shape: Shape) -> Array | None:
    size, operand_shape = math.prod(shape), use.shape(use.slot)
    if not 0 < size <= _LONGEST_OPERAND:
        return None
    length = (use.start or 0) + size if operand_shape is None else math.prod(operand_shape)
    try:
        whole = _operand(use, min(length, _LONGEST_OPERAND))
    except (IndexError, ValueError, TypeError):
        return None  # the operand does not suit the node, as the runtime will say
    # Parts that were picked out of the input are most often its last, such as a height and a width.
    share = whole[-size:] if use.start is None else whole[use.start : use.start + size]
    return np.resize(share, shape) if share else None


def _distinct(rng: np.random.Generator, limit: int, count: int) -> Array:
    """Two writes to one place would leave the result to the runtime."""
    return np.asarray(rng.choice(limit, count, replace=count > limit))


def related_values(rng: np.random.Generator, use: Use, shape: Shape) -> Array | None:
    """Make an input whose values depend on each other, as those of a box or a shape do."""
    node = use.node
    if node.domain == nodes.DOMAIN:
        record, shapes = nodes.record_of(node), map(use.shape, range(len(node.inputs)))
        makers = record.makers(nodes.node_options(node), [one or () for one in shapes])
        maker = makers.get(record.description.input_names[use.slot])
        return maker(rng, shape) if maker else None
    match node.op_type, use.slot:
        case "RoiAlign", 1:
            scale = use.attribute("spatial_scale", 1.0) or 1.0
            return boxes([(use.extent(0, axis) or 1) / scale for axis in (2, 3)])(rng, shape)
        case "NonMaxSuppression", 0:
            return boxes([64, 64])(rng, shape)
        case "MaxUnpool", 1:
            return rng.permutation(math.prod(shape)).reshape(shape)
        case "GatherND" | "ScatterND", 1:
            extents = use.extents(0)[use.attribute("batch_dims", 0) :]
            if not shape or shape != use.shape(1) or not 0 < shape[-1] <= len(extents):
                return np.zeros(shape, np.int64)
            sides = [extent or 1 for extent in extents[: shape[-1]]]
            places = _distinct(rng, math.prod(sides), math.prod(shape[:-1]))
            return np.stack(np.unravel_index(places, sides), axis=-1).reshape(shape)
        case "Scatter" | "ScatterElements", 1:
            axis = use.attribute("axis", 0)
            if shape == use.shape(1) and (limit := use.extent(0, axis)) and math.prod(shape):
                steps = _distinct(rng, limit, shape[axis])
                starts = rng.integers(0, limit, (*np.delete(shape, axis).tolist(), 1))
                return np.moveaxis((starts + steps) % limit, -1, axis)
    return _share_of_operand(use, shape)
