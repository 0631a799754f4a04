"""cuda.bindings.driver. Work on a stream happens only when something waits for it."""

import ctypes as _ctypes
import enum as _enum
import time as _time
import types as _types

from tests.doubles import card as _card

CUresult = _enum.IntEnum(
    "CUresult",
    {
        "CUDA_SUCCESS": 0,
        "CUDA_ERROR_INVALID_VALUE": 1,
        "CUDA_ERROR_OUT_OF_MEMORY": 2,
        "CUDA_ERROR_NO_DEVICE": 100,
        "CUDA_ERROR_INVALID_HANDLE": 400,
        "CUDA_ERROR_ILLEGAL_STATE": 401,
    },
)
CUevent_flags = _enum.IntEnum("CUevent_flags", {"CU_EVENT_DISABLE_TIMING": 2})
CUstream_flags = _enum.IntEnum("CUstream_flags", {"CU_STREAM_NON_BLOCKING": 1})
CUpointer_attribute = _enum.IntEnum(
    "CUpointer_attribute",
    {"CU_POINTER_ATTRIBUTE_CONTEXT": 1, "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": 9},
)
CUdevice_attribute = _enum.IntEnum(
    "CUdevice_attribute",
    {
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    },
)
CUstreamCaptureMode = _enum.IntEnum(
    "CUstreamCaptureMode",
    {"CU_STREAM_CAPTURE_MODE_THREAD_LOCAL": 1, "CU_STREAM_CAPTURE_MODE_RELAXED": 2},
)

_OK = CUresult.CUDA_SUCCESS


def _gpu():
    _card.current.need_context()
    return _card.current


def cuInit(Flags):
    return (_OK if _card.current.name else CUresult.CUDA_ERROR_NO_DEVICE,)


def cuDriverGetVersion():
    return _OK, 13000


def cuDeviceGetCount():
    return _OK, 1


def cuDeviceGetName(length, dev):
    return _OK, _card.current.name.encode().ljust(length, b"\0")


def cuDeviceGetAttribute(attrib, dev):
    return _OK, _card.current.capability[attrib - 75]


def cuDeviceGet(ordinal):
    return _OK, ordinal


def cuDevicePrimaryCtxRetain(dev):
    return _OK, _card.current


def cuCtxPushCurrent(ctx):
    if ctx.card is not _card.current:  # a finaliser that is left from an earlier test
        return (CUresult.CUDA_ERROR_INVALID_VALUE,)
    ctx.card.stack.append(ctx)
    ctx.card.pushed += 1
    return (_OK,)


def cuCtxGetCurrent():
    return _OK, (_card.current.stack or [0])[-1]


def cuCtxPopCurrent():
    gpu = _gpu()
    gpu.pushed -= 1
    return _OK, gpu.stack.pop()


def cuThreadExchangeStreamCaptureMode(mode):
    return _OK, mode


def cuCtxSynchronize():
    gpu = _gpu()
    gpu.counts["device waits"] += 1
    for stream in list(gpu.streams):
        if gpu.owners.get(stream, gpu) is gpu.stack[-1]:
            gpu.drain(stream)
    return (_OK,)


def cuMemAlloc(bytesize):
    gpu = _gpu()
    gpu.check(bytesize > 0, "an allocation of 0 bytes")
    if bytesize + sum(map(len, list(gpu.blocks.values()))) > gpu.capacity:
        return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
    gpu.counts["alloc"] += 1
    return _OK, gpu.allocate(bytesize)


def cuMemFree(dptr):
    _gpu().check(_gpu().blocks.pop(dptr, None) is not None, "a double free")
    return (_OK,)


def cuMemHostRegister(p, bytesize, Flags):
    gpu = _gpu()
    gpu.counts["pinned"] += 1
    gpu.pinned[p] = bytesize
    return (_OK,)


def cuMemHostUnregister(p):
    del _gpu().pinned[p]
    return (_OK,)


