"""What the check of an export needs when the model has nodes of the user's own."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.onnx.ops._symbolic_impl import EncodedAttrs

from opgraft.errors import ArgumentError, MismatchError
from opgraft.exporter.custom_ops.functions import call_form
from opgraft.exporter.custom_ops.user_operators import NodeType
from opgraft.exporter.module.example import Example
from opgraft.exporter.module.reference import Reference
from opgraft.exporter.module.state import Snapshot
from opgraft.exporter.tracing.isolation import Mode
from opgraft.onnx_model.analysis import custom_nodes
from opgraft.onnx_model.io.loading import inline_functions
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.torch_dispatch import Function
from opgraft.verification.trials import Judge, Trial

_UNCHECKED = ". verify=False or --no-verify writes the file unchecked"


class SymbolicNodes(Mode):
    """Computes `torch.onnx.ops.symbolic`, for which PyTorch returns zeros, with its standard form.

    `zeroed` has the types of node that were called and have no form.
    """

    def __init__(self, forms: Mapping[NodeType, Function]) -> None:
        super().__init__()
        self._forms = forms
        self.zeroed: list[NodeType] = []

    def reference(self, example: Example, state: Snapshot) -> Reference:
        plain = Reference(example, state)
        if not any(step.startswith("_symbolic") for step in plain.example_steps):
            return plain

        def call(tensors: Sequence[Tensor]) -> dict[str, Array]:
            with contextlib.nullcontext() if torch.onnx.is_in_onnx_export() else self:
                return example.call(tensors)

        computing = copy.copy(example)
        computing.call = call  # type: ignore[method-assign]
        return Reference(computing, state)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "namespace", None) != "onnx_symbolic":
            return function(*args, **kwargs)
        if (kind := NodeType(kwargs["domain"], args[1])) not in self._forms:
            self.zeroed.append(kind)
            return function(*args, **kwargs)
        encoded = EncodedAttrs(**{k: v for k, v in kwargs.items() if k.startswith("attr_")})
        attributes = {
            name: value
            for name, value in encoded.to_dict().items()
            if name not in custom_nodes.PLUGIN_ATTRIBUTES
        }
        return call_form(self._forms[kind], args[0], attributes)


def implemented(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model, if ONNX Runtime has something to run for each of its nodes."""
    if error := custom_nodes.unimplemented(model, _UNCHECKED):
        raise error
    return model


def check_own_nodes(
    model: onnx.ModelProto,
    trials: Sequence[Trial],
    symbolic: SymbolicNodes,
    make_judge: Callable[[onnx.ModelProto], Judge | None],
) -> None:
    """Say which of a form and a kernel is at fault. The export's own check runs only one."""
    own = custom_nodes.own_operators(implemented(model))
    if symbolic.zeroed and (judge := make_judge(model)) and judge.fault(trials[0]):
        raise ArgumentError(
            f"torch.onnx.ops.symbolic returns zeros, so the module has no results for "
            f"{symbolic.zeroed[0]} to compare with; give it a standard form, or call it only if "
            f"torch.onnx.is_in_onnx_export() and compute the result otherwise{_UNCHECKED}"
        )
    suspects = {}
    kernels = [f"{op} in {op.library.name}" for op in own if op.library]
    if forms := [str(op) for op in own if op.is_marked]:
        unaided = inline_functions(model) if kernels else model
        suspects[f"the standard form of {' and '.join(forms)}"] = unaided
    if kernels:
        suspects[f"the kernel of {' and '.join(kernels)}"] = model
    for suspect, running in suspects.items():
        judge = make_judge(running)
        for trial in trials:
            if judge and (fault := judge.fault(trial)):
                raise MismatchError(
                    f"with {suspect}, the exported model differs from the module ({trial.label}), "
                    f"so it was not written:\n  {fault}\nMake it compute what the operator does, "
                    "in the same types, or raise --tolerance"
                )
