"""WinogradConv at every level, against the plain sum in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opgraft
from opgraft import _native
from tests.helpers import models
from tests.helpers.backends import BACKENDS
from tests.helpers.sessions import session

ON_THE_CPU = [p for p in BACKENDS if p.id.startswith("sanitized-") or p.id == "emulated-aarch64"]
each_level = pytest.mark.parametrize("backend", ON_THE_CPU)


def operands(batch, channels, outputs, height, width, seed=0):
    """Each output is of about size 1."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((batch, channels, height, width), np.float32)
    weights = rng.standard_normal((outputs, channels, 3, 3), np.float32)
    return [x, weights / max(9 * channels, 1) ** 0.5, rng.standard_normal(outputs, np.float32)]


def plain_sum(x, weights, bias):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("bchwij,kcij->bkhw", windows, weights, optimize=True) + bias[:, None, None]


def convolved(backend, inputs, relu=0):
    shape = len(inputs[0]), len(inputs[1]), *inputs[0].shape[2:]
    wanted = [(shape, np.float32)]
    return backend.server().ask("WinogradConv", "cpu", {"relu": relu}, inputs, wanted, (1, 3))[0]


def in_a_session(inputs):
    text = "(float[b, c, h, w] x) => (y) { y = opgraft.WinogradConv(x, weights, bias) }"
    model = models.parse(text, weights=inputs[1], bias=inputs[2])
    return session(model, library=True).run(None, {"x": inputs[0]})[0]


@each_level
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((1, 1, 1, 1, 1), id="one pixel"),
        pytest.param((1, 16, 64, 8, 16), id="no remainder"),
        pytest.param((1, 17, 65, 5, 19), id="every remainder"),
        pytest.param((1, 150, 3, 4, 7), id="three chunks of channels"),
        pytest.param((1, 2, 200, 3, 3), id="bands shared among tasks"),
        pytest.param((1, 3, 5, 2, 385), id="a row longer than a task"),
        pytest.param((1, 3, 5, 4, 192), id="the longest run"),
        pytest.param((1, 3, 5, 192, 2), id="the most runs"),
        pytest.param((7, 4, 4, 14, 14), id="tasks that span images"),
        pytest.param((2, 0, 5, 3, 3), id="only the bias"),
    ],
)
def test_it_gives_the_plain_sum(backend, sizes):
    inputs = operands(*sizes)
    expected = plain_sum(*inputs)
    np.testing.assert_allclose(convolved(backend, inputs), expected, rtol=0, atol=2e-5)
    np.testing.assert_allclose(convolved(backend, inputs, 1), expected.clip(0), rtol=0, atol=2e-5)


@each_level
@pytest.mark.parametrize("sizes", [(0, 4, 4, 4, 4), (1, 4, 0, 4, 4), (1, 4, 4, 0, 4)])
def test_an_empty_result(backend, sizes):
    assert convolved(backend, operands(*sizes)).shape == (sizes[0], *sizes[2:])


@each_level
def test_an_image_does_not_depend_on_its_batch(backend):
    x, *constants = operands(5, 20, 20, 13, 14)
    alone = convolved(backend, [x[3:4], *constants])
    x[[0, 1, 2, 4]] = np.nan
    assert np.array_equal(convolved(backend, [x, *constants])[3:4], alone)


@each_level
def test_a_nan_passes_the_relu_and_stays_in_its_tile(backend):
    inputs = operands(1, 2, 2, 12, 12)
    inputs[0][0, 1, 5, 6] = np.nan
    spoilt = np.isnan(convolved(backend, inputs, 1))
    assert spoilt[..., 4:7, 5:8].all() and spoilt.sum() == spoilt[..., 4:8, 4:8].sum()


@pytest.mark.stress
@each_level
def test_random_sizes(backend):
    rng = np.random.default_rng(0)
    for seed in range(60):
        inputs = operands(*(int(most ** rng.random()) for most in (6, 140, 140, 40, 230)), seed)
        expected = plain_sum(*inputs)
        np.testing.assert_allclose(convolved(backend, inputs), expected, rtol=0, atol=2e-5)


def test_a_wide_layer_rounds_to_within_a_millionth():
    inputs = operands(1, 512, 64, 16, 16)
    assert (in_a_session(inputs) - plain_sum(*inputs)).std() < 1e-6


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 5, 5), (2, 4, 3, 3), (2,)], r"x must have shape \(B, C, H, W\)"),
        ([(1, 4, 5, 5), (2, 3, 3, 3), (2,)], "weights must have shape"),
        ([(1, 4, 5, 5), (2, 4, 1, 3), (2,)], "weights must have shape"),
        ([(1, 4, 5, 5), (2, 4, 3, 5), (2,)], "weights must have shape"),
        ([(1, 4, 5, 5), (2, 4, 3, 3), (3,)], "bias must have shape"),
        ([(0, 2**50, 1, 1), (1, 2**50, 3, 3), (1,)], "at most 65536 channels"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(opgraft.OpgraftError, match=message):
        _native.Node("WinogradConv", {}).plan([(1, shape, 0) for shape in shapes], True)
