"""Values other than tensors of numbers: text, sequences, maps, and optionals that are None."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opgraft.errors import ArgumentError
from opgraft.graph.tensors import TensorSpec
from opgraft.ops import arrays
from opgraft.ops.arrays import Array


def _string(name: str, item: object) -> str:
    if not isinstance(item, str | bytes):
        raise ArgumentError(f"{name} must be text, got {type(item).__name__}; convert it yourself")
    try:
        return (item if isinstance(item, bytes) else item.encode()).decode()
    except UnicodeError:
        raise ArgumentError(
            f"{name} holds {item!a:.60}, which is not UTF-8; decode it yourself"
        ) from None


def as_text(name: str, value: object) -> Array:
    """Return an array of `str`. ONNX Runtime misreads bytes, and prints anything else."""
    given = np.asarray(value, object)
    return np.array([_string(name, item) for item in given.flat], object).reshape(given.shape)


def as_map(spec: TensorSpec, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(
            f"input {spec.name!r} is a {spec.type_text}; give a dict, not {type(value).__name__}"
        )

    def column(name: str, items: list[Any], dtype: np.dtype[Any]) -> Any:
        if dtype.kind == "O":
            return [_string(name, item) for item in items]
        return arrays.convert(name, arrays.as_array(name, items), dtype).tolist()

    keys = column(f"a key of {spec.name}", list(value), np.dtype(spec.key_dtype))
    return dict(zip(keys, column(spec.name, list(value.values()), spec.dtype), strict=True))


def as_items(spec: TensorSpec, value: object) -> list[Any]:
    """An array is a sequence along its first axis, which is how NumPy saves a list."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    raise ArgumentError(
        f"input {spec.name!r} is a {spec.type_text}; give a list, not {type(value).__name__}"
    )


def shape_of(value: object) -> tuple[int, ...]:
    """The shape of a sequence or a map is its length."""
    return (len(value),) if isinstance(value, list | dict) else tuple(getattr(value, "shape", ()))


def describe(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return f"{value.dtype} {value.shape}"
