"""Reads what torch assumed about sizes while it traced, as conditions on the user's names."""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._sympy.functions import FloorDiv

from opgraft.exporter.dynamic_shapes.dimensions import Dimensions, DynamicAxis, Sizes
from opgraft.onnx_model.metadata import size_limits
from opgraft.onnx_model.metadata.size_limits import Term

# From here on, torch's guards are about the width of its own indices.
LARGEST_SIZE = 2**31 - 2

_OPERATIONS = {
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Min": "min",
    "Max": "max",
    "And": "and",
    "Or": "or",
}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


class _NoTermError(Exception):
    """The expression is not integer arithmetic."""


def _term(expression: Any) -> Term:
    kind = type(expression).__name__
    if expression.is_Symbol:
        return str(expression.name)
    if isinstance(expression, sympy.Integer) and abs(expression) < 2**63:
        return int(expression)
    if isinstance(expression, sympy.Rel):
        # Only sizes and their products divide here, so the numerator has the sign of the whole.
        gap = sympy.together(_exact(expression.lhs) - _exact(expression.rhs))
        return _comparison(expression.rel_op, sympy.expand(sympy.fraction(gap)[0]))
    if expression.is_Add:
        plus, minus = _sides(expression)
        return ("-", plus, minus) if minus else plus
    if expression.is_Mul:
        return ("*", *map(_term, expression.args))
    if expression.is_Pow and expression.exp in range(2, 9):
        return ("*", *[_term(expression.base)] * int(expression.exp))
    if kind in _OPERATIONS:
        return (_OPERATIONS[kind], *map(_term, expression.args))
    if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
        above, below = map(_term, sympy.fraction(sympy.together(_exact(expression.args[0]))))
        return ("//", ("+", above, ("-", below, 1)) if kind == "CeilToInt" else above, below)
    raise _NoTermError


def _exact(expression: Any) -> Any:
    """Write float arithmetic on sizes, such as `n * 0.5`, as a fraction."""
    kind = type(expression).__name__
    if isinstance(expression, sympy.Float):
        return sympy.Rational(Fraction(float(expression)).limit_denominator(10**6))
    if kind == "ToFloat":
        return expression.args[0]
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        return _exact(expression.args[0]) / _exact(expression.args[1])
    if expression.is_Add or expression.is_Mul:
        return expression.func(*map(_exact, expression.args))
    return expression


def _sides(total: Any) -> tuple[Term, Term]:
    """Split a sum into what it adds and what it takes away."""
    sides: tuple[list[Term], list[Term]] = [], []
    for part in total.as_ordered_terms():
        negative = part.could_extract_minus_sign()
        sides[negative].append(_term(-part if negative else part))
    plus, minus = (("+", *side) if side[1:] else side[0] if side else 0 for side in sides)
    return plus, minus


def _comparison(name: str, gap: Any) -> Term:
    left, right = _sides(gap)

    def order(side: Term) -> tuple[bool, int, str]:
        return isinstance(side, int), len(list(size_limits.parts(side))), str(side)

    return (name, left, right) if order(left) <= order(right) else (_MIRRORED[name], right, left)


def _range(name: str, holds: Callable[[int], bool], now: int, tried: Collection[int]) -> list[Term]:
    """Return the bounds of the interval around `now` in which a condition holds."""
    bounds: list[Term] = []
    for sign, side in (
        (">=", sorted((n for n in tried if n < now), reverse=True)),
        ("<=", sorted(n for n in tried if n > now)),
    ):
        for good, bad in itertools.pairwise([now, *side]):
            if not holds(bad):
                while abs(bad - good) > 1:
                    middle = (good + bad) // 2
                    good, bad = (middle, bad) if holds(middle) else (good, middle)
                bounds.append((sign, name, good))
                break
    return bounds


def uses(term: Term, operation: str) -> bool:
    return any(part[0] == operation for part in size_limits.parts(term) if isinstance(part, tuple))


def _sizes_to_try(now: int) -> set[int]:
    return {*range(65), *range(max(now - 8, 0), now + 9), *(2**n for n in range(7, 31))}


def simplified(term: Term, sizes: Sizes) -> list[Term]:
    """Write a condition on one size as plain bounds or a plain multiple, where it is that."""
    name, *others = size_limits.names(term)
    if others:
        return [term]

    def holds(size: int) -> bool:
        return size_limits.holds(term, {name: size})

    nearby = size_limits.nearby_values(term, name, sizes)
    tried = sorted(n for n in {*_sizes_to_try(sizes[name]), *nearby} if n < LARGEST_SIZE)
    intervals = sum(true for true, _ in itertools.groupby(map(holds, tried)))
    if intervals == 1:
        return _range(name, holds, sizes[name], tried)
    first, *more = (size for size in tried if not holds(size))
    if not more and not uses(term, "%"):
        return [("!=", name, first)]
    for step in range(2, 33):
        rest = sizes[name] % step
        if all(holds(size) == (size % step == rest) for size in tried):
            return [("==", ("%", name, step), rest)]
    return [term]


def _sampled(guard: Any, sizes: Sizes) -> list[Term]:
    """Bound each size on its own, for a guard that limits cannot express."""

    def holds(name: str, size: int) -> bool:
        values = {s: sympy.Integer({**sizes, name: size}[s.name]) for s in guard.free_symbols}
        with contextlib.suppress(ArithmeticError, TypeError, ValueError, AssertionError):
            return bool(guard.xreplace(values))
        return False

    bounds = []
    for name in sorted(symbol.name for symbol in guard.free_symbols):
        now = sizes[name]
        bounds += _range(name, functools.partial(holds, name), now, _sizes_to_try(now))
    return bounds


