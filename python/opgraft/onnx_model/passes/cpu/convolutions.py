"""Gives convolutions to our CPU kernels where they are faster.

WinogradConv saves three quarters of a 3×3 layer's products. ONNX Runtime's own kernels want another
layout, so GemmConv takes the layers in between, and no tensor has to be reordered.
"""

import math

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.operators.base import nodes

# With fewer, transforming the pixels costs more than the products save.
_WINOGRAD_LEAST_CHANNELS = 64
# The transformed filters take four times the weights' memory: 600 MB at this size.
_WINOGRAD_MOST_CHANNELS = 2048
# ONNX Runtime has a kernel of its own for the few channels of an image.
_GEMM_LEAST_CHANNELS = 16
_GEMM_MOST_PADDING = 3
# On a smaller map, most of the time goes into reading the weights.
_LEAST_PIXELS = 400


def _is(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and not node.domain and node.op_type in op_types


def _window(conv: ir.Node) -> dict[str, list[int]]:
    given = {"strides": [1, 1], "pads": [0, 0, 0, 0]} | nodes.attribute_values(conv)
    return {name: given[name] for name in ("strides", "pads")}


def _weight_shape(conv: ir.Node) -> tuple[int, ...]:
    """Return (K, C, h, w) for a plain float32 convolution with fixed weights, or else nothing."""
    if len(conv.inputs) not in (2, 3) or len(conv.outputs) != 1 or not all(conv.inputs[:2]):
        return ()
    weights, given = editing.inputs(conv)[1], nodes.attribute_values(conv)
    held = weights.const_value if editing.is_weight(weights) else None
    if held is None or held.dtype != ir.DataType.FLOAT or held.shape.rank() != 4:
        return ()
    shape = tuple(held.shape.numpy())
    plain = {"group": [1], "dilations": [1, 1], "auto_pad": "NOTSET", "kernel_shape": [*shape[2:]]}
    return shape if all(given.get(name, value) == value for name, value in plain.items()) else ()


def _output_size(conv: ir.Node, model: ir.Model) -> tuple[float, float]:
    """Return the images and their pixels. The user's batch may be 1. Other unknowns are large."""
    result = conv.outputs[0]
    shape = editing.inferred_shape(result) or result.shape
    if shape is None or len(shape) != 4:
        return math.inf, math.inf
    images, _, height, width = (n if isinstance(n, int) else math.inf for n in shape)
    batches = [value.shape[0] for value in model.graph.inputs if value.shape]
    if isinstance(shape[0], ir.SymbolicDim) and shape[0].value and shape[0] in batches:
        images = 1
    return images, height * width


def _suits_winograd(conv: ir.Node) -> bool:
    shape = _weight_shape(conv)
    return (
        shape[2:] == (3, 3)
        and all(_WINOGRAD_LEAST_CHANNELS <= n <= _WINOGRAD_MOST_CHANNELS for n in shape[:2])
        and _window(conv) == {"strides": [1, 1], "pads": [1, 1, 1, 1]}
    )


def _suits_gemm(conv: ir.Node) -> bool:
    shape, window, reader = _weight_shape(conv), _window(conv), editing.only_reader(conv.outputs[0])
    # ONNX Runtime folds such a scale or shift into the weights of its own Conv.
    operands = reader.inputs if reader and _is(reader, "BatchNormalization", "Mul", "Add") else ()
    is_folded = any(editing.constant(value) is not None for value in operands)
    return (
        bool(shape)
        and shape[1] >= _GEMM_LEAST_CHANNELS
        and (window["strides"] == [2, 2] or (window["strides"] == [1, 1] and shape[2:] == (1, 1)))
        and len(window["pads"]) == 4
        and all(0 <= pad <= _GEMM_MOST_PADDING for pad in window["pads"])
        and not is_folded
    )


def _addend(add: ir.Node | None, sums: ir.Value) -> ir.Value | None:
    """Return what this node adds to `sums`, if it is an Add of another image."""
    if add is None or not _is(add, "Add"):
        return None
    other = next((value for value in editing.inputs(add) if value is not sums), None)
    return other if other and len(editing.inferred_shape(other) or ()) == 4 else None


def _replace(conv: ir.Node, op_type: str, editor: editing.Editor, graph: ir.Graph) -> None:
    """The new node also takes in the Add and the Relu after it, if nothing else reads between."""

    def zeros(wish: str, *shape: int) -> ir.Value:
        weight = ir.val(editor.fresh(wish), const_value=ir.Tensor(np.zeros(shape, np.float32)))
        graph.register_initializer(weight)
        return weight

    inputs, replaced, options = editing.inputs(conv), [conv], {}
    if len(inputs) == 2:
        inputs.append(zeros("no_bias", _weight_shape(conv)[0]))
    if op_type == "GemmConv":
        options, reader = _window(conv), editing.only_reader(conv.outputs[0])
        addend = _addend(reader, conv.outputs[0])
        inputs.append(addend or zeros("no_addend", 1, 1, 1, 1))
        if reader and addend:
            replaced.append(reader)
    relu = editing.only_reader(replaced[-1].outputs[0])
    if relu and _is(relu, "Relu"):
        replaced.append(relu)
    attributes = {**options, "relu": int(replaced[-1] is relu)}
    old = replaced[-1].outputs[0]
    new = ir.Value(name=old.name, type=ir.TensorType(ir.DataType.FLOAT))
    new.meta.update(old.meta)
    node = nodes.make_node(op_type, inputs, [new], nodes.label(conv), attributes)
    node.metadata_props.update(conv.metadata_props)
    ir.convenience.replace_nodes_and_values(graph, replaced[-1], replaced, [node], [old], [new])


def use_fast_convolutions(model: ir.Model) -> bool:
    convs = [node for node in model.graph if _is(node, "Conv")]
    if not any(map(_suits_winograd, convs)):
        return False
    editing.infer_types(model)
    chosen = {
        conv: "WinogradConv"
        for conv in convs
        if _suits_winograd(conv) and math.prod(_output_size(conv, model)) >= _LEAST_PIXELS
    }
    if not chosen:
        return False
    # A grouped layer is fast only in ONNX Runtime's layout, so its neighbours must stay there too.
    if all(conv.attributes.get_int("group", 1) == 1 for conv in convs):
        large = (conv for conv in convs if _output_size(conv, model)[1] >= _LEAST_PIXELS)
        chosen |= dict.fromkeys(filter(_suits_gemm, large), "GemmConv")
    editor = editing.Editor(model)
    for conv, op_type in chosen.items():
        _replace(conv, op_type, editor, model.graph)
    model.opset_imports[nodes.DOMAIN] = nodes.VERSION
    return True
