"""Puts float16 or bfloat16 into a graph, since TensorRT 11 has no flag for it."""

import functools
from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from opgraft.conversion.kept_fp32 import FLOAT, wide_slots
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import dataflow
from opgraft.onnx_model.analysis.precisions import TYPE_ATTRIBUTES, HalfFormat
from opgraft.onnx_model.io import serde
from opgraft.operators.base import nodes
from opgraft.operators.base.record import Use


@functools.cache
def _allowing_half(op_type: str, opset: int, half: HalfFormat) -> tuple[list[bool], ...]:
    """Say which of an operator's formal inputs and outputs may be of that type."""
    schema = onnx.defs.get_schema(op_type, opset)
    return tuple(
        [f"tensor({half.name})" in formal.types for formal in formals]
        for formals in (schema.inputs, schema.outputs)
    )


def _fixes_a_type(node: ir.Node) -> bool:
    """Whether it names its result's type, if only by an attribute's default."""
    if node.op_type == "LayerNormalization" and len(editing.outputs(node)) > 1:
        return True
    return node.op_type == "MelWeightMatrix" or any(a in node.attributes for a in TYPE_ATTRIBUTES)


def _has_half_form(node: ir.Node, opset: int, half: HalfFormat) -> bool:
    values = (*editing.inputs(node), *editing.outputs(node))
    if not all(map(editing.is_tensor, values)) or dataflow.bodies(node):
        return False
    if node.domain == nodes.DOMAIN:
        description = nodes.record_of(node).description
        takes = [half.name in rule.types for rule in description.inputs]
        gives = [rule.like_input is not None for rule in description.outputs]
    elif node.domain or node.op_type in half.refused or not onnx.defs.has(node.op_type, opset):
        return False
    else:
        takes, gives = _allowing_half(node.op_type, opset, half)
    # The last formal input or output stands for any further ones.
    inputs = [
        takes[min(slot, len(takes) - 1)]
        for slot, value in enumerate(node.inputs)
        if value is not None and value.dtype == FLOAT and slot not in wide_slots(node)
    ]
    outputs = [
        gives[min(slot, len(gives) - 1)]
        for slot, value in enumerate(node.outputs)
        if value.name and value.dtype == FLOAT
    ]
    if node.op_type in ("Cast", "ConstantOfShape"):  # whose attributes are narrowed
        return bool(inputs or outputs) and all(inputs + outputs)
    return bool(inputs) and all(inputs + outputs) and not _fixes_a_type(node)


def _narrow_attributes(node: ir.Node, half: HalfFormat) -> None:
    if node.domain == nodes.DOMAIN:
        nodes.set_options(node, Use(nodes.node_options(node), lambda: half.dtype))
    elif node.op_type == "Cast" and node.outputs[0].dtype == FLOAT:
        node.attributes["to"] = ir.AttrInt64("to", int(half.type))
    elif node.op_type == "ConstantOfShape":
        held = node.attributes["value"].value.numpy() if "value" in node.attributes else [0]
        node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(np.array(held, half.dtype)))


def gives_floats(node: ir.Node) -> bool:
    return any(value.dtype == FLOAT for value in editing.outputs(node))


class CastInserter:
    """Makes half-precision copies of one model, each with its own nodes left in float32.

    `keep_io`: the model's inputs and outputs keep their types. Those of subgraphs always do.
    """

    def __init__(self, model: ir.Model, half: HalfFormat, keep_io: bool) -> None:
        self.model, self._keep_io, self.half = serde.copy(model), keep_io, half
        # So that there is only one kind of constant to handle.
        LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(self.model)
        opset = model.opset_imports.get("", 0)
        self.convertible = {
            editing.name(node): node
            for node in self.model.graph.all_nodes()
            if _has_half_form(node, opset, half)
        }
        self._rounded: dict[int, ir.TensorProtocol] = {}

    def convert(self, kept: Collection[str]) -> ir.Model:
        model = serde.copy(self.model)
        half: set[ir.Node | None] = set()
        for node in model.graph.all_nodes():
            # A comparison or an ArgMax takes floats as they come. A Cast would only make ties.
            gains = gives_floats(node) or any(
                value.dtype == FLOAT and value.producer() in half for value in editing.inputs(node)
            )
            if gains and node.name in self.convertible and node.name not in kept:
                half.add(node)
                _narrow_attributes(node, self.half)
        editor = editing.Editor(model)
        for value in list(editing.all_values(model)):
            if value.dtype == FLOAT:
                self._rewire(editor, value, half, self._keep_io or value.graph is not model.graph)
        return model

    def _round(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) not in self._rounded:
            self._rounded[id(tensor)] = ir.Tensor(tensor.numpy().astype(self.half.dtype))
        return self._rounded[id(tensor)]

    def _rewire(
        self, editor: editing.Editor, value: ir.Value, half: set[ir.Node | None], keep_io: bool
    ) -> None:
        dtype = self.half.type
        narrow = [u for u in value.uses() if u.node in half and u.idx not in wide_slots(u.node)]
        wide = list(dict.fromkeys(value.uses()).keys() - set(narrow))
        if value.producer() in half:
            editing.retype(value, dtype)
            leaves = keep_io and value.is_graph_output()
            if wide or leaves:
                widened = editor.cast(value, FLOAT)
                for node, slot in wide:
                    node.replace_input_with(slot, widened)
                if leaves:
                    editing.take_over_output(value, widened)
            return
        if not narrow:
            return
        readers = dict.fromkeys(use.node.graph for use in narrow)
        alone, held = not wide and not value.is_graph_output(), value.const_value
        if held is not None and editing.is_weight(value):
            if alone:
                editing.retype(value, dtype)
                value.const_value = self._round(held)
                return
            name = editor.fresh(f"{value.name}_{self.half.name}")
            twin = ir.val(name, const_value=self._round(held))
            assert value.graph is not None
            value.graph.register_initializer(twin)
            twins = dict.fromkeys(readers, twin)
        elif alone and not keep_io and held is None and value.is_graph_input():
            return editing.retype(value, dtype)
        else:
            # ONNX Runtime may drop a Cast whose result only a subgraph reads, so each has its own.
            twins = {graph: editor.cast(value, dtype, graph) for graph in readers}
        for node, slot in narrow:
            node.replace_input_with(slot, twins[node.graph])
