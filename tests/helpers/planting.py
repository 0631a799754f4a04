"""Healthy models, and seeded faults to plant in them."""

import copy

import numpy as np
from onnx import helper, numpy_helper

from tests.helpers import models

_MLP = """(float[6, 16] x) => (float[6, 16] y) {
    a = Gemm(x, m0, v0) b = Relu(a) c = Mul(b, k0) d = MatMul(c, m1) e = Add(d, v1) f = Tanh(e)
    g = Gemm(f, m2, v2) h = Sigmoid(g) i = Mul(g, h) j = Add(i, a) y = Gemm(j, m3, v3) }"""
_CONVOLUTIONS = """(float[2, 16, 6, 6] x) => (float[2, 16] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, c0, v0) b = Relu(a) c = Conv<pads = [1, 1, 1, 1]>(b, c1, v1)
    d = Mul(c, k0) e = Add(d, b) f = LeakyRelu(e) g = Conv(f, c2, v2)
    h = MaxPool<kernel_shape = [4, 4]>(g) i = Flatten(h) y = Gemm(i, m0, v3) }"""
_ATTENTION = """(float[2, 16, 16] x) => (float[2, 16, 16] y) {
    n = LayerNormalization(x, v0, v1) q = MatMul(n, m0) p = MatMul(n, m1) u = MatMul(n, m2)
    t = Transpose<perm = [0, 2, 1]>(p) s = MatMul(q, t) z = Mul(s, k0) a = Softmax<axis = 2>(z)
    o = MatMul(a, u) r = Add(o, x) l = LayerNormalization(r, v2, v3) f = MatMul(l, m3)
    b = Add(f, v4) g = Erf(b) h = Mul(g, k1) w = Add(h, r) y = LogSoftmax<axis = 2>(w) }"""


def healthy_models():
    rng = np.random.default_rng(0)
    makers = {
        "m": lambda: rng.normal(0, 0.25, (16, 16)),
        "c": lambda: rng.normal(0, 0.1, (16, 16, 3, 3)),
        "v": lambda: rng.normal(0.3, 0.5, 16),
        "k": lambda: rng.uniform(0.6, 1.2),
    }
    for text in (_MLP, _CONVOLUTIONS, _ATTENTION):
        names = [f"{kind}{n}" for kind in makers for n in range(5) if f"{kind}{n}" in text]
        yield models.parse(text, **{name: np.float32(makers[name[0]]()) for name in names})


def _change_weight(model, node, rng, change, ranks):
    weights = [w for w in model.graph.initializer if w.name in node.input and len(w.dims) in ranks]
    if weights:
        weight = weights[rng.integers(len(weights))]
        old = numpy_helper.to_array(weight)
        with np.errstate(over="ignore"):
            weight.CopyFrom(
                numpy_helper.from_array(np.asarray(change(old), old.dtype), weight.name)
            )
    return bool(weights)


def _flip_sign(model, node, rng):
    if node.op_type == "Add":
        node.op_type = "Sub"
    elif not _change_weight(model, node, rng, np.negative, range(5)):
        at = list(model.graph.node).index(node)
        wrong = helper.make_node("Neg", [f"{node.output[0]}_right"], node.output, node.name)
        node.output[0], node.name = wrong.input[0], f"{node.name}_right"
        model.graph.node.insert(at + 1, wrong)
    return True


def _drop_bias(model, node, rng):
    if node.op_type in ("Conv", "Gemm", "LayerNormalization"):
        return bool(node.input.pop())
    return node.op_type == "Add" and _change_weight(model, node, rng, np.zeros_like, [1])


def _swap_axis(model, node, rng):
    for attribute in node.attribute:
        if attribute.name == "axis":
            attribute.i = 1
            return True
        if attribute.name == "perm":
            attribute.ints[:] = 0, 1, 2
            return True
    return _change_weight(model, node, rng, lambda w: np.swapaxes(w, -1, -2).copy(), [2, 4])


def _change_constant(model, node, rng):
    def change(old):
        new = old.copy()
        new.flat[rng.integers(new.size)] += 10 ** rng.uniform(-2.5, 0.5)
        return new

    return _change_weight(model, node, rng, change, range(5))


def _overflow(model, node, rng):
    def change(old):
        return old / np.abs(old).max() * np.finfo(old.dtype).max

    return node.op_type != "Add" and _change_weight(model, node, rng, change, range(5))


FAULTS = (_flip_sign, _drop_bias, _swap_axis, _change_constant, _change_constant, _overflow)


def planted(model, rng):
    """Yield (the kind of fault, the faulty node's name, a copy of the model with it)."""
    for index, original in enumerate(model.graph.node):
        for fault in FAULTS if original.op_type != "Cast" else ():
            faulty = copy.deepcopy(model)
            if fault(faulty, faulty.graph.node[index], rng):
                yield fault.__name__, original.name, faulty
