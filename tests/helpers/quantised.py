"""Small networks with something to quantise, and a look at where their Q/DQ nodes went."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from tests.helpers import models
from tests.helpers.sessions import session


def weights(**shapes):
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, (np.prod(shape) / shape[0]) ** -0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def residual(opset=18):
    """A stem, a block with a plain shortcut, a block with a convolution in it, and a head."""
    text = """(float[batch, 3, 16, 16] x) => (float[batch, 10] y) {
        s = Conv<pads = [1, 1, 1, 1]>(x, stem, bias)
        a = Relu(s)
        b = Conv<pads = [1, 1, 1, 1]>(a, first)
        c = Add(b, a)
        d = Relu(c)
        e = Conv<pads = [1, 1, 1, 1]>(d, second)
        f = Relu(e)
        g = Conv(f, third)
        short = Conv(d, down)
        h = Add(short, g)
        i = Relu(h)
        j = GlobalMaxPool(i)
        k = Flatten(j)
        y = Gemm<transB = 1>(k, head, offset)
    }"""
    wide, narrow = (16, 16, 3, 3), (16, 16, 1, 1)
    shapes = {"stem": (16, 3, 3, 3), "first": wide, "second": wide, "third": narrow, "down": narrow}
    return models.parse(text, opset, **weights(**shapes, bias=(16,), head=(10, 16), offset=(10,)))


def stack(ending="y = Identity(c)", outputs="float[batch, 32] y", **changed):
    """Three products, named matmul0, matmul2 and matmul4."""
    text = f"""(float[batch, 32] x) => ({outputs}) {{
        a = MatMul(x, first)
        p = Relu(a)
        b = MatMul(p, second)
        q = Relu(b)
        c = MatMul(q, third)
        {ending}
    }}"""
    return models.parse(text, **weights(first=(32, 32), second=(32, 32), third=(32, 32)) | changed)


def lopsided(ending="y = Identity(c)", outputs="float[batch, 32] y", **changed):
    """Half of what its second product reads is 300 times larger, so INT8 loses the other half."""
    held = weights(first=(32, 32), second=(32, 32))
    gains = np.where(np.arange(32) % 2, 300, 1).astype(np.float32)
    scaled = {"first": held["first"] * gains, "second": held["second"] / gains[:, None]}
    return stack(ending, outputs, **scaled | changed)


def samples(shape, count=12, seed=1):
    rng = np.random.default_rng(seed)
    return [{"x": rng.normal(size=shape).astype(np.float32)} for _ in range(count)]


def folder(feeds, name="inputs"):
    Path(name).mkdir()
    for number, feed in enumerate(feeds):
        np.savez(f"{name}/{number:03}.npz", **feed)
    return name


def nodes_of(path):
    return {node.name: node for node in ir.load(path).graph}


def is_rounded(value):
    return value.producer() is not None and value.producer().op_type == "DequantizeLinear"


def layers_in_int8(path):
    layers = (n for n in nodes_of(path).values() if n.op_type.startswith(("Conv", "Gemm", "Mat")))
    return [node.name for node in layers if all(map(is_rounded, node.inputs[:2]))]


def centred_cosine(tested, source, feeds):
    """Measure two files in plain ONNX Runtime."""
    sides = []
    for path in (tested, source):
        running = session(onnx.load(path), library=True)
        results = (running.run(None, feed)[0] for feed in feeds)
        sides.append(np.concatenate([(y - y.mean(-1, keepdims=True)).ravel() for y in results]))
    return float(sides[0] @ sides[1] / np.linalg.norm(sides[0]) / np.linalg.norm(sides[1]))
