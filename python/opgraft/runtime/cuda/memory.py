"""Arrays on the GPU, and the memory that runs use: on the device, pinned, and in host pages.

Arrays pass to and from other libraries through DLPack and the CUDA array interface. Allocating is
slow, so runs reuse their memory.
"""

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from opgraft import _native
from opgraft.errors import ArgumentError, install_extra, require
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import arrays, calling
from opgraft.operators.base.arrays import BFLOAT16, Array
from opgraft.runtime.cuda.driver import ORDINAL, Device, Stream

# TensorRT wants this alignment and a real address, even for an empty tensor.
ALIGNMENT = 256
# From this size on, a copy on the host is worth avoiding, or sharing among threads.
LARGE_BYTES = 1 << 20
# A loop holds one result while it makes the next, and a pipeline perhaps one more.
_BLOCKS_IN_A_POOL = 3

# DLPack's numbers.
_CUDA, _CUDA_MANAGED, _NO_ORDERING = 2, 13, -1
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


def _dlpack_type(dtype: np.dtype[Any]) -> tuple[int, int]:
    return _TYPE_CODES[dtype.name.rstrip("0123456789")], 8 * dtype.itemsize


_DTYPES = {_dlpack_type(d): d for d in (BFLOAT16, *map(np.dtype, "?bhiqBHIQefdFD"))}


def can_be_on_device(dtype: np.dtype[Any]) -> bool:
    """Text cannot, and NumPy lays 4-bit numbers out differently."""
    return dtype in _DTYPES.values()


class DeviceArray:
    """A finished array on the GPU that belongs to the caller.

    `torch.from_dlpack` and `cupy.from_dlpack` wrap it without a copy. `array[0, :5]` is a view.
    """

    def __init__(
        self, device: Device, address: int, shape: Shape, dtype: np.dtype[Any], owner: object
    ) -> None:
        self.address, self.shape, self.dtype = address, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._device, self._owner = device, owner  # which keeps the memory alive

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "DeviceArray":
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows, shape = range(self.shape[0])[first], self.shape[1:]
        row_bytes = math.prod(shape) * self.dtype.itemsize
        if isinstance(rows, range):
            if rows.step != 1 or rest:
                raise ArgumentError("a view on the GPU must be contiguous; call numpy() first")
            shape, rows = (len(rows), *shape), rows.start
        view = DeviceArray(self._device, self.address + rows * row_bytes, shape, self.dtype, self)
        return view[tuple(rest)] if rest else view

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.address if self.nbytes else 0, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, ORDINAL

    def __dlpack__(self, *, stream: object = None, **options: Any) -> Any:
        # The run has finished, so the consumer's stream has nothing to wait for.
        layout = self.address, self.shape, _dlpack_type(self.dtype), ORDINAL
        return _native.to_dlpack(*layout, self).__dlpack__(**options)

    def to_pycuda(self) -> Any:
        """Wrap the array as a pycuda `GPUArray`, without a copy."""
        gpuarray = require("pycuda.gpuarray", install_extra("pycuda"))
        return gpuarray.GPUArray(self.shape, self.dtype, gpudata=self.address, base=self)

    def numpy(self) -> Array:
        """Copy the array to the host."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self._device.current():
                self._device.read(arrays.address(array), self.address, array.nbytes)
        return array


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    names = "cuda_stream", "ptr", "handle"  # in torch, CuPy and pycuda
    handle = next((getattr(stream, name) for name in names if hasattr(stream, name)), stream)
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise ArgumentError(
            f"stream must be a torch, CuPy or pycuda stream, or its handle, got {stream!r}"
        )
    return handle


def _check_dense(shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> None:
    for axis, stride in enumerate(strides or ()):
        if shape[axis] > 1 and stride != itemsize * math.prod(shape[axis + 1 :]) and all(shape):
            raise BufferError("it is not contiguous; make it so first")


class ArrayReader:
    """Reads one run's GPU arrays, and makes the run wait for the work that writes them."""

    def __init__(self, stream: Stream, producer: object) -> None:
        self._device, self._stream = stream.device, stream
        self._named, self._waited = producer is not None, False
        if self._named:
            stream.wait_for(_stream_handle(producer))

    def wait_for_device(self) -> None:
        if not self._waited:
            self._device.synchronize()
            self._waited = True

    def _by_dlpack(self, value: Any) -> DeviceArray | None:
        # A DeviceArray may have been written through a wrapper, on a stream unknown to it.
        if isinstance(value, DeviceArray) or not hasattr(value, "__dlpack_device__"):
            return None
        if value.__dlpack_device__()[0] not in (_CUDA, _CUDA_MANAGED):
            return None
        capsule = value.__dlpack__(stream=_NO_ORDERING if self._named else self._stream.handle)
        address, shape, strides, kind, owner = _native.from_dlpack(capsule)
        _check_dense(shape, strides, 1)
        if kind not in _DTYPES:
            raise BufferError("it is not of the model's type; cast it there first")
        return DeviceArray(self._device, address, tuple(shape), _DTYPES[kind], owner)

    def _by_interface(self, value: Any, written: bool) -> DeviceArray | None:
        if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
            return None
        address, read_only = interface["data"]
        if written and read_only:
            raise BufferError("it is read-only")
        shape, text = tuple(interface["shape"]), interface["typestr"]
        dtype = BFLOAT16 if text == BFLOAT16.str else np.dtype(text)
        _check_dense(shape, interface.get("strides"), dtype.itemsize)
        if producer := interface.get("stream"):
            self._stream.wait_for(producer)
        elif not self._named:
            self.wait_for_device()
        return DeviceArray(self._device, address, shape, dtype, value)

    def read(self, spec: TensorSpec, value: Any, written: bool = False) -> DeviceArray | None:
        """Wrap a GPU array of any library. Returns None for anything else."""
        if type(value) is np.ndarray:
            return None
        what = f"out[{spec.name!r}]" if written else f"input {spec.name!r}"
        try:
            found = self._by_dlpack(value) or self._by_interface(value, written)
        except (BufferError, RuntimeError, LookupError, TypeError, ValueError) as error:
            raise ArgumentError(f"cannot use {what} on the GPU: {error}") from error
        # A conversion would need a copy to the host, which the caller wants to avoid.
        if found and found.dtype != spec.dtype:
            raise ArgumentError(
                f"{what} must be {spec.dtype}, got {found.dtype} on the GPU; cast it there first"
            )
        if found and found.nbytes:
            if self._device.ordinal_of(found.address) != ORDINAL:
                raise ArgumentError(
                    f"{what} is not on GPU {ORDINAL}, where the model runs; move it there, or "
                    "choose the model's GPU with CUDA_VISIBLE_DEVICES"
                )
            self._device.wait_for_owner(found.address)
        return found


