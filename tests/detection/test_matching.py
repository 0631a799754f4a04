"""Detections are paired before they are compared, and none is forgiven without a witness."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opgraft
from tests.helpers import models

pytestmark = pytest.mark.filterwarnings("ignore::opgraft.OpgraftWarning")

SIZE, ROWS = (120, 160), 110
BOX, SCORE, LABEL, MASK = range(4)
# Each makes an exact zero in that precision, which is then added to the scores.
ZEROS = {
    "fp32": ("zero = Identity(z)", {"z": np.float32(0)}),
    "fp16": ("zero = Cast<to = 1>(z)", {"z": np.float16(0)}),
    "int8": ("zero = DequantizeLinear(z, one)", {"z": np.int8(0), "one": np.float32(1)}),
}
# The same in fp16, but as a difference of large numbers, which rounding moves by about 0.1.
UNSTABLE_ZERO = (
    "sum = MatMul(a, w) wide = Cast<to = 1>(z) zero = Add(sum, wide)",
    {"a": np.float32([[60, -60]]), "w": np.float32([[1], [1]]), "z": np.float16(0)},
)


def listed(count=100, seed=0):
    """Return rows of (box, score, label, mask), with the third and fourth scores all but equal."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 90, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(15, 28, (count, 2))])
    scores = np.linspace(0.99, 0.25, count)
    scores[3:4] = scores[2:3] - 1e-6
    blob = np.outer(*[np.hanning(28)] * 2) ** 0.3
    return [[boxes[row], scores[row], 1 + row % 50, blob] for row in range(count)]


def outputs(rows, kind="crops", most=ROWS):
    def column(at, dtype, *shape):
        padded = np.zeros((1, most, *shape), dtype)
        padded[0, : len(rows)] = np.reshape([row[at] for row in rows], (len(rows), *shape))
        return padded

    boxes, masks = column(BOX, "f4", 4), column(MASK, "f4", 28, 28)
    if kind != "crops":
        masks = opgraft.paste_masks(masks, boxes, SIZE, binarize=0.5 if kind == "binary" else None)
    found = {"boxes": boxes, "scores": column(SCORE, "f4"), "labels": column(LABEL, "i8")}
    return found | {"masks": masks, "counts": np.array([len(rows)])}


def echo(example, precision, kind):
    """Return a detector that gives its inputs back."""
    types = {"float32": "float", "int64": "int64", "bool": "bool"}
    declared = [f"{types[v.dtype.name]}{list(v.shape)} {{0}}{name}" for name, v in example.items()]
    inputs, results = (", ".join(declared).format(prefix) for prefix in ("in_", ""))
    copies = " ".join(f"{name} = Identity(in_{name})" for name in example if name != "scores")
    zero, constants = ZEROS.get(precision, UNSTABLE_ZERO)
    if precision == "unstable":  # as in a real detector, the boxes are in fp16 too
        copies = copies.replace("Identity(in_boxes)", "Add(in_boxes, wide)")
    text = f"({inputs}) => ({results}) {{ {zero} scores = Add(in_scores, zero) {copies} }}"
    model = models.parse(text, **constants)
    record = {"input": None, "masks": "masks", "mask_kind": kind, "score_threshold": 0.05}
    model.metadata_props.add(key="opgraft.detections", value=json.dumps(record))
    return model


def verified(actual, expected, precision="fp32", kind="crops", most=ROWS, **options):
    """Each side is one image's rows or outputs, or a tuple of those."""
    actual, expected = (
        [one if isinstance(one, dict) else outputs(one, kind, most) for one in side]
        for side in ((side if isinstance(side, tuple) else [side]) for side in (actual, expected))
    )
    inputs = [{f"in_{name}": value for name, value in one.items()} for one in actual]
    return opgraft.verify(echo(actual[0], precision, kind), inputs, expect=expected, **options)


