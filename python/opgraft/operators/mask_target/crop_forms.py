"""MaskTarget's crop in standard ONNX operators, in two ways. Each loops over chunks of boxes.

Neither uses RoiAlign. It needs a GPU to build in TensorRT-RTX, takes time in proportion to the
box rather than the mask, and treats empty and inverted boxes differently between runtimes. Nor do
they use GridSample, whose normalised float32 coordinates are too coarse for large masks.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

from opgraft.ops.writer import FLOAT, INT64, Value, Writer

# Gathering costs (2 * sample_ratio)² reads per output pixel.
MAX_GATHER_RATIO = 8
# A chunk's largest tensor has about this many elements.
_GATHERED_ELEMENTS, _MATRIX_ELEMENTS = 2**22, 2**24
# TensorRT sizes its memory for the largest chunk of the largest masks.
_MOST_MASKS = 16
_LONG_SIDE, _FAR = 65536.0, 1e30


@dataclass(frozen=True)
class Boxes:
    """Both axes are in one tensor, x first, which halves the number of nodes."""

    start: Value  # float (R, 2, 1)
    side: Value  # float (R, 2, 1)
    count: Value  # float (R, 2, 1): samples per bin, at least 1
    mask: Value  # int (R,): which of all the images' masks
    bins: Value  # int (2, 1)
    size: Value  # int (2, 1): the masks' width and height
    masks: Value  # float (B, M, H, W)

    def inside(self, op: Writer) -> Self:
        """Return the same tensors for use in `op`, which may write a subgraph."""
        return type(self)(*(op.value(getattr(self, field.name)) for field in fields(self)))


def _in_chunks(
    op: Writer, boxes: Boxes, most: Value, crop: Callable[[Writer, Value], Value]
) -> Value:
    """Call `crop` with the numbers of at most `most` boxes at a time. Return its results, flat."""
    total = op.Shape(boxes.mask)[0]
    last = total - 1
    turns = op.Max(last, 0) / most + 1
    # The chunks are equal, so the last one may repeat a box.
    chunk = op.Min(last / turns + 1, most)
    places = op.Range(0, chunk, 1)
    # With no masks or no boxes nothing can be read, and the padding gives the zeros.
    turns = op.Where(op.Min(op.ReduceMin(op.Shape(boxes.masks), keepdims=0), total) > 0, turns, 0)
    crops = op.loop(turns, lambda body, turn: crop(body, body.Min(turn * chunk + places, last)))
    missing = op.ReduceProd(boxes.bins, keepdims=0) * total - op.Size(crops)
    return op.Pad(op.Reshape(crops, [-1]), missing * [0, 1])


def _one_axis(op: Writer, both: Value, axis: int, *ends: Value) -> Value:
    """Take one axis of (R, 2, ...), and cut the later dimensions to that axis's lengths."""
    limits = op.Concat([axis + 1], *(end[axis] for end in ends), axis=0)
    return op.Slice(both, [axis] + [0] * len(ends), limits, list(range(1, len(ends) + 2)))


def crop_by_gathering(op: Writer, boxes: Boxes, ratio: Value) -> Value:
    """Read only the pixels that are sampled. For a small, fixed `sample_ratio`."""
    b = boxes.inside(op)
    # The ratio may be 0 in a branch that is not taken, which a runtime still loads.
    taps = op.Max(ratio, 1) * 2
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
    weight = op.Where(inside, 1.0 - op.Abs(position - pixel), 0.0)
    index = op.Min(pixel, last).to(INT64)

    columns, across = (_one_axis(op, both, 0, lengths) for both in (index, weight))
    rows, down = (_one_axis(op, both, 1, lengths) for both in (index, weight))
    rows = (b.mask.unsqueeze(1, 2) * b.size[1] + rows) * b.size[0]
    by_row = op.Concat([-1], b.bins[1], taps.unsqueeze(0), [1], axis=0)
    by_column = op.Concat([0, 0], b.bins[0], [-1], axis=0)
    rows, down, columns = op.Reshape(rows, by_row), op.Reshape(down, by_row), columns.unsqueeze(1)
    flat = op.Reshape(b.masks, [-1])

    def crop(body: Writer, chosen: Value) -> Value:
        pixels = body.Gather(flat, body.Gather(rows, chosen) + body.Gather(columns, chosen))
        blended = (pixels * body.Gather(down, chosen)).sum(2) * body.Gather(across, chosen)
        return body.Reshape(blended, by_column).sum(3).unsqueeze(1)

    most = op.Max(op.Div(_GATHERED_ELEMENTS, op.ReduceProd(lengths, keepdims=0)), 1)
    return _in_chunks(op, b, most, crop)


