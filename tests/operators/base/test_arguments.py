"""The NumPy functions on arrays as people have them, and on bad ones."""

import numpy as np
import pytest

import opgraft
from opgraft import ArgumentError
from tests.helpers import cases
from tests.helpers.processes import python
from tests.operators.thresholded_relu import reference as relu_reference

INPUTS = cases.make_inputs()
OPTIONS = {"num_classes": 3, "mask_size": 4}
SHAPE = (2, 5, 3, 4, 4)


def call(**changes):
    return opgraft.mask_target(**INPUTS | OPTIONS | changes)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "fortran": np.asfortranarray,
    "slice": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "negative strides": lambda a: a[..., ::-1].copy()[..., ::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "float64": lambda a: a.astype(np.float64),
    "list": np.ndarray.tolist,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_layout_gives_the_clean_result(form):
    for name, array in INPUTS.items():
        for actual, expected in zip(call(**{name: form(array)}), call(), strict=True):
            cases.assert_same(actual, expected)
    x = INPUTS["rois"]
    np.testing.assert_array_equal(opgraft.thresholded_relu(form(x), 9), np.where(x > 9, x, 0))
    dx = opgraft.thresholded_relu_grad(form(x), form(-x), 9)
    np.testing.assert_array_equal(dx, np.where(x > 9, -x, 0))


def test_mxnets_float_indices():
    floats = {name: INPUTS[name].astype(np.float32) for name in ("matches", "cls_targets")}
    np.testing.assert_array_equal(call(**floats), call())


def changed(name, index, value, dtype=None):
    array = INPUTS[name].astype(dtype or INPUTS[name].dtype)
    array[index] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rois": INPUTS["rois"][0]}, r"rois must have shape \(B, N, 4\), got \(5, 4\).*batch"),
        ({"rois": np.zeros((2, 5, 5))}, r"rois must have shape \(B, N, 4\), got \(2, 5, 5\)"),
        ({"rois": None}, "rois must be float32 or other numbers, got object"),
        ({"rois": 7}, r"rois must have shape \(B, N, 4\), got \(\)"),
        ({"rois": np.full((2, 5, 4), None)}, "rois must be float32"),
        ({"rois": [[1], [1, 2]]}, "rois must be an array"),
        ({"gt_masks": INPUTS["gt_masks"][:1]}, "gt_masks must have B = 2"),
        ({"gt_masks": np.zeros((2, 3, 0, 5))}, "H and W from 1 to 65536"),
        ({"gt_masks": np.zeros((2, 1, 1, 65537))}, "H and W from 1 to 65536"),
        ({"gt_masks": np.zeros((2, 3, 4, 4), complex)}, "gt_masks must be uint8"),
        ({"matches": INPUTS["matches"][:, :4]}, "matches must have N = 5"),
        (changed("matches", (1, 2), 1.5, float), r"matches\[1, 2\] is 1.5"),
        (changed("matches", (1, 2), np.nan, float), r"matches\[1, 2\] is nan"),
        (changed("matches", (0, 4), 3), r"matches\[0, 4\] must be below M = 3, got 3"),
        (changed("rois", (1, 0, 2), np.inf), r"rois\[1, 0\] must be finite"),
        (changed("rois", (1, 0, 2), 1e300, float), r"rois\[1, 0\] must be finite in float32"),
        ({"preset": "detectron"}, "did you mean 'detectron2'"),
        ({"sampling_ratio": 2}, "did you mean 'sample_ratio'"),
        ({"mask_size": 0}, "mask_size must be from 1 to 1024, got 0"),
        ({"mask_size": (4, 1025)}, "mask_size must be from 1 to 1024, got 1025"),
        ({"mask_size": (1, 2, 3)}, "an int or .height, width."),
        ({"mask_size": 3.5}, "mask_size must be a whole number"),
        ({"num_classes": -1}, "num_classes must be from 0"),
        ({"num_classes": 2**70}, "num_classes must fit in 64 bits"),
        ({"sample_ratio": 65}, "sample_ratio must be from .* to 64"),
        ({"aligned": "no"}, "aligned must be True or False"),
        ({"binarize": np.nan}, "must be finite"),
        ({"num_classes": 2**20, "mask_size": 1024}, "MiB is available; use num_classes=0"),
        ({"out": np.empty(SHAPE, np.float32)}, "out must be a pair"),
        ({"out": [np.empty(SHAPE), np.empty(SHAPE)]}, r"out\[0\] must be .* got float64"),
        ({"out": [np.empty(3, np.float32)] * 2}, r"\(2, 5, 3, 4, 4\), got float32 of shape \(3,"),
        ({"out": [read_only(np.empty(SHAPE, np.float32))] * 2}, "read-only"),
        ({"out": [np.empty(SHAPE, np.float32)] * 2}, "overlap"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ArgumentError, match=message) as caught:
        call(**changes)
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, opgraft.OpgraftError)


def test_an_image_with_no_instances_passes_the_check():
    assert not np.any(call(gt_masks=np.zeros((2, 0, 8, 8), np.uint8)))


@pytest.mark.parametrize("order", "CF")
def test_out_is_filled_and_returned(order):
    out = [np.full(SHAPE, np.nan, np.float32, order) for _ in range(2)]
    assert all(a is b for a, b in zip(call(out=out), out, strict=True))
    np.testing.assert_array_equal(out, call())


@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a, a),
        lambda a: (a[:-3], a[3:]),
        lambda a: (a[3:], a[:-3]),
        lambda a: (a, a[::-1]),
    ],
    ids=["in place", "ahead", "behind", "reversed"],
)
def test_out_may_overlap_x(views):
    x, out = views(np.linspace(-2, 4, 1000, dtype=np.float32))
    expected = relu_reference.thresholded_relu(x, 1.0, 7.0)
    assert opgraft.thresholded_relu(x, 1, 7, out=out) is out
    cases.assert_same(out, expected)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: opgraft.thresholded_relu([1, 2]), "x must be float16 or .* got int64"),
        (lambda: opgraft.thresholded_relu([1.0], np.nan), "threshold must be a number"),
        (lambda: opgraft.thresholded_relu([1.0], 1, "0"), "value must be a number"),
        (lambda: opgraft.thresholded_relu([1.0], out=np.empty(2)), "out must be"),
        (lambda: opgraft.thresholded_relu_grad([1.0], [1.0, 2.0]), "dy must have x's shape"),
        (lambda: opgraft.set_num_threads(0), "threads must be from 1"),
    ],
)
def test_other_bad_arguments(attempt, message):
    with pytest.raises(ArgumentError, match=message):
        attempt()


def test_refusals_are_made_before_anything_is_allocated():
    script = """
        import resource
        import numpy as np
        import opgraft

        opgraft.mask_target
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

        def attempt(rois=1, side=8, **options):
            zeros = lambda *shape: np.broadcast_to(np.zeros((), np.uint8), shape)
            try:
                opgraft.mask_target(zeros(1, rois, 4), zeros(1, 1, side, side), zeros(1, rois),
                                    zeros(1, rois), **{"num_classes": 80, **options})
            except opgraft.ArgumentError as error:
                print(error)

        attempt(rois=10_000)
        attempt(side=100_000)
        attempt(mask_size=100_000)
        attempt(num_classes=2**30)
        attempt(sample_ratio=10**6)
    """
    lines = python(script, env={"OPENBLAS_NUM_THREADS": "1"}, timeout=60).out.splitlines()
    phrases = ["1024 MiB is available", "65536", "mask_size", "num_classes", "sample_ratio"]
    assert all(phrase in line for phrase, line in zip(phrases, lines, strict=True))
