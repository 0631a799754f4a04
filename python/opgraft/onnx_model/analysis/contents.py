"""What a model is made of: its operators, its weights and its nodes. No weight is read."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.io import serde
from opgraft.operators.base import nodes

# PyTorch's own exporter lists the enclosing modules, and then the operation.
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def _from_name(name: str) -> str:
    """PyTorch's older exporter names a node like /layer1/layer1.0/conv1/Conv."""
    scopes = name.split("/")[1:-1] if name.startswith("/") else []
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))


def module_of(node: ir.Node) -> str | None:
    """Return a path such as layer1.0.conv1, or None where the file does not tell."""
    notes = node.metadata_props
    scopes: list[str] = re.findall(r"'([^']*)'", notes.get(_SCOPES_KEY, ""))
    module = notes.get(nodes.MODULE_KEY) or "".join(scopes[-2:-1]) or _from_name(node.name or "")
    weight = node.inputs[1] if len(node.inputs) > 1 else None
    if module and weight and node.op_type in ("Conv", "ConvTranspose"):
        # With a batch norm folded into it, a convolution is left with that one's module.
        owner, _, role = editing.name(weight).rpartition(".")
        if role == "weight" and owner.rpartition(".")[0] == module.rpartition(".")[0]:
            return owner
    return module or None


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def operator_counts(model: ir.Model) -> dict[str, int]:
    """Count the nodes of each type, those in branches and loops too, the commonest first."""
    counts = collections.Counter(map(operator_name, model.graph.all_nodes()))
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def opsets(model: ir.Model) -> dict[str, int]:
    return {domain or "ai.onnx": version for domain, version in model.opset_imports.items()}


def _totals(weights: Sequence[ir.TensorProtocol]) -> dict[str, int]:
    return {
        "tensors": len(weights),
        "elements": sum(weight.size for weight in weights),
        "bytes": sum(w.nbytes for w in weights if w.dtype != ir.DataType.UNDEFINED),
    }


def weight_totals(model: ir.Model) -> dict[str, Any]:
    """Add up the weights and other constants, in all and by type, the largest type first."""
    found = [t for t in map(editing.constant, editing.all_values(model)) if t is not None]
    by_type = {}
    for dtype in sorted({weight.dtype for weight in found}):
        name = tensors.type_name(tensors.dtype_of(dtype))
        by_type[name] = _totals([weight for weight in found if weight.dtype == dtype])
    largest_first = sorted(by_type.items(), key=lambda item: -item[1]["bytes"])
    return _totals(found) | {"types": dict(largest_first)}


def list_nodes(model: ir.Model) -> list[dict[str, Any]]:
    """Describe every node, with the shapes that the file declares or that ONNX can infer."""
    try:
        inferred = serde.inferred_types(model, data_prop=True)
    except OpgraftError:  # an invalid graph is the one that most needs looking at
        inferred = {}

    def described(value: ir.Value) -> dict[str, Any]:
        if known := inferred.get(value):
            value = ir.Value(name=value.name, type=known.type, shape=known.shape)
        spec = tensors.spec_of(value)
        # ONNX's inference names every extent that it cannot work out.
        shape = spec.shape and [None if str(e).startswith("unk__") else e for e in spec.shape]
        return {"name": value.name, "dtype": spec.type_text, "shape": shape}

    def listed(graph: ir.Graph, inside: str | None) -> Iterator[dict[str, Any]]:
        for node in graph:
            yield {
                "name": nodes.label(node),
                "op_type": operator_name(node),
                "module": module_of(node),
                "inside": inside,
                "inputs": [described(value) for value in editing.inputs(node)],
                "outputs": [described(value) for value in editing.outputs(node)],
            }
            for name, body in editing.subgraphs(node):
                yield from listed(body, f"{nodes.label(node)}.{name}")

    return list(listed(model.graph, None))
