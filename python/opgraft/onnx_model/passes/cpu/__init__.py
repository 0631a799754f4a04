"""What makes a graph faster on a CPU. `load` and `convert(target="cpu")` apply the same passes."""

from collections.abc import Callable

import onnx_ir as ir

from opgraft.onnx_model.passes.cpu.convolutions import restore_convolutions as restore_convolutions
from opgraft.onnx_model.passes.cpu.convolutions import use_fast_convolutions
from opgraft.onnx_model.passes.opset import add_missing_forms

# Each changes a model in place, says whether it did, and leaves its own result as it is.
PASSES: tuple[Callable[[ir.Model], bool], ...] = (use_fast_convolutions,)


def optimize_for_cpu(model: ir.Model, with_forms: bool = True) -> bool:
    """Apply the passes in place, and return whether any changed the model.

    A session with our library needs no standard forms, for which an old opset has to be raised.
    """
    changed = [apply(model) for apply in PASSES]
    if any(changed) and with_forms:
        add_missing_forms(model)
    return any(changed)
