"""Runs an ONNX model in ONNX Runtime."""

import ctypes
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.onnx_model import custom_nodes, tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io import storage
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.passes.cpu import KERNELS
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import NARROW_TYPES, Array
from opgraft.runtime import interruption
from opgraft.runtime import model as checks
from opgraft.runtime.cuda import memory
from opgraft.runtime.cuda.driver import Device, Stream, cannot_capture
from opgraft.runtime.cuda.runner import GpuRunner
from opgraft.runtime.model import Feeder, Model, OnConversion, Timing, closed
from opgraft.runtime.ort import session as sessions
from opgraft.runtime.ort.gpu_binding import GpuSession, check_capturable
from opgraft.runtime.ort.large_outputs import LargeOutputs
from opgraft.runtime.ort.session import PROVIDERS, SessionCache, SessionConfig, SessionFactory
from opgraft.support import files
from opgraft.support.libraries import import_ort, using_ort_plugins


def _is_packed(dtype: np.dtype[Any]) -> bool:
    """Whether ONNX Runtime holds several elements in a byte."""
    return dtype.itemsize == 1 and dtype.isbuiltin != 1 and not dtype.name.startswith("float8")


def _to_ort(array: Array) -> Any:
    """Hand over a type that ONNX Runtime's NumPy interface lacks. Some must be packed."""
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    if not _is_packed(array.dtype):
        return import_ort().OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)
    value = import_ort().OrtValue.ortvalue_from_shape_and_type(list(array.shape), code)
    if data := numpy_helper.from_array(array).raw_data:
        ctypes.memmove(value.data_ptr(), data, min(len(data), value.tensor_size_in_bytes()))
    return value


def _from_ort(value: Any, dtype: np.dtype[Any]) -> Array:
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


def _implementation(device: str, kernels: bool) -> str:
    if not kernels:
        return "standard form"
    if device == "tensorrt":
        return "TensorRT plugin"
    if device == "cuda" and _native.CUDA_VERSION:
        return "CUDA kernel"
    return f"CPU kernel ({_native.cpu_level()})"


def _typed(spec: TensorSpec, ort_type: str) -> TensorSpec:
    """Fill in a type such as "seq(tensor(float))", which ONNX Runtime has inferred."""
    if spec.dtype != tensors.UNKNOWN or "sparse" in ort_type or "opaque" in ort_type:
        return spec
    text = re.sub(r"tensor\((\w+)\)", r"\1[]", ort_type)
    (output,) = onnx.parser.parse_graph(f"g () => ({text} y) {{}}").output
    return replace(tensors.declared_spec(output), name=spec.name)


def _why_not_on_device(specs: Iterable[TensorSpec]) -> str:
    odd = (spec for spec in specs if not (spec.is_plain and memory.can_be_on_device(spec.dtype)))
    return next((f"{spec.name!r} is of type {spec.type_text}" for spec in odd), "")


class _HostRunner:
    """Runs a session on NumPy arrays."""

    def __init__(self, cache: SessionCache, model: Model, has_arena: bool, why: str) -> None:
        inputs, self._outputs = model.inputs + model.defaults, model.outputs
        self._cache, self._why, self._names = cache, why, [spec.name for spec in model.outputs]
        self._feeder = Feeder(model.inputs, model.defaults, model.limits)
        # ONNX Runtime's NumPy interface lacks these types, or hands over their bits as uint8.
        self._narrow_inputs = {spec.name for spec in inputs if spec.dtype in NARROW_TYPES}
        self._has_narrow_outputs = any(spec.dtype in NARROW_TYPES for spec in model.outputs)
        self._large_outputs = LargeOutputs(inputs, model.outputs) if has_arena else None

    def _compute(self, session: Any, feed: dict[str, Any]) -> Any:
        options = interruption.run_options()
        if self._has_narrow_outputs:
            feed = {name: _to_ort(array) for name, array in feed.items()}
            values = session.run_with_ort_values(self._names, feed, options)
            return [_from_ort(v, spec.dtype) for spec, v in zip(self._outputs, values, strict=True)]
        if self._narrow_inputs:
            feed = feed | {name: _to_ort(feed[name]) for name in self._narrow_inputs & feed.keys()}
        if self._large_outputs:
            return self._large_outputs.run(session, self._names, feed, options)
        return session.run(self._names, feed, options)

    def run(
        self, inputs: Any, on_conversion: OnConversion, on_device: bool, out: Any, stream: object
    ) -> dict[str, Any]:
        if on_device or stream is not None:
            raise ArgumentError(
                f"`device_outputs` and `stream` are for tensors on a GPU, and {self._why}; leave "
                "them out"
            )
        out = checks.check_out_names(self._outputs, out)
        feed = self._feeder.feed(inputs, on_conversion)
        session = self._cache.for_inputs(feed)
        try:
            results = dict(zip(self._names, self._compute(session, feed), strict=True))
        except Exception as error:
            raise sessions.explain(error) from error
        for spec in self._outputs if out else ():
            if spec.name in out:
                checks.check_out(spec, out[spec.name], checks.shape_of(results[spec.name]))
        for name, array in out.items():
            array[...], results[name] = results[name], array
        return results

    def stage(self, array: Array) -> Array:
        return array

    def time(self, inputs: Mapping[str, Any]) -> Timing:
        start = time.perf_counter()
        interruption.call(self.run, inputs, None, False, None, None)
        seconds = time.perf_counter() - start
        return Timing(seconds, seconds, 0.0)


