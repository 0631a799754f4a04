"""Integer arithmetic on named sizes, as plain JSON trees that are interpreted and never run."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# A number, the name of a size, or (operator, term, term, ...).
Term = int | str | tuple[Any, ...]

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
CONDITIONS = (*COMPARISONS, "and", "or")

_OF_TWO: dict[str, Callable[..., int]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "-": operator.sub,
    "//": operator.floordiv,
    "%": operator.mod,
}
_OF_MANY: dict[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    "and": all,
    "or": any,
}
_BINDING = {"or": 0, "and": 1, "+": 3, "-": 3, "*": 4, "//": 4, "%": 4} | dict.fromkeys(
    COMPARISONS, 2
)
_DEEPEST = 64
_MOST_OPERANDS = 1024


def parse(data: Any, depth: int = 0) -> Term:
    """Check a term that came from a file. Raises ValueError."""
    if isinstance(data, str) or (type(data) is int and abs(data) < 2**63):
        return data
    if not (isinstance(data, list | tuple) and data and isinstance(data[0], str)):
        raise ValueError("a term is no number, size or operation")
    if depth > _DEEPEST:
        raise ValueError(f"terms are nested more than {_DEEPEST} deep")
    name, *operands = data
    most = 2 if name in _OF_TWO else _MOST_OPERANDS if name in _OF_MANY else 0
    if not 2 <= len(operands) <= most:
        raise ValueError(f"there is no operation {name[:20]!r} of {len(operands)} terms")
    return (name, *(parse(operand, depth + 1) for operand in operands))


def parts(term: Term) -> Iterator[Term]:
    """Yield the term and every term inside it."""
    yield term
    if isinstance(term, tuple):
        for operand in term[1:]:
            yield from parts(operand)


def names(term: Term) -> list[str]:
    return list(dict.fromkeys(part for part in parts(term) if isinstance(part, str)))


def value(term: Term, sizes: Mapping[str, int]) -> int:
    """Raises KeyError for a size that is not given, and ZeroDivisionError."""
    if isinstance(term, str):
        return sizes[term]
    if isinstance(term, int):
        return term
    if function := _OF_TWO.get(term[0]):
        return function(value(term[1], sizes), value(term[2], sizes))
    return _OF_MANY[term[0]]([value(operand, sizes) for operand in term[1:]])


def holds(condition: Term, sizes: Mapping[str, int]) -> bool:
    """A condition on a size that is not given holds, as nothing speaks against it."""
    try:
        return bool(value(condition, sizes))
    except KeyError:
        return True
    except ZeroDivisionError:
        return False


def text(term: Term, outer: int = 0) -> str:
    if not isinstance(term, tuple):
        # A size may be named after a formula, such as 2*n.
        return f"[{term}]" if isinstance(term, str) and not term.isidentifier() else str(term)
    name, first, *others = term
    if name not in _BINDING:
        return f"{name}({', '.join(map(text, term[1:]))})"
    binding = _BINDING[name]
    joined = f" {name} ".join([text(first, binding), *(text(o, binding + 1) for o in others)])
    return f"({joined})" if binding < outer else joined


def nearby_values(condition: Term, name: str, sizes: Mapping[str, int]) -> list[int]:
    """Return values of one size at which a condition may turn, the nearest first."""
    now = sizes[name]
    found = set(range(now - 32, now + 33))
    for part in parts(condition):
        if isinstance(part, int) and (step := abs(part)):
            below = now // step * step
            found |= {edge + n for edge in (step, below, below + step) for n in (-1, 0, 1)}
        elif isinstance(part, tuple) and part[0] in COMPARISONS:
            found |= _crossing(("-", *part[1:]), name, sizes)
        elif isinstance(part, str) and (other := sizes.get(part)):
            found |= {now // other * other, (now // other + 1) * other}
    return sorted((n for n in found if n > 0 and n != now), key=lambda n: (abs(n - now), -n))


def _crossing(gap: Term, name: str, sizes: Mapping[str, int]) -> set[int]:
    """Find by bisection where `gap` changes its sign, which it does once in most conditions."""

    def sign(size: int) -> int:
        difference = value(gap, {**sizes, name: size})
        return (difference > 0) - (difference < 0)

    try:
        low, high = 1, 2**40
        start = sign(low)
        if start == sign(high):
            return set()
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if sign(middle) == start else (low, middle)
    except (KeyError, ZeroDivisionError):
        return set()
    return {low, high, high + 1}
