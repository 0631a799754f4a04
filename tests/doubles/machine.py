"""Puts the doubles in the real packages' places."""

import functools
import gc
import sys
import tempfile
import types
from pathlib import Path

import cuda.bindings
import numpy as np
import onnxruntime as ort

import opgraft
from opgraft import _native
from opgraft.engine import backend
from opgraft.runtime.ort import session
from opgraft.support import gpu
from tests.doubles import card, cuda_driver, ort_cuda, tensorrt, tensorrt_rtx
from tests.helpers.processes import run

_ask_the_driver = gpu.driver.__wrapped__


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def plugin_library(name):
    """An empty library that looks loadable. The double's registry goes by its name."""
    path = Path(_folder().name, f"lib{name}.so")
    run("cc", "-shared", "-xc", "-", "-o", path, input="void getCreators(void) {}")
    return str(path)


def plug_in(monkeypatch, name, capability="8.6"):
    """Make the driver report this card, or none if it has no name."""
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", cuda_driver)
    monkeypatch.setattr(cuda.bindings, "driver", cuda_driver, raising=False)
    monkeypatch.setattr(card.current, "name", name)
    monkeypatch.setattr(card.current, "capability", tuple(map(int, capability.split("."))))
    monkeypatch.setattr(gpu, "driver", functools.cache(_ask_the_driver))


class Machine:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.card = card.Card()
        self.plugins = plugin_library("opgraft")  # None if opgraft was built without them
        monkeypatch.setattr(card, "current", self.card)
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
        for module in (backend, session):
            monkeypatch.setattr(module, "tensorrt_library", self._plugin_library)
        monkeypatch.setenv("XDG_CACHE_HOME", tempfile.mkdtemp(dir=_folder().name))
        self.restart()

    def _plugin_library(self, major, autoload=False):
        return self.plugins or opgraft.tensorrt_library(99)

    def restart(self, tensorrt_version="10.16.1.11", capability="8.6"):
        """Forget what a process has loaded, and perhaps move to another machine."""
        backend.get_backend.cache_clear()
        self.card.registry = tensorrt.IPluginRegistry()
        self._monkeypatch.setattr(tensorrt, "__version__", tensorrt_version)
        plug_in(self._monkeypatch, f"Card {capability}", capability)

    def install_rtx(self):
        """Put a double that can run engines in the place of the real TensorRT-RTX."""
        self._monkeypatch.setitem(sys.modules, "tensorrt_rtx", tensorrt_rtx)
        self.restart(tensorrt_rtx.__version__)

    def remove_cuda_kernels(self):
        self._monkeypatch.setattr(_native, "CUDA_VERSION", "")

    def install_cuda_provider(self):
        providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
        self._monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
        self._monkeypatch.setattr(ort, "InferenceSession", ort_cuda.InferenceSession)
        self._monkeypatch.setattr(ort, "preload_dlls", lambda: None)
        self._monkeypatch.setattr(_native, "CUDA_VERSION", "13.0")

    def upload(self, array, offset=0, dlpack_stream=None, **interface):
        """Return an array on the card. With `dlpack_stream`, it orders readers as torch does."""
        address = self.card.allocate(array.nbytes + offset + 1) + offset
        self.card.memory(address, array.nbytes)[...] = array.reshape(-1).view(np.uint8)
        described = {"shape": array.shape, "typestr": array.dtype.str, "data": (address, False)}
        uploaded = types.SimpleNamespace(__cuda_array_interface__=described | interface)

        def export(stream):
            self.card.enqueue(stream, lambda: self.card.drain(dlpack_stream))
            return _native.to_dlpack(address, array.shape, (2, 32), 0, array).__dlpack__()

        if dlpack_stream:
            uploaded.__dlpack__, uploaded.__dlpack_device__ = export, lambda: (2, 0)
        return uploaded

    def view(self, array):
        """Return the card's memory behind a device array."""
        described = array.__cuda_array_interface__
        empty = np.empty(described["shape"], described["typestr"])
        if not empty.size:
            return empty
        return (
            self.card.memory(described["data"][0], empty.nbytes)
            .view(empty.dtype)
            .reshape(empty.shape)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        gc.collect(0)
        backend.get_backend.cache_clear()
        assert not self.card.misuses and not self.card.captures
        assert self.card.pushed == 0, "a context was left pushed"
