"""Compares a detector's outputs as sets of detections: the `Comparator` for detectors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.metadata.detector import KEY, Detections, read_detections
from opgraft.operators.base.arrays import Array
from opgraft.verification.compare import comparison
from opgraft.verification.compare.comparison import NOISY_RUNS, OutputTolerance, Tolerances
from opgraft.verification.reports import Difference, Feed, Outputs, WitnessName


class Limits(NamedTuple):
    pixels: float  # an edge of a box may move this far,
    share: float  # or this share of the box's longer side
    score: float
    mask: float

    def of_boxes(self, sides: Array) -> Array:
        return np.asarray(np.maximum(self.pixels, self.share * sides))


# For one detection, at the usual tolerance.
_EACH = {
    "fp32": Limits(0.01, 2e-4, 2e-4, 1e-3),
    "tf32": Limits(2, 0, 5e-3, 5e-3),
    "fp16": Limits(2, 0, 0.03, 0.03),
    "bf16": Limits(4, 0.05, 0.15, 0.15),
    "int8": Limits(4, 0.15, 0.15, 0.15),
    "fp8": Limits(4, 0.15, 0.15, 0.15),
}
# For the mean size of the errors of the confident detections. Their mean itself gets a share.
_FINE, _COARSE = Limits(0.1, 0.003, 0.005, 0.005), Limits(0.2, 0.007, 0.02, 0.015)
_MEAN = {"fp32": _EACH["fp32"], "tf32": _FINE, "fp16": _FINE}
_LEANING_SHARE = 0.5
_CONFIDENT_SHARE = 0.5  # of the best score

# Two boxes with one label are the same object if no edge is further away than this.
_SAME_PIXELS, _SAME_SHARE = 4.0, 0.35

# By output and wording: each paired detection's score, its error, and the limit for the mean.
Summary = dict[tuple[str, str], Array]


@dataclass(frozen=True)
class _Found:
    """One image's detections, without the padding."""

    rows: dict[str, Array]  # by output
    boxes: Array
    scores: Array
    labels: Array
    last: float  # the lowest score of a full list, below which more may have been cut off

    @property
    def sides(self) -> Array:
        """The longer side of each box."""
        return np.asarray(np.nan_to_num(self.boxes[:, 2:] - self.boxes[:, :2]).max(1, initial=0))

    def describe(self, row: int) -> str:
        box = ", ".join(f"{end:.1f}" for end in self.boxes[row])
        return f"label {self.labels[row]} at ({box}) with score {self.scores[row]:.3f}"


def _by_image(record: Detections, outputs: Outputs) -> list[_Found]:
    images = []
    for image, count in enumerate(outputs[record.counts].tolist()):
        rows = {n: outputs[n][image, :count] for n in record.outputs if n != record.counts}
        boxes, scores = (rows[name].astype(np.float64) for name in (record.boxes, record.scores))
        last = scores.min(initial=np.inf) if count == outputs[record.scores].shape[1] else -np.inf
        images.append(_Found(rows, boxes, scores, rows[record.labels], last))
    return images


def _distances(found: _Found, other: _Found) -> Array:
    """Measure every pair of detections. Up to 1, the two show the same object."""
    reach = np.maximum(_SAME_PIXELS, _SAME_SHARE * found.sides)[:, None]
    apart = np.abs(found.boxes[:, None] - other.boxes).max(axis=2, initial=0) / reach
    return np.where(found.labels[:, None] == other.labels, apart, np.inf)


def _partners(found: _Found, other: _Found) -> Array:
    """Return each detection's row in `other`, or -1. No tolerance changes the answer."""
    rows, others = np.nonzero((apart := _distances(found, other)) <= 1)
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


