"""Finds the sizes at which an export holds, by trying it on both sides of each assumption."""

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgraft.exporter.dynamic_shapes.dimensions import Sizes
from opgraft.exporter.dynamic_shapes.guards import simplified, substituted
from opgraft.onnx_model.metadata import size_limits
from opgraft.onnx_model.metadata.size_limits import Axis, Limits, Term

_OPPOSITE = {"==": "!=", "<": ">=", "<=": ">", "and": "or"}
_OPPOSITE |= {second: first for first, second in _OPPOSITE.items()}


class Outcome(enum.Enum):
    RIGHT = enum.auto()  # the file agrees with the module
    WRONG = enum.auto()
    REFUSED = enum.auto()  # the module itself fails
    UNTRIED = enum.auto()  # it would take too much time or memory


@dataclass(frozen=True)
class Assumption:
    term: Any
    base: Sizes  # sizes at which it holds
    traced: bool = True  # torch recorded it, so other code may run beyond it


def negation(term: Any) -> list[Term]:
    """Return the conditions that all hold where `term` does not."""
    name, *operands = term
    if name == "or":
        return [part for operand in operands for part in negation(operand)]
    if name == "and":
        return [("or", *(joined("and", negation(operand)) for operand in operands))]
    return [(_OPPOSITE[name], *operands)]


def joined(name: str, terms: Sequence[Any]) -> Term:
    flat = [part for term in terms for part in (term[1:] if term[0] == name else [term])]
    return (name, *flat) if flat[1:] else flat[0]


def _is_bound(term: Any) -> bool:
    return term[0] in ("<=", ">=") and isinstance(term[1], str) and isinstance(term[2], int)


def is_relation(term: Any) -> bool:
    return term[0] == "==" and len(size_limits.names(term)) > 1


def _priority(term: Term) -> float:
    """Relations come first, the shortest first, since other sizes are chosen to fit them."""
    return len(list(size_limits.parts(term))) if is_relation(term) else math.inf