def cuPointerGetAttribute(attribute, ptr):
    gpu = _gpu()
    starts = [start for start, block in list(gpu.blocks.items()) if 0 <= ptr - start < len(block)]
    if not (starts or gpu.is_pinned(ptr, 1)):
        return CUresult.CUDA_ERROR_INVALID_VALUE, None
    if attribute == CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT:
        return _OK, gpu.owners.get(starts[0], gpu)
    return _OK, 0


def cuStreamGetCtx(hStream):
    return _OK, _gpu().owners.get(hStream, _gpu())


def cuStreamCreate(Flags):
    return _OK, _gpu().new_stream()


def cuStreamDestroy(hStream):
    del _gpu().streams[hStream]
    return (_OK,)


def cuStreamSynchronize(hStream):
    _gpu().drain(hStream)
    return (_OK,)


def cuEventCreate(Flags):
    return _OK, _types.SimpleNamespace(at=None)


def cuEventDestroy(hEvent):
    return (_OK,)


def cuEventRecord(hEvent, hStream):
    if hStream in _gpu().owners:  # the event belongs to the primary context
        return (CUresult.CUDA_ERROR_INVALID_HANDLE,)
    hEvent.at, hEvent.stream = None, hStream
    _gpu().enqueue(hStream, lambda: setattr(hEvent, "at", _time.perf_counter()))
    return (_OK,)


def cuStreamWaitEvent(hStream, hEvent, Flags):
    gpu, producer = _gpu(), hEvent.stream
    gpu.enqueue(hStream, lambda: gpu.drain(producer))
    return (_OK,)


def cuEventElapsedTime(hStart, hEnd):
    _gpu().check(hStart.at and hEnd.at, "an event read before it happened")
    return _OK, (hEnd.at - hStart.at) * 1e3


def _copy_later(stream, size, reach_target, target, reach_source, source):
    def copy():
        reach_target(target, size)[...] = reach_source(source, size)

    _gpu().enqueue(stream, copy)
    return (_OK,)


def cuMemcpyHtoDAsync(dstDevice, srcHost, ByteCount, hStream):
    gpu = _gpu()
    gpu.counts["to device"] += 1
    return _copy_later(hStream, ByteCount, gpu.memory, dstDevice, gpu.host_memory, srcHost)


def cuMemcpyDtoHAsync(dstHost, srcDevice, ByteCount, hStream):
    gpu = _gpu()
    gpu.counts["to host"] += 1
    gpu.host_memory(dstHost, ByteCount)[...] = _card.POISON  # for whoever reads it too early
    return _copy_later(hStream, ByteCount, gpu.host_memory, dstHost, gpu.memory, srcDevice)


def cuMemcpyDtoDAsync(dstDevice, srcDevice, ByteCount, hStream):
    gpu = _gpu()
    gpu.counts["on device"] += 1
    return _copy_later(hStream, ByteCount, gpu.memory, dstDevice, gpu.memory, srcDevice)


def cuMemcpyDtoH(dstHost, srcDevice, ByteCount):
    gpu = _gpu()
    gpu.counts["to host"] += 1
    _ctypes.memmove(dstHost, gpu.memory(srcDevice, ByteCount).ctypes.data, ByteCount)
    return (_OK,)


def cuStreamBeginCapture(hStream, mode):
    _gpu().captures[hStream] = []
    return (_OK,)


def cuStreamEndCapture(hStream):
    captured = _gpu().captures.pop(hStream, None)
    return (CUresult.CUDA_ERROR_ILLEGAL_STATE if captured is None else _OK), captured


def cuGraphInstantiate(hGraph, flags):
    _gpu().counts["captures"] += 1
    return _OK, list(hGraph)


def cuGraphDestroy(hGraph):
    hGraph.clear()
    return (_OK,)


def cuGraphExecDestroy(hGraphExec):
    hGraphExec.clear()
    return (_OK,)


def cuGraphLaunch(hGraphExec, hStream):
    _gpu().counts["replays"] += 1
    for work in hGraphExec:
        _gpu().enqueue(hStream, work)
    return (_OK,)
