"""From PyTorch to ONNX Runtime or TensorRT, checked, with fast operators for Mask R-CNN."""

import lazy_loader

from opgraft.support.version import VERSION

__version__ = VERSION

# `__init__.pyi` lists the names. Each is imported on first use, so `import opgraft` is quick.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `from opgraft import *` must not need PyTorch, nor hide it.
__all__ = [name for name in _names if name not in ("graph", "runtime", "torch")]