def judge(*sides, **options):
    return {found.name: found for found in verified(*sides, **options).cases[0].outputs}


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
    assert not failed(found) and found["boxes"].paired == 100 and not found["boxes"].witnesses
    assert "falling order" in judge([rows[1], rows[0], *rows[2:]], rows)["scores"].problem


@pytest.mark.parametrize(("kind", "row"), [("soft", 0), ("binary", 50), ("crops", 99)])
@pytest.mark.parametrize(
    ("output", "column", "change"),
    [
        ("boxes", BOX, lambda box: box + 0.05),
        ("boxes", BOX, lambda box: box * np.nan),
        ("boxes", LABEL, lambda label: label + 60),
        ("scores", SCORE, lambda score: score + 1e-3),
        ("masks", MASK, lambda mask: mask * 0.8),
    ],
)
def test_one_wrong_detection_fails_in_float32(kind, row, output, column, change):
    rows = listed()
    found = judge(changed(rows, row, column, change), rows, kind=kind)
    assert failed(found) == {output} and "1 of 100 detections differ" in found[output].problem


@pytest.mark.parametrize("precision", ZEROS)
def test_a_lost_and_an_extra_object_are_named_in_every_precision(precision):
    rows = listed()
    lost = judge(rows[:7] + rows[8:], rows, precision=precision)["boxes"].problem
    assert "label 8 at" in lost and "is lost" in lost
    assert "should not be there" in judge(rows, rows[:-1], precision=precision)["boxes"].problem
    assert failed(judge([], rows[:1], precision=precision)) == {"boxes"}


def test_two_empty_lists_agree_and_show_nothing():
    report = verified([], [])
    assert not report.cases[0].failures and not report.passed
    assert "detected nothing" in report.warnings[0]


def test_padding_and_counts_are_checked():
    right, wrong = outputs(listed()), outputs(listed())
    wrong["masks"][0, -1, 0, 0] = 0.5
    assert "past its count" in judge(wrong, right)["masks"].problem
    assert failed(judge(right | {"counts": np.array([ROWS + 1])}, right)) == {"counts"}
    assert "shape" in judge(right | {"masks": right["masks"][..., 1:]}, right)["masks"].problem


def test_a_score_on_the_threshold_or_at_the_last_row_is_a_tie():
    rows = listed()
    found = judge(rows[:-1], changed(rows, 99, SCORE, lambda _: 0.050001))["boxes"]
    assert found.passed and (found.ties, found.witnesses) == (1, ("tied choice",))
    other = changed(rows, 99, LABEL, lambda label: label + 60)
    assert not failed(judge(other, rows, most=100)) and failed(judge(other, rows))
    assert failed(judge(changed(rows, 99, BOX, lambda box: box + 1), rows, most=100))


def test_a_box_that_ends_on_a_whole_pixel():
    def ending(at):  # once grown by 30 / 28, it reaches from 20 to 50
        return changed(listed(), 0, BOX, lambda _: np.array([21, 21, 49, 49]) + at)

    assert not failed(judge(ending(1e-3), ending(-1e-3), kind="soft"))
    blank = changed(ending(1e-3), 0, MASK, lambda mask: mask * 0)
    assert failed(judge(blank, ending(-1e-3), kind="soft")) == {"masks"}


def test_in_float16_one_box_may_move_two_pixels_and_none_further():
    rows = listed()
    assert verified(changed(rows, 9, BOX, lambda box: box + 1.9), rows, "fp16").passed
    boxes = judge(changed(rows, 9, BOX, lambda box: box + 2.2), rows, precision="fp16")["boxes"]
    assert (boxes.passed, boxes.paired, boxes.unpaired) == (False, 99, 1)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        (BOX, lambda box: box + np.array([1.9, 0, 1.9, 0]), "edge moves by 1.9"),
        (BOX, lambda box: box + np.sin(1000 * box), "an edge is off by"),
        (SCORE, lambda score: score - 0.025, "the score changes by -0.025"),
        (MASK, lambda mask: mask * 0.97, "the mask changes by"),
    ],
)
def test_errors_that_lean_one_way_or_are_all_large_fail(precision, column, change, message):
    images = tuple(listed(4, seed) for seed in range(8))
    report = verified(
        tuple(changed(r, range(4), column, change) for r in images), images, precision
    )
    *each, together = report.cases
    assert not report.passed and not any(case.failures for case in each)
    assert message in together.failures[0].problem


