"""Where the shared libraries are, for people with their own sessions and builders."""

import importlib.metadata
import sys
from pathlib import Path
from typing import Any

from opgraft import _native
from opgraft.errors import DependencyError, require

ORT_LIBRARY_NAME = "libopgraft_ort.so"

_FOLDER = Path(_native.__file__).parent / "lib"
_TENSORRT_PACKAGES = [
    f"tensorrt{kind}{cuda}" for kind in ("", "-lean") for cuda in ("", "-cu13", "-cu12")
]


def reinstall_advice(*, plugins: bool) -> str:
    """The build downloads nvcc and TensorRT's headers by itself."""
    switches = "OPGRAFT_CUDA=ON OPGRAFT_TENSORRT=ON" if plugins else "OPGRAFT_CUDA=ON"
    command = f"{switches} pip install --force-reinstall --no-deps --no-cache-dir ."
    return f"run `{command}` in the opgraft folder"


def import_ort() -> Any:
    return require(
        "onnxruntime",
        'install it with `pip install ".[cpu]"` or `pip install ".[gpu]"` in the opgraft folder',
    )


def ort_library() -> str:
    """Return the path for `SessionOptions.register_custom_ops_library`."""
    path = _FOLDER / ORT_LIBRARY_NAME
    if not path.is_file():
        raise DependencyError(f"{path} is missing; reinstall opgraft")
    return str(path)


def ort_include() -> str:
    """Return the folder of ONNX Runtime's C and C++ headers, for building your own operators.

    They are those that opgraft was built on. The result loads in that version and every later one.
    """
    path = _FOLDER.with_name("include")
    if not (path / "onnxruntime_cxx_api.h").is_file():
        raise DependencyError(f"ONNX Runtime's headers are missing from {path}; reinstall opgraft")
    return str(path)


def installed_tensorrt_major() -> int | None:
    """Return TensorRT's major version without importing it, which is slow."""
    for name in ("tensorrt", "tensorrt_lean"):
        if sys.modules.get(name):
            return int(sys.modules[name].__version__.split(".")[0])
    for package in _TENSORRT_PACKAGES:
        try:
            return int(importlib.metadata.version(package).split(".")[0])
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def tensorrt_library(major: int | None = None, *, autoload: bool = False) -> str:
    """Return the path of the plugin library for a TensorRT major version, by default the installed.

    The library is for `load_library` and `trtexec --dynamicPlugins`.

    Args:
        major: 10 or 11.
        autoload: return the library that registers itself when opened, for Triton and ONNX
            Runtime's TensorRT provider.
    """
    built = _native.TENSORRT_HEADERS_VERSION
    wanted = major or installed_tensorrt_major() or built.partition(".")[0]
    path = _FOLDER / f"libopgraft_trt{wanted}{'_autoload' if autoload else ''}.so"
    if path.is_file():
        return str(path)
    state = f"with the plugins for TensorRT {built} only" if built else "without its plugins"
    raise DependencyError(
        f"the plugin library for TensorRT {wanted or '10.16 or 11'} is missing: opgraft was built "
        f"{state}; {reinstall_advice(plugins=True)}"
    )
