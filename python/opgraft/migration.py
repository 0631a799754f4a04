"""Lets pickles of release 0.1 find the inner classes that they name.

pickle imports `opgraft` first, and then looks for each module in `sys.modules`. So a stand-in
there is enough. Newer pickles name only public paths.
"""

import functools
import importlib.machinery
import importlib.util
import pkgutil
import sys
from typing import Any

_FIELDS = "types:SimpleNamespace"  # for a class of which only the stored fields are needed

_RELEASED_NAMES = {
    "graph.detections": {"Detections": _FIELDS},
    "graph.limits": {"Limits": _FIELDS},
    "graph.tensors": {"TensorSpec": _FIELDS},
    "operators.mask_target.options": {"MaskTargetOptions": _FIELDS},
    "ops.options": {"MaskTargetOptions": _FIELDS},
    "runtime.engine_model": {"_load_again": "opgraft.runtime.loader:load_version_1_engine"},
    "runtime.ort_model": {"OrtModel": "opgraft.runtime.loader:Version1Model"},
    "runtime.ort_session": {"Recipe": _FIELDS},
    "runtime.ort_values": {"Results": _FIELDS},
    "torch.detection": {},
    "torch.detection.detector": {"Detector": "opgraft.torch:Detector"},
    "torch.detection.support": {"Layout": _FIELDS},
    "torch.modules": {
        "MaskTarget": "opgraft.torch:MaskTarget",
        "ThresholdedRelu": "opgraft.torch:ThresholdedRelu",
    },
}


def _resolve(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(names[name])


def install() -> None:
    for path, names in _RELEASED_NAMES.items():
        spec = importlib.machinery.ModuleSpec(f"opgraft.{path}", None)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        vars(module)["__getattr__"] = functools.partial(_resolve, names)
