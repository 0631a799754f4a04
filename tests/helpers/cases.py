"""Inputs for the operators, and the check against the reference."""

import json

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.helpers.processes import ROOT
from tests.operators.mask_target import reference as mask_reference

INPUT_NAMES = ("rois", "gt_masks", "matches", "cls_targets")
MASK_TYPES = ("uint8", "bool", "float16", "float32")
TOLERANCE = 2e-4
VECTORS = ROOT.parent / "shared" / "vectors"


def vectors(prefix):
    """Outputs recorded from GluonCV, MXNet, torchvision and Paddle, where they are to hand."""
    found = [pytest.param(path, id=path.stem) for path in sorted(VECTORS.glob(f"{prefix}*.npz"))]
    return found or [pytest.param(None, marks=pytest.mark.skip("the recorded vectors are absent"))]


def read_vector(path):
    data = dict(np.load(path))
    return data, json.loads(str(data["options"]))


def assert_matches_vector(outputs, data):
    targets, weights = outputs
    assert targets.shape == data["mask_targets"].shape
    error = np.where(data.get("ties", False), 0, np.abs(targets - data["mask_targets"]))
    assert error.max() <= TOLERANCE
    if "mask_weights" in data:
        np.testing.assert_array_equal(weights, data["mask_weights"])


def make_inputs(
    seed=0, batch=2, rois=5, masks=3, size=(23, 37), dtype="uint8", index="int64", spill=0.3
):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.uniform(-spill, 1 + spill, (batch, rois, 2, 2)), axis=2) * size[::-1]
    pixels = rng.random((batch, masks, *size))
    return {
        "rois": corners.reshape(batch, rois, 4).astype(np.float32),
        "gt_masks": (pixels if dtype.startswith("float") else pixels < 0.5).astype(dtype),
        "matches": rng.integers(0, max(masks, 1), (batch, rois)).astype(index),
        "cls_targets": rng.integers(-1, 5, (batch, rois)).astype(index),
    }


def with_boxes(boxes, **keywords):
    inputs = make_inputs(batch=1, rois=len(boxes), **keywords)
    return inputs | {"rois": np.array([boxes], np.float32)}


@st.composite
def mask_target_cases(draw):
    # Drawn through a seed, so that even the first examples are spread over all of the options.
    seed = draw(st.integers(0, 2**32))
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    size = pick(1, 2, 9, 40, 130), pick(1, 3, 15, 17, 64, 100, 300)
    inputs = make_inputs(
        seed,
        pick(1, 2),
        pick(1, 3),
        pick(1, 3),
        size,
        pick(*MASK_TYPES),
        pick("int32", "int64"),
        pick(0, 0.3, 3),
    )
    inputs["matches"] += rng.integers(-1, 2, inputs["matches"].shape)
    if pick(0, 0, 1):
        inputs["rois"] = inputs["rois"].round()
    if pick(0, 0, 0, 1):
        inputs["rois"] = rng.permuted(inputs["rois"], axis=2)
    overrides = {
        "sample_ratio": pick(-1, 0, 1, 2, 3, 5, 9),
        "aligned": pick(False, True),
        "clip": pick(False, True),
        "binarize": pick(None, 0.3),
        "first_class": pick(-1, 0, 1, 2),
    }
    options = {name: value for name, value in overrides.items() if pick(0, 1)}
    shape = pick(1, 2, 4, 7, 17), pick(1, 3, 8, 16, 19, 33)
    return inputs, {
        "num_classes": pick(0, 1, 3),
        "mask_size": shape,
        "preset": pick(*mask_reference.PRESETS),
        **options,
    }


def assert_matches_reference(outputs, inputs, **options):
    arrays = [inputs[name] for name in INPUT_NAMES]
    expected, weights = mask_reference.mask_target(*arrays, **options)
    assert [(o.shape, o.dtype) for o in outputs] == [(expected.shape, np.float32)] * 2
    np.testing.assert_array_equal(outputs[1], weights)
    error = np.abs(outputs[0] - expected)
    if (threshold := mask_reference.resolve(**options).binarize) is not None:
        soft, _ = mask_reference.mask_target(*arrays, **options | {"binarize": None})
        error[np.abs(soft - threshold) <= TOLERANCE] = 0
    assert error.max(initial=0) <= TOLERANCE


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
