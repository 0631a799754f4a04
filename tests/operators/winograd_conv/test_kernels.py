"""WinogradConv at every level, against the plain sum in float64."""

import numpy as np
import pytest

from tests.helpers import models
from tests.helpers.convolutions import each_level, operands
from tests.helpers.sessions import session
from tests.operators.gemm_conv.reference import plain_sum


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
        pytest.param((2, 70, 9, 7, 7), id="too few tiles"),
        pytest.param((1, 16, 64, 24, 16), id="no remainder"),
        pytest.param((1, 17, 65, 17, 19), id="every remainder"),
        pytest.param((1, 150, 3, 16, 23), id="three chunks of channels"),
        pytest.param((1, 2, 200, 19, 19), id="bands shared among tasks"),
        pytest.param((1, 3, 5, 2, 385), id="a row longer than a task"),
        pytest.param((1, 3, 5, 4, 768), id="the longest run"),
        pytest.param((1, 3, 5, 768, 2), id="the most runs"),
        pytest.param((7, 4, 4, 14, 14), id="tasks that span images"),
        pytest.param((2, 0, 5, 15, 15), id="only the bias"),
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
    x, *constants = operands(5, 20, 20, 21, 18)
    alone = convolved(backend, [x[3:4], *constants])
    x[[0, 1, 2, 4]] = np.nan
    assert np.array_equal(convolved(backend, [x, *constants])[3:4], alone)


@each_level
@pytest.mark.parametrize("relu", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("tensor", "place"), [(0, (1, 1, 5, 6)), (0, (0, 0, 16, 18)), (1, (1, 0, 1, 1))]
)
def test_a_value_that_is_not_finite_spoils_only_what_the_plain_sum_spoils(
    backend, relu, value, tensor, place
):
    inputs = operands(2, 2, 2, 17, 19)
    inputs[tensor][place] = value
    expected = plain_sum(*inputs).clip(0 if relu else -np.inf)
    np.testing.assert_allclose(convolved(backend, inputs, relu), expected, rtol=0, atol=2e-5)


@each_level
def test_huge_values_do_not_overflow_in_the_transforms(backend):
    x, weights, bias = operands(1, 1, 1, 20, 20)
    inputs = [np.sign(x) * np.float32(3e38), weights / 100, bias]
    np.testing.assert_allclose(convolved(backend, inputs), plain_sum(*inputs), rtol=0, atol=1e32)


@pytest.mark.stress
@each_level
def test_random_sizes(backend):
    rng = np.random.default_rng(0)
    for seed in range(60):
        inputs = operands(*(int(most ** rng.random()) for most in (6, 140, 140, 40, 230)), seed)
        expected = plain_sum(*inputs)
        np.testing.assert_allclose(convolved(backend, inputs), expected, rtol=0, atol=2e-5)


def test_a_wide_layer_rounds_to_within_a_millionth():
    inputs = operands(1, 512, 64, 20, 20)
    assert (in_a_session(inputs) - plain_sum(*inputs)).std() < 1e-6


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 5, 5), (2, 4, 3, 3), (2,)], r"x must have shape \(B, C, H, W\)"),
        ([(1, 4, 5, 5), (2, 3, 3, 3), (2,)], "weights must have shape"),
        ([(1, 4, 5, 5), (2, 4, 1, 3), (2,)], "weights must have shape"),
        ([(1, 4, 5, 5), (2, 4, 3, 5), (2,)], "weights must have shape"),
        ([(1, 4, 5, 5), (2, 4, 3, 3), (3,)], "bias must have shape"),
        ([(0, 2**50, 1, 1), (0, 2**50, 3, 3), (0,)], "at most 65536 channels"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    inputs = ", ".join(
        f"float[{', '.join('?' * len(s))}] {n}" for n, s in zip("xwb", shapes, strict=True)
    )
    model = models.parse(f"({inputs}) => (y) {{ y = opgraft.WinogradConv(x, w, b) }}")
    del model.functions[:]  # or ONNX would refuse some of them first
    feed = {name: np.ones(shape, np.float32) for name, shape in zip("xwb", shapes, strict=True)}
    with pytest.raises(Exception, match=message):
        session(model, library=True).run(None, feed)
