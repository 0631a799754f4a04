"""The opset of an export."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import opgraft
from opgraft import ArgumentError
from opgraft.torch import thresholded_relu
from tests.helpers.export_zoo import Lambda

X = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def changed_in_opset_18(x, conv):
    y = functional.interpolate(conv(functional.pad(x, (1, 1, 1, 1), "reflect")), scale_factor=2)
    a, b = y.chunk(2, 1)
    pooled = torch.cat([a.mean((2, 3)), b.amax((2, 3)), b.sum((2, 3))], 1)
    return pooled.unsqueeze(1).softmax(-1).reshape(x.shape[0], -1)


def export(module, opset, x=X, **options):
    opgraft.export(module, x, "m.onnx", opset=opset, **options)
    model = onnx.load("m.onnx")
    onnx.checker.check_model(model, full_check=True)
    imports = (entry for body in (model, *model.functions) for entry in body.opset_import)
    assert {entry.version for entry in imports if not entry.domain} == {opset}
    return model


@pytest.mark.parametrize("opset", [11, 17, pytest.param(23, marks=pytest.mark.stress)])
def test_the_file_has_the_opset(opset):
    module = Lambda(changed_in_opset_18, conv=nn.Conv2d(3, 5, 3))
    model = export(module, opset, dynamic_shapes={"x": {0: "batch"}})
    assert model.ir_version == {11: 6, 17: 8, 23: 11}[opset]


@pytest.mark.parametrize(
    ("module", "opset", "message"),
    [
        (
            Lambda(lambda x, norm: norm(x), norm=nn.LayerNorm(6)),
            13,
            r"LayerNormalization, in the module layers.norm\).*opset 17 or later",
        ),
        (Lambda(lambda x: x.softmax(1)), 12, "Softmax.*an inner axis; choose opset 13"),
        (Lambda(thresholded_relu), 15, "standard form of node.*ThresholdedReluEx.*opset 16"),
        pytest.param(
            Lambda(lambda x: torch.onnx.ops.attention(x, x, x)[0]),
            20,
            r"\(Attention\).*opset 23 or later",
            marks=pytest.mark.stress,
        ),
    ],
)
def test_the_node_that_prevents_it_is_named(module, opset, message, workdir):
    with pytest.raises(ArgumentError, match=f"opset {opset} cannot hold .*{message}"):
        export(module, opset)
    assert not list(workdir.iterdir())


@pytest.mark.parametrize(
    ("function", "opset"),
    [
        (lambda x: functional.gelu(functional.interpolate(x, scale_factor=2)), 18),
        (lambda x: functional.pad(x, (1, 1, 1, 1), "circular"), 20),
        (lambda x: (x > 0).amax(1), 20),
        pytest.param(lambda x: torch.onnx.ops.attention(x, x, x)[0], 23, marks=pytest.mark.stress),
    ],
    ids=["usual", "newer mode", "newer type", "newer operator"],
)
def test_the_default_is_18_unless_the_model_needs_more(function, opset):
    opgraft.export(Lambda(function), X, "m.onnx", dynamic_shapes={"x": {0: "batch"}})
    model = onnx.load("m.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [entry.version for entry in model.opset_import if not entry.domain] == [opset]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_script_goes_past_its_exporters_last_opset():
    export(torch.jit.script(nn.Conv2d(3, 2, 1)), 22)


def test_bfloat16_does_not_raise_a_chosen_opset():
    with pytest.raises(ArgumentError, match="opset 17 cannot hold a model in bfloat16"):
        export(nn.Conv2d(3, 2, 1), 17, precision="bf16")


@pytest.mark.parametrize("opset", [10, 1000, 17.0, "17", True])
def test_what_is_no_opset(opset):
    with pytest.raises(ArgumentError, match="opset must be a whole number from 11 to"):
        export(nn.ReLU(), opset)