def conditions_of(guard: Any, sizes: Sizes) -> list[Term]:
    """Convert a guard whose symbols have the names of `sizes`, at which it holds."""
    try:
        term = _term(guard.to_nnf() if isinstance(guard, sympy.Not) else guard)
    except _NoTermError:
        return _sampled(guard, sizes)
    numbers = [abs(part) for part in size_limits.parts(term) if isinstance(part, int)]
    if not size_limits.names(term) or max(numbers, default=0) >= LARGEST_SIZE:
        return []
    return simplified(term, sizes) if size_limits.holds(term, sizes) else _sampled(guard, sizes)


def estimator(size: Any) -> Callable[[Sizes], int]:
    """A size that depends on the data counts as 1."""
    try:
        term = _term(size)
    except _NoTermError:
        term = 1

    def estimate(sizes: Sizes) -> int:
        with contextlib.suppress(KeyError, ZeroDivisionError):
            return max(size_limits.value(term, sizes), 0)
        return 1

    return estimate


def substituted(term: Term, new: Term) -> Term:
    """Put `new` in place of every size."""
    if isinstance(term, tuple):
        return (term[0], *(substituted(operand, new) for operand in term[1:]))
    return new if isinstance(term, str) else term


def with_equalities(terms: Sequence[Any]) -> list[Term]:
    """Join `a <= b` and `a >= b` between sizes."""
    paired = {
        term[1:]
        for term in terms
        if term[0] == "<=" and (">=", *term[1:]) in terms and size_limits.names(term)[1:]
    }
    joined = [("==", *t[1:]) if t[0] in ("<=", ">=") and t[1:] in paired else t for t in terms]
    return list(dict.fromkeys(joined))


# For each trace, the formula behind each size that `abbreviated` made.
_FORMULAS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def abbreviated(size: Any, most: int) -> Any:
    """In a custom operator's fake, give a positive size with a long formula a symbol of its own.

    Later sizes then stay simple, and the trace quick. A branch on the symbol follows the example,
    and `Guards` reports it in terms of the inputs' sizes.
    """
    if not isinstance(size, torch.SymInt):
        return size
    symbol = torch.library.get_ctx().new_dynamic_size(min=1, max=max(most, 2))
    env: Any = size.node.shape_env
    _FORMULAS.setdefault(env, {})[_expression(symbol)] = size.node.expr
    if size.node.hint is not None:
        # PyTorch 2.9 has the second name.
        hint = (
            getattr(env, "set_real_tensor_prop_unbacked_vals", None) or env.set_unbacked_var_to_val
        )
        hint(_expression(symbol), size.node.hint)
    return symbol


class Guards:
    """The symbolic sizes of one traced program."""

    def __init__(
        self, program: ExportedProgram, dimensions: Dimensions, tensors: Sequence[Tensor]
    ) -> None:
        self._graph, self._sizes = program.graph, dimensions.sizes(tensors)
        given, nodes = program.graph_signature.user_inputs, self._graph.find_nodes(op="placeholder")
        inputs = [node.meta["val"] for node in nodes if node.name in given]
        traced = {one: inputs[one.tensor].shape[one.axis] for one in dimensions.dynamic_axes}
        symbolic = [size for size in traced.values() if isinstance(size, torch.SymInt)]
        self._env = symbolic[0].node.shape_env if symbolic else None
        self._formulas = _FORMULAS.get(self._env, {}) if self._env else {}
        self.expressions = {dynamic: _expression(size) for dynamic, size in traced.items()}
        self._named: dict[Any, Any] = {}
        self._relations: list[Any] = []
        for dynamic, size in sorted(
            self.expressions.items(), key=lambda item: (not item[1].is_Symbol, not item[0].named)
        ):
            self._name(sympy.Symbol(dynamic.name, integer=True, nonnegative=True), size)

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

    def fixed(self, dynamic: DynamicAxis) -> bool:
        size = self.expressions[dynamic]
        if size.is_number or self._env is None:
            return True
        name, now = str(self._named.get(size, dynamic.name)), self._sizes[dynamic.name]
        return {(">=", name, now), ("<=", name, now)} <= set(self.conditions)

    def _raw(self) -> Iterator[Any]:
        yield from self._relations
        if self._env is None:
            return
        yield from (guard.expr for guard in self._env.guards)
        for checks in self._env.deferred_runtime_asserts.values():
            yield from (check.expr for check in checks)
        for symbol in self._formulas.keys() & self._env.replacements.keys():
            yield sympy.Eq(symbol, self._formulas[symbol], evaluate=False)  # the trace fixed it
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
        if len(guard.free_symbols) == 1 and guard.free_symbols <= self._formulas.keys():
            # In terms of its own symbol, most such guards become a plain bound, or nothing.
            (symbol,) = guard.free_symbols
            formula = _term(self._formulas[symbol].xreplace(self._named))
            if set(size_limits.names(formula)) <= self._sizes.keys():
                own = {symbol.name: size_limits.value(formula, self._sizes)}
                terms = (t for t in conditions_of(guard, own) if t != (">=", symbol.name, 1))
                yield from (substituted(term, formula) for term in terms)
                return
        guard = guard.xreplace(self._formulas)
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
        extents = {
            size: estimator(size.xreplace(self._formulas).xreplace(self._named))
            for size in set().union(*shapes)
        }

        def counts(sizes: Sizes) -> list[int]:
            known = {size: estimate(sizes) for size, estimate in extents.items()}
            return [math.prod(known[size] for size in shape) for shape in shapes]

        return counts


def _expression(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
