"""The input sizes at which a model is right, where its declared shapes allow more than that."""

import json
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import onnx_ir as ir
from pydantic import AfterValidator, BaseModel, Field, model_validator

from opgraft.errors import ArgumentError
from opgraft.onnx_model.metadata import versioned

KEY = "opgraft.size_limits"

Axis = tuple[str, int]  # an input's name, and one of its axes
Shapes = Mapping[str, Sequence[int]]
# A number, the name of a size, or (operator, term, term, ...).
Term = int | str | tuple[Any, ...]

_COMPARISONS: dict[str, Callable[..., int]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OF_TWO = _COMPARISONS | {"-": operator.sub, "//": operator.floordiv, "%": operator.mod}
_OF_MANY: dict[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    "and": all,
    "or": any,
}
_BINDING = {"or": 0, "and": 1, "+": 3, "-": 3, "*": 4, "//": 4, "%": 4}
_BINDING |= dict.fromkeys(_COMPARISONS, 2)
_DEEPEST = 64
_MOST_TERMS = 10_000
_WHAT, _REMEDY = "the record of the size limits in {}", "export it again"


def _parse(data: Any, depth: int = 0) -> Term:
    """Check a term that came from a file. Raises ValueError."""
    if isinstance(data, str) or (type(data) is int and abs(data) < 2**63):
        return data
    if not (isinstance(data, list | tuple) and data and isinstance(data[0], str)):
        raise ValueError("a term is no number, size or operation")
    if depth > _DEEPEST:
        raise ValueError(f"terms are nested more than {_DEEPEST} deep")
    name, *operands = data
    most = 2 if name in _OF_TWO else _MOST_TERMS if name in _OF_MANY else 0
    if not 2 <= len(operands) <= most:
        raise ValueError(f"there is no operation {name[:20]!r} of {len(operands)} terms")
    return (name, *(_parse(operand, depth + 1) for operand in operands))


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
        elif isinstance(part, tuple) and part[0] in _COMPARISONS:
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


@dataclass(frozen=True)
class Limits:
    """Conditions on named sizes, such as `(">=", "batch", 2)`. Empty limits are false."""

    axes: Mapping[str, tuple[Axis, ...]] = field(default_factory=dict)  # where each size occurs
    rules: tuple[Term, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.rules)

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """Read the named sizes. Those of inputs that are not given are left out."""
        return {
            name: int(shapes[tensor][axis])
            for name, places in self.axes.items()
            for tensor, axis in reversed(places)
            if axis < len(shapes.get(tensor, ()))
        }

    def _broken(self, sizes: Mapping[str, int]) -> list[Term]:
        return [rule for rule in self.rules if not holds(rule, sizes)]

    def allows(self, shapes: Shapes) -> bool:
        return not self._broken(self.sizes(shapes))

    def check(self, shapes: Shapes) -> None:
        sizes = self.sizes(shapes)
        if broken := self._broken(sizes):
            given = " and ".join(
                f"{name} is {sizes[name]} (axis {axis} of {tensor!r})"
                for name in names(broken[0])
                if name in sizes
                for tensor, axis in self.axes[name][:1]
            )
            raise ArgumentError(
                f"{given}, but the model was exported only for {text(broken[0])}; give "
                "sizes within that limit, or export the module again with an example of this size"
            )

    def describe(self) -> list[str]:
        return [text(rule) for rule in self.rules]

    def nearest(self, shapes: Shapes, keep: Collection[str] = ()) -> dict[str, tuple[int, ...]]:
        """Move made-up shapes to allowed ones nearby, without changing the inputs in `keep`.

        Shapes for which none are found come back as they were, for `check` to refuse.
        """
        fixed = [n for n, places in self.axes.items() if any(t in keep for t, _ in places)]
        before = self.sizes(shapes)
        moved = {name: list(shape) for name, shape in shapes.items()}
        for name, size in (self.nearest_sizes(before, fixed) or {}).items():
            for tensor, axis in self.axes[name] if size != before[name] else ():
                if axis < len(moved.get(tensor, ())):
                    moved[tensor][axis] = size
        return {name: tuple(shape) for name, shape in moved.items()}

    def nearest_sizes(
        self, sizes: Mapping[str, int], fixed: Collection[str] = ()
    ) -> dict[str, int] | None:
        """Change one size at a time. A move may break another rule, which the next one mends."""
        current, seen = dict(sizes), [dict(sizes)]
        for _ in range(min(4 * len(self.rules), 64) + 1):
            if not (broken := self._broken(current)):
                return current
            rule = broken[0]
            moves = [
                (len(self._broken(move)), name != names(rule)[0], order, move)
                for name in names(rule)
                if name in current and name not in fixed
                for order, size in enumerate(self._values(name, current))
                if holds(rule, move := current | {name: size}) and move not in seen
            ]
            if not moves:
                break
            current = min(moves, key=lambda move: move[:3])[3]
            seen.append(current)
        return None

    def _values(self, name: str, sizes: Mapping[str, int]) -> list[int]:
        rules = ("and", *(rule for rule in self.rules if name in names(rule)))
        values = nearby_values(rules, name, sizes)
        # A far bound and a multiple are met together only by a value near that bound.
        for start in [n for n in values if abs(n - sizes[name]) > 32][:8]:
            values += nearby_values(rules, name, {**sizes, name: start})
        return sorted(set(values), key=lambda n: (abs(n - sizes[name]), -n))

    def to_json(self) -> dict[str, Any]:
        stored = {"version": 1, "sizes": dict(self.axes), "rules": self.rules}
        return dict(json.loads(json.dumps(stored)))

    @classmethod
    def from_json(cls, data: Any, source: str = "the model") -> "Limits":
        """Read what `to_json` wrote. None stands for no limits."""
        if data is None:
            return cls()
        stored = versioned.validate(_Stored, data, _WHAT.format(source), _REMEDY)
        return cls(stored.sizes, stored.rules)


_StoredAxis = tuple[str, Annotated[int, Field(ge=0, strict=True)]]


class _Stored(BaseModel):
    format_version: Literal[1] = Field(alias="version")
    sizes: dict[str, Annotated[tuple[_StoredAxis, ...], Field(min_length=1)]]
    rules: tuple[Annotated[Any, AfterValidator(lambda rule: _parse(rule))], ...]

    @model_validator(mode="after")
    def _check_rules(self) -> "_Stored":
        if sum(1 for rule in self.rules for _ in parts(rule)) > _MOST_TERMS:
            raise ValueError(f"there are more than {_MOST_TERMS} terms")
        for rule in self.rules:
            if not isinstance(rule, tuple) or rule[0] not in (*_COMPARISONS, "and", "or"):
                raise ValueError("a rule is not a condition")
            if not (used := names(rule)) or not self.sizes.keys() >= set(used):
                raise ValueError("a rule is not about the listed sizes")
        return self


def read_limits(model: ir.Model, source: str = "the model") -> Limits:
    stored = versioned.read(_Stored, model.metadata_props, KEY, _WHAT.format(source), _REMEDY)
    return Limits(stored.sizes, stored.rules) if stored else Limits()


def record_limits(model: ir.Model, limits: Limits) -> None:
    """Store the limits in the model, in place of any earlier ones."""
    model.metadata_props.pop(KEY, None)
    if limits:
        model.metadata_props[KEY] = json.dumps(limits.to_json())
