"""Arrays on their way into and out of ONNX Runtime on the host."""

import ctypes
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opgraft.graph import external_data, nodes
from opgraft.ops.arrays import Array
from opgraft.runtime.ort_session import import_ort


def to_ort(array: Array) -> Any:
    """Hand over a type that ONNX Runtime's NumPy interface lacks. Some must be packed."""
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    if array.itemsize > 1 or array.dtype.isbuiltin == 1:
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
    if dtype.itemsize > 1:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
        return array
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    packed = onnx.TensorProto(data_type=value.element_type(), dims=array.shape, raw_data=data)
    return numpy_helper.to_array(packed).copy()


def _copied(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value if value.base is None else value.copy()
    return [_copied(item) for item in value] if type(value) is list else value


class Results:
    """Copies results out of the session's arena, all of which lives as long as any array in it.

    A model with no inner values is the exception. A copy would take longer than its run, and its
    arena holds little but results, so those that are a good part of it stay where they are.
    """

    _LEAST_SHARE = 4
    _LEAST_BYTES = 1 << 16

    def __init__(self, model: onnx.ModelProto, kernels: bool) -> None:
        calls = any(f.domain != nodes.DOMAIN or not kernels for f in model.functions)
        results, body = {value.name for value in model.graph.output}, list(nodes.all_nodes(model))
        self._only_results = not calls and (
            len(body) == 1 or all(results.issuperset(node.output) for node in body)
        )
        self._largest = self._LEAST_SHARE * self._LEAST_BYTES
        if self._only_results:
            weights = model.ByteSize() + sum(external_data.least_sizes(model).values())
            self._largest = max(self._largest, weights)

    def owned(self, results: list[Any]) -> list[Any]:
        for index, value in enumerate(results):
            size = getattr(value, "nbytes", 0) if self._only_results else 0
            if size * self._LEAST_SHARE < self._largest:
                results[index] = _copied(value)
            elif size > self._largest:
                self._largest = size
        return results
