"""The TensorRT objects behind one loaded engine, and their execution."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from opgraft.engine.backend import Backend, numpy_dtype, quote
from opgraft.engine.plan import PlanFile
from opgraft.engine.profiles import Profile, Range, check_shared_dimensions, choose_profile
from opgraft.errors import FileError, OpgraftError, RunError
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base.arrays import Array
from opgraft.runtime.cuda.arrays import DeviceTensor
from opgraft.runtime.cuda.buffers import ALIGNMENT, Buffer
from opgraft.runtime.cuda.driver import Device, Graph, Stream, cannot_capture
from opgraft.runtime.cuda.runner import Destination, Tensors
from opgraft.support import files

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
    """Holds the execution context, and sets only what differs from the last run."""

    def __init__(
        self, trt: Any, context: Any, buffers: dict[str, Buffer], on_host: Collection[str]
    ) -> None:
        self.context = context
        self.changes = 0  # a captured graph is good only while this stays the same
        self._trt, self._buffers, self._on_host = trt, buffers, on_host
        self._allocators: dict[str, Any] = {}
        self._profile, self._changes_at_sizing = 0, -1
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
        self, name: str, value: DeviceTensor | Array, stream: Stream, require: Require
    ) -> None:
        def set_shape() -> None:
            accepted = self.context.set_input_shape(name, value.shape)
            require(accepted, f"the shape {value.shape} of {name!r}")

        self._set("shape", name, value.shape, set_shape)
        if isinstance(value, DeviceTensor):
            return self._set_address(name, value.address, require)
        address = self._buffers[name].pinned_address(value)
        if name not in self._on_host:
            staged, address = address, self._buffers[name].on_device(value.nbytes).address
            stream.upload(address, staged, value.nbytes)
        # New values may give new shapes, although the address is the same.
        self._set("values", name, value.tobytes(), lambda: self._state.pop(("address", name), None))
        self._set_address(name, address, require)

    def bind_output(
        self, name: str, spec: TensorSpec, destination: Destination | None, require: Require
    ) -> DeviceTensor | Array | None:
        """Return where the output will be, or None where only the run will tell."""
        buffer, dims = self._buffers[name], self.context.get_tensor_shape(name)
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
        place = destination(spec, shape) if destination else None
        place = place or DeviceTensor(buffer.on_device(size).address, shape, size)
        self._set_address(name, place.address, require)
        return place

    def bind_activations(self, buffer: Buffer) -> None:
        """Allocate for these shapes only. A profile's largest shapes can need gigabytes more."""
        if self._changes_at_sizing != self.changes:
            size = self.context.update_device_memory_size_for_shapes()
            block = buffer.on_device(size)
            self.context.set_device_memory(block.address, block.size)
            self._changes_at_sizing = self.changes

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

    def allocated(self, name: str, spec: TensorSpec, require: Require) -> DeviceTensor:
        """Return an output whose size the finished run has decided."""
        allocator = self._allocators[name]
        require(allocator.shape is not None, f"to give {spec.name!r} a shape")
        if spec.nbytes(allocator.shape) > allocator.capacity:
            raise OpgraftError(
                "TensorRT reported an output larger than it allocated; rebuild the engine"
            )
        return DeviceTensor(allocator.address, allocator.shape, spec.nbytes(allocator.shape))

    def close(self) -> None:
        self.context = None
        self._allocators.clear()
        self._buffers.clear()


OnLayer = Callable[[str, float], None]


def _make_profiler(trt: Any, on_layer: OnLayer) -> Any:
    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            on_layer(layer_name, ms)

    return Profiler()


