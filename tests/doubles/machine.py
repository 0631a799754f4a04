"""Puts the doubles in the real packages' places."""

import functools
import gc
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import onnxruntime as ort

from opgraft import _native
from opgraft.engine import backend
from opgraft.support import gpu
from tests.doubles import card, cuda_driver, ort_cuda, tensorrt
from tests.helpers.processes import run


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def plugin_library(name):
    """An empty library that looks loadable. The double's registry goes by its name."""
    path = Path(_folder().name, f"lib{name}.so")
    run("cc", "-shared", "-xc", "-", "-o", path, input="void getCreators(void) {}")
    return str(path)


class Machine:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.card = card.Card()
        monkeypatch.setattr(card, "current", self.card)
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", cuda_driver)
        monkeypatch.setattr(backend, "tensorrt_library", lambda major: plugin_library("opgraft"))
        self.restart()

    def restart(self, tensorrt_version="10.16.1.11", capability="8.6"):
        """Forget what a process has loaded, and perhaps move to another machine."""
        backend.get_backend.cache_clear()
        self.card.registry = tensorrt.IPluginRegistry()
        self._monkeypatch.setattr(tensorrt, "__version__", tensorrt_version)
        driver = gpu.Driver("13.0", (gpu.Gpu(f"Card {capability}", capability),))
        self._monkeypatch.setattr(gpu, "driver", lambda: driver)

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
