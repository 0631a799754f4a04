"""The operators as `torch.ops.opgraft.*`, each with a function that takes the quickest way."""

from opgraft.torch import kernels
from opgraft.torch.dispatch import Derivative, Function, define
from opgraft.torch.kernels import flat_options as flat_options
from opgraft.torch.kernels import options_from_flat as options_from_flat

_MASK_ARGUMENTS = (
    "Tensor rois, Tensor gt_masks, Tensor matches, Tensor cls_targets, "
    "int num_classes, int height, int width, int sample_ratio, bool aligned, bool clip, "
    "float? binarize, int first_class, bool check"
)

mask_target, call_mask_target = define(
    "mask_target",
    f"({_MASK_ARGUMENTS}) -> (Tensor, Tensor)",
    kernels.mask_target,
    kernels.mask_target_fake,
)
# The targets without the weights.
mask_crops, _ = define(
    "mask_crops",
    f"({_MASK_ARGUMENTS}) -> Tensor",
    lambda *arguments: kernels.mask_target(*arguments, weights=False)[0],
    lambda *arguments: kernels.mask_target_fake(*arguments)[0],
)
call_thresholded_relu_grad: Function
thresholded_relu_grad, call_thresholded_relu_grad = define(
    "thresholded_relu_grad",
    "(Tensor x, Tensor dy, float threshold) -> Tensor",
    kernels.relu_grad,
    kernels.relu_grad_fake,
    Derivative(
        backward=lambda x, ddx, threshold: (None, call_thresholded_relu_grad(x, ddx, threshold)),
        pointwise=kernels.select,
    ),
)
thresholded_relu, call_thresholded_relu = define(
    "thresholded_relu",
    "(Tensor x, float threshold, float value) -> Tensor",
    kernels.relu,
    kernels.relu_fake,
    Derivative(
        backward=lambda x, dy, threshold, _: (call_thresholded_relu_grad(x, dy, threshold),),
        pointwise=lambda x, threshold, value: kernels.select(x, x, threshold, value),
    ),
)
