"""Exports a plain PyTorch function as the local function of a user's node."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor, nn
from torch.export import ExportedProgram

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.exporter import errors, translation
from opgraft.exporter.dynamic_shapes.dimensions import Sizes
from opgraft.exporter.dynamic_shapes.guards import LARGEST_SIZE
from opgraft.onnx_model import custom_nodes
from opgraft.onnx_model.passes import rewrites
from opgraft.onnx_model.passes.opset import weights_to_constants
from opgraft.operators.base.torch_dispatch import Function

_SOME_SIZE = 24  # for an axis whose size depends on the data


def attribute_value(attribute: ir.Attr) -> Any:
    is_tensor = attribute.type == ir.AttributeType.TENSOR
    return torch.tensor(attribute.value.numpy()) if is_tensor else attribute.value


def call_form(form: Function, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Attributes go to the parameters of their names, and the inputs to the others in order."""
    parameters = inspect.signature(getattr(form, "forward", form)).parameters.values()
    rest, positional = list(inputs), []
    named = {n: value for n, value in attributes.items() if n not in custom_nodes.PLUGIN_ATTRIBUTES}
    for parameter in parameters:
        is_named = parameter.name in named
        if parameter.kind > parameter.POSITIONAL_OR_KEYWORD or not (is_named or rest):
            break
        positional.append(named.pop(parameter.name) if is_named else rest.pop(0))
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        named = {p.name: named[p.name] for p in parameters if p.name in named}
    return form(*positional, *rest, **named)


class _Call(nn.Module):
    """Takes the node's inputs, and then the attributes named in `traced`, as tensors."""

    def __init__(self, form: Function, node: ir.Node, traced: Sequence[str]) -> None:
        super().__init__()
        self.form, self.training = form, False
        self._given, self._traced = [value is not None for value in node.inputs], traced
        self._attributes = {name: attribute_value(a) for name, a in node.attributes.items()}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        rest = iter(tensors)
        inputs = [next(rest) if given else None for given in self._given]
        attributes = self._attributes | dict(zip(self._traced, rest, strict=True))
        result = call_form(self.form, inputs, attributes)
        return tuple(result) if isinstance(result, list | tuple) else (result,)


def _example(value: ir.Value, sizes: Sizes) -> Tensor:
    def size_of(axis: int | ir.SymbolicDim) -> int:
        if isinstance(axis, int):
            return axis
        size: Any = sizes.get(axis.value or "", _SOME_SIZE)
        with contextlib.suppress(ValueError):  # a name need not be an expression
            size = axis.evaluate(dict.fromkeys(axis.free_symbols(), size) | dict(sizes))
        # At size 1, an axis would be taken for one that broadcasts.
        return max(size, 2) if isinstance(size, int) else _SOME_SIZE

    if value.dtype is None or value.shape is None:
        raise ArgumentError(
            f"the type or the rank of its input {value.name!r} is not known; declare both"
        )
    return torch.empty([size_of(axis) for axis in value.shape], dtype=to_torch_dtype(value.dtype))


def _largest(formal: ir.Value, axis: int, program: ExportedProgram | None) -> int | None:
    """Return the size above which the trace is wrong. A check at small sizes would miss that."""
    size = formal.shape[axis] if formal.shape else None
    bounds = {str(s): r.upper for s, r in program.range_constraints.items()} if program else {}
    largest = size if isinstance(size, int) else bounds.get(str(size), LARGEST_SIZE)
    return int(largest) if largest < LARGEST_SIZE else None


