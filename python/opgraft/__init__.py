"""MaskTarget and ThresholdedRelu for NumPy, PyTorch, ONNX Runtime and TensorRT."""

from typing import TYPE_CHECKING

from opgraft import lazy
from opgraft.errors import ArgumentError, OpgraftError, OpgraftWarning

if TYPE_CHECKING:
    from opgraft import graph as graph
    from opgraft import torch as torch
    from opgraft.checking.verification import verify
    from opgraft.engine.builder import build
    from opgraft.libraries import ort_library, tensorrt_library
    from opgraft.ops import mask_target, set_num_threads, thresholded_relu, thresholded_relu_grad
    from opgraft.runtime.loader import load
    from opgraft.torch.exporter import export

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "OpgraftError",
    "OpgraftWarning",
    "build",
    "export",
    "load",
    "mask_target",
    "ort_library",
    "set_num_threads",
    "tensorrt_library",
    "thresholded_relu",
    "thresholded_relu_grad",
    "verify",
]

# Loaded on first use, so that `import opgraft` is quick and needs no optional package.
__getattr__ = lazy.offer(
    __name__,
    {
        "engine.builder": "build",
        "libraries": "ort_library tensorrt_library",
        "ops": "mask_target set_num_threads thresholded_relu thresholded_relu_grad",
        "runtime.loader": "load",
        "checking.verification": "verify",
        "torch.exporter": "export",
    },
)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "graph", "ops"]
