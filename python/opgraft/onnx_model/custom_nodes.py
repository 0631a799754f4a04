"""Nodes that are neither ONNX's nor ours, and what implements each."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.operators.base import nodes
from opgraft.support import libraries

PLUGIN_ATTRIBUTES = ("plugin_namespace", "plugin_version", "tensorrt_plugin_shape_input_indices")

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

Kind = tuple[str, str]  # a domain and an operator type


def is_foreign(domain: str) -> bool:
    return domain not in ("", "ai.onnx", "ai.onnx.ml", nodes.DOMAIN)


@dataclass(frozen=True)
class Operator:
    """One type of foreign node in a model."""

    domain: str
    op_type: str
    version: int
    calls: list[ir.Node]
    has_function: bool
    is_marked: bool  # its function was exported as a standard form

    def __str__(self) -> str:
        return f"{self.domain}::{self.op_type}"

    @property
    def labels(self) -> list[str]:
        return [nodes.label(node) for node in self.calls]

    def runs_with(self, library: Path | None) -> bool:
        return libraries.has_kernel(library, self.domain, self.op_type, self.version)

    @property
    def library(self) -> Path | None:
        """The one among the current job's libraries that has its kernel."""
        if not libraries.ort_libraries() or self.runs_with(None):
            return None
        return next(filter(self.runs_with, libraries.ort_libraries()), None)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the nodes of the graph and of other people's functions, with their subgraphs."""
    theirs = [f.graph for f in model.functions.values() if f.domain != nodes.DOMAIN]
    return (node for body in (model.graph, *theirs) for node in body.all_nodes())


def operators(model: ir.Model) -> list[Operator]:
    """List the types of the foreign nodes, those inside functions too."""
    versions: dict[str, int] = {}
    marked: dict[Kind, bool] = {}
    for function in model.functions.values():
        versions |= function.opset_imports
        marked[function.domain, function.name] = nodes.FORM_KEY in function.metadata_props
    versions |= model.opset_imports
    calls: dict[Kind, list[ir.Node]] = {}
    for node in all_nodes(model):
        # Older libraries put their operators in ONNX's own domain.
        if is_foreign(node.domain) or not (node.domain or onnx.defs.has(node.op_type)):
            calls.setdefault((node.domain, node.op_type), []).append(node)
    return [
        Operator(*kind, versions.get(kind[0], 1), found, kind in marked, marked.get(kind, False))
        for kind, found in calls.items()
    ]


def own_operators(model: ir.Model) -> list[Operator]:
    """List the user's operators: those with a standard form, or a kernel in a given library."""
    has_marks = any(function.metadata_props for function in model.functions.values())
    if not (libraries.ort_libraries() or has_marks):
        return []  # as for most models, whose nodes need not be looked at
    return [operator for operator in operators(model) if operator.is_marked or operator.library]


def has_standard_forms(model: ir.Model) -> bool:
    """Say whether the model has a function in whose place a kernel runs, be it ours or not."""
    return any(domain == nodes.DOMAIN for domain, _, _ in model.functions) or any(
        operator.has_function and operator.library for operator in own_operators(model)
    )


def with_standard_forms(model: ir.Model) -> set[Kind]:
    """Return the types whose nodes a rewrite must keep, because a kernel can compute them.

    Nodes in half precision are left out. A check has to round each step of their functions.
    """

    def is_half(node: ir.Node) -> bool:
        return any(value and value.dtype in HALVES for value in (*node.inputs, *node.outputs))

    return {
        (operator.domain, operator.op_type)
        for operator in own_operators(model)
        if operator.has_function and not any(map(is_half, operator.calls))
    }


def implementations(model: ir.Model, kernels: bool) -> dict[str, str]:
    """Say what computes each of the user's own nodes in ONNX Runtime."""
    return {
        label: f"kernel of {operator.library.name}"
        if operator.library and (kernels or not operator.has_function)
        else "standard form"
        for operator in own_operators(model)
        for label in operator.labels
    }


def unused_libraries(model: ir.Model, name: str) -> list[str]:
    """A misspelt domain would let the standard form run, and pass for the kernel."""
    found = own_operators(model)
    served = {operator.library for operator in found}
    lacking = ", ".join(str(operator) for operator in found if not operator.library)
    advice = f"; check its domain and name against {lacking}" if lacking else ""
    return [
        f"{library.name} has no kernel for any node of {name}, so it is not used{advice}"
        for library in libraries.ort_libraries()
        if library not in served
    ]


def unimplemented(model: ir.Model, further_remedy: str = "") -> OpgraftError | None:
    """Return the error for the nodes that nothing can compute in ONNX Runtime, if there are any."""
    lacking_forms = (operator for operator in operators(model) if not operator.has_function)
    if not (missing := [o for o in lacking_forms if not (o.runs_with(None) or o.library)]):
        return None
    listed = ", ".join(f"node {operator.labels[0]!r} ({operator})" for operator in missing)
    searched = " or ".join(["ONNX Runtime", *(p.name for p in libraries.ort_libraries())])
    return OpgraftError(
        f"nothing implements {listed}: there is no standard form in the model, and no kernel in "
        f"{searched}. Pass your ONNX Runtime library as `plugins`, or export the "
        f'model with standard_forms={{"{missing[0]}": function}}, or with `translations` that give '
        f"standard operators{further_remedy}"
    )
