"""Judges a detector's outputs as sets of detections, whose order among near-equals is open."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from opgraft.verification.comparison import Difference, Outputs
from opgraft.verification.departures import Departure, DetectionStandard, describe
from opgraft.verification.near_ties import Ties
from opgraft.verification.pairing import by_image

# Below float32, this share of the detections may differ, and is counted.
_SPARED = {"fp32": 0.0, "tf32": 0.05, "fp16": 0.05, "bf16": 0.25, "int8": 0.25, "fp8": 0.25}
# However few there are, this many may rest on near-ties. In float32 any number may.
_FEW_TIES = 3


def _flaw(standard: DetectionStandard, name: str, actual: Outputs, expected: Outputs) -> str | None:
    """Say what keeps an output from being read as detections."""
    declared = standard.declared
    got, counts = actual.get(name), actual.get(declared.counts)
    if got is None:
        return "the output is missing"
    if np.shape(got) != np.shape(expected[name]):
        return f"shape {np.shape(got)} against {np.shape(expected[name])}"
    if name == declared.counts:
        most = np.shape(expected[declared.scores])[1]
        return None if ((got >= 0) & (got <= most)).all() else f"it is outside 0 to {most}"
    for image, (rows, count) in enumerate(zip(got, () if counts is None else counts, strict=False)):
        if rows[count:].any():
            return f"image {image} has values past its count of {count}"
        if name == declared.scores and (np.diff(rows[:count]) > standard.tolerance).any():
            return f"those of image {image} are not in falling order"
    return None


def _count(name: str, images: Iterable[Sequence[Departure]]) -> int:
    """A detection that became another is lost on one side and new on the other, but is one."""
    total = 0
    for departures in images:
        off = [d for d in departures if d.output == name and d.share > 1]
        lost, new = sum(d.actual_row is None for d in off), sum(d.expected_row is None for d in off)
        total += len(off) - min(lost, new)
    return total


def _may_be_ties(standard: DetectionStandard, count: int) -> bool:
    return standard.is_exact or count <= _FEW_TIES


def _verdict(standard: DetectionStandard, name: str, images: list[Ties], total: int) -> Difference:
    differing = _count(name, (image.departures for image in images))
    ties = differing - _count(name, (image.open for image in images))
    spared = int(_SPARED[standard.precision] * total)
    own = [(d, at) for at, image in enumerate(images) for d in image.departures if d.output == name]
    sound = sorted((item for item in own if item[0].share <= 1), key=lambda item: item[0].share)
    found = Difference(
        name,
        differing <= spared or (differing == ties and _may_be_ties(standard, ties)),
        ties=ties + sum(departure.shifted for departure, _ in sound),
        paired=len(sound) if own else None,
        unpaired=differing if own else None,
    )
    if sound:
        worst, at = sound[-1]
        found = replace(found, error=worst.error, allowed=worst.allowed, actual=worst.actual)
        found = replace(found, expected=worst.expected, index=(at, worst.expected_row or 0))
    if found.passed:
        # Those that could still be spared use none of the allowance.
        counted = sound[: max(len(sound) - max(spared - differing, 0), 0)]
        return replace(found, used=counted[-1][0].share if counted else 0.0)
    worst, at = max(
        (item for item in own if item[0].share > 1),
        key=lambda item: (item[0] in images[item[1]].open, item[0].share),
    )
    example = describe(worst, images[at].actual, images[at].expected)
    problem = f"{differing} of {total} detections differ; in image {at}, {example}"
    return replace(found, wrong=differing, problem=problem, used=math.inf)


def _judge_sets(
    standard: DetectionStandard,
    actual: Outputs,
    expected: Outputs,
    shaken: Iterable[Outputs],
    of_expected: bool,
) -> list[Difference]:
    declared, runs = standard.declared, iter(shaken)
    sides = zip(by_image(declared, actual), by_image(declared, expected), strict=True)
    images = [Ties(standard, *both) for both in sides]
    total = sum(len(image.expected.boxes) for image in images)
    # A score at the cut moves about as far as the others did.
    every = (departure for image in images for departure in image.departures)
    moves = [d.error for d in every if d.output == declared.scores and d.share <= 1]
    for image in images:
        image.excuse_the_cut(max(2 * max(moves, default=0), standard.tolerance / 10))
    unexplained = math.inf
    while True:
        found = [_verdict(standard, name, images, total) for name in declared.outputs]
        worst = max(difference.wrong for difference in found)
        before, unexplained = unexplained, sum(len(image.open) for image in images)
        # A tie may take several runs to fall the other way. Many at once would show in each.
        hopeless = before == unexplained > 4 * _FEW_TIES or not _may_be_ties(standard, worst)
        if not worst or hopeless or (run := next(runs, None)) is None:
            return found
        for image, again in zip(images, by_image(declared, run), strict=True):
            image.excuse_the_shaken(again, of_expected)


def judge_detections(
    standard: DetectionStandard,
    actual: Outputs,
    expected: Outputs,
    shaken: Iterable[Outputs] = (),
    of_expected: bool = True,
) -> list[Difference]:
    """`shaken` are one side's results on barely changed inputs, read only as far as needed."""
    flaws = {name: _flaw(standard, name, actual, expected) for name in standard.declared.outputs}
    with np.errstate(all="ignore"):
        found = [
            Difference(name, False, problem=flaw) for name, flaw in flaws.items() if flaw
        ] or _judge_sets(standard, actual, expected, shaken, of_expected)
    held_to = standard.precision, standard.tolerance
    return [replace(one, precision=held_to[0], tolerance=held_to[1]) for one in found]
