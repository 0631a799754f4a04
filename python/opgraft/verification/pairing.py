"""Pairs one run's detections with another's, by label and box."""

from dataclasses import dataclass

import numpy as np

from opgraft.onnx_model.metadata.detector import Detections
from opgraft.operators.base.arrays import Array
from opgraft.verification.comparison import TOLERANCES, Outputs


@dataclass(frozen=True)
class Found:
    """One image's detections, without the padding."""

    boxes: Array
    scores: Array
    labels: Array
    masks: Array | None
    is_full: bool  # more may have been cut off


def by_image(declared: Detections, outputs: Outputs) -> list[Found]:
    return [
        Found(
            outputs[declared.boxes][image, :count].astype(np.float64),
            outputs[declared.scores][image, :count].astype(np.float64),
            outputs[declared.labels][image, :count],
            outputs[declared.masks][image, :count] if declared.masks else None,
            count == outputs[declared.scores].shape[1],
        )
        for image, count in enumerate(outputs[declared.counts].tolist())
    ]


@dataclass(frozen=True)
class Reach:
    """How far a box may move and be the same detection: so many pixels, or a share of its side."""

    pixels: float
    share: float

    @classmethod
    def of(cls, precision: str, tolerance: float) -> "Reach":
        pixels, share = _REACHES[precision]
        widening = tolerance / TOLERANCES[precision]
        return cls(pixels * widening, share * widening)

    def around(self, boxes: Array) -> Array:
        sides = np.nan_to_num(boxes[:, 2:] - boxes[:, :2]).max(axis=1, initial=0)
        return np.asarray(np.maximum(self.pixels, self.share * sides))


_REACHES = {
    "fp32": (0.01, 2e-4),
    "tf32": (2.0, 0.0),
    "fp16": (2.0, 0.0),
    "bf16": (4.0, 0.05),
    "int8": (4.0, 0.15),
    "fp8": (4.0, 0.15),
}


def distances(actual: Found, expected: Found) -> Array:
    """Return each expected box's distance from each actual one: infinite between two labels."""
    apart = np.abs(expected.boxes[:, None] - actual.boxes).max(axis=2, initial=0)
    alike = (expected.labels[:, None] == actual.labels) & ~np.isnan(apart)
    return np.where(alike, apart, np.inf)


def pair(actual: Found, expected: Found, reach: Reach) -> dict[int, int]:
    """Map rows of `expected` to rows of `actual`. The closest choose first."""
    apart = distances(actual, expected)
    wanted, got = np.nonzero(apart <= reach.around(expected.boxes)[:, None])
    costs = apart[wanted, got] + np.abs(expected.scores[wanted] - actual.scores[got])
    pairs: dict[int, int] = {}
    taken = set()
    for at in np.argsort(costs, kind="stable"):
        if wanted[at] not in pairs and got[at] not in taken:
            pairs[int(wanted[at])] = int(got[at])
            taken.add(got[at])
    return pairs


def overlaps(first: Array, second: Array) -> float:
    """Return the intersection of two boxes over their union."""
    shared = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0).prod()
    areas = np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2])
    return float(shared / max(areas - shared, 1e-30))


def aligned(
    declared: Detections, actual: Outputs, expected: Outputs, precision: str
) -> dict[str, Array]:
    """Return `actual` with each detection in its partner's row, and zeros where there is none."""
    names = [name for name in declared.outputs if name != declared.counts]
    moved = {name: np.zeros_like(actual[name]) for name in names}
    reach = Reach.of(precision, TOLERANCES[precision])
    sides = zip(by_image(declared, actual), by_image(declared, expected), strict=True)
    for image, (got, want) in enumerate(sides):
        for row, source in pair(got, want, reach).items():
            for name in names:
                moved[name][image, row] = actual[name][image, source]
    return {**actual, **moved}
