"""pycuda on the imaginary card. Its `driver`, `gpuarray` and context modules are all this one."""

import contextlib as _contextlib
import math as _math
import sys as _sys
import types as _types

import numpy as _np

from tests.doubles import card as _card
from tests.doubles import cuda_driver as _cuda


def _owned_by_the_current_context(handle):
    gpu = _card.current
    if gpu.stack[-1] is not gpu:
        gpu.owners[handle] = gpu.stack[-1]
    return handle


class Stream:
    handle = property(lambda self: self._handle)

    def __init__(self):
        self._handle = _owned_by_the_current_context(_card.current.new_stream())

    def synchronize(self):
        _card.current.drain(self._handle)


def mem_alloc(size):
    return _owned_by_the_current_context(_cuda.cuMemAlloc(size)[1])


def pagelocked_empty(shape, dtype):
    array = _np.empty(shape, dtype)
    _cuda.cuMemHostRegister(array.ctypes.data, array.nbytes, 0)
    return array


def memcpy_htod_async(dest, src, stream):
    _cuda.cuMemcpyHtoDAsync(dest, src.ctypes.data, src.nbytes, stream.handle)


def memcpy_dtoh_async(dest, src, stream):
    _cuda.cuMemcpyDtoHAsync(dest.ctypes.data, src, dest.nbytes, stream.handle)


class GPUArray:
    ptr = property(lambda self: self._address)

    def __init__(self, shape, dtype, base=None, gpudata=None):
        self._like, self._base = _np.empty(shape, dtype), base
        is_new = gpudata is None and _math.prod(shape)
        self._address = mem_alloc(self._like.nbytes) if is_new else gpudata or 0

    @property
    def __cuda_array_interface__(self):
        described = {"data": (self._address, False), "strides": self._like.strides, "stream": None}
        return self._like.__array_interface__ | described

    def _view(self):
        memory = _card.current.memory(self._address, self._like.nbytes)
        return memory.view(self._like.dtype).reshape(self._like.shape)

    def get(self):
        return self._view().copy() if self._like.size else self._like

    def set_async(self, ary, stream):
        _card.current.enqueue(stream.handle, lambda: _np.copyto(self._view(), ary))


def to_gpu(ary):
    array = GPUArray(ary.shape, ary.dtype)
    if ary.size:
        array._view()[...] = ary
    return array


@_contextlib.contextmanager
def _installed(monkeypatch, primary):
    """Be `pycuda.autoprimaryctx`, or else `pycuda.autoinit`."""
    this, package = _sys.modules[__name__], _types.ModuleType("pycuda")
    monkeypatch.setitem(_sys.modules, "pycuda", package)
    for name in ("driver", "gpuarray", "autoinit", "autoprimaryctx"):
        setattr(package, name, this)
        monkeypatch.setitem(_sys.modules, f"pycuda.{name}", this)
    _cuda.cuCtxPushCurrent(_card.current if primary else _card.Context(_card.current))
    try:
        yield package
    finally:
        _cuda.cuCtxPopCurrent()
