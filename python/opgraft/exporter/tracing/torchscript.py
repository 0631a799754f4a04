"""TorchScript modules, which torch.export does not take."""

import tempfile
import warnings
from collections.abc import Sequence
from typing import Any
from unittest import mock

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ShapeInferencePass
from torch import Tensor, nn

from opgraft.errors import OpgraftError
from opgraft.exporter.dynamic_shapes.dimensions import DynamicAxis
from opgraft.exporter.translation import LATER_OPSET, OPSET
from opgraft.onnx_model.io import serde


def as_script(flat: nn.Module, tensors: Sequence[Tensor]) -> torch.jit.ScriptModule:
    """Trace the Python around the scripts. Their own branches and loops stay in the result."""
    # A frozen script has no `training`, and cannot become part of another.
    if isinstance(flat.module, torch.jit.ScriptModule) and not flat.module._c.hasattr("training"):
        return flat.module
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        script: torch.jit.ScriptModule = torch.jit.trace(flat, tuple(tensors), check_trace=False)
    for warning in seen:
        # This tracer keeps no guards, so nothing could say where such a file is right.
        if "Converting a tensor to a Python" in str(warning.message):
            raise OpgraftError(
                f"the module mixes TorchScript with Python code at {warning.filename}:"
                f"{warning.lineno} that depends on a tensor or its size; script the whole module, "
                "or none of it"
            )
    return script


def _export(
    script: nn.Module, tensors: Sequence[Tensor], opset: int | None, **names: Any
) -> ir.Model:
    # On a failure, torch's C++ code would print the graph to standard output.
    silence = mock.patch.object(torch._C, "_jit_onnx_log")
    with tempfile.TemporaryDirectory() as folder, silence:
        path, version = f"{folder}/script.onnx", min(opset or OPSET, LATER_OPSET)
        try:
            torch.onnx.export(
                script, tuple(tensors), path, dynamo=False, opset_version=version, **names
            )
        except Exception:
            if opset:
                raise
            return _export(script, tensors, LATER_OPSET, **names)
        return serde.from_proto(onnx.load(path))


def script_to_onnx(
    script: nn.Module,
    tensors: Sequence[Tensor],
    dynamic_axes: Sequence[DynamicAxis],
    opset: int | None,
) -> ir.Model:
    names = [f"opgraft_input_{index}" for index in range(len(tensors))]
    axes: dict[str, dict[int, str]] = {}
    for dynamic in dynamic_axes:
        axes.setdefault(names[dynamic.tensor], {})[dynamic.axis] = dynamic.name
    model = _export(script, tensors, opset, input_names=names, dynamic_axes=axes)
    # That exporter drops the inputs that nothing reads.
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, tensor in zip(names, tensors, strict=True):
        dtype = ir.tensor(tensor.new_empty(0)).dtype
        unread = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(tensor.shape))
        model.graph.inputs.append(kept.get(name, unread))
    # It also takes the example's sizes for those of the outputs.
    for value in (out for node in model.graph.all_nodes() for out in node.outputs if dynamic_axes):
        if value.shape is not None:
            value.shape = ir.Shape([None] * len(value.shape))
    return ShapeInferencePass(check_type=False, strict_mode=False)(model).model
