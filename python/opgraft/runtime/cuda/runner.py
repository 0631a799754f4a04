"""A run on the GPU, the same for every runtime: place the inputs, execute, collect the results."""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import arrays
from opgraft.operators.base.arrays import Array
from opgraft.runtime import interruption, model
from opgraft.runtime.cuda import memory
from opgraft.runtime.cuda.driver import Device, Event, Stream, forked_error
from opgraft.runtime.cuda.memory import ALIGNMENT, ArrayReader, Buffer, DeviceArray
from opgraft.runtime.model import Model, OnConversion, Timing

Tensors = Mapping[str, DeviceArray | Array]
# Given an output and its shape, if known: where to write it so that it needs no copy, or None.
Destination = Callable[[TensorSpec, Shape | None], DeviceArray | None]
_Buffers = dict[tuple[str, str], Buffer]  # by use and name


class Session(Protocol):
    """What differs between runtimes. The runner holds a lock and the context for each call."""

    host_inputs: frozenset[str]  # they decide shapes, and reach `execute` as host arrays

    def accept(self, inputs: Tensors) -> None:
        """Refuse inputs that do not fit, before anything is copied."""

    def execute(self, inputs: Tensors, destination: Destination) -> Tensors:
        """Return the outputs, which are complete once the runner's stream is."""

    def close(self) -> None: ...


def _overlap(one: DeviceArray, other: DeviceArray) -> bool:
    end = min(one.address + one.nbytes, other.address + other.nbytes)
    return max(one.address, other.address) < end


def _close(device: Device, session: Session, buffers: _Buffers) -> None:
    with contextlib.suppress(OpgraftError), device.current():
        session.close()
        buffers.clear()


