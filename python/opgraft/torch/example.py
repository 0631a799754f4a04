"""A module with example inputs: calling it without changing it, and naming what it returns."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from opgraft.errors import ArgumentError
from opgraft.ops.arrays import BFLOAT16, Array


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(BFLOAT16)
    return tensor.numpy().copy()


def _own_copy(value: Any) -> Any:
    # torch.export would merge two inputs that are one tensor, and a module may write to its inputs.
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return value.detach().clone() if isinstance(value, Tensor) else value


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in eval mode, and then back as it was, layer by layer."""
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training


class Example:
    def __init__(self, module: nn.Module, inputs: Any) -> None:
        if not isinstance(module, nn.Module):
            raise ArgumentError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        self.module = module
        if isinstance(inputs, Mapping):
            args, kwargs = (), dict(inputs)
        else:
            args, kwargs = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}
        args, kwargs = pytree.tree_map(_own_copy, (args, kwargs))
        signature = inspect.signature(module.forward)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"the example inputs do not fit forward({', '.join(signature.parameters)}): {error}"
            ) from None
        self.args, self.kwargs, self.by_name = (
            bound.args,
            bound.kwargs,
            dict(bound.arguments) | bound.kwargs,
        )
        self._leaves, self._layout = pytree.tree_flatten((self.args, self.kwargs))
        self.tensors: list[Tensor] = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]

    def call(self, tensors: Sequence[Tensor]) -> dict[str, Array]:
        """Run the module on these tensors in place of the example's, and name its outputs."""
        replacements = map(_own_copy, tensors)
        leaves = [next(replacements) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._layout)
        buffers = [
            (layer, name, b, b.clone())
            for layer in self.module.modules()
            for name, b in layer.named_buffers(recurse=False)
        ]
        try:
            result = self.module(*args, **kwargs)
            outputs = [
                (path, to_numpy(leaf))
                for path, leaf in pytree.tree_flatten_with_path(result)[0]
                if isinstance(leaf, Tensor)
            ]
        finally:
            # Some modules count their calls or keep statistics, even in eval mode.
            for layer, name, buffer, saved in buffers:
                if not torch.equal(buffer, saved):
                    buffer.copy_(saved)
                setattr(layer, name, buffer)
        return dict(
            zip(
                self._output_names([path for path, _ in outputs]),
                (a for _, a in outputs),
                strict=True,
            )
        )

    def _output_names(self, paths: Sequence[Any]) -> list[str]:
        # One of our modules on its own. A subclass may return something else.
        if ours := vars(type(self.module)).get("opgraft_output_names"):
            return list(ours)
        names: list[str] = []
        for path in paths:
            parts = re.findall(r"\w+", pytree.keystr(path))
            name = "_".join(parts if parts and not parts[0].isdecimal() else ["output", *parts])
            while name in names or name in self.by_name:
                name += "_out"
            names.append(name)
        return names
