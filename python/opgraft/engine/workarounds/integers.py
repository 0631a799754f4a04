"""Replaces the integer types that TensorRT's layers lack by wider ones that hold every value."""

from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.io import external_data

_Type = ir.DataType

# uint8 is a type of an engine's inputs and outputs only, and they cast only to and from floats.
WIDER: dict[int, ir.DataType] = {
    _Type.UINT8: _Type.FLOAT16,
    _Type.INT16: _Type.INT32,
    _Type.UINT16: _Type.INT32,
    _Type.UINT32: _Type.INT64,
}
# These only move, pick or compare values.
_SELECTING = frozenset(
    """ArgMax ArgMin Clip Concat DepthToSpace Equal Expand Flatten Gather GatherElements GatherND
    Greater GreaterOrEqual Identity Less LessOrEqual Max MaxPool Min Pad ReduceMax ReduceMin Reshape
    ReverseSequence Shape Size Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze
    Where""".split()  # noqa: SIM905
)
_SCATTERING = ("ScatterElements", "ScatterND")
_BRANCHING = ("If", "Loop", "Scan")
_ARITHMETIC = ("Abs", "Add", "Div", "Mod", "Mul", "Neg", "Sub")


def occur_in(model: ir.Model) -> bool:
    found: set[object] = {value.dtype for value in model.graph.inputs}
    found |= {tensor.dtype for tensor in external_data.stored_tensors(model)}
    found |= {node.attributes.get_int("to") for node in model.graph.all_nodes() if not node.domain}
    return not found.isdisjoint(WIDER)


