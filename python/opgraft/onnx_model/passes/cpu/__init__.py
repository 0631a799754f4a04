"""What makes a graph faster on a CPU. `load` and `convert(target="cpu")` apply the same passes."""

import os

import onnx_ir as ir

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.onnx_model import editing
from opgraft.onnx_model.passes import opset, rewrites
from opgraft.onnx_model.passes.cpu.convolutions import use_fast_convolutions
from opgraft.onnx_model.passes.cpu.real_rows import restore_masked_rows, skip_masked_rows
from opgraft.onnx_model.passes.cpu.top_k import use_fast_top_k
from opgraft.onnx_model.passes.cpu.yolo import fuse_yolo_head, unfuse_yolo_head
from opgraft.operators.base import nodes

SWITCH = "OPGRAFT_WINOGRAD"
# The operators that the passes insert, and what `Model.implementations` calls their kernels.
KERNELS = {
    "WinogradConv": "Winograd convolution",
    "GemmConv": "GEMM convolution",
    "FastTopK": "vectorised TopK",
    "YoloDetections": "fused YOLO decoding and NMS",
}


def _wants_our_convolutions() -> bool:
    choice = os.environ.get(SWITCH, "").strip()
    if choice not in ("", "0", "1"):
        raise ArgumentError(f"{SWITCH} must be 0 or 1, got {choice!r}; correct it or unset it")
    # The portable kernels' speed beside ONNX Runtime's has not been measured.
    return choice == "1" if choice else _native.cpu_level() != "portable"


def _inline(model: ir.Model, *op_types: str) -> bool:
    """Replace these nodes of ours by their standard forms."""
    if found := [node for node in nodes.custom_nodes(model) if node.op_type in op_types]:
        rewrites.inline_nodes(model, found)
        editing.remove_unused(model)
        opset.add_standard_forms(model)
    return bool(found)


def optimize_for_cpu(model: ir.Model, with_forms: bool = True) -> bool:
    """Apply the passes in place, and return whether any changed the model.

    A session with our library needs no standard forms, for which an old opset has to be raised.
    """
    changed = skip_masked_rows(model)
    if _wants_our_convolutions():
        changed |= use_fast_convolutions(model)
    else:
        changed |= _inline(model, "WinogradConv", "GemmConv")
    changed |= fuse_yolo_head(model)
    changed |= use_fast_top_k(model)
    if changed and with_forms:
        opset.add_missing_forms(model)
    return changed


def undo_cpu_passes(model: ir.Model) -> bool:
    """Make a file that was written for a CPU fit for a GPU again, in place."""
    if unfused := unfuse_yolo_head(model):
        opset.add_standard_forms(model)
    return unfused | restore_masked_rows(model) | _inline(model, *KERNELS)
