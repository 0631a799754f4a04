"""Turns arrays as people have them into what kernels take, without changing a value."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from opgraft.errors import ArgumentError

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# The types of ONNX that NumPy itself lacks, as far as ml_dtypes has them.
_NARROW_FLOATS, _NARROW_INTEGERS = (
    frozenset(
        np.dtype(getattr(ml_dtypes, name)) for name in ml_dtypes.__all__ if name.startswith(start)
    )
    for start in (("bfloat", "float"), ("int", "uint"))
)
NARROW_TYPES = _NARROW_FLOATS | _NARROW_INTEGERS

# The core numbers its types as ONNX does.
TYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "bfloat16": 16,
}
DTYPE_CODES = {np.dtype(name): code for name, code in TYPE_CODES.items()}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype in _NARROW_FLOATS


def is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" or dtype in NARROW_TYPES


def widened(array: Array) -> Array:
    """Return the same values in one of NumPy's own types."""
    if array.dtype not in NARROW_TYPES:
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.int8)


def as_array(name: str, value: object) -> Array:
    """Return an array in this machine's byte order."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be an array of numbers: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def dense(array: Array) -> Array:
    """Return the array in C order and aligned, copied only if it is not."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def address(array: Array) -> int:
    return array.ctypes.data


def _changed(source: Array, result: Array) -> Array:
    """Mark the values that a cast changed, other than by rounding one float to another."""
    if is_float(source.dtype) and is_float(result.dtype):
        return np.asarray(~np.isfinite(result) & np.isfinite(source))
    if not is_float(source.dtype) and not is_float(result.dtype):
        return np.asarray(source != result)
    # Where long double is no wider than double, NumPy's own comparison would be no better.
    wide = max(source.itemsize, result.itemsize) == 8
    common = np.longdouble if wide else np.float64
    return np.asarray(source.astype(common) != result.astype(common))


def convert(name: str, array: Array, dtype: DTypeLike) -> Array:
    """Convert an array if no value changes. Floats may be rounded to another float type."""
    dtype = np.dtype(dtype)
    if array.dtype == dtype:
        return array
    if not (is_real(array.dtype) and is_real(dtype)):
        raise ArgumentError(f"{name} must be {dtype}, got {array.dtype}; convert it yourself")
    source = widened(array)
    with np.errstate(all="ignore"):
        result = source.astype(dtype, order="C")
        if source.dtype == bool:
            return result
        changed = _changed(source, widened(result))
    if changed.any():
        at = np.unravel_index(changed.argmax(), changed.shape)
        place = f"[{', '.join(map(str, at))}]" if at else ""
        raise ArgumentError(
            f"{name}{place} is {source[at]}, which {dtype} cannot hold; "
            f"correct it, or round or cast {name} yourself"
        )
    return result


def check_out(name: str, out: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    expected = f"{name} must be a writable {dtype} array of shape {shape}"
    if not isinstance(out, np.ndarray):
        raise ArgumentError(f"{expected}, got {type(out).__name__}")
    if out.shape != shape or out.dtype != dtype:
        raise ArgumentError(f"{expected}, got {out.dtype} of shape {out.shape}")
    if not out.flags.writeable:
        raise ArgumentError(f"{expected}, got a read-only one")
    return out


def overlaps(array: Array, others: Sequence[Array]) -> bool:
    return any(np.may_share_memory(array, other) for other in others)


def type_name(argument: str, dtype: Any, allowed: Sequence[str]) -> str:
    try:
        name: str = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in allowed:
        raise ArgumentError(f"{argument} must be {' or '.join(allowed)}, got {name}")
    return name
