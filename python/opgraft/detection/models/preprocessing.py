"""Resizes and pads images as a model's GeneralizedRCNNTransform does, to the pixel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor
from torch.nn import functional

from opgraft.detection.models.boxes import constant, corners
from opgraft.errors import ArgumentError
from opgraft.exporter.dynamic_shapes.guards import abbreviated
from opgraft.operators.base.torch_dispatch import EXPORTS, Emit
from opgraft.operators.base.writer import FLOAT, INT64, Operand, Value, Writer

# The exact size in ONNX needs products that fit 64 bits. No image this long fits a model's memory.
LONGEST_SIDE = 2**18


def export_as(operator: Any, write: Callable[..., Sequence[Value]]) -> None:
    """Export a custom operator on images as the nodes of `write(op, images, *arguments)`."""

    def export(_: Emit, images: Any, *arguments: Any) -> Any:
        op = Writer(f"resize_{images.name}/")
        results = write(op, op.value(images), *arguments)
        onnxscript.evaluator.default().nodes.extend(op.take(results))  # type: ignore[attr-defined]
        outputs = tuple(result.raw for result in results)
        return outputs if len(outputs) > 1 else outputs[0]

    EXPORTS[operator] = export


def _power_above(number: Value) -> Value:
    """Return the least power of two that is greater than the number.

    TensorRT computes a tensor of more than 64 sizes on the GPU, and waits for it in every run.
    """
    powers = 1 << np.arange(44)
    return ((number >= powers).to(INT64) * powers).sum(0) + 1


def truncated(op: Writer, side: Value, target: Value, source: Value) -> Value:
    """Return `int(side * (target / source))` as float64 gives it, using only int64.

    TensorRT computes double in float32, which is a pixel off for one size in twenty. The result is
    the integer quotient, unless that is exact and the ratio was rounded down by enough.
    """
    quotient = side * target / source
    # The ratio lies between `unit` and twice that, in steps of 2^-24. Its 53 digits are then
    # those of target * 2^76 / unit / source, and `rest` is what that division leaves.
    unit = _power_above(target * 2**23 / source)
    rest = op.Mod(op.Mod(op.Div(2**44, unit), source) * target, source)
    rest = op.Mod(rest * 2**32, source)
    # The product moves if it lacks more than half of the step below the quotient.
    moves = side * rest * unit > source * _power_above(quotient - 1) * 2**22
    short = (quotient * source).equals(side * target) & (rest * 2 < source) & moves
    return quotient - short.to(INT64)


def fit_inside(op: Writer, sides: Sequence[Value], limits: Sequence[Operand]) -> list[Value]:
    """Scale two sides in proportion, until one of them reaches its limit."""
    by_first = sides[1] * limits[0] <= sides[0] * limits[1]
    target, source = op.Where(by_first, *limits), op.Where(by_first, *sides)
    # TensorRT sets memory aside for the most that each size can be.
    pairs = zip(sides, limits, strict=True)
    return [truncated(op, side, target, source).clamp(1, limit) for side, limit in pairs]


def resized_size(op: Writer, sides: Sequence[Value], shortest: int, longest: int) -> list[Value]:
    """Write `Sizing.resized` in ONNX."""
    height, width = (op.Max(side, 1) for side in sides)
    ordered = op.Min(height, width), op.Max(height, width)
    short, long = fit_inside(op, ordered, (shortest, longest))
    return [op.Where(height < width, short, long), op.Where(height < width, long, short)]


def _stretched(op: Writer, images: Value, axis: int, new: Value, multiple: int) -> Value:
    """Resize one axis in PyTorch's own arithmetic, and repeat its last pixel up to a multiple.

    ONNX's Resize divides by the inverse scale. That moves its samples by a last digit, which at a
    sharp edge is five times the rounding error of the whole network.
    """
    old = op.Shape(images)[axis].to(FLOAT)
    turns = op.Range(0, (new + (multiple - 1)) / multiple * multiple, 1).to(FLOAT)
    places = op.Max(old / new.to(FLOAT) * (turns + 0.5) - 0.5, 0.0)
    before = op.Min(op.Floor(places), old - 1.0)
    after, share = op.Min(before + 1.0, old - 1.0), places - before
    first, second = (
        op.Gather(images, indices.to(INT64), axis=axis)
        * op.Reshape(weights, [-1, *[1] * (3 - axis)])
        for indices, weights in ((before, 1.0 - share), (after, share))
    )
    return first + second


def _fit_in_onnx(
    op: Writer, images: Value, shortest: int, longest: int, multiple: int, fixed: Any = None
) -> list[Value]:
    is_uint8 = images.raw.dtype == ir.DataType.UINT8
    first = 1 if is_uint8 else 2
    given = [op.Shape(images)[first + side] for side in (0, 1)]
    size = list(map(op.value, fixed)) if fixed else resized_size(op, given, shortest, longest)
    # TensorRT can do nothing with uint8 but cast it, so that comes first.
    images = images.to(FLOAT) if is_uint8 else images
    # Whole rows are quick to copy, and a large photograph leaves fewer columns to pick after that.
    for side in (0, 1) if is_uint8 else (1, 0):
        images = _stretched(op, images, first + side, size[side], multiple)
    ends = op.Concat(*(side.unsqueeze(0) for side in size[::-1] * 2), axis=0)
    return [op.Transpose(images, perm=[0, 3, 1, 2]) if is_uint8 else images, ends.to(FLOAT)]


_SYMBOLIC: Any = torch.sym_min, torch.sym_max, torch.sym_int


@dataclass(frozen=True)
class Sizing:
    shortest: int
    longest: int
    multiple: int
    fixed: tuple[int, int] | None = None  # (height, width)

    @staticmethod
    def of(transform: Any) -> "Sizing":
        sides = transform.min_size[-1], min(transform.max_size, LONGEST_SIDE)
        if not all(side == int(side) and 0 < side <= LONGEST_SIDE for side in sides):
            raise ArgumentError(
                f"the model's min_size and max_size must be whole numbers from 1 to "
                f"{LONGEST_SIDE}, got {sides[0]} and {sides[1]}"
            )
        fixed = transform.fixed_size and (transform.fixed_size[1], transform.fixed_size[0])
        return Sizing(int(sides[0]), int(sides[1]), int(transform.size_divisible), fixed)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """In float64, as torchvision does it: 334 * (800 / 334) falls just short of 800."""
        if self.fixed:
            return self.fixed
        # The torch.compile of PyTorch 2.9 cannot trace the symbolic functions on plain numbers.
        is_plain = type(height) is int and type(width) is int
        least, most, whole = (min, max, int) if is_plain else _SYMBOLIC
        scale = least(self.shortest / least(height, width), self.longest / most(height, width))
        sides: list[Any] = [most(whole(side * scale), 1) for side in (height, width)]
        return sides[0], sides[1]

    def padded(self, size: tuple[int, int]) -> tuple[int, int]:
        height, width = ((side + self.multiple - 1) // self.multiple for side in size)
        return height * self.multiple, width * self.multiple


def _fit(images: Tensor, sizing: Sizing) -> tuple[Tensor, Tensor]:
    height, width = sizing.resized(images.shape[2], images.shape[3])
    rows, columns = sizing.padded((height, width))
    resized = functional.interpolate(images, (height, width), mode="bilinear")
    padded = functional.pad(resized, (0, columns - width, 0, rows - height))
    return padded, corners(height, width, images)


@torch.library.custom_op("opgraft_detector::fit", mutates_args=())
def fit(
    images: Tensor, shortest: int, longest: int, multiple: int, fixed: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Resize and pad as one step, since the exporter would work out the size in float32.

    The values keep their range. Those in the padding are not defined.
    """
    planes = images.permute(0, 3, 1, 2).float() if images.dtype == torch.uint8 else images
    sizing = Sizing(shortest, longest, multiple, (fixed[0], fixed[1]) if fixed else None)
    return _fit(planes.contiguous(), sizing)


