"""Valid calls of each operator, which the tests run on every backend and the benchmarks time."""

import importlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opgraft.operators import FOLDERS
from opgraft.operators.base import calling
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.nodes import make_model, node_proto, tensor
from opgraft.operators.base.record import Options, Record, Shape, Use


@dataclass(frozen=True)
class Example:
    """A size input is given by its values, and the others by shape and type."""

    attributes: Options
    inputs: Sequence[tuple[Shape, str] | list[int]]

    def make_inputs(self, record: Record) -> list[Array]:
        rng, given = np.random.default_rng(0), record.description.completed(self.inputs)
        shapes = [(len(item),) if isinstance(item, list) else item[0] for item in given]
        makers = record.makers(record.options(self.attributes), shapes)

        def make(name: str, item: tuple[Shape, str] | list[int]) -> Array:
            if isinstance(item, list):
                return np.array(item, np.int64)
            values = makers[name](rng, item[0]) if name in makers else rng.normal(0, 2, item[0])
            return np.asarray(values).astype(item[1])

        return list(map(make, record.description.input_names, given))


def reference_of(record: Record) -> ModuleType:
    """Return the module with the operator's `EXAMPLES`, its `TYPICAL` call and `of_node`."""
    op_type = record.description.op_type
    folder = FOLDERS.get(op_type) or re.sub(r"\B(?=[A-Z])", "_", op_type).lower()
    return importlib.import_module(f"tests.operators.{folder}.reference")


def example_model(
    record: Record, attributes: Mapping[str, Any], inputs: Sequence[Array]
) -> onnx.ModelProto:
    """Return a model of one node, for inputs of these types and ranks."""
    description = record.description
    planned, _ = description.node(attributes).plan(calling.layouts(inputs), False)
    use = Use(record.options(attributes), lambda: inputs[description.typed_by or 0].dtype)
    names = description.input_names, description.output_names
    return make_model(
        [node_proto(description.op_type, *names, record.attributes(use))],
        [
            tensor(rule.name, array.dtype.name, array.shape if rule.sizes else [None] * array.ndim)
            for rule, array in zip(description.inputs, inputs, strict=True)
        ],
        [
            helper.make_tensor_value_info(name, code, [None] * len(shape))
            for name, (code, shape) in zip(description.output_names, planned, strict=True)
        ],
    )
