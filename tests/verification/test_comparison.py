import numpy as np
import pytest

from opgraft.verification.comparison import compare_output

SCORES = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)
SCORES_OF_MANY = np.random.default_rng(1).normal(size=(100, 8)).astype(np.float32)
MASK = np.arange(40) >= 10


@pytest.mark.parametrize(
    ("actual", "expected", "passed"),
    [
        ([1.0, np.nan], [1.0, 2.0], False),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, np.nan, np.inf], [1.0, np.nan, np.inf], True),
        ([1.0, -np.inf], [1.0, np.inf], False),
        ([1.0, 1e30], [1.0, np.inf], False),
        ([1.0, 2.0001], [1.0, 2.0], True),
        ([1.0, 2.01], [1.0, 2.0], False),
        ([0.0, 0.0], [1e-4, 1e-4], False),
        ([1, 2**62 + 1], [1, 2**62], False),
        ([1.0], [[1.0]], False),
    ],
)
def test_the_comparison(actual, expected, passed):
    assert compare_output("y", np.array(actual), np.array(expected), 2e-4, 1e-3).passed == passed


def test_only_values_on_a_threshold_may_go_either_way():
    actual, expected, nudged = np.array([[1.0, 1, 0], [0, 0, 0], [1, 0, 0]])
    difference = compare_output("y", actual, expected, 2e-4, 1.0, [nudged])
    assert (difference.ties, difference.wrong, difference.index) == (1, 1, (1,))


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("fill", [-100, -1e4, -65504, -1e9, 1e9, -3.4e38, -np.inf])
def test_a_fill_sets_no_scale(fill, added):
    def masked(scores):
        return np.where(MASK, np.float32(fill) + scores * added, scores)

    wrong = compare_output("y", masked(SCORES * np.where(MASK, 1, -1)), masked(SCORES), 3e-2)
    assert not wrong.passed and wrong.cosine == pytest.approx(-1)
    assert compare_output("y", masked(SCORES * 1.005), masked(SCORES), 3e-2).passed


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1, 1e8, 1e30])
def test_an_output_is_judged_on_its_own_scale(size):
    assert compare_output("y", SCORES * size * 1.0001, SCORES * size, 2e-4).passed
    assert not compare_output("y", SCORES * size * 1.001, SCORES * size, 2e-4).passed


def test_rare_values_set_the_scale_of_a_sparse_output():
    expected = np.zeros(1 << 20, np.float32)
    expected[[3, 70_001]] = 5, 7
    assert compare_output("y", expected + 1e-5, expected, 2e-4).passed
    assert not compare_output("y", expected + 1e-2, expected, 2e-4).passed


@pytest.mark.parametrize("shape", [(6, 40), (240,), (240, 1), (2, 3, 40), (1, 6, 4, 10)])
@pytest.mark.parametrize("offset", [-1000, 100, 1000])
def test_a_shared_offset_hides_nothing(offset, shape):
    scores = SCORES.reshape(shape)
    wrong = compare_output("y", offset - scores, offset + scores, 3e-2)
    assert not wrong.passed and wrong.cosine == pytest.approx(-1, abs=1e-4)
    # A shift of them all changes no class's rank or probability.
    assert compare_output("y", offset + scores + 0.5, offset + scores, 3e-2).passed


def test_an_offset_for_each_row_hides_nothing():
    offsets = np.arange(1, 7, dtype=np.float32)[:, None] * 500
    assert not compare_output("y", offsets + SCORES * 1.05, offsets + SCORES, 2e-4).passed


def test_top1_counts_rows_and_accepts_equal_bests():
    expected = np.array([[1, 2, 2], [3, 1, 0], [0, 1, 2], [0, 5, 1]], np.float32)
    actual = np.array([[1, 2, 2.1], [3, 1, 0], [2, 1, 0], [0, 5, 1]], np.float32)
    assert compare_output("y", actual, expected, 0.1).top1 == 0.75


def test_the_worst_place_is_found_in_a_large_output():
    expected = np.random.default_rng(0).normal(size=(3, 700, 500)).astype(np.float32)
    actual = expected.copy()
    actual[2, 650, 7] += 1
    found = compare_output("y", actual, expected, 2e-4)
    assert (found.index, found.wrong) == ((2, 650, 7), 1)


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        ([SCORES], [SCORES, SCORES], "a sequence of 1 against a sequence of 2"),
        (None, SCORES, "no value against (6, 40)"),
        (SCORES[:5], SCORES, "shape (5, 40) against (6, 40)"),
        ([{1: 0.5}], [{2: 0.5}], "a map with the keys [1] against a map with the keys [2]"),
        (np.array(["a"], object), np.array(["b"], object), "the strings differ"),
    ],
)
def test_values_of_another_kind(actual, expected, problem):
    assert compare_output("y", actual, expected, 2e-4).problem == problem
    assert compare_output("y", expected, expected, 2e-4).passed


def test_a_sequence_is_compared_item_by_item():
    found = compare_output("y", [SCORES, -SCORES], [SCORES, SCORES], 2e-4)
    assert not found.passed and found.index[0] == 1
    assert not compare_output("y", [{1: 0.5, 2: 0.5}], [{1: 0.4, 2: 0.6}], 2e-4).passed


def test_a_few_elements_that_rounded_weights_move_as_far_are_excused():
    def moved(rows, by):
        return SCORES_OF_MANY + np.where(np.arange(100)[:, None] < rows, by, 0)

    def judge(actual, nudged):
        return compare_output("y", actual, SCORES_OF_MANY, 3e-2, nudged=[nudged] * 3)

    excused = judge(moved(2, 0.5), moved(2, 0.1))
    assert excused.passed and excused.sensitive == 16
    assert judge(moved(3, 0.5), moved(2, 0.1)).wrong == 8  # a row that is not sensitive
    assert not judge(moved(2, 1.0), moved(2, 0.1)).passed  # further than rounding explains
    assert not judge(moved(2, np.inf), moved(2, np.inf)).passed
    assert judge(moved(6, 0.5), moved(6, 0.1)).wrong == 48  # no longer a few


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_masks_that_add_up_set_no_scale(fill):
    fills = np.float32(fill) * (np.arange(40) // 10)
    assert not compare_output("y", fills - SCORES, fills + SCORES, 3e-2).passed


@pytest.mark.parametrize("axis", [0, 1])
def test_scores_beside_boxes_and_ids_have_their_own_scale(axis):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.uniform(0, 640, (50, 4)), rng.uniform(0, 1, 50), np.arange(5001, 5051)]

    def judge(change):
        actual, expected = (
            np.moveaxis(a, 1, axis).astype(np.float32) for a in (rows + change, rows)
        )
        return compare_output("y", actual, expected, 3e-2, integers=True)

    assert judge([1, 1, 1, 1, 0.005, 0]).passed
    for column, change in ((4, 0.1), (5, 1)):
        found = judge(np.eye(6)[column] * change)
        assert found.wrong == 50 and found.index[axis] == column


def test_an_offset_hides_nothing_in_two_classes_or_in_a_segmentation():
    pair = np.array([[0.05, -0.05]], np.float32)
    assert not compare_output("y", 100 - pair, 100 + pair, 3e-2).passed
    scores = SCORES.reshape(1, 6, 5, 8)
    offsets = 300 * SCORES_OF_MANY[:5].reshape(1, 1, 5, 8)
    assert not compare_output("y", offsets - scores, offsets + scores, 3e-2).passed
    assert compare_output("y", offsets + scores * 1.01, offsets + scores, 3e-2).passed
