"""From PyTorch to ONNX Runtime or TensorRT, checked, with fast operators for Mask R-CNN."""

import os
import sys

import lazy_loader

from opgraft import migration
from opgraft.support.version import VERSION

__version__ = VERSION

# ONNX Runtime reads this once, as it starts. Here that is before any library can start it for us.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ.get("ORT_DISABLE_TELEMETRY") or "1"
if os.environ["ORT_DISABLE_TELEMETRY"] == "1" and sys.modules.get("onnxruntime"):
    sys.modules["onnxruntime"].disable_telemetry_events()

migration.install()

# `__init__.pyi` lists the names. Each is imported on first use, so `import opgraft` is quick.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `from opgraft import *` must not need PyTorch, nor hide it.
__all__ = [name for name in _names if name not in ("graph", "runtime", "torch")]
