"""How far an element may be off, and on what scale."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opgraft
from tests.helpers import models
from tests.helpers.checks import against, normal

pytestmark = pytest.mark.filterwarnings("ignore::opgraft.OpgraftWarning")

SCORES = normal(6, 40)
MASK = np.arange(40) >= 10


def compare(actual, expected, tolerance=None, body="y = Identity(x)", **constants):
    """Return the comparison of a graph's result for `actual` with the saved `expected`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    kind = {"float32": "float", "float64": "double"}.get(actual.dtype.name, actual.dtype.name)
    shape = list(actual.shape)
    model = models.parse(f"({kind}{shape} x) => ({kind}{shape} y) {{ {body} }}", **constants)
    report = opgraft.verify(model, {"x": actual}, expect={"y": expected}, tolerance=tolerance)
    return report.cases[0].outputs[0]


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
        ([1e-9, 0.0], [0.0, 0.0], False),
        ([1, 2**62 + 1], [1, 2**62], False),
        ([1.0], [[1.0]], False),
    ],
)
def test_the_comparison(actual, expected, passed):
    assert compare(actual, expected).passed == passed


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1, 1e8, 1e30])
def test_an_output_is_judged_on_its_own_scale(size):
    assert compare(SCORES * size * 1.0001, SCORES * size).passed
    assert not compare(SCORES * size * 1.001, SCORES * size).passed


def test_rare_values_set_the_scale_of_a_sparse_output():
    expected = np.zeros(1 << 20, np.float32)
    expected[[3, 70_001]] = 5, 7
    assert compare(expected + 1e-5, expected).passed
    assert not compare(expected + 1e-2, expected).passed


@pytest.mark.parametrize("shape", [(6, 40), (240,), (240, 1), (2, 3, 40), (1, 6, 4, 10)])
@pytest.mark.parametrize("offset", [-1000, 100, 1000])
def test_a_shared_offset_hides_nothing(offset, shape):
    scores = SCORES.reshape(shape)
    wrong = compare(offset - scores, offset + scores, 3e-2)
    assert not wrong.passed and wrong.cosine == pytest.approx(-1, abs=1e-4)
    # A shift of them all changes no class's rank or probability.
    assert compare(offset + scores + 0.5, offset + scores, 3e-2).passed


def test_an_offset_for_each_row_hides_nothing():
    offsets = np.arange(1, 7, dtype=np.float32)[:, None] * 500
    assert not compare(offsets + SCORES * 1.05, offsets + SCORES).passed


def test_an_offset_hides_nothing_in_two_classes_or_in_a_segmentation():
    pair = np.array([[0.05, -0.05]], np.float32)
    assert not compare(100 - pair, 100 + pair, 3e-2).passed
    scores, offsets = SCORES.reshape(1, 6, 5, 8), normal(1, 1, 5, 8, scale=300, seed=1)
    assert not compare(offsets - scores, offsets + scores, 3e-2).passed
    assert compare(offsets + scores * 1.01, offsets + scores, 3e-2).passed


def test_top1_counts_rows_and_accepts_equal_bests():
    expected = np.array([[1, 2, 2], [3, 1, 0], [0, 1, 2], [0, 5, 1]], np.float32)
    actual = np.array([[1, 2, 2.1], [3, 1, 0], [2, 1, 0], [0, 5, 1]], np.float32)
    assert compare(actual, expected, 0.1).top1 == 0.75


def test_the_worst_place_is_found_in_a_large_output():
    expected = normal(3, 700, 500)
    actual = expected.copy()
    actual[2, 650, 7] += 1
    found = compare(actual, expected)
    assert (found.index, found.wrong) == ((2, 650, 7), 1)


def test_values_of_another_kind():
    assert compare(SCORES[:5], SCORES).problem == "shape (5, 40) against (6, 40)"
    text = "(float[6, 40] x) => (seq(float[1, 40]) y) { y = SplitToSequence(x) }"
    rows = list(SCORES[:, None])

    def of_rows(expected):
        return opgraft.verify(models.parse(text), {"x": SCORES}, expect={"y": expected}).cases[0]

    assert not of_rows(rows).failures
    assert of_rows(rows[:2]).outputs[0].problem == "a sequence of 6 against a sequence of 2"
    assert of_rows([rows[0], -rows[1], *rows[2:]]).failures[0].index[0] == 1

    words = models.parse("(string[1] x) => (string[1] y) { y = Identity(x) }")
    a, b = (np.array([word], object) for word in "ab")
    assert opgraft.verify(words, {"x": a}, expect={"y": a}).passed
    report = opgraft.verify(words, {"x": a}, expect={"y": b})
    assert report.cases[0].outputs[0].problem == "the strings differ"


def test_maps_are_compared_by_key():
    def classifier(labels, gain):
        text = f"""<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
            g (float[1, 2] x) => (seq(map(int64, float)) y) <float k = {{{gain}}}> {{
                s = Mul(x, k) y = ai.onnx.ml.ZipMap<classlabels_int64s = {labels}>(s) }}"""
        return onnx.parser.parse_model(text)

    right = classifier([1, 2], 1.0)
    assert against(classifier([1, 2], 1.00001), right).passed
    assert not against(classifier([1, 2], 0.8), right).passed
    problem = against(classifier([1, 3], 1.0), right).cases[0].outputs[0].problem
    assert problem == "a map with the keys [1, 3] against a map with the keys [1, 2]"


