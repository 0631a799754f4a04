"""The TensorRT objects behind one loaded engine, and their execution."""

import collections
import contextlib
import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opgraft.engine.backend import Backend, numpy_dtype, quote
from opgraft.engine.plan import PlanFile
from opgraft.engine.profiles import Profile, Range, check_shared_dimensions, choose_profile
from opgraft.errors import FileError, OpgraftError, RunError
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base.arrays import Array
from opgraft.runtime.cuda.driver import Graph, Stream, cannot_capture
from opgraft.runtime.cuda.memory import ALIGNMENT, Buffer, DeviceArray
from opgraft.runtime.cuda.runner import Destination, Tensors
from opgraft.support import files

OnLayer = Callable[[str, float], None]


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


def _make_profiler(trt: Any, on_layer: OnLayer) -> Any:
    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            on_layer(layer_name, ms)

    return Profiler()


class EngineSession:
    """Every method needs the device's context to be current.

    No TensorRT object is put in a local variable, where a traceback would keep it past `close`.
    """

    def __init__(self, stream: Stream, backend: Backend, cuda_graph: bool) -> None:
        self._stream, self._backend, self._cuda_graph = stream, backend, cuda_graph
        self._runtime: Any = None
        self._engine: Any = None
        self._config: Any = None
        self._cache: Any = None
        self._context: Any = None
        self._profiler: Any = None  # which must outlive the context
        self._activations = Buffer(stream.device)
        self._buffers: dict[str, Buffer] = collections.defaultdict(partial(Buffer, stream.device))
        self._allocators: dict[str, Any] = {}
        # What the context holds from the last run, so that only what differs is set.
        self._profile = self._active_profile = 0
        self._layout: object = None
        self._addresses: dict[str, int] = {}
        self._graph: Graph | None = None  # good only while none of that changes

    def deserialize(self, plan: PlanFile, allow_host_code: bool) -> bool:
        self._runtime = self._backend.trt.Runtime(self._backend.logger)
        self._runtime.engine_host_code_allowed = allow_host_code
        self._engine = self._runtime.deserialize_cuda_engine(plan.data)
        return self._engine is not None

    def prepare(self, plan: PlanFile, on_layer: OnLayer | None) -> None:
        self._read_tensors(plan)
        strategy = self._backend.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._config = self._engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(strategy)
        if self._backend.name == "rtx":
            self._configure_compiler(plan)
        with self._backend.errors() as errors:
            self._context = self._engine.create_execution_context(self._config)
        if self._context is None:
            raise OpgraftError(
                f"TensorRT cannot prepare {plan.path}{quote(errors)}; free some GPU memory"
            )
        if on_layer:
            self._profiler = _make_profiler(self._backend.trt, on_layer)
            self._context.profiler = self._profiler

    def _configure_compiler(self, plan: PlanFile) -> None:
        """TensorRT-RTX compiles kernels as it loads an engine, and again for each new shape."""
        # By default it runs slow kernels meanwhile, which a benchmark or a CUDA graph would keep.
        strategies = self._backend.trt.DynamicShapesKernelSpecializationStrategy
        self._config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        if folder := files.cache_folder("tensorrt-rtx"):
            self._cache_path = folder / hashlib.sha256(plan.data).hexdigest()
            self._cache = self._config.create_runtime_cache()
            with contextlib.suppress(OSError):
                # It rejects a damaged cache, or one from another GPU or version, and stays empty.
                self._cache.deserialize(self._cache_path.read_bytes())
            self._config.set_runtime_cache(self._cache)

    def describe_layers(self) -> list[dict[str, Any]]:
        """Return what TensorRT tells of each layer. Unless it kept details, that is its "Name"."""
        form = self._backend.trt.LayerInformationFormat.JSON
        text = self._engine.create_engine_inspector().get_engine_information(form)
        try:
            layers = json.loads(text, strict=False)["Layers"]  # it has bare control characters
        except ValueError:  # nor does TensorRT escape the quotes in a name
            return []
        return [layer if isinstance(layer, dict) else {"Name": layer} for layer in layers]

    def _spec(self, name: str, plan: PlanFile) -> TensorSpec:
        if (layout := self._engine.get_tensor_format(name).name) != "LINEAR":
            raise OpgraftError(
                f"{name!r} has the layout {layout}; rebuild with linear inputs and outputs"
            )
        shape = tuple(None if n < 0 else n for n in self._engine.get_tensor_shape(name))
        # The engine has the last word on types. The manifest adds the names of dimensions.
        recorded = (*plan.manifest.inputs, *plan.manifest.outputs) if plan.manifest else ()
        named = next((tensor.spec().shape for tensor in recorded if tensor.name == name), shape)
        return TensorSpec(name, numpy_dtype(name, self._engine.get_tensor_dtype(name)), named)

    def _read_tensors(self, plan: PlanFile) -> None:
        names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        inputs = [name for name in names if self._engine.get_tensor_mode(name).name == "INPUT"]
        self.inputs = tuple(self._spec(name, plan) for name in inputs)
        renamed = (plan.manifest and plan.manifest.renamed_outputs) or {}
        self._outputs = {  # by the engine's name
            name: replace(self._spec(name, plan), name=renamed.get(name, name))
            for name in names
            if name not in inputs
        }
        self.outputs = tuple(self._outputs.values())
        self._on_host = {n for n in names if self._engine.get_tensor_location(n).name == "HOST"}
        self.value_inputs = set(filter(self._engine.is_shape_inference_io, inputs))
        self.host_inputs = frozenset(self.value_inputs | self._on_host.intersection(inputs))
        self.profiles: list[Profile] = [
            {name: self._range(name, index) for name in inputs}
            for index in range(self._engine.num_optimization_profiles)
        ]

    def _range(self, name: str, profile: int) -> Range:
        if name in self.value_inputs:
            # The profile comes first here, although the binding's keyword names say otherwise.
            return Range(*map(tuple, self._engine.get_tensor_profile_values(profile, name)))
        return Range(*map(tuple, self._engine.get_tensor_profile_shape(name, profile)))

    def accept(self, inputs: Tensors) -> None:
        extents = {name: value.shape for name, value in inputs.items()}
        check_shared_dimensions(self.inputs, extents)
        for name, value in inputs.items():
            if name in self.value_inputs and not isinstance(value, DeviceArray):
                extents[name] = tuple(value.ravel().tolist())
        self._profile = choose_profile(self.profiles, extents)

    def _require(self, succeeded: bool, what: str) -> None:
        """TensorRT reports failure by returning False."""
        if not succeeded:
            raise RunError(
                f"TensorRT refused {what}{quote(self._errors)}; check the inputs against "
                "`opgraft inspect`"
            )

    def _set_shapes(self, inputs: Tensors) -> None:
        self._layout, self._addresses, self._graph = None, {}, None
        if self._profile != self._active_profile:
            try:
                self._context.set_optimization_profile_async(self._profile, self._stream.handle)
            except RuntimeError:  # this one call raises rather than return False
                self._require(False, f"profile {self._profile}")
            self._active_profile = self._profile
        for name, value in inputs.items():
            accepted = self._context.set_input_shape(name, value.shape)
            self._require(accepted, f"the shape {value.shape} of {name!r}")

    def _set_address(self, name: str, address: int) -> None:
        # With no address, TensorRT asks the allocator. It then keeps the one that it was given.
        if not address or self._addresses.get(name) != address:
            self._graph = None
            accepted = self._context.set_tensor_address(name, address)
            self._require(accepted, f"the address of {name!r}")
            self._addresses[name] = address

    def _input_address(self, name: str, value: DeviceArray | Array) -> int:
        if isinstance(value, DeviceArray):
            return value.address
        pinned = self._buffers[name].pinned_address(value)
        if name in self._on_host:
            return pinned
        address = self._buffers[name].on_device(value.nbytes).address
        self._stream.upload(address, pinned, value.nbytes)
        return address

    def _bind_output(self, name: str, destination: Destination) -> DeviceArray | Array | None:
        """Return where the output will be, or None where only the run will tell."""
        spec, buffer = self._outputs[name], self._buffers[name]
        dims = self._context.get_tensor_shape(name)
        # Inputs that contradict each other give dimensions of rank -1, on which len() raises.
        self._require(dims.__len__() >= 0, f"these input shapes, which give {name!r} no shape")
        shape = tuple(dims)
        if min(shape, default=0) < 0:
            self._reset_allocator(name)
            return None
        size = spec.nbytes(shape)
        if name in self._on_host:
            self._set_address(name, buffer.pinned(size).address)
            return buffer.pinned(size).view(shape, spec.dtype)
        place = None if self._cuda_graph else destination(spec, shape)
        place = place or buffer.on_device(size).view(shape, spec.dtype)
        self._set_address(name, place.address)
        return place

    def _reset_allocator(self, name: str) -> None:
        if self._cuda_graph:
            raise cannot_capture(f"the size of {name!r} depends on the data")
        if name not in self._allocators:
            allocator = _make_allocator(self._backend.trt, self._buffers[name])
            accepted = self._context.set_output_allocator(name, allocator)
            self._require(accepted, f"an allocator for {name!r}")
            self._allocators[name] = allocator
        self._allocators[name].shape = self._allocators[name].failure = None
        self._set_address(name, 0)

    def _allocated(self, name: str) -> DeviceArray:
        """Return an output whose size the run decides."""
        self._stream.synchronize()
        spec, allocator = self._outputs[name], self._allocators[name]
        self._require(allocator.shape is not None, f"to give {spec.name!r} a shape")
        if spec.nbytes(allocator.shape) > allocator.capacity:
            raise OpgraftError(
                "TensorRT reported an output larger than it allocated; rebuild the engine"
            )
        device = self._stream.device
        return DeviceArray(device, allocator.address, allocator.shape, spec.dtype, None)

    def _enqueue(self) -> None:
        started = self._context.execute_async_v3(self._stream.handle)
        for allocator in self._allocators.values():
            if allocator.failure:
                raise allocator.failure
        self._require(started, "to run with these inputs")

    def _launch(self) -> None:
        if self._graph:
            return self._stream.replay(self._graph)
        # After any change, TensorRT's first run does work that must not be captured.
        self._enqueue()
        try:
            self._graph = self._stream.capture(self._enqueue) if self._cuda_graph else None
        except OpgraftError as error:
            reason = f"one of its layers waits for the GPU, as loops do{quote(self._errors)}"
            raise cannot_capture(reason) from error

    def execute(self, inputs: Tensors, destination: Destination) -> Tensors:
        # New values on the host may give new shapes too.
        values = [
            value.tobytes() for value in inputs.values() if not isinstance(value, DeviceArray)
        ]
        layout = self._profile, [value.shape for value in inputs.values()], values
        with self._backend.errors() as self._errors:
            if layout != self._layout:
                self._set_shapes(inputs)
            for name, value in inputs.items():
                self._set_address(name, self._input_address(name, value))
            places = {name: self._bind_output(name, destination) for name in self._outputs}
            if layout != self._layout:
                # For these shapes only. A profile's largest shapes can need gigabytes more.
                size = self._context.update_device_memory_size_for_shapes()
                block = self._activations.on_device(size)
                self._context.set_device_memory(block.address, block.size)
                self._layout = layout
            self._launch()
            return {
                self._outputs[name].name: self._allocated(name) if place is None else place
                for name, place in places.items()
            }

    def close(self) -> None:
        if self._cache and self._context:
            with contextlib.suppress(FileError):  # a full disk only makes the next load slower
                files.write_bytes(self._cache_path, memoryview(self._cache.serialize()))
        # TensorRT needs this order.
        self._graph = self._context = None
        self._allocators, self._buffers, self._activations = {}, {}, Buffer(self._stream.device)
        self._config = self._cache = self._engine = self._runtime = None
