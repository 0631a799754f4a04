"""Reads numbers and flags as people pass them."""

import math
import numbers
from typing import Any

import numpy as np

from opgraft.errors import ArgumentError

# Tuples, because the torch.compile of PyTorch 2.9 cannot trace `A | B`.
_NUMPY_VALUES = (np.generic, np.ndarray)
SEQUENCES = (list, tuple)


def scalar(value: Any) -> object:
    """Unwrap NumPy scalars, and arrays and tensors of rank 0 that need no gradient."""
    if isinstance(value, _NUMPY_VALUES) and value.ndim == 0:
        return value.item()
    # While PyTorch traces a program, it gives every size as a tensor or as a symbol.
    if getattr(value, "requires_grad", None) is False and value.ndim == 0:
        return value.item()
    return int(value) if type(value).__name__ == "SymInt" else value


def real_number(name: str, value: object) -> float:
    if type(value) is float:
        return value
    number = scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise ArgumentError(f"{name} must be a number, got {value!r}")
    try:
        return float(number)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float") from None


def whole_number(name: str, value: object) -> int:
    """Return an int. A float passes if it is whole to within rounding, as `0.3 / 0.1` is."""
    number = value if type(value) is int else scalar(value)
    if isinstance(number, float) and math.isfinite(number):
        precision = np.finfo(value.dtype if isinstance(value, np.floating) else float).eps
        # The cap keeps a real fraction of a large low-precision number from passing.
        if abs(number - round(number)) <= min(64 * float(precision) * abs(number), 0.02):
            number = round(number)
    if isinstance(number, bool) or not isinstance(number, int):
        raise ArgumentError(f"{name} must be a whole number, got {value!r}")
    if not -(2**63) <= number < 2**63:
        raise ArgumentError(f"{name} must fit in 64 bits; use a smaller number")
    return number


def size_pair(name: str, value: Any) -> tuple[int, int]:
    """Read an int or (height, width)."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    sides = value if isinstance(value, SEQUENCES) else (value, value)
    if len(sides) != 2:
        raise ArgumentError(f"{name} must be an int or (height, width), got {value!r}")
    return whole_number(name, sides[0]), whole_number(name, sides[1])


def flag(name: str, value: object) -> bool:
    given = scalar(value)
    if not isinstance(given, int) or given not in (0, 1):
        raise ArgumentError(f"{name} must be True or False, got {value!r}")
    return bool(given)
