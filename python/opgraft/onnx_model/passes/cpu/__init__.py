"""What makes a graph faster on a CPU. `load` and `convert(target="cpu")` apply the same passes."""

import onnx_ir as ir

from opgraft.onnx_model.passes.cpu.convolutions import restore_convolutions, use_fast_convolutions
from opgraft.onnx_model.passes.cpu.real_rows import restore_masked_rows, skip_masked_rows
from opgraft.onnx_model.passes.opset import add_missing_forms


def optimize_for_cpu(model: ir.Model, with_forms: bool = True) -> bool:
    """Apply the passes in place, and return whether any changed the model.

    A session with our library needs no standard forms, for which an old opset has to be raised.
    """
    changed = skip_masked_rows(model) | use_fast_convolutions(model)
    if changed and with_forms:
        add_missing_forms(model)
    return changed


def undo_cpu_passes(model: ir.Model) -> bool:
    """Make a file that was written for a CPU fit for a GPU again, in place."""
    return restore_masked_rows(model) | restore_convolutions(model)
