"""How much of a model's Conv, Gemm and MatMul work is in float16."""

import math

from onnx import TensorProto

from opgraft.checking.runnable import Runnable
from opgraft.graph import editing, storage

_INNER = {
    "Conv": lambda node, a, b: math.prod(b[1:]),
    "ConvTranspose": lambda node, a, b: b[0],
    "Gemm": lambda node, a, b: a[0 if node.attributes.get_int("transA", 0) else 1],
    "MatMul": lambda node, a, b: a[-1],
}


def share_in_float16(path, inputs):
    graph = editing.from_proto(storage.read_model(path).with_weights())
    heavy = [node for node in graph.graph if node.op_type in _INNER]
    values = {v.name: v for node in heavy for v in (*node.inputs[:2], node.outputs[0])}
    shapes = {name: v.const_value.shape.numpy() for name, v in values.items() if v.const_value}
    found = Runnable(graph).values(inputs, [name for name in values if name not in shapes])
    shapes |= {name: array.shape for name, array in found.items()}
    work = {
        node: math.prod(shapes[node.outputs[0].name])
        * _INNER[node.op_type](node, *(shapes[v.name] for v in node.inputs[:2]))
        for node in heavy
    }
    half = sum(work[node] for node in heavy if node.outputs[0].dtype == TensorProto.FLOAT16)
    return half / sum(work.values())
