"""Whatever PyTorch's default exporter gets right, ours does too."""

import dataclasses
import warnings

import numpy as np
import onnxruntime
import pytest
import torch

import opgraft
from tests.helpers.export_zoo import ZOO

QUICK = {"deep lstm", "batch of one", "scripted loop"}


def prepared(name):
    torch.manual_seed(0)
    entry = ZOO[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return entry, entry.make().eval(), entry.inputs(*entry.example)


def flattened(result):
    if isinstance(result, torch.Tensor | int):
        return [result]
    if hasattr(result, "layers"):  # a cache of transformers
        result = [(layer.keys, layer.values) for layer in result.layers]
    elif isinstance(result, dict) or dataclasses.is_dataclass(result):
        result = list((result if isinstance(result, dict) else vars(result)).values())
    parts = result if isinstance(result, list | tuple) else []
    return [leaf for part in parts for leaf in flattened(part)]


def assert_right(path, module, inputs):
    session = onnxruntime.InferenceSession(path)
    actual = session.run(
        None, {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    )
    with torch.enable_grad():  # which keeps torch off its fused path, where padding differs
        expected = flattened(module(*inputs))
    assert expected
    for got, wanted in zip(actual, expected, strict=True):
        wanted = torch.as_tensor(wanted).detach().numpy()
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.stress) for name in ZOO]
)
def test_ours(name):
    entry, module, example = prepared(name)
    if entry.refusal:
        with pytest.raises(opgraft.OpgraftError, match=entry.refusal):
            opgraft.export(module, example, "m.onnx", dynamic_shapes=entry.axes)
        return
    opgraft.export(module, example, "m.onnx", dynamic_shapes=entry.axes)
    other = entry.inputs(*entry.other)
    with opgraft.load("m.onnx") as model:
        model.run({spec.name: x.numpy() for spec, x in zip(model.inputs, other, strict=True)})
    assert_right("m.onnx", module, other)


@pytest.mark.stress
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ZOO)
def test_pytorchs(name):
    entry, module, example = prepared(name)
    # PyTorch exports a recurrent layer with dynamic time only while these caches are empty.
    for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        operator._dispatch_cache.clear()

    def export_and_compare():
        torch.onnx.export(module, example, "m.onnx", dynamic_shapes=entry.axes, verbose=False)
        assert_right("m.onnx", module, entry.inputs(*entry.other))

    if entry.pytorch:
        export_and_compare()
    else:
        with pytest.raises(Exception):  # noqa: B017
            export_and_compare()
