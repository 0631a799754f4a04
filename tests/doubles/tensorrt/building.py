"""The parser and the builder."""

import base64 as _base64
import json as _json
import os as _os
import struct as _struct

import onnx as _onnx

from opgraft.support import gpu as _gpu
from tests.doubles import card as _card
from tests.doubles.tensorrt import common as _trt

_SHAPE_SLOTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}


def _shape_slots(node):
    listed = (a.ints for a in node.attribute if a.name == "tensorrt_plugin_shape_input_indices")
    return next(listed, [_SHAPE_SLOTS[node.op_type]] if node.op_type in _SHAPE_SLOTS else [])


def _narrowed(element_type):
    return _onnx.TensorProto.FLOAT if element_type == _onnx.TensorProto.DOUBLE else element_type


class ITensor(_card.Strict):
    name = dtype = shape = is_shape_tensor = None

    def __init__(self, value, graph):
        tensor = value.type.tensor_type
        self.name, self.dtype = value.name, _trt.DataType(_narrowed(tensor.elem_type))
        self.shape = _trt.Dims([d.dim_value or -1 for d in tensor.shape.dim])
        self.is_shape_tensor = any(
            node.input[slot] == value.name for node in graph.node for slot in _shape_slots(node)
        )


class ILayer(_card.Strict):
    name = type = metadata = None

    def __init__(self, node, is_plugin):
        self.name, self.metadata = node.name, f"[ONNX Layer: {node.name}]"
        self.type = _trt.LayerType.PLUGIN_V3 if is_plugin else _trt.LayerType.IDENTITY


class INetworkDefinition(_card.Strict):
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    num_layers = property(lambda self: len(self._layers))

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    def get_layer(self, index):
        return self._layers[index]


class ParserError(_card.Strict):
    def __init__(self, node, text):
        self._node, self._text = node, text

    def desc(self):
        return self._text

    def node_name(self):
        return self._node.name

    def node_operator(self):
        return self._node.op_type


class OnnxParser(_card.Strict):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def parse(self, model, path):
        model, network = _onnx.load_from_string(model), self._network
        _onnx.load_external_data_for_model(model, _os.path.dirname(_os.fsdecode(path)))  # noqa: PTH120
        network._model = model
        names = [value.name for value in (*model.graph.input, *model.graph.output)]
        _card.current.check(len(set(names)) == len(names), "two tensors with one name")
        graph = _onnx.shape_inference.infer_shapes(model).graph
        types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
        ends = {_narrowed(v.type.tensor_type.elem_type) for v in (*graph.input, *graph.output)}
        if not ends <= {kind.value for kind in _trt.DataType}:
            self._errors.append(ParserError(_onnx.NodeProto(), "Unsupported ONNX data type"))
            return False
        network._inputs = [ITensor(value, graph) for value in graph.input]
        network._outputs = [ITensor(value, graph) for value in graph.output]
        network._layers, network._plugins = [], set()
        for node in graph.node:
            is_plugin = node.domain and node.op_type in _trt.get_plugin_registry()._creators
            refused = {_onnx.TensorProto.UINT8, _onnx.TensorProto.BOOL}
            if is_plugin and refused & {types.get(name) for name in node.input}:
                self._errors.append(ParserError(node, "UINT8 and BOOL are not supported here"))
            elif is_plugin:
                network._plugins.add(node.op_type)
            elif node.domain and node.op_type not in {f.name for f in model.functions}:
                self._errors.append(ParserError(node, "Plugin not found"))
            network._layers.append(ILayer(node, is_plugin))
        return not self._errors

    def get_error(self, index):
        return self._errors[index]

    def supports_operator(self, op_name):
        return _onnx.defs.has(op_name)

    def get_used_vc_plugin_libraries(self):
        return []


class IOptimizationProfile(_card.Strict):
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, input, min, opt, max):
        _card.current.check({type(n) for n in (*min, *opt, *max)} <= {int}, "a float dimension")
        self._shapes[input] = min, opt, max

    def set_shape_input(self, input, min, opt, max):
        self._values[input] = min, opt, max


class ITimingCache(_card.Strict):
    def __init__(self, entries):
        self._entries = entries

    def combine(self, input_cache, ignore_mismatch):
        self._entries |= input_cache._entries
        return True

    def serialize(self):
        return _json.dumps(sorted(self._entries)).encode()


class IBuilderConfig(_card.Strict):
    builder_optimization_level = 3
    hardware_compatibility_level = _trt.HardwareCompatibilityLevel.NONE
    plugins_to_serialize = ()
    profiling_verbosity = _trt.ProfilingVerbosity.LAYER_NAMES_ONLY
    progress_monitor = None

    def __init__(self):
        self._flags, self._profiles = {_trt.BuilderFlag.TF32}, []
        self._workspace = self._cache = None

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def set_preview_feature(self, feature, enable):
        pass

    def set_memory_pool_limit(self, pool, pool_size):
        self._workspace = pool_size

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        try:
            return ITimingCache(set(_json.loads(serialized_timing_cache or "[]")))
        except ValueError:
            return None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return True

    def get_timing_cache(self):
        return self._cache


class Builder(_card.Strict):
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        strong = 1 << _trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED
        _card.current.check(flags == strong, "a network that is not strongly typed")
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        _card.current.built = network, config
        for message in _card.current.builder_warnings:
            self._logger.log(_trt.ILogger.Severity.WARNING, message)
        config.progress_monitor.phase_start("timing", None, 2)
        if not all(config.progress_monitor.step_complete("timing", step) for step in range(2)):
            return None
        config.progress_monitor.phase_finish("timing")
        if config._workspace is not None and config._workspace < 1024:
            return _trt._fail(self._logger, "Could not find any implementation: workspace")
        if config._cache:
            config._cache._entries |= {layer.name for layer in network._layers}
        portable = config.hardware_compatibility_level.name == "AMPERE_PLUS"
        embedded = bool(config.plugins_to_serialize)
        body = {
            "model": _base64.b64encode(network._model.SerializeToString()).decode(),
            "profiles": [p._shapes | p._values for p in config._profiles],
            "values": [tensor.name for tensor in network._inputs if tensor.is_shape_tensor],
            "plugins": [] if embedded else sorted(network._plugins),
            "host_code": _trt.BuilderFlag.VERSION_COMPATIBLE in config._flags,
            "detailed": config.profiling_verbosity.name == "DETAILED",
            "version": _trt._version(),
            "capability": None if portable else _gpu.driver().gpus[0].capability,
        }
        data, numbers = _json.dumps(body).encode(), map(int, _trt._version().split("."))
        return _struct.pack("<4s12xQ4B", b"ftrt", 28 + len(data), *numbers) + data
