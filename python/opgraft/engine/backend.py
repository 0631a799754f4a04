"""TensorRT and TensorRT-RTX behind one interface: the module, its logger and its plugins."""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import InvalidVersion, Version

from opgraft.errors import (
    ArgumentError,
    DependencyError,
    FileError,
    OpgraftError,
    choices,
    install_extra,
    require,
)
from opgraft.operators import records
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import BFLOAT16
from opgraft.support import files, gpu
from opgraft.support.libraries import tensorrt_library

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
REMEDIES = {
    "tensorrt": "install it with `pip install tensorrt-cu13`, or use the gpu image",
    "rtx": install_extra("rtx"),
}
OLDEST_TENSORRT = (10, 16)

# By name, because the enum's values differ between versions.
_DTYPES: dict[str, Any] = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": BFLOAT16,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": np.bool_,
}
LOG = logging.getLogger("opgraft.tensorrt")

# With no driver, TensorRT-RTX adds this to every error, though it needs none to build.
_NO_DRIVER = re.compile(
    r"(\[[^\]]*catchCudaError[^\]]*\])[^\n]*?(Cuda Runtime|cudaError).*", re.DOTALL
)
_SOURCE_DETAIL = re.compile(
    r" In \S+ at \S+:\d+|\[\w+\.(cpp|h):[^\]]*\] ?|Invalid Node - [^\n]*\n|Assertion failed: "
    r"|(\w+::\w+: )?Error Code \d+: "
)


def version_tuple(version: str) -> tuple[int, ...]:
    """Return () for text that is no version, which then equals none."""
    try:
        return Version(version).release[:4]
    except InvalidVersion:
        return ()


def numpy_dtype(name: str, dtype: Any) -> np.dtype[Any]:
    if dtype.name not in _DTYPES:
        raise OpgraftError(
            f"{name!r} is of type {dtype.name}, which NumPy lacks; cast it in the model"
        )
    result: np.dtype[Any] = np.dtype(_DTYPES[dtype.name])
    return result


class Backend:
    """One per process and module, because TensorRT keeps the first logger that it is given."""

    def __init__(self, name: str, trt: Any) -> None:
        self.name, self.title, self.trt = name, TITLES[name], trt
        self.version: str = trt.__version__
        self._listeners: dict[object, collections.deque[str]] = {}
        self._libraries: set[Path] = set()
        self._lock = threading.Lock()
        self.logger = self._make_logger()

    def _make_logger(self) -> Any:
        trt, listeners = self.trt, self._listeners

        class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                LOG.debug("%s: %s", severity.name, message)
                if severity.name in ("INTERNAL_ERROR", "ERROR") and not _about_no_driver(message):
                    for errors in list(listeners.values()):
                        errors.append(message.strip())

        return Logger()

    @contextlib.contextmanager
    def errors(self) -> Iterator[collections.deque[str]]:
        """Collect the errors that TensorRT logs, since its calls only return False or None."""
        key = object()
        self._listeners[key] = collections.deque(maxlen=16)
        try:
            yield self._listeners[key]
        finally:
            del self._listeners[key]

    def unsupported_card(self) -> str | None:
        """Say why this machine's GPU cannot run this backend's engines, if it cannot."""
        if self.name != "rtx" or not gpu.driver().gpus:
            return None
        card = gpu.driver().gpus[0]
        targets = require(MODULES["rtx"], REMEDIES["rtx"]).ComputeCapability.__members__
        if f"SM{card.capability.replace('.', '')}" in targets:
            return None
        return (
            f"{self.title} {self.version} does not support {card.name} (SM {card.capability}), so "
            "this card needs the full TensorRT"
        )

    def load_library(self, path: files.PathLike) -> None:
        """Load a plugin library of either kind. Loading one again does nothing."""
        library = files.check_readable(path, "plugin library").resolve()
        with self._lock:
            if library in self._libraries:
                return
            try:
                # A library without getCreators registers its plugins as it opens.
                handle = ctypes.CDLL(str(library))
            except OSError as error:
                raise FileError(
                    f"cannot load the plugin library {library}: {error}; build it for this machine "
                    f"and {self.title} {self.version}"
                ) from error
            if hasattr(handle, "getCreators") or hasattr(handle, "getPluginCreators"):
                with self.errors() as errors:
                    if not self.trt.get_plugin_registry().load_library(os.fsencode(library)):
                        raise FileError(
                            f"{self.title} {self.version} refused the plugin library {library}"
                            f"{quote(errors)}; build it for this version, and load only one copy"
                        )
            self._libraries.add(library)

    def load_opgraft_plugins(self) -> str:
        """Make our plugins available, unless the caller has, and return their library's path."""
        path = tensorrt_library(version_tuple(self.version)[0])
        registry = self.trt.get_plugin_registry()
        if not all(registry.get_creator(op, str(nodes.VERSION), nodes.DOMAIN) for op in records()):
            self.load_library(path)
        return path


def _about_no_driver(message: str) -> bool:
    return not gpu.driver().gpus and bool(_NO_DRIVER.match(message))


def plain_words(message: str) -> str:
    """Keep the part of an error of TensorRT's that is about the model."""
    if not gpu.driver().gpus:
        message = _NO_DRIVER.sub("", message)
    text = " ".join(_SOURCE_DETAIL.sub("", message).split())
    # The parser quotes its assertions, which end with a sentence.
    sentence = re.search(r'&& "(.+)"$', text) or re.fullmatch(r"API Usage Error \((.+)\)", text)
    words = sentence[1] if sentence else text
    return words.replace('" "', "")[:600].rstrip(".")


def quote(errors: Sequence[str]) -> str:
    """Return TensorRT's first complaint, which is nearest to the cause, to append to a message."""
    return f" ({' '.join(errors[0].split())[:600]})" if errors else ""


def is_installed(name: str) -> bool:
    module = MODULES[name]
    if module in sys.modules:
        return sys.modules[module] is not None
    return importlib.util.find_spec(module) is not None


@functools.cache
def get_backend(name: str) -> Backend:
    backend = Backend(name, require(MODULES[name], REMEDIES[name]))
    if name == "tensorrt" and version_tuple(backend.version) < OLDEST_TENSORRT:
        raise DependencyError(f"TensorRT {backend.version} is too old; install 10.16 or newer")
    # Standard operators such as RoiAlign are built from NVIDIA's own plugins.
    backend.trt.init_libnvinfer_plugins(backend.logger, "")
    return backend


def choose_builder(name: str) -> Backend:
    """`auto` takes full TensorRT where it can run, and otherwise TensorRT-RTX."""
    if name not in ("auto", *MODULES):
        raise ArgumentError(f"unknown backend {name!r}; {choices(name, ['auto', *MODULES])}")
    if name == "auto":
        installed = [candidate for candidate in MODULES if is_installed(candidate)]
        if not installed:
            raise DependencyError(
                f"no engine builder is installed. TensorRT-RTX needs no GPU: {REMEDIES['rtx']}. "
                f"For full TensorRT, {REMEDIES['tensorrt']}"
            )
        name = installed[0] if len(installed) == 1 or gpu.driver().gpus else "rtx"
    backend = get_backend(name)
    if name == "tensorrt" and not gpu.driver().gpus:
        raise OpgraftError(
            f"TensorRT needs a GPU to build, and {gpu.driver().problem}; {gpu.NO_GPU_REMEDY}, "
            "or build without one by --backend rtx"
        )
    return backend
