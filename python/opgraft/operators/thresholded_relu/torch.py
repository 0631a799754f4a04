"""ThresholdedRelu for PyTorch: the function and the module."""

import torch
from torch import Tensor, nn

from opgraft.operators.base.torch_dispatch import fx_call, script_as
from opgraft.operators.base.torch_kernels import check_tensors
from opgraft.operators.thresholded_relu import torch_operators as operators
from opgraft.operators.thresholded_relu.function import DESCRIPTION, relu_options
from opgraft.support.numbers import real_number


def thresholded_relu(x: Tensor, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    """Return `x` where it is above `threshold`, and `value` elsewhere, NaN included."""
    if type(x) is not Tensor or type(threshold) is not float or type(value) is not float:
        traced: Tensor | None = fx_call(thresholded_relu, (x, threshold, value))
        if traced is not None:
            return traced
        check_tensors(("x",), (x,))
        threshold, value = real_number("threshold", threshold), real_number("value", value)
    y: Tensor = operators.call(x, threshold, value)
    return y


def _in_script(x: Tensor, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    y: Tensor = torch.ops.opgraft.thresholded_relu(x, threshold, value)
    return y


script_as(thresholded_relu, _in_script)


class ThresholdedRelu(nn.Module):
    """A module that gives `x` where it is above `threshold`, and `value` elsewhere."""

    __module__ = "opgraft.torch"  # the path that a pickle holds
    opgraft_output_names = DESCRIPTION.output_names

    def __init__(self, threshold: float = 1.0, value: float = 0.0) -> None:
        super().__init__()
        self.threshold, self.value = relu_options(threshold, value)

    def forward(self, x: Tensor) -> Tensor:
        """Return a new tensor of the shape and type of `x`."""
        return thresholded_relu(x, self.threshold, self.value)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}, value={self.value}"
