"""Every backend against the reference."""

import numpy as np
import pytest
from hypothesis import given

from tests.helpers import cases
from tests.helpers.backends import BACKENDS
from tests.helpers.cases import INPUT_NAMES
from tests.operators.mask_target.reference import PRESETS

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

ODD_BOXES = [
    [np.nan, 0, 5, 5],
    [0, 0, np.inf, 5],
    [-np.inf, 0, 5, np.inf],
    [20.1, 15.2, 3.3, 2.4],  # inverted
    [5.3, 5.3, 5.3, 5.3],
    [-50, -50, -20, -20],
    [-1e5, 2.2, 1e5, 20.1],
    [-3e6, 2.2, 4e6, 20.1],
    [-1e9, -1e9, 1e9, 1e9],
    [0, 0, 1e30, 1e30],
    [-1e38, 3.3, 1e38, 9.9],
    [-3e38, -3e38, 3e38, 3e38],  # the side overflows
    [3e38, 0, -3e38, 9],
    [-8, -8, 8, 8],  # samples exactly on -1
    [30, 16, 44, 30],  # and on the size
]


def check(backend, inputs, **options):
    cases.assert_matches_reference(backend.mask_target(inputs, **options), inputs, **options)


@pytest.mark.parametrize("path", cases.vectors("mask"))
def test_recorded_vectors(backend, path):
    data, options = cases.read_vector(path)
    cases.assert_matches_vector(
        backend.mask_target({n: data[n] for n in INPUT_NAMES}, **options), data
    )


@given(case=cases.mask_target_cases())
def test_any_options_types_and_sizes(backend, case):
    check(backend, case[0], **case[1])


@pytest.mark.parametrize(
    "options",
    [
        *({"preset": preset} for preset in PRESETS),
        {"preset": "mmdet", "binarize": None},
        {"preset": "detectron2", "binarize": 0.0},
        {"aligned": True, "sample_ratio": 3},
        {"aligned": True, "sample_ratio": 11},
        {"sample_ratio": 1},
    ],
    ids=str,
)
def test_odd_boxes(backend, options):
    check(
        backend, cases.with_boxes(ODD_BOXES, dtype="float32"), num_classes=2, mask_size=7, **options
    )


@pytest.mark.parametrize("preset", ["gluoncv", "torchvision"])
def test_empty_tensors(backend, preset):
    for sizes in (
        {"batch": 0},
        {"rois": 0},
        {"masks": 0},
        {"masks": 0, "rois": 0},
        {"masks": 0, "size": (0, 0)},
    ):
        check(backend, cases.make_inputs(**sizes), num_classes=2, mask_size=3, preset=preset)


@pytest.mark.parametrize("num_classes", [0, 3])
def test_extreme_indices(backend, num_classes):
    extremes = np.array([[-(2**63), -1, 2, 3, 2**32, 2**32 + 1, 2**63 - 1]])
    inputs = cases.make_inputs(batch=1, rois=7)
    check(backend, inputs | {"matches": extremes}, num_classes=num_classes, mask_size=2)
    check(
        backend,
        inputs | {"cls_targets": extremes},
        num_classes=num_classes,
        mask_size=2,
        first_class=-1,
    )


def test_the_sample_count_is_a_float32_step(backend):
    inputs = cases.with_boxes([[2.513, 2.513, 16.513, 16.513]], dtype="float32")
    adaptive, _ = backend.mask_target(inputs, num_classes=0, mask_size=7, sample_ratio=0)
    two, _ = backend.mask_target(inputs, num_classes=0, mask_size=7, sample_ratio=2)
    np.testing.assert_allclose(adaptive, two, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"mask_size": (2, 1024)},
        {"mask_size": (40, 2), "sample_ratio": 64},
        {"mask_size": (1, 3), "sample_ratio": 0},
    ],
    ids=str,
)
def test_sizes_at_the_limits(backend, options):
    inputs = cases.with_boxes([[-3.3, 0.4, 4500.2, 5.5]], size=(6, 4400), masks=1)
    check(backend, inputs, num_classes=2, **options)
