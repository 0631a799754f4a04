"""Runs an ONNX model in ONNX Runtime."""

import ctypes
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import custom_nodes, precisions
from opgraft.onnx_model.io import external_data
from opgraft.onnx_model.io.loading import Source, inline_functions
from opgraft.onnx_model.metadata.detector import read_detections
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import NARROW_TYPES, Array
from opgraft.runtime import interruption, processes
from opgraft.runtime.cuda.arrays import can_be_on_device
from opgraft.runtime.cuda.driver import Device, Stream, cannot_capture
from opgraft.runtime.cuda.runner import GpuRunner
from opgraft.runtime.model import (
    Feeder,
    Model,
    OnConversion,
    Timing,
    check_out,
    check_out_names,
    closed,
)
from opgraft.runtime.ort.gpu_binding import OrtOnGpu, check_capturable
from opgraft.runtime.ort.large_outputs import Feed, LargeResults, copied
from opgraft.runtime.ort.session import PROVIDERS, Recipe, Sessions, choose_device, explain
from opgraft.support.libraries import import_ort


def _is_packed(dtype: np.dtype[Any]) -> bool:
    """Whether ONNX Runtime holds several elements in a byte."""
    return dtype.itemsize == 1 and dtype.isbuiltin != 1 and not dtype.name.startswith("float8")


def to_ort(array: Array) -> Any:
    """Hand over a type that ONNX Runtime's NumPy interface lacks. Some must be packed."""
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    if not _is_packed(array.dtype):
        return import_ort().OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)
    value = import_ort().OrtValue.ortvalue_from_shape_and_type(list(array.shape), code)
    if data := numpy_helper.from_array(array).raw_data:
        ctypes.memmove(value.data_ptr(), data, min(len(data), value.tensor_size_in_bytes()))
    return value


