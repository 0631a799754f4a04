"""RoIAlign's sampling in standard ONNX operators, for the standard forms.

ONNX's own RoiAlign needs a GPU to build in TensorRT-RTX, takes time in proportion to the box, and
treats empty boxes differently in each runtime. GridSample's normalised float32 coordinates are too
coarse for large images.
"""

import math
from dataclasses import dataclass, fields
from typing import Self, TypeVar

from opgraft.operators.base.record import FormOptions
from opgraft.operators.base.writer import FLOAT, INT64, LARGEST, Branch, Turn, Value, Writer

# Reading each sample costs (2 * sample_ratio)² reads per bin.
_MAX_GATHER_RATIO = 8
# With more samples in a bin, the whole image weighs under 1e-7.
_MOST_SAMPLES = 2.0**40
_LONG_SIDE, _FAR = 65536.0, 1e30

Ratio = TypeVar("Ratio", int, Value)


@dataclass(frozen=True)
class Sides:
    """R boxes. Both axes are in one tensor, x first, which halves the number of nodes."""

    start: Value  # float (R, 2, 1)
    side: Value  # float (R, 2, 1)
    count: Value  # float (R, 2, 1): samples per bin, at least 1
    bins: Value  # int (2, 1)
    size: Value  # int (2, 1) or (R, 2, 1): the image's width and height

    def inside(self, op: Writer) -> Self:
        """Return the same tensors for use in `op`, which may write a subgraph."""
        return type(self)(*(op.value(getattr(self, field.name)) for field in fields(self)))


def are_finite(op: Writer, rois: Value) -> Value:
    """Return (B, N) for boxes of shape (B, N, 4)."""
    return (op.Abs(rois) <= LARGEST).to(FLOAT).sum(2).equals(4.0)


def measure(
    op: Writer, ends: Value, bins: Value, options: FormOptions
) -> tuple[Value, Value, Value]:
    """Return the start, side and count of `Sides`, from finite corners of shape (R, 2, 2, 1)."""
    # Options become limits and offsets, which a runtime works out once, as it loads the model.
    ratio, aligned = options["sample_ratio"], options["aligned"] > 0
    ends = ends - aligned.to(FLOAT) * 0.5
    start = op.Gather(ends, 0, axis=1)
    side = op.Max(op.Gather(ends, 1, axis=1) - start, op.Where(aligned, -math.inf, 1.0))
    count = op.Where(ratio > 0, ratio.to(FLOAT), op.Ceil(side / bins.to(FLOAT)))
    sampled = (op.Abs(side) <= LARGEST) & (count >= 1.0) & (count <= _MOST_SAMPLES)
    # A side with no samples is moved off the image.
    start = op.Where(sampled, start, -4.0)
    return start, op.Where(sampled, side, 1.0), op.Where(sampled, count, 1.0)


def has_few_samples(ratio: Ratio) -> Ratio:
    return (ratio > 0) & (ratio <= _MAX_GATHER_RATIO)


def by_ratio(op: Writer, options: FormOptions, few: Branch, many: Branch) -> Value:
    """Write `few` for a small, fixed ratio and else `many`. If it is not known, an If picks."""
    if options.known:
        return few(op) if has_few_samples(options.known["sample_ratio"]) else many(op)
    return op.choose(has_few_samples(options["sample_ratio"]), few, many)


def sample_taps(op: Writer, b: Sides, taps: Value) -> tuple[Value, Value]:
    """Return the two pixels of every sample and their weights, with `taps` of them in a bin.

    Both are (R, 2, bins * taps), for the larger number of bins.
    """
    lengths, limit = b.bins * taps, b.size.to(FLOAT)
    numbers = op.Range(0, op.ReduceMax(lengths, keepdims=0), 1)
    middle, second = (numbers / 2).to(FLOAT) + 0.5, (numbers - numbers / 2 * 2).to(FLOAT)
    total, last = (lengths / 2).to(FLOAT), limit - 1.0
    # Dividing last keeps a sample that is exactly on the border inside. A power of two changes no
    # digit, and keeps a long side from overflowing.
    position = b.start + b.side * (middle * 2.0**-16) / (total * 2.0**-16)
    inside = (position >= -1.0) & (position <= limit)
    position = position.clamp(0.0, last)
    pixel = op.Floor(position) + second
    return op.Min(pixel, last).to(INT64), op.Where(inside, 1.0 - op.Abs(position - pixel), 0.0)