class GpuRunner:
    """Runs one call at a time. A CUDA graph needs `fixed_buffers`, which copies every tensor."""

    def __init__(
        self, stream: Stream, session: Session, loaded: Model, fixed_buffers: bool
    ) -> None:
        self._inputs, self._defaults, self._outputs = loaded.inputs, loaded.defaults, loaded.outputs
        self._limits, self._fixed_buffers = loaded.limits, fixed_buffers
        self._device, self._stream, self._session = stream.device, stream, session
        self._lock, self._forked = threading.Lock(), False
        # Staging has a stream of its own, so that a run can go on meanwhile.
        self._staging_stream, self._staging_lock = Stream(self._device), threading.Lock()
        self._buffers: _Buffers = collections.defaultdict(partial(Buffer, self._device))
        self._events = [Event(self._device) for _ in range(4)]
        # Also runs when the model is dropped and at exit, so no runtime outlives the context.
        self._close = weakref.finalize(self, _close, self._device, session, self._buffers)
        interruption.watch_forks(self)

    def after_fork(self) -> None:
        interruption.never_destroy(self)
        self._close.detach()
        self._lock, self._staging_lock, self._forked = threading.Lock(), threading.Lock(), True

    def _current(self) -> contextlib.AbstractContextManager[None]:
        if not self._close.alive:
            raise forked_error() if self._forked else model.closed()
        return self._device.current()

    def _read_input(
        self, spec: TensorSpec, value: Any, reader: ArrayReader, on_conversion: OnConversion
    ) -> DeviceArray | Array:
        if not (resident := reader.read(spec, value)):
            return model.prepare_input(spec, value, on_conversion)
        if spec.name in self._session.host_inputs:
            raise ArgumentError(f"input {spec.name!r} decides a shape; pass it from the host")
        model.check_shape(spec, resident.shape)
        return resident

    def _place(self, name: str, value: DeviceArray | Array) -> DeviceArray | Array:
        if name in self._session.host_inputs:
            return value
        buffer, size = self._buffers["input", name], value.nbytes
        if not isinstance(value, DeviceArray):
            self._stream.upload(buffer.on_device(size).address, buffer.pinned_address(value), size)
        elif self._fixed_buffers or not size or value.address % ALIGNMENT:
            self._stream.copy(buffer.on_device(size).address, value.address, size)
        else:
            return value
        return buffer.on_device(size).view(value.shape, value.dtype)

    def _download(self, name: str, result: DeviceArray, given: Array | None) -> tuple[Array, Array]:
        """Start the copy. Return the caller's array, and the pinned one that receives it."""
        buffer, size = self._buffers["output", name], result.nbytes
        if given is None and size >= memory.LARGE_BYTES:
            given = pinned = buffer.lent_on_host.take(size).lend(result.shape, result.dtype)
        elif given is not None and memory.is_pinned(self._device, given):
            pinned = given
        else:
            pinned = buffer.pinned(size).view(result.shape, result.dtype)
        self._stream.download(arrays.address(pinned), result.address, size)
        return np.empty_like(pinned) if given is None else given, pinned

    def _collect(
        self, results: Tensors, out: Mapping[str, Any], target_of: Destination
    ) -> dict[str, Any]:
        """Deliver each result to its target on the GPU, or else to the host."""
        targets = {spec.name: target_of(spec, results[spec.name].shape) for spec in self._outputs}
        for spec in self._outputs:
            name, shape = spec.name, results[spec.name].shape
            if (target := targets[name]) and target.shape != shape:
                raise ArgumentError(f"out[{name!r}] must have shape {shape}, got {target.shape}")
            if not target and name in out:
                model.check_out(spec, out[name], shape)
        outputs, pinned = {}, {}
        for name, target in targets.items():
            result = results[name]
            if target and isinstance(result, DeviceArray):
                self._stream.copy(target.address, result.address, result.nbytes)
                outputs[name] = out.get(name, target)
            elif isinstance(result, DeviceArray):
                outputs[name], pinned[name] = self._download(name, result, out.get(name))
            elif target:  # TensorRT gives shapes on the host
                self._stream.upload(target.address, arrays.address(result), result.nbytes)
                outputs[name] = out.get(name, target)
            else:
                outputs[name], pinned[name] = out.get(name, np.empty_like(result)), result
        self._stream.synchronize()
        for name, array in pinned.items():
            if array is not outputs[name]:
                memory.copy_on_host(outputs[name], array)
        return outputs

    def _run(
        self,
        inputs: Mapping[str, Any],
        mark: Callable[[], None],
        on_conversion: OnConversion = None,
        device_outputs: bool = False,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        specs = model.check_input_names(self._inputs, inputs, self._defaults)
        out = model.check_out_names(self._outputs, out)
        reader = ArrayReader(self._stream, stream)
        given = {s.name: self._read_input(s, inputs[s.name], reader, on_conversion) for s in specs}
        model.check_sizes(self._limits, given)
        # Where the outputs end on the GPU. An array of `out` on the host has None.
        wanted = [spec for spec in self._outputs if spec.name in out]
        targets = {spec.name: reader.read(spec, out[spec.name], written=True) for spec in wanted}
        self._session.accept(given)

        def target_of(spec: TensorSpec, shape: Shape | None) -> DeviceArray | None:
            if device_outputs and spec.name not in targets and shape is not None:
                block = self._buffers["output", spec.name].lent_on_device.take(spec.nbytes(shape))
                if block.borrower:
                    # The caller has dropped it, but may have queued work that reads it.
                    reader.wait_for_device()
                targets[spec.name] = block.lend(shape, spec.dtype)
            return targets.get(spec.name)

        def destination(spec: TensorSpec, shape: Shape | None) -> DeviceArray | None:
            target = target_of(spec, shape)
            if not target or not target.nbytes or target.address % ALIGNMENT:
                return None
            sources = (value for value in placed.values() if isinstance(value, DeviceArray))
            is_free = not any(_overlap(target, source) for source in sources)
            return target if is_free and shape in (None, target.shape) else None

        try:
            mark()
            placed = {name: self._place(name, value) for name, value in given.items()}
            mark()
            results = self._session.execute(placed, destination)
            mark()
            return self._collect(results, out, target_of)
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
            self._device.wait_for_caller()
        with self._lock, self._current():
            return self._run(inputs, lambda: None, on_conversion, on_device, out, stream)

    def stage(self, array: Array) -> DeviceArray:
        with self._staging_lock, self._current():
            array, buffer = arrays.dense(array), self._buffers["staging", ""]
            staged = buffer.lent_on_device.take(array.nbytes).lend(array.shape, array.dtype)
            self._staging_stream.upload(staged.address, buffer.pinned_address(array), array.nbytes)
            self._staging_stream.synchronize()
            return staged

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
        with self._lock, self._staging_lock:
            self._close()