def from_ort(value: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.isbuiltin == 1:
        return np.array(value.numpy())
    array = np.empty(value.shape(), dtype)
    if not array.size:
        return array
    if not _is_packed(dtype):
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
        return array
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    packed = onnx.TensorProto(data_type=value.element_type(), dims=array.shape, raw_data=data)
    return numpy_helper.to_array(packed).copy()


class Results:
    """Keeps results out of the session's arena, all of which lives as long as any array in it.

    A model with no inner values is the exception. A copy would take longer than its run, and its
    arena holds little but results, so those that are a good part of it stay where they are.
    """

    _LEAST_SHARE = 4
    _LEAST_BYTES = 1 << 16
    # For a model that was pickled without them.
    _inputs: Sequence[tensors.TensorSpec] = ()
    _outputs: Sequence[tensors.TensorSpec] = ()

    def __init__(self, model: onnx.ModelProto, kernels: bool) -> None:
        self._inputs = (*tensors.input_specs(model), *tensors.default_specs(model))
        self._outputs = tensors.output_specs(model)
        calls = any(f.domain != nodes.DOMAIN or not kernels for f in model.functions)
        results, body = {value.name for value in model.graph.output}, list(nodes.all_nodes(model))
        self._only_results = not calls and (
            len(body) == 1 or all(results.issuperset(node.output) for node in body)
        )
        self._largest = self._LEAST_SHARE * self._LEAST_BYTES
        if self._only_results:
            weights = model.ByteSize() + sum(external_data.least_sizes(model).values())
            self._largest = max(self._largest, weights)

    def _kept_if_large(self, results: list[Any]) -> list[Any]:
        for index, value in enumerate(results):
            size = getattr(value, "nbytes", 0)
            if size * self._LEAST_SHARE < self._largest:
                results[index] = copied(value)
            elif size > self._largest:
                self._largest = size
        return results

    def run(self, session: Any, names: Sequence[str], feed: Feed, options: Any) -> list[Any]:
        if self._only_results:
            return self._kept_if_large(session.run(names, feed, options))
        try:
            large: LargeResults = session.large_results
        except AttributeError:
            # There, its spare memory goes when the session does, and is never pickled.
            large = session.large_results = LargeResults(self._inputs, self._outputs)
        return large.run(session, names, feed, options)


def _implementation(device: str, kernels: bool) -> str:
    if not kernels:
        return "standard form"
    if device == "tensorrt":
        return "TensorRT plugin"
    if device == "cuda" and _native.CUDA_VERSION:
        return "CUDA kernel"
    return f"CPU kernel ({_native.cpu_level()})"


def _run_options() -> Any:
    return import_ort().RunOptions()


def _typed(spec: TensorSpec, ort_type: str) -> TensorSpec:
    """Fill in a type such as "seq(tensor(float))", which ONNX Runtime has inferred."""
    if spec.dtype != tensors.UNKNOWN or "sparse" in ort_type or "opaque" in ort_type:
        return spec
    text = re.sub(r"tensor\((\w+)\)", r"\1[]", ort_type)
    graph = onnx.parser.parse_graph(f"g () => ({text} y) {{}}")
    return replace(tensors.output_specs(onnx.ModelProto(graph=graph))[0], name=spec.name)


def _why_not_on_device(specs: Iterable[TensorSpec]) -> str:
    odd = (spec for spec in specs if not (spec.is_plain and can_be_on_device(spec.dtype)))
    return next((f"{spec.name!r} is of type {spec.type_text}" for spec in odd), "")


class OrtModel(Model):
    """A copy, like a forked child, opens a session of its own when it is first run."""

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
        exact_int8: bool = False,
        configure: Callable[[Any], None] | None = None,
    ) -> None:
        model = source.model
        self.inputs, self.defaults = tensors.input_specs(model), tensors.default_specs(model)
        self.outputs = tensors.output_specs(model)
        self.limits = read_limits(model, source.name)
        self.precision = precisions.precision(model)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.detections = read_detections(metadata, [spec.name for spec in self.outputs])
        self.device = choose_device(device)
        self.runtime = f"ONNX Runtime {import_ort().__version__}, {PROVIDERS[self.device]}"
        self.implementations = {
            nodes.label(node): _implementation(self.device, kernels)
            for node in nodes.custom_nodes(model)
        } | custom_nodes.implementations(model, kernels)
        self._host_only = (
            "the model runs on the CPU"
            if self.device == "cpu"
            else _why_not_on_device(self.inputs + self.defaults + self.outputs)
        )
        if cuda_graph:
            if self._host_only:
                raise cannot_capture(self._host_only)
            if self.device != "cuda":
                raise cannot_capture("an ONNX model needs device='cuda' for that, or to be built")
            check_capturable(inline_functions(model))
        self._feeder = Feeder(self.inputs, self.defaults, self.limits)
        self._results = Results(model, kernels) if arena else None
        self._recipe: Recipe | None = Recipe(
            source,
            self.device,
            threads,
            kernels,
            optimize,
            cuda_graph=cuda_graph,
            arena=arena,
            exact_int8=exact_int8,
            configure=configure,
        )
        self.implementations |= dict.fromkeys(self._recipe.by_winograd, "Winograd convolution")
        self._forget_sessions()
        interruption.call(self._open)

    def _forget_sessions(self) -> None:
        self._sessions: Sessions | None = None
        self._runner: GpuRunner | None = None
        self._lock = threading.Lock()
        processes.watch(self)

    def after_fork(self) -> None:
        self._forget_sessions()

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        return processes.VERSION, vars(self) | dict.fromkeys(("_sessions", "_runner", "_lock"))

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        processes.check_version(state[0])
        vars(self).update(state[1])
        self._forget_sessions()

    def _open(self) -> None:
        with self._lock:
            if (recipe := self._recipe) is None:
                raise closed()
            if self._sessions or self._runner:
                return
            if self._host_only:
                return self._open_on_host(recipe)
            card, graph = Device(), recipe.cuda_graph
            with card.current():
                stream = Stream(card)
                sessions = Sessions(recipe, stream)
                on_gpu = OrtOnGpu(
                    card, stream, sessions, self.inputs, self.outputs, graph, self.defaults
                )
                self._runner = GpuRunner(card, stream, on_gpu, graph, self.limits, self.defaults)

    def _open_on_host(self, recipe: Recipe) -> None:
        sessions = Sessions(recipe)
        if sessions.only:
            found = {value.name: value.type for value in sessions.only.get_outputs()}
            self.outputs = tuple(_typed(spec, found[spec.name]) for spec in self.outputs)
        self._names = [spec.name for spec in self.outputs]
        # ONNX Runtime's NumPy interface lacks these types, or hands over their bits as uint8.
        self._narrow_inputs = {
            s.name for s in self.inputs + self.defaults if s.dtype in NARROW_TYPES
        }
        self._narrow_outputs = any(spec.dtype in NARROW_TYPES for spec in self.outputs)
        self._sessions = sessions

    def _run_on_host(
        self, inputs: Mapping[str, Any], on_conversion: OnConversion
    ) -> dict[str, Any]:
        while (sessions := self._sessions) is None:
            self._open()
        feed = self._feeder.feed(inputs, on_conversion)
        session, options = sessions.for_inputs(feed), interruption.run_options(_run_options)
        try:
            if self._narrow_outputs:
                feed = {name: to_ort(array) for name, array in feed.items()}
                values = session.run_with_ort_values(self._names, feed, options)
                return {
                    spec.name: from_ort(value, spec.dtype)
                    for spec, value in zip(self.outputs, values, strict=True)
                }
            if self._narrow_inputs:
                narrow = self._narrow_inputs & feed.keys()
                feed = feed | {name: to_ort(feed[name]) for name in narrow}
            if self._results:
                results = self._results.run(session, self._names, feed, options)
            else:
                results = session.run(self._names, feed, options)
        except Exception as error:
            raise explain(error, "to run the model") from error
        return dict(zip(self._names, results, strict=True))

    def _on_gpu(self) -> GpuRunner:
        while (runner := self._runner) is None:
            self._open()
        return runner

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        on_conversion: OnConversion = None,
        device_outputs: bool = False,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        if self.detections:
            self.detections.check_pixels(inputs)
        if not self._host_only:
            return interruption.call(
                self._on_gpu().run, inputs, on_conversion, device_outputs, out, stream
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
                if not spec.is_plain:
                    raise ArgumentError(
                        f"{spec.name!r} is a {spec.type_text}; leave it out of out="
                    )
                check_out(spec, out[spec.name], results[spec.name].shape)
        for name, array in out.items():
            array[...], results[name] = results[name], array
        return results

    def time(self, inputs: Mapping[str, Any]) -> Timing:
        if not self._host_only:
            return self._on_gpu().time(inputs)
        start = time.perf_counter()
        self.run(inputs)
        seconds = time.perf_counter() - start
        return Timing(seconds, seconds, 0.0)

    def close(self) -> None:
        with self._lock:
            self._recipe = self._sessions = None
        if self._runner:
            self._runner.close()
