"""Runs an ONNX model in ONNX Runtime."""

import ctypes
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.graph import nodes, tensors
from opgraft.graph.storage import Source
from opgraft.ops.arrays import BFLOAT16, Array
from opgraft.runtime import interruption
from opgraft.runtime.device_arrays import can_be_on_device
from opgraft.runtime.driver import Device, Stream, cannot_capture
from opgraft.runtime.gpu_runner import GpuRunner
from opgraft.runtime.model import (
    Model,
    OnConversion,
    Timing,
    check_input_names,
    check_out,
    check_out_names,
    closed,
    prepare_input,
)
from opgraft.runtime.ort_on_gpu import OrtOnGpu, check_capturable
from opgraft.runtime.ort_session import PROVIDERS, choose_device, explain, import_ort, open_session


def _implementation(device: str, kernels: bool) -> str:
    if not kernels:
        return "standard form"
    if device == "tensorrt":
        return "TensorRT plugin"
    if device == "cuda" and _native.CUDA_VERSION:
        return "CUDA kernel"
    return f"CPU kernel ({_native.cpu_level()})"


def _to_ort(array: Array) -> Any:
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return import_ort().OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)


def _from_ort(value: Any, dtype: np.dtype[Any]) -> Array:
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


class OrtModel(Model):
    def __init__(
        self,
        source: Source,
        device: str,
        threads: int | None = None,
        *,
        kernels: bool = True,
        optimize: bool = True,
        cuda_graph: bool = False,
        arena: bool = True,
    ) -> None:
        self.inputs, self.outputs = (
            tensors.input_specs(source.model),
            tensors.output_specs(source.model),
        )
        self.device = choose_device(device)
        self.runtime = f"ONNX Runtime {import_ort().__version__}, {PROVIDERS[self.device]}"
        self.implementations = {
            nodes.label(node): _implementation(self.device, kernels)
            for node in nodes.custom_nodes(source.model)
        }
        self._names = [spec.name for spec in self.outputs]
        # ONNX Runtime's NumPy interface has no bfloat16.
        self._by_value = any(spec.dtype == BFLOAT16 for spec in (*self.inputs, *self.outputs))
        self._session: Any = None
        self._new_options = import_ort().RunOptions
        self._runner: GpuRunner | None = None
        if self.device == "cpu":
            self._host_only = "the model runs on the CPU"
        else:
            odd = [spec for spec in self.inputs + self.outputs if not can_be_on_device(spec.dtype)]
            self._host_only = f"{odd[0].name!r} is of type {odd[0].dtype}" if odd else ""
        if cuda_graph:
            if self._host_only:
                raise cannot_capture(self._host_only)
            if self.device != "cuda":
                raise cannot_capture("an ONNX model needs device='cuda' for that, or to be built")
            check_capturable(source.model)
        opening = partial(
            open_session, source, self.device, threads, kernels, optimize, arena=arena
        )
        if self._host_only:
            self._session = opening()
            return
        card = Device()
        with card.current():
            stream = Stream(card)
            session = opening(stream=stream.handle, cuda_graph=cuda_graph)
            session.stream_in_use = stream  # which must outlive it
            on_gpu = OrtOnGpu(card, stream, session, self.inputs, self.outputs, cuda_graph)
            self._runner = GpuRunner(card, stream, on_gpu, cuda_graph)

    def _run_on_host(
        self, inputs: Mapping[str, Any], on_conversion: OnConversion
    ) -> dict[str, Any]:
        if (session := self._session) is None:
            raise closed()
        check_input_names(self.inputs, inputs)
        feed = {s.name: prepare_input(s, inputs[s.name], on_conversion) for s in self.inputs}
        options = interruption.run_options(self._new_options)
        try:
            if self._by_value:
                values = session.run_with_ort_values(
                    self._names, {n: _to_ort(a) for n, a in feed.items()}, options
                )
                return {
                    s.name: _from_ort(v, s.dtype) for s, v in zip(self.outputs, values, strict=True)
                }
            return dict(zip(self._names, session.run(self._names, feed, options), strict=True))
        except Exception as error:
            raise explain(error, "to run the model") from error

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        on_conversion: OnConversion = None,
        device_outputs: bool = False,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        if self._runner:
            return interruption.call(
                self._runner.run, inputs, on_conversion, device_outputs, out, stream
            )
        if device_outputs or stream is not None:
            raise ArgumentError(
                f"device_outputs and stream are for tensors on a GPU, and {self._host_only}; "
                "leave them out"
            )
        if out is None:
            return interruption.call(self._run_on_host, inputs, on_conversion)
        check_out_names(self.outputs, out)
        results = interruption.call(self._run_on_host, inputs, on_conversion)
        for spec in self.outputs:
            if spec.name in out:
                check_out(spec, out[spec.name], results[spec.name].shape)
        for name, array in out.items():
            array[...], results[name] = results[name], array
        return results

    def time(self, inputs: Mapping[str, Any]) -> Timing:
        if self._runner:
            return self._runner.time(inputs)
        start = time.perf_counter()
        self.run(inputs)
        seconds = time.perf_counter() - start
        return Timing(seconds, seconds, 0.0)

    def close(self) -> None:
        self._session = None
        if self._runner:
            self._runner.close()
