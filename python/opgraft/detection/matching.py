"""Compares a detector's outputs as sets of detections: the `Comparator` for detectors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.metadata.detector import KEY, Detections, read_detections
from opgraft.operators.base.arrays import Array
from opgraft.verification.compare.comparator import NOISE_FACTOR
from opgraft.verification.compare.tolerances import TOLERANCES, OutputTolerance, Tolerances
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

# Two boxes with one label are the same object if no edge is further away than this.
_SAME_PIXELS, _SAME_SHARE = 4.0, 0.35
# A tied choice may take many runs to fall the other way. Many open ones would change in each.
_MOST_RUNS, _RUNS_WITHOUT_PROGRESS, _FEW = 16, 3, 12

Summary = dict[str, Array]  # a value for each paired detection


@dataclass(frozen=True)
class _Found:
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


def _by_image(record: Detections, outputs: Outputs) -> list[_Found]:
    images = []
    for image, count in enumerate(outputs[record.counts].tolist()):
        rows = {n: outputs[n][image, :count] for n in record.outputs if n != record.counts}
        boxes, scores = (rows[name].astype(np.float64) for name in (record.boxes, record.scores))
        is_full = count == outputs[record.scores].shape[1]
        images.append(_Found(rows, boxes, scores, rows[record.labels], is_full))
    return images


def _partners(found: _Found, other: _Found) -> Array:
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
    moved = shift and shift * _edges(masks[1])
    return float(np.maximum(apart.sum(dtype=np.float64) - moved, 0)) / area, mean


def _limits(table: dict[str, Limits], limit: OutputTolerance) -> Limits:
    return Limits(*(size * limit.factor for size in table.get(limit.precision, _COARSE)))


def _coarsest(record: Detections, tolerances: Tolerances) -> OutputTolerance:
    limits = (tolerances[name] for name in record.outputs if name in tolerances)
    return max(limits, key=lambda limit: TOLERANCES[limit.precision])


class _Image:
    """The errors of one image's detections, by the row of the expected one."""

    def __init__(
        self, record: Detections, limit: OutputTolerance, got: _Found, want: _Found
    ) -> None:
        self._record, self._limit, self._each = record, limit, _limits(_EACH, limit)
        self.got, self.want, self.partner = got, want, _partners(want, got)
        self.paired = np.flatnonzero(self.partner >= 0)
        self.errors, self._mask_means = self._errors(got, want, self.partner)
        self.allowed = {name: self._allowed(name, want) for name in self.errors}
        self.lost = set(np.flatnonzero(self.partner < 0).tolist())
        self.extra = set(range(len(got.boxes))) - set(self.partner.tolist())
        self._alone = self.alone
        self._accept_at_the_cut(self._each.score / 10)
        self.ties = self._alone - self.alone

    @property
    def alone(self) -> int:
        """A detection that became another is lost on one side and new on the other, but is one."""
        return max(len(self.lost), len(self.extra))

    def _allowed(self, name: str, found: _Found) -> Array:
        record = self._record
        if name in (record.boxes, record.keypoints):
            return self._each.of_boxes(found.sides)
        return np.full(
            len(found.boxes), self._each.mask if name == record.masks else self._each.score
        )

    def _errors(
        self, other: _Found, found: _Found, partner: Array
    ) -> tuple[dict[str, Array], Array]:
        """Measure each row of `found` that has a partner. Also return the masks' mean errors."""
        record, rows = self._record, np.flatnonzero(partner >= 0)
        errors = {name: np.zeros(len(partner)) for name in found.rows if name != record.labels}
        means = np.full(len(partner), np.nan)
        for name, error in errors.items():
            if name == record.masks:
                for row in rows:
                    masks = other.rows[name][partner[row]], found.rows[name][row]
                    boxes, exact = (other.boxes[partner[row]], found.boxes[row]), self._is_exact
                    error[row], means[row] = _mask_error(record, masks, boxes, exact)
            elif rows.size:
                own = found.rows[name][rows].astype(np.float64).reshape(len(rows), -1)
                apart = np.abs(other.rows[name][partner[rows]].reshape(own.shape) - own)
                if name == record.keypoints_scores:  # which are logits of any size
                    apart /= np.abs(own) + np.abs(own).mean() + np.finfo(float).tiny
                error[rows] = apart.max(axis=1, initial=0)
            error[np.isnan(error)] = np.inf
        return errors, means

    @property
    def _is_exact(self) -> bool:
        return self._limit.precision == "fp32"

    def _accept_at_the_cut(self, window: float) -> None:
        """A score that is this close to the threshold, or to a full list's last, is a tie."""
        got, want, threshold = self.got, self.want, self._record.score_threshold

        def was_cut(row: int) -> bool:
            if row == 0:  # an image's best detection needs the closest evidence
                return bool(want.scores[0] <= threshold + window)
            last = got.scores.min(initial=np.inf) if got.is_full else -np.inf
            return bool(want.scores[row] <= max(threshold + self._each.score, last + window))

        cut = max(threshold, want.scores.min(initial=np.inf) if want.is_full else -np.inf)
        self.lost = {row for row in self.lost if not was_cut(row)}
        self.extra = {
            row for row in self.extra if not threshold - window <= got.scores[row] <= cut + window
        }

    def shares(self, name: str) -> Array:
        return np.asarray(np.nan_to_num(self.errors[name] / self.allowed[name], posinf=np.inf))

    def wrong(self, name: str) -> int:
        alone = self.alone if name == self._record.boxes else 0
        return int((self.shares(name) > 1).sum()) + alone

    def admit(self, other: _Found) -> None:
        """Accept what the reference does as well when it gives `other`."""
        got, want, factor = self.got, self.want, NOISE_FACTOR * min(self._limit.factor, 1)
        doubtful = np.any([self.shares(name) > 0.5 for name in self.errors], axis=0)
        again, alike = _partners(want, other), _partners(got, other)
        moves, _ = self._errors(other, want, np.where(doubtful, again, -1))
        asked = np.isin(np.arange(len(alike)), [*self.partner[doubtful], *self.extra])
        gaps, _ = self._errors(other, got, np.where(asked, alike, -1))
        for name, allowed in self.allowed.items():
            np.maximum(allowed, factor * np.nan_to_num(moves[name], posinf=0), out=allowed)
        close = np.all([gaps[name] <= self._allowed(name, got) for name in gaps], axis=0)
        for row in np.flatnonzero(doubtful):
            if close[mine := self.partner[row]] and alike[mine] >= 0:
                for name, allowed in self.allowed.items():
                    allowed[row] = max(allowed[row], 2 * self.errors[name][row])

        self.lost -= set(np.flatnonzero(again < 0).tolist())
        is_new = (alike >= 0) & ~np.isin(alike, again)
        self.extra -= set(
            np.flatnonzero(is_new & (gaps[self._record.scores] <= 2 * self._each.score))
        )
        if (kept := np.flatnonzero(again >= 0)).size:
            usual = np.median(np.abs(other.scores[again[kept]] - want.scores[kept]))
            self._accept_at_the_cut(min(factor * usual, self._each.score))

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
        rows = self.paired[self.shares(self._record.boxes)[self.paired] <= 1]
        got, want, mine = self.got, self.want, self.partner[rows]
        found = {"score": want.scores[rows], "side": want.sides[rows]}
        found["edges"] = got.boxes[mine] - want.boxes[rows]
        found["scores"] = got.scores[mine] - want.scores[rows]
        found["masks"] = self._mask_means[rows]
        if masks := self._record.masks:
            found["mask sizes"] = np.where(
                np.isnan(found["masks"]), np.nan, self.errors[masks][rows]
            )
        if points := self._record.keypoints:
            moves = got.rows[points][mine, :, :2] - want.rows[points][rows, :, :2]
            found["keypoints"] = np.median(moves, axis=1)
        return found


