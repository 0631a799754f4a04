"""Arrays on the GPU: reading other libraries', and offering ours to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import arrays
from opgraft.operators.base.arrays import BFLOAT16, Array
from opgraft.runtime.cuda.buffers import DeviceBlock
from opgraft.runtime.cuda.driver import ORDINAL, Device, Stream

# DLPack's numbers.
_CUDA, _CUDA_MANAGED, _NO_ORDERING = 2, 13, -1
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


@dataclass(frozen=True)
class OnDevice:
    """A dense tensor on the GPU."""

    address: int
    shape: Shape
    nbytes: int
    owner: object = None  # keeps the memory alive

    def overlaps(self, other: "OnDevice") -> bool:
        end = min(self.address + self.nbytes, other.address + other.nbytes)
        return max(self.address, other.address) < end


def _dlpack_type(dtype: np.dtype[Any]) -> tuple[int, int]:
    return _TYPE_CODES[dtype.name.rstrip("0123456789")], 8 * dtype.itemsize


_DTYPES = {_dlpack_type(d): d for d in (BFLOAT16, *map(np.dtype, "?bhiqBHIQefdFD"))}


def can_be_on_device(dtype: np.dtype[Any]) -> bool:
    """Text cannot, and NumPy lays 4-bit numbers out differently."""
    return dtype in _DTYPES.values()


class DeviceArray:
    """An output on the GPU, complete, and owned by the caller.

    `torch.from_dlpack`, `cupy.from_dlpack` and their `asarray`s wrap it without a copy.
    """

    def __init__(
        self, device: Device, block: DeviceBlock, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._device, self._block = device, block

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address = self._block.address if math.prod(self.shape) else 0
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (address, False),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, ORDINAL

    def __dlpack__(self, *, stream: object = None, **options: Any) -> Any:
        # The run has finished, so the consumer's stream has nothing to wait for.
        layout = self._block.address, self.shape, _dlpack_type(self.dtype), ORDINAL
        return _native.to_dlpack(*layout, self).__dlpack__(**options)

    def numpy(self) -> Array:
        """Copy the array to the host."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self._device.current():
                self._device.read(arrays.address(array), self._block.address, array.nbytes)
        return array


def stream_handle(stream: Any) -> int:
    """Take a raw handle, or a stream of torch, CuPy or another library."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise ArgumentError(
            f"stream must be a torch or CuPy stream, or its handle as an int, got {stream!r}"
        )
    return handle


def _is_dense(shape: Shape, strides: Sequence[int] | None, itemsize: int) -> bool:
    if strides is None or 0 in shape:
        return True
    dense = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return all(extent == 1 or a == b for extent, a, b in zip(shape, strides, dense, strict=True))


class Borrowing:
    """Reads one run's GPU arrays, and holds its stream back until their producers are done."""

    def __init__(self, device: Device, stream: Stream, producer: object) -> None:
        self._device, self._stream = device, stream
        self._named = producer is not None
        if self._named:
            stream.wait_for(stream_handle(producer))
        self.unordered = False  # an array names no stream, so only a wait for all of them is safe

    def _by_dlpack(self, value: Any) -> tuple[OnDevice, np.dtype[Any] | None, bool] | None:
        # Ours may have been changed through a wrapper, on a stream that it does not know.
        if isinstance(value, DeviceArray) or not hasattr(value, "__dlpack_device__"):
            return None
        if value.__dlpack_device__()[0] not in (_CUDA, _CUDA_MANAGED):
            return None
        capsule = value.__dlpack__(stream=_NO_ORDERING if self._named else self._stream.handle)
        address, shape, strides, (code, bits), owner = _native.from_dlpack(capsule)
        found = OnDevice(address, tuple(shape), math.prod(shape) * bits // 8, owner)
        return found, _DTYPES.get((code, bits)), _is_dense(found.shape, strides, 1)

    def _by_interface(
        self, value: Any, written: bool
    ) -> tuple[OnDevice, np.dtype[Any], bool] | None:
        if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
            return None
        address, read_only = interface["data"]
        if written and read_only:
            raise BufferError("it is read-only")
        if producer := interface.get("stream"):
            self._stream.wait_for(producer)
        elif not self._named:
            self.unordered = True
        shape, text = tuple(interface["shape"]), interface["typestr"]
        dtype = BFLOAT16 if text == BFLOAT16.str else np.dtype(text)
        found = OnDevice(address, shape, math.prod(shape) * dtype.itemsize, value)
        return found, dtype, _is_dense(shape, interface.get("strides"), dtype.itemsize)

    def read(self, spec: TensorSpec, value: Any, written: bool = False) -> OnDevice | None:
        """Describe a torch, CuPy or other GPU array. Returns None for anything else."""
        if type(value) is np.ndarray:
            return None
        what = f"out[{spec.name!r}]" if written else f"input {spec.name!r}"
        try:
            described = self._by_dlpack(value) or self._by_interface(value, written)
        except (BufferError, RuntimeError, TypeError, KeyError, ValueError) as error:
            raise ArgumentError(f"cannot use {what} on the GPU: {error}") from error
        if described is None:
            return None
        found, dtype, dense = described
        # Converting would take a trip to the host, which is what a device array is meant to avoid.
        if dtype is None or dtype != spec.dtype:
            raise ArgumentError(
                f"{what} must be {spec.dtype}, got {dtype or 'another type'} on the GPU; cast it "
                "there first"
            )
        if not dense:
            raise ArgumentError(f"{what} is not contiguous on the GPU; make it so first")
        if found.nbytes and self._device.ordinal_of(found.address) != ORDINAL:
            raise ArgumentError(
                f"{what} is not on GPU {ORDINAL}, where the model runs; move it there, or choose "
                "the model's GPU with CUDA_VISIBLE_DEVICES"
            )
        return found
