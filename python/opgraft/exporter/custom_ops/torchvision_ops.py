"""Replaces torchvision's NMS and RoIAlign by our operators while a module is traced.

torchvision is optional, so this file imports it only once the user's code has.
"""

import contextlib
import contextvars
import types
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgraft.exporter.translation import emit_node
from opgraft.operators.base.torch_dispatch import Function
from opgraft.operators.fixed_nms.function import ALL_BOXES
from opgraft.operators.pyramid_roi_align.torch import multiscale_roi_align, pyramid_roi_align

op: Any = onnxscript.opset18

_FEATURE_TYPES = (torch.float32, torch.float16)
_OUTSIDE = -1e6  # a box at this point gives zeros

# The report of the thread that is tracing. Every other thread sees None.
_report: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("", default=None)


@torch.library.custom_op("opgraft::torchvision_batched_nms", mutates_args=())
def _marker(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, shift_up_to: int) -> Tensor:
    raise NotImplementedError("this operator only marks a call in a traced graph")


@_marker.register_fake
def _(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _constant(value: Any, dtype: Any) -> Any:
    return op.Constant(value=ir.tensor(np.array(value, dtype)))


def _fixed_nms(boxes: Any, scores: Any, groups: Any, iou_threshold: float, is_double: bool) -> Any:
    """Write FixedNms so that it keeps the same boxes as torchvision, in the same order."""
    threshold = np.float32(min(iou_threshold, 1))
    if is_double:
        # In float32, close scores would tie, and boxes far from the origin would lose their size.
        _, order = op.TopK(scores, op.Shape(scores))
        ranks = op.Cast(op.Range(0, op.Size(scores), 1), to=ir.DataType.DOUBLE)
        scores = op.ScatterElements(scores, order, op.Neg(ranks))
        boxes = op.Sub(boxes, op.ReduceMin(boxes, keepdims=0))
    elif float(threshold) > iou_threshold:
        # torchvision compares a float32 overlap with a float64 threshold.
        threshold = np.nextafter(threshold, np.float32(-1))
    boxes, scores = (op.Cast(values, to=ir.DataType.FLOAT) for values in (boxes, scores))
    # FixedNms drops what is not finite. torchvision sorts NaN first, and keeps a box that is not
    # finite without letting it overlap anything, which an empty box does too.
    scores = op.Where(op.IsNaN(scores), _constant(np.inf, "f4"), scores)
    scores = op.Max(scores, _constant(np.finfo("f4").min, "f4"))
    is_finite = op.Equal(op.ReduceSum(op.Sub(boxes, boxes), [1]), _constant(0, "f4"))
    boxes = op.Where(is_finite, boxes, _constant(0, "f4"))
    options = {"max_outputs": ALL_BOXES, "score_threshold": -np.inf}
    inputs = [op.Unsqueeze(values, [0]) for values in (boxes, scores, groups)]
    indices, counts = emit_node("FixedNms", inputs, options | {"iou_threshold": float(threshold)})
    return op.Slice(op.Squeeze(indices, [0]), [0], counts)


def _write_nms(boxes: Any, scores: Any, iou_threshold: Any) -> Any:
    from onnxscript.function_libs.torch_lib.ops.vision import torchvision_nms

    if isinstance(iou_threshold, ir.Value):  # an attribute cannot depend on the inputs
        return torchvision_nms(boxes, scores, iou_threshold)
    _note("nms", "FixedNms")
    groups = op.Expand(_constant(0, "i8"), op.Shape(scores))
    return _fixed_nms(boxes, scores, groups, iou_threshold, boxes.dtype == ir.DataType.DOUBLE)


def _write_batched_nms(
    boxes: Any, scores: Any, groups: Any, iou_threshold: float, shift_up_to: int
) -> Any:
    """For few boxes, torchvision shifts each group by the largest coordinate, and ignores groups.

    That rounds the boxes, and lets groups with negative coordinates overlap, so we do the same.
    """
    dtype = boxes.dtype
    shifts = op.LessOrEqual(op.Size(boxes), shift_up_to)
    if is_double := dtype == ir.DataType.DOUBLE:
        # A shift rounds nothing in float64, but would in the float32 of FixedNms.
        shifts = op.And(shifts, op.Less(op.ReduceMin(boxes, keepdims=0), _constant(0, "f8")))
    step = op.Add(op.ReduceMax(boxes, keepdims=0), _constant(1, dtype.numpy()))
    offsets = op.Unsqueeze(op.Mul(op.Cast(groups, to=dtype), step), [1])
    boxes = op.Where(shifts, op.Add(boxes, offsets), boxes)
    groups = op.Where(shifts, _constant(0, "i8"), op.Cast(groups, to=ir.DataType.INT64))
    return _fixed_nms(boxes, scores, groups, iou_threshold, is_double)


def _per_image(pool: Function, levels: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
    """Call `pool(levels, boxes)` once if the images have equally many boxes, or else for each."""
    counts = [own.shape[0] for own in boxes]
    if statically_known_true(levels[0].shape[0] == len(boxes)) and all(
        statically_known_true(count == counts[0]) for count in counts
    ):
        crops: Tensor = pool(levels, torch.stack(list(boxes)))
        return crops
    return torch.cat(
        [pool([level[i][None] for level in levels], own[None]) for i, own in enumerate(boxes)]
    )


def _note(theirs: str, ours: str) -> None:
    report, line = _report.get(), f"torchvision.ops.{theirs} -> {ours}"
    if report is not None and line not in report:
        report.append(line)


def translations() -> dict[Any, Function]:
    return {torch.ops.torchvision.nms.default: _write_nms, _marker._opoverload: _write_batched_nms}


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: Any) -> Tensor | None:
    if isinstance(iou_threshold, Tensor | torch.SymFloat):
        return None
    _note("batched_nms", "FixedNms")
    shift_up_to = 4000 if boxes.device.type == "cpu" else 100_000  # torchvision's limits
    kept: Tensor = _marker(boxes, scores, idxs, float(iou_threshold), shift_up_to)
    return kept


def _roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor | None:
    if isinstance(boxes, Tensor):
        # Each row names its image, whereas our operator takes the boxes sorted by image.
        if not statically_known_true(input.shape[0] == 1):
            return None
        boxes = [boxes[:, 1:]]
    if input.dtype not in _FEATURE_TYPES:
        return None

    def pool(levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        return pyramid_roi_align(
            levels,
            rois.float() * spatial_scale,
            scales=[1.0],
            output_size=output_size,
            sample_ratio=sampling_ratio,
            aligned=aligned,
        ).flatten(0, 1)

    _note("roi_align", "PyramidRoiAlign")
    return _per_image(pool, [input], boxes)


def _multiscale_roi_align(
    x_filtered: Sequence[Tensor],
    boxes: Sequence[Tensor],
    output_size: Sequence[int],
    sampling_ratio: int,
    scales: Sequence[float],
    mapper: Any,
) -> Tensor | None:
    if x_filtered[0].dtype not in _FEATURE_TYPES or max(scales) > 1:
        return None

    def pool(levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        rois = rois.float()
        if len(levels) > 1:  # torchvision finds no level for a negative area, and gives zeros
            sides = rois[..., 2:] - rois[..., :2]
            rois = rois.masked_fill(sides[..., :1] * sides[..., 1:] < 0, _OUTSIDE)
        return multiscale_roi_align(
            levels, rois, scales, output_size, sampling_ratio, mapper.s0, mapper.lvl0
        )

    _note("MultiScaleRoIAlign", "PyramidRoiAlign")
    return _per_image(pool, x_filtered, boxes)


# By the name of torchvision's function. It still runs where one of these returns None.
_REPLACEMENTS: dict[str, Function] = {
    "batched_nms": _batched_nms,
    "roi_align": _roi_align,
    "_multiscale_roi_align": _multiscale_roi_align,
}
_originals: dict[str, Function] = {}


def _dispatch(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = None if _report.get() is None else _REPLACEMENTS[name](*args, **kwargs)
    return _originals[name](*args, **kwargs) if result is None else result


def _redirection(*args: Any, **kwargs: Any) -> Any:
    # This code runs with torchvision's globals, and under the name of the function that it is in.
    import sys

    from opgraft.exporter.custom_ops.torchvision_ops import _dispatch

    return _dispatch(sys._getframe().f_code.co_name, args, kwargs)


@contextlib.contextmanager
def replacing(report: list[str]) -> Iterator[None]:
    """Replace this thread's calls, and add a line to `report` for each kind.

    Swapping a function's code reaches it under every name by which it was imported.
    """
    from torchvision.ops import batched_nms, poolers, roi_align

    with contextlib.ExitStack() as stack:
        stack.callback(_report.reset, _report.set(report))
        for function in (batched_nms, roi_align, poolers._multiscale_roi_align):
            code, name = function.__code__, function.__name__
            original = types.FunctionType(code, function.__globals__, name, function.__defaults__)
            original.__annotations__, _originals[name] = function.__annotations__, original
            # Meanwhile, `inspect` and TorchScript read the original.
            stack.enter_context(mock.patch.dict(vars(function), __wrapped__=original))
            function.__prepare_scriptable__ = partial(_originals.get, name)
            stack.callback(setattr, function, "__code__", code)
            function.__code__ = _redirection.__code__.replace(co_name=name)
        yield
