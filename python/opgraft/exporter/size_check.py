"""Compares a fresh export with its module at other sizes, within a budget."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from opgraft.exporter.dynamic_shapes.dimensions import Dimensions, Sizes, describe
from opgraft.exporter.dynamic_shapes.search import LimitSearch, Outcome, is_relation
from opgraft.exporter.module.example import Example
from opgraft.exporter.module.reference import Reference
from opgraft.exporter.tracing.trace import Traced, Tracer
from opgraft.onnx_model.metadata import size_limits
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.verification.judge import Judge, Trial


def _is_blank(tensor: Tensor) -> bool:
    return not tensor.numel() or bool((tensor == tensor.flatten()[0]).all())


def _resize(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    if not tensor.numel():
        return tensor.new_zeros(shape)
    # Whole numbers among floats are masks, labels or counts.
    measured = tensor.is_floating_point() and bool((tensor != tensor.round()).any())
    result = tensor
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if new != old:
            result = result.index_select(axis, torch.arange(new, device=tensor.device) % old)
        if new > old and measured:
            # Exact repeats would hide a file that drops them from a maximum or a mean.
            gains = 0.75 + 0.5 * torch.rand(new - old, generator=generator, device="cpu")
            added = result.narrow(axis, old, new - old).movedim(axis, -1)
            added.mul_(gains.to(tensor))
            if bool(tensor.isfinite().all()):
                added.clamp_(tensor.min(), tensor.max())
    return result


def resized(tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Iterator[list[Tensor]]:
    """Yield inputs of these shapes, the closest to the example first."""
    generator = torch.Generator().manual_seed(0)
    pairs = list(zip(tensors, shapes, strict=True))
    made = [_resize(tensor, shape, generator) for tensor, shape in pairs]
    # An example of zeros or ones gives the same result on most branches.
    if all(map(_is_blank, tensors)):
        yield [
            torch.rand(t.shape, generator=generator, device="cpu").to(t)
            if t.is_floating_point()
            else t
            for t in made
        ]
    yield made
    # Lengths and indices have to shrink with what they point into.
    shrunk = [
        new for t, shape in pairs for old, new in zip(t.shape, shape, strict=True) if new < old
    ]
    counts = [t.dtype in (torch.int32, torch.int64) for t in made]
    if shrunk and any(counts):
        for most in (min(shrunk), max(min(shrunk) - 1, 0)):
            yield [t.clamp(max=most) if count else t for t, count in zip(made, counts, strict=True)]


Progress = Callable[[str, int, int], None]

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
        example: Example,
        dimensions: Dimensions,
        reference: Reference,
        tracer: Tracer,
        traced: Traced,
        judge: Judge,
        progress: Progress | None,
        make_inputs: Callable[[Sequence[Sequence[int]]], Iterator[list[Tensor]]] | None = None,
    ) -> None:
        """`make_inputs` gives inputs of given shapes. By default the example is cut or repeated."""
        self._make_inputs = make_inputs or functools.partial(resized, example.tensors)
        self._example, self._dimensions, self._reference = example, dimensions, reference
        self._tracer, self._traced, self._judge, self._progress = tracer, traced, judge, progress
        self._counts = traced.guards.element_counts() if traced.guards else self._input_counts
        usual = self._counts(traced.sizes)
        self._largest = max(_LARGEST_VALUE[0], _LARGEST_VALUE[1] * max(usual, default=0))
        self._one_run = max(_ONE_RUN[0], _ONE_RUN[1] * sum(usual))
        self._left = max(_ALL_RUNS[0], _ALL_RUNS[1] * sum(usual))
        self._retraces = min(_RETRACED_NODES // (len(traced.model.graph) + 1), _MOST_RETRACES)
        self._grown = False
        self._steps: list[str] | None = None
        self._outcomes: dict[str, Outcome] = {}
        self.trials: list[Trial] = []
        self.notes: list[str] = []

    def _input_counts(self, sizes: Sizes) -> list[int]:
        return [math.prod(shape) for shape in self._dimensions.shapes(sizes)]

    def _inputs(self, sizes: Sizes) -> Iterator[list[Tensor]]:
        return self._make_inputs(self._dimensions.shapes(sizes))

    def _trial(self, label: str, sizes: Sizes) -> Trial | None:
        for tensors in self._inputs(sizes):
            # A size that the module itself refuses is no test of the export.
            with contextlib.suppress(Exception):
                return self._reference.trial(label, tensors)
        return None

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
            if self._progress:
                self._progress(f"checking {label}", done, done + 1)
            if (trial := self._trial(label, sizes)) is None:
                self._outcomes[label] = Outcome.REFUSED
            else:
                self._outcomes[label] = Outcome.WRONG if self._judge.fault(trial) else Outcome.RIGHT
        return self._outcomes[label]

    def _retrace(self, sizes: Sizes) -> list[size_limits.Term]:
        # Even a large model is traced once more, above an upper bound.
        grown = any(size > self._traced.sizes[name] for name, size in sizes.items())
        if 0 in sizes.values() or (self._retraces <= 0 and (self._grown or not grown)):
            return []
        self._retraces -= 1
        self._grown |= grown
        return self._tracer.conditions_at(next(self._inputs(sizes)))

    def _takes_another_path(self, sizes: Sizes) -> bool:
        if self._steps is None:
            self._steps = self._reference.steps(next(self._inputs(self._traced.sizes)))
        return self._reference.steps(next(self._inputs(sizes))) not in (None, self._steps)

    def run(self, checks: Sequence[tuple[Trial, Sizes]]) -> Limits:
        """`checks` are the user's own inputs, the example among them."""
        search = LimitSearch(self._dimensions.axes(), self._outcome, self._retrace)
        base = self._traced.sizes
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
        return self._finish(search, checks)

    def find_branches(self, known: Limits, checks: Sequence[tuple[Trial, Sizes]]) -> Limits:
        """Try only the sizes that break an assumption of the trace, for a costly model.

        The caller's own trials must have each dynamic size both at 1, if that matters, and above.
        """
        search = LimitSearch(self._dimensions.axes(), self._outcome, self._retrace)
        search.rules += known.rules
        covered = [(">=", name, least) for name in known.axes for least in (1, 2)]
        search.run(self._traced.sizes, [c for c in self._traced.conditions if c not in covered], ())
        return self._finish(search, checks)

    def _finish(self, search: LimitSearch, checks: Sequence[tuple[Trial, Sizes]]) -> Limits:
        self._note_losses(search)
        for trial, sizes in checks:
            if search.limits().nearest_sizes(sizes) != sizes and not self._judge.fault(trial):
                search.admit(sizes)
        return search.limits()

    def _second_shape(self, limits: Limits) -> None:
        base = self._traced.sizes
        own = self._dimensions.sizes(self._example.tensors)
        # Growing comes first, because it keeps indices and lengths valid.
        moves = [
            {name: max(step(size, index), 1) for index, (name, size) in enumerate(base.items())}
            for step in (
                lambda n, i: n + 1 + i,
                lambda n, i: 2 * n,
                lambda n, i: n - 1,
                lambda n, i: n // 2,
            )
        ]
        moves += [{**base, name: size + 1} for name, size in base.items()]
        for move in moves:
            sizes = limits.nearest_sizes(move)
            usable = sizes and sizes != own and self._affordable(sizes)
            if sizes and usable and (trial := self._trial("second shape", sizes)):
                self.trials.append(trial)
                return
        if Outcome.RIGHT not in self._outcomes.values():
            self.notes.append(
                "the module ran at none of the other shapes tried, so only the example's was "
                "compared; give inputs of another shape as `check_inputs`"
            )

    def _note_losses(self, search: LimitSearch) -> None:
        """Warn where the module works at a declared size, and the file cannot."""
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
