"""The module's own results, from calls that leave it and the rest of the process unchanged."""

import collections
import contextlib
import copy
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

from opgraft.errors import ArgumentError, OpgraftError, listed
from opgraft.exporter.errors import quiet, summary
from opgraft.exporter.module.example import Example, to_numpy
from opgraft.exporter.module.interception import Handler, Intercept, sort_stably
from opgraft.operators.base.arrays import Array
from opgraft.verification.compare.comparison import TOLERANCES, Trial
from opgraft.verification.reports import Feed, Outputs

Call = Callable[[Sequence[Tensor]], Outputs]

_SYMBOLIC = "_symbolic"  # how the names of torch.onnx.ops.symbolic's calls begin
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Objects further from any layer than this belong to the program, not to the model.
_DEEPEST = 5
# torch's tracer keeps its state in globals.
_ONE_AT_A_TIME = threading.RLock()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)


def _is_plain(tensor: Tensor) -> bool:
    unusual = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not unusual


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, Tensor) and isinstance(new, Tensor) and _is_plain(old) and _is_plain(new):
        alike = (old.shape, old.dtype) == (new.shape, new.dtype)
        return alike and torch.equal(_bytes(old), _bytes(new))
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old.tobytes() == new.tobytes()
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, int | float | str):
        return type(old) is type(new) and old == new
    # Two objects of one kind, such as a helper made anew in each call, hold no state by that alone.
    return type(old) is type(new)


def _is_users_object(value: Any) -> bool:
    package = (type(value).__module__ or "").partition(".")[0]
    theirs = package not in sys.stdlib_module_names or isinstance(value, types.SimpleNamespace)
    return theirs and not isinstance(value, type) and hasattr(value, "__dict__")


def _entries(collection: Any) -> dict[Any, Any]:
    return dict(collection) if isinstance(collection, dict) else dict(enumerate(collection))


def _inside(owner: str, key: Any) -> str:
    return owner if str(key) in _REGISTRIES else f"{owner}.{key}".lstrip(".")


