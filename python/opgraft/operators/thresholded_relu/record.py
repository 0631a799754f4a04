"""ThresholdedRelu in ONNX: its standard form, its record, and its public node and model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opgraft import _native
from opgraft.operators.base.arrays import TYPE_CODES, type_name
from opgraft.operators.base.nodes import ANY_RANK, make_model, node_proto, tensor
from opgraft.operators.base.record import FormOptions, Options, Record, Use
from opgraft.operators.base.writer import Value, Writer
from opgraft.operators.thresholded_relu.function import DESCRIPTION, FLOAT_TYPES, relu_options
from opgraft.support.numbers import whole_number

_NUMBERS = ("threshold", "value")


def relu_attributes(dtype: Any, threshold: float, value: float) -> dict[str, Any]:
    """Return the attributes that give exactly these two numbers for an input of `dtype`."""
    code = TYPE_CODES[type_name("dtype", dtype, FLOAT_TYPES)]
    # Rounded here because ONNX Runtime's CPU provider may run a float16 node in float32.
    exact = [_native.round_to_type(number, code) for number in relu_options(threshold, value)]
    single = [_native.round_to_type(number, TYPE_CODES["float32"]) for number in exact]
    attributes: dict[str, Any] = {"threshold": single[0], "value": single[1]}
    if not np.array_equal(single, exact, equal_nan=True):
        attributes["float64_options"] = ir.tensor(np.array(exact))
    return attributes


class _ThresholdedRelu(Record):
    description = DESCRIPTION
    tolerance = 0.0
    replaces = "ThresholdedRelu"

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        (x,) = inputs
        if use := options.use:
            with np.errstate(over="ignore"):
                rounded = np.array([use.options[name] for name in _NUMBERS], use.float_type())
            threshold, value = (op.value(np.array(number)) for number in rounded)
        else:
            # float64_options holds both numbers or is empty, so the first two are the ones to use.
            parts = [options["float64_options"], *(options[n].unsqueeze(0) for n in _NUMBERS)]
            numbers = op.Concat(*(op.CastLike(part, x) for part in parts), axis=0)
            threshold, value = numbers[0], numbers[1]
        return [op.Where(x > threshold, x, value)]

    def options(self, attributes: Mapping[str, Any]) -> Options:
        full = DESCRIPTION.read(attributes)
        numbers = full["float64_options"] or [full[name] for name in _NUMBERS]
        return dict(zip(_NUMBERS, numbers, strict=True))

    def attributes(self, use: Use) -> dict[str, Any]:
        return relu_attributes(use.float_type(), **use.options)

    def magnitudes(self, options: Options) -> Sequence[float]:
        return list(options.values())

    def shifted(self, options: Options, amount: float, computed_input: bool) -> Options | None:
        if not computed_input:
            return None
        threshold = options["threshold"]
        shift = amount * max(1, abs(threshold)) if np.isfinite(threshold) else 0
        return options | {"threshold": threshold + shift}

    def adopt(self, attributes: Mapping[str, Any]) -> Options:
        return {"threshold": attributes.get("alpha", [1.0])[0], "value": 0.0}


RECORD = _ThresholdedRelu()


def thresholded_relu_node(
    x: str = "x",
    y: str = "y",
    *,
    dtype: Any = "float32",
    threshold: float = 1.0,
    value: float = 0.0,
) -> onnx.NodeProto:
    """Return a node for a graph of your own. Then call `add_standard_forms` on the model.

    `x` and `y` name its input and output, and `dtype` is their type. The options are those of
    `opgraft.thresholded_relu`.
    """
    return node_proto(DESCRIPTION.op_type, [x], [y], relu_attributes(dtype, threshold, value))


def thresholded_relu_model(
    *, dtype: Any = "float32", threshold: float = 1.0, value: float = 0.0, rank: int | None = None
) -> onnx.ModelProto:
    """Return a model of one ThresholdedRelu, from `x` to `y`, with every dimension dynamic.

    With no `rank` it takes any, and `opgraft.build` reads the rank from `shapes`. Give one for a
    session of your own, where ONNX Runtime would otherwise log a warning about y's shape.
    `dtype` is the type of both. The options are those of `opgraft.thresholded_relu`.
    """
    name = type_name("dtype", dtype, FLOAT_TYPES)
    node = thresholded_relu_node(dtype=name, threshold=threshold, value=value)
    shape = [] if rank is None else [f"d{axis}" for axis in range(whole_number("rank", rank))]
    x, y = tensor("x", name, shape), tensor("y", name, shape)
    if rank is None:
        x.doc_string = y.doc_string = ANY_RANK
    return make_model([node], [x], [y])
