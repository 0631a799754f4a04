"""The module's own results, with which the file is compared."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag
from torch.overrides import TorchFunctionMode

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.exporter import errors
from opgraft.exporter.module.example import Example
from opgraft.exporter.module.isolation import Snapshot, as_when_exported, quiet, same_random_numbers
from opgraft.operators.base.arrays import Array
from opgraft.verification.compare.tolerances import TOLERANCES
from opgraft.verification.judge import Trial
from opgraft.verification.reports import Outputs

Call = Callable[[Sequence[Tensor]], Outputs]

_MOST_NAMED = 4
_SYMBOLIC = "_symbolic"  # how the names of torch.onnx.ops.symbolic's calls begin


class Mode(TorchFunctionMode):
    """Intercepts the torch functions that this thread calls. Subclasses override `call`."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.call(func, *args, **(kwargs or {}))

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def around(self, call: Call) -> Call:
        def intercepted(tensors: Sequence[Tensor]) -> Outputs:
            with self:
                return call(tensors)

        return intercepted


def function_name(function: Any) -> str:
    name = str(getattr(function, "__name__", ""))
    return f"{function.__self__.__name__}.{name}" if name in ("__get__", "__set__") else name


class CallRecorder(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.names.append(function_name(function))
        return function(*args, **kwargs)


class _StableSorting(Mode):
    """PyTorch may put equal values in any order. This chooses the order that ONNX defines."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if function in (torch.sort, torch.argsort, Tensor.sort, Tensor.argsort):
            kwargs |= dict(zip(("dim", "descending"), args[1:], strict=False), stable=True)
            args = args[:1]
        return function(*args, **kwargs)


def differs_by_rounding(value: Array, other: Array, share: float) -> bool:
    """Say whether `other` is off by no more than that share of the largest element of `value`."""
    value, other = value.astype(np.float64), other.astype(np.float64)
    allowed = share * np.abs(value[np.isfinite(value)]).max(initial=0)
    return value.shape == other.shape and np.allclose(value, other, 0, allowed, equal_nan=True)


def exact_results(
    example: Example, feed: Mapping[str, Array], rounded: Mapping[str, Array]
) -> dict[str, Array]:
    """Compute the float32 outputs of `rounded` again, on a copy of the module in float64.

    An output is left out if the module cannot run in float64, or computes something else there.
    """
    tensors = [t.double() if t.dtype == torch.float32 else t for t in example.tensors_from(feed)]
    with as_when_exported(example.module, tensors):
        found, twin = {}, copy.copy(example)
        with contextlib.suppress(Exception):
            twin.module = copy.deepcopy(example.module).double()
            found = twin.call(tensors)
    return {
        name: found[name].astype(np.float32)
        for name, value in rounded.items()
        if name in found
        and value.dtype == np.float32
        and differs_by_rounding(value, found[name], TOLERANCES["fp32"])
    }


def shape_lazy_layers(example: Example) -> None:
    """A lazy layer has no weights to keep until its first call."""
    if any(map(nn.parameter.is_lazy, (*example.module.parameters(), *example.module.buffers()))):
        modes = {layer: layer.training for layer in example.module.modules()}
        example.module.eval()
        # The next call reports what is wrong with the example.
        with contextlib.suppress(Exception), torch.no_grad():
            example.call(example.tensors)
        for layer, training in modes.items():
            layer.training = training


def _nearly_equal(first: Outputs, second: Outputs) -> bool:
    """Say whether two results differ by no more than another order of operations would."""
    return first.keys() == second.keys() and all(
        differs_by_rounding(first[name], second[name], 1e-5) for name in first
    )


class Reference:
    """Calls the module, always from the same state. `notes` are for the user."""

    def __init__(self, example: Example, state: Snapshot, symbolic: Mode, is_plain: bool) -> None:
        """`symbolic` computes the results of `torch.onnx.ops.symbolic`.

        `is_plain`: the module has no state and no branch for ONNX, so one run is enough.
        """
        self._example, self._state = example, state
        self._call: Call = example.call if is_plain else set_onnx_exporting_flag(example.call)
        self.notes: list[str] = []
        self.example_calls: list[str] = []
        self._inferred: dict[nn.Module, dict[str, Any]] = {}
        self.example = self._first_trial(is_plain)
        if not self.example.expected:
            raise ArgumentError(
                "the module returns no tensors; return a tensor, or a tuple or dict of them"
            )
        if not is_plain:
            self.example_calls = self._look_for_state()
        # torchvision's batched_nms sorts too, once there are many boxes.
        for mode, names in ((_StableSorting(), ("sort", "argsort", "nms")), (symbolic, _SYMBOLIC)):
            if any(step.startswith(names) for step in self.example_calls):
                self._call = mode.around(self._call)
                self.example = self.trial("example", example.tensors)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            for layer, attributes in self._inferred.items():
                vars(layer).update(attributes)
            with same_random_numbers(self._example.tensors):
                yield
        finally:
            self._state.restore()

    def trial(self, label: str, tensors: Sequence[Tensor]) -> Trial:
        # The first call has already shown the module's warnings.
        with self.restoring(), quiet():
            return self._run(label, tensors)

    def _run(self, label: str, tensors: Sequence[Tensor]) -> Trial:
        feed, outputs = self._example.feed(tensors), self._call(tensors)
        exact = partial(exact_results, self._example, feed, outputs)
        return Trial(label, feed, outputs, exact=exact)

    def steps(self, tensors: Sequence[Tensor]) -> list[str] | None:
        """List the torch functions that the module calls, if it runs."""
        steps = CallRecorder()
        with contextlib.suppress(Exception), self.restoring(), quiet(), steps:
            self._call(tensors)
            return steps.names
        return None

    def detached(self) -> Callable[[Mapping[str, Array]], Outputs]:
        """Return a function that runs the module later, and holds no copy of it meanwhile."""
        example, call = self._example, self._call

        def evaluate(feed: Mapping[str, Array]) -> Outputs:
            tensors = example.tensors_from(feed)
            with as_when_exported(example.module, tensors):
                return call(tensors)

        return evaluate

    def _first_trial(self, is_plain: bool) -> Trial:
        """Follow the branch that the module takes for ONNX, where that gives other results."""
        tensors, for_onnx = self._example.tensors, None
        with contextlib.suppress(Exception):
            for_onnx = None if is_plain else self.trial("example", tensors)
        onnx_call, self._call = self._call, self._example.call
        try:
            with self.restoring():
                ordinary = self._run("example", tensors)
        except Exception as error:
            if for_onnx:
                self._call = onnx_call
                return for_onnx
            if isinstance(error, OpgraftError):
                raise
            raise ArgumentError(
                f"the module fails on the example inputs{errors.summary(error)}; correct them"
            ) from error
        if not for_onnx or _nearly_equal(for_onnx.expected, ordinary.expected):
            return ordinary
        # Results that differ between any two calls say nothing about that branch.
        if not _nearly_equal(self.trial("example", tensors).expected, ordinary.expected):
            return ordinary
        self._call = onnx_call
        # torch.onnx.ops.symbolic describes a node, and returns zeros in place of its result.
        if any(step.startswith(_SYMBOLIC) for step in self.steps(tensors) or ()):
            self._call = self._example.call
            return ordinary
        self.notes.append(
            "the module returns other results while torch.onnx.is_in_onnx_export() is true; the "
            "file computes those, and not those of an ordinary call"
        )
        return for_onnx

    def _look_for_state(self) -> list[str]:
        tensors = self._example.tensors
        with self.restoring(), quiet():
            with (steps := CallRecorder()):
                self._call(tensors)
            changed = self._state.changes()
            # torchvision's MultiScaleRoIAlign infers these in its first call, and then keeps them.
            self._inferred = {
                layer: {"scales": layer.scales, "map_levels": layer.map_levels}
                for layer in self._example.module.modules()
                if vars(layer).keys() >= {"scales", "map_levels"}
            }
        if changed and self._affects_results(changed):
            listed = ", ".join(changed[:_MOST_NAMED])
            more = f" and {len(changed) - _MOST_NAMED} more" if changed[_MOST_NAMED:] else ""
            self.notes.append(
                f"forward changes the module's state ({listed}{more}), which a file cannot do: "
                "every run of it is like the module's first call. To keep state, pass it in as "
                "an input and return its new value"
            )
        return steps.names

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
                    with same_random_numbers(tensors):
                        self._call(first)
                    after_one = Snapshot(module) if first is second else None
                    if not _nearly_equal(fresh, self._call(second)) or (
                        after_one and after_one.changes()
                    ):
                        return True
        return False
