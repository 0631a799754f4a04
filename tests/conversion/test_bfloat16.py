from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import opgraft
from opgraft import ArgumentError, OpgraftError
from opgraft.graph import convert
from tests.helpers import models
from tests.helpers import quantised as q

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")


def bf16(model, **options):
    result = convert(models.save(model), "b.onnx", precision="bf16", **options)
    onnx.checker.check_model("b.onnx", full_check=True)
    return {node.op_type: node.reason for node in result.kept_fp32}


@pytest.mark.parametrize("opset", [11, 18])
def test_the_opset_is_raised_and_the_rounding_simulated(cli, opset):
    result = cli("convert", models.save(q.residual(opset)), "-o", "b.onnx", "--precision=bf16")
    assert "rounding: simulated" in result.out
    assert "(bf16, checked against m.onnx)" in result.out
    model = onnx.load("b.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == 22
    assert {weight.data_type for weight in model.graph.initializer} == {TensorProto.BFLOAT16}
    report = opgraft.verify("b.onnx", device="cpu", layers=True)
    assert report.passed
    assert report.cases[0].outputs[0].error > 1e-4


@pytest.mark.parametrize(
    ("make", "shape"), [(q.residual, (2, 3, 16, 16)), (models.linear, (2, 64))]
)
def test_it_builds_on_tensorrt_rtx_and_load_says_why_the_cpu_cannot(workdir, make, shape):
    assert not bf16(make())
    with pytest.raises(OpgraftError, match=r"no bfloat16 kernel for its \w+ nodes.*opgraft build"):
        opgraft.load("b.onnx", device="cpu")
    pytest.importorskip("tensorrt_rtx")
    opgraft.build("b.onnx", "b.engine", backend="rtx", shapes={"x": shape})
    assert Path("b.engine").stat().st_size


def test_what_tensorrt_lacks_in_bfloat16_stays(workdir):
    pytest.importorskip("tensorrt_rtx")
    text = """(float[1, 4, 4, 4] x) => (float[1, 4, 5, 5] y) {
        a = Conv(x, w) b = LpNormalization(a) y = ConvTranspose(b, up)
    }"""
    kept = bf16(models.parse(text, **q.weights(w=(4, 4, 1, 1), up=(4, 4, 2, 2))))
    assert kept.keys() == {"ConvTranspose", "LpNormalization"}
    opgraft.build("b.onnx", "b.engine", backend="rtx")


def test_what_only_overflows_float16_is_converted(workdir):
    model = q.stack("e = Mul(c, huge) s = Mul(e, e) y = Sqrt(s)", huge=np.float32(1e9))
    assert not bf16(model)


def test_a_cancellation_is_repaired(workdir):
    model = q.stack("far = Add(c, by) y = Sub(far, by)", by=np.float32(200))
    assert bf16(model).keys() == {"Add", "Sub"}
    assert opgraft.verify("b.onnx", device="cpu").passed


@pytest.mark.parametrize(
    ("constant", "reason"),
    [(np.finfo(np.float32).min, "would overflow bfloat16"), (301, "whole numbers")],
)
def test_constants_that_it_cannot_hold_stay(workdir, constant, reason):
    assert reason in bf16(q.stack("y = Max(c, k)", k=np.float32(constant)))["Max"]


def test_one_half_precision_is_not_converted_to_the_other(workdir):
    bf16(q.stack())
    with pytest.raises(ArgumentError, match="in bf16 already"):
        convert("b.onnx", "h.onnx", precision="fp16")


def test_export_takes_bf16_and_says_how_to_get_int8(workdir):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3)), torch.randn(1, 3, 8, 8)
    result = opgraft.export(module, x, "b.onnx", precision="bf16")
    assert (result.precision, result.rounding) == ("bf16", "simulated")
    assert q.nodes_of("b.onnx").popitem()[1].inputs[0].dtype == TensorProto.BFLOAT16
    with pytest.raises(ArgumentError, match=r"opgraft convert .* --precision int8"):
        opgraft.export(module, x, "q.onnx", precision="int8")
