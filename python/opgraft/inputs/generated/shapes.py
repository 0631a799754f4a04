"""Makes up the sizes that a model leaves open, so that they suit its weights and each other."""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from opgraft.inputs.generated.uses import InputUses, Use
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis.shapes import ShapeWalker
from opgraft.onnx_model.io.loading import inline_functions
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.tensors import Shape, TensorSpec

# Tried in turn when the usual small size does not fit: images, spectrograms, sound.
_LARGER = (64, 224, 256, 384, 512, 1024, 3000, 16_000)
_MOST_ELEMENTS_TRIED = 1 << 23
_LONGEST_FORMULA = 100
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def _from_weights(use: Use, rank: int) -> dict[int, int | None]:
    """Return the extents that a node's weights demand of its first input, by axis."""
    match use.node.op_type if use.slot == 0 else "":
        case "Conv" if channels := use.extent(1, 1):
            return {1: channels * use.attribute("group", 1)}
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            return {1: use.extent(1, 0)}
        case "MatMul":
            return {rank - 1: use.extent(1, -2)}
        case "Gemm":
            return {1 - use.attribute("transA", 0): use.extent(1, use.attribute("transB", 0))}
        case "GRU" | "LSTM" | "RNN" | "LayerNormalization":
            return {rank - 1: use.extent(1, -1)}
    return {}


def _narrowed(model: ir.Model, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Fix the dimensions, and the ranks, that are declared open but are not."""
    graph, fixed = InputUses(model, {}), {}
    shapes: dict[str, list[Any]] = {}
    for spec in specs:
        uses = list(graph.readers(spec.name))
        ranks = (len(u.extents(1)) for u in uses if u.node.op_type == "Conv" and u.slot == 0)
        if spec.shape is None and not (uses and any(_from_weights(u, 2) for u in uses)):
            continue
        shape = shapes[spec.name] = (
            list(spec.shape or ()) if spec.shape is not None else [None] * (next(ranks, 0) or 2)
        )
        for use in uses:
            for axis, extent in _from_weights(use, len(shape)).items():
                if extent and 0 <= axis < len(shape) and not isinstance(shape[axis], int):
                    fixed[shape[axis]], shape[axis] = extent, extent
    fixed.pop(None, None)
    return [
        replace(s, shape=tuple(fixed.get(e, e) for e in shapes[s.name])) if s.name in shapes else s
        for s in specs
    ]


def _evaluate(term: ast.expr, sizes: Mapping[Any, int]) -> int:
    if isinstance(term, ast.BinOp):
        return _ARITHMETIC[type(term.op)](_evaluate(term.left, sizes), _evaluate(term.right, sizes))
    if isinstance(term, ast.Constant) and type(term.value) is int:
        return term.value
    return sizes[term.id if isinstance(term, ast.Name) else ""]


def _derived(name: str, sizes: Mapping[Any, int]) -> int | None:
    """Work out a dimension whose name is a formula of others, or a decoder's total length."""
    plain = [key for key in sizes if isinstance(key, str) and key.isidentifier()]
    past = [key for key in plain if key.startswith("past")]
    new = [key for key in plain if "seq" in key and not key.startswith(("past", "total", "enc"))]
    # Some exporters write "past + 1" even where any number of new tokens is allowed.
    if past and new and (name.startswith("total") or name.replace(" ", "") == f"{past[0]}+1"):
        return sizes[past[0]] + sizes[new[0]]
    try:
        formula = ast.parse(name[:_LONGEST_FORMULA].strip(), mode="eval").body
        return max(_evaluate(formula, sizes), 1) if isinstance(formula, ast.BinOp) else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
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


def _fits(model: ir.Model, shapes: Mapping[str, Shape]) -> bool:
    return not any(ShapeWalker(model, shapes).faults())


def _large_enough(
    model: ir.Model,
    specs: Sequence[TensorSpec],
    shapes: dict[str, Shape],
    known: Mapping[str, Shape],
) -> dict[str, Shape]:
    """Grow the axes that are pure guesses until windows and position tables fit."""
    settled = {e for spec in specs if spec.name in known for e in spec.shape or () if e is not None}
    guessed = {
        spec.name: [
            i
            for i, e in enumerate(spec.shape or ())
            if i and not (isinstance(e, int) or e in settled)
        ]
        for spec in specs
        if spec.name not in known
    }
    if not any(guessed.values()):
        return shapes
    model = inline_functions(model)
    if _fits(model, shapes):
        return shapes
    for size in _LARGER:
        grown = {
            name: tuple(
                size if axis in guessed.get(name, ()) else n for axis, n in enumerate(shape)
            )
            for name, shape in shapes.items()
        }
        grown = _related(specs, grown, known)
        if max(map(math.prod, grown.values())) <= _MOST_ELEMENTS_TRIED and _fits(model, grown):
            return grown
    return shapes


def default_shapes(model: ir.Model, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """Give every input a shape that suits the model and the `given` ones."""
    specs: Sequence[TensorSpec] = tensors.input_specs(model)
    examples = tensors.example_shapes(model)
    known = {**examples, **given}
    if any(spec.is_dynamic and spec.name not in known for spec in specs):
        narrowed = _narrowed(model, specs)
        specs = [
            old if old.name in known else new for old, new in zip(specs, narrowed, strict=True)
        ]
    shapes = tensors.guess_shapes(specs, given, examples)
    if given or not examples:
        shapes = _related(specs, shapes, given)
    shapes = _large_enough(model, specs, shapes, known)
    return read_limits(model).nearest(shapes, keep=given)
