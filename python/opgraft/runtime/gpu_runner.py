"""A run on the GPU, the same for every runtime: place the inputs, execute, collect the results."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.graph.limits import Limits
from opgraft.graph.tensors import Shape, TensorSpec
from opgraft.ops.arrays import Array
from opgraft.runtime import collecting, forking, model
from opgraft.runtime.buffers import ALIGNMENT, Buffer
from opgraft.runtime.device_arrays import Borrowing, OnDevice
from opgraft.runtime.driver import Device, Event, Stream
from opgraft.runtime.model import OnConversion, Timing

Tensors = Mapping[str, OnDevice | Array]
# Given an output and its shape, if known: where to write it so that it needs no copy, or None.
FinalPlace = Callable[[TensorSpec, Shape | None], OnDevice | None]


class Session(Protocol):
    """A runtime's part. The runner serialises its calls, and makes the context current."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    host_inputs: frozenset[str]  # they decide shapes, and reach `execute` as host arrays

    def accept(self, inputs: Tensors) -> None:
        """Refuse inputs that do not fit, before anything is copied."""

    def execute(self, inputs: Tensors, final_place: FinalPlace) -> Tensors:
        """Return the outputs, which are complete once the runner's stream is."""

    def close(self) -> None: ...


def _close(device: Device, session: Session, *memories: dict[str, Any]) -> None:
    with contextlib.suppress(OpgraftError), device.current():
        session.close()
        for memory in memories:
            memory.clear()


class GpuRunner:
    """Threads take turns. With `fixed_buffers`, as a CUDA graph needs, every tensor is copied."""

    def __init__(
        self,
        device: Device,
        stream: Stream,
        session: Session,
        fixed_buffers: bool,
        limits: Limits | None = None,
        defaults: tuple[TensorSpec, ...] = (),
    ) -> None:
        self._limits, self._defaults = limits or Limits(), defaults
        self._forked = False
        self._device, self._stream, self._session = device, stream, session
        self._fixed_buffers = fixed_buffers
        self._lock = threading.Lock()
        self._buffers = {spec.name: Buffer(device) for spec in session.inputs + defaults}
        self._memory = {spec.name: collecting.OutputMemory(device) for spec in session.outputs}
        self._events = [Event(device) for _ in range(4)]
        # Also runs when the model is dropped and at exit, so no runtime outlives the context.
        self._close = weakref.finalize(self, _close, device, session, self._buffers, self._memory)
        forking.watch(self)

    def after_fork(self) -> None:
        forking.never_destroy(self)
        self._close.detach()
        self._lock, self._forked = threading.Lock(), True

    def _current(self) -> contextlib.AbstractContextManager[None]:
        if self._forked:
            raise forking.no_gpu()
        return self._device.current()

    def _read_input(
        self, spec: TensorSpec, value: Any, borrowing: Borrowing, on_conversion: OnConversion
    ) -> OnDevice | Array:
        if not (resident := borrowing.read(spec, value)):
            return model.prepare_input(spec, value, on_conversion)
        if spec.name in self._session.host_inputs:
            raise ArgumentError(f"input {spec.name!r} decides a shape; pass it from the host")
        model.check_shape(spec, resident.shape)
        return resident

    def _place(self, name: str, value: OnDevice | Array) -> OnDevice | Array:
        if name in self._session.host_inputs:
            return value
        buffer, size = self._buffers[name], value.nbytes
        if not isinstance(value, OnDevice):
            address = buffer.on_device(size).address
            self._stream.upload(address, buffer.stage(value), size)
        elif self._fixed_buffers or not size or value.address % ALIGNMENT:
            address = buffer.on_device(size).address
            self._stream.copy(address, value.address, size)
        else:
            return value
        return OnDevice(address, value.shape, size)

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
        borrowing = Borrowing(self._device, self._stream, stream)
        given = {
            spec.name: self._read_input(spec, inputs[spec.name], borrowing, on_conversion)
            for spec in specs
        }
        model.check_sizes(self._limits, given)
        resident = {
            spec.name: found
            for spec in session.outputs
            if spec.name in out and (found := borrowing.read(spec, out[spec.name], written=True))
        }
        session.accept(given)
        collection = collecting.Collection(
            self._device, self._stream, self._memory, out, resident, device_outputs
        )
        if borrowing.unordered:
            collection.settle()
        try:
            mark()
            placed = {name: self._place(name, value) for name, value in given.items()}
            collection.avoid([value for value in placed.values() if isinstance(value, OnDevice)])
            mark()
            results = session.execute(placed, collection.final_place)
            mark()
            return collection.collect(session.outputs, results)
        except BaseException:
            # The next run may free buffers that a copy still uses.
            with contextlib.suppress(OpgraftError):
                self._stream.synchronize()
            raise

    def run(self, inputs: Mapping[str, Any], *options: Any) -> dict[str, Any]:
        """Takes the options of `Model.run`, in order."""
        with self._lock, self._current():
            return self._run(inputs, lambda: None, *options)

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
            self._close()