def _bins(op: Writer, b: Boxes) -> tuple[Value, Value, Value]:
    """Return each bin's lowest sample inside the mask, its number of those, and their distance."""
    bins = b.bins.to(FLOAT)
    total = b.count * bins
    # An inverted box is walked from its other end, and an empty one is given a tiny side.
    rising = op.Range(0, op.ReduceMax(b.bins, keepdims=0), 1).to(FLOAT)
    order = op.Where(b.side < 0.0, bins - 1.0 - rising, rising)
    start, side = b.start + op.Min(b.side, 0.0), op.Max(op.Abs(b.side), 1e-20)
    # A long box is measured from its sample nearest to pixel 0, where float32 is precise.
    is_long = side > _LONG_SIDE
    skipped = op.Where(
        is_long, (op.Floor(start / side * total * -1.0) + 0.5).clamp(0.5, total), 0.0
    )
    origin, first = start + skipped / total * side, order * b.count + (0.5 - skipped)

    def passed(border: Value | float) -> Value:
        # Dividing last keeps a sample that is exactly on the border inside.
        return op.Sub(border, origin) * total / side

    phase = op.Where(is_long, 0.0, 0.5)
    begin, end = (
        op.Ceil(passed(-1.0) - phase) + phase,
        op.Floor(passed(b.size.to(FLOAT)) - phase) + phase + 1.0,
    )
    last = first + b.count
    begin, end, step = begin.clamp(first, last), end.clamp(first, last), side / total
    return origin + begin * step, end - begin, step


def crop_by_matrices(op: Writer, boxes: Boxes) -> Value:
    """Compute Wy · mask · Wxᵀ densely. Right for every option, but copies a mask per box.

    The samples between two pixels are an arithmetic series, so their number and mean give their
    weights, however many there are.
    """
    b = boxes.inside(op)
    lowest, inside, step = (table.unsqueeze(3) for table in _bins(op, b))
    limit = b.size.to(FLOAT).unsqueeze(2)
    edges = op.Range(-1, op.ReduceMax(b.size, keepdims=0) + 1, 1).to(FLOAT)
    # Samples beyond the first or last pixel belong to it alone.
    lower_edges = op.Slice(edges, [0], [-1])
    shares = (lower_edges < 0.0).to(FLOAT), (lower_edges < limit - 1.0).to(FLOAT)
    edges = op.Where(edges < 0.0, -_FAR, op.Where(edges < limit, edges, _FAR))
    planes = op.ReduceProd(op.Shape(b.masks, end=2))
    stack = op.Reshape(
        b.masks, op.Concat(planes, [1], op.Shape(b.masks, start=2), axis=0), allowzero=1
    )

    def crop(body: Writer, chosen: Value) -> Value:
        def lower(values: Value) -> Value:
            return body.Slice(values, [0], [-1], [3])

        def upper(values: Value) -> Value:
            return body.Slice(values, [1], [2**31 - 1], [3])

        apart, distance = body.Gather(step, chosen), body.Sub(edges, body.Gather(lowest, chosen))
        below = body.Min(body.Relu(body.Ceil(distance / apart)), body.Gather(inside, chosen))
        before = lower(below)
        between = upper(below) - before
        mean = (before + (between - 1.0) * 0.5) * apart - lower(distance)
        to_upper = between * mean.clamp(*shares)
        weights = lower(to_upper) + upper(between - to_upper)
        across, down = (body.Slice(weights, *cut) for cut in cuts)
        blended = body.MatMul(down, body.Gather(stack, body.Gather(b.mask, chosen)))
        return body.MatMul(blended, body.Transpose(across, perm=[0, 1, 3, 2]))

    cuts = [
        ([a, 0, 0], op.Concat([a + 1], b.bins[a], b.size[a], axis=0), [1, 2, 3]) for a in (0, 1)
    ]
    # A mask, or about five tensors of weights.
    weights = op.Size(edges) * op.ReduceMax(b.bins, keepdims=0) * 5
    per_box = op.Max(op.ReduceProd(b.size, keepdims=0), weights)
    return _in_chunks(op, b, op.Div(_MATRIX_ELEMENTS, per_box).clamp(1, _MOST_MASKS), crop)
