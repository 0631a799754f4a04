"""`inspect` counts what a model is made of, and lists its nodes."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import opgraft
from opgraft.support import gpu
from tests.helpers import models


def branching():
    text = """(float[n, 64] x, bool c) => (float[n, 32] y) {
        half = Constant<value = float16[3] {1, 2, 3}>()
        a = MatMul(x, w)
        b = opgraft.ThresholdedReluEx(a)
        y = If(c) <
            then_branch = t () => (float[n, 32] p) <float k = {2}> { p = Mul(b, k) },
            else_branch = e () => (float[n, 32] q) { i = NonZero(b) q = Mul(b, b) }
        >
    }"""
    packed, words = np.ones(5, ml_dtypes.int4), np.array(["ab", "c"], object)
    return models.parse(text, w=np.ones((64, 32), np.float32), packed=packed, words=words)


@pytest.mark.parametrize("external", [False, True])
def test_operators_weights_and_opsets(cli, external):
    onnx.save(branching(), "m.onnx", save_as_external_data=external, location="w.bin")
    facts = cli("inspect", "m.onnx", "--json").json()
    assert facts["opsets"] == {"ai.onnx": 18, "opgraft": 1} and "layers" not in facts
    assert next(iter(facts["operators"].items())) == ("Mul", 2)
    assert facts["operators"]["opgraft::ThresholdedReluEx"] == 1
    assert sum(facts["operators"].values()) == facts["node_count"] == 7
    assert {name: tuple(total.values()) for name, total in facts["weights"]["types"].items()} == {
        "float32": (2, 2049, 8196),
        "float16": (1, 3, 6),
        "int4": (1, 5, 3),
        "string": (1, 2, 3),
    }
    text = " ".join(cli("inspect", "m.onnx").out.split())
    assert all(
        part in text for part in ("ai.onnx=18", "weights: 8.2 kB", "float32 2 2,049", "Mul 2")
    )


def test_layers_have_their_shapes(cli):
    facts = cli("inspect", models.save(branching()), "--layers", "--json").json()
    found = {layer["name"]: layer for layer in facts["layers"]}
    assert len(found) == 7
    assert [t["shape"] for t in found["matmul1"]["inputs"]] == [["n", 64], [64, 32]]
    assert found["thresholdedreluex2"]["outputs"][0]["shape"] == ["n", 32]
    assert found["NonZero_i"]["inside"] == "if3.else_branch"
    assert found["NonZero_i"]["outputs"] == [{"name": "i", "dtype": "int64", "shape": [2, None]}]
    assert "a: float32 (n, 32)" in cli("inspect", "m.onnx", "--layers").out


def test_layers_of_a_model_that_onnx_cannot_follow(cli):
    text = "(float[2] x, float[3] z) => (float[2] y) { a = acme.Twirl(x) b = Add(x, z) y = Neg(a) }"
    facts = cli("inspect", models.save(models.parse(text)), "--layers", "--json").json()
    assert facts["layers"][0]["outputs"] == [{"name": "a", "dtype": "unknown", "shape": None}]


@pytest.mark.skipif(bool(gpu.driver().gpus), reason="this is about a machine with no GPU")
def test_an_engines_layers_need_a_gpu(cli):
    pytest.importorskip("tensorrt_rtx")
    opgraft.build(models.relu(), "e", shapes=models.RELU_SHAPES, workspace="1G", layer_details=True)
    assert f"workspace={1 << 30}" in cli("inspect", "e").out
    cli("inspect", "e", "--layers").fails("only on a GPU", "inspect the ONNX model")
