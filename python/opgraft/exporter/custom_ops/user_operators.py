"""The user's own operators in an export: their translations, standard forms and checks."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.onnx.ops._symbolic_impl import EncodedAttrs

from opgraft.errors import ArgumentError, MismatchError
from opgraft.exporter import errors
from opgraft.exporter.custom_ops.standard_forms import call_form, export_form
from opgraft.exporter.dynamic_shapes.dimensions import Sizes
from opgraft.exporter.translation import OPSET, record_node
from opgraft.onnx_model import custom_nodes
from opgraft.onnx_model.io.storage import inline_functions
from opgraft.operators.base import nodes
from opgraft.operators.base.torch_dispatch import Function
from opgraft.verification.judge import Judge, Trial

_UNCHECKED = ". Pass `verify=False` to write the file without a check"
_NODE_NAME = re.compile(r"([\w.-]+)::([A-Za-z_]\w*)", re.ASCII)
_EXAMPLES = {
    "translations": '{torch.ops.acme.snake: "com.acme::Snake"}',
    "standard_forms": '{"com.acme::Snake": snake}',
}


def _node_type(name: str, argument: str) -> str:
    found = _NODE_NAME.fullmatch(name)
    if not found or found[1] in ("ai.onnx", nodes.DOMAIN):
        raise ArgumentError(
            f"{name!r} in {argument} must be DOMAIN::TYPE with a domain of your own, as in "
            f"{argument}={_EXAMPLES[argument]}"
        )
    return name


def _overloads(key: Any, argument: str) -> list[Any]:
    """An operator goes by several objects, of which PyTorch's exporter takes one."""
    if isinstance(key, str):
        with contextlib.suppress(AttributeError):
            key = functools.reduce(getattr, re.split(r"::|\.", key), torch.ops)
    if isinstance(key, CustomOpDef):
        return [key._opoverload]
    if isinstance(key, OpOverloadPacket):
        return [getattr(key, name) for name in key.overloads()]
    if isinstance(key, OpOverload):
        return [key]
    raise ArgumentError(
        f"{getattr(key, '__name__', key)!r} in {argument} is not a PyTorch operator; register it "
        f"with torch.library.custom_op, and write {argument}={_EXAMPLES[argument]}"
    )


def _entries(table: Any, argument: str) -> Iterable[tuple[Any, Any]]:
    if table is not None and not isinstance(table, Mapping):
        raise ArgumentError(
            f"{argument} must be a dict such as {_EXAMPLES[argument]}, got {type(table).__name__}"
        )
    return (table or {}).items()


def _as_node(operator: OpOverload, kind: str) -> Function:
    """The operator's tensors become the node's inputs, and its other arguments attributes."""
    schema, (domain, op_type) = operator._schema, kind.split("::")
    names = [formal.name for formal in schema.arguments]

    def translate(*arguments: Any, **named: Any) -> Any:
        inputs, attributes = list[Any](), {}
        given = dict(zip(names, arguments, strict=False)) | named
        for formal in schema.arguments:
            value: Any = given.get(formal.name, formal.default_value)
            is_list = isinstance(value, list | tuple)
            items = list(value) if is_list else [value]
            if "Tensor" in str(formal.type):
                inputs += items
            elif any(isinstance(item, ir.Value) for item in items):
                raise ArgumentError(
                    f"the argument {formal.name!r} of {schema.name} varies with the inputs, so it "
                    f"cannot be an attribute of {kind}; pass it as a tensor"
                )
            elif items and value is not None:
                # A kernel asks for an attribute by its type, so 2 must not stand for 2.0.
                typed = [float(i) for i in items] if "float" in str(formal.type) else items
                attributes[formal.name] = typed if is_list else typed[0]
        return record_node(domain, op_type, inputs, attributes, len(schema.returns))

    if any(str(result.type) != "Tensor" for result in schema.returns):
        raise ArgumentError(
            f"{schema.name} must return a tensor or a tuple of them to become the node {kind}; "
            "give a function as its translation"
        )
    return translate


def _explaining(operator: OpOverload, translation: Function) -> Function:
    def translate(*arguments: Any, **named: Any) -> Any:
        try:
            return translation(*arguments, **named)
        except Exception as error:
            raise ArgumentError(
                f"the translation of {operator} fails{errors.summary(error)}; a function there "
                "must use ONNX Script's standard operators. For a node of your own, give its name, "
                'as in "com.acme::Snake". A PyTorch function belongs in standard_forms'
            ) from error

    return translate


def implemented(model: ir.Model) -> ir.Model:
    """Return the model, if ONNX Runtime has something to run for each of its nodes."""
    if error := custom_nodes.unimplemented(model, _UNCHECKED):
        raise error
    return model