def _only_selects(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        cropped = "crop" in node.attributes.get_string("coordinate_transformation_mode", "")
        return node.attributes.get_string("mode", "nearest") == "nearest" and not cropped
    if node.op_type in _SCATTERING:
        return node.attributes.get_string("reduction", "none") == "none"
    return node.op_type in _SELECTING or node.op_type in _BRANCHING


class WidenIntegers(ir.passes.InPlacePass):
    """Needs every value's type, and leaves unused nodes behind."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__()
        self._editor = editing.Editor(model)
        # By name, which a value's replacement takes over.
        self._types = {value.name: value.dtype for value in editing.all_values(model)}
        self._wide: dict[ir.Value, ir.Value] = {}

    def _name(self, after: ir.Node | ir.Value) -> str:
        return self._editor.fresh(f"{after.name}_wide")

    def _add(self, before: ir.Node, op_type: str, *inputs: ir.Value, **options: Any) -> ir.Value:
        node = ir.node(op_type, inputs, options, name=self._name(before))
        node.outputs[0].name = node.name
        before.prepend(node)
        return node.outputs[0]

    def _type(self, value: ir.Value | None) -> ir.DataType | None:
        """Return the value's type in the model as given, if it is a narrow one."""
        dtype = None if value is None else self._types.get(value.name)
        return dtype if dtype in WIDER else None

    def _widened(self, value: ir.Value | None, reader: ir.Node) -> ir.Value | None:
        if value is None or (dtype := self._type(value)) is None:
            return value
        if value in self._wide:
            return self._wide[value]
        if (constant := ir.convenience.get_const_tensor(value)) is not None:
            array = constant.numpy().astype(WIDER[dtype].numpy())
            return self._add(reader, "Constant", value=ir.tensor(array))
        return self._add(reader, "Cast", value, to=WIDER[dtype])

    def _wrapped(self, before: ir.Node, whole: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Overflow an int64 as `dtype` does, and return it in the wider type."""
        span = self._add(before, "Constant", value=ir.tensor(np.array(1 << dtype.bitwidth)))
        if dtype.is_signed():
            half = self._add(before, "Constant", value=ir.tensor(np.array(1 << dtype.bitwidth - 1)))
            shifted = self._add(before, "Mod", self._add(before, "Add", whole, half), span)
            whole = self._add(before, "Sub", shifted, half)
        else:
            whole = self._add(before, "Mod", whole, span)
        return self._add(before, "Cast", whole, to=WIDER[dtype])

    def _replace(self, node: ir.Node, results: list[ir.Value]) -> None:
        """A narrow result is cast back under its own name, for readers that need it so."""
        for old, new in zip(node.outputs, results, strict=True):
            wide, dtype = new, self._type(old)
            if dtype is _Type.UINT8:
                new = self._add(node, "Cast", wide, to=dtype)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            if dtype is not None:
                self._wide[new] = wide
                new.type = ir.TensorType(dtype if new is not wide else WIDER[dtype])
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        assert node.graph is not None
        node.graph.remove(node, safe=True)

    def _cast(self, node: ir.Node, source: ir.Value) -> None:
        result, given = self._type(node.outputs[0]), self._type(node.inputs[0])
        to = result or self._types.get(node.outputs[0].name)
        if result is None:
            if to:
                self._replace(node, [self._add(node, "Cast", source, to=to)])
        elif result == given:
            self._replace(node, [self._add(node, "Cast", source, to=WIDER[result])])
        else:
            whole = self._add(node, "Cast", source, to=_Type.INT64)
            self._replace(node, [self._wrapped(node, whole, result)])

    def _widen(self, node: ir.Node) -> None:
        result = self._type(node.outputs[0])
        if node.op_type in ("Cast", "CastLike"):
            given = node.inputs[0]
            legal = given is not None and given.is_graph_input() and given.graph is node.graph
            if not (legal and node.attributes.get_int("to") in (_Type.FLOAT, _Type.FLOAT16)):
                source = self._widened(given, node)
                assert source is not None
                self._cast(node, source)
        elif node.op_type in _ARITHMETIC and result:
            widened = filter(None, [self._widened(value, node) for value in node.inputs])
            whole = [self._add(node, "Cast", value, to=_Type.INT64) for value in widened]
            options = {name: attribute.value for name, attribute in node.attributes.items()}
            computed = self._add(node, node.op_type, *whole, **options)
            self._replace(node, [self._wrapped(node, computed, result)])
        elif node.op_type == "ConstantOfShape" and result:
            fill = node.attributes["value"].as_tensor().numpy().astype(WIDER[result].numpy())
            inputs = filter(None, node.inputs)
            self._replace(node, [self._add(node, node.op_type, *inputs, value=ir.tensor(fill))])
        elif _only_selects(node):
            self._copy(node)
        else:
            # TensorRT will refuse it, rather than compute it with another overflow.
            for slot, value in enumerate(node.inputs):
                if value is not None and self._wide.get(value) is value:
                    node.replace_input_with(
                        slot, self._add(node, "Cast", value, to=self._type(value))
                    )

    def _copy(self, node: ir.Node) -> None:
        inputs = [self._widened(value, node) for value in node.inputs]
        count = len(node.outputs)
        copy = ir.node(
            node.op_type, inputs, dict(node.attributes), num_outputs=count, name=node.name
        )
        for output in copy.outputs:
            output.name = self._name(node)
        node.prepend(copy)
        self._replace(node, list(copy.outputs))

    def _widen_graph(self, graph: ir.Graph, is_body: bool) -> None:
        body = list(graph)
        for value in graph.inputs:
            if (dtype := self._type(value)) and (is_body or dtype is not _Type.UINT8):
                value.type, self._wide[value] = ir.TensorType(WIDER[dtype]), value
            elif dtype and body:
                self._wide[value] = self._add(body[0], "Cast", value, to=WIDER[dtype])
        for node in body:
            if node.op_type in _BRANCHING and not node.domain:
                for attribute in node.attributes.values():
                    if attribute.type is ir.AttributeType.GRAPH:
                        self._widen_graph(attribute.as_graph(), is_body=True)
            if not node.domain and any(map(self._type, (*node.inputs, *node.outputs))):
                self._widen(node)
        for slot, value in enumerate(graph.outputs if is_body else ()):
            if (dtype := self._type(value)) and self._wide.get(value) is not value:
                graph.append(end := ir.node("Identity", [value], name=self._name(value)))
                end.replace_input_with(0, self._widened(value, end))
                result = graph.outputs[slot] = end.outputs[0]
                result.name, result.type = end.name, ir.TensorType(WIDER[dtype])

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self._widen_graph(model.graph, is_body=False)
        return ir.passes.PassResult(model, modified=True)