def _mask_error(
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
    moved = 0.0
    if shift:  # each pixel of it changes the mask by at most the sum of its edges
        padded = np.pad(masks[1].astype(np.float32), 1)
        moved = shift * sum(float(np.abs(np.diff(padded, axis=axis)).sum()) for axis in (0, 1))
    return float(np.maximum(apart.sum(dtype=np.float64) - moved, 0)) / area, mean


def _limits(table: dict[str, Limits], limit: OutputTolerance) -> Limits:
    return Limits(*(size * limit.factor for size in table.get(limit.precision, _COARSE)))


class _Image:
    """The errors of one image's detections, by the row of the expected one."""

    def __init__(self, record: Detections, limit: OutputTolerance, *sides: _Found) -> None:
        self._record, self._limit, self._each = record, limit, _limits(_EACH, limit)
        self.got, self.want = got, want = sides
        self.partner = _partners(want, got)
        self.paired = np.flatnonzero(self.partner >= 0)
        self.errors, self._mask_means = self._errors(got, self.partner)
        self._near = edge = self._each.of_boxes(want.sides)
        sizes = {record.boxes: edge, record.keypoints: edge, record.masks: self._each.mask}
        self.allowed = {n: np.full_like(edge, sizes.get(n, self._each.score)) for n in self.errors}
        self.lost = set(np.flatnonzero(self.partner < 0).tolist())
        self.extra = set(range(len(got.boxes))) - set(self.partner.tolist())

    def _errors(self, other: _Found, partner: Array) -> tuple[dict[str, Array], Array]:
        """Measure each expected row that has a partner. Also return the masks' mean errors."""
        record, want, rows = self._record, self.want, np.flatnonzero(partner >= 0)
        errors = {name: np.zeros(len(partner)) for name in want.rows if name != record.labels}
        means, exact = np.full(len(partner), np.nan), self._limit.precision == "fp32"
        for name, error in errors.items():
            if name == record.masks:
                for row in rows:
                    masks = other.rows[name][partner[row]], want.rows[name][row]
                    boxes = other.boxes[partner[row]], want.boxes[row]
                    error[row], means[row] = _mask_error(record, masks, boxes, exact)
            elif rows.size:
                own = want.rows[name][rows].astype(np.float64).reshape(len(rows), -1)
                apart = np.abs(other.rows[name][partner[rows]].reshape(own.shape) - own)
                if name == record.keypoints_scores:  # which are logits of any size
                    apart /= np.abs(own) + np.abs(own).mean() + np.finfo(float).tiny
                error[rows] = apart.max(axis=1, initial=0)
            error[np.isnan(error)] = np.inf
        return errors, means

    def shares(self, name: str) -> Array:
        return np.asarray(np.nan_to_num(self.errors[name] / self.allowed[name], posinf=np.inf))

    def wrong(self, name: str) -> int:
        """A detection that became another is lost on one side and new on the other, but is one."""
        alone = max(len(self.lost), len(self.extra)) if name == self._record.boxes else 0
        return int((self.shares(name) > 1).sum()) + alone

    def accept_ties(self, choices_are_known: bool) -> None:
        """A score that is close to the threshold, or to a full list's last, is a tie."""
        got, want, window = self.got, self.want, self._each.score / 10
        threshold = self._record.score_threshold
        if (want.scores < threshold - window).any():  # then it is not the reference's own
            threshold = 0.0
        # An unsure detection that may be lost may also move, or become another.
        near = threshold + self._each.score
        unsure = min(near, _CONFIDENT_SHARE * want.scores.max(initial=0))
        for name in self.allowed.keys() - {self._record.scores}:
            errors = np.nan_to_num(self.errors[name], posinf=0) * (want.scores < unsure)
            self.allowed[name] = np.maximum(self.allowed[name], 2 * errors)
        gone = {row for row in self.lost if want.scores[row] < unsure}
        new = [r for r in self.extra if got.scores[r] < unsure and np.isfinite(got.boxes[r]).all()]
        self.lost, self.extra = self.lost - gone, self.extra - set(new[: len(gone)])
        if choices_are_known:
            return
        cuts = np.full(len(want.scores), max(near, got.last + window))
        cuts[:1] = threshold + window  # an image's best detection needs the closest evidence
        self.lost = {row for row in self.lost if want.scores[row] > cuts[row]}
        low, high = threshold - window, max(threshold, want.last) + window
        self.extra = {row for row in self.extra if not low <= got.scores[row] <= high}

    def admit(self, other: _Found) -> None:
        """Accept what the reference does as well when it gives `other`."""
        doubtful = np.any([self.shares(name) > 0.5 for name in self.errors], axis=0)
        again, alike = _partners(self.want, other), _partners(self.got, other)
        moves, _ = self._errors(other, np.where(doubtful, again, -1))
        factor = comparison.NOISE_FACTOR * min(self._limit.factor, 1)
        for name, allowed in self.allowed.items():
            np.maximum(allowed, factor * np.nan_to_num(moves[name], posinf=0), out=allowed)
        self.lost -= set(np.flatnonzero(again < 0).tolist())
        new = np.flatnonzero((alike >= 0) & ~np.isin(alike, again))
        close = np.abs(other.scores[alike[new]] - self.got.scores[new]) <= 2 * self._each.score
        self.extra -= set(new[close].tolist())
        # Without NMS, a second detection of an object can take score from the first, or give it.
        swings, kept = np.zeros(len(again)), again >= 0
        swings[kept] = factor * np.abs(other.scores[again[kept]] - self.want.scores[kept])
        for rows, found in ((self.extra, self.got), (self.lost, self.want)):
            room = ((_distances(found, self.want) <= 1) * swings).max(axis=1, initial=0)
            rows.difference_update(np.flatnonzero((found.scores <= room) & (room > 0)).tolist())

    def fault(self, name: str) -> str:
        """Describe the detection that is most plainly wrong."""
        if name == self._record.boxes and self.lost:
            return f"{self.want.describe(min(self.lost))} is lost"
        if name == self._record.boxes and self.extra:
            return f"{self.got.describe(min(self.extra))} should not be there"
        row = int(self.shares(name).argmax())
        error, allowed = self.errors[name][row], self.allowed[name][row]
        return f"{self.want.describe(row)} is off by {error:.3g} where {allowed:.3g} is allowed"

    def summary(self) -> Summary:
        """A pair that is far apart is another choice, and is judged alone."""
        record, got, want, limits = self._record, self.got, self.want, _limits(_MEAN, self._limit)
        rows = self.paired[self.errors[record.boxes][self.paired] <= self._near[self.paired]]
        mine, edge, found = self.partner[rows], limits.of_boxes(want.sides[rows]), Summary()

        def add(name: str, what: str, errors: Array, limit: Array | float) -> None:
            found[name, what] = np.array(np.broadcast_arrays(want.scores[rows], errors, limit))

        edges, scores = got.boxes[mine] - want.boxes[rows], got.scores[mine] - want.scores[rows]
        for end, errors in zip(("left", "top", "right", "bottom"), edges.T, strict=True):
            add(record.boxes, f"the {end} edge moves by", errors, _LEANING_SHARE * edge)
        add(record.boxes, "an edge is off by", np.abs(edges).mean(axis=1), edge)
        add(record.scores, "the score changes by", scores, _LEANING_SHARE * limits.score)
        add(record.scores, "the score is off by", np.abs(scores), limits.score)
        if masks := record.masks:
            means = self._mask_means[rows]
            add(masks, "the mask changes by", means, _LEANING_SHARE * limits.mask)
            sizes = np.where(np.isnan(means), np.nan, self.errors[masks][rows])
            add(masks, "the mask is off by", sizes, limits.mask)
        if points := record.keypoints:
            moves = np.median(got.rows[points][mine] - want.rows[points][rows], axis=1)
            add(points, "x moves by", moves[:, 0], edge)
            add(points, "y moves by", moves[:, 1], edge)
        return found


class DetectionComparison:
    def __init__(
        self, record: Detections, limit: OutputTolerance, actual: Outputs, expected: Outputs
    ) -> None:
        self._record, self._limit = record, limit
        self._flaws = {name: self._flaw(name, actual, expected) for name in record.outputs}
        self._images: list[_Image] = []
        if not any(self._flaws.values()):
            sides = zip(_by_image(record, actual), _by_image(record, expected), strict=True)
            self._images = [_Image(record, limit, *both) for both in sides]
        self._wrong: list[int] = []  # before each run under noise

    def _flaw(self, name: str, actual: Outputs, expected: Outputs) -> str | None:
        """Say what keeps an output from being read as detections."""
        record, slack = self._record, _limits(_EACH, self._limit).score
        if (got := actual.get(name)) is None:
            return "the output is missing"
        if np.shape(got) != np.shape(expected[name]):
            return f"shape {np.shape(got)} against {np.shape(expected[name])}"
        if name == record.counts:
            most = np.shape(expected[record.scores])[1]
            return None if ((got >= 0) & (got <= most)).all() else f"it is outside 0 to {most}"
        for image, count in enumerate(actual.get(record.counts, ())[: len(got)]):
            if got[image, count:].any():
                return f"image {image} has values past its count of {count}"
            if name == record.scores and (np.diff(got[image, :count]) > slack).any():
                return f"those of image {image} are not in falling order"
        return None

    def _difference(self, name: str) -> Difference:
        images, limit, flaw = self._images, self._limit, self._flaws[name]
        found = Difference(name, not flaw, precision=limit.precision, tolerance=limit.tolerance)
        if not images or name not in images[0].errors:
            return replace(found, problem=flaw)
        wrong, total = [one.wrong(name) for one in images], sum(len(o.partner) for o in images)
        agreeing = sum(int((one.shares(name)[one.paired] <= 1).sum()) for one in images)
        found = replace(found, wrong=sum(wrong), paired=agreeing, unpaired=sum(wrong))
        at = int(np.argmax([one.shares(name).max(initial=-1) for one in images]))
        if (image := images[at]).paired.size:
            row = int(image.shares(name).argmax())
            error, allowed = float(image.errors[name][row]), float(image.allowed[name][row])
            found = replace(found, error=error, allowed=allowed, index=(at, row))
        if not any(wrong):
            return found
        at = int(np.flatnonzero(wrong)[0])
        text = f"{sum(wrong)} of {total} detections differ; in image {at}, {images[at].fault(name)}"
        # Lone detections have no measure, so they count as just outside the allowance.
        return replace(found, passed=False, problem=text, used=max(found.share, 2))

    def differences(self) -> list[Difference]:
        return list(map(self._difference, self._record.outputs))

    def admit(self, other: Outputs, witness: WitnessName) -> None:
        if other.keys() >= set(self._record.outputs):
            for image, found in zip(self._images, _by_image(self._record, other), strict=False):
                image.admit(found)

    def accept_ties(self, choices_are_known: bool) -> None:
        for image in self._images:
            image.accept_ties(choices_are_known)

    def needs_noise(self, runs: int) -> bool:
        self._wrong.append(wrong := max(found.wrong for found in self.differences()))
        stuck = runs >= NOISY_RUNS and self._wrong[-1 - NOISY_RUNS] == wrong
        may_help = not stuck or 0 < wrong <= comparison.FEW_DIFFERENCES
        return bool(self._images) and runs < comparison.MOST_NOISY_RUNS and may_help

    def summary(self) -> list[Summary]:
        return [image.summary() for image in self._images]


def _mean(name: str, what: str, errors: Array, limits: Array) -> Difference:
    """Fail if the mean error is beyond the limit by more than chance explains."""
    if (count := len(errors)) < 3:
        return Difference(name, True)
    mean, limit = float(errors.mean()), float(limits.mean())
    doubt = float(errors.std(ddof=1)) / math.sqrt(count)
    # Student's t at about one chance in a thousand, which grows fast for few values.
    allowed = limit + doubt * (3.3 + 20 / (count - 2) ** 1.3)
    found = Difference(name, abs(mean) <= allowed, abs(mean), allowed=allowed)
    if found.passed:
        return replace(found, paired=count, unpaired=0)
    problem = f"over {count} detections, {what} {mean:.3g} on average, where {limit:.3g} is allowed"
    return replace(found, wrong=count, problem=problem, used=found.share)


@dataclass(frozen=True)
class DetectionComparator:
    record: Detections

    def _present(self, outputs: Outputs) -> Detections | None:
        """Saved results may lack the masks, for example."""
        return read_detections({KEY: self.record.model_dump_json()}, outputs)

    def select(self, expected: Outputs) -> list[str]:
        record = self._present(expected)
        return record.outputs if record else []

    def compare(
        self, feed: Feed, actual: Outputs, expected: Outputs, tolerances: Tolerances
    ) -> DetectionComparison:
        record = self._present(expected) or self.record
        limits = (tolerances[name] for name in record.outputs if name in tolerances)
        coarsest = max(limits, key=lambda limit: comparison.TOLERANCES[limit.precision])
        return DetectionComparison(record, coarsest, actual, expected)

    def pool(self, summaries: Sequence[list[Summary]], tolerances: Tolerances) -> list[Difference]:
        """Errors that all lean one way, or that are all near their limit, are not rounding."""
        images, worst = [image for run in summaries for image in run], dict[str, Difference]()
        for key in dict.fromkeys(key for image in images for key in image):
            scores, errors, limits = np.hstack([image[key] for image in images if key in image])
            confident = (scores >= _CONFIDENT_SHARE * scores.max(initial=0)) & ~np.isnan(errors)
            found = _mean(*key, errors[confident], limits[confident])
            worst[found.name] = max(worst.get(found.name, found), found, key=lambda one: one.share)
        return list(worst.values())

    def why_empty(self, expected: Outputs) -> str | None:
        if self.record.counts not in expected or np.any(expected[self.record.counts]):
            return None
        return (
            "the model detected nothing in any image tried, which proves nothing; pass `inputs` "
            "with images in which it finds objects"
        )


def comparator_for(model: ir.Model) -> DetectionComparator | None:
    """Return the comparator for a model that records that it is a detector."""
    record = read_detections(model.metadata_props, list(map(editing.name, model.graph.outputs)))
    return DetectionComparator(record) if record else None
