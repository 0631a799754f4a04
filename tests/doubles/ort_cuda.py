"""ONNX Runtime's CUDA provider: a real CPU session that reads and writes the imaginary card."""

import math
import types
import weakref

import onnxruntime as ort
from onnx import helper

from tests.doubles import card as _card

_RealSession = ort.InferenceSession


class _Value:
    def __init__(self, code, shape, address=None):
        self._card, self._dtype = _card.current, helper.tensor_dtype_to_np_dtype(code)
        self._shape, self._size = tuple(shape), math.prod(shape) * self._dtype.itemsize
        self._address = address or self._card.allocate(self._size + 1)
        if not address:
            weakref.finalize(self, self._card.blocks.pop, self._address)

    def shape(self):
        return list(self._shape)

    def data_ptr(self):
        return self._address

    def view(self):
        return self._card.memory(self._address, self._size).view(self._dtype).reshape(self._shape)


class IOBinding:
    def __init__(self):
        self._inputs, self._outputs = {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        _card.current.check(buffer_ptr, "an unset address")
        self._inputs[name] = _Value(element_type, shape, buffer_ptr)

    def bind_output(
        self, name, device_type, device_id, element_type=None, shape=None, buffer_ptr=None
    ):
        self._outputs[name] = buffer_ptr and _Value(element_type, shape, buffer_ptr)

    def get_outputs(self):
        return list(self._outputs.values())


class InferenceSession(_RealSession):
    def __init__(self, model, options, providers, **keywords):
        super().__init__(model, options, ["CPUExecutionProvider"], **keywords)
        self._asked, self._graphs = dict(providers), {}
        _card.current.sessions.append((model, self._asked))
        self._captures = (
            self._asked.get("CUDAExecutionProvider", {}).get("enable_cuda_graph") == "1"
        )

    def get_providers(self):
        return list(self._asked)

    def get_input_memory_infos(self):
        """As the real one does for the shape of a Reshape."""
        names = ("Cpu" if value.name == "shape" else "Cuda" for value in self.get_inputs())
        return [types.SimpleNamespace(name=name) for name in names]

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, iobinding, run_options=None):
        if self._captures and (graph := run_options.get_run_config_entry("gpu_graph_id")) != "-1":
            # A replay uses the capture's addresses, whatever is bound now.
            _card.current.counts["replays" if graph in self._graphs else "captures"] += 1
            iobinding = self._graphs.setdefault(graph, iobinding)
        feed = {name: value.view() for name, value in iobinding._inputs.items()}
        names = list(iobinding._outputs)
        for name, result in zip(names, self.run(names, feed), strict=True):
            code = helper.np_dtype_to_tensor_dtype(result.dtype)
            value = iobinding._outputs[name] = iobinding._outputs[name] or _Value(
                code, result.shape
            )
            if value.shape() != list(result.shape):
                raise RuntimeError("OrtValue shape verification failed")
            value.view()[...] = result
