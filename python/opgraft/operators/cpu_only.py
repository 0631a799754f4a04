"""The records of the operators that stand in for ONNX's own on a CPU.

They have no CUDA kernel, no plugin and no NumPy or PyTorch function.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opgraft.operators import yolo_head
from opgraft.operators.base.record import (
    Description,
    FormOptions,
    Maker,
    Options,
    Record,
    Shape,
)
from opgraft.operators.base.writer import Value, Writer


def _optional_relu(op: Writer, sums: Value, options: FormOptions) -> Value:
    """A runtime resolves the If as it loads the model, and can then fuse the Relu."""
    if options.known:
        return op.Relu(sums) if options.known["relu"] else sums
    branches = (lambda inner: inner.Relu(sums)), (lambda inner: inner.Identity(sums))
    return op.choose(options["relu"] > 0, *branches, typed=False)


class _Convolution(Record):
    """What the two convolutions share."""

    cpu_only = True
    tolerance = 5e-5

    def makers(self, options: Options, shapes: Sequence[Shape]) -> Mapping[str, Maker]:
        # These keep the outputs as large as the inputs.
        return {"weights": lambda rng, shape: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)}


class _WinogradConv(_Convolution):
    """A 3×3 Conv with stride 1 and pads 1, and then Relu if asked."""

    description = Description("WinogradConv")

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        return [_optional_relu(op, op.Conv(*inputs, pads=[1, 1, 1, 1]), options)]


class _GemmConv(_Convolution):
    """`Conv(x, weights, bias) + addend`, and then Relu if asked."""

    description = Description("GemmConv")

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        window = {
            name: options.known.get(name, ir.RefAttr(name, name, ir.AttributeType.INTS))
            for name in ("strides", "pads")
        }
        sums, addend = op.Conv(*inputs[:3], **window), inputs[3]
        if not (options.known and _is_nothing(addend.raw)):
            sums = sums + addend
        return [_optional_relu(op, sums, options)]


def _is_nothing(addend: ir.Value) -> bool:
    """Whether it is the single zero that a node without an addition holds."""
    held = None if addend.is_graph_input() else addend.const_value
    return held is not None and held.size == 1 and not held.numpy().any()


class _FastTopK(Record):
    description = Description("FastTopK")
    cpu_only, tolerance = True, 0.0

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        k = [options.known["k"]] if options.known else options["k"].unsqueeze(0)
        axis = options.known.get("axis", ir.RefAttr("axis", "axis", ir.AttributeType.INT))
        return op.several(2, "TopK", inputs[0], k, axis=axis)


RECORDS = _WinogradConv(), _GemmConv(), _FastTopK(), yolo_head.RECORD
