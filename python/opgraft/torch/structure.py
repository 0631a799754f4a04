"""Finds the tensors in whatever a module takes or returns, and puts others in their place.

torch's pytrees know only registered types, which leaves out caches and most dataclasses. Dynamo
traces these functions too, so they keep to plain Python.
"""

import copy
import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Key = Any  # of a dict, a sequence or an object
Path = tuple[Key, ...]

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat, np.number, np.bool_)
_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def is_container(value: Any) -> bool:
    return isinstance(value, (Mapping, list, tuple)) or dataclasses.is_dataclass(type(value))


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
    if not is_container(value):
        if any(value is outer for outer in above):
            return []
        numbers, above = False, (*above, value)
    for key, child in children(value):
        found += leaves(child, numbers, (*path, key), above)
    return found


def replaced(value: Any, paths: list[Path], tensors: Iterator[Any]) -> Any:
    """Copy the way to each of `paths`, so that what a module does to it leaves `value` alone."""
    if paths == [()]:
        return next(tensors)
    if not paths and type(value) not in (list, dict):
        return value
    parts = [
        (key, replaced(child, [path[1:] for path in paths if path[0] == key], tensors))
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


def names(paths: list[Path], taken: tuple[str, ...] = ()) -> list[str]:
    """Name tensors by their paths. Where names clash, one that the user wrote out wins."""
    wanted = [
        "_".join(
            map(str, path if path and path[0] and isinstance(path[0], str) else ("output", *path))
        )
        for path in paths
    ]
    given: dict[int, str] = {}
    used = set(taken)
    for index in sorted(range(len(paths)), key=lambda i: (wanted[i] in taken, len(paths[i]))):
        name = wanted[index]
        while name in used:
            name += "_out" if taken else "_"
        used.add(name)
        given[index] = name
    return [given[index] for index in range(len(paths))]
