"""Runs any operator's CPU kernels on NumPy arrays."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.operators.base import arrays
from opgraft.operators.base.arrays import DTYPE_CODES, Array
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

_HUGE_PAGES_FROM_BYTES = 4 << 20
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_NAMES = {dtype: dtype.name for dtype in DTYPE_CODES}  # NumPy works a name out on every read


def typed_array(rule: InputRule, value: object) -> Array:
    """Return an array that the kernels can read. It must have one of the input's types."""
    array = arrays.as_array(rule.name, value)
    if _NAMES.get(array.dtype) not in rule.types:
        raise ArgumentError(
            f"{rule.name} must be {' or '.join(rule.types)}, got {array.dtype}; cast it first"
        )
    in_place = rule.may_be_channels_last and arrays.channels_last(array)
    return array if in_place else arrays.dense(array)


def layouts(inputs: Iterable[Array]) -> list[Layout]:
    return [(DTYPE_CODES[array.dtype], array.shape, arrays.address(array)) for array in inputs]


def _zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    array = np.zeros(shape, dtype)
    # Older versions of NumPy ask for huge pages in `empty` alone.
    if array.nbytes >= _HUGE_PAGES_FROM_BYTES:
        _native.prefer_huge_pages(arrays.address(array), array.nbytes)
    return array


def plan(
    description: Description,
    node: _native.Node,
    given: Sequence[Layout],
    out: Sequence[Any] | None,
    *,
    zeroed: bool = False,
) -> tuple[list[Array], int]:
    """Check the inputs. Return new outputs or the checked `out`, and the workspace's size.

    With `zeroed`, new outputs hold zeros, which take no time or memory until they are written.
    """
    planned, workspace = node.plan(given, out is None)
    wanted = [(tuple(shape), _DTYPES[code]) for code, shape in planned]
    if out is None:
        try:
            return [(_zeros if zeroed else np.empty)(*layout) for layout in wanted], workspace
        except MemoryError:
            raise ArgumentError(
                f"the outputs, of shape {wanted[0][0]}, do not fit in memory; "
                f"{description.memory_remedy or 'use smaller inputs'}"
            ) from None
    names = ["out"] if len(wanted) == 1 else [f"out[{i}]" for i in range(len(wanted))]
    checked = [arrays.check_out(n, a, *w) for n, a, w in zip(names, out, wanted, strict=True)]
    for i, array in enumerate(checked):
        for j in range(i):
            if np.shares_memory(checked[j], array):
                raise ArgumentError(f"{names[j]} and {names[i]} overlap; pass separate arrays")
    return checked, workspace


def run(
    node: _native.Node,
    given: Sequence[Layout],
    outputs: Sequence[Array],
    workspace: int,
    *,
    avoiding: Sequence[Array] | None = None,
    check: bool = False,
    channels_last: Sequence[int] = (),
    zeroed: bool = False,
) -> None:
    """Fill `outputs`. For the caller's own, `avoiding` lists the inputs that they may overlap.

    `channels_last` lists the inputs that are. `zeroed` says that the outputs are `plan`'s zeros.
    """
    buffers = outputs if avoiding is None else [arrays.workspace_for(o, *avoiding) for o in outputs]
    scratch = np.empty(workspace, np.uint8) if workspace else None
    addresses = [arrays.address(buffer) for buffer in buffers]
    node.run(
        given,
        addresses,
        0 if scratch is None else arrays.address(scratch),
        check,
        limit(),
        None,
        channels_last,
        zeroed,
    )
    for output, buffer in zip(outputs, buffers, strict=True):
        if buffer is not output:
            output[...] = buffer


def call(
    description: Description, inputs: Sequence[object], attributes: Mapping[str, Any]
) -> list[Array]:
    """All of the above, for an operator that converts none of its inputs."""
    node = description.node(attributes)
    ready = list(map(typed_array, description.inputs, description.completed(inputs)))
    given = layouts(ready)
    outputs, workspace = plan(description, node, given, None)
    last = [i for i, array in enumerate(ready) if not array.flags.c_contiguous]
    run(node, given, outputs, workspace, channels_last=last)
    return outputs
