"""Builds on TensorRT-RTX, and keeps the model that its parser was last given."""

from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort

import opgraft


def build_and_keep(model, **options):
    import tensorrt_rtx as trt

    class Parser(trt.OnnxParser):
        def parse(self, serialized, path):
            # Through a file, since another process may do the parsing.
            Path("parsed.onnx").write_bytes(serialized)
            return super().parse(serialized, path)

    with mock.patch.object(trt, "OnnxParser", Parser):
        manifest = opgraft.build(model, "m.engine", backend="rtx", **options)
    return manifest, onnx.load("parsed.onnx", load_external_data=False)


def _run(model, inputs):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    feed = {n: a.astype(onnx.helper.tensor_dtype_to_np_dtype(types[n])) for n, a in inputs.items()}
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_same_results(parsed, original, inputs, rtol=0, atol=0):
    assert [v.name for v in parsed.graph.output] == [v.name for v in original.graph.output]
    for actual, expected in zip(_run(parsed, inputs), _run(original, inputs), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol, atol)
