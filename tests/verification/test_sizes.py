"""Every check of a dynamic model also tries other sizes, and a batch above one."""

import numpy as np
import pytest

import opgraft
from tests.helpers import models
from tests.helpers.checks import against, halved, normal

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")

X = normal(1, 3, 16, 20)


def image_model(body="y = Sin(x)", **constants):
    text = f"(float[n, 3, h, w] x) => (float[n, 3, h, w] y) {{ {body} }}"
    return models.parse(text, **constants)


@pytest.mark.parametrize("inputs", [{"x": X}, [{"x": X}, {"x": -X}], None])
@pytest.mark.parametrize("axis", [0, 2, 3])
def test_a_model_that_is_right_at_one_size_only_fails(axis, inputs):
    usual = against(image_model("s = Sin(x) y = Identity(s)"), image_model(), inputs)
    assert usual.passed and max(case.shapes["x"][0] for case in usual.cases) > 1
    body = f"""size = Shape<start = {axis}, end = {axis + 1}>(x) same = Equal(size, usual)
        s = Sin(x) y = Where(same, s, x)"""
    blind = image_model(body, usual=np.array([usual.cases[0].shapes["x"][axis]]))
    report = against(blind, image_model(), inputs)
    assert not report.passed and not report.cases[0].failures


def test_the_other_sizes_are_made_from_the_real_inputs():
    shifted = image_model("s = Sub(x, least) y = Sqrt(s)", least=np.float32(100))
    result, _ = halved(shifted, {"x": 101 + 100 * np.abs(X)})
    assert [case.shapes["x"] for case in result.cases] == [X.shape, (2, 3, 14, 15), (1, 3, 20, 22)]
    assert all(case.outputs[0].cosine > 0.99 for case in result.cases)


def test_a_model_that_fails_to_run_at_another_size_fails():
    fixed = image_model("s = Sin(x) y = Reshape(s, shape)", shape=np.array(X.shape))
    report = against(fixed, image_model(), {"x": X})
    assert not report.passed and "Reshape" in report.cases[1].outputs[0].problem


def test_sizes_that_the_reference_cannot_run_are_reported_as_not_shown():
    fixed = image_model("y = Reshape(x, shape)", shape=np.array(X.shape))
    report = opgraft.verify(fixed, {"x": X})
    assert report.passed and len(report.cases) == 1
    assert any("other sizes of input 'x'" in fact for fact in report.not_shown)


@pytest.mark.parametrize("inputs", [{"x": X}, None])
def test_a_model_that_gives_every_row_the_first_rows_results_fails(inputs):
    body = "s = Sin(x) r = Gather(s, first) size = Shape(x) y = Expand(r, size)"
    assert not against(image_model(body, first=np.array([0])), image_model(), inputs).passed
