"""Makes up the sizes that a model leaves open, so that they suit its weights and each other."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from opgraft.inputs.generated.uses import InputUses, Use
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis.shapes import ShapeWalker
from opgraft.onnx_model.io.storage import inline_functions
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.tensors import Extent, Shape, TensorSpec

# Tried in turn when the usual small size does not fit: images, spectrograms, sound.
_LARGER = (64, 224, 256, 384, 512, 1024, 3000, 16_000)
_MOST_ELEMENTS_TRIED = 1 << 23
_LONGEST_FORMULA = 100


def _from_weights(use: Use) -> tuple[int, int | None] | None:
    """Return the axis of a node's first input that its weights fix, and the extent."""
    match use.node.op_type if use.slot == 0 else "":
        case "Conv" if channels := use.extent(1, 1):
            return 1, channels * use.attribute("group", 1)
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            return 1, use.extent(1, 0)
        case "MatMul":
            return -1, use.extent(1, -2)
        case "Gemm":
            return 1 - use.attribute("transA", 0), use.extent(1, use.attribute("transB", 0))
        case "GRU" | "LSTM" | "RNN" | "LayerNormalization":
            return -1, use.extent(1, -1)
    return None


def _narrowed(model: ir.Model, specs: Sequence[TensorSpec]) -> dict[str, TensorSpec]:
    """Fix the dimensions, and the ranks, that are declared open but are not."""
    graph, named, narrowed = InputUses(model, {}), dict[Extent, int](), []
    for spec in specs:
        uses = list(graph.readers(spec.name))
        demands = list(filter(None, map(_from_weights, uses)))
        if spec.shape is None and not demands:
            continue
        ranks = (len(u.extents(1)) for u in uses if u.node.op_type == "Conv" and u.slot == 0)
        shape = list((None,) * (next(ranks, 0) or 2) if spec.shape is None else spec.shape)
        for axis, extent in demands:
            if extent and len(shape) > max(axis, 0) and not isinstance(shape[axis], int):
                named[shape[axis]], shape[axis] = extent, extent
        narrowed.append((spec, shape))
    return {
        spec.name: replace(spec, shape=tuple(e and named.get(e, e) for e in shape))
        for spec, shape in narrowed
    }


def _derived(name: str, sizes: Mapping[Any, int]) -> int | None:
    """Work out a dimension whose name is a formula of others, or a decoder's total length."""
    plain = [key for key in sizes if isinstance(key, str) and key.isidentifier()]
    past = [key for key in plain if key.startswith("past")]
    new = [key for key in plain if "seq" in key and not key.startswith(("past", "total", "enc"))]
    # Some exporters write "past + 1" even where any number of new tokens is allowed.
    if past and new and (name.startswith("total") or name.replace(" ", "") == f"{past[0]}+1"):
        return sizes[past[0]] + sizes[new[0]]
    # A large power would take hours to work out.
    if not name.isidentifier() and "**" not in name and len(name) <= _LONGEST_FORMULA:
        with contextlib.suppress(ValueError, TypeError, ZeroDivisionError):
            size = ir.SymbolicDim(name).evaluate(sizes)
            return max(size, 1) if isinstance(size, int) else None
    return None


def _related(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], given: Mapping[str, Shape]
) -> dict[str, Shape]:
    pairs = {s.name: list(zip(s.shape or (), shapes[s.name], strict=False)) for s in specs}
    sizes = {name: size for named in pairs.values() for name, size in named}
    kept = {name for tensor in given for name, _ in pairs.get(tensor, ())}
    new: dict[Any, int | None] = {
        n: _derived(n, sizes) for n in sizes if isinstance(n, str) and n not in kept
    }
    return {
        tensor: tuple(new.get(name) or size for name, size in named) or shapes[tensor]
        for tensor, named in pairs.items()
    }


def _large_enough(
    model: ir.Model,
    specs: Sequence[TensorSpec],
    shapes: dict[str, Shape],
    known: Mapping[str, Shape],
) -> dict[str, Shape]:
    """Grow the axes that are pure guesses until windows and position tables fit."""
    settled = {e for spec in specs if spec.name in known for e in spec.shape or () if e is not None}
    guessed = {
        (spec.name, axis)
        for spec in specs
        for axis, extent in enumerate(spec.shape or ())
        if axis and spec.name not in known and not (isinstance(extent, int) or extent in settled)
    }
    if not guessed:
        return shapes
    model = inline_functions(model)
    if not any(ShapeWalker(model, shapes).faults()):
        return shapes
    for size in _LARGER:
        grown = {
            name: tuple(size if (name, axis) in guessed else n for axis, n in enumerate(shape))
            for name, shape in shapes.items()
        }
        grown = _related(specs, grown, known)
        is_small = max(map(math.prod, grown.values())) <= _MOST_ELEMENTS_TRIED
        if is_small and not any(ShapeWalker(model, grown).faults()):
            return grown
    return shapes


def default_shapes(model: ir.Model, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """Give every input a shape that suits the model and the `given` ones."""
    specs: Sequence[TensorSpec] = tensors.input_specs(model)
    examples = tensors.example_shapes(model)
    known = {**examples, **given}
    if unknown := [spec for spec in specs if spec.is_dynamic and spec.name not in known]:
        narrowed = _narrowed(model, unknown)
        specs = [narrowed.get(spec.name, spec) for spec in specs]
    shapes = tensors.guess_shapes(specs, given, examples)
    if given or not examples:
        shapes = _related(specs, shapes, given)
    shapes = _large_enough(model, specs, shapes, known)
    return read_limits(model).nearest(shapes, keep=given)