@fit.register_fake
def _(
    images: Tensor, shortest: int, longest: int, multiple: int, fixed: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    size = image_size(images)
    if fixed:
        sides = list(fixed)
    elif any(isinstance(side, torch.SymInt) for side in size):
        least, most, _ = _SYMBOLIC
        short, long = least(*size), most(*size)
        sides = [most(least(n * shortest // short, n * longest // long), 1) for n in size]
    else:
        sides = list(Sizing(shortest, longest, multiple).resized(*size))
    cells = [abbreviated((n + multiple - 1) // multiple, -(-longest // multiple)) for n in sides]
    channels = images.shape[3 if images.dtype == torch.uint8 else 1]
    shape = images.shape[0], channels, *(multiple * n for n in cells)
    return images.new_empty(shape, dtype=torch.float32), images.new_empty(4, dtype=torch.float32)


export_as(torch.ops.opgraft_detector.fit.default, _fit_in_onnx)


def check_images(images: Any, channels: int, pixels: str) -> None:
    """`pixels` is "float" or "uint8", as for `Detector`."""
    axis, other = (3, 1) if pixels == "uint8" else (1, 3)
    shape = f"height, width, {channels}" if pixels == "uint8" else f"{channels}, height, width"
    wanted = f"images must be one tensor of the shape (batch, {shape})"
    if not isinstance(images, Tensor):
        listed = isinstance(images, list | tuple)
        remedy = "torch.stack images of one size" if listed else "convert it with torch.as_tensor"
        raise ArgumentError(f"{wanted}, got {type(images).__name__}; {remedy}")
    if pixels == "float" and not images.is_floating_point():
        raise ArgumentError(
            f"images must be floats from 0 to 1, got {images.dtype}; pass images.float() / 255, "
            'or make the Detector with pixels="uint8"'
        )
    if pixels == "uint8" and images.dtype != torch.uint8:
        raise ArgumentError(
            f"images must be uint8, got {images.dtype}; pass RGB frames as they are"
        )
    if images.ndim != 4 or images.shape[axis] != channels:
        remedy = "convert them to that form"
        if images.ndim == 3 and images.shape[axis - 1] == channels:
            remedy = "add the batch axis with images[None]"
        elif images.ndim == 4 and images.shape[other] == channels:
            order = (0, 2, 3, 1) if pixels == "uint8" else (0, 3, 1, 2)
            remedy = f"move the channels with images.permute{order}"
        raise ArgumentError(f"{wanted}, got {tuple(images.shape)}; {remedy}")
    height, width = image_size(images)
    if not torch.compiler.is_exporting() and (height == 0 or width == 0):
        raise ArgumentError(f"the images have no pixels: their shape is {tuple(images.shape)}")


def image_size(images: Tensor) -> tuple[int, int]:
    """Return the height and width of uint8 images (B, H, W, C) or of floats (B, C, H, W)."""
    first = 1 if images.dtype == torch.uint8 else 2
    return images.shape[first], images.shape[first + 1]


def to_float(images: Tensor) -> Tensor:
    """Return either kind of images as float32 (B, C, H, W), from 0 to 1."""
    if images.dtype != torch.uint8:
        return images.float()
    # TensorRT can do nothing with uint8 but cast it, so that comes first.
    return images.float().permute(0, 3, 1, 2) / 255


def prepare(images: Tensor, transform: Any) -> tuple[Tensor, Tensor]:
    """Return the backbone's input, and the `corners` of the images in it."""
    mean, deviation = (
        constant(tuple(map(float, values)), images).view(-1, 1, 1)
        for values in (transform.image_mean, transform.image_std)
    )
    sizing, is_uint8 = Sizing.of(transform), images.dtype == torch.uint8
    varies = not sizing.fixed and any(isinstance(n, torch.SymInt) for n in image_size(images))
    if not (torch.compiler.is_exporting() and (varies or is_uint8)):
        return _fit((to_float(images) - mean) / deviation, sizing)
    # Resizing comes first, so that no step works on all the pixels of a large photograph.
    settings = sizing.shortest, sizing.longest, sizing.multiple, sizing.fixed and [*sizing.fixed]
    padded, ends = fit(images if is_uint8 else images.float(), *settings)
    white = 255 if is_uint8 else 1
    padded = (padded - mean * white) / (deviation * white)
    if sizing.multiple > 1:
        rows, columns = (torch.arange(n, device=ends.device) for n in padded.shape[2:])
        padded = torch.where((rows[:, None] < ends[1]) & (columns < ends[0]), padded, 0)
    return padded, ends
