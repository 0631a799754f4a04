"""Runs PyTorch's ONNX exporter with the translations of our operators, at the right opset."""

import operator
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.function_libs.torch_lib.ops.common import merge_dims
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _core

from opgraft.errors import ArgumentError
from opgraft.exporter import errors
from opgraft.onnx_model import editing
from opgraft.onnx_model.passes import portable
from opgraft.onnx_model.passes.opset import raise_opset
from opgraft.operators import records
from opgraft.operators.base import nodes, opsets
from opgraft.operators.base.record import Use
from opgraft.operators.base.torch_dispatch import EXPORTS, Function

# From opset 19, Resize, Pad and Equal have no CUDA kernels in the ONNX Runtime of Triton 26.04.
OPSET = 18
LATER_OPSET = 20  # for a model that does not fit OPSET
BFLOAT16_OPSET = 22  # the first in which Conv and the pools take that type
_OLDEST_IN_TORCH = 18  # asked for less, its exporter may keep 18 and say nothing


def record_node(
    domain: str, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
) -> Any:
    """Add a node that ONNX does not know to the graph that the exporter is recording."""
    node = ir.node(
        op_type, inputs, attributes, domain=domain, num_outputs=outputs, version=nodes.VERSION
    )
    assert _core.current_tracer is not None
    _core.current_tracer.nodes.append(node)
    return node.outputs[0] if outputs == 1 else node.outputs


def node_attributes(op_type: str, use: Use) -> dict[str, Any]:
    return records()[op_type].attributes(use) | nodes.plugin_attributes(op_type)


