"""Makes a graph smaller: folds its constants, or cuts it off at some of its values."""

import difflib
import sys
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedOpsetsPass

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import serde
from opgraft.operators.base import nodes

# Where its own rule does not suit: the first may hide further constants, and the second is random.
_WANTED = {"ConstantOfShape": True, "Bernoulli": False}


def fold(model: ir.Model) -> ir.Model:
    """Return a folded copy. Quantised weights stay so, and no large constant is made of a small."""
    from onnxscript import optimizer  # which takes a second

    model = serde.copy(model)
    # Its own inference stops at the first node that is not ONNX's.
    for value in editing.all_values(model):
        editing.declare_shape(value)
    # A standard form serves every node of its type, so it has nothing to fold.
    functions = dict(model.functions)
    model.functions.clear()
    try:
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            input_size_limit=sys.maxsize,
            should_fold=lambda node: _WANTED.get(node.op_type),
        )
    except (RuntimeError, ir.passes.PassError) as error:
        raise OpgraftError(
            f"cannot fold the model's constants: {error.__cause__ or error}; leave `fold` out"
        ) from error
    model.functions.update(functions)
    editing.remove_unused(model)
    # The new nodes need names, and their values types.
    return editing.normalized(model, keep_plugins=True)


def _unknown(model: ir.Model, name: str, known: Sequence[str]) -> ArgumentError:
    if any(value.name == name for value in editing.all_values(model)):
        return ArgumentError(
            f"{name!r} lies inside a loop or a branch, where a model cannot be cut; name a result "
            "of the whole loop or branch"
        )
    close = difflib.get_close_matches(name, known, n=3)
    guess = f"did you mean {' or '.join(map(repr, close))}? " if close else ""
    return ArgumentError(
        f"the model has no value or node {name!r}; {guess}`opgraft inspect MODEL --layers` lists "
        "its nodes"
    )


def _find(model: ir.Model, names: Sequence[str]) -> list[ir.Value]:
    """A node stands for its results. A name that is neither may be a list with commas."""
    known = {editing.name(node): editing.outputs(node) for node in model.graph}
    values = [*editing.given(model.graph), *(v for made in known.values() for v in made)]
    known |= {editing.name(value): [value] for value in values}
    found: list[ir.Value] = []
    for name in names:
        for part in [name] if name in known else name.split(","):
            if part not in known:
                raise _unknown(model, part, list(known))
            found += known[part]
    return list(dict.fromkeys(found))


def cut(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """Return a copy with these outputs and only the nodes that they need.

    Every input stays, so that the same files and the same --shape flags still suit it.
    """
    model = serde.copy(model)
    outputs = _find(model, names)
    for value in outputs:  # ONNX demands a type and a shape of each
        if value.type is None:
            raise ArgumentError(
                f"the type of {value.name!r} is unknown, as it follows an operator that ONNX does "
                "not know; declare it in the model's value_info, or cut before that operator"
            )
        editing.declare_shape(value)
        if value.shape is None and editing.is_tensor(value):
            value.doc_string = nodes.ANY_RANK
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    editing.remove_unused(model)
    RemoveUnusedFunctionsPass()(model)
    RemoveUnusedOpsetsPass()(model)
    return model


def cut_like(original: ir.Model, result: ir.Model) -> ir.Model:
    """Return the model that `result` was converted from, cut at the same outputs."""
    names = [editing.name(value) for value in result.graph.outputs]
    if names == [value.name for value in original.graph.outputs]:
        return original
    return cut(editing.normalized(original, keep_plugins=True), names)
