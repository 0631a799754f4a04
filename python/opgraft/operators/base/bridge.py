"""Lets callers that still hold protobuf use the functions that now take onnx-ir. Temporary."""

import functools
import importlib
from typing import Any, TypeVar

import onnx
import onnx_ir as ir

F = TypeVar("F")


def _serde() -> Any:
    return importlib.import_module("opgraft.onnx_model.io.serde")


def _converted(item: Any) -> Any:
    if isinstance(item, onnx.ModelProto):
        return _serde().from_proto(item)
    if isinstance(item, onnx.NodeProto):
        return ir.serde.deserialize_node(item)
    return item


def reads(function: F) -> F:
    @functools.wraps(function)  # type: ignore[arg-type]
    def call(*arguments: Any, **options: Any) -> Any:
        return function(*map(_converted, arguments), **options)  # type: ignore[operator]

    return call  # type: ignore[return-value]


def edits(function: F) -> F:
    @functools.wraps(function)  # type: ignore[arg-type]
    def call(given: Any, *arguments: Any, **options: Any) -> Any:
        item = _converted(given)
        result = function(item, *arguments, **options)  # type: ignore[operator]
        if item is not given:
            is_model = isinstance(item, ir.Model)
            given.CopyFrom(_serde().to_proto(item) if is_model else ir.to_proto(item))
        return result

    return call  # type: ignore[return-value]
