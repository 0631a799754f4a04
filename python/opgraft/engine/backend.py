"""TensorRT and TensorRT-RTX behind one interface: the module, its logger and its plugins."""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft import errors
from opgraft.operators import records
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import BFLOAT16
from opgraft.support import files, gpu
from opgraft.support.libraries import tensorrt_library

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
REMEDIES = {name: errors.install_extra(name) for name in MODULES}
OLDEST_TENSORRT = (10, 16)
TURING = "7.5"  # the compute capability

# By name, because the enum's values differ between versions.
_DTYPES = {name.upper(): np.dtype(name) for name in ("int8", "uint8", "int32", "int64", "bool")}
_DTYPES |= {"FLOAT": np.dtype("float32"), "HALF": np.dtype("float16"), "BF16": BFLOAT16}
LOG = logging.getLogger("opgraft.tensorrt")

# With no driver, TensorRT-RTX adds this to every error, though it needs none to build.
_NO_DRIVER = re.compile(
    r"(\[[^\]]*catchCudaError[^\]]*\])[^\n]*?(Cuda Runtime|cudaError).*", re.DOTALL
)
# Warnings about nothing that the user could or should change.
_HARMLESS = re.compile(
    r"has Int64 binding|Unused Input|is unused or used only at compile-time|_standard/.* trip limit"
    r"|Skipping tactic|Tactic Device request|logger passed into"
)
_SHAPE_ON_DEVICE = "Was not able to infer kOPT"
_MAX_WARNINGS = 5
_SOURCE_DETAIL = re.compile(
    r" In \S+ at \S+:\d+|\[\w+\.(cpp|h):[^\]]*\] ?|Invalid Node - [^\n]*\n|Assertion failed: "
    r"|(\w+::\w+: )?Error Code \d+: "
)


def version_tuple(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:4]))


def numpy_dtype(name: str, dtype: Any) -> np.dtype[Any]:
    if dtype.name not in _DTYPES:
        raise errors.OpgraftError(
            f"{name!r} is of type {dtype.name}, which NumPy lacks; cast it in the model"
        )
    return _DTYPES[dtype.name]


class Backend:
    """One per process and module, because TensorRT keeps the first logger that it is given."""

    def __init__(self, name: str, trt: Any) -> None:
        self.name, self.title, self.trt = name, TITLES[name], trt
        self.version: str = trt.__version__
        self._listeners: dict[object, tuple[str, collections.deque[str]]] = {}
        self._libraries: set[Path] = set()
        self._lock = threading.Lock()

        class Logger(trt.ILogger):  # type: ignore[misc]
            log = self._log

        self.logger = Logger()

    def _log(self, severity: Any, message: str) -> None:
        LOG.debug("%s: %s", severity.name, message)
        is_harmless = severity.name == "WARNING" and _HARMLESS.search(message)
        if is_harmless or (_NO_DRIVER.match(message) and not gpu.driver().gpus):
            return
        for level, messages in list(self._listeners.values()):
            if severity.name.endswith(level):
                messages.append(message.strip())

    @contextlib.contextmanager
    def errors(self, level: str = "ERROR") -> Iterator[collections.deque[str]]:
        """Collect the errors that TensorRT logs, since its calls only return False or None."""
        key, messages = object(), collections.deque[str](maxlen=16)
        self._listeners[key] = level, messages
        try:
            yield messages
        finally:
            del self._listeners[key]

    @contextlib.contextmanager
    def showing_warnings(self) -> Iterator[None]:
        """Pass TensorRT's warnings on to the user, if the work inside succeeds."""
        with self.errors("WARNING") as messages:
            yield
        for text in list(dict.fromkeys(map(plain_words, messages)))[:_MAX_WARNINGS]:
            if text.startswith(_SHAPE_ON_DEVICE):
                text += (
                    ". This means that a shape is computed on the GPU, so each run waits for it "
                    "and no CUDA graph is possible. If opgraft exported the model, export it again"
                )
            errors.warn(f"{self.title}: {text}")

    def unsupported_card(self) -> str | None:
        """Say why this machine's GPU cannot run this backend's engines, if it cannot."""
        if self.name != "rtx" or not gpu.driver().gpus:
            return None
        card = gpu.driver().gpus[0]
        targets = errors.require(MODULES["rtx"], REMEDIES["rtx"]).ComputeCapability.__members__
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
                raise errors.FileError(
                    f"cannot load the plugin library {library}: {error}; build it for this machine "
                    f"and {self.title} {self.version}"
                ) from error
            if hasattr(handle, "getCreators") or hasattr(handle, "getPluginCreators"):
                with self.errors() as logged:
                    if not self.trt.get_plugin_registry().load_library(os.fsencode(library)):
                        raise errors.FileError(
                            f"{self.title} {self.version} refused the plugin library {library}"
                            f"{quote(logged)}; build it for this version, and load only one copy"
                        )
            self._libraries.add(library)

    def plugin_namespace(self, node: ir.Node) -> str | None:
        """Return the namespace in which a plugin for the node is registered, if there is one."""
        given = nodes.attribute_values(node)
        version, stated = str(given.get("plugin_version") or 1), given.get("plugin_namespace")
        namespaces = [stated] if isinstance(stated, str) else ["", node.domain]
        registry = self.trt.get_plugin_registry()
        return next((n for n in namespaces if registry.get_creator(node.op_type, version, n)), None)

    def load_opgraft_plugins(self) -> str:
        """Load our plugins unless they are registered already, and return the library's path."""
        path = tensorrt_library(version_tuple(self.version)[0])
        registry = self.trt.get_plugin_registry()
        if not any(registry.get_creator(op, str(nodes.VERSION), nodes.DOMAIN) for op in records()):
            self.load_library(path)
        return path


