"""The values that a node accepts in an input: indices in range, divisors that are not 0."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opgraft.engine import profiles
from opgraft.errors import ArgumentError
from opgraft.inputs.generated.uses import Use
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array, is_float, is_real
from opgraft.operators.base.record import Maker, boxes
from opgraft.support.numbers import real_number, scalar

Ends = tuple[float, float]  # both are included
Ranges = Mapping[str, Any] | None


def _number(text: str) -> float:
    try:
        return int(text)  # which keeps all 64 bits
    except ValueError:
        return float(text)


def _entry(text: str) -> tuple[str, list[float]] | None:
    split = profiles.name_and_value(text)
    try:
        return split and (split[0], [_number(word) for word in split[1].split(":")])
    except ValueError:
        return None


def _ends(name: str, value: Any) -> Ends:
    listed = list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value]
    if len(listed) not in (1, 2):
        raise ArgumentError(f"the range of {name!r} must be low and high, got {value!r:.80}")
    ends: list[Any] = [int(end) if isinstance(end, bool) else end for end in map(scalar, listed)]
    if not all(math.isfinite(real_number(f"the range of {name!r}", end)) for end in ends):
        raise ArgumentError(f"the range of {name!r} must be finite, got {ends[0]}:{ends[-1]}")
    if ends[0] > ends[-1]:
        raise ArgumentError(f"the range of {name!r} is {ends[0]}:{ends[-1]}; put the low end first")
    return ends[0], ends[-1]


def read_ranges(ranges: Ranges) -> dict[str, Ends]:
    """Read a mapping from input names to (low, high), or to one value."""
    if not isinstance(ranges or {}, Mapping):
        raise ArgumentError(f"ranges must be {{name: (low, high)}}, got {ranges!r:.80}")
    return {name: _ends(name, value) for name, value in (ranges or {}).items()}


def parse_ranges(texts: Iterable[str]) -> dict[str, Ends]:
    """Read `--range` values."""
    ranges: dict[str, Ends] = {}
    for text in texts:
        if (entries := profiles.read_entries(text, _entry)) is None:
            raise ArgumentError(
                f"cannot read the range {text!r:.120}; write NAME=LOW:HIGH, such as x=-1:1"
            )
        for name, value in entries:
            if name in ranges:
                raise ArgumentError(f"{name!r} is given two ranges; keep one")
            ranges[name] = _ends(name, value)
    return ranges


def is_within(ranges: Mapping[str, Ends], inputs: Mapping[str, Any]) -> bool:
    """Whether inputs that were derived from made-up ones still keep to the ranges."""
    whole = {n: x for n in ranges if isinstance(x := inputs.get(n), np.ndarray) and x.size}
    return all(
        ranges[n][0] <= int(x.min()) and int(x.max()) <= ranges[n][1]
        for n, x in whole.items()
        if not is_float(x.dtype)  # floats are only ever scaled if they have no range
    )


def _refuse(spec: TensorSpec, ends: Ends, reason: str) -> ArgumentError:
    return ArgumentError(
        f"the range {ends[0]}:{ends[1]} does not suit input {spec.name!r}, which is "
        f"{spec.type_text} and {reason}; change `ranges`, or pass `inputs`"
    )


def _extremes(dtype: np.dtype[Any]) -> Sequence[float]:
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)


def draw(rng: np.random.Generator, spec: TensorSpec, shape: Shape, ends: Ends) -> Array:
    """Return values that are spread evenly over the range."""
    if not is_real(spec.dtype):
        raise _refuse(spec, ends, "has no order of size")
    (low, high), (least, most) = ends, _extremes(spec.dtype)
    if low < least or high > most:
        raise _refuse(spec, ends, f"holds only {least:g} to {most:g}")
    if is_float(spec.dtype):
        share = rng.random(shape)
        values = np.asarray(low * (1 - share) + high * share).clip(low, high).astype(spec.dtype)
        # Rounding to the type may cross an end.
        outside = (values.astype(float) < low) | (values.astype(float) > high)
        return np.where(outside, np.array(low / 2 + high / 2).astype(spec.dtype), values)
    if math.ceil(low) > math.floor(high):
        raise _refuse(spec, ends, "takes whole numbers")
    wide = np.uint64 if spec.dtype.kind == "u" else np.int64
    whole = rng.integers(math.ceil(low), math.floor(high), shape, wide, endpoint=True)
    return np.asarray(whole).astype(spec.dtype)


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
