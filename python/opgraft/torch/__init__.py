"""The operators for PyTorch, on the CPU and CUDA kernels."""

import importlib
from typing import TYPE_CHECKING

from opgraft import lazy
from opgraft.errors import install_extra, require
from opgraft.operators import FOLDERS

if TYPE_CHECKING:
    from opgraft.operators.mask_target.torch import MaskTarget, mask_target, project_masks_on_boxes
    from opgraft.operators.thresholded_relu.torch import ThresholdedRelu, thresholded_relu

__all__ = [
    "MaskTarget",
    "ThresholdedRelu",
    "mask_target",
    "project_masks_on_boxes",
    "thresholded_relu",
]

__getattr__ = lazy.offer(
    __name__,
    {
        "operators.mask_target.torch": "MaskTarget mask_target project_masks_on_boxes",
        "operators.thresholded_relu.torch": "ThresholdedRelu thresholded_relu",
    },
)


def __dir__() -> list[str]:
    return __all__


require("torch", install_extra("torch"))
# This registers `torch.ops.opgraft.*`, which a saved program needs before it loads.
for _folder in FOLDERS:
    importlib.import_module(f"opgraft.operators.{_folder}.torch")
