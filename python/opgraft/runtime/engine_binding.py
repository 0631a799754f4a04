"""Tells a TensorRT execution context the profile, shapes and addresses of a run."""

from collections.abc import Callable, Collection
from typing import Any

from opgraft.errors import OpgraftError
from opgraft.graph.tensors import Shape, TensorSpec
from opgraft.ops.arrays import Array
from opgraft.runtime.buffers import ALIGNMENT, Buffer
from opgraft.runtime.device_arrays import OnDevice
from opgraft.runtime.driver import Stream
from opgraft.runtime.gpu_runner import FinalPlace

# Raises unless a call succeeded: TensorRT reports failure by returning False.
Require = Callable[[bool, str], None]


def _make_allocator(trt: Any, buffer: Buffer) -> Any:
    """For an output whose size depends on the data, which TensorRT asks for in mid-run."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        shape: Shape | None = None
        failure: Exception | None = None
        address = capacity = 0

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                block = buffer.on_device(size, max(alignment, ALIGNMENT))
            except Exception as error:  # TensorRT would print it and carry on
                self.failure, self.address, self.capacity = error, 0, 0
            else:
                self.address, self.capacity = block.address, block.size
            return self.address

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


class Binding:
    """Holds the context, and sets only what differs from the last run."""

    def __init__(
        self, trt: Any, context: Any, buffers: dict[str, Buffer], on_host: Collection[str]
    ) -> None:
        self.context = context
        self.changes = 0  # a captured graph is good only while this stays the same
        self._trt, self._buffers, self._on_host = trt, buffers, on_host
        self._allocators: dict[str, Any] = {}
        self._profile = 0
        self._state: dict[tuple[str, str], object] = {}

    def _set(self, kind: str, name: str, value: object, setter: Callable[[], object]) -> None:
        if self._state.get((kind, name)) != value:
            self.changes += 1
            self._state.pop((kind, name), None)
            setter()
            self._state[kind, name] = value

    def _set_address(self, name: str, address: int, require: Require) -> None:
        def setter() -> None:
            require(self.context.set_tensor_address(name, address), f"the address of {name!r}")

        self._set("address", name, address, setter)

    def select(self, profile: int, stream: int, require: Require) -> None:
        if profile != self._profile:
            self.changes += 1
            try:
                self.context.set_optimization_profile_async(profile, stream)
            except RuntimeError:  # this one call raises rather than return False
                require(False, f"profile {profile}")
            self._profile, self._state = profile, {}

    def bind_input(
        self, name: str, value: OnDevice | Array, stream: Stream, require: Require
    ) -> None:
        def set_shape() -> None:
            accepted = self.context.set_input_shape(name, value.shape)
            require(accepted, f"the shape {value.shape} of {name!r}")

        self._set("shape", name, value.shape, set_shape)
        if isinstance(value, OnDevice):
            return self._set_address(name, value.address, require)
        address = self._buffers[name].stage(value)
        if name not in self._on_host:
            staged, address = address, self._buffers[name].on_device(value.nbytes).address
            stream.upload(address, staged, value.nbytes)
        # New values may give new shapes, although the address is the same.
        self._set("values", name, value.tobytes(), lambda: self._state.pop(("address", name), None))
        self._set_address(name, address, require)

    def bind_output(
        self, spec: TensorSpec, final_place: FinalPlace | None, require: Require
    ) -> OnDevice | Array | None:
        """Return where the output will be, or None where only the run will tell."""
        name, buffer = spec.name, self._buffers[spec.name]
        dims = self.context.get_tensor_shape(name)
        # Inputs that contradict each other give dimensions of rank -1, on which len() raises.
        require(dims.__len__() >= 0, f"these input shapes, which give {name!r} no shape")
        shape = tuple(dims)
        if min(shape, default=0) < 0:
            self._reset_allocator(name, require)
            return None
        size = spec.nbytes(shape)
        if name in self._on_host:
            self._set_address(name, buffer.pinned(size).address, require)
            return buffer.pinned(size).view(shape, spec.dtype)
        place = final_place(spec, shape) if final_place else None
        place = place or OnDevice(buffer.on_device(size).address, shape, size)
        self._set_address(name, place.address, require)
        return place

    def _reset_allocator(self, name: str, require: Require) -> None:
        if name not in self._allocators:
            allocator = _make_allocator(self._trt, self._buffers[name])
            require(
                self.context.set_output_allocator(name, allocator), f"an allocator for {name!r}"
            )
            self._allocators[name] = allocator
        self._allocators[name].shape = self._allocators[name].failure = None
        # With no address, TensorRT asks the allocator every time.
        self._state.pop(("address", name), None)
        self._set_address(name, 0, require)

    def raise_allocation_failure(self) -> None:
        for allocator in self._allocators.values():
            if allocator.failure:
                raise allocator.failure

    def allocated(self, spec: TensorSpec, require: Require) -> OnDevice:
        """Return an output whose size the finished run has decided."""
        allocator = self._allocators[spec.name]
        require(allocator.shape is not None, f"to give {spec.name!r} a shape")
        if spec.nbytes(allocator.shape) > allocator.capacity:
            raise OpgraftError(
                "TensorRT reported an output larger than it allocated; rebuild the engine"
            )
        return OnDevice(allocator.address, allocator.shape, spec.nbytes(allocator.shape))

    def close(self) -> None:
        self.context = None
        self._allocators.clear()
        self._buffers.clear()
