"""What `build` says when the real TensorRT-RTX will not build a model."""

import logging
import os
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest

import opgraft
from opgraft import OpgraftError
from tests.helpers import models

trt = pytest.importorskip("tensorrt_rtx")
no_gpu = pytest.mark.skipif(
    Path("/dev/nvidiactl").exists(), reason="this needs a machine with no GPU"
)

NMS = "k = Constant<value = int64[1] {2}>() kept = NonMaxSuppression(boxes, scores, k)"


def refusal(text, opset=18, **weights):
    with pytest.raises(OpgraftError) as caught:
        opgraft.build(models.parse(text, opset, **weights), "m.engine", backend="rtx")
    assert not list(Path().iterdir())
    return str(caught.value)


def test_every_unsupported_operator_is_listed_at_once():
    said = refusal(f"""(float[2, 2] x, bool c, float[1, 3, 4] boxes, float[1, 1, 3] scores)
        => (float[] y, int64[] kept, int64[] n, float[] p) {{
        a = Det(x) b = acme.Twirl(x) d = Det(b) n = NonZero(x) {NMS}
        e = If<then_branch = t () => (float[] u) {{ u = Unique(x) }},
            else_branch = f () => (float[] v) {{ v = Compress(x, c) }}>(c)
        p = MaxPool<kernel_shape = [2], dilations = [2]>(boxes) y = Sum(a, d, e)
    }}""")
    assert "for 7 reasons" in said and "node 'det0' (Det), like 1 more, is an operator" in said
    for op_type in ("Twirl", "NonZero", "NonMaxSuppression", "Unique", "Compress", "MaxPool"):
        assert said.count(f"({op_type})") == 1
    assert "does not support dilations" in said


def test_a_missing_layer_is_not_blamed_on_the_shapes():
    said = refusal(f"(float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[] kept) {{ {NMS} }}")
    assert "(NonMaxSuppression) is an operator that TensorRT-RTX" in said
    assert '`backend="tensorrt"`' in said and "shape" not in said


@no_gpu
def test_the_driver_is_not_blamed():
    text = '(float[2] x, float[2] scales) => (float[] y) { y = Resize(x, "", scales) }'
    said = refusal(text.replace("[2] x", "[2, 2] x"))
    assert "scales is a shape tensor" in said
    assert not any(word in said.lower() for word in ("driver", "cuda", "_src"))


def test_asymmetric_quantisation_gets_its_remedy():
    text = """(float[2] x) => (float[2] y) {
        q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero)
    }"""
    assert "quantise the model symmetrically" in refusal(
        text, scale=np.float32(1), zero=np.uint8(9)
    )


def test_a_broken_graph_is_called_so():
    assert "no node computes 'z'" in refusal("(float[2] x) => (float[2] y) { y = Add(x, z) }")


def test_a_layer_that_would_round_uint8_its_own_way_is_named():
    text = """(uint8[1, 1, 2, 2] x) => (uint8[] y) {
        a = Transpose(x) y = Resize<mode = "linear">(a, "", scales)
    }"""
    said = refusal(text, scales=np.float32([1, 1, 2, 2]))
    assert said.startswith("node 'resize1' (Resize)") and "takes uint8" in said


def test_types_that_no_engine_has_are_named():
    said = refusal("(string[2] s, uint64 n) => (seq(uint64) y) { y = SequenceConstruct(n) }")
    assert "input 's' is of type string" in said and "output 'y' is of type sequence" in said


@no_gpu
@pytest.mark.parametrize(
    ("ending", "words"), [(signal.SIGUSR1, r"crashed .*\(SIGUSR1\)"), (signal.SIGKILL, "memory")]
)
def test_the_builders_death_is_an_error_and_loses_nothing(monkeypatch, ending, words):
    Path("m.engine").write_text("earlier")
    monkeypatch.setattr(trt, "OnnxParser", lambda *_: os.kill(os.getpid(), ending))
    with pytest.raises(OpgraftError, match=words):
        opgraft.build(models.linear(), "m.engine", shapes={"x": (1, 64)}, backend="rtx")
    assert Path("m.engine").read_text() == "earlier"


@no_gpu
def test_self_attention_which_crashes_the_builder_is_built_from_its_definition(capfd, caplog):
    model = models.parse("(float[1, 2, 4, 8] x) => (float[] y) { y = Attention(x, x, x) }", 23)
    with (
        caplog.at_level(logging.DEBUG, "opgraft.tensorrt"),
        warnings.catch_warnings(action="error"),
    ):
        manifest = opgraft.build(model, "m.engine", backend="rtx")
    assert manifest.outputs[0].shape == [1, 2, 4, 8] and "expanding Attention" in caplog.text
    assert capfd.readouterr() == ("", "")
