"""Finds the sizes at which an export holds, by trying it on both sides of each assumption."""

import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opgraft.exporter.dynamic_shapes.dimensions import Sizes, describe
from opgraft.exporter.dynamic_shapes.guards import simplified, substituted, uses
from opgraft.exporter.module.example import resized
from opgraft.exporter.tracing import Traced, Tracer
from opgraft.onnx_model.metadata import size_limits
from opgraft.onnx_model.metadata.size_limits import Axis, Limits, Term
from opgraft.verification.compare.comparison import Trial
from opgraft.verification.judge import Judge
from opgraft.verification.reports import Progress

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
        assumed = [Assumption(term, sizes) for term in traced]
        assumed += [Assumption(t, sizes, False) for t in declared if t not in traced]
        # Once the nearest limit is known, nothing beyond it needs a run.
        self._examine_all(sorted(assumed, key=lambda a: (_priority(a.term), self._distance(a))))

    def try_ones(self, sizes: Sizes) -> None:
        """torch leaves no record of some things that it does differently at size 1."""
        ones = [("!=", name, 1) for name, size in sizes.items() if size != 1]
        together = [joined("or", ones)] if ones[1:] else []
        self._examine_all([Assumption(term, sizes, False) for term in (*ones, *together)])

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

    def _examine_all(self, assumptions: list[Assumption]) -> None:
        self._waiting = assumptions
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
        if wrong or (not right and (at[Outcome.UNTRIED] or not uses(term, "!="))):
            # Where one size past the assumption differs, the others may agree by chance.
            self._store(term, wrong)
        elif _is_bound(term) and right and refused:
            self._store(self._bisect_bound(term, results), ())
        elif is_relation(term) and len(refused) >= len(right):
            # Sizes that must be equal may also be 1, which broadcasts.
            names = size_limits.names(term)
            moved = [("==", n, p[n]) for p in right for n in names if p[n] != base[n]]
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
            alike = [r for r in self.rules if _is_bound(r) and r[:2] == rule[:2]]  # type: ignore[index]
            implied = [r for r in alike if size_limits.holds(r, {rule[1]: rule[2]})]
            self.rules = [r for r in self.rules if r not in implied]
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


# Budgets count elements, not seconds, so that every machine stores the same limits. Each has a
# floor for small models, and is otherwise a multiple of what the example takes.
_LARGEST_VALUE = 2**25, 4
_ONE_RUN = 2**29, 5
_ALL_RUNS = 2**31, 40
_MOST_RUNS = 300
_RETRACED_NODES, _MOST_RETRACES = 400, 6


