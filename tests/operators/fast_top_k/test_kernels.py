"""FastTopK at every level, against a stable sort, and the TopK nodes that it replaces."""

import numpy as np
import onnx
import pytest

import opgraft
from tests.helpers import models
from tests.helpers.convolutions import each_level
from tests.helpers.sessions import session
from tests.operators.fast_top_k.reference import of_node

ODD = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1])


@each_level
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 1), {"k": 1, "axis": 1}),
        ((70, 85), {"k": 1, "axis": 1}),
        ((2, 15, 1100), {"k": 1, "axis": 1}),
        ((2, 2, 33), {"k": 1, "axis": 1}),
        ((9, 3234), {"k": 300, "axis": 1}),
        ((40, 3, 2), {"k": 37, "axis": 0}),
        ((0, 5), {"k": 2, "axis": 1}),
    ],
)
def test_any_values_in_any_layout(backend, shape, options):
    rng = np.random.default_rng(0)
    plain = rng.standard_normal(shape, np.float32)
    for x in (plain, plain.round(), rng.choice(ODD, shape), rng.choice(ODD[[0, 0, 3]], shape)):
        expected = of_node([x], options)
        wanted = [(array.shape, array.dtype) for array in expected]
        found = backend.server().ask("FastTopK", "cpu", options, [x], wanted, (1, 3))
        assert [array.tobytes() for array in found] == [array.tobytes() for array in expected]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [("axis = 2", "has no axis 2"), ("axis = 1, k = 6", "must have from 6 to")],
)
def test_what_does_not_fit_is_refused(attributes, message):
    text = f"(float[?, ?] x) => (y) {{ y, i = opgraft.FastTopK<{attributes}>(x) }}"
    with pytest.raises(Exception, match=message):
        session(models.parse(text), library=True).run(None, {"x": np.ones((2, 5), np.float32)})


@pytest.mark.parametrize(
    ("rows", "body", "kinds"),
    [
        (400, "y, i = TopK(x, k)", ["FastTopK"]),
        (400, "y, i = TopK<axis = 0>(x, one)", ["FastTopK"]),
        (400, "y, i = TopK<largest = 0>(x, k)", ["TopK"]),
        (4, "y, i = TopK(x, k)", ["TopK"]),
    ],
)
def test_a_large_search_goes_to_the_kernel_with_the_same_results(rows, body, kinds):
    text = f"(float[{rows}, 300] x) => (float[?, ?] y, int64[?, ?] i) {{ {body} }}"
    model = models.parse(text, k=[5], one=[1])
    feed = {"x": np.random.default_rng(0).standard_normal((rows, 300), np.float32).round(1)}
    opgraft.convert(model, "cpu.onnx", target="cpu", verify=False)
    written = onnx.load("cpu.onnx")
    assert [node.op_type for node in written.graph.node] == kinds
    expected = session(model, library=False).run(None, feed)
    for library in (True, False):
        assert all(map(np.array_equal, session(written, library=library).run(None, feed), expected))
