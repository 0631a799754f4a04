"""Inputs whose meaning only their name gives away, such as masks and positions, and text."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx

from opgraft.checking.samples.ranges import Between
from opgraft.checking.samples.sketch import Use
from opgraft.graph.tensors import Shape, TensorSpec
from opgraft.ops.arrays import Array, is_float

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
        for attribute in use.node.attribute:
            if dtype.kind == "O" and attribute.type == onnx.AttributeProto.STRINGS:
                found += [word.decode(errors="replace") for word in attribute.strings]
            elif dtype.kind != "O" and re.search("vocabulary|keys|cats|pool_int", attribute.name):
                found += attribute.ints
    return found + (_WORDS[: 1 if found else None] if dtype.kind == "O" else [0, 1])


def text(rng: np.random.Generator, uses: list[Use], shape: Shape, as_numbers: bool) -> Array:
    words = list(map(str, range(10))) if as_numbers else vocabulary(uses, np.dtype(object))
    return np.asarray(np.array(words, object)[rng.integers(0, len(words), shape)], object)
