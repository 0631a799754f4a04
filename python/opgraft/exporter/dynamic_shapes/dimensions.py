"""The dimensions that the user asks to be dynamic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.export import Dim

from opgraft.errors import ArgumentError, check_choice
from opgraft.exporter.module import example as structure
from opgraft.exporter.module.example import Example
from opgraft.onnx_model.metadata import size_limits
from opgraft.onnx_model.metadata.size_limits import Axis, Term

Sizes = Mapping[str, int]

# torch writes "no limit" as a number.
_ENDLESS = 2**62


@dataclass(frozen=True, order=True)
class DynamicAxis:
    """One axis that the user asked to be dynamic."""

    tensor: int  # its place among the example's tensors
    axis: int
    name: str
    named: bool  # by the user
    optional: bool  # Dim.AUTO


def _is_hint(dim: Any, hint: Any) -> bool:
    return type(dim) is type(hint) and dim.type == hint.type


def _is_dimension(dim: Any) -> bool:
    return isinstance(dim, str | Dim | type(Dim.AUTO))


def _entries(label: str, spec: Any) -> dict[Any, Any]:
    if spec is None or _is_hint(spec, Dim.STATIC):
        return {}
    if not isinstance(spec, Mapping | list | tuple):
        raise ArgumentError(
            f"dynamic_shapes[{label!r}] must be a dict such as {{0: 'batch'}}, got {spec!r}"
        )
    return dict(spec if isinstance(spec, Mapping) else enumerate(spec))


class Dimensions:
    def __init__(self, example: Example, dynamic_shapes: Any) -> None:
        self.example = example
        self.dynamic_axes: list[DynamicAxis] = []
        self._derived: dict[str, Any] = {}
        self._declared: list[Term] = []
        arguments = example.by_name
        if isinstance(dynamic_shapes, list | tuple):
            if len(dynamic_shapes) != len(arguments):
                raise ArgumentError(
                    f"`dynamic_shapes` has {len(dynamic_shapes)} entries for {len(arguments)} "
                    "inputs; give one each, or a dict by name"
                )
            dynamic_shapes = dict(zip(arguments, dynamic_shapes, strict=True))
        if not isinstance(dynamic_shapes or {}, Mapping):
            raise ArgumentError("`dynamic_shapes` must be a dict such as {'x': {0: 'batch'}}")
        for name, spec in (dynamic_shapes or {}).items():
            if name in arguments:
                self._read(name, (name,), arguments[name], spec)
            else:
                known = dict.fromkeys([*arguments, *example.names])
                check_choice("`dynamic_shapes` names no input:", name, known)
                self._read_axes(example.names.index(name), spec)
        self._relate_derived()
        sizes = self.sizes(example.tensors)
        for rule in self.declared:
            if not size_limits.holds(rule, sizes):
                raise ArgumentError(
                    f"`dynamic_shapes` declares {size_limits.text(rule)}, but the example has "
                    f"{describe({n: sizes[n] for n in size_limits.names(rule)})}; change "
                    "one of them"
                )

    @property
    def declared(self) -> list[Term]:
        """What the user's `Dim` objects say about the axes that are still dynamic."""
        return [r for r in self._declared if self.axes().keys() >= set(size_limits.names(r))]

    def _read(self, label: str, path: structure.Path, value: Any, spec: Any) -> None:
        entries = _entries(label, spec)
        inside = [i for i, at in enumerate(self.example.paths) if at[: len(path)] == path]
        if path in self.example.paths or (inside and any(map(_is_dimension, entries.values()))):
            for tensor in inside:
                self._read_axes(tensor, entries)
            return
        parts = structure.children(value)
        # By position as well, for a named tuple.
        by_key = dict(enumerate(parts)) | {part[0]: part for part in parts}
        for key, inner in entries.items():
            if key not in by_key:
                raise ArgumentError(
                    f"`dynamic_shapes` names {label}[{key!r}], which the example lacks"
                )
            self._read(f"{label}[{key!r}]", (*path, by_key[key][0]), by_key[key][1], inner)

    def _read_axes(self, tensor: int, spec: Any) -> None:
        name, rank = self.example.names[tensor], self.example.tensors[tensor].ndim
        for axis, dim in _entries(name, spec).items():
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise ArgumentError(f"{name} has {rank} dimensions, so it has no axis {axis!r}")
            if dim is None or isinstance(dim, int) or _is_hint(dim, Dim.STATIC):
                continue
            if not _is_dimension(dim) or dim == "":
                raise ArgumentError(
                    f"axis {axis} of {name} must be a name or a torch.export.Dim, got {dim!r}"
                )
            axis %= rank
            given = dim if isinstance(dim, str) else getattr(dim, "__name__", None)
            label = given or f"{name}_{axis}"
            optional = _is_hint(dim, Dim.AUTO)
            others = (d for d in self.dynamic_axes if (d.tensor, d.axis) != (tensor, axis))
            own = DynamicAxis(tensor, axis, label, bool(given), optional)
            self.dynamic_axes = sorted([*others, own])
            if hasattr(dim, "root"):
                self._derived[label] = dim
            if least := getattr(dim, "min", None):
                self._declared.append((">=", label, int(least)))
            if (most := getattr(dim, "max", None)) is not None and most < _ENDLESS:
                self._declared.append(("<=", label, int(most)))

    def _relate_derived(self) -> None:
        """A derived dimension, such as `2 * Dim("n") + 1`, is linear in its root."""
        roots: dict[str, Term] = {dynamic.name: dynamic.name for dynamic in self.dynamic_axes}
        for name, dim in self._derived.items():
            offset = int(dim.fn(0))
            step = int(dim.fn(1)) - offset
            rest: Term = ("-", name, offset) if offset else name
            if root := roots.get(dim.root.__name__):
                self._declared.append(("==", rest, ("*", step, root) if step != 1 else root))
            else:
                roots[dim.root.__name__] = ("//", rest, step)
                self._declared += [("==", ("%", rest, step), 0)] * (step != 1)

    def axes(self) -> dict[str, tuple[Axis, ...]]:
        found: dict[str, tuple[Axis, ...]] = {}
        for r in self.dynamic_axes:
            found[r.name] = (*found.get(r.name, ()), (self.example.names[r.tensor], r.axis))
        return found

    def sizes(self, tensors: Sequence[Tensor], where: str = "the example") -> dict[str, int]:
        sizes: dict[str, int] = {}
        for dynamic in self.dynamic_axes:
            size = tensors[dynamic.tensor].shape[dynamic.axis]
            if sizes.setdefault(dynamic.name, size) != size:
                raise ArgumentError(
                    f"dimension {dynamic.name!r} is both {sizes[dynamic.name]} and {size} in "
                    f"{where}; give the two different names"
                )
        return sizes

    def shapes(self, sizes: Sizes) -> list[list[int]]:
        shapes = [list(tensor.shape) for tensor in self.example.tensors]
        for dynamic in self.dynamic_axes:
            shapes[dynamic.tensor][dynamic.axis] = sizes[dynamic.name]
        return shapes

    def for_torch(self, optional: bool = False) -> tuple[Any, ...] | None:
        """Give torch no ranges, so that it records the module's branches outside them too."""
        axes: list[dict[int, Any]] = [{} for _ in self.example.tensors]
        for r in self.dynamic_axes:
            axes[r.tensor][r.axis] = Dim.AUTO if optional or r.optional else Dim.DYNAMIC
        return (tuple(entry or None for entry in axes),) if self.dynamic_axes else None


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())
