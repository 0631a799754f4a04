"""Runs any operator's CPU kernels on NumPy arrays."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.operators.base import arrays
from opgraft.operators.base.arrays import DTYPE_CODES, Array, address
from opgraft.operators.base.record import Description, InputRule
from opgraft.support.numbers import whole_number

MAX_THREADS = 1024

_limit: int | None = None


def thread_count(name: str, value: object) -> int:
    count = whole_number(name, value)
    if not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"{name} must be from 1 to {MAX_THREADS}, got {count}")
    return count


def set_num_threads(threads: int | None) -> None:
    """Set the most `threads` that the NumPy functions may use.

    `None` goes back to the environment's OPGRAFT_NUM_THREADS, or else to no limit. They never use
    more cores than the process may run on.
    """
    global _limit
    _limit = None if threads is None else thread_count("threads", threads)


def limit() -> int:
    """Return the cap, or 0 for none."""
    global _limit
    if _limit is None:
        text = os.environ.get("OPGRAFT_NUM_THREADS", "").strip()
        value = int(text) if text.isdecimal() else text
        _limit = thread_count("OPGRAFT_NUM_THREADS", value) if text else 0
    return _limit


Layout = tuple[int, Sequence[int], int]  # type, shape and address
Planned = Sequence[tuple[int, Sequence[int]]]  # each output's type and shape

_HUGE_PAGES_FROM_BYTES = 4 << 20
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_NAMES = {dtype: dtype.name for dtype in DTYPE_CODES}  # NumPy works a name out on every read


def layouts(inputs: Iterable[Array]) -> list[Layout]:
    return [(DTYPE_CODES[array.dtype], array.shape, address(array)) for array in inputs]


def typed_array(rule: InputRule, value: object) -> Array:
    """Return an array for an input that is never converted, since the result takes its type."""
    array = arrays.as_array(rule.name, value)
    if _NAMES.get(array.dtype) not in rule.types:
        raise ArgumentError(
            f"{rule.name} must be {' or '.join(rule.types)}, got {array.dtype}; cast it first"
        )
    return array


def _is_readable(rule: InputRule, array: Array) -> bool:
    if _NAMES.get(array.dtype) not in rule.types or not (flags := array.flags).aligned:
        return False
    if rule.may_be_channels_last and array.ndim == 4 and not flags.c_contiguous:
        flags = array.transpose(0, 2, 3, 1).flags
    return flags.c_contiguous


def _kernel_type(rule: InputRule, array: Array) -> np.dtype[Any]:
    """Numbers of a type that the kernels do not read are converted to the last that they do."""
    if _NAMES.get(array.dtype) in rule.types:
        return array.dtype
    if not arrays.is_real(array.dtype) or (array.dtype == bool and rule.types == ("float32",)):
        raise ArgumentError(
            f"{rule.name} must be {' or '.join(rule.types)} or other numbers, got {array.dtype}"
        )
    return np.dtype(rule.types[-1])


def readable(rule: InputRule, array: Array) -> Array:
    """Return the array in a type and a layout that the kernels read."""
    if _is_readable(rule, array):
        return array
    dtype = _kernel_type(rule, array)
    if rule.types != ("float32",):
        return arrays.dense(arrays.convert(rule.name, array, dtype))
    # A box too large for float32 becomes infinite, and is then treated as any such box is.
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def _zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    array = np.zeros(shape, dtype)
    # Older versions of NumPy ask for huge pages in `empty` alone.
    if array.nbytes >= _HUGE_PAGES_FROM_BYTES:
        _native.prefer_huge_pages(address(array), array.nbytes)
    return array


def new_outputs(description: Description, planned: Planned, zeroed: bool = False) -> list[Array]:
    """With `zeroed` they hold zeros, which take no time or memory until they are written."""
    try:
        return [(_zeros if zeroed else np.empty)(shape, _DTYPES[code]) for code, shape in planned]
    except MemoryError:
        raise ArgumentError(
            f"the outputs, of shape {tuple(planned[0][1])}, do not fit in memory; "
            f"{description.memory_remedy or 'use smaller inputs'}"
        ) from None


def checked_outputs(out: Sequence[Any], planned: Planned) -> list[Array]:
    names = ["out"] if len(out) == 1 else [f"out[{i}]" for i in range(len(out))]
    for name, array, (code, shape) in zip(names, out, planned, strict=True):
        arrays.check_out(name, array, tuple(shape), _DTYPES[code])
    for i, j in itertools.combinations(range(len(out)), 2):
        if np.shares_memory(out[i], out[j]):
            raise ArgumentError(f"{names[i]} and {names[j]} overlap; pass separate arrays")
    return list(out)


def _buffer_for(output: Array, inputs: Sequence[Array]) -> Array:
    """Return the output if a kernel can write straight into it, or else an array to copy from."""
    is_direct = output.flags.carray and not arrays.overlaps(output, inputs)
    return output if is_direct else np.empty(output.shape, output.dtype)


def run(
    description: Description,
    node: _native.Node,
    inputs: Sequence[Array],
    out: Sequence[Any] | None = None,
    *,
    check: bool = False,
    in_place: bool = False,
    mostly_zeros: bool = False,
) -> list[Array]:
    """Run the kernels on new outputs, or on `out`. With `in_place` that may be an input itself."""
    rules = description.inputs
    if not all(map(_is_readable, rules, inputs)):
        # Shapes first, so that a refusal costs no copy.
        pairs = zip(map(_kernel_type, rules, inputs), inputs, strict=True)
        node.plan([(DTYPE_CODES[dtype], array.shape, 0) for dtype, array in pairs], out is None)
        inputs = list(map(readable, rules, inputs))
    given = layouts(inputs)
    planned, workspace = node.plan(given, out is None)
    zeroed = mostly_zeros and out is None
    if out is None:
        outputs = buffers = new_outputs(description, planned, zeroed)
    else:
        outputs = checked_outputs(out, planned)
        buffers = [_buffer_for(output, () if in_place else inputs) for output in outputs]
    scratch = np.empty(workspace, np.uint8) if workspace else None
    place = 0 if scratch is None else address(scratch)
    addresses = list(map(address, buffers))
    channels_last = [i for i, array in enumerate(inputs) if not array.flags.c_contiguous]
    node.run(given, addresses, place, check, limit(), None, channels_last, zeroed)
    for output, buffer in zip(outputs, buffers, strict=True):
        if buffer is not output:
            output[...] = buffer
    return outputs


def call(
    description: Description, inputs: Sequence[object], attributes: Mapping[str, Any]
) -> list[Array]:
    """Check the attributes, and run the operator on anything that NumPy takes for arrays."""
    given = list(map(arrays.as_array, description.input_names, description.completed(inputs)))
    return run(description, description.node(attributes), given)
