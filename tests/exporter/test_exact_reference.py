"""An export is held to the module's true results, not to PyTorch's rounding of them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import opgraft

X = torch.linspace(1, 2, 12).reshape(3, 4)
TWO_TOLERANCES = 8e-4


class Scale(nn.Module):
    """Multiplies by 2, with a relative error of its own in each way of being run."""

    def __init__(self, float32=0.0, traced=0.0, runs_in_float64=True):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))
        self.errors = {torch.float32: float32} | ({torch.float64: 0.0} if runs_in_float64 else {})
        self.traced = traced

    def forward(self, x):
        error = self.traced if torch.compiler.is_exporting() else self.errors[x.dtype]
        y = x * self.weight * (1 + error)
        # One large element makes that error small beside the whole output, as rounding errors are.
        return torch.cat([y.flatten(), self.weight.reshape(1) * 50])


@pytest.mark.parametrize("dynamic", [None, {"x": {0: "batch"}}])
def test_a_file_that_is_more_exact_than_pytorch_passes(dynamic):
    module = Scale(float32=TWO_TOLERANCES)
    result = opgraft.export(module, X, "m.onnx", dynamic_shapes=dynamic)
    (y,) = opgraft.load("m.onnx").run({"x": X.numpy()}).values()
    np.testing.assert_array_equal(y[:-1], 2 * X.flatten().numpy())
    assert not result.warnings and module.training and module.weight.dtype == torch.float32


@pytest.mark.parametrize(
    "errors",
    [
        {"traced": TWO_TOLERANCES},
        {"float32": TWO_TOLERANCES, "traced": -TWO_TOLERANCES},
        {"float32": 0.1},
        {"float32": TWO_TOLERANCES, "runs_in_float64": False},
    ],
    ids=["wrong file", "both wrong", "too far for rounding", "no float64"],
)
def test_any_other_difference_is_refused(errors):
    with pytest.raises(opgraft.MismatchError, match="differs from the module"):
        opgraft.export(Scale(**errors), X, "m.onnx")
    assert not Path("m.onnx").exists()
