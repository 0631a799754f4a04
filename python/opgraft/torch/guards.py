"""Reads what torch assumed about sizes while it traced, as conditions on the user's names."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._sympy.functions import FloorDiv

from opgraft.graph.size_terms import Term
from opgraft.torch.conditions import LARGEST_SIZE, conditions_of, estimator, with_equalities
from opgraft.torch.dimensions import Request, Sizes


class Guards:
    """The symbolic sizes of one traced program."""

    def __init__(self, program: ExportedProgram, requests: Sequence[Request], sizes: Sizes) -> None:
        self._graph, self._sizes = program.graph, sizes
        given = set(program.graph_signature.user_inputs)
        inputs = [
            n.meta["val"] for n in self._graph.nodes if n.op == "placeholder" and n.name in given
        ]
        traced = {request: inputs[request.tensor].shape[request.axis] for request in requests}
        symbolic = [size for size in traced.values() if isinstance(size, torch.SymInt)]
        self._env = symbolic[0].node.shape_env if symbolic else None
        self.expressions = {request: _expression(size) for request, size in traced.items()}
        self._named: dict[Any, Any] = {}
        self._relations: list[Any] = []
        for request, size in sorted(
            self.expressions.items(), key=lambda item: (not item[1].is_Symbol, not item[0].named)
        ):
            self._name(sympy.Symbol(request.name, integer=True, nonnegative=True), size)

    def _name(self, name: Any, size: Any) -> None:
        unknown = size.free_symbols - self._named.keys()
        if size.is_Symbol and unknown:
            self._named[size] = name
            return
        if len(unknown) == 1:
            # torch writes a size that must divide by 8 as 8 * s, with a new symbol.
            offset, rest = size.as_coeff_Add()
            step, symbol = rest.as_coeff_Mul()
            if symbol in unknown:
                self._named[symbol] = FloorDiv(name - offset, step)
        self._relations.append(sympy.Eq(name, size, evaluate=False))

    def symbol_names(self) -> dict[str, str]:
        return {str(symbol): str(name) for symbol, name in self._named.items()}

    def fixed(self, request: Request) -> bool:
        size = self.expressions[request]
        if size.is_number or self._env is None:
            return True
        name, now = str(self._named.get(size, request.name)), self._sizes[request.name]
        return {(">=", name, now), ("<=", name, now)} <= set(self.conditions)

    def _raw(self) -> Iterator[Any]:
        yield from self._relations
        if self._env is None:
            return
        yield from (guard.expr for guard in self._env.guards)
        for checks in self._env.deferred_runtime_asserts.values():
            yield from (check.expr for check in checks)
        for symbol in self._named:
            if bounds := self._env.var_to_range.get(symbol):
                yield sympy.Ge(symbol, bounds.lower, evaluate=False)
                if bounds.upper < LARGEST_SIZE:
                    yield sympy.Le(symbol, bounds.upper, evaluate=False)

    @functools.cached_property
    def conditions(self) -> list[Term]:
        guards = dict.fromkeys(self._raw())
        return with_equalities([term for guard in guards for term in self._terms(guard)])

    def _terms(self, guard: Any) -> Iterator[Term]:
        if isinstance(guard, sympy.And):
            for part in guard.args:
                yield from self._terms(part)
            return
        replacements = self._env.replacements if self._env else {}
        for _ in replacements:
            guard = guard.xreplace(replacements)
        # What is left out depends on the data, or is no input's size.
        if any(s not in self._named and s.name not in self._sizes for s in guard.free_symbols):
            return
        guard = guard.xreplace(self._named)
        if guard.free_symbols:
            yield from conditions_of(guard, self._sizes)

    def element_counts(self) -> Callable[[Sizes], list[int]]:
        """Return a function that estimates how large each value of the graph is at given sizes."""
        shapes: list[tuple[Any, ...]] = []
        for node in self._graph.nodes:
            value = node.meta.get("val")
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, Tensor):
                    shapes.append(tuple(map(_expression, tensor.shape)))
            if "scaled_dot_product" in str(node.target):
                query, key = (argument.meta["val"].shape for argument in node.args[:2])
                shapes.append(tuple(map(_expression, (*query[:-1], key[-2]))))
        shapes = [shape for shape in shapes if any(size.free_symbols for size in shape)]
        extents = {size: estimator(size.xreplace(self._named)) for size in set().union(*shapes)}

        def counts(sizes: Sizes) -> list[int]:
            known = {size: estimate(sizes) for size, estimate in extents.items()}
            return [math.prod(known[size] for size in shape) for shape in shapes]

        return counts


def _expression(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
