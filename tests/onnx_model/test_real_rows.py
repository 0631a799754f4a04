"""On a CPU, the rows that a graph masks afterwards are not computed."""

import numpy as np
import onnx
import pytest

import opgraft
from tests.helpers import detectors, models
from tests.helpers.sessions import session

RNG = np.random.default_rng(0)
ROWS = 6  # every axis has this size, so no shape tells which one a node works along
X = RNG.standard_normal((ROWS, ROWS, ROWS), np.float32)
WEIGHTS = {
    "w": RNG.standard_normal((ROWS, ROWS), np.float32),
    "full": RNG.standard_normal(X.shape, np.float32),
    "zero": np.float32(0),
    "column": np.array([-1, 1, 1]),
    "flat": np.array([ROWS, ROWS**2]),
    "cube": np.array(X.shape),
    "order": np.arange(ROWS)[::-1].copy(),
    "first": np.array([0]),
    "last": np.array([-1]),
    "down": np.array([1, 0, 0, -1, 0, 0]),
    "across": np.array([0, 1, 0, 0, -1, 0]),
}


def masked(step, outputs="y"):
    """`step` makes b from a, the result of a product."""
    declared = ", ".join(f"float[6, 6, 6] {name}" for name in outputs.split())
    body = f"a = MatMul(x, w) {step} k = Reshape(keep, column) y = Where(k, b, zero)"
    text = f"(float[6, 6, 6] x, bool[6] keep) => ({declared}) {{ {body} }}"
    return models.parse(text, **WEIGHTS)


def rows_computed(path, feed, op_type):
    """Run a file without our library, and return the rows of each such node's result."""
    model = onnx.load(path)
    names = [node.output[0] for node in model.graph.node if node.op_type == op_type]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return [len(value) for value in session(model, library=False).run(names, feed)]


@pytest.mark.parametrize(
    ("step", "skips"),
    [
        ("b = Relu(a)", True),
        ("b = Add(a, full)", True),
        ("b = Add(a, w)", True),
        ("b = MatMul(w, a)", True),
        ("b = Softmax(a)", True),
        ("b = Softmax<axis = 0>(a)", False),
        ("b = Softmax<axis = -3>(a)", False),
        ("b = Transpose<perm = [0, 2, 1]>(a)", True),
        ("b = Transpose(a)", False),
        ("b = Gather<axis = 1>(a, order)", True),
        ("b = Gather(a, order)", False),
        ("m = ReduceMax(a, last) b = Sub(a, m)", True),
        ("m = ReduceMax(a, first) b = Sub(a, m)", False),
        ("m = ReduceMax<keepdims = 0>(a, last) b = Sub(a, m)", False),
        ("m = ReduceMax(a) b = Sub(a, m)", False),
        ("b = Pad(a, across)", True),
        ("b = Pad(a, down)", False),
        ("f = Reshape(a, flat) g = Tanh(f) b = Reshape(g, cube)", True),
        ("b = Trilu(a)", False),
    ],
)
def test_rows_are_skipped_only_where_they_are_independent(step, skips):
    model = masked(step)
    opgraft.convert(model, "cpu.onnx", target="cpu", verify=False)
    with opgraft.load(model, device="cpu") as loaded:
        for keep in ([1, 0, 0, 1, 0, 1], [0, 0, 1, 0, 0, 0], [0] * ROWS, [1] * ROWS):
            feed = {"x": X, "keep": np.array(keep, bool)}
            (expected,) = session(model, library=False).run(None, feed)
            np.testing.assert_allclose(loaded.run(feed)["y"], expected, atol=1e-5)
            rows = 1 + sum(keep[1:]) if skips else ROWS
            assert rows_computed("cpu.onnx", feed, "MatMul")[0] == rows


def test_a_result_that_is_needed_elsewhere_keeps_every_row():
    opgraft.convert(masked("b = Relu(a)", "y a"), "cpu.onnx", target="cpu")
    assert "Compress" not in {node.op_type for node in onnx.load("cpu.onnx").graph.node}


@pytest.fixture(scope="module", params=["masks", "keypoints"])
def detector(request, tmp_path_factory):
    settings = {"masks": False, "keypoints": 3} if request.param == "keypoints" else {}
    model = detectors.tiny(strides=(8,), box_detections_per_img=200, **settings)
    images, folder = detectors.photos(2, 48, 64), tmp_path_factory.mktemp("rows")
    opgraft.export(model, images, folder / "m.onnx", verify=False)
    opgraft.convert(folder / "m.onnx", folder / "cpu.onnx", target="cpu", verify=False)
    return model, images, folder / "cpu.onnx"


def test_a_detectors_heads_pay_for_the_objects_that_are_there(detector):
    model, images, path = detector
    feed = {"images": images.numpy()}
    own = session(onnx.load(path), library=False)
    found = {output.name: own.run([output.name], feed)[0] for output in own.get_outputs()}
    count = detectors.assert_torchvisions(found, model, images)
    assert 0 < count < 400 and rows_computed(path, feed, "ConvTranspose") == [count]
    assert "Gemm" in {n.op_type for n in onnx.load(path).graph.node if "real_rows" in n.output[0]}


def test_converting_again_changes_no_node(detector):
    opgraft.convert(detector[2], "again.onnx", target="cpu", verify=False)
    assert onnx.load("again.onnx").graph.node == onnx.load(detector[2]).graph.node


def test_half_precision_gets_its_fixed_shapes_back(detector):
    opgraft.convert(detector[2], "half.onnx", precision="fp16", verify=False)
    assert "Compress" not in {node.op_type for node in onnx.load("half.onnx").graph.node}
