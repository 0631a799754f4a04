"""What makes a graph faster on a CPU. `load` and `convert(target="cpu")` apply the same passes."""

import functools
import itertools
import math
import os

import numpy as np
import onnx_ir as ir

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.onnx_model import editing
from opgraft.onnx_model.passes import opset, real_rows, rewrites
from opgraft.operators import yolo_head
from opgraft.operators.base import nodes
from opgraft.operators.base.record import Options
from opgraft.operators.base.writer import Writer

SWITCH = "OPGRAFT_WINOGRAD"
# The operators that the passes insert, and what `Model.implementations` calls their kernels.
KERNELS = {
    "WinogradConv": "Winograd convolution",
    "GemmConv": "GEMM convolution",
    "FastTopK": "vectorised TopK",
    "YoloDetections": "fused YOLO decoding and NMS",
}

# With fewer, transforming the pixels costs more than the products save.
_WINOGRAD_LEAST_CHANNELS = 64
# The transformed filters take four times the weights' memory: 600 MB at this size.
_WINOGRAD_MOST_CHANNELS = 2048
# ONNX Runtime has a kernel of its own for the few channels of an image.
_GEMM_LEAST_CHANNELS = 16
_GEMM_MOST_PADDING = 3
# On a smaller map, most of the time goes into reading the weights.
_LEAST_PIXELS = 400
# With fewer, there is little time to save. A size that can vary counts as 1.
_TOP_K_LEAST_VALUES = 100_000
_TOP_K_MOST_AXES = 8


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
    shape = editing.inferred_shape(conv.outputs[0]) or conv.outputs[0].shape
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


def _replace_conv(conv: ir.Node, op_type: str, editor: editing.Editor, graph: ir.Graph) -> None:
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


def _use_fast_convolutions(model: ir.Model) -> bool:
    """WinogradConv saves three quarters of a 3×3 layer's products.

    ONNX Runtime's own kernels want another layout, so GemmConv takes the layers in between, and no
    tensor has to be reordered.
    """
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
        _replace_conv(conv, op_type, editor, model.graph)
    model.opset_imports[nodes.DOMAIN] = nodes.VERSION
    return True


def _fixed_k(node: ir.Node) -> int | None:
    """Return the count of a TopK that takes a fixed number of the largest values."""
    if not _is(node, "TopK") or node.attributes.get_int("largest") == 0:
        return None
    is_whole = len(node.inputs) == len(editing.outputs(node)) == 2
    k = editing.constant(node.inputs[1]) if is_whole else None
    return int(k.numpy().item()) if k is not None and k.size == 1 else None


def _use_fast_top_k(model: ir.Model) -> bool:
    found = {node: count for node in model.graph if (count := _fixed_k(node))}
    if any(editing.known_shape(node.inputs[0]) is None for node in found):
        editing.infer_types(model)
    changed = False
    for node, count in found.items():
        scores, shape = editing.inputs(node)[0], editing.known_shape(node.inputs[0]) or ()
        is_large = math.prod(n for n in shape if isinstance(n, int)) >= _TOP_K_LEAST_VALUES
        if not is_large or scores.dtype != ir.DataType.FLOAT or len(shape) > _TOP_K_MOST_AXES:
            continue
        axis = range(len(shape))[node.attributes.get_int("axis", -1)]
        node.domain, node.op_type, node.version = nodes.DOMAIN, "FastTopK", None
        node.resize_inputs(1)
        nodes.set_attributes(node, {"k": count, "axis": axis})
        model.opset_imports[nodes.DOMAIN], changed = nodes.VERSION, True
    if changed:
        editing.remove_unused(model)
    return changed


def _is_like(
    wanted: ir.Value | None, found: ir.Value | None, pairs: dict[ir.Value, ir.Value]
) -> bool:
    """Whether the same nodes compute both. `pairs` collects what each wanted value stands for."""
    if wanted is None or found is None:
        return wanted is found
    if pairs.get(wanted) is found:
        return True
    if wanted.is_graph_input():
        return pairs.setdefault(wanted, found) is found
    if (constant := editing.constant(wanted)) is not None:
        held = None if found.is_graph_input() else editing.constant(found)
        return held is not None and held.dtype == constant.dtype and np.array_equal(held, constant)
    pairs[wanted] = found
    one, other = wanted.producer(), found.producer()
    if one is None or other is None:
        return False
    return (
        (one.domain, one.op_type, wanted.index()) == (other.domain, other.op_type, found.index())
        and nodes.attribute_values(one) == nodes.attribute_values(other)
        and len(one.inputs) == len(other.inputs)
        and all(_is_like(*pair, pairs) for pair in zip(one.inputs, other.inputs, strict=True))
    )


def _inputs_of_steps(model: ir.Model, options: Options) -> list[ir.Value] | None:
    """Return the kernel's inputs if exactly these steps compute the model's outputs."""
    op, description, pairs = Writer(""), yolo_head.RECORD.description, dict[ir.Value, ir.Value]()
    inputs = [op.input(name) for name in description.input_names]
    results = yolo_head.around_fixed_nms(options, op, *inputs)
    steps = op.finish(results, description.output_names, model.opset_imports[""])
    if all(_is_like(*pair, pairs) for pair in zip(steps.outputs, model.graph.outputs, strict=True)):
        return [pairs[value] for value in steps.inputs]
    return None


def _fuse_yolo_head(model: ir.Model) -> bool:
    """Give the sixty small nodes after a YOLO head to one kernel."""
    outputs = list(model.graph.outputs)
    nms = outputs[3].producer() if len(outputs) == 4 else None
    if not nms or (nms.domain, nms.op_type) != (nodes.DOMAIN, "FixedNms"):
        return False
    for axis, first_class in itertools.product((1, 2), (4, 5)):
        options = nodes.node_options(nms) | {"axis": axis, "first_class": first_class}
        if options["max_outputs"] > 0 and (inputs := _inputs_of_steps(model, options)):
            results = [ir.Value(name=value.name) for value in outputs]
            model.graph.append(nodes.make_node("YoloDetections", inputs, results, None, options))
            for old, new in zip(outputs, results, strict=True):
                new.type = old.type
                editing.take_over_output(old, new)
            editing.remove_unused(model)
            return True
    return False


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
    changed = real_rows.skip_masked_rows(model)
    if _wants_our_convolutions():
        changed |= _use_fast_convolutions(model)
    else:
        changed |= _inline(model, "WinogradConv", "GemmConv")
    changed |= _fuse_yolo_head(model)
    changed |= _use_fast_top_k(model)
    if changed and with_forms:
        opset.add_missing_forms(model)
    return changed


def undo_cpu_passes(model: ir.Model) -> bool:
    """Make a file that was written for a CPU fit for a GPU again, in place."""
    heads = [node for node in nodes.custom_nodes(model) if node.op_type == "YoloDetections"]
    for node in heads:
        steps = functools.partial(yolo_head.around_fixed_nms, nodes.node_options(node))
        editing.replace_node(editing.Editor(model), node, steps)
    if heads:
        opset.add_standard_forms(model)
    return bool(heads) | real_rows.restore_masked_rows(model) | _inline(model, *KERNELS)
