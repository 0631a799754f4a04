"""For the tests on real models: their download, and how much of their work is converted."""

import math

import pytest
from onnx import TensorProto

from opgraft.onnx_model import editing
from opgraft.onnx_model.io import storage
from opgraft.verification import cases
from opgraft.verification.runnable import Runnable

_INNER = {
    "Conv": lambda node, a, b: math.prod(b[1:]),
    "ConvTranspose": lambda node, a, b: b[0],
    "Gemm": lambda node, a, b: a[0 if node.attributes.get_int("transA", 0) else 1],
    "MatMul": lambda node, a, b: a[-1],
}


def require_download(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the model hub cannot be reached: {type(error).__name__}")


def _multiplications(path):
    """Count the multiplications of Conv, Gemm and MatMul, on made-up inputs."""
    graph = editing.normalized(source := storage.load_model(path))
    runnable = Runnable.as_stored(graph)
    _, inputs = next(iter(cases.CheckInputs(runnable, source).generated()))
    heavy = [node for node in graph.graph if node.op_type in _INNER]
    values = {v.name: v for node in heavy for v in (*node.inputs[:2], node.outputs[0])}
    shapes = {name: v.const_value.shape.numpy() for name, v in values.items() if v.const_value}
    found = runnable.values(inputs, [name for name in values if name not in shapes])
    shapes |= {name: array.shape for name, array in found.items()}
    return {
        node: math.prod(shapes[node.outputs[0].name])
        * _INNER[node.op_type](node, *(shapes[v.name] for v in node.inputs[:2]))
        for node in heavy
    }


def share_in_float16(path):
    work = _multiplications(path)
    half = sum(work[node] for node in work if node.outputs[0].dtype == TensorProto.FLOAT16)
    return half / sum(work.values())


def share_of_convolutions(path, names):
    work = {node.name: n for node, n in _multiplications(path).items() if node.op_type == "Conv"}
    return sum(work.get(name, 0) for name in names) / sum(work.values())
