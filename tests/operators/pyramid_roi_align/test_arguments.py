"""PyramidRoiAlign from NumPy: arguments as people give them, and the refusals."""

import numpy as np
import pytest

import opgraft
from opgraft.graph import pyramid_roi_align_model, pyramid_roi_align_node
from tests.helpers import pyramids
from tests.helpers.memory import peak_bytes
from tests.helpers.pyramids import SCALES

RNG = np.random.default_rng(0)
LEVELS, ROIS = pyramids.make_levels(RNG), pyramids.make_rois(RNG, 2, 6, (96, 148))


def pool(features=LEVELS, rois=ROIS, **options):
    return opgraft.pyramid_roi_align(
        features, rois, **{"scales": SCALES, "canonical_size": 40} | options
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"features": tuple(LEVELS)},
        {"features": dict(zip("0123", LEVELS, strict=True))},
        {"features": [np.asfortranarray(level) for level in LEVELS]},
        {"features": [level.astype(">f4") for level in LEVELS]},
        {"features": [pyramids.channels_last(LEVELS[0]), *LEVELS[1:]]},
        {"rois": ROIS.tolist()},
        {"rois": np.asfortranarray(ROIS, np.float64)},
        {"scales": np.float32(SCALES)},
        {"output_size": np.array([7, 7]), "sample_ratio": 2.0, "canonical_level": np.int64(4)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_other_spellings_give_the_same_result(arguments):
    np.testing.assert_array_equal(pool(**arguments), pool())


def test_one_level_needs_no_lists():
    np.testing.assert_array_equal(pool(LEVELS[0], scales=0.25), pool(LEVELS[:1], scales=[0.25]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scales": SCALES[:3]}, "one entry for each of the 4 level.*got 3"),
        ({"scales": [4, 8, 16, 32]}, r"scales\[0\] is 4.*1 / stride"),
        ({"scales": SCALES[::-1]}, r"half the one before.*scales\[1\]"),
        ({"scales": [1 / 4, 1 / 8, 1 / 32, 1 / 64]}, r"scales\[2\]"),
        ({"scales": [0.3, 0.15, 0.075, 0.0375]}, "powers of two"),
        ({"scales": [0, 0, 0, 0]}, "powers of two"),
        ({"scales": [np.nan] * 4}, "scales must be finite"),
        ({"scales": "0.25"}, "scales must be a number"),
        ({"features": LEVELS[::-1]}, "scales do not fit the levels.*finest first"),
        ({"features": []}, "1 to 5 levels, got 0"),
        ({"features": LEVELS * 2}, "1 to 5 levels, got 8"),
        ({"features": [a[0] for a in LEVELS]}, r"features_0 .*\(B, C, H, W\).*add a batch axis"),
        ({"features": [a.astype(float) for a in LEVELS]}, "float32 or float16, got float64"),
        ({"features": [*LEVELS[:3], LEVELS[3].astype("f2")]}, "features_3 must be float32 as"),
        ({"features": [*LEVELS[:3], LEVELS[3][:, :2]]}, "features_3 must have C = 5"),
        ({"features": [*LEVELS[:3], LEVELS[3][:, :, :0]]}, "features_3 must have H and W from 1"),
        ({"rois": ROIS[:1]}, "features_0 must have B = 1"),
        ({"rois": ROIS[0]}, r"rois must have shape \(B, N, 4\).*add a batch axis"),
        ({"rois": np.zeros((2, 6, 5))}, r"rois must have shape \(B, N, 4\)"),
        ({"rois": ROIS > 0}, "rois must be float32 or other numbers"),
        ({"output_size": 0}, "output_size must be from 1 to 1024"),
        ({"output_size": (1, 2, 3)}, r"output_size must be an int or \(height, width\)"),
        ({"sample_ratio": 65}, "sample_ratio must be from"),
        ({"aligned": "yes"}, "aligned must be True or False"),
        ({"canonical_size": 0}, "canonical_size must be from 1"),
        (
            {"rois": np.zeros((2, 10**5, 4), np.float32), "output_size": 1024},
            "MiB of memory.*smaller output_size or fewer RoIs",
        ),
    ],
)
def test_a_refusal_names_the_cause(arguments, message):
    with pytest.raises(opgraft.ArgumentError, match=message):
        pool(**arguments)


@pytest.mark.parametrize("layout", [np.asarray, pyramids.channels_last])
def test_features_are_not_copied(layout):
    level = layout(np.ones((1, 32, 128, 128), np.float32))
    assert peak_bytes(lambda: pool([level], ROIS[:1], scales=[1])) < level.nbytes / 8
    assert pool([level], ROIS[:1], scales=[1]).flags.c_contiguous


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_large_call_is_the_same_in_any_layout_and_on_any_threads(dtype):
    # Large enough to be split into groups, and for the output to bypass the cache.
    rng = np.random.default_rng(1)
    levels = pyramids.make_levels(rng, (2, 83, 40, 52), dtype=dtype)
    rois = pyramids.make_rois(rng, 2, 1100, (160, 208))
    pooled = pool(levels, rois)
    assert pooled.nbytes > 2**24
    some = np.s_[:, ::37]
    pyramids.assert_matches_reference(
        pooled[some], levels, rois[some], scales=SCALES, canonical_size=40
    )
    opgraft.set_num_threads(1)
    try:
        assert np.array_equal(pool(levels, rois), pooled)
    finally:
        opgraft.set_num_threads(None)
    assert np.array_equal(pool(list(map(pyramids.channels_last, levels)), rois), pooled)


def test_a_model_takes_only_the_levels_that_count():
    model = pyramid_roi_align_model(scales=SCALES[:2], dtype="float16", output_size=(2, 3))
    assert list(model.graph.node[0].input) == ["rois", "features_0", *["features_1"] * 4]
    levels = [level.astype(np.float16) for level in LEVELS[:2]]
    with opgraft.load(model, device="cpu") as runner:
        pooled = runner.run({"rois": ROIS, "features_0": levels[0], "features_1": levels[1]})
    pyramids.assert_matches_reference(
        pooled["pooled"], levels, ROIS, scales=SCALES[:2], output_size=(2, 3)
    )
    with pytest.raises(opgraft.ArgumentError, match="each of the 1 level"):
        pyramid_roi_align_node(["boxes", "p2"], scales=SCALES)
