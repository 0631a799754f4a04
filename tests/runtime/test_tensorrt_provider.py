"""ONNX Runtime's TensorRT provider, as a double, and NVIDIA's real parser behind it."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import opgraft
from opgraft import graph
from opgraft.engine.backend import get_backend
from opgraft.errors import DependencyError
from opgraft.runtime.ort import session
from tests.doubles import ort_tensorrt as double
from tests.helpers import models

PLAIN = models.parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
X = np.array([0.5, 2], np.float32)


@pytest.fixture
def provider(machine, monkeypatch, workdir):
    double.install(machine, monkeypatch, workdir)


def run(model, x=X):
    with opgraft.load(model, device="tensorrt") as loaded:
        return loaded.run({"x": x})["y"].tolist()


def test_a_model_without_our_nodes_may_come_first(provider):
    assert run(PLAIN) == [-0.5, -2]
    assert run(graph.thresholded_relu_model(rank=1)) == [0, 2]


def test_a_session_of_the_users_that_came_first_is_named(provider):
    session.preload()
    ort.InferenceSession(PLAIN.SerializeToString(), ort.SessionOptions(), [(double.PROVIDER, {})])
    with pytest.raises(opgraft.OpgraftError, match="load this model before you open a session"):
        run(graph.thresholded_relu_model(rank=1))


def test_only_our_nodes_need_the_plugin_library(provider, monkeypatch):
    def missing(major, autoload):
        raise DependencyError("no plugins")

    monkeypatch.setattr(session, "tensorrt_library", missing)
    assert run(PLAIN) == [-0.5, -2]
    with pytest.raises(DependencyError, match="no plugins"):
        opgraft.load(graph.thresholded_relu_model(), device="tensorrt")


def test_an_input_of_any_rank_takes_each(provider):
    with opgraft.load(graph.thresholded_relu_model(), device="tensorrt") as model:
        for shape in [(2,), (1, 2, 1), (), (3,)]:
            x = np.full(shape, 3, np.float32)
            np.testing.assert_array_equal(model.run({"x": x})["y"], x, strict=True)


def test_nvidias_parser_needs_the_rank():
    trt = pytest.importorskip("tensorrt_rtx", exc_type=ImportError)
    backend = get_backend("rtx")
    model = onnx.ModelProto.FromString(PLAIN.SerializeToString())
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")

    def parsed(serialized):
        builder = trt.Builder(backend.logger)
        network = builder.create_network(0)
        parser = trt.OnnxParser(network, backend.logger)
        assert parser.parse(serialized)
        return tuple(network.get_input(0).shape)

    assert parsed(model.SerializeToString()) == ()
    assert parsed(session.with_ranks(model.SerializeToString(), {"x": 2})) == (-1, -1)
