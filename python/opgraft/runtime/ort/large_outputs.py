"""Makes ONNX Runtime write large outputs directly into memory that belongs to the caller."""

import collections
import contextlib
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import arrays
from opgraft.operators.base.arrays import Array
from opgraft.runtime.cuda import memory
from opgraft.runtime.cuda.memory import LARGE_BYTES, HostBlock, Pool

Feed = Mapping[str, Any]
# An integer input of at most this many values may well be a size.
_MAX_SIZES = 8


def _layout(feed: Feed) -> dict[str, object]:
    """Return what the outputs' shapes depend on, unless they depend on the data."""
    return {
        name: (a.shape, a.tobytes() if a.dtype.kind == "i" and a.size <= _MAX_SIZES else None)
        for name, a in feed.items()
    }


def _is_numbers(spec: TensorSpec) -> bool:
    return spec.is_plain and spec.dtype.isbuiltin == 1 and not spec.dtype.hasobject


def _copied(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value if value.base is None else value.copy()
    return [_copied(item) for item in value] if type(value) is list else value


class LargeOutputs:
    """Runs one session, from any threads, so that large outputs go into the caller's memory.

    An output in the session's arena would keep the whole arena alive, and a copy can take longer
    than the run. To bind an output to other memory, its shape must be predicted: it is the shape
    from the last run with such inputs, or else the declared one. ONNX Runtime refuses a wrong
    shape. The run is then repeated without binding, and that output is copied from then on.
    """

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        self._outputs = {spec.name: spec for spec in outputs}
        can_bind = all(map(_is_numbers, (*inputs, *outputs)))
        self._predictable = frozenset(self._outputs if can_bind else ())
        self._had_large = True  # false after a run with only small results, to keep those quick
        self._last: tuple[object, dict[str, Shape]] = None, {}
        self._pools = collections.defaultdict[str, Pool[HostBlock]](lambda: Pool(HostBlock))
        self._lock = threading.Lock()

    def run(self, session: Any, names: Sequence[str], feed: Feed, options: Any) -> list[Any]:
        predicted = self._predict(feed) if self._had_large and self._predictable else {}
        results: list[Any] | None = None
        if predicted:
            # If the cause is not a wrong shape, the plain run raises it too.
            with contextlib.suppress(Exception):
                results = self._run_bound(session, names, feed, options, predicted)
        if results is None:
            in_arena = session.run(names, feed, options)
            self._had_large = False
            results = list(map(self._owned, names, in_arena))
        if self._predictable and (predicted or self._had_large):
            shapes = {name: array.shape for name, array in zip(names, results, strict=True)}
            self._predictable -= {name for name in predicted if predicted[name] != shapes[name]}
            self._last = _layout(feed), shapes
        return results

    def _new(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Memory that the caller has dropped is used again: mapping it is slower than a copy."""
        with self._lock:
            return self._pools[name].take(math.prod(shape) * dtype.itemsize).lend(shape, dtype)

    def _owned(self, name: str, value: Any) -> Any:
        if type(value) is not np.ndarray or value.nbytes < LARGE_BYTES or value.dtype.hasobject:
            return _copied(value)
        self._had_large = True
        own = self._new(name, value.shape, value.dtype)
        memory.copy_on_host(own, value)
        return own

    def _predict(self, feed: Feed) -> dict[str, Shape]:
        """Return the likely shapes of the outputs that will be large."""
        layout, shapes = self._last
        return {
            name: shape
            for name, shape in (shapes if layout == _layout(feed) else self._declared(feed)).items()
            if name in self._predictable and self._outputs[name].nbytes(shape) >= LARGE_BYTES
        }

    def _declared(self, feed: Feed) -> dict[str, Shape]:
        sizes: dict[Any, int] = {}
        for spec in self._inputs:
            if spec.name in feed:
                sizes.update(zip(spec.shape or (), feed[spec.name].shape, strict=False))
        return {
            spec.name: tuple(d if isinstance(d, int) else sizes[d] for d in spec.shape)
            for spec in self._outputs.values()
            if spec.shape and all(isinstance(d, int) or (d and d in sizes) for d in spec.shape)
        }

    def _run_bound(
        self, session: Any, names: Sequence[str], feed: Feed, options: Any, shapes: dict[str, Shape]
    ) -> list[Any]:
        bound = {n: self._new(n, shape, self._outputs[n].dtype) for n, shape in shapes.items()}
        binding = session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name in names:
            if (own := bound.get(name)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, own.dtype, own.shape, arrays.address(own))
        session.run_with_iobinding(binding, options)
        # An output that is one of the inputs stays where it is, even if it was bound.
        return [
            bound[name]
            if name in bound and value.data_ptr() == arrays.address(bound[name])
            else self._owned(name, value.numpy())
            for name, value in zip(names, binding.get_outputs(), strict=True)
        ]