class SizeCheck:
    """`trials` is for the final comparison, and `notes` are for the user."""

    def __init__(
        self,
        tracer: Tracer,
        traced: Traced,
        judge: Judge,
        progress: Progress,
        make_inputs: Callable[[Sequence[Sequence[int]]], Iterator[list[Tensor]]] | None = None,
    ) -> None:
        """`make_inputs` gives inputs of given shapes. By default the example is cut or repeated."""
        self._make_inputs = make_inputs or functools.partial(resized, tracer.example.tensors)
        self._dimensions, self._reference = tracer.dimensions, tracer.reference
        self._tracer, self._traced, self._judge, self._progress = tracer, traced, judge, progress
        self._counts = traced.guards.element_counts() if traced.guards else self._input_counts
        usual = self._counts(traced.sizes)
        self._largest = max(_LARGEST_VALUE[0], _LARGEST_VALUE[1] * max(usual, default=0))
        self._one_run = max(_ONE_RUN[0], _ONE_RUN[1] * sum(usual))
        self._left = max(_ALL_RUNS[0], _ALL_RUNS[1] * sum(usual))
        self._retraces = min(_RETRACED_NODES // (len(traced.model.graph) + 1), _MOST_RETRACES)
        self._grown = False
        self._outcomes: dict[str, Outcome] = {}
        self._search = LimitSearch(self._dimensions.axes(), self._outcome, self._retrace)
        self.trials: list[Trial] = []
        self.notes: list[str] = []

    def _input_counts(self, sizes: Sizes) -> list[int]:
        return [math.prod(shape) for shape in self._dimensions.shapes(sizes)]

    def _inputs(self, sizes: Sizes) -> Iterator[list[Tensor]]:
        return self._make_inputs(self._dimensions.shapes(sizes))

    def _trial(self, label: str, sizes: Sizes) -> Trial | None:
        return self._reference.first_that_runs(label, self._inputs(sizes))

    def _affordable(self, sizes: Sizes) -> bool:
        counts = self._counts(sizes)
        return max(counts, default=0) <= self._largest and sum(counts) <= self._one_run

    def _outcome(self, sizes: Sizes) -> Outcome:
        label = describe(sizes)
        if label not in self._outcomes:
            cost, done = sum(self._counts(sizes)), len(self._outcomes)
            if not self._affordable(sizes) or cost > self._left or done >= _MOST_RUNS:
                return Outcome.UNTRIED
            self._left -= cost
            self._progress(f"checking {label}", done, done + 1)
            if (trial := self._trial(label, sizes)) is None:
                self._outcomes[label] = Outcome.REFUSED
            else:
                self._outcomes[label] = Outcome.WRONG if self._judge.fault(trial) else Outcome.RIGHT
        return self._outcomes[label]

    def _retrace(self, sizes: Sizes) -> list[Term]:
        # Even a large model is traced once more, above an upper bound.
        grown = any(size > self._traced.sizes[name] for name, size in sizes.items())
        if 0 in sizes.values() or (self._retraces <= 0 and (self._grown or not grown)):
            return []
        self._retraces -= 1
        self._grown |= grown
        return self._tracer.conditions_at(next(self._inputs(sizes)))

    @functools.cached_property
    def _usual_steps(self) -> list[str] | None:
        return self._reference.steps(next(self._inputs(self._traced.sizes)))

    def _takes_another_path(self, sizes: Sizes) -> bool:
        return self._reference.steps(next(self._inputs(sizes))) not in (None, self._usual_steps)

    def run(self, checks: Sequence[tuple[Trial, Sizes]]) -> Limits:
        """`checks` are the user's own inputs, the example among them."""
        search, base = self._search, self._traced.sizes
        search.run(base, self._traced.conditions, self._dimensions.declared)
        search.try_ones(base)
        search.try_empty(base, self._takes_another_path)
        self._second_shape(search.limits())
        for sizes in (*search.edges, {name: 2 * size + 1 for name, size in base.items()}):
            allowed = search.limits().nearest_sizes(sizes)
            # No assumption explains a difference here, so the final comparison refuses the file.
            if allowed and self._outcome(allowed) is Outcome.WRONG:
                self.trials += filter(None, [self._trial(describe(allowed), allowed)])
                break
        return self._finish(checks)

    def find_branches(self, known: Limits, checks: Sequence[tuple[Trial, Sizes]]) -> Limits:
        """Try only the sizes that break an assumption of the trace, for a costly model.

        The caller's own trials must have each dynamic size both at 1, if that matters, and above.
        """
        self._search.rules += known.rules
        covered = [(">=", name, least) for name in known.axes for least in (1, 2)]
        assumed = [term for term in self._traced.conditions if term not in covered]
        self._search.run(self._traced.sizes, assumed, ())
        return self._finish(checks)

    def _finish(self, checks: Sequence[tuple[Trial, Sizes]]) -> Limits:
        search = self._search
        # Warn where the module works at a declared size, and the file cannot.
        for rule, sizes in search.wrong.items():
            declared = all(size_limits.holds(term, sizes) for term in self._dimensions.declared)
            # A mask that is longer than its sequence is a mistake, even if the module takes it.
            sum_of_sizes = is_relation(rule) and len(size_limits.names(rule)) > 2
            if rule in search.rules and declared and not sum_of_sizes:
                named = describe({name: sizes[name] for name in size_limits.names(rule)})
                self.notes.append(
                    f"at {named} the module takes another branch than the one that was traced, so "
                    f"the file is limited to {size_limits.text(rule)}. opgraft enforces that, and "
                    "other runtimes do not. To lift it, replace Python's branch on the size with "
                    "arithmetic or torch.cond"
                )
        for trial, sizes in checks:
            if search.limits().nearest_sizes(sizes) != sizes and not self._judge.fault(trial):
                search.admit(sizes)
        return search.limits()

    def _second_shape(self, limits: Limits) -> None:
        base = self._traced.sizes
        own = self._dimensions.sizes(self._tracer.example.tensors)
        # Growing comes first, because it keeps indices and lengths valid.
        moves = [
            {name: size + step for step, (name, size) in enumerate(base.items(), 1)},
            {name: max(2 * size, 1) for name, size in base.items()},
            {name: max(size - 1, 1) for name, size in base.items()},
            {name: max(size // 2, 1) for name, size in base.items()},
        ]
        moves += [{**base, name: size + 1} for name, size in base.items()]
        for sizes in filter(None, map(limits.nearest_sizes, moves)):
            usable = sizes != own and self._affordable(sizes)
            if usable and (trial := self._trial("second shape", sizes)):
                self.trials.append(trial)
                return
        if Outcome.RIGHT not in self._outcomes.values():
            self.notes.append(
                "the module ran at none of the other shapes tried, so only the example's was "
                "compared; give inputs of another shape as `check_inputs`"
            )
