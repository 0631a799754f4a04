"""The CUDA driver, always on the primary context, which torch, TensorRT and ONNX Runtime share."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from opgraft.errors import OpgraftError, require
from opgraft.support import gpu

ORDINAL = 0

# A wait for the whole device would break a capture that another thread has begun.
capturing = threading.RLock()


def import_driver() -> Any:
    return require("cuda.bindings.driver", "install it with `pip install cuda-bindings`")


def forked_error() -> OpgraftError:
    return OpgraftError(
        "CUDA does not work in a process that was forked after its parent used the GPU; start the "
        "workers with multiprocessing's 'spawn' or 'forkserver'"
    )


def _check(result: tuple[Any, ...]) -> Any:
    """Every driver function returns its status, and then perhaps a value."""
    status = result[0]
    if not status:
        return result[-1]
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OpgraftError("the GPU is out of memory; free some or use smaller inputs")
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":  # though every `Device` initialises it
        raise forked_error()
    raise OpgraftError(f"CUDA failed ({status.name}); `opgraft doctor` checks the driver")


class Device:
    """The first visible GPU. CUDA_VISIBLE_DEVICES picks another.

    Everything in this module needs `current()` around it.
    """

    def __init__(self) -> None:
        if not gpu.driver().gpus:
            raise OpgraftError(
                f"running an engine needs a GPU, and {gpu.driver().problem}; {gpu.NO_GPU_REMEDY}, "
                "or run the ONNX model on the CPU"
            )
        self.driver = driver = import_driver()
        _check(driver.cuInit(0))
        self._context = _check(driver.cuDevicePrimaryCtxRetain(_check(driver.cuDeviceGet(ORDINAL))))
        self._relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current on this thread, and leave the thread as it was."""
        driver = self.driver
        _check(driver.cuCtxPushCurrent(self._context))
        # By default, a capture in any thread forbids the others to allocate or wait.
        mode = _check(driver.cuThreadExchangeStreamCaptureMode(self._relaxed))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[..., Any], *handles: Any) -> None:
        """Call a driver function once `owner` is gone, on whichever thread that happens."""

        def finish() -> None:
            # A forked child has no context, and nothing of its own to release.
            with contextlib.suppress(OpgraftError), self.current():
                release(*handles)

        # The end of the process frees all of it, and other finalisers may need it until then.
        weakref.finalize(owner, finish).atexit = False

    def synchronize(self) -> None:
        with capturing:
            _check(self.driver.cuCtxSynchronize())

    def wait_for_caller(self) -> None:
        """Wait for this thread's own context, if it has one. Call this outside `current()`."""
        self.wait_if_foreign(_check(self.driver.cuCtxGetCurrent()))

    def wait_for_owner(self, address: int) -> None:
        attribute = self.driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        self.wait_if_foreign(_check(self.driver.cuPointerGetAttribute(attribute, address)))

    def wait_if_foreign(self, context: Any) -> bool:
        """Wait for all work in a context that is not ours, such as `pycuda.autoinit` makes.

        Our events and waits do not reach its streams. Returns whether it was such a context.
        """
        # Memory from a pool belongs to no context.
        if int(context or 0) in (0, int(self._context)):
            return False
        _check(self.driver.cuCtxPushCurrent(context))
        try:
            self.synchronize()
        finally:
            self.driver.cuCtxPopCurrent()
        return True

    def allocate(self, owner: object, size: int) -> int:
        """Return the address of device memory that lives as long as `owner`."""
        address = int(_check(self.driver.cuMemAlloc(size)))
        self.release_with(owner, self.driver.cuMemFree, address)
        return address

    def pin(self, owner: object, memory: Any) -> None:
        """Let the GPU copy to and from a NumPy array by itself, for as long as `owner` lives."""
        if self.driver.cuMemHostRegister(memory.ctypes.data, memory.nbytes, 0)[0]:
            raise OpgraftError(
                f"cannot pin {memory.nbytes >> 20} MiB of host memory for copies to or from the "
                "GPU; free some, or keep the tensors on the GPU"
            )
        self.release_with(owner, lambda: self.driver.cuMemHostUnregister(memory.ctypes.data))

    def ordinal_of(self, address: int) -> int | None:
        """Return the GPU that owns device or pinned memory, and None for ordinary memory."""
        attribute = self.driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = self.driver.cuPointerGetAttribute(attribute, address)
        return None if status else int(ordinal)

    def read(self, target: int, source: int, size: int) -> None:
        """Copy to the host, and wait."""
        _check(self.driver.cuMemcpyDtoH(target, source, size))


class Event:
    def __init__(self, device: Device, timed: bool = True) -> None:
        self._driver = driver = device.driver
        flags = 0 if timed else driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = _check(driver.cuEventCreate(flags))
        device.release_with(self, driver.cuEventDestroy, self.handle)

    def record(self, stream: int) -> None:
        _check(self._driver.cuEventRecord(self.handle, stream))

    def seconds_since(self, earlier: "Event") -> float:
        return float(_check(self._driver.cuEventElapsedTime(earlier.handle, self.handle))) / 1e3


class Graph:
    def __init__(self, device: Device, captured: Any) -> None:
        self.handle = _check(device.driver.cuGraphInstantiate(captured, 0))
        device.release_with(self, device.driver.cuGraphExecDestroy, self.handle)


class Stream:
    """A non-blocking stream: it waits for another one only through `wait_for`."""

    def __init__(self, device: Device) -> None:
        self.device, self._driver = device, device.driver
        flags = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = int(_check(self._driver.cuStreamCreate(flags)))
        device.release_with(self, self._driver.cuStreamDestroy, self.handle)
        self._produced = Event(device, timed=False)

    def synchronize(self) -> None:
        _check(self._driver.cuStreamSynchronize(self.handle))

    def wait_for(self, producer: int) -> None:
        """Make later work on this stream wait for the work now queued on another one."""
        if not self.device.wait_if_foreign(_check(self._driver.cuStreamGetCtx(producer))):
            self._produced.record(producer)
            _check(self._driver.cuStreamWaitEvent(self.handle, self._produced.handle, 0))

    def upload(self, target: int, source: int, size: int) -> None:
        if size:
            _check(self._driver.cuMemcpyHtoDAsync(target, source, size, self.handle))

    def download(self, target: int, source: int, size: int) -> None:
        if size:
            _check(self._driver.cuMemcpyDtoHAsync(target, source, size, self.handle))

    def copy(self, target: int, source: int, size: int) -> None:
        if size and target != source:
            _check(self._driver.cuMemcpyDtoDAsync(target, source, size, self.handle))

    def capture(self, enqueue: Callable[[], object]) -> Graph:
        """Record what `enqueue` gives this stream, without running it."""
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with capturing:
            _check(self._driver.cuStreamBeginCapture(self.handle, mode))
            try:
                enqueue()
            except BaseException:
                self.abandon_capture()
                raise
            captured = _check(self._driver.cuStreamEndCapture(self.handle))
        try:
            return Graph(self.device, captured)
        finally:
            self._driver.cuGraphDestroy(captured)

    def abandon_capture(self) -> None:
        """End a capture that failed halfway, which would block this stream and others forever."""
        status, captured = self._driver.cuStreamEndCapture(self.handle)
        if not status:
            self._driver.cuGraphDestroy(captured)

    def replay(self, graph: Graph) -> None:
        _check(self._driver.cuGraphLaunch(graph.handle, self.handle))


def cannot_capture(reason: str) -> OpgraftError:
    return OpgraftError(
        f"the model cannot be captured as a CUDA graph: {reason}; leave out `cuda_graph`"
    )
