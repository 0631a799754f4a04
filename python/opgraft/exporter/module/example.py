"""A module with example inputs, seen as a function from named tensors to named tensors."""

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opgraft.errors import ArgumentError
from opgraft.operators.base.arrays import BFLOAT16, Array

Key = Any  # of a dict, a sequence or an object
Path = tuple[Key, ...]

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat, np.number, np.bool_)
_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


# torch's pytrees know only registered types, which leaves out caches and most dataclasses. So these
# functions find and replace tensors themselves. Dynamo traces them too, so they are plain Python.
def children(value: Any) -> list[tuple[Key, Any]]:
    if isinstance(value, _OPAQUE + _NUMBERS):
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (list, tuple)):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    attributes = list(getattr(value, "__dict__", {}).items())
    return [entry for entry in attributes if not entry[0].startswith("_")] or attributes


def leaves(
    value: Any, numbers: bool = False, path: Path = (), above: tuple[Any, ...] = ()
) -> list[tuple[Path, Any]]:
    """List the tensors and arrays. `numbers` adds those that are not an object's own settings."""
    if isinstance(value, (Tensor, np.ndarray)) or (numbers and isinstance(value, _NUMBERS)):
        return [(path, value)]
    found = []
    if not (isinstance(value, (Mapping, list, tuple)) or dataclasses.is_dataclass(type(value))):
        if any(value is outer for outer in above):
            return []
        numbers, above = False, (*above, value)
    for key, child in children(value):
        found += leaves(child, numbers, (*path, key), above)
    return found


def with_tensors(value: Any, paths: list[Path], tensors: Iterator[Any]) -> Any:
    """Return `value` with new tensors at `paths`. It is copied, since a module may change it."""
    if paths == [()]:
        return next(tensors)
    if not paths and type(value) not in (list, dict):
        return value
    parts = [
        (key, with_tensors(child, [path[1:] for path in paths if path[0] == key], tensors))
        for key, child in children(value)
    ]
    if type(value) is dict:
        return dict(parts)
    if isinstance(value, (list, tuple)):
        items = [part for _, part in parts]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    for key, part in parts:
        if isinstance(value, Mapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)
    return result


def as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, (np.ndarray, np.generic)):
        return torch.from_numpy(np.array(leaf, order="C"))
    if isinstance(leaf, (bool, torch.SymBool)):
        return torch.scalar_tensor(leaf, dtype=torch.bool)
    whole = isinstance(leaf, (int, torch.SymInt))
    return torch.scalar_tensor(leaf, dtype=torch.int64 if whole else torch.float32)


def tensor_names(paths: list[Path], taken: tuple[str, ...] = ()) -> list[str]:
    """Name tensors by their paths. If two names are equal, the shorter path keeps it."""
    wanted = []
    for path in paths:
        is_named = path and isinstance(path[0], str) and path[0]
        wanted.append("_".join(map(str, path if is_named else ("output", *path))))
    names = [""] * len(paths)
    for index in sorted(range(len(paths)), key=lambda i: (wanted[i] in taken, len(paths[i]))):
        name = wanted[index]
        while name in taken or name in names:
            name += "_out" if taken else "_"
        names[index] = name
    return names


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.is_complex():  # which ONNX holds as a last axis of two
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(BFLOAT16)
    return tensor.numpy().copy()


def fresh_copy(value: Any) -> Tensor:
    # torch.export would merge two inputs that are one tensor, and a module may write to its inputs.
    return as_tensor(value).detach().clone(memory_format=torch.contiguous_format)