class DetectionComparison:
    def __init__(
        self, record: Detections, limit: OutputTolerance, actual: Outputs, expected: Outputs
    ) -> None:
        self._record, self._limit = record, limit
        flaws = {name: self._flaw(name, actual, expected) for name in record.outputs}
        self._flaws = {name: flaw for name, flaw in flaws.items() if flaw}
        self._images: list[_Image] = []
        if not self._flaws:
            sides = zip(_by_image(record, actual), _by_image(record, expected), strict=True)
            with np.errstate(all="ignore"):
                self._images = [_Image(record, limit, *both) for both in sides]
        self._wrong: list[int] = []  # before each run under noise

    def _flaw(self, name: str, actual: Outputs, expected: Outputs) -> str | None:
        """Say what keeps an output from being read as detections."""
        record, got = self._record, actual.get(name)
        if got is None:
            return "the output is missing"
        if np.shape(got) != np.shape(expected[name]):
            return f"shape {np.shape(got)} against {np.shape(expected[name])}"
        if name == record.counts:
            most = np.shape(expected[record.scores])[1]
            return None if ((got >= 0) & (got <= most)).all() else f"it is outside 0 to {most}"
        slack = _limits(_EACH, self._limit).score
        for image, (rows, count) in enumerate(
            zip(got, actual.get(record.counts, ()), strict=False)
        ):
            if rows[count:].any():
                return f"image {image} has values past its count of {count}"
            if name == record.scores and (np.diff(rows[:count]) > slack).any():
                return f"those of image {image} are not in falling order"
        return None

    def _difference(self, name: str) -> Difference:
        images = self._images
        if not images or name not in images[0].errors:
            return Difference(name, name not in self._flaws, problem=self._flaws.get(name))
        wrong, total = [one.wrong(name) for one in images], sum(len(o.want.boxes) for o in images)
        ties = sum(one.ties for one in images) if name == self._record.boxes else 0
        agreeing = sum(int((one.shares(name)[one.paired] <= 1).sum()) for one in images)
        found = Difference(name, not any(wrong), wrong=sum(wrong), ties=ties, paired=agreeing)
        found = replace(
            found, unpaired=sum(wrong) + ties, witnesses=("tied choice",) if ties else ()
        )
        at = int(np.argmax([one.shares(name).max(initial=-1) for one in images]))
        if (image := images[at]).paired.size:
            row = int(image.shares(name).argmax())
            error, allowed = float(image.errors[name][row]), float(image.allowed[name][row])
            found = replace(found, error=error, allowed=allowed, index=(at, row))
        if found.passed:
            return found
        at = int(np.flatnonzero(wrong)[0])
        problem = (
            f"{sum(wrong)} of {total} detections differ; in image {at}, {images[at].fault(name)}"
        )
        # Lone detections have no measure, so they count as just outside the allowance.
        return replace(found, problem=problem, used=max(found.share, 2))

    def differences(self) -> list[Difference]:
        held_to = {"precision": self._limit.precision, "tolerance": self._limit.tolerance}
        with np.errstate(all="ignore"):
            return [replace(self._difference(name), **held_to) for name in self._record.outputs]  # type: ignore[arg-type]

    def admit(self, other: Outputs, witness: WitnessName) -> None:
        if other.keys() >= set(self._record.outputs):
            for image, found in zip(self._images, _by_image(self._record, other), strict=False):
                with np.errstate(all="ignore"):
                    image.admit(found)

    def needs_noise(self, runs: int) -> bool:
        self._wrong.append(wrong := max(found.wrong for found in self.differences()))
        stuck = runs >= _RUNS_WITHOUT_PROGRESS and self._wrong[-1 - _RUNS_WITHOUT_PROGRESS] == wrong
        return bool(self._images) and runs < _MOST_RUNS and not (stuck and not 0 < wrong <= _FEW)

    def summary(self) -> list[Summary]:
        with np.errstate(all="ignore"):
            return [image.summary() for image in self._images]