def _trace(
    form: Function, node: ir.Node, sizes: Sizes, table: Mapping[Any, Function], opset: int
) -> tuple[ir.Model, list[str]]:
    """Return the most general body that can be had, and the attributes that are its last inputs."""
    given = [value for value in node.inputs if value is not None]
    examples = [_example(value, sizes) for value in given]
    varying = [[a for a, n in enumerate(v.shape or ()) if not isinstance(n, int)] for v in given]

    def attempt(traced: list[str], axes: Sequence[Sequence[int]]) -> tuple[ir.Model, list[str]]:
        inputs = [*examples, *(torch.tensor(node.attributes[name].value) for name in traced)]
        shapes = [dict.fromkeys(free, torch.export.Dim.AUTO) for free in axes] + [{}] * len(traced)
        call = _Call(form, node, traced)
        body, program = translation.to_onnx(call, inputs, (tuple(shapes),), table, opset)
        for value, formal, free in zip(given, body.graph.inputs, varying, strict=False):
            for axis in free:
                if (largest := _largest(formal, axis, program)) is not None:
                    raise ArgumentError(
                        f"it holds only up to the size {largest} of axis {axis} of {value.name!r}, "
                        "which is dynamic; rewrite the Python code that depends on that size"
                    )
        rewrites.inline_standard_forms(body)
        return translation.at_opset(body, opset), traced

    floats = [name for name, a in node.attributes.items() if a.type == ir.AttributeType.FLOAT]
    every_axis = [range(example.ndim) for example in examples]
    for traced in (floats, []) if floats else ([],):
        with contextlib.suppress(Exception):
            return attempt(traced, every_axis)
    return attempt([], varying)


def _check(body: ir.Model, node: ir.Node) -> None:
    if odd := [n for n in body.graph.all_nodes() if n.domain]:
        raise ArgumentError(
            f"it uses {odd[0].domain}::{odd[0].op_type}; write it with PyTorch's own operators"
        )
    if len(body.graph.outputs) != len(node.outputs):
        raise ArgumentError(
            f"it returns {len(body.graph.outputs)} tensors, and the node has {len(node.outputs)} "
            "outputs; return one for each"
        )
    for result, output in zip(body.graph.outputs, node.outputs, strict=True):
        if result.dtype and output.dtype and result.dtype != output.dtype:
            raise ArgumentError(
                f"it returns {result.dtype.numpy().name} where the node gives "
                f"{output.dtype.numpy().name}; cast the result"
            )


def _as_function(body: ir.Model, node: ir.Node, traced: Sequence[str]) -> ir.Function:
    # TensorRT's parser confuses a function's tensors with the graph's when they share a name.
    prefix, graph = f"opgraft_form_{node.domain}_{node.op_type}_", body.graph
    translation.clear_metadata(body)
    weights_to_constants(graph)
    formals = list(graph.inputs)
    for name in reversed(traced):
        reference = ir.RefAttr("value_float", name, ir.AttributeType.FLOAT)
        graph.insert_before(graph[0], ir.Node("", "Constant", [], [reference]))
        formals.pop().replace_all_uses_with(graph[0].outputs[0])
    inner = [value for subgraph in graph.subgraphs() for value in subgraph.inputs]
    for number, step in enumerate(graph.all_nodes()):
        step.name = f"{prefix}{step.op_type}_{number}"
        inner += step.outputs
    for number, value in enumerate(inner):
        value.name = value.name and f"{prefix}{number}"
    # An optional input that the node leaves out still has its place.
    used = iter(formals)
    graph.inputs.clear()
    for slot, given in enumerate(node.inputs):
        formal = ir.Value() if given is None else next(used)
        formal.name = f"{prefix}input_{slot}"
        graph.inputs.append(formal)
    outer = [*graph.inputs, *(value for step in graph for value in step.outputs)]
    for value in outer:
        value.type = None  # since nodes with other types may share the function
    for value in (*outer, *inner):
        value.shape = None
    for domain in [domain for domain in graph.opset_imports if domain]:
        del graph.opset_imports[domain]
    return ir.Function(node.domain, node.op_type, graph=graph, attributes=[])


def export_form(
    form: Function, node: ir.Node, sizes: Sizes, table: Mapping[Any, Function], opset: int
) -> ir.Function:
    """Return the form as this node calls it. `sizes` has those of the named dimensions."""
    what = f"the standard form of {node.domain}::{node.op_type}"
    try:
        body, traced = _trace(form, node, sizes, table, opset)
        _check(body, node)
    except OpgraftError as error:
        raise type(error)(f"{what} cannot be exported: {error}") from error
    except Exception as error:
        raise OpgraftError(
            f"{what} cannot be exported{errors.summary(error)}; it "
            f"must be plain PyTorch code that takes the node's {len(node.inputs)} input(s) in "
            f"order, and by name its attributes ({', '.join(node.attributes) or 'it has none'})"
        ) from error
    return _as_function(body, node, traced)
