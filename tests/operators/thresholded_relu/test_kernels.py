"""Every backend against the reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import cases
from tests.helpers.backends import BACKENDS, WITH_GRADIENT
from tests.operators.thresholded_relu import reference as relu_reference

NUMBERS = st.sampled_from(
    [1.0, 0.0, -0.0, 0.1, -0.3, 2.5, 1e-7, 1e-50, 7e4, 1e300, np.inf, -np.inf]
)
SHAPES = st.sampled_from([(), (0,), (1,), (7,), (2, 0, 3), (3, 5, 67), (4099,), (2, 70001)])


def values(shape, dtype, threshold, seed):
    """Random numbers, with the threshold, its neighbours and the special values among them."""
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        edge = np.array([threshold]).astype(dtype)
        near = [edge, np.nextafter(edge, edge + 1), np.nextafter(edge, edge - 1)]
        special = np.concatenate(
            [*near, np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0]).astype(dtype)]
        )
        x = np.where(
            rng.random(shape) < 0.3,
            rng.choice(special, shape),
            rng.normal(0, 2, shape).astype(dtype),
        )
    return np.asarray(x, dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    data=st.data(),
    shape=SHAPES,
    threshold=NUMBERS,
    value=NUMBERS | st.just(np.nan),
    seed=st.integers(0, 99),
)
def test_any_type_shape_and_numbers(backend, data, shape, threshold, value, seed):
    x = values(shape, data.draw(st.sampled_from(backend.float_types)), threshold, seed)
    cases.assert_same(
        backend.relu(x, threshold, value), relu_reference.thresholded_relu(x, threshold, value)
    )


@pytest.mark.parametrize("backend", WITH_GRADIENT)
@given(data=st.data(), shape=SHAPES, threshold=NUMBERS, seed=st.integers(0, 99))
def test_gradient(backend, data, shape, threshold, seed):
    dtype = data.draw(st.sampled_from(backend.float_types))
    x, dy = values(shape, dtype, threshold, seed), values(shape, dtype, 1.0, seed + 1)
    cases.assert_same(
        backend.relu_grad(x, dy, threshold), relu_reference.thresholded_relu_grad(x, dy, threshold)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_16_bit_value(backend):
    for dtype in {"float16", "bfloat16"}.intersection(backend.float_types):
        x = np.arange(65536, dtype=np.uint16).view(dtype)
        for threshold in (0.0, -0.3, 1e-6):
            cases.assert_same(
                backend.relu(x, threshold, -7.0),
                relu_reference.thresholded_relu(x, threshold, -7.0),
            )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("path", cases.vectors("relu"))
def test_recorded_vectors(backend, path):
    data, options = cases.read_vector(path)
    if data["x"].dtype.name not in backend.float_types:
        pytest.skip("TensorRT has no float64")
    cases.assert_same(backend.relu(data["x"], **options), data["y"])
    if backend.has_gradient:
        cases.assert_same(
            backend.relu_grad(data["x"], data["dy"], options["threshold"]), data["dx"]
        )
