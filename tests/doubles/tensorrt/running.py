"""The runtime, the engine and the execution context."""

import base64 as _base64
import json as _json
import math as _math
import threading as _threading
import weakref as _weakref

import numpy as _np
import onnx as _onnx

from opgraft.support import gpu as _gpu
from tests.doubles import card as _card
from tests.doubles import layers as _layers
from tests.doubles.tensorrt import common as _trt
from tests.doubles.tensorrt.building import ITensor as _Tensor
from tests.helpers.sessions import session as _session


class _Destroyed(_card.Strict):
    """Must be destroyed after what it made, with the CUDA context current."""

    def __init__(self, logger):
        self._card, self._logger, self._children = _card.current, logger, _weakref.WeakSet()
        self._card.need_context()

    def __del__(self):
        if not self._card.stack or len(self._children):
            self._card.misuses.append(f"{type(self).__name__} destroyed out of order")

    def _adopt(self, child):
        self._children.add(child)
        return child


class Runtime(_Destroyed):
    engine_host_code_allowed = False
    _engine_class = property(lambda self: ICudaEngine)

    def deserialize_cuda_engine(self, serialized_engine):
        try:
            plan = _json.loads(serialized_engine[28:])
        except ValueError:
            return _trt._fail(self._logger, "Serialization assertion failed: size mismatch")
        if plan["host_code"] and not self.engine_host_code_allowed:
            return _trt._fail(self._logger, "Cannot deserialize engine with lean runtime")
        if plan["version"] != _trt._version() and not plan["host_code"]:
            return _trt._fail(self._logger, "Serialization assertion failed: Version tag")
        if plan["capability"] not in (None, _gpu.driver().gpus[0].capability):
            return _trt._fail(self._logger, "generated on an incompatible device")
        if set(plan["plugins"]) - _trt.get_plugin_registry()._creators:
            return _trt._fail(self._logger, "Cannot find plugin creator")
        return self._adopt(self._engine_class(self._logger, plan))


class ICudaEngine(_Destroyed):
    num_io_tensors = property(lambda self: len(self._tensors))
    num_optimization_profiles = property(lambda self: len(self._plan["profiles"]))

    def __init__(self, logger, plan):
        super().__init__(logger)
        self._plan, self._model = plan, _onnx.load_from_string(_base64.b64decode(plan["model"]))
        _layers.binary_masks_as_float16(self._model)
        graph = _onnx.shape_inference.infer_shapes(self._model).graph
        self._inputs = [value.name for value in graph.input]
        # Not in the model's order, so that binding by position fails.
        self._tensors = {v.name: _Tensor(v, graph) for v in reversed([*graph.input, *graph.output])}

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return self._tensors[name].dtype

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_format(self, name):
        return _trt.TensorFormat.LINEAR

    def get_tensor_mode(self, name):
        return _trt.TensorIOMode["INPUT" if name in self._inputs else "OUTPUT"]

    def get_tensor_location(self, name):
        return _trt.TensorLocation["HOST" if name in self._plan["values"] else "DEVICE"]

    def is_shape_inference_io(self, name):
        return name in self._plan["values"]

    def get_tensor_profile_shape(self, name: str, profile_index: int):
        return list(map(_trt.Dims, self._plan["profiles"][profile_index][name]))

    def get_tensor_profile_values(self, profile_index: int, name: str):
        return self._plan["profiles"][profile_index][name]

    def create_runtime_config(self):
        return self._adopt(IRuntimeConfig(self._logger))

    def create_execution_context(self, runtime_config=None):
        if runtime_config is None:
            return self._adopt(IExecutionContext(self._logger, self))
        self._card.runtime_config = dict(vars(runtime_config), _children=None)
        context = IExecutionContext(self._logger, self)
        context._needs_memory = runtime_config._strategy.name == "USER_MANAGED"
        return self._adopt(runtime_config._adopt(context))

    def create_engine_inspector(self):
        return self._adopt(EngineInspector(self._logger, self))


class IRuntimeConfig(_Destroyed):
    _strategy = _trt.ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class EngineInspector(_Destroyed):
    def __init__(self, logger, engine):
        super().__init__(logger)
        self._text = _layers.information(engine._model, engine._plan["detailed"])

    def get_engine_information(self, format):
        return self._text


