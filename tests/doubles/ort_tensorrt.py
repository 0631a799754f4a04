"""ONNX Runtime's TensorRT provider: the CUDA one's double, and how this one differs."""

import sys

import onnx
import onnxruntime as ort

import opgraft
from tests.doubles import ort_cuda
from tests.doubles.layers import binary_masks_as_float16

PROVIDER = "TensorrtExecutionProvider"


def install(machine, monkeypatch, folder):
    """Put the provider in place, with a TensorRT that only pip's package can find."""
    listed = []

    class InferenceSession(ort_cuda.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            if len(providers) == 1 and providers[0][0] != PROVIDER:
                self._ranks = None
                return super().__init__(model, options, providers, **keywords)
            if "tensorrt_libs" not in sys.modules:
                providers = providers[1:]
            listed.append("trt_extra_plugin_lib_paths" in providers[0][1])
            proto = onnx.load_from_string(model)
            declared = (*proto.graph.value_info, *proto.graph.output)
            typed = {value.name for value in declared if value.type.tensor_type.elem_type}
            for node in list(proto.graph.node):
                if node.domain == "trt.plugins":
                    if not listed[0]:
                        raise RuntimeError(f"trt.plugins:{node.op_type}(-1) is not a registered op")
                    if not typed.issuperset(node.output):
                        raise RuntimeError(f"type inference failed for {node.name}")
                    node.domain = "opgraft"
            binary_masks_as_float16(proto)
            proto.opset_import.add(domain="opgraft", version=1)
            options.register_custom_ops_library(opgraft.ort_library())
            self._ranks = {v.name: len(v.type.tensor_type.shape.dim) for v in proto.graph.input}
            super().__init__(proto.SerializeToString(), options, providers, **keywords)

        def run(self, names, feed, options=None):
            if self._ranks and any(array.ndim != self._ranks[name] for name, array in feed.items()):
                raise RuntimeError("the engine's input has another rank")
            return super().run(names, feed, options)

    machine.install_cuda_provider()
    providers = [PROVIDER, *ort.get_available_providers()]
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(ort, "InferenceSession", InferenceSession)
    (folder / "tensorrt_libs.py").touch()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "tensorrt_libs", None)  # so that it is removed afterwards
    del sys.modules["tensorrt_libs"]