class LimitSearch:
    """`rules` become the file's limits. `wrong` has, for a rule, sizes that made it necessary."""

    def __init__(
        self,
        axes: Mapping[str, tuple[Axis, ...]],
        outcome: Callable[[Sizes], Outcome],
        retrace: Callable[[Sizes], Sequence[Term]],
    ) -> None:
        self._axes, self._outcome, self._retrace = axes, outcome, retrace
        self._waiting: list[Assumption] = []
        self.rules: list[Term] = []
        self.wrong: dict[Term, Sizes] = {}
        self.edges: list[Sizes] = []  # just inside an assumption, where the file has to be right

    def limits(self, *more: Term) -> Limits:
        return Limits(self._axes, (*self.rules, *more))

    def run(self, sizes: Sizes, traced: Sequence[Term], declared: Sequence[Term]) -> None:
        self._waiting = [Assumption(term, sizes) for term in traced]
        self._waiting += [Assumption(t, sizes, False) for t in declared if t not in traced]
        # Once the nearest limit is known, nothing beyond it needs a run.
        self._waiting.sort(key=lambda a: (_priority(a.term), self._distance(a)))
        self._examine_waiting()

    def try_ones(self, sizes: Sizes) -> None:
        """torch leaves no record of some things that it does differently at size 1."""
        ones = [("!=", name, 1) for name, size in sizes.items() if size != 1]
        together = [joined("or", ones)] if ones[1:] else []
        self._waiting = [Assumption(term, sizes, False) for term in (*ones, *together)]
        self._examine_waiting()

    def try_empty(self, sizes: Sizes, has_branch: Callable[[Sizes], bool]) -> None:
        """torch takes every size for positive, so no guard shows a branch for empty inputs."""
        for name in sizes:
            empty = self.limits().nearest_sizes({**sizes, name: 0}, [name])
            if empty and has_branch(empty) and self._outcome(empty) is Outcome.WRONG:
                self._store((">=", name, 1), [empty])

    def _distance(self, assumption: Assumption) -> float:
        base = assumption.base
        steps = (sum(abs(p[n] - base[n]) for n in base) for p in self._outside(assumption))
        return min(steps, default=math.inf)

    def _examine_waiting(self) -> None:
        while self._waiting:
            assumption = self._waiting.pop(0)
            points = self._outside(assumption)
            # Where two assumptions fail at once, a difference may be the other one's.
            alone = [p for p in points if all(size_limits.holds(a.term, p) for a in self._waiting)]
            if points:
                self._examine(assumption, alone or points)

    def _breaking_sizes(self, term: Term, base: Sizes) -> Iterator[tuple[str, int]]:
        """For each size and direction: the first two values that break the term, and far ones."""
        for name in size_limits.names(term):
            breaking = [
                size
                for size in size_limits.nearby_values(term, name, base)
                if not size_limits.holds(term, {**base, name: size})
            ]
            above = [size for size in breaking if size > base[name]][:2]
            below = [size for size in breaking if size < base[name]][:2]
            far = [factor * size + 1 for size in above[:1] for factor in (2, 5)]
            far += [size // 2 for size in below[:1]]
            # Size 1 is tested later, so that a failure there does not exclude the sizes near it.
            values = [*above, *below[:1], *(size for size in (*below[1:], *far) if size > 1)]
            values += [1] * is_relation(term)
            yield from ((name, size) for size in values)

    def _outside(self, assumption: Assumption) -> list[Sizes]:
        term, base = assumption.term, assumption.base
        beyond = self.limits(*negation(term))
        found = [
            beyond.nearest_sizes({**base, name: size}, [name])
            or (beyond.nearest_sizes({**base, name: size}) if size > 1 else None)
            for name, size in self._breaking_sizes(term, base)
            if not size_limits.holds(term, {**base, name: size})
        ]
        if not found and term[0] == "or":
            found = [beyond.nearest_sizes(base)]
        if not any(found) and (names := size_limits.names(term))[1:]:
            # max(h, w) >= 32 breaks only where both sizes move.
            alike = substituted(term, names[0])
            found = [
                beyond.nearest_sizes({**base, **dict.fromkeys(names, size)}, names)
                for start in {min(base[n] for n in names), max(base[n] for n in names)}
                for _, size in self._breaking_sizes(alike, {names[0]: start})
            ]
        return list({tuple(point.items()): point for point in found if point}.values())

    def _examine(self, assumption: Assumption, points: Sequence[Sizes]) -> None:
        term, base = assumption.term, assumption.base
        results = [(point, self._outcome(point)) for point in points]
        at = {kind: [point for point, found in results if found is kind] for kind in Outcome}
        right, wrong, refused = at[Outcome.RIGHT], at[Outcome.WRONG], at[Outcome.REFUSED]
        # A failure at one size alone may come from the made-up values.
        isolated = "!=" in (part[0] for part in size_limits.parts(term) if isinstance(part, tuple))
        if wrong or (not right and (at[Outcome.UNTRIED] or not isolated)):
            # Where one size past the assumption differs, the others may agree by chance.
            self._store(term, wrong)
        elif _is_bound(term) and right and refused:
            self._store(self._bisect_bound(term, results), ())
        elif is_relation(term) and len(refused) >= len(right):
            # Sizes that must be equal may also be 1, which broadcasts.
            moved = [
                ("==", n, p[n]) for p in right for n in size_limits.names(term) if p[n] != base[n]
            ]
            self._store(joined("or", [term, *dict.fromkeys(moved)]), ())
        if assumption.traced and term not in self.rules:
            # The code that runs there may have branches of its own.
            for point in [p for p in right if self.limits().nearest_sizes(p) == p][:1]:
                self._waiting += [
                    Assumption(either, point)
                    for inner in self._retrace(point)
                    for either in simplified(joined("or", [term, inner]), point)
                ]
        if _is_bound(term) and term[2] > 1 and assumption.traced:
            self.edges.append({**base, term[1]: term[2]})

    def _bisect_bound(self, term: Any, results: Sequence[tuple[Sizes, Outcome]]) -> Term:
        """The file is right past torch's bound, as far as the module works."""
        sign, name, _ = term
        ordered = sorted(results, key=lambda result: result[0][name], reverse=sign == ">=")
        end = next(i for i, (_, found) in enumerate(ordered) if found is not Outcome.RIGHT)
        if not end:
            return (sign, name, term[2])
        point = ordered[end - 1][0]
        good, bad = point[name], ordered[end][0][name]
        while abs(bad - good) > 1:
            middle = (good + bad) // 2
            moved = self.limits().nearest_sizes({**point, name: middle}, [name])
            fine = moved is not None and self._outcome(moved) is Outcome.RIGHT
            good, bad = (middle, bad) if fine else (good, middle)
        return (sign, name, good)

    def _store(self, rule: Any, wrong: Sequence[Sizes]) -> None:
        if _is_bound(rule):
            inside = {rule[1]: rule[2]}
            looser = [r for r in self.rules if _is_bound(r) and r[:2] == rule[:2]]  # type: ignore[index]
            self.rules = [
                r for r in self.rules if r not in looser or not size_limits.holds(r, inside)
            ]
        self.rules.append(rule)
        if wrong:
            self.wrong[rule] = wrong[0]

    def admit(self, sizes: Sizes) -> None:
        """Make an exception for sizes at which the file is known to be right."""
        exactly = joined("and", [("==", name, size) for name, size in sizes.items()])
        self.rules = [
            rule if size_limits.holds(rule, sizes) else joined("or", [rule, exactly])
            for rule in self.rules
        ]