class OrtModel(Model):
    """A copy, like a forked child, opens a session of its own when it is first run."""

    def __init__(
        self,
        model: ir.Model,
        device: str,
        threads: int | None = None,
        *,
        stamps: files.Stamps | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `SessionConfig`. Only a copy has `stamps`: its original's."""
        self.inputs, self.defaults = tensors.input_specs(model), tensors.default_specs(model)
        self.outputs = tensors.output_specs(model)
        self.limits = read_limits(model, storage.name_of(model))
        self.precision = precisions.precision(model)
        self.device = sessions.choose_device(device)
        self.runtime = f"ONNX Runtime {import_ort().__version__}, {PROVIDERS[self.device]}"
        config = SessionConfig(self.device, threads, **options)
        if device in ("auto", "cuda") and config.kernels:
            sessions.warn_of_missing_kernels(model)
        self.implementations = {
            nodes.label(node): _implementation(self.device, config.kernels)
            for node in nodes.custom_nodes(model)
            if node.op_type not in KERNELS  # the session decides on those
        } | custom_nodes.implementations(model, config.kernels)
        self._why_on_host = (
            "the model runs on the CPU"
            if self.device == "cpu"
            else _why_not_on_device(self.inputs + self.defaults + self.outputs)
        )
        if config.cuda_graph:
            if self._why_on_host:
                raise cannot_capture(self._why_on_host)
            if self.device != "cuda":
                raise cannot_capture('an ONNX model needs `device="cuda"` for that')
            check_capturable(storage.inline_functions(model))
        factory = SessionFactory(model, config)
        self._factory: SessionFactory | None = factory
        self.detections = factory.detections
        self.reset_sessions()
        if stamps is None:
            interruption.call(self._runner, model)
            self.implementations |= factory.cpu_nodes
        else:
            factory.stamps = stamps

    def reset_sessions(self) -> None:
        self._opened: _HostRunner | GpuRunner | None = None
        self._copies: dict[object, OrtModel | None] = {}
        self._lock = threading.Lock()
        interruption.watch_forks(self)

    after_fork = reset_sessions

    def _load_arguments(self) -> dict[str, Any]:
        if (factory := self._factory) is None:
            return {}
        names = "device", "threads", "cuda_graph", "provider_options"
        return {
            "onnx": factory.serialized,
            "path": factory.path and str(factory.path),
            "stamps": {str(path): stamp for path, stamp in factory.stamps.items()},
            "plugins": list(map(str, factory.libraries)),
            "options": {name: getattr(factory.config, name) for name in names},
            "implementations": self.implementations,
        }

    def edited(self, edit: Callable[[ir.Model, Any], bool], argument: Any) -> "OrtModel":
        """Load the graph again after `edit`, unless that returns False. The last copy is kept."""
        if (factory := self._factory) is None:
            raise closed()
        if (key := (edit, argument)) in (copies := self._copies):
            return copies[key] or self
        files.check_unchanged(factory.stamps)
        with (
            using_ort_plugins(factory.libraries),
            sessions.parse(factory.serialized, factory.path) as model,
        ):
            copy = OrtModel(model, **vars(factory.config)) if edit(model, argument) else None
        self._copies = {key: copy}
        return copy or self

    def _runner(self, model: ir.Model | None = None) -> _HostRunner | GpuRunner:
        if runner := self._opened:
            return runner
        with self._lock:
            if (factory := self._factory) is None:
                raise closed()
            self._opened = runner = self._opened or self._open(factory, model)
            return runner

    def _open(self, factory: SessionFactory, model: ir.Model | None) -> _HostRunner | GpuRunner:
        if self._why_on_host:
            cache = SessionCache(factory, None, model)
            if cache.only:
                found = {value.name: value.type for value in cache.only.get_outputs()}
                self.outputs = tuple(_typed(spec, found[spec.name]) for spec in self.outputs)
            return _HostRunner(cache, self, factory.config.arena, self._why_on_host)
        device, graph = Device(), factory.config.cuda_graph
        with device.current():
            stream = Stream(device)
            session = GpuSession(stream, SessionCache(factory, stream, model), self, graph)
            return GpuRunner(stream, session, self, graph)

    def close(self) -> None:
        with self._lock:
            runner, self._factory, self._opened, self._copies = self._opened, None, None, {}
        if isinstance(runner, GpuRunner):
            runner.close()