def test_every_score_a_quarter_lower_fails_in_int8():
    rows = listed()[70:]
    assert not verified(changed(rows, range(30), SCORE, lambda s: s * 0.75), rows, "int8").passed


DAMAGES = [
    lambda rows: rows[1:],
    lambda rows: changed(rows, 0, LABEL, lambda label: label + 60),
    lambda rows: changed(rows, 0, BOX, lambda box: box + 30),
    lambda rows: [*rows[1:], [rows[0][BOX] + 30, *rows[-1][1:]]],
]


@settings(max_examples=40)
@given(
    precision=st.sampled_from(list(ZEROS)),
    damage=st.sampled_from(DAMAGES),
    count=st.integers(1, 100),
    spread=st.floats(0.02, 0.6),
    is_full=st.booleans(),
)
def test_the_best_detection_is_never_forgiven_without_a_witness(
    precision, damage, count, spread, is_full
):
    rows = listed(count, count)
    for row, score in zip(rows, np.linspace(0.7, 0.7 - spread, count), strict=True):
        row[SCORE] = score
    report = verified(damage(rows), rows, precision, most=count if is_full else ROWS)
    assert not report.passed


@settings(max_examples=12)
@given(seed=st.integers(0, 1000), precision=st.sampled_from(list(ZEROS)))
def test_a_lower_tolerance_is_never_kinder_to_detections(seed, precision):
    rng, rows = np.random.default_rng(seed), listed(12, seed)
    size = 10 ** rng.uniform(-3, 1)
    moved = changed(rows, range(12), BOX, lambda box: box + rng.normal(0, size, 4))
    moved = moved[: rng.integers(11, 13)]
    verdicts = [
        verified(moved, rows, precision, tolerance=t).passed for t in (1e-4, 0.01, 0.03, 0.5)
    ]
    assert verdicts == sorted(verdicts)


def test_a_record_cannot_excuse_lost_objects_with_a_threshold_of_its_own():
    actual, expected = outputs(listed(20)[:1]), outputs(listed(20))
    model = echo(actual, "fp16", "crops")
    model.metadata_props[0].value = model.metadata_props[0].value.replace("0.05", "0.98")
    inputs = {f"in_{name}": value for name, value in actual.items()}
    assert not opgraft.verify(model, inputs, expect=expected).passed


@pytest.mark.parametrize(("column", "change"), [(BOX, lambda b: b + 3), (LABEL, lambda n: n + 60)])
def test_only_an_unsure_detection_at_the_threshold_may_become_another(column, change):
    for score, passed in ((0.07, True), (0.1, False)):
        rows = changed(listed(20), 19, SCORE, lambda _, score=score: score)
        boxes = judge(changed(rows, 19, column, change), rows, precision="fp16")["boxes"]
        assert (boxes.passed, boxes.witnesses) == (passed, ("tied choice",) * passed)


@pytest.mark.parametrize(
    ("model", "score", "passes"),
    [("unstable", 0.1, True), ("unstable", 0.6, False), ("fp16", 0.1, False)],
)
def test_a_duplicate_may_have_only_the_score_by_which_its_object_is_unstable(model, score, passes):
    (first,) = listed(1)
    found = judge([first, [first[BOX] + 1, score, *first[LABEL:]]], [first], model)["boxes"]
    assert (found.passed, "unstable value" in found.witnesses) == (passes, passes)