def bin_samples(op: Writer, b: Sides) -> tuple[Value, Value, Value]:
    """Return each bin's lowest sample inside the image, its number of those, and their distance.

    The first two are (R, 2, bins), for the larger number of bins, and the third (R, 2, 1).
    """
    bins = b.bins.to(FLOAT)
    total = b.count * bins
    # An inverted box is walked from its other end, and an empty one is given a tiny side.
    rising = op.Range(0, op.ReduceMax(b.bins, keepdims=0), 1).to(FLOAT)
    order = op.Where(b.side < 0.0, bins - 1.0 - rising, rising)
    start, side = b.start + op.Min(b.side, 0.0), op.Max(op.Abs(b.side), 1e-20)
    # A long box is measured from its sample nearest to pixel 0, where float32 is precise.
    is_long = side > _LONG_SIDE
    nearest = op.Floor(start / side * total * -1.0) + 0.5
    skipped = op.Where(is_long, nearest.clamp(0.5, total), 0.0)
    origin, first = start + skipped / total * side, order * b.count + (0.5 - skipped)

    def passed(border: Value | float) -> Value:
        # Dividing last keeps a sample that is exactly on the border inside.
        return op.Sub(border, origin) * total / side

    phase = op.Where(is_long, 0.0, 0.5)
    begin = op.Ceil(passed(-1.0) - phase) + phase
    end = op.Floor(passed(b.size.to(FLOAT)) - phase) + phase + 1.0
    last = first + b.count
    begin, end, step = begin.clamp(first, last), end.clamp(first, last), side / total
    return origin + begin * step, end - begin, step


def pixel_weights(
    op: Writer, lowest: Value, inside: Value, step: Value, pixels: Value, size: Value
) -> Value:
    """Return what a bin's samples give to all but the first and last of consecutive `pixels`.

    The arguments are floats of rank 4, or broadcast to that, and the first three are those of
    `bin_samples`. The samples between two pixels are an arithmetic series, so their number and mean
    give their weights, however many there are.
    """

    def lower(values: Value) -> Value:
        return op.Slice(values, [0], [-1], [-1])

    def upper(values: Value) -> Value:
        return op.Slice(values, [1], [2**31 - 1], [-1])

    # Samples beyond the first or last pixel belong to it alone.
    lower_pixels = lower(pixels)
    shares = (lower_pixels < 0.0).to(FLOAT), (lower_pixels < size - 1.0).to(FLOAT)
    distance = op.Where(pixels < 0.0, -_FAR, op.Where(pixels < size, pixels, _FAR)) - lowest
    below = op.Min(op.Relu(op.Ceil(distance / step)), inside)
    before = lower(below)
    between = upper(below) - before
    mean = (before + (between - 1.0) * 0.5) * step - lower(distance)
    to_upper = between * mean.clamp(*shares)
    return lower(to_upper) + upper(between - to_upper)


def in_chunks(
    op: Writer, b: Sides, source: Value, channels: Value | int, most: Value, pool: Turn
) -> Value:
    """Call `pool` with the numbers of at most `most` boxes at a time. Return its results, flat.

    It reads `source`, and returns a tensor of rank 4 with every channel and bin of its boxes.
    """
    total = op.Shape(b.start)[0]
    last = total - 1
    turns = op.Max(last, 0) / most + 1
    # The chunks are equal, so the last one may repeat a box.
    chunk = op.Min(last / turns + 1, most)
    places = op.Range(0, chunk, 1)
    # With no source or no boxes nothing can be read, and the padding gives the zeros.
    turns = op.Where(op.Min(op.ReduceMin(op.Shape(source), keepdims=0), total) > 0, turns, 0)
    results = op.loop(turns, lambda body, turn: pool(body, body.Min(turn * chunk + places, last)))
    missing = op.ReduceProd(b.bins, keepdims=0) * channels * total - op.Size(results)
    return op.Pad(op.Reshape(results, [-1]), missing * [0, 1])
