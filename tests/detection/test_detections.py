"""Detections are paired before they are compared, and only true near-ties are excused."""

import numpy as np
import pytest

import opgraft
from opgraft.errors import FileError
from opgraft.onnx_model.metadata import detector
from opgraft.verification.comparison import TOLERANCES
from opgraft.verification.departures import DetectionStandard
from opgraft.verification.detections import judge_detections

SIZE, ROWS = (120, 160), 110


def listed(count=100, seed=0):
    """Return rows of (box, score, label, mask), with the third and fourth scores all but equal."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 90, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(15, 28, (count, 2))])
    scores = np.linspace(0.99, 0.2, count)
    scores[3:4] = scores[2:3] - 1e-6
    blob = np.outer(*[np.hanning(28)] * 2) ** 0.3
    return [
        [box, score, 1 + row % 50, blob]
        for row, (box, score) in enumerate(zip(boxes, scores, strict=True))
    ]


def outputs(rows, kind="soft", most=ROWS):
    def column(at, dtype, *shape):
        padded = np.zeros((1, most, *shape), dtype)
        padded[0, : len(rows)] = np.reshape([row[at] for row in rows], (len(rows), *shape))
        return padded

    boxes, masks = column(0, "f4", 4), column(3, "f4", 28, 28)
    if kind != "crops":
        masks = opgraft.paste_masks(masks, boxes, SIZE, binarize=0.5 if kind == "binary" else None)
    found = {"boxes": boxes, "scores": column(1, "f4"), "labels": column(2, "i8"), "masks": masks}
    return found | {"counts": np.array([len(rows)])}


def judge(actual, expected, precision="fp32", kind="soft", shaken=(), most=ROWS, of_expected=True):
    declared = detector.Detections(masks="masks", mask_kind=kind, score_threshold=0.05)
    standard = DetectionStandard(declared, precision, TOLERANCES[precision])
    sides = [
        s if isinstance(s, dict) else outputs(s, kind, most) for s in (actual, expected, *shaken)
    ]
    return {d.name: d for d in judge_detections(standard, *sides[:2], sides[2:], of_expected)}


def failed(found):
    return {name for name, difference in found.items() if not difference.passed}


def changed(rows, at, column, change):
    rows = [list(row) for row in rows]
    for row in np.atleast_1d(at):
        rows[row][column] = change(rows[row][column])
    return rows


@pytest.mark.parametrize("kind", ["soft", "binary", "crops"])
def test_near_equal_scores_may_swap_and_distant_ones_may_not(kind):
    rows = listed()
    found = judge([*rows[:2], rows[3], rows[2], *rows[4:]], rows, kind=kind)
    assert not failed(found) and found["boxes"].paired == 100
    assert "falling order" in judge([rows[1], rows[0], *rows[2:]], rows)["scores"].problem


@pytest.mark.parametrize("kind", ["soft", "binary", "crops"])
@pytest.mark.parametrize("row", [0, 50, 99])
@pytest.mark.parametrize(
    ("output", "column", "change"),
    [
        ("boxes", 0, lambda box: box + 0.05),
        ("boxes", 0, lambda box: box * np.nan),
        ("boxes", 2, lambda label: label + 60),
        ("scores", 1, lambda score: score + 1e-3),
        ("masks", 3, lambda mask: mask * 0.8),
    ],
)
def test_one_wrong_detection_fails_in_float32(kind, row, output, column, change):
    rows = listed()
    found = judge(changed(rows, row, column, change), rows, kind=kind, shaken=[rows])
    assert failed(found) == {output} and "1 of 100 detections differ" in found[output].problem


def test_a_lost_and_an_extra_object_are_named():
    rows = listed()
    assert "label 8 at" in (lost := judge(rows[:7] + rows[8:], rows)["boxes"].problem)
    assert "is lost" in lost and "should not be there" in judge(rows, rows[:-1])["boxes"].problem
    assert failed(judge([], rows[:1])) == {"boxes"} and not failed(judge([], []))


def test_padding_and_counts_are_checked():
    right, wrong = outputs(listed()), outputs(listed())
    wrong["masks"][0, -1, 0, 0] = 0.5
    assert "past its count" in judge(wrong, right)["masks"].problem
    assert failed(judge(right | {"counts": np.array([ROWS + 1])}, right)) == {"counts"}
    assert "shape" in judge(right | {"masks": right["masks"][..., 1:]}, right)["masks"].problem


def test_a_score_on_the_threshold_or_at_the_last_row_is_a_tie():
    rows = listed()
    found = judge(rows[:-1], changed(rows, 99, 1, lambda _: 0.050001))
    assert not failed(found) and found["boxes"].ties == 1
    other = changed(rows, 99, 2, lambda label: label + 60)
    assert not failed(judge(other, rows, most=100)) and failed(judge(other, rows))
    assert failed(judge(changed(rows, 99, 0, lambda box: box + 1), rows, most=100))


@pytest.mark.parametrize("of_expected", [True, False])
def test_a_choice_that_noise_changes_too_is_a_tie(of_expected):
    rows = listed()
    rival, elsewhere = (changed(rows, row, 0, lambda box: box + 2) for row in (10, 20))
    sides = (rival, rows) if of_expected else (rows, rival)
    assert failed(judge(*sides, shaken=[rows, elsewhere], of_expected=of_expected)) == {"boxes"}
    found = judge(*sides, shaken=[rows, rival], of_expected=of_expected)
    assert not failed(found) and found["boxes"].ties == 1


def test_a_little_sway_does_not_excuse_a_lost_object():
    rows = listed()
    swayed = changed(rows, 10, 0, lambda box: box + 0.05)
    assert failed(judge(rows[:10] + rows[11:], rows, shaken=[swayed])) == {"boxes"}


def test_a_box_that_ends_on_a_whole_pixel():
    def ending(at):  # once grown by 30 / 28, it reaches from 20 to 50
        return changed(listed(), 0, 0, lambda _: np.array([21, 21, 49, 49]) + at)

    found = judge(ending(1e-3), ending(-1e-3))
    assert not failed(found) and found["masks"].ties == 1
    blank = changed(ending(1e-3), 0, 3, lambda mask: mask * 0)
    assert failed(judge(blank, ending(-1e-3))) == {"masks"}


@pytest.mark.parametrize(("astray", "passes"), [(0, True), (5, True), (6, False)])
def test_in_float16_nineteen_of_twenty_pair_within_two_pixels(astray, passes):
    rows = listed()
    near = changed(rows, range(100), 0, lambda box: box + 0.7)
    boxes = judge(changed(near, range(astray), 0, lambda box: box + 1.5), rows, "fp16")["boxes"]
    assert (boxes.passed, boxes.paired, boxes.unpaired) == (passes, 100 - astray, astray)


def test_in_float16_wrong_masks_and_the_only_object_still_fail():
    rows = listed()
    moved = changed(rows, range(100), 0, lambda box: box + 0.7)
    assert not failed(judge(moved, rows, "fp16"))
    assert failed(judge(changed(moved, range(100), 3, lambda m: m * 0.5), rows, "fp16")) == {
        "masks"
    }
    assert failed(judge([], rows[:1], "fp16")) == {"boxes"}


def test_the_notes_of_format_version_1_stay_readable():
    stored = (
        '{"format_version":1,"boxes":"b","scores":"s","labels":"l","counts":"n","masks":"m",'
        '"mask_kind":"binary","mask_size":28,"score_threshold":0.05,"class_names":["none","cat"]}'
    )
    declared = detector.read_detections({detector.KEY: stored}, "bslnm")
    assert declared.outputs == list("bslmn") and declared.class_names[1] == "cat"
    assert detector.read_detections({detector.KEY: stored}, "bsl") is None
    for key, read in (
        (detector.KEY, lambda notes: detector.read_detections(notes, "bslnm")),
        (detector.IMAGES_KEY, detector.read_images),
    ):
        for text in (stored.replace(":1,", ":2,"), "{"):
            with pytest.raises(FileError, match="newer release"):
                read({key: text})


@pytest.mark.parametrize("white", [1, 255])
def test_a_photograph_is_stored_exactly_and_a_large_one_smaller(white):
    photo = np.random.default_rng(0).integers(0, 250, (3, 20, 30)).astype("f4") / 255 * white
    stored = detector.describe_images("x", [photo, np.ones((3, 100, 4096), "f4")])
    small, large = detector.read_images({detector.IMAGES_KEY: stored})["x"]
    assert np.array_equal(small, photo) and large.shape == (3, 25, 1024)
    batch = detector.as_batch([small], (2, 3, 20, 30))
    assert np.array_equal(batch, [photo, photo[..., ::-1]])
