"""Brings a run's results from the GPU to the caller, with as few copies as it can."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opgraft.errors import ArgumentError
from opgraft.graph.tensors import Shape, TensorSpec
from opgraft.ops import arrays
from opgraft.ops.arrays import Array
from opgraft.runtime import buffers
from opgraft.runtime.buffers import ALIGNMENT, LARGE_BYTES, Buffer, DeviceBlock, PinnedBlock, Pool
from opgraft.runtime.device_arrays import DeviceArray, OnDevice
from opgraft.runtime.driver import Device, Stream
from opgraft.runtime.model import check_out


class OutputMemory:
    """What one output keeps from run to run."""

    def __init__(self, device: Device) -> None:
        self.buffer = Buffer(device)
        self.lent_on_device = Pool(partial(DeviceBlock, device))
        self.lent_on_host = Pool(partial(PinnedBlock, device))


class Collection:
    """Where one run's results go. `resident` describes those of `out` that are on the GPU."""

    def __init__(
        self,
        device: Device,
        stream: Stream,
        memory: Mapping[str, OutputMemory],
        out: Mapping[str, Any],
        resident: Mapping[str, OnDevice],
        keep_on_device: bool,
    ) -> None:
        self._device, self._stream, self._memory = device, stream, memory
        self._out, self._resident, self._keep_on_device = out, resident, keep_on_device
        self._blocks: dict[str, DeviceBlock] = {}
        self._inputs: Sequence[OnDevice] = ()
        self._settled = False

    def settle(self) -> None:
        """Wait for every stream, once."""
        if not self._settled:
            self._device.synchronize()
            self._settled = True

    def avoid(self, inputs: Sequence[OnDevice]) -> None:
        """No runtime may write over an input while it still reads it."""
        self._inputs = inputs

    def _block(self, spec: TensorSpec, shape: Shape) -> DeviceBlock:
        if spec.name not in self._blocks:
            block = self._memory[spec.name].lent_on_device.take(spec.nbytes(shape))
            if block.borrower:
                # The caller has dropped it, but may have queued work that reads it.
                self.settle()
            self._blocks[spec.name] = block
        return self._blocks[spec.name]

    def final_place(self, spec: TensorSpec, shape: Shape | None) -> OnDevice | None:
        """Return where a runtime can write an output so that it needs no copy, if anywhere."""
        if given := self._resident.get(spec.name):
            usable = (
                given.nbytes and given.address % ALIGNMENT == 0 and shape in (None, given.shape)
            )
            return given if usable and not any(map(given.overlaps, self._inputs)) else None
        if shape is None or not self._keep_on_device or spec.name in self._out:
            return None
        return OnDevice(self._block(spec, shape).address, shape, spec.nbytes(shape))

    def _check(self, spec: TensorSpec, shape: Shape) -> None:
        if given := self._resident.get(spec.name):
            if given.shape != shape:
                raise ArgumentError(
                    f"out[{spec.name!r}] must have shape {shape}, got {given.shape}"
                )
        elif spec.name in self._out:
            check_out(spec, self._out[spec.name], shape)

    def _to_device(self, spec: TensorSpec, result: OnDevice) -> Any:
        if given := self._resident.get(spec.name):
            self._stream.copy(given.address, result.address, result.nbytes)
            return self._out[spec.name]
        block = self._block(spec, result.shape)
        self._stream.copy(block.address, result.address, result.nbytes)
        array = DeviceArray(self._device, block, result.shape, spec.dtype)
        block.borrower = weakref.ref(array)
        return array

    def _to_host(self, spec: TensorSpec, result: OnDevice) -> tuple[Array, Array]:
        """Start the download. Return the caller's array, and the pinned one that receives it."""
        memory, array = self._memory[spec.name], self._out.get(spec.name)
        if array is None and result.nbytes >= LARGE_BYTES:
            array = pinned = memory.lent_on_host.take(result.nbytes).lend(result.shape, spec.dtype)
        elif array is not None and buffers.is_pinned(self._device, array):
            pinned = array
        else:
            pinned = memory.buffer.pinned(result.nbytes).view(result.shape, spec.dtype)
            array = np.empty_like(pinned) if array is None else array
        self._stream.download(arrays.address(pinned), result.address, result.nbytes)
        return array, pinned

    def collect(
        self, specs: Sequence[TensorSpec], results: Mapping[str, OnDevice | Array]
    ) -> dict[str, Any]:
        for spec in specs:
            self._check(spec, results[spec.name].shape)
        outputs: dict[str, Any] = {}
        last_steps: list[Callable[[], None]] = []
        for spec in specs:
            name, result = spec.name, results[spec.name]
            if not isinstance(result, OnDevice):  # TensorRT gives shapes on the host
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
