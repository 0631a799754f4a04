"""GemmConv at every level, against the plain sum in float64."""

import numpy as np
import pytest

from tests.helpers import models
from tests.helpers.convolutions import each_level, operands
from tests.helpers.sessions import session
from tests.operators.gemm_conv.reference import plain_sum

NOTHING = np.zeros((1, 1, 1, 1), np.float32)


def check(backend, inputs, addend=NOTHING, relu=0, strides=(1, 1), pads=(0, 0, 0, 0)):
    expected = plain_sum(*inputs, strides, pads) + addend
    options = {"relu": relu, "strides": list(strides), "pads": list(pads)}
    wanted = [(expected.shape, np.float32)]
    (found,) = backend.server().ask("GemmConv", "cpu", options, [*inputs, addend], wanted, (1, 3))
    np.testing.assert_allclose(found, expected.clip(0) if relu else expected, rtol=0, atol=2e-5)


@each_level
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((1, 1, 1, 1, 1), id="one pixel"),
        pytest.param((1, 16, 24, 4, 12), id="no remainder"),
        pytest.param((2, 17, 29, 5, 23), id="every remainder"),
        pytest.param((1, 1100, 3, 3, 7), id="three chunks of taps"),
        pytest.param((1, 2, 250, 3, 3), id="channels shared among tasks"),
        pytest.param((1, 3, 5, 41, 40), id="three blocks of pixels"),
        pytest.param((2, 0, 5, 3, 3), id="only the bias"),
        pytest.param((0, 4, 4, 4, 4), id="no images"),
        pytest.param((1, 4, 0, 4, 4), id="no output channels"),
    ],
)
def test_one_by_one(backend, sizes):
    inputs = operands(*sizes, kernel=(1, 1))
    shortcut = np.random.default_rng(1).standard_normal((sizes[0], *sizes[2:]), np.float32)
    check(backend, inputs)
    check(backend, inputs, shortcut, relu=1)


@each_level
def test_any_window(backend):
    rng = np.random.default_rng(0)
    for seed in range(40):
        kernel, strides, pads = rng.integers(1, 5, 2), rng.integers(1, 3, 2), rng.integers(0, 4, 4)
        sides = kernel + [int(most ** rng.random()) - 1 for most in (30, 90)]
        inputs = operands(2, 3, 7, *sides, seed, kernel)
        check(backend, inputs, strides=strides.tolist(), pads=pads.tolist())


@each_level
@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ((2, 3, 4, 5, 19), (1, 1, 1, 1)),
        ((2, 3, 4, 5, 19), (1, 4, 1, 19)),
        ((2, 3, 4, 1, 1), (2, 4, 5, 19)),
        ((1, 3, 1, 5, 1), (2, 4, 1, 19)),
    ],
)
def test_the_addition_broadcasts_both_ways(backend, sizes, shape):
    addend = np.random.default_rng(1).standard_normal(shape, np.float32)
    check(backend, operands(*sizes, kernel=(1, 1)), addend, relu=1)


@each_level
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_window(backend, value):
    inputs = operands(1, 2, 3, 9, 40)
    inputs[0][0, 1, 4, [0, 21, 39]] = value
    check(backend, inputs, relu=1, strides=(2, 2), pads=(1, 1, 1, 1))


@pytest.mark.parametrize(
    ("attributes", "shapes", "message"),
    [
        ("relu = 0", [(1, 4, 5, 5), (2, 3, 1, 1), (2,), (1, 1, 1, 1)], "weights must have shape"),
        ("relu = 0", [(1, 4, 5, 5), (2, 4, 1, 1), (2,), (1, 2, 5, 4)], "addend must broadcast"),
        ("relu = 0", [(1, 4, 2, 5), (2, 4, 3, 3), (2,), (1, 1, 1, 1)], "do not fit x of shape"),
        ("strides = [1, 3]", [(1,) * 4, (1,) * 4, (1,), (1,) * 4], "strides must be from 1 to 2"),
    ],
)
def test_what_does_not_fit_is_refused(attributes, shapes, message):
    inputs = "float[?, ?, ?, ?] x, float[?, ?, ?, ?] w, float[?] b, float[?, ?, ?, ?] a"
    text = f"({inputs}) => (y) {{ y = opgraft.GemmConv<{attributes}>(x, w, b, a) }}"
    feed = {name: np.ones(shape, np.float32) for name, shape in zip("xwba", shapes, strict=True)}
    with pytest.raises(Exception, match=message):
        session(models.parse(text), library=True).run(None, feed)