def _resize(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    if not tensor.numel():
        return tensor.new_zeros(shape)
    # Whole numbers among floats are masks, labels or counts.
    measured = tensor.is_floating_point() and bool((tensor != tensor.round()).any())
    result = tensor
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if new != old:
            result = result.index_select(axis, torch.arange(new, device=tensor.device) % old)
        if new > old and measured:
            # Exact repeats would hide a file that drops them from a maximum or a mean.
            gains = 0.75 + 0.5 * torch.rand(new - old, generator=generator, device="cpu")
            added = result.narrow(axis, old, new - old).movedim(axis, -1)
            added.mul_(gains.to(tensor))
            if bool(tensor.isfinite().all()):
                added.clamp_(tensor.min(), tensor.max())
    return result


def resized(tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Iterator[list[Tensor]]:
    """Yield inputs of these shapes, the closest to the example first."""
    generator = torch.Generator().manual_seed(0)
    pairs = list(zip(tensors, shapes, strict=True))
    made = [_resize(tensor, shape, generator) for tensor, shape in pairs]
    # An example of zeros or ones gives the same result on most branches.
    if all((t == t.flatten()[0]).all() for t in tensors if t.numel()):
        noise = functools.partial(torch.rand, generator=generator, device="cpu")
        yield [noise(t.shape).to(t) if t.is_floating_point() else t for t in made]
    yield made
    # Lengths and indices have to shrink with what they point into.
    sizes = (both for t, shape in pairs for both in zip(t.shape, shape, strict=True))
    shrunk = [new for old, new in sizes if new < old]
    counts = [t.dtype in (torch.int32, torch.int64) for t in made]
    if shrunk and any(counts):
        for most in (min(shrunk), max(min(shrunk) - 1, 0)):
            yield [t.clamp(max=most) if count else t for t, count in zip(made, counts, strict=True)]


def unwrapped(module: Any) -> nn.Module:
    """Remove wrappers that only change how a module is run, such as DataParallel."""
    if isinstance(module, torch.export.ExportedProgram):
        return module.module()
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"`module` must be a torch.nn.Module, got {type(module).__name__}")
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def _signature(module: nn.Module) -> inspect.Signature:
    if not hasattr(module, "forward"):
        raise ArgumentError("the module has no forward method; wrap it in a module that has one")
    if not isinstance(module.forward, torch.ScriptMethod):
        return inspect.signature(module.forward)
    parameters = []
    for formal in module.forward.schema.arguments[1:]:
        name = formal.name.partition(".")[0]  # a trace numbers the names that its graph uses twice
        default = formal.default_value if formal.has_default_value() else Parameter.empty
        parameters.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters)


class Example:
    def __init__(self, module: nn.Module, inputs: Any, what: str = "the example inputs") -> None:
        self.module = module
        signature = _signature(module)
        if isinstance(inputs, Mapping):
            args, kwargs = (), dict(inputs)
        else:
            args, kwargs = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"{what} do not fit forward({', '.join(signature.parameters)}): {error}"
            ) from None
        named = {
            name: value
            for name, value in bound.arguments.items()
            if signature.parameters[name].kind is not Parameter.VAR_KEYWORD
        }
        self.by_name, self._arguments = named | bound.kwargs, [list(bound.args), bound.kwargs]
        # Both hold the same tensors in the same order.
        self.paths = [path for path, _ in leaves(self.by_name)]
        self._places = [path for path, _ in leaves(self._arguments)]
        self.names = tensor_names(self.paths)
        self.tensors = [fresh_copy(leaf) for _, leaf in leaves(self._arguments)]

    def invoke(self, tensors: Sequence[Tensor]) -> list[tuple[Path, Tensor]]:
        """Run the module on these tensors in place of the example's."""
        args, kwargs = with_tensors(self._arguments, self._places, iter(tensors))
        found = leaves(self.module(*args, **kwargs), numbers=True)
        return [(path, as_tensor(leaf)) for path, leaf in found]

    def call(self, tensors: Sequence[Tensor]) -> dict[str, Array]:
        found = self.invoke([fresh_copy(tensor) for tensor in tensors])
        # One of our modules on its own. A subclass may return something else.
        names = vars(type(self.module)).get("opgraft_output_names")
        names = names or tensor_names([path for path, _ in found], tuple(self.names))
        return {name: to_numpy(tensor) for name, (_, tensor) in zip(names, found, strict=True)}

    def tensors_from(self, feed: Mapping[str, Array]) -> list[Tensor]:
        tensors = []
        for name, like in zip(self.names, self.tensors, strict=True):
            array = feed[name]
            tensor = as_tensor(array.astype("f4") if array.dtype == BFLOAT16 else array)
            tensor = torch.view_as_complex(tensor) if like.is_complex() else tensor
            tensors.append(tensor.to(like))
        return tensors

    def tensors_of(self, inputs: Any, label: str) -> list[Tensor]:
        """Read further inputs, which must differ from the example in their tensors alone."""
        other = Example(self.module, inputs, f"the inputs of {label}")
        given = dict(zip(other.names, other.tensors, strict=True))
        if given.keys() != set(self.names):
            raise ArgumentError(
                f"{label} has the tensors {other.names}, and the example has {self.names}; give "
                "it in the example's form"
            )
        for name, value in other.by_name.items():
            if isinstance(value, int | float | str) and value != self.by_name.get(name, value):
                raise ArgumentError(
                    f"{name} is {value!r} in {label}, but the file fixes it at the example's "
                    f"{self.by_name[name]!r}; pass it as a tensor if it is to vary"
                )
        for name, tensor in zip(self.names, self.tensors, strict=True):
            if (given[name].dtype, given[name].ndim) != (tensor.dtype, tensor.ndim):
                raise ArgumentError(
                    f"{name} is {given[name].dtype} with {given[name].ndim} dimensions in {label}; "
                    f"make it {tensor.dtype} with {tensor.ndim}, as in the example"
                )
        return [given[name] for name in self.names]
