"""What a model is made of: its operators, its weights and its nodes. No weight is read."""

import collections
import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import AttributeProto, TensorProto, helper

from opgraft.onnx_model import tensors
from opgraft.onnx_model.editing import MODULE_KEY
from opgraft.operators.base import nodes

# PyTorch's own exporter lists the enclosing modules, and then the operation.
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def _from_name(name: str) -> str:
    """PyTorch's older exporter names a node like /layer1/layer1.0/conv1/Conv."""
    scopes = name.split("/")[1:-1] if name.startswith("/") else []
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))


def module_of(node: onnx.NodeProto) -> str | None:
    """Return a path such as layer1.0.conv1, or None where the file does not tell."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    scopes: list[str] = re.findall(r"'([^']*)'", notes.get(_SCOPES_KEY, ""))
    module = notes.get(MODULE_KEY) or "".join(scopes[-2:-1]) or _from_name(node.name)
    if module and node.op_type in ("Conv", "ConvTranspose") and len(node.input) > 1:
        # With a batch norm folded into it, a convolution is left with that one's module.
        owner, _, role = node.input[1].rpartition(".")
        if role == "weight" and owner.rpartition(".")[0] == module.rpartition(".")[0]:
            return owner
    return module or None


_Weight = tuple[int, int, int]  # its type, its elements and its bytes


def operator_name(node: onnx.NodeProto) -> str:
    standard = node.domain in nodes.STANDARD_DOMAINS
    return node.op_type if standard else f"{node.domain}::{node.op_type}"


def operator_counts(model: onnx.ModelProto) -> dict[str, int]:
    """Count the nodes of each type, those in branches and loops too, the commonest first."""
    counts = collections.Counter(map(operator_name, nodes.all_nodes(model)))
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {opset.domain or "ai.onnx": opset.version for opset in model.opset_import}


def _type_name(code: int) -> str:
    if code == TensorProto.STRING:
        return "string"
    known = code in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(code).name if known else "unknown"


def _dense(tensor: onnx.TensorProto) -> _Weight:
    code, count = tensor.data_type, math.prod(tensor.dims)
    if _type_name(code) in ("string", "unknown"):
        return code, count, sum(map(len, tensor.string_data))
    return code, count, math.ceil(count * ir.DataType(code).bitwidth / 8)


def _sparse(tensor: onnx.SparseTensorProto) -> _Weight:
    code, count, size = _dense(tensor.values)
    return code, count, size + _dense(tensor.indices)[2]


def _weights(graph: onnx.GraphProto) -> Iterator[_Weight]:
    yield from map(_dense, graph.initializer)
    yield from map(_sparse, graph.sparse_initializer)
    # Some exporters keep every weight in a Constant node.
    for held in (a for node in graph.node if node.op_type == "Constant" for a in node.attribute):
        if held.type == AttributeProto.TENSOR:
            yield _dense(held.t)
        elif held.type == AttributeProto.SPARSE_TENSOR:
            yield _sparse(held.sparse_tensor)
        elif held.type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            count = len(held.floats) or int(held.type == AttributeProto.FLOAT)
            yield TensorProto.FLOAT, count, 4 * count
        elif held.type in (AttributeProto.INT, AttributeProto.INTS):
            count = len(held.ints) or int(held.type == AttributeProto.INT)
            yield TensorProto.INT64, count, 8 * count


def weight_totals(model: onnx.ModelProto) -> dict[str, Any]:
    """Add up the weights and other constants, in all and by type, the largest type first."""

    def total(weights: Sequence[_Weight]) -> dict[str, int]:
        _, counts, sizes = zip(*weights, strict=True) if weights else ((), (), ())
        return {"tensors": len(weights), "elements": sum(counts), "bytes": sum(sizes)}

    found = [weight for graph in nodes.graphs(model.graph) for weight in _weights(graph)]
    by_type = {
        _type_name(code): total([weight for weight in found if weight[0] == code])
        for code in sorted({weight[0] for weight in found})
    }
    return total(found) | {"types": dict(sorted(by_type.items(), key=lambda t: -t[1]["bytes"]))}


def _specs(graph: onnx.GraphProto) -> dict[str, tensors.TensorSpec]:
    held = [(w.name, w.data_type, w.dims) for w in graph.initializer]
    held += [(w.values.name, w.values.data_type, w.dims) for w in graph.sparse_initializer]
    values = [helper.make_tensor_value_info(*weight) for weight in held]
    values += [*graph.value_info, *graph.output, *graph.input]
    listing = onnx.ModelProto(graph=onnx.GraphProto(output=values))
    return {spec.name: spec for spec in tensors.output_specs(listing)}


def _listed(
    graph: onnx.GraphProto, outer: dict[str, tensors.TensorSpec], inside: str | None
) -> Iterator[dict[str, Any]]:
    known = outer | _specs(graph)

    def described(name: str) -> dict[str, Any]:
        spec = known.get(name) or tensors.TensorSpec(name, tensors.UNKNOWN, None)
        # ONNX's inference names every extent that it cannot work out.
        shape = spec.shape and [None if str(e).startswith("unk__") else e for e in spec.shape]
        return {"name": name, "dtype": spec.type_text, "shape": shape}

    for node in graph.node:
        yield {
            "name": nodes.label(node),
            "op_type": operator_name(node),
            "module": module_of(node),
            "inside": inside,
            "inputs": [described(name) for name in node.input if name],
            "outputs": [described(name) for name in node.output if name],
        }
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _listed(body, known, f"{nodes.label(node)}.{attribute.name}")


def list_nodes(model: onnx.ModelProto) -> list[dict[str, Any]]:
    """Describe every node, with the shapes that the file declares or that ONNX can infer."""
    outline = tensors.outline(model)
    for value in tensors.any_rank_values(outline):
        value.type.tensor_type.ClearField("shape")
    # A graph that ONNX calls invalid is the one that most needs looking at.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        outline = onnx.shape_inference.infer_shapes(outline, data_prop=True)
    return list(_listed(outline.graph, {}, None))
