"""MaskTarget on lists with one entry per image, in NumPy and in PyTorch."""

import numpy as np
import pytest

import opgraft
from opgraft import ArgumentError
from tests.helpers import cases
from tests.operators.mask_target import reference as mask_reference

OPTIONS = {"num_classes": 3, "mask_size": (4, 5), "preset": "torchvision"}


def image(boxes, masks, height, width, dtype="uint8"):
    """Its first box reaches the image's edge, where padding would change the crop."""
    rng = np.random.default_rng(boxes + height)
    rois = np.sort(rng.uniform(0, (width, height), (boxes, 2, 2)), 1).reshape(boxes, 4)
    rois[:1] = width - 3, height - 3, width, height
    gt_masks = (rng.random((masks, height, width)) > 0.2).astype(dtype)
    return (
        rois.astype("float32"),
        gt_masks,
        rng.integers(max(masks, 1), size=boxes),
        rng.integers(4, size=boxes),
    )


def lists(*images):
    return [list(entries) for entries in zip(*images, strict=True)]


@pytest.fixture(params=["numpy", "torch", "module"])
def function(request):
    if request.param == "numpy":
        return opgraft.mask_target
    torch = pytest.importorskip("torch")
    from opgraft.torch import MaskTarget, mask_target

    def call(*inputs, **options):
        given = [[torch.as_tensor(entry) for entry in entries] for entries in inputs]
        if request.param == "module":
            return [t.numpy() for t in MaskTarget(check=True, **options)(*given)]
        return [t.numpy() for t in mask_target(*given, check=True, **options)]

    return call


@pytest.mark.parametrize(
    "images",
    [
        [
            image(2, 1, 20, 30),
            image(0, 0, 8, 8),
            image(5, 3, 33, 9, "int64"),
            image(1, 2, 7, 7, "bool"),
        ],
        [image(2, 2, 9, 9), image(2, 2, 9, 9, "int32")],
        [image(3, 2, 9, 9, "float64")],
    ],
    ids=["different", "alike", "one"],
)
def test_the_results_are_each_images_concatenated(function, images):
    alone = [mask_reference.mask_target(*(a[None] for a in one), **OPTIONS) for one in images]
    for index, result in enumerate(function(*lists(*images), **OPTIONS)):
        expected = np.concatenate([pair[index][0] for pair in alone])
        assert (result.shape, result.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(result, expected, atol=cases.TOLERANCE, rtol=0)


def test_no_images_and_an_image_of_empty_lists(function):
    assert function([], [], [], [], **OPTIONS)[0].shape == (0, 3, 4, 5)
    assert function(*lists(([], [], [], []), image(2, 1, 9, 9)), **OPTIONS)[1].shape == (2, 3, 4, 5)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (2, lambda entries: entries[:1], "rois has 2, gt_masks has 2, matches has 1"),
        (2, lambda entries: [entries[0], entries[1] + 9], "in image 1 .* must be below M = 2"),
        (3, lambda entries: [entries[0], entries[1][:1]], "in image 1 .*cls_targets must have N"),
        (1, lambda entries: [entries[0][0], entries[1]], r"image 0 .* \(M, H, W\), got \(9, 9\)"),
    ],
)
def test_a_fault_names_its_image(function, position, change, message):
    inputs = lists(image(2, 1, 9, 9), image(3, 2, 8, 8))
    inputs[position] = change(inputs[position])
    with pytest.raises(ArgumentError, match=message):
        function(*inputs, **OPTIONS)


def test_out_is_filled_in_any_layout():
    inputs = lists(image(2, 1, 9, 9), image(3, 2, 8, 8))
    out = np.empty((5, 3, 4, 5), "float32"), np.empty((5, 3, 4, 5), "float32", order="F")
    assert opgraft.mask_target(*inputs, **OPTIONS, out=out)[1] is out[1]
    np.testing.assert_equal(out, opgraft.mask_target(*inputs, **OPTIONS))
    with pytest.raises(ArgumentError, match=r"out\[0\] must be .* shape \(5, 3, 4, 5\)"):
        opgraft.mask_target(*inputs, **OPTIONS, out=[array[None] for array in out])


def test_out_may_hold_a_later_images_input():
    inputs = lists(image(2, 1, 9, 9), image(3, 2, 8, 8))
    expected = opgraft.mask_target(*inputs, **OPTIONS)
    out = [np.empty_like(array) for array in expected]
    rois = out[0].ravel()[:12].reshape(3, 4)
    rois[...], inputs[0][1] = inputs[0][1], rois
    np.testing.assert_equal(opgraft.mask_target(*inputs, **OPTIONS, out=out), expected)


def test_lists_that_only_spell_out_a_batch_stay_a_batch():
    batch = list(cases.make_inputs().values())
    expected = opgraft.mask_target(*batch, **OPTIONS)
    for given in ([a.tolist() for a in batch], [list(batch[0]), *batch[1:]]):
        np.testing.assert_equal(opgraft.mask_target(*given, **OPTIONS), expected)
    with pytest.raises(ArgumentError, match="give rois and gt_masks both as lists"):
        opgraft.mask_target([batch[0][0], batch[0][1, :2]], *batch[1:], **OPTIONS)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_a_batch_of_integer_masks_in_pytorch(dtype):
    torch = pytest.importorskip("torch")
    inputs = cases.make_inputs()
    given = {name: torch.from_numpy(array) for name, array in inputs.items()}
    given["gt_masks"] = given["gt_masks"].to(getattr(torch, dtype))
    outputs = [t.numpy() for t in opgraft.torch.mask_target(**given, **OPTIONS)]
    cases.assert_matches_reference(outputs, inputs, **OPTIONS)
