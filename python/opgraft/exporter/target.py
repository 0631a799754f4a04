"""What an export is to produce: its opset, and the user's own nodes with their standard forms."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx import helper
from torch import Tensor, nn
from torch.export import ExportedProgram

from opgraft.errors import ArgumentError
from opgraft.exporter.custom_ops import translations as translation
from opgraft.exporter.custom_ops.functions import export_form
from opgraft.exporter.custom_ops.user_operators import NodeType, OwnOperators
from opgraft.exporter.tracing import errors
from opgraft.onnx_model.analysis import custom_nodes
from opgraft.onnx_model.passes import rewrites
from opgraft.operators.base import nodes, opsets, standard_forms, upgrading

_OLDEST_IN_TORCH = 18  # below which its exporter may keep 18 and say nothing


def _read_opset(opset: Any) -> int | None:
    if opset is None:
        return None
    if not (hasattr(opset, "__index__") and opsets.OLDEST <= opset <= opsets.NEWEST):
        raise ArgumentError(
            f"opset must be a whole number from {opsets.OLDEST} to {opsets.NEWEST}, got {opset!r}"
        )
    return operator.index(opset)


def _at_opset(model: ir.Model, opset: int) -> ir.Model:
    if (reached := model.opset_imports.get("", opset)) < opset:
        upgrading.upgrade(proto := ir.to_proto(model), opset)
        model, reached = ir.from_proto(proto), opset
    opsets.lower(model.graph, reached, opset)
    # A runtime that needs an old opset refuses a new IR version too.
    model.ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    return model


def _fits(model: ir.Model) -> bool:
    """PyTorch's exporter writes newer operators, types and modes into any opset."""
    opset = translation.OPSET
    for node in model.graph.all_nodes():
        is_newer = node.domain in nodes.STANDARD_DOMAINS and (node.version or 0) > opset
        if is_newer or (node.op_type == "Pad" and node.attributes.get_string("mode") == "wrap"):
            return False
    try:
        opsets.lower(model.graph, opset, opset)
    except ArgumentError:
        return False
    return True


class Target:
    """`notes` are for the user."""

    def __init__(
        self, opset: int | None = None, translations: Any = None, standard_forms: Any = None
    ) -> None:
        self.opset, self.own = _read_opset(opset), OwnOperators(translations, standard_forms)
        self.notes: list[str] = []
        self._forms: dict[tuple[str, ...], onnx.FunctionProto] = {}

    def check_precision(self, precision: str) -> None:
        if precision == "bf16" and self.opset and self.opset < translation.BFLOAT16_OPSET:
            raise opsets.too_old("a model in bfloat16", self.opset, translation.BFLOAT16_OPSET)

    def to_onnx(
        self,
        module: nn.Module,
        tensors: Sequence[Tensor],
        dynamic_shapes: Any,
        program: ExportedProgram | None = None,
        opset: int | None = None,
    ) -> tuple[ir.Model, ExportedProgram | None]:
        """Run PyTorch's own exporter, with all its ways to trace, or on a finished trace."""
        wanted = opset or self.opset or translation.usual_opset(module, tensors)
        try:
            exported = torch.onnx.export(
                program or module,
                tuple(tensors),
                dynamo=True,
                dynamic_shapes=dynamic_shapes,
                opset_version=max(wanted, _OLDEST_IN_TORCH),
                custom_translation_table=translation.translations() | self.own.table,
                verbose=False,
            )
        except Exception as error:
            # PyTorch stops at a node of a later opset without naming it. `finish` will.
            later = re.search(r"less than node version: (\d+)", errors.first_line(error))
            if not later or int(later[1]) <= wanted:
                raise
            return self.to_onnx(module, tensors, dynamic_shapes, program, int(later[1]))
        assert exported is not None
        if not (opset or self.opset) and wanted == translation.OPSET and not _fits(exported.model):
            program = exported.exported_program
            return self.to_onnx(module, tensors, None, program, translation.LATER_OPSET)
        return exported.model, exported.exported_program

    def finish(self, model: ir.Model, sizes: Mapping[str, int]) -> onnx.ModelProto:
        """Return the model at the opset, with the functions of all nodes that have a form."""
        if self.opset:
            model = _at_opset(model, self.opset)
            ours = (node for node in model.graph.all_nodes() if node.domain == nodes.DOMAIN)
            if self.opset < standard_forms.MIN_OPSET and (node := next(ours, None)):
                what = f"the standard form of {opsets.describe(node)}"
                raise opsets.too_old(what, self.opset, standard_forms.MIN_OPSET)
        self.add_own_forms(model, sizes)
        return standard_forms.add_standard_forms(ir.to_proto(model))

    def add_own_forms(self, model: ir.Model, sizes: Mapping[str, int]) -> None:
        opset = model.opset_imports.setdefault("", self.opset or translation.OPSET)
        calls: dict[NodeType, list[tuple[ir.Node, onnx.FunctionProto]]] = {}
        others = set()
        for node in model.graph.all_nodes():
            if (kind := NodeType(node.domain, node.op_type)) in self.own.forms:
                calls.setdefault(kind, []).append((node, self._form(kind, node, sizes, opset)))
            elif custom_nodes.is_foreign(node.domain):
                others.add(str(kind))
        if unused := [str(kind) for kind in self.own.forms if kind not in calls]:
            instead = f"; it has {', '.join(sorted(others))}" if others else ""
            self._note(
                f"the model has no {unused[0]} node, so that standard form is unused{instead}"
            )
        for kind, found in calls.items():
            if standard_forms.attach(model, found) > 1:
                self._note(
                    f"the standard form of {kind} takes other steps for different nodes, so the "
                    "file has several functions of that name. TensorRT's parser would use one for "
                    "all; build with `opgraft build`, or give each kind of node its own name"
                )

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _form(
        self, kind: NodeType, node: ir.Node, sizes: Mapping[str, int], opset: int
    ) -> onnx.FunctionProto:
        def export(
            module: nn.Module, tensors: Sequence[Tensor], shapes: Any
        ) -> tuple[ir.Model, ExportedProgram | None]:
            body, program = self.to_onnx(module, tensors, shapes, opset=opset)
            rewrites.inline_standard_forms(proto := ir.to_proto(body))
            return _at_opset(ir.from_proto(proto), opset), program

        inputs = (f"{value and (value.dtype, value.shape)}" for value in node.inputs)
        attributes = (str(ir.to_proto(attribute)) for attribute in node.attributes.values())
        if (key := (str(kind), *inputs, *attributes)) not in self._forms:
            self._forms[key] = export_form(self.own.forms[kind], node, sizes, export)
        return self._forms[key]
