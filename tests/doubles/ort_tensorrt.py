"""ONNX Runtime's TensorRT provider: the CUDA one's double, with the three habits it has besides."""

import sys

import onnx
import onnxruntime as ort

import opgraft
from opgraft.runtime.ort import session
from tests.doubles import ort_cuda

PROVIDER = "TensorrtExecutionProvider"


def install(machine, monkeypatch, folder):
    """Put the provider in place, with a TensorRT that only pip's package can find."""
    listed = []

    class InferenceSession(ort_cuda.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            if "tensorrt_libs" not in sys.modules:
                providers = providers[1:]
            listed.append("trt_extra_plugin_lib_paths" in providers[0][1])
            proto = onnx.load_from_string(model)
            for node in proto.graph.node:
                if node.domain == "trt.plugins":
                    if not listed[0]:
                        raise RuntimeError(f"trt.plugins:{node.op_type}(-1) is not a registered op")
                    node.domain = "opgraft"
            proto.opset_import.add(domain="opgraft", version=1)
            options.register_custom_ops_library(opgraft.ort_library())
            self._ranks = {v.name: len(v.type.tensor_type.shape.dim) for v in proto.graph.input}
            super().__init__(proto.SerializeToString(), options, providers, **keywords)

        def run(self, names, feed, options=None):
            if any(array.ndim != self._ranks[name] for name, array in feed.items()):
                raise RuntimeError("the engine's input has another rank")
            return super().run(names, feed, options)

    machine.install_cuda_provider()
    providers = [PROVIDER, *ort.get_available_providers()]
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(ort, "InferenceSession", InferenceSession)
    monkeypatch.setattr(session, "tensorrt_library", lambda major, autoload: "plugins.so")
    (folder / "tensorrt_libs.py").touch()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "tensorrt_libs", None)  # so that it is removed afterwards
    del sys.modules["tensorrt_libs"]
