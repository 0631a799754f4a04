"""Lists how each detection of one image departs from its partner, or that it has none."""

import math
from dataclasses import dataclass

import numpy as np

from opgraft.onnx_model.metadata.detector import Detections
from opgraft.verification.masks import mask_error
from opgraft.verification.pairing import Found, Reach, distances, pair

_EXACT_MASKS = 5  # times the tolerance, as a mask's steep edge multiplies the error of its box


@dataclass(frozen=True)
class Departure:
    """With no partner, the error is the distance to the nearest box of the same label."""

    output: str
    actual_row: int | None
    expected_row: int | None
    error: float
    allowed: float
    actual: float | None = None
    expected: float | None = None
    shifted: bool = False  # an end of its box fell on the other side of a whole pixel

    @property
    def is_paired(self) -> bool:
        return self.actual_row is not None and self.expected_row is not None

    @property
    def share(self) -> float:
        if not self.is_paired or math.isnan(self.error) or self.error > self.allowed == 0:
            return math.inf
        return self.error and self.error / self.allowed


@dataclass(frozen=True)
class DetectionStandard:
    declared: Detections
    precision: str
    tolerance: float

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32"

    def departures(self, actual: Found, expected: Found) -> list[Departure]:
        declared, reach = self.declared, Reach.of(self.precision, self.tolerance)
        pairs, reaches, found = pair(actual, expected, reach), reach.around(expected.boxes), []
        for want, got in pairs.items():
            boxes = actual.boxes[got], expected.boxes[want]
            end = int(np.abs(boxes[0] - boxes[1]).argmax())
            for name, allowed, a, e in (
                (declared.boxes, reaches[want], boxes[0][end], boxes[1][end]),
                (declared.scores, self.tolerance, actual.scores[got], expected.scores[want]),
            ):
                found.append(
                    Departure(
                        name, got, want, float(abs(a - e)), float(allowed), float(a), float(e)
                    )
                )
            if declared.masks and actual.masks is not None and expected.masks is not None:
                masks = actual.masks[got], expected.masks[want]
                error, shifted = mask_error(declared, masks, boxes, self.is_exact)
                allowed = self.tolerance * (_EXACT_MASKS if self.is_exact else 1)
                found.append(Departure(declared.masks, got, want, error, allowed, shifted=shifted))
        apart = distances(actual, expected)
        for want in sorted(set(range(len(expected.boxes))) - pairs.keys()):
            found.append(Departure(declared.boxes, None, want, apart[want].min(initial=np.inf), 0))
        for got in sorted(set(range(len(actual.boxes))) - set(pairs.values())):
            found.append(Departure(declared.boxes, got, None, apart[:, got].min(initial=np.inf), 0))
        return found


def describe(departure: Departure, actual: Found, expected: Found) -> str:
    want = departure.expected_row
    side, row = (actual, departure.actual_row) if want is None else (expected, want)
    box = ", ".join(f"{end:.1f}" for end in side.boxes[row])
    what = f"label {side.labels[row]} at ({box}) with score {side.scores[row]:.3f}"
    if departure.is_paired:
        return f"{what} is off by {departure.error:.3g} where {departure.allowed:.3g} is allowed"
    nearest = f" (the nearest with that label is {departure.error:.3g} px away)"
    verdict = "should not be there" if want is None else "is lost"
    return f"{what} {verdict}{nearest if departure.error < math.inf else ''}"