class UserOperators:
    """`table` is for PyTorch's exporter, and `forms` has the plain function of each node type.

    `notes` collects warnings for the user.
    """

    def __init__(self, translations: Any = None, standard_forms: Any = None) -> None:
        self.table: dict[Any, Function] = {}
        self.forms: dict[str, Function] = {}
        self.notes: set[str] = set()
        self._node_types: dict[Any, str] = {}
        self._functions: dict[tuple[str, ...], ir.Function] = {}
        self._zeroed: list[str] = []  # the symbolic nodes that were called and have no form
        for key, value in _entries(translations, "translations"):
            for operator in _overloads(key, "translations"):
                if isinstance(value, str):
                    self._translate_to(operator, _node_type(value, "translations"))
                elif callable(value):
                    self.table[operator] = _explaining(operator, value)
                else:
                    raise ArgumentError(
                        f'the translation of {operator} must be a name such as "com.acme::Snake" '
                        f"or an ONNX Script function, got {type(value).__name__}"
                    )
        for key, form in _entries(standard_forms, "standard_forms"):
            if not callable(form):
                raise ArgumentError(
                    f"the standard form of {key} must be a function, got {type(form).__name__}"
                )
            self.forms |= dict.fromkeys(self._nodes_meant_by(key), form)

    def _translate_to(self, operator: OpOverload, kind: str) -> None:
        self.table[operator], self._node_types[operator] = _as_node(operator, kind), kind

    def _nodes_meant_by(self, key: Any) -> Iterator[str]:
        if isinstance(key, str):
            yield _node_type(key, "standard_forms")
            return
        for operator in _overloads(key, "standard_forms"):
            if operator not in self.table:
                self._translate_to(operator, operator._schema.name)
            if operator not in self._node_types:
                raise ArgumentError(
                    f"a function translates {operator}, so its node is not known; name the node, "
                    f"as in standard_forms={_EXAMPLES['standard_forms']}"
                )
            yield self._node_types[operator]

    def symbolic(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compute `torch.onnx.ops.symbolic`, for which PyTorch returns zeros, with its form."""
        if getattr(function, "namespace", None) == "onnx_symbolic":
            if (kind := f"{kwargs['domain']}::{args[1]}") in self.forms:
                encoded = EncodedAttrs(**{k: v for k, v in kwargs.items() if k.startswith("attr_")})
                return call_form(self.forms[kind], args[0], encoded.to_dict())
            self._zeroed.append(kind)
        return function(*args, **kwargs)

    def add_standard_forms(self, model: ir.Model, sizes: Sizes) -> None:
        opset = model.opset_imports.setdefault("", OPSET)
        calls: dict[str, list[tuple[ir.Node, ir.Function]]] = {}
        others = set()
        for node in model.graph.all_nodes():
            if (kind := f"{node.domain}::{node.op_type}") in self.forms:
                calls.setdefault(kind, []).append((node, self._function(kind, node, sizes, opset)))
            elif custom_nodes.is_foreign(node.domain):
                others.add(kind)
        if unused := [kind for kind in self.forms if kind not in calls]:
            instead = f"; it has {', '.join(sorted(others))}" if others else ""
            self.notes.add(
                f"the model has no {unused[0]} node, so that standard form is unused{instead}"
            )
        for kind, found in calls.items():
            if nodes.attach(model, found) > 1:
                self.notes.add(
                    f"the standard form of {kind} takes other steps for different nodes, so the "
                    "file has several functions of that name. TensorRT's parser would use one for "
                    "all; build with `opgraft build`, or give each kind of node its own name"
                )

    def _function(self, kind: str, node: ir.Node, sizes: Sizes, opset: int) -> ir.Function:
        inputs = (f"{value and (value.dtype, value.shape)}" for value in node.inputs)
        attributes = (str(ir.to_proto(attribute)) for attribute in node.attributes.values())
        if (key := (kind, *inputs, *attributes)) not in self._functions:
            self._functions[key] = export_form(self.forms[kind], node, sizes, self.table, opset)
        return self._functions[key]

    def check(
        self, model: ir.Model, trials: Sequence[Trial], make_judge: Callable[[ir.Model], Judge]
    ) -> None:
        """Say which of a form and a kernel is at fault. The export's own check runs only one."""
        own = custom_nodes.own_operators(implemented(model))
        if self._zeroed and make_judge(model).fault(trials[0]):
            raise ArgumentError(
                "torch.onnx.ops.symbolic returns zeros, so the module has no results for "
                f"{self._zeroed[0]} to compare with; give it a standard form, or call it "
                f"only if torch.onnx.is_in_onnx_export() and compute the result otherwise"
                f"{_UNCHECKED}"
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
                if fault := judge.fault(trial):
                    raise MismatchError(
                        f"with {suspect}, the exported model differs from the module "
                        f"({trial.label}), so it was not written:\n  {fault}\nMake it compute what "
                        "the operator does, in the same types, or raise `tolerance`"
                    )