def plain_words(message: str) -> str:
    """Keep the part of TensorRT's message that is about the model."""
    if not gpu.driver().gpus:
        message = _NO_DRIVER.sub("", message)
    text = " ".join(_SOURCE_DETAIL.sub("", message).split())
    # The parser quotes its assertions, which end with a sentence.
    sentence = re.search(r'&& "(.+)"$', text) or re.fullmatch(r"API Usage Error \((.+)\)", text)
    words = sentence[1] if sentence else text
    return words.replace('" "', "")[:600].rstrip(".")


def quote(logged: Sequence[str]) -> str:
    """Return TensorRT's first error, which is nearest to the cause, to append to a message."""
    return f" ({' '.join(logged[0].split())[:600]})" if logged else ""


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(MODULES[name]) is not None


@functools.cache
def get_backend(name: str) -> Backend:
    backend = Backend(name, errors.require(MODULES[name], REMEDIES[name]))
    if name == "tensorrt" and version_tuple(backend.version) < OLDEST_TENSORRT:
        raise errors.DependencyError(
            f"TensorRT {backend.version} is too old; install 10.16 or newer"
        )
    # Standard operators such as RoiAlign are built from NVIDIA's own plugins.
    backend.trt.init_libnvinfer_plugins(backend.logger, "")
    return backend


def has_plugins() -> bool:
    """Whether opgraft was built with plugins for the installed TensorRT, or for any if none is."""
    version = get_backend("tensorrt").version if _can_build("tensorrt") else "0"
    with contextlib.suppress(errors.DependencyError):
        return bool(tensorrt_library(version_tuple(version)[0]))
    return False


def _can_build(name: str) -> bool:
    with contextlib.suppress(errors.DependencyError):
        return is_installed(name) and not get_backend(name).unsupported_card()
    return False


def choose_builder(name: str, prefers_rtx: bool = False) -> Backend:
    """`auto` takes the preferred builder, by default full TensorRT, if it can work here."""
    errors.check_choice("unknown backend", name, ["auto", *MODULES])
    if name == "auto":
        installed = list(filter(is_installed, MODULES))
        if not installed:
            raise errors.DependencyError(
                f"no engine builder is installed. TensorRT-RTX needs no GPU: {REMEDIES['rtx']}. "
                f"For full TensorRT, {REMEDIES['tensorrt']}"
            )
        if len(installed) == 1:
            (name,) = installed
        elif prefers_rtx and _can_build("rtx"):
            name = "rtx"
        else:
            name = "tensorrt" if gpu.driver().gpus and _can_build("tensorrt") else "rtx"
    backend = get_backend(name)
    if name == "tensorrt" and not gpu.driver().gpus:
        raise errors.OpgraftError(
            f"TensorRT needs a GPU to build, and {gpu.driver().problem}; {gpu.NO_GPU_REMEDY}, "
            'or build without one by `backend="rtx"`'
        )
    return backend