class Snapshot:
    """A module's weights, buffers and attributes, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._collections: list[tuple[str, Any, dict[Any, Any]]] = []
        self._tensors: list[tuple[str, Tensor, Tensor, Tensor]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._seen: set[int] = set()
        self._visit("", module, 0)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or (depth > _DEEPEST and not isinstance(value, nn.Module)):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if _is_plain(value):
                # The view keeps the memory that `tensor.data = ...` would let go of.
                view = value.detach()
                self._tensors.append((name, value, view, view.to("cpu", copy=True)))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append((name, value, value.copy()))
        elif isinstance(value, dict | list | set | tuple | collections.deque):
            entries = _entries(value)
            if not isinstance(value, tuple):
                self._collections.append((name, value, entries))
            for key, entry in entries.items():
                if not isinstance(entry, int | float | str | None):
                    self._visit(_inside(name, key), entry, depth + 1)
        elif isinstance(value, torch.jit.ScriptModule):
            # Its tensors live in C++, where its Python attributes do not lead.
            for key, tensor in (*value.named_parameters(), *value.named_buffers()):
                self._visit(_inside(name, key), tensor, 0)
        elif _is_users_object(value):
            self._visit(name, vars(value), 0 if isinstance(value, nn.Module) else depth)

    def accept_attributes(self) -> None:
        self._collections = [(name, kept, _entries(kept)) for name, kept, _ in self._collections]

    def changes(self) -> list[str]:
        """Name what has another value now."""
        found = [name for name, tensor, _, old in self._tensors if not _same(old, tensor)]
        found += [name for name, array, old in self._arrays if not _same(old, array)]
        for name, collection, old in self._collections:
            new = _entries(collection)
            keys = (key for key in old | new if not _same(old.get(key), new.get(key)))
            found += [_inside(name, key) if isinstance(collection, dict) else name for key in keys]
        return list(dict.fromkeys(found))

    def restore(self) -> None:
        for _, collection, old in self._collections:
            new = _entries(collection)
            if old.keys() == new.keys() and all(old[key] is new[key] for key in old):
                continue
            if isinstance(collection, dict):
                for key in new.keys() - old.keys():
                    del collection[key]
                for key, value in old.items():
                    collection[key] = value
            else:
                collection.clear()
                refill = collection.update if isinstance(collection, set) else collection.extend
                refill(old.values())
        for _, tensor, view, values in self._tensors:
            if not _same(values, tensor):
                with torch.inference_mode(view.is_inference()):
                    tensor.data = view.copy_(values)
        for _, array, old in self._arrays:
            if not _same(old, array):
                array[...] = old


def _same_random_numbers(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng(devices=sorted({t.get_device() for t in tensors if t.is_cuda}))


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        fast = torch.backends.mha.get_fastpath_enabled()
        # The fused attention layers have no ONNX form, and they alone zero padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)


@contextlib.contextmanager
def evaluating(example: Example) -> Iterator[Snapshot]:
    """Put the module in eval mode, and then back as it was. Yields its state in eval mode."""
    module = example.module
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for layer in module.modules():
            if hasattr(layer, "training"):  # a frozen script has no mode
                stack.callback(setattr, layer, "training", layer.training)
        # A lazy layer has no weights to keep until its first call.
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            with contextlib.suppress(Exception):  # the next call reports what is wrong
                module.eval()
                example.call(example.tensors)
        stack.callback((state := Snapshot(module)).restore)
        # The module of an exported program has its mode built in, and says so in this way.
        with contextlib.suppress(NotImplementedError):
            module.eval()
        # A layer may do more than set its flag, as LoRA does when it merges its weights.
        if any(name.rpartition(".")[2] != "training" for name in state.changes()):
            state = Snapshot(module)
        state.accept_attributes()
        yield state


def _call_later(example: Example, call: Call, feed: Feed) -> Outputs:
    with exclusive(), evaluating(example), _same_random_numbers(example.tensors), quiet():
        return call(example.tensors_from(feed))


def _is_rounding(value: Array, other: Array, share: float) -> bool:
    """Say whether `other` is off by no more than that share of the largest element of `value`."""
    value, other = value.astype(np.float64), other.astype(np.float64)
    allowed = share * np.abs(value[np.isfinite(value)]).max(initial=0)
    return value.shape == other.shape and np.allclose(value, other, 0, allowed, equal_nan=True)


def _exact_results(example: Example, feed: Feed, rounded: Outputs) -> dict[str, Array]:
    """Compute the float32 outputs of `rounded` again, on a copy of the module in float64.

    An output is left out if the module cannot run in float64, or computes something else there.
    """

    def in_float64(tensors: Sequence[Tensor]) -> Outputs:
        twin = copy.copy(example)
        twin.module = copy.deepcopy(example.module).double()
        return twin.call([t.double() if t.dtype == torch.float32 else t for t in tensors])

    try:
        found = _call_later(example, in_float64, feed)
    except Exception:
        return {}
    floats = (name for name in rounded if name in found and rounded[name].dtype == np.float32)
    close = (n for n in floats if _is_rounding(rounded[n], found[n], TOLERANCES["fp32"]))
    return {name: found[name].astype(np.float32) for name in close}


def _nearly_equal(first: Outputs, second: Outputs) -> bool:
    """Say whether two results differ by no more than another order of operations would."""
    return first.keys() == second.keys() and all(
        _is_rounding(first[name], second[name], 1e-5) for name in first
    )


class Reference:
    """Calls the module, always from the same state. `notes` are for the user."""

    def __init__(
        self, example: Example, state: Snapshot, symbolic: Handler, is_plain: bool
    ) -> None:
        """`symbolic` computes the results of `torch.onnx.ops.symbolic`.

        `is_plain`: the module has no state and no branch for ONNX, so one run is enough.
        """
        self._example, self._state = example, state
        self._call: Call = example.call
        self.notes: list[str] = []
        self._inferred: dict[nn.Module, dict[str, Any]] = {}
        self.example = self._first_trial(is_plain)
        if not self.example.expected:
            raise ArgumentError(
                "the module returns no tensors; return a tensor, or a tuple or dict of them"
            )
        self.example_calls = [] if is_plain else self._look_for_state()
        # torchvision's batched_nms sorts too, once there are many boxes.
        for handler, names in ((sort_stably, ("sort", "argsort", "nms")), (symbolic, _SYMBOLIC)):
            if any(step.startswith(names) for step in self.example_calls):
                self._call = Intercept(handler)(self._call)
                self.example = self.trial("example", example.tensors)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            for layer, attributes in self._inferred.items():
                vars(layer).update(attributes)
            with _same_random_numbers(self._example.tensors):
                yield
        finally:
            self._state.restore()

    def trial(self, label: str, tensors: Sequence[Tensor]) -> Trial:
        # The first call has already shown the module's warnings.
        with self.restoring(), quiet():
            return self._run(label, tensors)

    def first_that_runs(self, label: str, candidates: Iterable[Sequence[Tensor]]) -> Trial | None:
        """Made-up inputs that the module itself refuses are no test of the export."""
        for tensors in candidates:
            with contextlib.suppress(Exception):
                return self.trial(label, tensors)
        return None

    def _run(self, label: str, tensors: Sequence[Tensor]) -> Trial:
        feed = dict(zip(self._example.names, map(to_numpy, tensors), strict=True))
        outputs = self._call(tensors)
        exact = partial(_exact_results, self._example, feed, outputs)
        return Trial(label, feed, outputs, exact=exact)

    def steps(self, tensors: Sequence[Tensor]) -> list[str] | None:
        """List the torch functions that the module calls, if it runs."""
        with contextlib.suppress(Exception), self.restoring(), quiet(), Intercept() as steps:
            self._call(tensors)
            return list(steps.names)
        return None

    def detached(self) -> Callable[[Feed], Outputs]:
        """Return a function that runs the module later, and holds no copy of it meanwhile."""
        return partial(_call_later, self._example, self._call)

    def _first_trial(self, is_plain: bool) -> Trial:
        """Follow the branch that the module takes for ONNX, where that gives other results."""
        tensors, for_onnx, other = self._example.tensors, None, copy.copy(self)
        other._call = set_onnx_exporting_flag(self._call)
        with contextlib.suppress(Exception):
            for_onnx = None if is_plain else other.trial("example", tensors)
        try:
            with self.restoring():
                ordinary = self._run("example", tensors)
        except Exception as error:
            if for_onnx:
                self._call = other._call
                return for_onnx
            if isinstance(error, OpgraftError):
                raise
            raise ArgumentError(
                f"the module fails on the example inputs{summary(error)}; correct them"
            ) from error
        if (
            not for_onnx
            or _nearly_equal(for_onnx.expected, ordinary.expected)
            # Results that differ between any two calls say nothing about that branch.
            or not _nearly_equal(self.trial("example", tensors).expected, ordinary.expected)
            # torch.onnx.ops.symbolic describes a node, and returns zeros in place of its result.
            or any(step.startswith(_SYMBOLIC) for step in other.steps(tensors) or ())
        ):
            return ordinary
        self._call = other._call
        self.notes.append(
            "the module returns other results while torch.onnx.is_in_onnx_export() is true; the "
            "file computes those, and not those of an ordinary call"
        )
        return for_onnx

    def _look_for_state(self) -> list[str]:
        tensors = self._example.tensors
        with self.restoring(), quiet():
            with Intercept() as steps:
                self._call(tensors)
            changed = self._state.changes()
            # torchvision's MultiScaleRoIAlign infers these in its first call, and then keeps them.
            self._inferred = {
                layer: {"scales": layer.scales, "map_levels": layer.map_levels}
                for layer in self._example.module.modules()
                if vars(layer).keys() >= {"scales", "map_levels"}
            }
        if changed and self._affects_results(changed):
            self.notes.append(
                f"forward changes the module's state ({listed(changed)}), which a file cannot do: "
                "every run of it is like the module's first call. To keep state, pass it in as "
                "an input and return its new value"
            )
        return list(steps.names)

    def _affects_results(self, changed: Sequence[str]) -> bool:
        """Whether the changes affect later results, which a cache or a log does not."""
        module, tensors = self._example.module, self._example.tensors
        if {name for name, _ in module.named_parameters()} & set(changed):
            return True
        other = [t * 0.5 + 0.25 if t.is_floating_point() else t.flip(-1) for t in tensors]
        for first, second in ((tensors, tensors), (tensors, other), (other, tensors)):
            with contextlib.suppress(Exception):
                fresh = self.trial("example", second).expected
                with self.restoring(), quiet():
                    with _same_random_numbers(tensors):
                        self._call(first)
                    after_one = Snapshot(module) if first is second else None
                    later = self._call(second)
                    if not _nearly_equal(fresh, later) or (after_one and after_one.changes()):
                        return True
        return False
