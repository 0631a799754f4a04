"""A run on the GPU, the same for every runtime: place the inputs, execute, collect the results."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import arrays
from opgraft.operators.base.arrays import Array
from opgraft.runtime import interruption, model
from opgraft.runtime.cuda import buffers
from opgraft.runtime.cuda.arrays import ArrayReader, DeviceArray, DeviceTensor
from opgraft.runtime.cuda.buffers import ALIGNMENT, Buffer, DeviceBlock, PinnedBlock, Pool
from opgraft.runtime.cuda.driver import Device, Event, Stream, forked_error
from opgraft.runtime.model import OnConversion, Timing, check_out


def _lend(device: Device, block: DeviceBlock, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
    size = math.prod(shape) * dtype.itemsize
    array = DeviceArray(device, DeviceTensor(block.address, shape, size, block), dtype)
    block.borrower = weakref.ref(array)
    return array


class Uploader:
    """Copies inputs to the GPU on a stream of its own, so that a run can go on meanwhile."""

    def __init__(self, device: Device) -> None:
        self._device, self._stream, self._lock = device, Stream(device), threading.Lock()
        self._buffer, self._pool = Buffer(device), Pool(partial(DeviceBlock, device))

    def upload(self, array: Array) -> DeviceArray:
        with self._lock:
            block = self._pool.take(array.nbytes)
            self._stream.upload(block.address, self._buffer.pinned_address(array), array.nbytes)
            self._stream.synchronize()
            return _lend(self._device, block, array.shape, array.dtype)


class OutputMemory:
    """What one output keeps from run to run."""

    def __init__(self, device: Device) -> None:
        self.buffer = Buffer(device)
        self.lent_on_device = Pool(partial(DeviceBlock, device))
        self.lent_on_host = Pool(partial(PinnedBlock, device))


class OutputCollector:
    """Delivers one run's outputs. `resident` describes the arrays of `out` on the GPU."""

    def __init__(
        self,
        device: Device,
        stream: Stream,
        memory: Mapping[str, OutputMemory],
        out: Mapping[str, Any],
        resident: Mapping[str, DeviceTensor],
        keep_on_device: bool,
    ) -> None:
        self._device, self._stream, self._memory = device, stream, memory
        self._out, self._resident, self._keep_on_device = out, resident, keep_on_device
        self._blocks: dict[str, DeviceBlock] = {}
        self.inputs: Sequence[DeviceTensor] = ()  # which no output may overwrite
        self._waited = False

    def wait_for_device(self) -> None:
        if not self._waited:
            self._device.synchronize()
            self._waited = True

    def _block(self, spec: TensorSpec, shape: Shape) -> DeviceBlock:
        if spec.name not in self._blocks:
            block = self._memory[spec.name].lent_on_device.take(spec.nbytes(shape))
            if block.borrower:
                # The caller has dropped it, but may have queued work that reads it.
                self.wait_for_device()
            self._blocks[spec.name] = block
        return self._blocks[spec.name]

    def destination(self, spec: TensorSpec, shape: Shape | None) -> DeviceTensor | None:
        """Return where a runtime can write an output so that it needs no copy, if anywhere."""
        if given := self._resident.get(spec.name):
            usable = (
                given.nbytes and given.address % ALIGNMENT == 0 and shape in (None, given.shape)
            )
            return given if usable and not any(map(given.overlaps, self.inputs)) else None
        if shape is None or not self._keep_on_device or spec.name in self._out:
            return None
        return DeviceTensor(self._block(spec, shape).address, shape, spec.nbytes(shape))

    def _check(self, spec: TensorSpec, shape: Shape) -> None:
        if given := self._resident.get(spec.name):
            if given.shape != shape:
                raise ArgumentError(
                    f"out[{spec.name!r}] must have shape {shape}, got {given.shape}"
                )
        elif spec.name in self._out:
            check_out(spec, self._out[spec.name], shape)

    def _to_device(self, spec: TensorSpec, result: DeviceTensor) -> Any:
        if given := self._resident.get(spec.name):
            self._stream.copy(given.address, result.address, result.nbytes)
            return self._out[spec.name]
        block = self._block(spec, result.shape)
        self._stream.copy(block.address, result.address, result.nbytes)
        return _lend(self._device, block, result.shape, spec.dtype)

    def _to_host(self, spec: TensorSpec, result: DeviceTensor) -> tuple[Array, Array]:
        """Start the download. Return the caller's array, and the pinned one that receives it."""
        memory, array = self._memory[spec.name], self._out.get(spec.name)
        if array is None and result.nbytes >= buffers.LARGE_BYTES:
            array = pinned = memory.lent_on_host.take(result.nbytes).lend(result.shape, spec.dtype)
        elif array is not None and buffers.is_pinned(self._device, array):
            pinned = array
        else:
            pinned = memory.buffer.pinned(result.nbytes).view(result.shape, spec.dtype)
            array = np.empty_like(pinned) if array is None else array
        self._stream.download(arrays.address(pinned), result.address, result.nbytes)
        return array, pinned

    def collect(
        self, specs: Sequence[TensorSpec], results: Mapping[str, DeviceTensor | Array]
    ) -> dict[str, Any]:
        for spec in specs:
            self._check(spec, results[spec.name].shape)
        outputs: dict[str, Any] = {}
        last_steps: list[Callable[[], None]] = []
        for spec in specs:
            name, result = spec.name, results[spec.name]
            if not isinstance(result, DeviceTensor):  # TensorRT gives shapes on the host
                if given := self._resident.get(name):
                    self._stream.upload(given.address, arrays.address(result), result.nbytes)
                    outputs[name] = self._out[name]
                else:
                    outputs[name] = self._out.get(name, np.empty_like(result))
                    last_steps.append(partial(buffers.copy_on_host, outputs[name], result))
            elif name in self._resident or (self._keep_on_device and name not in self._out):
                outputs[name] = self._to_device(spec, result)
            else:
                outputs[name], pinned = self._to_host(spec, result)
                if pinned is not outputs[name]:
                    last_steps.append(partial(buffers.copy_on_host, outputs[name], pinned))
        self._stream.synchronize()
        for step in last_steps:
            step()
        return outputs