class EngineSession:
    """Every method needs the device's context to be current.

    No TensorRT object is put in a local variable, where a traceback would keep it past `close`.
    """

    def __init__(self, device: Device, stream: Stream, backend: Backend, cuda_graph: bool) -> None:
        self._device, self._stream, self._backend = device, stream, backend
        self._cuda_graph = cuda_graph
        self._runtime: Any = None
        self._engine: Any = None
        self._config: Any = None
        self._cache: Any = None
        self._cache_path = Path()
        self._activations = Buffer(device)
        self._binding = Binding(backend.trt, None, {}, ())
        self._profiler: Any = None  # which must outlive the context
        self._profile = 0
        self._graph: Graph | None = None
        self._changes_at_capture = -1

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
            self._binding.context = self._engine.create_execution_context(self._config)
        if self._binding.context is None:
            raise OpgraftError(
                f"TensorRT cannot prepare {plan.path}{quote(errors)}; free some GPU memory"
            )
        if on_layer:
            self._profiler = _make_profiler(self._backend.trt, on_layer)
            self._binding.context.profiler = self._profiler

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
        on_host = {n for n in names if self._engine.get_tensor_location(n).name == "HOST"}
        self.value_inputs = set(filter(self._engine.is_shape_inference_io, inputs))
        self.host_inputs = frozenset(self.value_inputs | on_host.intersection(inputs))
        buffers = {name: Buffer(self._device) for name in names}
        self._binding = Binding(self._backend.trt, None, buffers, on_host)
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
            if name in self.value_inputs and not isinstance(value, DeviceTensor):
                extents[name] = tuple(value.ravel().tolist())
        self._profile = choose_profile(self.profiles, extents)

    def _enqueue(self, require: Require) -> None:
        started = self._binding.context.execute_async_v3(self._stream.handle)
        self._binding.raise_allocation_failure()
        require(started, "to run with these inputs")

    def _capture(self, errors: Any) -> Graph:
        def require(succeeded: bool, _: str) -> None:
            if not succeeded:
                raise OpgraftError

        try:
            return self._stream.capture(lambda: self._enqueue(require))
        except OpgraftError as error:
            reason = f"one of its layers waits for the GPU, as loops do{quote(errors)}"
            raise cannot_capture(reason) from error

    def _replay(self, errors: Any, require: Require) -> None:
        if self._graph and self._changes_at_capture == self._binding.changes:
            return self._stream.replay(self._graph)
        # After any change, TensorRT's first run does work that must not be captured.
        self._graph = None
        self._enqueue(require)
        self._graph, self._changes_at_capture = self._capture(errors), self._binding.changes

    def execute(self, inputs: Tensors, destination: Destination) -> Tensors:
        with self._backend.errors() as errors:

            def require(succeeded: bool, what: str) -> None:
                if not succeeded:
                    raise RunError(
                        f"TensorRT refused {what}{quote(errors)}; check the inputs against "
                        "`opgraft inspect`"
                    )

            binding, direct = self._binding, None if self._cuda_graph else destination
            binding.select(self._profile, self._stream.handle, require)
            for name, value in inputs.items():
                binding.bind_input(name, value, self._stream, require)
            places: dict[str, Any] = {
                n: binding.bind_output(n, s, direct, require) for n, s in self._outputs.items()
            }
            binding.bind_activations(self._activations)
            data_dependent = [name for name, place in places.items() if place is None]
            if not self._cuda_graph:
                self._enqueue(require)
            elif data_dependent:
                raise cannot_capture(f"the size of {data_dependent[0]!r} depends on the data")
            else:
                self._replay(errors, require)
            if data_dependent:
                self._stream.synchronize()
            for name in data_dependent:
                places[name] = binding.allocated(name, self._outputs[name], require)
            return {spec.name: places[name] for name, spec in self._outputs.items()}

    def close(self) -> None:
        if self._cache and self._binding.context:
            with contextlib.suppress(FileError):  # a full disk only makes the next load slower
                files.write_bytes(self._cache_path, memoryview(self._cache.serialize()))
        # TensorRT needs this order.
        self._graph = None
        self._binding.close()
        self._activations = Buffer(self._device)
        self._config = self._cache = self._engine = self._runtime = None
