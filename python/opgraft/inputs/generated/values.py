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
from opgraft.inputs.generated.uses import Between, InputUses, Use, accepted, related_values
from opgraft.onnx_model.tensors import UNKNOWN, Shape, TensorSpec
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array, is_float, is_real
from opgraft.support.numbers import real_number, scalar

Ends = tuple[float, float]  # both are included
Ranges = Mapping[str, Any] | None

_SPREADS = (1, 1, 16, 1000)  # of floats, by attempt
_ONLY_POSITIVE = 1
ATTEMPTS = len(_SPREADS)

_MOST_ELEMENTS = 2**31
_ITEMS_IN_A_SEQUENCE = 3
_MOST_KEYS = 32
_LARGEST_DIVISOR = 7
_WORDS = ["the", "quick brown", "Fox", "jumps over it", "élan", "a", "dog 42"]


def _number(text: str) -> float:
    """An int keeps all 64 bits."""
    return int(text) if text.strip(" +-").isdigit() else float(text)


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


def _extremes(dtype: np.dtype[Any]) -> Ends:
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)


def _draw(rng: np.random.Generator, spec: TensorSpec, shape: Shape, ends: Ends) -> Array:
    """Return values that are spread evenly over the range."""
    low, high = ends

    def refusal(reason: str) -> ArgumentError:
        return ArgumentError(
            f"the range {low}:{high} does not suit input {spec.name!r}, which is "
            f"{spec.type_text} and {reason}; change `ranges`, or pass `inputs`"
        )

    if not is_real(spec.dtype):
        raise refusal("has no order of size")
    least, most = _extremes(spec.dtype)
    if low < least or high > most:
        raise refusal(f"holds only {least:g} to {most:g}")
    if is_float(spec.dtype):
        share = rng.random(shape)
        values = np.asarray(low * (1 - share) + high * share).clip(low, high).astype(spec.dtype)
        # Rounding to the type may cross an end.
        outside = (values.astype(float) < low) | (values.astype(float) > high)
        return np.where(outside, np.array(low / 2 + high / 2).astype(spec.dtype), values)
    if math.ceil(low) > math.floor(high):
        raise refusal("takes whole numbers")
    wide = np.uint64 if spec.dtype.kind == "u" else np.int64
    whole = rng.integers(math.ceil(low), math.floor(high), shape, wide, endpoint=True)
    return np.asarray(whole).astype(spec.dtype)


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


def _by_name(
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


def _vocabulary(uses: Iterable[Use], dtype: np.dtype[Any]) -> list[Any]:
    """Return strings or keys that mean something to the nodes, and a few that do not."""
    found: list[Any] = []
    for use in uses:
        for name, attribute in use.node.attributes.items():
            if dtype.kind == "O" and attribute.type == ir.AttributeType.STRINGS:
                found += attribute.value
            elif dtype.kind != "O" and attribute.type == ir.AttributeType.INTS:
                found += attribute.value if re.search("vocabulary|keys|cats|pool_int", name) else ()
    return found + (_WORDS[: 1 if found else None] if dtype.kind == "O" else [0, 1])


def _longest_sequence(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> int:
    """An axis of any size is more likely to be time than a fixed one is."""
    open_sizes = [
        size
        for spec in specs
        for extent, size in list(zip(spec.shape or (), shapes[spec.name], strict=False))[1:]
        if not isinstance(extent, int)
    ]
    return max(open_sizes or [s[-1] for s in shapes.values() if len(s) > 1], default=1)


def _floats(rng: np.random.Generator, shape: Shape, between: Between, attempt: int) -> Array:
    if math.isfinite(between.high):
        return rng.uniform(between.low, between.high, shape)
    if attempt == _ONLY_POSITIVE:
        values = 1 - rng.random(shape, np.float32)
    else:
        values = rng.standard_normal(shape, np.float32) * _SPREADS[attempt]
    return np.abs(values) + between.low if math.isfinite(between.low) else values


def _numbers(
    rng: np.random.Generator,
    spec: TensorSpec,
    shape: Shape,
    uses: Sequence[Use],
    attempt: int,
    longest: int,
) -> Array:
    for use in sorted(uses, key=lambda use: use.node.domain != nodes.DOMAIN):
        if (values := related_values(rng, use, shape)) is not None:
            return values
    between = accepted(uses)
    if (values := _by_name(rng, spec, shape, between, longest)) is not None:
        return values
    if is_float(spec.dtype) and not between.whole:
        floats = _floats(rng, shape, between, attempt)
        return np.clip(floats, *_extremes(spec.dtype)) if spec.dtype.itemsize == 1 else floats
    if between != Between():
        low = math.ceil(max(between.low, 0))
        high = between.high if math.isfinite(between.high) else _LARGEST_DIVISOR
        high = int(min(high, _extremes(spec.dtype)[1]))
        return rng.integers(low, max(high, low), shape, endpoint=True)
    if spec.dtype.kind == "i" and len(known := _vocabulary(uses, spec.dtype)) > 2:
        return np.asarray(rng.choice(known, shape))
    if spec.dtype == np.uint8:
        return rng.integers(0, 256, shape, np.uint8)
    return rng.integers(0, 2, shape)  # valid as a flag, a mask and an index into nearly anything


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
        if spec.dtype == UNKNOWN or math.prod(shapes[spec.name]) > _MOST_ELEMENTS:
            raise ArgumentError(
                f"cannot make up {spec.type_text} {shapes[spec.name]} for input {spec.name!r}; "
                "pass `inputs`"
            )
    graph = InputUses(model, shapes) if model else None
    longest = _longest_sequence(specs, shapes)
    rng = np.random.default_rng([seed, attempt] if attempt else seed)
    # The same in every attempt, so that no check takes such an input for one it may scale.
    ranged_rng = np.random.default_rng([seed, ATTEMPTS])

    def value(spec: TensorSpec, shape: Shape) -> Any:
        uses = [*(graph.uses(spec.name) if graph else ()), *(other_uses or {}).get(spec.name, ())]
        if spec.sequence:
            item = replace(spec, sequence=False)
            return [value(item, shape) for _ in range(_ITEMS_IN_A_SEQUENCE)]
        if spec.key_dtype is not None:
            keys = _vocabulary(uses, spec.key_dtype)[:_MOST_KEYS]
            values = value(replace(spec, key_dtype=None), (len(keys),))
            return dict(zip(keys, values.tolist(), strict=True))
        if ranges and spec.name in ranges:
            return _draw(ranged_rng, spec, shape, ranges[spec.name])
        if spec.dtype.kind == "O":
            is_cast = graph and any(use.node.op_type == "Cast" for use in graph.readers(spec.name))
            words = list("0123456789") if is_cast else _vocabulary(uses, spec.dtype)
            return np.asarray(rng.choice(np.array(words, object), shape), object)
        return np.asarray(_numbers(rng, spec, shape, uses, attempt, longest)).astype(spec.dtype)

    return {spec.name: value(spec, shapes[spec.name]) for spec in specs}