MASKINGS = {
    "a Where": "y = Where(mask, fill, s)",
    "an added constant": "y = Add(s, fills)",
    "an added input": "m = Where(mask, fill, zero) y = Add(s, m)",
    "two masks, and then more nodes": "a = Add(s, fills) b = Add(a, most) y = LogSoftmax(b)",
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("fill", [-100, -1e4, -1e9, -1e38, -np.inf])
def test_a_masks_fill_sets_no_scale(fill, masking):
    def model(gains):
        body = f"s = Mul(x, gains) {MASKINGS[masking]}"
        constants = {"fill": fill, "zero": 0, "gains": gains, "fills": np.where(MASK, fill, 0)}
        constants["most"] = np.where(np.arange(40) >= 20, fill, 0)
        used = {name: np.float32(value) for name, value in constants.items() if name in body}
        text = f"(float[6, 40] x, bool[40] mask) => (float[6, 40] y) {{ {body} }}"
        return models.parse(text, **used)

    inputs, right = {"x": SCORES, "mask": MASK}, model(1)
    assert against(model(1.005), right, inputs, tolerance=0.03).passed
    assert not against(model(np.where(MASK, 1, 1.2)), right, inputs, tolerance=0.03).passed


@pytest.mark.parametrize(
    "joining",
    [
        "y = Concat<axis = 1>(boxes, scores, ids)",
        "j = Concat<axis = 1>(boxes, scores, ids) t = Transpose(j) y = Mul(t, four)",
    ],
)
def test_each_input_of_a_concat_has_its_own_scale(joining):
    text = f"""(float[50, 4] b, float[50, 1] s, int64[50, 1] i) => (float[m, n] y) {{
        boxes = Add(b, db) scores = Add(s, ds) j0 = Add(i, di) ids = Cast<to = 1>(j0)
        {joining} }}"""
    rng = np.random.default_rng(0)
    inputs = {"b": rng.uniform(0, 640, (50, 4)), "s": rng.uniform(0, 1, (50, 1))}
    inputs["i"] = np.arange(5001, 5051)[:, None]

    def model(db=0, ds=0, di=0):
        four = {"four": np.float32(4)} if "four" in text else {}
        return models.parse(text, db=np.float32(db), ds=np.float32(ds), di=np.int64(di), **four)

    def found(**changes):
        return against(model(**changes), model(), inputs, tolerance=0.03).cases[0].outputs[0]

    axis = 0 if "Transpose" in joining else 1
    assert found(db=1, ds=0.005).passed
    assert (found(ds=0.1).wrong, found(ds=0.1).index[axis]) == (50, 4)
    if axis == 1:  # whole numbers that are cast to floats stay exact
        assert (found(di=1).wrong, found(di=1).index[axis]) == (50, 5)


def test_tiny_probabilities_are_judged_beside_the_largest():
    text = "(float[6, 40] x) => (float[6, 40] y) {{ {} }}"
    right, logits = models.parse(text.format("y = Softmax(x)")), {"x": SCORES * 12}
    for least, passed in ((1e-7, True), (1e-3, False)):
        tested = models.parse(text.format(f"p = Softmax(x) y = Shrink<lambd = {least}>(p)"))
        assert against(tested, right, logits, tolerance=0.03).passed == passed


def some_outputs(seed):
    """Return (actual, expected), of a kind on which rules by the size of values go wrong."""
    rng = np.random.default_rng(seed)
    expected = rng.normal(size=(rng.integers(1, 6), rng.integers(1, 12))) * 10 ** rng.uniform(-3, 4)
    expected = [
        expected,
        np.rint(np.abs(expected) + 3000),
        np.where(rng.random(expected.shape) < 0.4, -(10.0 ** rng.integers(1, 10)), expected),
        expected * 10.0 ** rng.integers(-3, 3, expected.shape[1]),
        np.exp(-np.abs(expected) % 30),
        expected + 100 * np.abs(expected).max(),
    ][seed % 6]
    noise = rng.normal(size=expected.shape) * (rng.random(expected.shape) < rng.random())
    size = np.abs(expected) if rng.random() < 0.5 else np.abs(expected).min()
    return np.float32(expected + noise * size * 10 ** rng.uniform(-4, 0)), np.float32(expected)


@settings(max_examples=60)
@given(seed=st.integers(0, 10**6), power=st.integers(-30, 30))
def test_a_power_of_two_scale_changes_no_verdict(seed, power):
    actual, expected = some_outputs(seed)
    plain, scaled = (compare(actual * by, expected * by, 0.03) for by in (1.0, 2.0**power))
    assert (plain.passed, plain.wrong) == (scaled.passed, scaled.wrong)


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6))
def test_a_lower_tolerance_never_turns_a_failure_into_a_pass(seed):
    verdicts = [compare(*some_outputs(seed), t).passed for t in (1e-4, 2e-4, 0.01, 0.03, 0.3)]
    assert verdicts == sorted(verdicts)