class IExecutionContext(_Destroyed):
    profiler = _activations = _needs_memory = None

    def __init__(self, logger, engine):
        super().__init__(logger)
        self._plan, self._tensors, self._inputs = engine._plan, engine._tensors, engine._inputs
        self._model, self._session = engine._model, _session(engine._model, library=True)
        self._outputs = [output.name for output in self._session.get_outputs()]
        nodes = engine._model.graph.node
        self._by_data = {node.output[0] for node in nodes if node.op_type == "NonZero"}
        self._profile, self._shapes, self._addresses, self._allocators = 0, {}, {}, {}
        self._has_loop = any(node.op_type in ("If", "Loop") for node in nodes)
        self._running, self._last_run = _threading.Lock(), None

    def _dtype(self, name):
        return _onnx.helper.tensor_dtype_to_np_dtype(self._tensors[name].dtype.value)

    def _view(self, name, shape, address):
        size = _math.prod(shape) * self._dtype(name).itemsize
        reach = self._card.host_memory if name in self._plan["values"] else self._card.memory
        return reach(address, size).view(self._dtype(name)).reshape(shape)

    def _read(self, name):
        return self._view(name, self._shapes[name], self._addresses[name])

    def set_optimization_profile_async(self, profile_index: int, stream_handle: int):
        if not 0 <= profile_index < len(self._plan["profiles"]):
            raise RuntimeError("Error in set optimization profile async.")
        self._profile, self._shapes = profile_index, {}
        return True

    def set_input_shape(self, name: str, shape: tuple):
        low, _, high = self._plan["profiles"][self._profile][name]
        if name not in self._plan["values"] and not all(
            a <= b <= c for a, b, c in zip(low, shape, high, strict=True)
        ):
            return _trt._fail(self._logger, "Set dimension does not satisfy any profile", False)
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name: str, memory: int):
        self._card.check(name in self._plan["values"] or memory % 256 == 0, "a misaligned address")
        self._addresses[name] = memory
        return True

    def update_device_memory_size_for_shapes(self):
        self._card.check(self._shapes.keys() == set(self._inputs), "an unset shape")
        return sum(map(_math.prod, self._shapes.values()))

    def set_device_memory(self, memory: int, size: int):
        self._activations = memory, size

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return True

    def get_tensor_shape(self, name):
        self._card.check(self._shapes.keys() == set(self._inputs), "an unset shape")
        if name in self._inputs:
            return _trt.Dims(self._shapes[name])
        if name in self._by_data:
            return _trt.Dims([self._tensors[name].shape[0], -1])
        feed = {n: _np.zeros(self._shapes[n], self._dtype(n)) for n in self._inputs}
        feed |= {n: self._read(n) for n in self._plan["values"]}
        try:
            return _trt.Dims(self._session.run([name], feed)[0].shape)
        except Exception as error:
            return _trt._fail(self._logger, str(error), _trt.Dims(None))

    def _write(self, results):
        for name, result in results.items():
            self._view(name, result.shape, self._addresses[name])[...] = result

    def _compute(self):
        feed = {name: self._read(name) for name in self._inputs}
        return dict(zip(self._outputs, self._session.run(None, feed), strict=True))

    def _state(self):
        values = [self._read(name).tolist() for name in self._plan["values"]]
        return self._profile, dict(self._shapes), dict(self._addresses), values, self._activations

    def _capture(self, stream):
        gpu, state = self._card, self._state()
        gpu.check(state == self._last_run, "a capture with no run since the last change")
        if self._has_loop:
            return _trt._fail(self._logger, "operation not permitted when capturing", False)
        context = _weakref.proxy(self)

        def replay():
            gpu.check(context._state() == state, "a replay after the context was changed")
            context._write(context._compute())

        gpu.enqueue(stream, replay)
        return True

    def execute_async_v3(self, stream_handle: int):
        gpu = self._card
        gpu.need_context()
        for name in self._tensors:
            gpu.check(self._addresses.get(name) or name in self._allocators, "an unset address")
        if self._needs_memory:
            gpu.check(self._activations, "no memory for the activations")
            gpu.memory(self._activations[0], self.update_device_memory_size_for_shapes())
        if stream_handle in gpu.captures:
            return self._capture(stream_handle)
        self._last_run, queue = self._state(), gpu.streams[stream_handle]
        gpu.check(self._running.acquire(blocking=False), "two runs at once on one context")
        gpu.profile_used = self._profile
        if self.profiler:
            gpu.drain(stream_handle)  # with a profiler, the call is synchronous
            feed = {name: self._read(name) for name in self._inputs}
            for name, ms in _layers.times(self._model, feed):
                self.profiler.report_layer_time(name, ms)
        if not self._by_data:
            queue += [lambda: self._write(self._compute()), self._running.release]
            return True
        # Like TensorRT, this waits for the device to learn the sizes.
        gpu.drain(stream_handle)
        results = self._compute()
        self._running.release()
        for name in self._by_data:
            allocator, size = self._allocators[name], results[name].nbytes
            self._addresses[name] = allocator.reallocate_output_async(name, 0, size, 512, 0)
            if not self._addresses[name]:
                return _trt._fail(self._logger, "the output allocator returned null", False)
            gpu.check(self._addresses[name] % 512 == 0, "a misaligned address")
            allocator.notify_shape(name, _trt.Dims(results[name].shape))
        queue.append(lambda: self._write(results))
        return True