def emit_node(op_type: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    description = records()[op_type].description
    inputs = [
        merge_dims(v) if rule.sizes and isinstance(v, Sequence) else v
        for v, rule in zip(inputs, description.inputs, strict=True)
    ]
    use = Use(options, lambda: inputs[description.typed_by or 0].dtype.numpy())
    attributes = node_attributes(op_type, use)
    return record_node(nodes.DOMAIN, op_type, inputs, attributes, len(description.outputs))


def _translation(export: Function) -> Function:
    return lambda *arguments: export(emit_node, *arguments)


def translations() -> dict[Any, Function]:
    """Return the `custom_translation_table` with which `torch.onnx.export` writes our nodes.

    Call `add_standard_forms` on the result, so that the file also runs without our library.
    """
    return {target: _translation(export) for target, export in EXPORTS.items()}


# Nodes of this domain mark a call until `_write_portable_forms` replaces them.
_PLACEHOLDER = "opgraft.placeholder"
_PORTABLE_FORMS: dict[str, Function] = {
    "AdaptiveAverage": portable.write_adaptive_average,
    "AdaptiveMax": portable.write_adaptive_max,
    "DeformConv": portable.write_deform_conv,
}


def _adaptive_pool(op_type: str, outputs: int) -> Function:
    return lambda x, sizes: record_node(
        _PLACEHOLDER, op_type, [x, merge_dims(sizes)], {"axes": len(sizes)}, outputs
    )


def _deform_conv(x: Any, weight: Any, offsets: Any, mask: Any, bias: Any, *options: int) -> Any:
    *pairs, groups, offset_groups, use_mask = options
    attributes = {"strides": pairs[:2], "pads": pairs[2:4] * 2, "dilations": pairs[4:]}
    inputs = [x, weight, offsets, bias, *([mask] if use_mask else [])]
    grouping = {"group": groups, "offset_group": offset_groups}
    return record_node(_PLACEHOLDER, "DeformConv", inputs, attributes | grouping, 1)


def _antialiased_resize(mode: str) -> Function:
    """PyTorch's own ignores `scale_factor`, and so is wrong where that gives no whole size."""

    def translate(x: Any, sizes: Any, corners: bool, down: Any = None, across: Any = None) -> Any:
        op: Any = onnxscript.opset18
        if down and across and not corners:
            target = [op.Constant(value_floats=[1.0, 1.0, down, across])]
        else:
            target = [None, op.Concat(op.Shape(x, end=2), merge_dims(sizes), axis=0)]
        places = {"coordinate_transformation_mode": "align_corners" if corners else "half_pixel"}
        kernel = {"mode": mode, "antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
        return op.Resize(x, None, *target, **kernel, **places)

    return translate


def _portable_translations() -> dict[Any, Function]:
    """PyTorch's own fix the size of an adaptive pool, and write a node that TensorRT-RTX lacks."""
    aten = torch.ops.aten
    average, maximum = _adaptive_pool("AdaptiveAverage", 1), _adaptive_pool("AdaptiveMax", 2)
    table = {
        aten._adaptive_avg_pool2d.default: average,
        aten._adaptive_avg_pool3d.default: average,
        aten.adaptive_max_pool2d.default: maximum,
        aten.adaptive_max_pool3d.default: maximum,
        aten._upsample_bilinear2d_aa.default: _antialiased_resize("linear"),
        aten._upsample_bicubic2d_aa.default: _antialiased_resize("cubic"),
    }
    if hasattr(torch.ops.torchvision, "deform_conv2d"):  # once the user's code has imported it
        table[torch.ops.torchvision.deform_conv2d.default] = _deform_conv
    return table


def _write_portable_forms(model: ir.Model) -> None:
    if marked := [node for node in model.graph.all_nodes() if node.domain == _PLACEHOLDER]:
        editor = editing.Editor(model)
        for node in marked:
            editing.replace_node(editor, node, partial(_PORTABLE_FORMS[node.op_type], node))
        editing.remove_unused(model)
    model.opset_imports.pop(_PLACEHOLDER, None)


def check_opset(opset: Any, precision: str) -> int | None:
    """Return the opset that the user asked for, if any."""
    if opset is None:
        return None
    if not (hasattr(opset, "__index__") and opsets.OLDEST <= opset <= opsets.NEWEST):
        raise ArgumentError(
            f"opset must be a whole number from {opsets.OLDEST} to {opsets.NEWEST}, got {opset!r}"
        )
    if precision == "bf16" and opset < BFLOAT16_OPSET:
        raise opsets.too_old("a model in bfloat16", opset, BFLOAT16_OPSET)
    return operator.index(opset)


def _fits_default_opset(model: ir.Model) -> bool:
    """PyTorch's exporter writes newer operators, types and modes into any opset."""
    for node in model.graph.all_nodes():
        is_newer = not node.domain and (node.version or 0) > OPSET
        if is_newer or (node.op_type == "Pad" and node.attributes.get_string("mode") == "wrap"):
            return False
    try:
        opsets.lower(model.graph, OPSET, OPSET)
    except ArgumentError:
        return False
    return True


def to_onnx(
    module: nn.Module | ExportedProgram,
    tensors: Sequence[Tensor],
    dynamic_shapes: Any,
    table: Mapping[Any, Function],
    opset: int | None,
) -> tuple[ir.Model, ExportedProgram | None]:
    """Export at this opset, or at a later one if a node needs it. `table` adds translations."""
    try:
        exported = torch.onnx.export(
            module,
            tuple(tensors),
            dynamo=True,
            dynamic_shapes=dynamic_shapes,
            opset_version=max(opset or OPSET, _OLDEST_IN_TORCH),
            custom_translation_table={**translations(), **_portable_translations(), **table},
            verbose=False,
        )
    except Exception as error:
        # PyTorch stops at a node of a later opset without naming it. `at_opset` names it.
        later = re.search(r"less than node version: (\d+)", errors.first_line(error))
        if not later or int(later[1]) <= (opset or OPSET):
            raise
        return to_onnx(module, tensors, dynamic_shapes, table, int(later[1]))
    assert exported is not None
    _write_portable_forms(exported.model)
    if opset is None and not _fits_default_opset(exported.model):
        assert exported.exported_program is not None
        return to_onnx(exported.exported_program, tensors, None, table, LATER_OPSET)
    return exported.model, exported.exported_program


def clear_metadata(model: ir.Model) -> None:
    """The exporter's notes have stack traces, which hold local paths."""
    ClearMetadataAndDocStringPass()(model)
    for value in editing.all_values(model):
        value.metadata_props.clear()


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return the model at exactly this opset, or name the node that prevents it."""
    if (reached := model.opset_imports.get("", opset)) < opset:
        raise_opset(model, reached := opset)
    opsets.lower(model.graph, reached, opset)
    # A runtime that needs an old opset refuses a new IR version too.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    ours = (node for node in model.graph.all_nodes() if node.domain == nodes.DOMAIN)
    if opset < nodes.MIN_OPSET and (node := next(ours, None)):
        what = f"the standard form of {opsets.describe(node)}"
        raise opsets.too_old(what, opset, nodes.MIN_OPSET)
    return model
