"""Nodes that are neither ONNX's nor ours, and what implements each."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from opgraft.errors import OpgraftError
from opgraft.operators.base import nodes
from opgraft.support import plugin_libraries

PLUGIN_ATTRIBUTES = ("plugin_namespace", "plugin_version", "tensorrt_plugin_shape_input_indices")

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)

Kind = tuple[str, str]  # a domain and an operator type


def is_foreign(domain: str) -> bool:
    return domain not in (*nodes.STANDARD_DOMAINS, "ai.onnx.ml", nodes.DOMAIN)


@dataclass(frozen=True)
class Operator:
    """One type of foreign node in a model."""

    domain: str
    op_type: str
    version: int
    calls: list[onnx.NodeProto]
    has_function: bool
    is_marked: bool  # its function was exported as a standard form

    def __str__(self) -> str:
        return f"{self.domain}::{self.op_type}"

    @property
    def labels(self) -> list[str]:
        return [nodes.label(node) for node in self.calls]

    @property
    def library(self) -> Path | None:
        """The one among the current job's libraries that has its kernel."""
        return plugin_libraries.library_of(self.domain, self.op_type, self.version)

    @property
    def is_implemented(self) -> bool:
        return bool(
            self.has_function
            or plugin_libraries.is_built_in(self.domain, self.op_type, self.version)
            or self.library
        )


def _calls(model: onnx.ModelProto) -> dict[Kind, list[onnx.NodeProto]]:
    calls: dict[Kind, list[onnx.NodeProto]] = {}
    theirs = (function for function in model.functions if function.domain != nodes.DOMAIN)
    inner = (node for body in theirs for graph in nodes.graphs(body) for node in graph.node)
    for node in (*nodes.all_nodes(model), *inner):
        # Older libraries put their operators in ONNX's own domain.
        if is_foreign(node.domain) or not (node.domain or onnx.defs.has(node.op_type)):
            calls.setdefault((node.domain, node.op_type), []).append(node)
    return calls


def operators(model: onnx.ModelProto) -> list[Operator]:
    """List the types of the foreign nodes, those inside functions too."""
    imports = (*(o for f in model.functions for o in f.opset_import), *model.opset_import)
    versions = {opset.domain: opset.version for opset in imports}
    marked = {
        (function.domain, function.name): any(
            e.key == nodes.FORM_KEY for e in function.metadata_props
        )
        for function in model.functions
    }
    return [
        Operator(*kind, versions.get(kind[0], 1), found, kind in marked, marked.get(kind, False))
        for kind, found in _calls(model).items()
    ]


def own_operators(model: onnx.ModelProto) -> list[Operator]:
    """List those that have a standard form, or a kernel in one of the job's libraries."""
    if not (plugin_libraries.ort_libraries() or any(f.metadata_props for f in model.functions)):
        return []  # as for most models, whose nodes need not be looked at
    return [operator for operator in operators(model) if operator.is_marked or operator.library]


def has_standard_forms(model: onnx.ModelProto) -> bool:
    """Say whether the model has a function in whose place a kernel runs, be it ours or not."""
    return any(function.domain == nodes.DOMAIN for function in model.functions) or any(
        operator.has_function and operator.library for operator in own_operators(model)
    )


def with_standard_forms(model: onnx.ModelProto) -> set[Kind]:
    """Return the types whose nodes a rewrite must keep, because a kernel can compute them.

    Nodes in half precision are left out. A check has to round each step of their functions.
    """
    if not (found := [operator for operator in own_operators(model) if operator.has_function]):
        return set()
    halves = {
        value.name
        for graph in nodes.graphs(model.graph)
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type in _HALVES
    }
    return {
        (operator.domain, operator.op_type)
        for operator in found
        if all(halves.isdisjoint([*node.input, *node.output]) for node in operator.calls)
    }


def implementations(model: onnx.ModelProto, kernels: bool) -> dict[str, str]:
    """Say what computes each of the user's own nodes in ONNX Runtime."""
    return {
        label: f"kernel of {operator.library.name}"
        if operator.library and (kernels or not operator.has_function)
        else "standard form"
        for operator in own_operators(model)
        for label in operator.labels
    }


def unused_libraries(model: onnx.ModelProto, name: str) -> list[str]:
    """A misspelt domain would let the standard form run, and pass for the kernel."""
    found = own_operators(model)
    served = {operator.library for operator in found}
    lacking = ", ".join(str(operator) for operator in found if not operator.library)
    advice = f"; check its domain and name against {lacking}" if lacking else ""
    return [
        f"{library.name} has no kernel for any node of {name}, so it is not used{advice}"
        for library in plugin_libraries.ort_libraries()
        if library not in served
    ]


def unimplemented(model: onnx.ModelProto, further_remedy: str = "") -> OpgraftError | None:
    """Return the error for the nodes that nothing can compute in ONNX Runtime, if there are any."""
    if not (missing := [operator for operator in operators(model) if not operator.is_implemented]):
        return None
    listed = ", ".join(f"node {operator.labels[0]!r} ({operator})" for operator in missing)
    searched = " or ".join(["ONNX Runtime", *(p.name for p in plugin_libraries.ort_libraries())])
    return OpgraftError(
        f"nothing implements {listed}: there is no standard form in the model, and no kernel in "
        f"{searched}. Pass your ONNX Runtime library with --plugin or plugins=, or export the "
        f'model with standard_forms={{"{missing[0]}": function}}, or with translations= that give '
        f"standard operators{further_remedy}"
    )
