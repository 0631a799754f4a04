"""Reads what a user says of their own operators: `translations=` and `standard_forms=`."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from opgraft.errors import ArgumentError
from opgraft.exporter.custom_ops.translations import record_node
from opgraft.exporter.tracing import errors
from opgraft.operators.base import nodes
from opgraft.operators.base.torch_dispatch import Function

_NODE_NAME = re.compile(r"([\w.-]+)::([A-Za-z_]\w*)", re.ASCII)
_EXAMPLES = {
    "translations": '{torch.ops.acme.snake: "com.acme::Snake"}',
    "standard_forms": '{"com.acme::Snake": snake}',
}


@dataclass(frozen=True)
class NodeType:
    domain: str
    op_type: str

    def __str__(self) -> str:
        return f"{self.domain}::{self.op_type}"


def _node_type(name: str, argument: str) -> NodeType:
    found = _NODE_NAME.fullmatch(name)
    if not found or found[1] in (*nodes.STANDARD_DOMAINS, nodes.DOMAIN):
        raise ArgumentError(
            f"{name!r} in {argument} must be DOMAIN::TYPE with a domain of your own, as in "
            f"{argument}={_EXAMPLES[argument]}"
        )
    return NodeType(found[1], found[2])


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


def _entries(table: Any, argument: str) -> Iterator[tuple[Any, Any]]:
    if table is not None and not isinstance(table, Mapping):
        raise ArgumentError(
            f"{argument} must be a dict such as {_EXAMPLES[argument]}, got {type(table).__name__}"
        )
    yield from (table or {}).items()


def _as_node(operator: OpOverload, kind: NodeType) -> Function:
    """The operator's tensors become the node's inputs, and its other arguments attributes."""
    schema = operator._schema

    def translate(*arguments: Any, **named: Any) -> Any:
        inputs: list[Any] = []
        attributes = {}
        given = (
            dict(zip((formal.name for formal in schema.arguments), arguments, strict=False)) | named
        )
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
        return record_node(kind.domain, kind.op_type, inputs, attributes, len(schema.returns))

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
                f"the translation of {operator} fails{errors.place_of(error)} "
                f"({errors.first_line(error)}); a function there must use ONNX Script's standard "
                'operators. For a node of your own, give its name, as in "com.acme::Snake". '
                "A PyTorch function belongs in standard_forms"
            ) from error

    return translate


class OwnOperators:
    """`table` is for PyTorch's exporter, and `forms` has the plain function of each node type."""

    def __init__(self, translations: Any = None, standard_forms: Any = None) -> None:
        self.table: dict[Any, Function] = {}
        self.forms: dict[NodeType, Function] = {}
        self._node_types: dict[Any, NodeType] = {}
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

    def _translate_to(self, operator: OpOverload, kind: NodeType) -> None:
        self.table[operator], self._node_types[operator] = _as_node(operator, kind), kind

    def _nodes_meant_by(self, key: Any) -> Iterator[NodeType]:
        if isinstance(key, str):
            yield _node_type(key, "standard_forms")
            return
        for operator in _overloads(key, "standard_forms"):
            if operator not in self.table:
                self._translate_to(operator, NodeType(*operator._schema.name.split("::")))
            if operator not in self._node_types:
                raise ArgumentError(
                    f"a function translates {operator}, so its node is not known; name the node, "
                    f"as in standard_forms={_EXAMPLES['standard_forms']}"
                )
            yield self._node_types[operator]