class Block:
    address: int
    size: int
    borrower: "weakref.ref[Any] | None" = None


class DeviceBlock(Block):
    def __init__(self, device: Device, size: int, alignment: int = ALIGNMENT) -> None:
        self._device, self.size = device, max(size, ALIGNMENT)
        start = device.allocate(self, self.size + (alignment if alignment > ALIGNMENT else 0))
        self.address = -(-start // alignment) * alignment

    def view(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        return DeviceArray(self._device, self.address, shape, dtype, self)

    def lend(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        array = self.view(shape, dtype)
        self.borrower = weakref.ref(array)
        return array


class HostBlock(Block):
    """Separately mapped pages, which are freed when the last array in them is dropped."""

    def __init__(self, size: int) -> None:
        self.size = max(size, ALIGNMENT)
        self._pages = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # only a hint
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = np.frombuffer(self._pages, np.uint8)
        self.address = arrays.address(self._bytes)

    def view(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return np.ndarray(shape, dtype, self._bytes)

    def lend(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        # Every view of the result keeps this array alive, so the block is free once it is gone.
        root = np.frombuffer(self._pages, np.uint8)
        self.borrower = weakref.ref(root)
        return np.ndarray(shape, dtype, root)


class PinnedBlock(HostBlock):
    """Ordinary memory that is pinned while this object lives. Arrays in it may outlive that."""

    def __init__(self, device: Device, size: int) -> None:
        super().__init__(size)
        device.pin(self, self._bytes)


SomeBlock = TypeVar("SomeBlock", bound=Block)


class Pool(Generic[SomeBlock]):
    """Blocks that are lent to the caller as results, and used again once the caller drops them."""

    def __init__(self, make: Callable[[int], SomeBlock]) -> None:
        self._make = make
        self._blocks: list[SomeBlock] = []

    def take(self, size: int) -> SomeBlock:
        for block in self._blocks:
            free = block.borrower is None or block.borrower() is None
            # A small result that is kept must not hold a large block.
            if free and size <= block.size <= 2 * max(size, ALIGNMENT):
                return block
        del self._blocks[: 1 - _BLOCKS_IN_A_POOL]
        self._blocks.append(self._make(size))
        return self._blocks[-1]


class Buffer:
    """One tensor's own device memory and pinned memory, which only grow, and those that it lends.

    The driver checks no sizes, so ask for the size before every copy. The stream must be idle
    whenever a buffer grows.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._on_device: DeviceBlock | None = None
        self._pinned: PinnedBlock | None = None
        self.lent_on_device = Pool(partial(DeviceBlock, device))
        self.lent_on_host = Pool(partial(PinnedBlock, device))

    def on_device(self, size: int, alignment: int = ALIGNMENT) -> DeviceBlock:
        block = self._on_device
        if not block or size > block.size or block.address % alignment:
            self._on_device = block = None  # so that the GPU never needs room for both
            self._on_device = block = DeviceBlock(self._device, size, alignment)
        return block

    def pinned(self, size: int) -> PinnedBlock:
        if not self._pinned or size > self._pinned.size:
            self._pinned = PinnedBlock(self._device, size)
        return self._pinned

    def pinned_address(self, array: Array) -> int:
        """Return a pinned address that holds the array."""
        if is_pinned(self._device, array):
            return arrays.address(array)
        block = self.pinned(array.nbytes)
        copy_on_host(block.view(array.shape, array.dtype), array)
        return block.address


def is_pinned(device: Device, array: Array) -> bool:
    """Whether the GPU can copy to and from a large array as it is."""
    if array.nbytes < LARGE_BYTES or not array.flags.c_contiguous:
        return False
    start = arrays.address(array)
    return None not in map(device.ordinal_of, (start, start + array.nbytes - 1))


def copy_on_host(target: Array, source: Array) -> None:
    """Copy a dense array on several cores, since one is slower than the link to the GPU."""
    if source.nbytes >= LARGE_BYTES and target.flags.c_contiguous:
        _native.copy(arrays.address(target), arrays.address(source), source.nbytes, calling.limit())
    else:
        target[...] = source
