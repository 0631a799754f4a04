"""Device memory, pinned memory and host pages. Allocating them is slow, so runs reuse them."""

import contextlib
import mmap
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from opgraft import _native
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base import arrays, calling
from opgraft.operators.base.arrays import Array
from opgraft.runtime.cuda.arrays import DeviceArray
from opgraft.runtime.cuda.driver import Device

# TensorRT wants this alignment and a real address, even for an empty tensor.
ALIGNMENT = 256
# From this size on, a copy on the host is worth avoiding, or sharing among threads.
LARGE_BYTES = 1 << 20
# A loop holds one result while it makes the next, and a pipeline perhaps one more.
_BLOCKS_IN_A_POOL = 3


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
