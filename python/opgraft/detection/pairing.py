"""Pairs the detections of two runs, and measures how far each is from its partner."""

from dataclasses import dataclass

import numpy as np

from opgraft.onnx_model.metadata.detector import Detections
from opgraft.operators.base.arrays import Array
from opgraft.verification.reports import Outputs

# Two boxes with one label are the same object if no edge is further away than this.
_SAME_PIXELS, _SAME_SHARE = 4.0, 0.35


@dataclass(frozen=True)
class Found:
    """One image's detections, without the padding."""

    rows: dict[str, Array]  # by output
    boxes: Array
    scores: Array
    labels: Array
    is_full: bool  # more may have been cut off

    @property
    def sides(self) -> Array:
        """The longer side of each box."""
        return np.asarray(np.nan_to_num(self.boxes[:, 2:] - self.boxes[:, :2]).max(1, initial=0))

    def describe(self, row: int) -> str:
        box = ", ".join(f"{end:.1f}" for end in self.boxes[row])
        return f"label {self.labels[row]} at ({box}) with score {self.scores[row]:.3f}"


def by_image(record: Detections, outputs: Outputs) -> list[Found]:
    images = []
    for image, count in enumerate(outputs[record.counts].tolist()):
        rows = {n: outputs[n][image, :count] for n in record.outputs if n != record.counts}
        boxes, scores = (rows[name].astype(np.float64) for name in (record.boxes, record.scores))
        is_full = count == outputs[record.scores].shape[1]
        images.append(Found(rows, boxes, scores, rows[record.labels], is_full))
    return images


def partners(found: Found, other: Found) -> Array:
    """Return each detection's row in `other`, or -1. No tolerance changes the answer."""
    reach = np.maximum(_SAME_PIXELS, _SAME_SHARE * found.sides)[:, None]
    apart = np.abs(found.boxes[:, None] - other.boxes).max(axis=2, initial=0) / reach
    rows, others = np.nonzero((found.labels[:, None] == other.labels) & (apart <= 1))
    costs = apart[rows, others] + np.abs(found.scores[rows] - other.scores[others])
    partner, taken = np.full(len(found.boxes), -1), set()
    for at in np.argsort(costs, kind="stable"):  # the closest choose first
        if partner[rows[at]] < 0 and others[at] not in taken:
            partner[rows[at]] = others[at]
            taken.add(others[at])
    return partner


def _frame(box: Array, mask_size: int) -> Array:
    """Return the whole pixels that a mask is stretched over, as pasting works them out."""
    low, high = box.astype(np.float32).reshape(2, 2)
    half = (high - low) * 0.5 * np.float32((mask_size + 2) / mask_size)
    return np.trunc([(high + low) * 0.5 - half, (high + low) * 0.5 + half])


def _edges(mask: Array) -> float:
    """Moving a mask by a pixel changes its pixels by at most this much in all."""
    padded = np.pad(mask.astype(np.float32), 1)
    return sum(float(np.abs(np.diff(padded, axis=axis)).sum()) for axis in (0, 1))


def mask_error(
    record: Detections, masks: tuple[Array, Array], boxes: tuple[Array, Array], exact: bool
) -> tuple[float, float]:
    """Return the error of the first mask, and its mean with the sign. `exact` asks for the largest.

    A pasted mask moves by a whole pixel when an end of its box crosses one. The box's own error
    accounts for that, so it is taken off, and the mean is then NaN.
    """
    change = np.subtract(*masks, dtype=np.float32)
    shift, area = 0.0, float(change.size)
    if record.mask_kind != "crops":
        frames = [_frame(box, record.mask_size) for box in boxes]
        shift = float(np.abs(frames[0] - frames[1]).max())
        area = max(min(area, float(np.prod(frames[1][1] - frames[1][0] + 1))), 1)
    mean = np.nan if shift else float(change.sum(dtype=np.float64)) / area
    apart = np.abs(change, out=change)
    if exact and not shift and record.mask_kind != "binary":
        return float(apart.max(initial=0)), mean
    moved = shift and shift * _edges(masks[1])
    return float(np.maximum(apart.sum(dtype=np.float64) - moved, 0)) / area, mean
