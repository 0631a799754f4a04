"""Puts float16 into a graph, since TensorRT 11 has no flag for it.

ONNX Runtime's converter does the converting. It is shown only the nodes that may change: its own
block list rounds a blocked node's inputs to float16 and back, which would move boxes silently.
"""

import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opgraft.errors import OpgraftWarning, install_extra, require
from opgraft.graph import nodes, tensors
from opgraft.graph.precision_plan import FLOAT16_MAX, Float16Plan, plan_float16, used_values
from opgraft.graph.rewrites import Names, set_options
from opgraft.ops.record import Use


def _lift_constants(graph: onnx.GraphProto) -> None:
    """Make float Constant nodes into weights, so that there is one kind of constant to handle."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "Constant" or node.domain:
            continue
        attribute = node.attribute[0]
        if attribute.name in ("value_float", "value_floats"):
            tensor = numpy_helper.from_array(
                np.array(helper.get_attribute_value(attribute), np.float32)
            )
        elif attribute.t.data_type == TensorProto.FLOAT:
            tensor = attribute.t
        else:
            continue
        graph.initializer.append(tensor)
        graph.initializer[-1].name = node.output[0]
        del graph.node[index]


def _convert(
    model: onnx.ModelProto, body: list[onnx.NodeProto], weights: list[TensorProto]
) -> onnx.GraphProto:
    converter = require("onnxruntime.transformers.float16", install_extra("cpu"))
    part = onnx.ModelProto(opset_import=model.opset_import)
    part.graph.node.extend(body)
    for weight in weights:
        part.graph.initializer.add().CopyFrom(weight)
    graph: onnx.GraphProto = converter.convert_float_to_float16(
        part, disable_shape_infer=True, op_block_list=[], force_fp16_initializers=True
    ).graph
    for node in graph.node:
        for attribute in node.attribute:
            # The converter leaves an empty tensor in every attribute, which the checker refuses.
            if attribute.type != onnx.AttributeProto.TENSOR:
                attribute.ClearField("t")
    return graph


class _Rewriter:
    """Renames the float16 nodes' values, and writes a Cast wherever a value changes sides."""

    def __init__(
        self, model: onnx.ModelProto, types: dict[str, int], plan: Float16Plan, keep_io: bool
    ) -> None:
        graph = model.graph
        self._names, self._plan = Names(model), plan
        self._floats = {name for name, kind in types.items() if kind == TensorProto.FLOAT}
        self._needed_wide = set(plan.exact)
        for node, half in zip(graph.node, plan.half, strict=True):
            if not half:
                self._needed_wide.update(used_values(node))
        if keep_io:
            self._needed_wide.update(value.name for value in (*graph.input, *graph.output))
        given = tensors.given_names(graph)
        # A value that only float16 nodes read changes its type and keeps its name.
        self.half_name = {name: name for name in (given & self._floats) - self._needed_wide}
        for name in plan.overflowing:
            self.half_name.pop(name, None)
        self.before: dict[int, list[onnx.NodeProto]] = {}
        self.after: dict[int, list[onnx.NodeProto]] = {}

    def rename(self, index: int, node: onnx.NodeProto) -> None:
        for slot, name in enumerate(node.input):
            if name not in self._floats or (node.op_type == "Resize" and slot == 2):
                continue
            if name not in self.half_name:
                half = self.half_name[name] = self._names.fresh(f"{name}_float16")
                self.before.setdefault(index, []).append(
                    self._cast(name, half, TensorProto.FLOAT16)
                )
            node.input[slot] = self.half_name[name]
        for slot, name in enumerate(node.output):
            if name in self._floats and name in self._needed_wide:
                half = node.output[slot] = self.half_name[name] = self._names.fresh(
                    f"{name}_float16"
                )
                self.after.setdefault(index, []).append(self._cast(half, name, TensorProto.FLOAT))
            elif name in self._floats:
                self.half_name[name] = name

    def _cast(self, source: str, result: str, to: int) -> onnx.NodeProto:
        return helper.make_node(
            "Cast", [source], [result], self._names.fresh(f"cast_{result}"), to=to
        )


def convert_to_float16(model: onnx.ModelProto, *, keep_io: bool = True) -> None:
    """Convert a model with its weights loaded, in place. Warns of weights that would overflow."""
    graph = model.graph
    _lift_constants(graph)
    model.ir_version = max(model.ir_version, 4)  # before it, every weight had to be an input
    types = tensors.element_types(model)
    plan = plan_float16(model, types)
    for name, peak in plan.overflowing.items():
        warnings.warn(
            f"{name!r} holds {peak:.6g}, which would overflow float16 (at most {FLOAT16_MAX:.0f}); "
            "it stays in float32, with the nodes that use it",
            OpgraftWarning,
            stacklevel=2,
        )

    rewriter = _Rewriter(model, types, plan, keep_io)
    chosen = {index: node for index, node in enumerate(graph.node) if plan.half[index]}
    for index, node in chosen.items():
        if node.domain == nodes.DOMAIN and TensorProto.FLOAT in map(types.get, node.input):
            set_options(node, Use(nodes.node_options(node), lambda: np.dtype(np.float16)))
        rewriter.rename(index, node)
    retyped = {name for name, half in rewriter.half_name.items() if name == half}
    weights = [weight for weight in graph.initializer if weight.name in retyped]

    converted = _convert(model, list(chosen.values()), weights)
    for old, new in zip(
        (*chosen.values(), *weights), (*converted.node, *converted.initializer), strict=True
    ):
        old.CopyFrom(new)
    body = onnx.GraphProto()
    for index, node in enumerate(graph.node):
        body.node.extend([*rewriter.before.get(index, []), node, *rewriter.after.get(index, [])])
    del graph.node[:]
    graph.node.extend(body.node)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in retyped:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