def _mean(name: str, what: str, errors: Array, limits: Array | float) -> Difference:
    """Fail if the mean error is beyond the limit by more than chance explains."""
    known = ~np.isnan(errors)
    if (count := int(known.sum())) < 3:
        return Difference(name, True)
    limit = float(np.broadcast_to(limits, errors.shape)[known].mean())
    mean, doubt = float(errors[known].mean()), float(errors[known].std(ddof=1)) / math.sqrt(count)
    # Student's t at about one chance in a thousand, which grows fast for few values.
    allowed = limit + doubt * (3.3 + 20 / (count - 2) ** 1.3)
    if abs(mean) <= allowed:
        used = min(max(abs(mean) - doubt, 0) / limit, 1) if limit else 0.0
        return Difference(
            name, True, abs(mean), allowed=allowed, paired=count, unpaired=0, used=used
        )
    problem = f"over {count} detections, {what} {mean:.3g} on average, where {limit:.3g} is allowed"
    used = abs(mean) / limit if limit else math.inf
    return Difference(
        name, False, abs(mean), allowed=allowed, wrong=count, problem=problem, used=used
    )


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
        return DetectionComparison(record, _coarsest(record, tolerances), actual, expected)

    def _means(self, pooled: Summary, limits: Limits) -> Iterator[Difference]:
        record, edge = self.record, limits.of_boxes(pooled["side"])
        for end, errors in zip(("left", "top", "right", "bottom"), pooled["edges"].T, strict=True):
            yield _mean(record.boxes, f"the {end} edge moves by", errors, _LEANING_SHARE * edge)
        yield _mean(record.boxes, "an edge is off by", np.abs(pooled["edges"]).mean(axis=1), edge)
        scores = pooled["scores"]
        yield _mean(record.scores, "the score changes by", scores, _LEANING_SHARE * limits.score)
        yield _mean(record.scores, "the score is off by", np.abs(scores), limits.score)
        if record.masks and "mask sizes" in pooled:
            yield _mean(
                record.masks, "the mask changes by", pooled["masks"], _LEANING_SHARE * limits.mask
            )
            yield _mean(record.masks, "the mask is off by", pooled["mask sizes"], limits.mask)
        if record.keypoints and "keypoints" in pooled:
            for axis, errors in zip("xy", pooled["keypoints"].T, strict=True):
                yield _mean(record.keypoints, f"{axis} moves by", errors, edge)

    def pool(self, summaries: Sequence[list[Summary]], tolerances: Tolerances) -> list[Difference]:
        """Errors that all lean one way, or that are all near their limit, are not rounding."""
        if not (images := [image for run in summaries for image in run]):
            return []
        keys = set.intersection(*map(set, images))
        pooled = {key: np.concatenate([image[key] for image in images]) for key in keys}
        confident = pooled["score"] >= pooled["score"].max(initial=0) / 2
        pooled = {key: values[confident] for key, values in pooled.items()}
        limits, worst = _limits(_MEAN, _coarsest(self.record, tolerances)), dict[str, Difference]()
        for found in self._means(pooled, limits):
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