Tensors = Mapping[str, DeviceTensor | Array]
# Given an output and its shape, if known: where to write it so that it needs no copy, or None.
Destination = Callable[[TensorSpec, Shape | None], DeviceTensor | None]


class Session(Protocol):
    """What differs between runtimes. The runner holds a lock and the context for each call."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    host_inputs: frozenset[str]  # they decide shapes, and reach `execute` as host arrays

    def accept(self, inputs: Tensors) -> None:
        """Refuse inputs that do not fit, before anything is copied."""

    def execute(self, inputs: Tensors, destination: Destination) -> Tensors:
        """Return the outputs, which are complete once the runner's stream is."""

    def close(self) -> None: ...


def _close(device: Device, session: Session, *memories: dict[str, Any]) -> None:
    with contextlib.suppress(OpgraftError), device.current():
        session.close()
        for memory in memories:
            memory.clear()


class GpuRunner:
    """Runs one call at a time. A CUDA graph needs `fixed_buffers`, which copies every tensor."""

    def __init__(
        self,
        device: Device,
        stream: Stream,
        session: Session,
        fixed_buffers: bool,
        limits: Limits,
        defaults: tuple[TensorSpec, ...] = (),
    ) -> None:
        self._limits, self._defaults = limits, defaults
        self._forked = False
        self._device, self._stream, self._session = device, stream, session
        self._fixed_buffers = fixed_buffers
        self._lock = threading.Lock()
        self._buffers = {spec.name: Buffer(device) for spec in session.inputs + defaults}
        self._memory = {spec.name: OutputMemory(device) for spec in session.outputs}
        self._uploader: Uploader | None = Uploader(device)
        self._events = [Event(device) for _ in range(4)]
        # Also runs when the model is dropped and at exit, so no runtime outlives the context.
        self._close = weakref.finalize(self, _close, device, session, self._buffers, self._memory)
        interruption.watch_forks(self)

    def after_fork(self) -> None:
        interruption.never_destroy(self)
        self._close.detach()
        self._lock, self._forked = threading.Lock(), True

    def _current(self) -> contextlib.AbstractContextManager[None]:
        if self._forked:
            raise forked_error()
        return self._device.current()

    def _read_input(
        self, spec: TensorSpec, value: Any, reader: ArrayReader, on_conversion: OnConversion
    ) -> DeviceTensor | Array:
        if not (resident := reader.read(spec, value)):
            return model.prepare_input(spec, value, on_conversion)
        if spec.name in self._session.host_inputs:
            raise ArgumentError(f"input {spec.name!r} decides a shape; pass it from the host")
        model.check_shape(spec, resident.shape)
        return resident

    def _place(self, name: str, value: DeviceTensor | Array) -> DeviceTensor | Array:
        if name in self._session.host_inputs:
            return value
        buffer, size = self._buffers[name], value.nbytes
        if not isinstance(value, DeviceTensor):
            address = buffer.on_device(size).address
            self._stream.upload(address, buffer.pinned_address(value), size)
        elif self._fixed_buffers or not size or value.address % ALIGNMENT:
            address = buffer.on_device(size).address
            self._stream.copy(address, value.address, size)
        else:
            return value
        return DeviceTensor(address, value.shape, size)

    def _run(
        self,
        inputs: Mapping[str, Any],
        mark: Callable[[], None],
        on_conversion: OnConversion = None,
        device_outputs: bool = False,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        session = self._session
        if not self._close.alive:
            raise model.closed()
        specs = model.check_input_names(session.inputs, inputs, self._defaults)
        out = model.check_out_names(session.outputs, out)
        reader = ArrayReader(self._device, self._stream, stream)
        given = {
            spec.name: self._read_input(spec, inputs[spec.name], reader, on_conversion)
            for spec in specs
        }
        model.check_sizes(self._limits, given)
        resident = {
            spec.name: found
            for spec in session.outputs
            if spec.name in out and (found := reader.read(spec, out[spec.name], written=True))
        }
        session.accept(given)
        collector = OutputCollector(
            self._device, self._stream, self._memory, out, resident, device_outputs
        )
        if reader.needs_device_wait:
            collector.wait_for_device()
        try:
            mark()
            placed = {name: self._place(name, value) for name, value in given.items()}
            collector.inputs = [v for v in placed.values() if isinstance(v, DeviceTensor)]
            mark()
            results = session.execute(placed, collector.destination)
            mark()
            return collector.collect(session.outputs, results)
        except BaseException:
            # The next run may free buffers that a copy still uses.
            with contextlib.suppress(OpgraftError):
                self._stream.synchronize()
            raise

    def run(
        self, inputs: Any, on_conversion: OnConversion, on_device: bool, out: Any, stream: object
    ) -> dict[str, Any]:
        if on_device and not self._forked:
            # Kernels in the caller's context may still read an output whose memory is now reused.
            self._device.wait_if_foreign(self._device.caller_context())
        with self._lock, self._current():
            return self._run(inputs, lambda: None, on_conversion, on_device, out, stream)

    def stage(self, array: Array) -> DeviceArray:
        if (uploader := self._uploader) is None:
            raise model.closed()
        with self._current():
            return uploader.upload(arrays.dense(array))

    def time(self, inputs: Mapping[str, Any]) -> Timing:
        began, events = time.perf_counter(), iter(self._events)

        def mark() -> None:
            next(events).record(self._stream.handle)

        with self._lock, self._current():
            self._run(inputs, mark)
            total = time.perf_counter() - began
            mark()
            self._stream.synchronize()
            start, placed, computed, done = self._events
            copies = placed.seconds_since(start) + done.seconds_since(computed)
            return Timing(total, computed.seconds_since(placed), copies)

    def close(self) -> None:
        with self._lock:
            self._uploader = None
            self._close()
