"""PasteMasks in ONNX: its standard form, its record, and its public node and model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opgraft.operators.base import record
from opgraft.operators.base.arrays import type_name
from opgraft.operators.base.nodes import make_model, node_proto, tensor
from opgraft.operators.base.record import FormOptions, Maker, Options, Record, Shape
from opgraft.operators.base.writer import BOOL, FLOAT, INT64, LARGEST, Branch, Value, Writer
from opgraft.operators.paste_masks.function import BINARY, DESCRIPTION, attributes


def _truncated(op: Writer, value: Value) -> Value:
    """A cast to an integer would overflow for a huge box."""
    return op.Where(value < 0.0, op.Ceil(value), op.Floor(value))


def _weights(op: Writer, inputs: Sequence[Value], whole_pixels: Value) -> tuple[Value, Value]:
    """Return how much each cell gives to each pixel: (B, N, H, h), then (B, N, w, W)."""
    masks, boxes, size = inputs
    # Both axes at once, x first.
    start, stop = (op.Gather(boxes, corner, axis=2) for corner in ([0, 1], [2, 3]))
    cells = op.Gather(op.Shape(masks), [3, 2]).to(FLOAT)
    # torchvision takes the width's ratio for both axes.
    half = (stop - start) * 0.5 * ((cells[0] + 2.0) / cells[0])
    # The clamp keeps a compiler from fusing that product into the sums, which are truncated.
    half, centre = half.clamp(-LARGEST, LARGEST), (stop + start) * 0.5
    first, last = _truncated(op, centre - half), _truncated(op, centre + half)
    border = whole_pixels.to(FLOAT)
    origin = op.Where(whole_pixels, first, start)
    side = op.Where(whole_pixels, op.Relu(last - first + 1.0), stop - start)
    step = (cells + border * 2.0) / side
    covers = (op.Abs(side) <= LARGEST) & (op.Abs(step) <= LARGEST)
    # A box that covers nothing is moved off the image.
    origin, step = op.Where(covers, origin, LARGEST), op.Where(covers, step, 1.0)

    def along(axis: int, cell_axis: int) -> Value:
        pixels = op.Range(0, size[1 - axis], 1).to(FLOAT) + 0.5
        offset, scale = (op.Gather(value, [axis], axis=2) for value in (origin, step))
        positions = ((pixels - offset) * scale).unsqueeze(cell_axis)
        centres = op.Range(0, op.Shape(masks)[3 - axis], 1).to(FLOAT) + (border + 0.5)
        return op.Relu(1.0 - op.Abs(positions - centres.unsqueeze(3 - cell_axis)))

    return along(1, cell_axis=3), along(0, cell_axis=2)


def _binary(op: Writer, down: Value, stretched: Value, threshold: Value) -> Value:
    """One mask at a time, since all of the soft ones would take four times the result's memory."""
    front, height, width = op.Shape(down, end=2), op.Shape(down)[2], op.Shape(stretched)[3]
    count = op.ReduceProd(front)
    left, right = (
        op.Reshape(value, op.Concat(count, op.Shape(value, start=2), axis=0), allowzero=1)
        for value in (down, stretched)
    )

    def plane(body: Writer, turn: Value) -> Value:
        return body.MatMul(body.Gather(left, turn), body.Gather(right, turn)) >= threshold

    planes = op.loop(count[0] * op.Min(height, 1), plane, rank=2, element_type=BOOL)
    shape = op.Concat(front, height.unsqueeze(0), width.unsqueeze(0), axis=0)
    return op.Reshape(planes, shape, allowzero=1)


_IMAGE = 64, 64  # for made-up boxes, whose maker is not told the size


class _PasteMasks(Record):
    description = DESCRIPTION
    tolerance = 2e-5
    least_scale = 1.0  # an error follows the mask's values, however little of the image they cover
    float32_inputs = ("boxes",)

    def standard_form(self, op: Writer, inputs: list[Value], options: FormOptions) -> list[Value]:
        down, across = _weights(op, inputs, options["whole_pixels"] > 0)
        stretched, threshold = op.MatMul(inputs[0].to(FLOAT), across), options["binarize_threshold"]
        if options.known.get("output_type") == BINARY:
            return [_binary(op, down, stretched, threshold)]
        if options.known:
            return [op.MatMul(down, stretched)]

        # Both branches must be cast to the node's type, and TensorRT reads no attribute inside one.
        # So both kinds are made outside, and the one that is not wanted has no rows.
        def rows_if(wanted: Value) -> Value:
            return op.Slice(down, [0], op.Shape(down, start=2, end=3) * wanted.to(INT64), [2])

        def branch(result: Value) -> Branch:
            cast = op.Cast(result, to=ir.RefAttr("to", "output_type", ir.AttributeType.INT))
            return lambda inner: inner.Identity(cast)

        is_binary = options["output_type"].equals(BINARY)
        binary = _binary(op, rows_if(is_binary), stretched, threshold)
        soft = op.MatMul(rows_if(~is_binary), stretched)
        return [op.choose(is_binary, branch(binary), branch(soft), typed=False)]

    def makers(self, options: Options, shapes: Sequence[Shape]) -> Mapping[str, Maker]:
        return {
            "masks": record.uniform(0, 1),
            "boxes": record.boxes(_IMAGE),
            "size": lambda rng, shape: np.array(_IMAGE) if shape == (2,) else None,
        }

    def shifted(self, options: Options, amount: float, computed_input: bool) -> Options | None:
        if options["output_type"] != BINARY:
            return None
        threshold = options["binarize_threshold"]
        # Resizing rounds, even where the masks themselves are exact.
        distance = max(abs(amount) * computed_input, self.tolerance) * max(1, abs(threshold))
        return options | {"binarize_threshold": threshold + float(np.sign(amount)) * distance}


RECORD = _PasteMasks()


def paste_masks_node(
    inputs: Sequence[str] = DESCRIPTION.input_names,
    outputs: Sequence[str] = DESCRIPTION.output_names,
    *,
    preset: str = "torchvision",
    binarize: float | None = None,
) -> onnx.NodeProto:
    """Return a node for a graph of your own. Then call `add_standard_forms` on the model.

    `inputs` names the masks, the boxes and the size, which is two int64 values, and `outputs` names
    the result. The options are those of `opgraft.paste_masks`.
    """
    checked = DESCRIPTION.read(attributes(preset, binarize))
    return node_proto(DESCRIPTION.op_type, inputs, outputs, checked)


def paste_masks_model(
    *, mask_dtype: Any = "float32", preset: str = "torchvision", binarize: float | None = None
) -> onnx.ModelProto:
    """Return a model of one PasteMasks, from `masks`, `boxes` and `size` to `pasted`.

    Every dimension is dynamic, and `size` may change from run to run. `mask_dtype` is float32 or
    float16. The other options are those of `opgraft.paste_masks`.
    """
    mask_type = type_name("mask_dtype", mask_dtype, DESCRIPTION.inputs[0].types)
    inputs = [
        tensor("masks", mask_type, list("BNhw")),
        tensor("boxes", "float32", ["B", "N", 4]),
        tensor("size", "int64", [2]),
    ]
    binary = attributes(preset, binarize)["output_type"] == BINARY
    pasted = tensor("pasted", "bool" if binary else "float32", list("BNHW"))
    return make_model([paste_masks_node(preset=preset, binarize=binarize)], inputs, [pasted])
