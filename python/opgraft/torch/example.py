"""A module with example inputs, seen as a function from named tensors to named tensors."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opgraft.errors import ArgumentError
from opgraft.ops.arrays import BFLOAT16, Array
from opgraft.torch import structure


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.is_complex():  # which ONNX holds as a last axis of two
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(BFLOAT16)
    return tensor.numpy().copy()


def own_copy(value: Any) -> Tensor:
    # torch.export would merge two inputs that are one tensor, and a module may write to its inputs.
    return structure.as_tensor(value).detach().clone(memory_format=torch.contiguous_format)


def unwrapped(module: Any) -> nn.Module:
    """Take off what only changes how a module is run."""
    if isinstance(module, torch.export.ExportedProgram):
        return module.module()
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    compiled = module._modules.get("_orig_mod") if "_orig_mod" in module._modules else None
    return module if compiled is None else unwrapped(compiled)


def _signature(module: nn.Module) -> inspect.Signature:
    if not hasattr(module, "forward"):
        raise ArgumentError("the module has no forward method; wrap it in a module that has one")
    if not isinstance(module.forward, torch.ScriptMethod):
        return inspect.signature(module.forward)
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                # A trace numbers the names that its graph uses twice.
                argument.name.partition(".")[0],
                parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else parameter.empty,
            )
            for argument in module.forward.schema.arguments[1:]
        ]
    )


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
        self._keywords = list(bound.kwargs)
        kinds = {name: signature.parameters[name].kind for name in bound.arguments}
        self._spread = [n for n, kind in kinds.items() if kind is inspect.Parameter.VAR_POSITIONAL]
        self.by_name = {
            name: value
            for name, value in bound.arguments.items()
            if kinds[name] is not inspect.Parameter.VAR_KEYWORD
        } | bound.kwargs
        found = structure.leaves(self.by_name)
        self.paths = [path for path, _ in found]
        self.names = structure.names(self.paths)
        self.tensors = [own_copy(leaf) for _, leaf in found]

    def invoke(self, tensors: Sequence[Tensor]) -> list[tuple[structure.Path, Tensor]]:
        """Run the module on these tensors in place of the example's."""
        arguments = structure.replaced(self.by_name, self.paths, iter(tensors))
        args = []
        for name, value in arguments.items():
            if name not in self._keywords:
                args += list(value) if name in self._spread else [value]
        result = self.module(*args, **{name: arguments[name] for name in self._keywords})
        found = structure.leaves(result, numbers=True)
        return [(path, structure.as_tensor(leaf)) for path, leaf in found]

    def call(self, tensors: Sequence[Tensor]) -> dict[str, Array]:
        found = self.invoke([own_copy(tensor) for tensor in tensors])
        # One of our modules on its own. A subclass may return something else.
        names = vars(type(self.module)).get("opgraft_output_names") or structure.names(
            [path for path, _ in found], tuple(self.names)
        )
        return {name: to_numpy(tensor) for name, (_, tensor) in zip(names, found, strict=True)}

    def feed(self, tensors: Sequence[Tensor]) -> dict[str, Array]:
        return dict(zip(self.names, map(to_numpy, tensors), strict=True))

    def tensors_from(self, feed: Mapping[str, Array]) -> list[Tensor]:
        tensors = []
        for name, like in zip(self.names, self.tensors, strict=True):
            array = feed[name]
            tensor = structure.as_tensor(array.astype("f4") if array.dtype == BFLOAT16 else array)
            tensors.append(
                (torch.view_as_complex(tensor) if like.is_complex() else tensor).to(like)
            )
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
