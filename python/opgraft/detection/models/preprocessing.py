"""Resizes and pads images as a model's GeneralizedRCNNTransform does, to the pixel."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor
from torch.nn import functional

from opgraft.detection.models.boxes import constant, corners
from opgraft.errors import ArgumentError
from opgraft.exporter.dynamic_shapes.guards import abbreviated
from opgraft.operators.base.torch_dispatch import EXPORTS, Emit

op: Any = onnxscript.opset18  # whose declared types lack the arithmetic that tracing adds

_FLOAT, _INT64 = 1, 7
# The exact size in ONNX needs products that fit 64 bits. No image this long fits a model's memory.
LONGEST_SIDE = 2**18


def _ints(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _power_above(numbers: Any, bits: int) -> Any:
    """Return the least power of two that is greater than each number of so many bits.

    Keep numbers times bits at most 64. TensorRT computes a larger tensor of sizes on the GPU, and
    then waits for it in every run.
    """
    powers = _ints(*(1 << bit for bit in range(bits)))
    reached = op.Cast(op.LessOrEqual(powers, op.Unsqueeze(numbers, _ints(1))), to=_INT64)
    return op.ReduceSum(reached * powers, _ints(1), keepdims=0) + _ints(1)


def _truncated(sides: Any, target: Any, source: Any) -> Any:
    """Return `int(side * (target / source))` as float64 gives it, using only int64.

    TensorRT computes double in float32, which is a pixel off for one size in twenty. The result is
    the integer quotient, unless that is exact and the ratio was rounded down by enough.
    """
    quotients = sides * target / source
    # The ratio lies between `unit` and twice that, in steps of 2^-24. Its 53 digits are then
    # those of target * 2^76 / unit / source, and `rest` is what that division leaves.
    unit = _power_above(target * _ints(1 << 23) / source, 44)
    rest = op.Mod(op.Mod(_ints(1 << 44) / unit, source) * target, source)
    rest = op.Mod(rest * _ints(1 << 32), source)
    # The product moves if it lacks more than half of the step below the quotient.
    half_step = (
        target * _power_above(quotients - _ints(1), LONGEST_SIDE.bit_length()) * _ints(1 << 22)
    )
    short = op.And(op.Less(rest + rest, source), op.Greater(quotients * rest * unit, half_step))
    short = op.And(short, op.Equal(quotients * source, sides * target))
    return quotients - op.Cast(short, to=_INT64)


def resized_size(size: Any, shortest: int, longest: int) -> Any:
    """Give `Sizing.resized` for a tensor (height, width)."""
    size = op.Max(size, _ints(1))
    height, width = op.Gather(size, _ints(0)), op.Gather(size, _ints(1))
    short, long = op.Min(height, width), op.Max(height, width)
    by_short = op.LessOrEqual(long * _ints(shortest), short * _ints(longest))
    target = op.Where(by_short, _ints(shortest), _ints(longest))
    exact = _truncated(size, target, op.Where(by_short, short, long))
    # TensorRT sets memory aside for the most that each size can be.
    return op.Max(op.Min(exact, _ints(longest)), _ints(1))


def _stretched(images: Any, axis: int, old: Any, new: Any, padded: Any) -> Any:
    """Resize one axis in PyTorch's own arithmetic. Past `new`, it repeats the last pixel.

    ONNX's Resize divides by the inverse scale. That moves its samples by a last digit, which at a
    sharp edge is five times the rounding error of the whole network.
    """
    zero, half, one = (op.Constant(value_float=number) for number in (0.0, 0.5, 1.0))
    turns = op.Range(op.Constant(value_int=0), op.Squeeze(padded), op.Constant(value_int=1))
    old, new, turns = (op.Cast(sizes, to=_FLOAT) for sizes in (old, new, turns))
    places = op.Max(old / new * (turns + half) - half, zero)
    before = op.Min(op.Floor(places), old - one)
    after, share = op.Min(before + one, old - one), places - before
    first, second = (
        op.Gather(images, op.Cast(indices, to=_INT64), axis=axis)
        * op.Reshape(weights, _ints(-1, *[1] * (3 - axis)))
        for indices, weights in ((before, one - share), (after, share))
    )
    return first + second


def _fit_in_onnx(
    _: Emit, images: Any, shortest: int, longest: int, multiple: int, fixed: Any = None
) -> tuple[Any, Any]:
    is_uint8 = images.dtype == ir.DataType.UINT8
    first = 1 if is_uint8 else 2
    given = op.Shape(images, start=first, end=first + 2)
    size = _ints(*fixed) if fixed else resized_size(given, shortest, longest)
    padded = (size + _ints(multiple - 1)) / _ints(multiple) * _ints(multiple)
    # TensorRT can do nothing with uint8 but cast it, so that comes first.
    images = op.Cast(images, to=_FLOAT) if is_uint8 else images
    # Whole rows are quick to copy, and a large photograph leaves fewer columns to pick after that.
    for side in (0, 1) if is_uint8 else (1, 0):
        sides = (op.Gather(sizes, _ints(side)) for sizes in (given, size, padded))
        images = _stretched(images, first + side, *sides)
    images = op.Transpose(images, perm=[0, 3, 1, 2]) if is_uint8 else images
    return images, op.Cast(op.Gather(size, _ints(1, 0, 1, 0)), to=_FLOAT)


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


EXPORTS[torch.ops.opgraft_detector.fit.default] = _fit_in_onnx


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
