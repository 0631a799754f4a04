"""Makes up each input's values, from the most specific thing that is known about it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opgraft.engine import profiles
from opgraft.errors import ArgumentError
from opgraft.inputs.generated import rules
from opgraft.inputs.generated.rules import Between
from opgraft.inputs.generated.uses import InputUses, Use
from opgraft.onnx_model.tensors import UNKNOWN, Shape, TensorSpec
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array, is_float, is_real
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


_WORDS = ["the", "quick brown", "Fox", "jumps over it", "élan", "a", "dog 42"]


def _unpadded(rng: np.random.Generator, shape: Shape, axes: int) -> Array:
    """True but for some padding at the end of the last axes. The first sample has none."""
    kept = np.ones(shape, bool)
    for sample in kept[1:] if len(shape) > axes else ():
        for axis in range(-axes, 0):
            padding = rng.integers(shape[axis] // 8, shape[axis] // 4, endpoint=True)
            np.moveaxis(sample, axis, 0)[shape[axis] - padding :] = False
    return kept


def _mask(rng: np.random.Generator, name: str, spec: TensorSpec, shape: Shape) -> Array | None:
    if "pixel" in name and len(shape) > 2:
        return _unpadded(rng, shape, 2)
    if "padding" in name:  # PyTorch's, which marks what to ignore
        ignored = ~_unpadded(rng, shape, 1)
        return ignored * -1e4 if is_float(spec.dtype) else ignored
    if re.search("attention|attn|input|encoder|token", name) and len(shape) > 2:
        kept = _unpadded(rng, shape, 1)
        return ~kept * -1e4 if is_float(spec.dtype) else kept  # a float one is added to the scores
    if len(shape) == 2 and (re.search("attention|input", name) or spec.dtype.kind in "bi"):
        return _unpadded(rng, shape, 1)
    return None


def by_name(
    rng: np.random.Generator, spec: TensorSpec, shape: Shape, between: Between, longest: int
) -> Array | None:
    """`longest` is the length of the longest sequence among the model's inputs."""
    name = spec.name.lower()
    if not shape or 0 in shape:
        return None
    if "mask" in name:
        return _mask(rng, name, spec, shape)
    if spec.dtype.kind != "i" or spec.dtype.itemsize == 1:
        return None
    steps = np.broadcast_to(np.arange(shape[-1]), shape)
    if re.search("position_?ids|cache_position|positions", name):
        return np.minimum(steps, between.high)
    if re.search("token_?type|segment_?ids", name):
        return np.minimum(steps >= (shape[-1] + 1) // 2, between.high)
    if "len" in name and len(shape) == 1:
        longest = int(min(longest, between.high))
        lengths = rng.integers((longest + 1) // 2, longest, shape, endpoint=True)
        lengths[0] = longest
        return lengths
    return None


def vocabulary(uses: Iterable[Use], dtype: np.dtype[Any]) -> list[Any]:
    """Return strings or keys that mean something to the nodes, and a few that do not."""
    found: list[Any] = []
    for use in uses:
        for name, attribute in use.node.attributes.items():
            if dtype.kind == "O" and attribute.type == ir.AttributeType.STRINGS:
                found += attribute.value
            elif dtype.kind != "O" and attribute.type == ir.AttributeType.INTS:
                found += attribute.value if re.search("vocabulary|keys|cats|pool_int", name) else ()
    return found + (_WORDS[: 1 if found else None] if dtype.kind == "O" else [0, 1])


def text(rng: np.random.Generator, uses: list[Use], shape: Shape, as_numbers: bool) -> Array:
    words = list(map(str, range(10))) if as_numbers else vocabulary(uses, np.dtype(object))
    return np.asarray(np.array(words, object)[rng.integers(0, len(words), shape)], object)


MAX_ELEMENTS = 2**31

_SPREADS = (1, 1, 16, 1000)
_ONLY_POSITIVE = 1
ATTEMPTS = len(_SPREADS)

_ITEMS_IN_A_SEQUENCE = 3
_MOST_KEYS = 32
_LARGEST_DIVISOR = 7


def _longest_sequence(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> int:
    """An axis of any size is more likely to be time than a fixed one is."""
    open_sizes = [
        size
        for spec in specs
        for extent, size in list(zip(spec.shape or (), shapes[spec.name], strict=False))[1:]
        if not isinstance(extent, int)
    ]
    return max(open_sizes or [s[-1] for s in shapes.values() if len(s) > 1], default=1)


class _Maker:
    def __init__(
        self,
        input_uses: InputUses | None,
        seed: int,
        attempt: int,
        longest: int,
        ends: Mapping[str, Ends],
        other_uses: Mapping[str, Sequence[Use]],
    ) -> None:
        self._input_uses, self._attempt, self._longest = input_uses, attempt, longest
        self._ends, self._other_uses = ends, other_uses
        # The same in every attempt, so that no check takes such an input for one it may scale.
        self._ranged_rng = np.random.default_rng([seed, ATTEMPTS])
        self._rng = np.random.default_rng([seed, attempt] if attempt else seed)

    def _floats(self, shape: Shape, between: Between) -> Array:
        if math.isfinite(between.high):
            return self._rng.uniform(between.low, between.high, shape)
        if self._attempt == _ONLY_POSITIVE:
            values = 1 - self._rng.random(shape, np.float32)
        else:
            values = self._rng.standard_normal(shape, np.float32) * _SPREADS[self._attempt]
        return np.abs(values) + between.low if math.isfinite(between.low) else values

    def _integers(self, dtype: np.dtype[Any], shape: Shape, between: Between) -> Array:
        most = (
            math.inf if is_float(dtype) else 1 if dtype.kind == "b" else ml_dtypes.iinfo(dtype).max
        )
        if between != rules.ANYTHING:
            low = math.ceil(max(between.low, 0))
            high = min(between.high if math.isfinite(between.high) else _LARGEST_DIVISOR, most)
            return self._rng.integers(low, max(int(high), low), shape, endpoint=True)
        if dtype == np.uint8:
            return self._rng.integers(0, 256, shape, np.uint8)
        # Valid as a flag, a mask and an index into nearly anything.
        return self._rng.integers(0, 2, shape)

    def _numbers(self, spec: TensorSpec, shape: Shape, uses: list[Use]) -> Array:
        rng, between = self._rng, rules.accepted(uses)
        for use in sorted(uses, key=lambda use: use.node.domain != nodes.DOMAIN):
            maker = rules.maker(use)
            if (values := maker(rng, shape) if maker else rules.operand(use, shape)) is not None:
                return values
        if (values := by_name(rng, spec, shape, between, self._longest)) is not None:
            return values
        if is_float(spec.dtype) and not between.whole:
            floats = self._floats(shape, between)
            if spec.dtype.itemsize > 1:
                return floats
            largest = float(ml_dtypes.finfo(spec.dtype).max)
            return np.asarray(np.clip(floats, -largest, largest))
        if spec.dtype.kind == "i" and between == rules.ANYTHING:
            known = vocabulary(uses, spec.dtype)
            if len(known) > 2:
                return np.asarray(rng.choice(known, shape))
        return self._integers(spec.dtype, shape, between)

    def value(self, spec: TensorSpec, shape: Shape) -> Any:
        if spec.sequence:
            item = replace(spec, sequence=False)
            return [self.value(item, shape) for _ in range(_ITEMS_IN_A_SEQUENCE)]
        uses = list(self._input_uses.uses(spec.name)) if self._input_uses else []
        uses += self._other_uses.get(spec.name, ())
        if spec.key_dtype is not None:
            keys = vocabulary(uses, spec.key_dtype)[:_MOST_KEYS]
            values = self.value(replace(spec, key_dtype=None), (len(keys),))
            return dict(zip(keys, values.tolist(), strict=True))
        if spec.name in self._ends:
            return draw(self._ranged_rng, spec, shape, self._ends[spec.name])
        if spec.dtype.kind == "O":
            readers = self._input_uses.readers(spec.name) if self._input_uses else ()
            return text(self._rng, uses, shape, any(r.node.op_type == "Cast" for r in readers))
        return np.asarray(self._numbers(spec, shape, uses)).astype(spec.dtype)


def make_inputs(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    model: ir.Model | None,
    seed: int = 0,
    *,
    attempt: int = 0,
    ranges: Mapping[str, Ends] | None = None,
    other_uses: Mapping[str, Sequence[Use]] | None = None,
) -> dict[str, Any]:
    """Return a value for each input.

    Args:
        attempt: floats that may be anything are normal at 0, positive at 1, and about 16 and 1000
            times larger at 2 and 3.
        ranges: the lowest and highest value of some inputs, which replace all else.
        other_uses: the nodes of other models that will get these inputs too.
    """
    for spec in specs:
        if spec.dtype == UNKNOWN or math.prod(shapes[spec.name]) > MAX_ELEMENTS:
            raise ArgumentError(
                f"cannot make up {spec.type_text} {shapes[spec.name]} for input {spec.name!r}; "
                "pass `inputs`"
            )
    input_uses = InputUses(model, shapes) if model else None
    longest = _longest_sequence(specs, shapes)
    maker = _Maker(input_uses, seed, attempt, longest, ranges or {}, other_uses or {})
    return {spec.name: maker.value(spec, shapes[spec.name]) for spec in specs}
