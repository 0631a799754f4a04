"""Operators that a builder refuses, or that PyTorch's exporter fixes to one size."""

import numpy as np
import onnx
import pytest

import opgraft

torch = pytest.importorskip("torch")
ops = pytest.importorskip("torchvision.ops")
F = torch.nn.functional


def assert_same_results(path, module, *inputs, atol=2e-6):
    with opgraft.load(path, device="cpu") as model:
        feed = {spec.name: x.numpy() for spec, x in zip(model.inputs, inputs, strict=True)}
        results = model.run(feed).values()
    with torch.no_grad():
        for actual, expected in zip(results, module(*inputs), strict=True):
            np.testing.assert_allclose(actual, expected.numpy(), rtol=0, atol=atol, strict=True)


def builds_on_rtx(model, **shapes):
    pytest.importorskip("tensorrt_rtx")
    return opgraft.build(model, "m.engine", shapes=shapes or None, backend="rtx")


class Pools(torch.nn.Module):
    def forward(self, x):
        values, places = F.adaptive_max_pool2d(x.round(), (3, 2), return_indices=True)
        return (
            F.adaptive_avg_pool2d(x, 3),
            F.adaptive_avg_pool2d(x, (6, None)),
            F.adaptive_avg_pool1d(x[:, :, 0], 5),
            F.adaptive_avg_pool3d(x[None], (2, 3, 4)),
            F.adaptive_max_pool2d(x, 1),
            F.adaptive_max_pool2d(x[0], (4, 7)),
            F.adaptive_max_pool3d(x[None], (2, 3, 4)),
            values,
            places,
        )


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    path = tmp_path_factory.mktemp("pools") / "m.onnx"
    sizes = {"x": {2: "h", 3: "w"}}
    # The example's height divides evenly, and its width does not.
    assert not opgraft.export(Pools(), torch.randn(2, 3, 12, 23), path, dynamic_shapes=sizes).limits
    return path


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (3, 3), (12, 28), (13, 41), (100, 7)])
def test_adaptive_pools_take_any_size(pools, size):
    assert_same_results(pools, Pools(), torch.randn(2, 3, *size))


def test_an_infinity_spoils_only_the_windows_that_hold_it(pools):
    x = torch.randn(2, 3, 10, 11)
    x[:, :, 3, 3] = torch.inf
    assert_same_results(pools, Pools(), x)


def test_adaptive_pools_build(pools):
    builds_on_rtx(pools, x=((2, 3, 2, 2), (2, 3, 20, 24), (2, 3, 99, 99)))


def test_even_windows_of_a_fixed_size_are_ordinary_pools():
    class Even(torch.nn.Module):
        def forward(self, x):
            return F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_max_pool2d(x, (4, 1))

    opgraft.export(Even(), x := torch.randn(1, 2, 8, 9), "m.onnx")
    assert [node.op_type for node in onnx.load("m.onnx").graph.node] == ["AveragePool", "MaxPool"]
    assert_same_results("m.onnx", Even(), x)


class Deformable(torch.nn.Module):
    """A modulated layer with every option, and a plain one."""

    def __init__(self):
        super().__init__()
        window = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
        self.first = ops.DeformConv2d(6, 4, groups=2, **window)
        self.controls = torch.nn.Conv2d(6, 3 * 6 * 3, **window)
        self.second = ops.DeformConv2d(4, 2, 1, bias=False)

    def forward(self, x):
        offsets, mask = self.controls(x).split([36, 18], 1)
        y = self.first(x, offsets * 4, mask.sigmoid())
        return y, self.second(y, (offsets[:, :2] * 3).round())


@pytest.fixture(scope="module")
def deformable(tmp_path_factory):
    path, module = tmp_path_factory.mktemp("deformable") / "m.onnx", Deformable().eval()
    sizes = {"x": {0: "batch", 2: "h", 3: "w"}}
    opgraft.export(module, torch.randn(2, 6, 9, 8), path, dynamic_shapes=sizes)
    return path, module


@pytest.mark.parametrize("shape", [(1, 6, 4, 5), (3, 6, 17, 12)])
def test_torchvisions_deformable_convolution_is_exported_in_plain_operators(deformable, shape):
    path, module = deformable
    model = onnx.load(path)
    assert "DeformConv" not in {node.op_type for node in model.graph.node}
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    assert_same_results(path, module, torch.randn(shape), atol=1e-5)


def test_a_deformable_convolution_builds_in_float16_too(deformable):
    shapes = (1, 6, 4, 4), (2, 6, 9, 8), (4, 6, 64, 64)
    builds_on_rtx(deformable[0], x=shapes)
    opgraft.convert(deformable[0], "half.onnx", precision="fp16")
    assert builds_on_rtx("half.onnx", x=shapes).precision == "fp16"


class Smoothed(torch.nn.Module):
    def forward(self, x):
        return (
            F.interpolate(x, size=(7, 23), mode="bilinear", antialias=True),
            F.interpolate(x, scale_factor=0.5, mode="bicubic", antialias=True),
            F.interpolate(x, scale_factor=(0.3, 1.5), mode="bilinear", antialias=True),
        )


def test_an_antialiased_resize_follows_its_scale_factor_at_any_size():
    sizes = {"x": {2: torch.export.Dim("h", min=8), 3: torch.export.Dim("w", min=8)}}
    opgraft.export(Smoothed(), torch.rand(1, 2, 20, 24), "m.onnx", dynamic_shapes=sizes)
    for size in [(20, 24), (33, 17), (10, 45)]:
        assert_same_results("m.onnx", Smoothed(), torch.rand(1, 2, *size), atol=1e-5)
    builds_on_rtx("m.onnx", x=((1, 2, 10, 10), (1, 2, 20, 24), (1, 2, 99, 99)))
