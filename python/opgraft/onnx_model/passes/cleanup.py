"""Constant folding."""

import sys

import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import serde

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
