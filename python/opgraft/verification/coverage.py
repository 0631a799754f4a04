"""The inputs of a check, and whether they have shown anything."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.engine import profiles
from opgraft.errors import OpgraftError
from opgraft.inputs.generated.values import Ranges, read_ranges
from opgraft.inputs.samples import InputSource, Signature
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import Flow
from opgraft.onnx_model.tensors import Shape
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.verification import cases
from opgraft.verification.compare.comparison import Comparator
from opgraft.verification.compare.statistics import is_floating
from opgraft.verification.judge import Trial
from opgraft.verification.reports import Feed, Outputs
from opgraft.verification.runnable import Runnable

Feeds = Iterable[tuple[str, Feed]]  # each with its label
# Makes realistic inputs, from the given ones if there are any. None: generated values will do.
MakeSource = Callable[[Any], InputSource | None]

_MOST_FLAGS = 8
_KEPT_FEEDS = 2
_USUAL_STRIDE = 32
# Whether the batch changes, and the factors of the other dynamic axes.
_Recipe = tuple[bool, tuple[float, ...]]
_SMALLER = (True, (0.875, 0.75)), (True, ()), (False, (0.875, 0.75))
_LARGER = False, (1.25, 1.125)

_NOT_FINITE = "all NaN or infinite"
_FEWEST_EQUAL_INTEGERS = 8  # a few labels or flags may well be equal
_MOST_NAN = 1 / 3


def _peak(value: Any) -> float:
    floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return float(np.abs(value).max(initial=0)) if floats else 0.0


def _scaled(feed: Feed, names: set[str], by: float) -> Feed:
    return {n: np.asarray(v * by, v.dtype) if n in names else v for n, v in feed.items()}


def _resized(array: Array, shape: Shape) -> Array:
    """Crop an array, or extend it with its mirror image."""
    cropped = array[tuple(slice(size) for size in shape)]
    missing = [(0, size - had) for size, had in zip(shape, cropped.shape, strict=True)]
    return np.pad(cropped, missing, "symmetric") if cropped.ndim else array


def _other_size(size: int, share: float) -> int:
    """A size that is a multiple of the usual stride probably has to be one."""
    step = _USUAL_STRIDE if size % _USUAL_STRIDE == 0 and size > _USUAL_STRIDE else 1
    change = max(round(size * abs(share - 1) / step), 1) * step
    return size + change if share > 1 else max(size - change, 1)


@dataclass
class CheckInputs:
    """`model` is the graph from whose nodes values are generated."""

    signature: Signature
    model: ir.Model
    make_source: MakeSource = lambda _: None
    is_given: bool = False  # the usual inputs are the user's
    shapes: profiles.Shapes = None
    ranges: Ranges = None
    first: list[tuple[str, Feed]] = field(default_factory=list, init=False)
    _seen: dict[tuple[str, int], set[int]] = field(default_factory=dict, init=False)

    def source(self) -> InputSource | None:
        return None if self.ranges else self.make_source(self.first if self.is_given else None)

    def generated(self, attempt: int, shapes: profiles.Shapes = None) -> Feeds:
        options: dict[str, Any] = {"ranges": self.ranges, "images": self.source()}
        shapes = shapes or self.shapes
        return cases.generate(self.signature, self.model, shapes, attempt=attempt, **options)

    def default(self) -> Feeds:
        """The inputs to use when the user gives none."""
        source = self.source()
        if source and not self.shapes and not isinstance(self.signature, EngineModel):
            return source.samples()
        return self.generated(0)

    def note(self, label: str, feed: Feed) -> None:
        """Record that these inputs were tried."""
        if len(self.first) < _KEPT_FEEDS and label not in dict(self.first):
            self.first.append((label, feed))
        for name, axis in self._dynamic_axes(feed):
            self._seen.setdefault((name, axis), set()).add(np.shape(feed[name])[axis])

    def _dynamic_axes(self, feed: Feed) -> dict[tuple[str, int], object]:
        """Give each axis a key, which it shares with those that must have the same size."""
        return {
            (spec.name, axis): extent or (axis, size)
            for spec in self.signature.inputs
            if spec.is_plain and spec.shape and spec.name in feed
            for axis, (extent, size) in enumerate(
                zip(spec.shape, np.shape(feed[spec.name]), strict=False)
            )
            if not isinstance(extent, int)
        }

    def _at(self, shapes: Mapping[str, Shape]) -> Feed:
        """Bring the first inputs to these shapes. Further rows come from the second, if any."""
        if not self.is_given:
            return next(iter(self.generated(0, profiles.read_profiles(shapes))))[1]
        first, last = self.first[0][1], self.first[-1][1]
        feed, dynamic = dict(first), self._dynamic_axes(first)
        for name, shape in shapes.items():
            own, other = np.asarray(first[name]), np.asarray(last.get(name, first[name]))
            if shape and shape[0] > len(own) and other.size:
                if first is last:  # equal rows would hide a model that mixes them up
                    axes = {axis for n, axis in dynamic if n == name and axis}
                    other = np.flip(other, tuple(axes or range(3, other.ndim)))
                own = np.concatenate([_resized(a, (len(own), *shape[1:])) for a in (own, other)])
            feed[name] = _resized(own, shape)
        return feed

    def _other_shapes(self, batch: bool, shares: tuple[float, ...]) -> dict[str, Shape]:
        feed, sizes = self.first[0][1], dict[object, int]()
        plain = (s.name for s in self.signature.inputs if s.is_plain and s.name in feed)
        shapes = {name: list(np.shape(feed[name])) for name in plain}
        for (name, axis), key in self._dynamic_axes(feed).items():
            size = shapes[name][axis]
            if key not in sizes and axis == 0:
                sizes[key] = size if not batch else size + 1 if size < 3 else size // 2 + 1
            elif key not in sizes:
                sizes[key] = _other_size(size, shares[axis % len(shares)]) if shares else size
            shapes[name][axis] = sizes[key]
        return self.signature.limits.nearest(shapes)

    def at_other_sizes(self, make_trial: Callable[[str, Feed], Trial]) -> Iterator[Trial]:
        """Sizes that the reference cannot run at are left out: a model may need multiples of 32."""
        if self.shapes or not self.first or all(len(sizes) > 1 for sizes in self._seen.values()):
            return
        groups = [self._variants(*_SMALLER), self._variants(_LARGER)]
        if source := self.source():
            groups = [[variation] for variation in source.variations()]
        for group in groups:  # the first of each that runs is enough
            for label, feed in group:
                with contextlib.suppress(OpgraftError):
                    yield make_trial(label, feed)
                    self.note(label, feed)
                    break

    def _variants(self, *recipes: _Recipe) -> Feeds:
        for recipe in recipes:
            shapes = self._other_shapes(*recipe)
            if any(shapes[name][axis] not in seen for (name, axis), seen in self._seen.items()):
                # The model may refuse the shapes, and an empty array cannot be extended.
                with contextlib.suppress(OpgraftError, ValueError):
                    cases.check_fit(self.signature, shapes)
                    yield "other sizes", self._at(shapes)

    def untried(self) -> list[str]:
        """Say which dynamic inputs were only ever tried at one size."""
        names = dict.fromkeys(name for (name, _), seen in self._seen.items() if len(seen) == 1)
        return [f"other sizes of input {name!r}: a dynamic axis had only one" for name in names]

    def _generated_feeds(self, attempt: int) -> list[Feed]:
        with contextlib.suppress(OpgraftError):
            return [feed for _, feed in self.generated(attempt)]
        return []

    def _free_inputs(self) -> set[str]:
        """Find the floats that may have any size. Scales and boxes are alike in every attempt."""
        pairs = zip(self._generated_feeds(1), self._generated_feeds(3), strict=False)
        return {n for small, large in pairs for n in small if _peak(large[n]) > 8 * _peak(small[n])}

    def other_values(self) -> Iterator[tuple[str, Feed]]:
        """Yield inputs that may reach what the usual ones have not, the most similar first."""
        first, ranges = self.first[0][1], read_ranges(self.ranges)
        plain = {n: v for n, v in first.items() if np.isscalar(v) or isinstance(v, np.ndarray)}
        singles = {name: np.asarray(value) for name, value in plain.items() if np.size(value) == 1}
        flags = [n for n, v in singles.items() if v.dtype.kind in "biu" and v.item() in (0, 1)]
        for name in flags[:_MOST_FLAGS]:
            flipped = np.asarray(singles[name] == 0, singles[name].dtype)
            low, high = ranges.get(name, (0, 1))
            if low <= flipped.item() <= high:
                yield f"{name} flipped", {**first, name: flipped}
        positive = self._generated_feeds(1)
        yield from (("positive inputs", feed) for feed in positive)
        yield from (("larger inputs", feed) for feed in self._generated_feeds(2))
        if free := self._free_inputs():
            yield from (("negative inputs", _scaled(feed, free, -1)) for feed in positive)
        yield from (("far larger inputs", feed) for feed in self._generated_feeds(3))

    def extremes(self) -> Feeds:
        """Real data has zeros, and pixels or coordinates in the hundreds. Noise has neither."""
        if not self.is_given and (free := self._free_inputs()):
            yield "inputs of zero", _scaled(self.first[0][1], free, 0)
            yield "inputs in the hundreds", _scaled(self.first[0][1], free, 250)


class Tally:
    """Tells whether the results that a value has had say anything about how it is computed."""

    def __init__(self, may_be_constant: bool = False, node: ir.Node | None = None) -> None:
        """The value is an output, or else one that must vary for `node` to have been used."""
        self._may_be_constant, self.node = may_be_constant, node
        self._is_condition = node is not None and node.op_type == "If"
        self._varies, self._finite, self._has_nan, self._floating = False, 0, False, False
        self._ranges: set[tuple[float, float]] = set()
        self.is_one_number = False

    def add(self, value: Any) -> None:
        if self._varies or value is None:
            return
        if isinstance(value, list):
            for item in value:
                self.add(item)
        elif isinstance(value, dict) or np.asarray(value).dtype.kind in "OU":
            self._varies = True
        elif np.size(value):
            self._add_numbers(np.asarray(value))

    def _add_numbers(self, value: Array) -> None:
        good = np.isfinite(value)
        finite = value if good.all() else value[good]
        self._floating, self._finite = is_floating(value), self._finite + finite.size
        if not finite.size or np.isnan(value).mean() > _MOST_NAN:
            self._has_nan = True
            return
        low, high = float(finite.min()), float(finite.max())
        self._ranges.add((low, high))
        self.is_one_number = value.size == 1
        # A network whose units are all dead gives every row its biases.
        same_rows = value.ndim > 1 and len(value) > 1 and (value[1:] == value[0]).all()
        self._varies = len(self._ranges) > 1 or (low < high and not same_rows)

    @property
    def has_only_nan(self) -> bool:
        return self._has_nan and not self._ranges

    @property
    def flaw(self) -> str | None:
        if self.has_only_nan:
            return "largely NaN" if self._finite else _NOT_FINITE
        if self._varies or self._may_be_constant:
            return None
        if not self._ranges:
            return "empty"
        ((low, high),) = self._ranges
        if not (self._floating or self._is_condition) and self._finite < _FEWEST_EQUAL_INTEGERS:
            return None
        return f"{low:g} throughout" if low == high else "the same"

    def gap(self, name: str) -> str:
        if not (node := self.node):
            return f"output {name!r} was {self.flaw} on every input tried, which proves nothing"
        if self._is_condition:
            return f"no input took one of the two branches of node {node.name!r} (If)"
        return f"no input exercised node {node.name!r} ({node.op_type}): its result was {self.flaw}"


class Coverage:
    """Keeps track of which outputs the expected results have put to use."""

    def __init__(self, comparator: Comparator | None) -> None:
        self._comparator = comparator
        self.tallies: dict[str, Tally] = {}
        self._emptiness: list[str | None] = []

    def add(self, expected: Outputs) -> None:
        selected = self._comparator.select(expected) if self._comparator else []
        if self._comparator and selected:
            self._emptiness.append(self._comparator.why_empty(expected))
        for name in expected.keys() - selected:
            self.tallies.setdefault(name, Tally()).add(expected[name])

    @property
    def why_empty(self) -> str | None:
        """What the comparator says, if every result was empty."""
        return self._emptiness[0] if self._emptiness and all(self._emptiness) else None

    def _is_useless(self, tally: Tally) -> bool:
        return tally.flaw == _NOT_FINITE

    @property
    def showed_nothing(self) -> bool:
        if self._emptiness:
            return self.why_empty is not None
        return bool(self.tallies) and all(map(self._is_useless, self.tallies.values()))

    def _gaps(self) -> list[str]:
        return [one.gap(name) for name, one in self.tallies.items() if one.has_only_nan]

    def warnings(self) -> list[str]:
        found = [f"{gap}; check it with other inputs" for gap in self._gaps()]
        return [*found, *filter(None, [self.why_empty])]

    def not_shown(self) -> list[str]:
        flaws = {name: tally.flaw for name, tally in self.tallies.items() if tally.flaw}
        return [f"whether output {n!r} follows the inputs: it was {flaws[n]}" for n in flaws]


class GraphCoverage(Coverage):
    """Runs the reference graph, and also keeps track of its branches and of our nodes in it."""

    def __init__(self, reference: Runnable, comparator: Comparator | None) -> None:
        super().__init__(comparator)
        self.reference, graph = reference, reference.graph.graph
        self._flow = Flow(reference.graph)
        varying = self._flow.downstream(v for v in graph.inputs if not v.is_initializer())
        self._outputs = {editing.name(value): value for value in graph.outputs}
        selected = comparator.select(self._outputs) if comparator else []
        self.tallies = {
            n: Tally(v not in varying) for n, v in self._outputs.items() if n not in selected
        }
        self._inner: dict[str, Tally] = {}
        for node in () if selected else graph:  # a detection has used them all
            value = node.inputs[0] if node.op_type == "If" else node.outputs[0]
            if (node.op_type == "If" or node.domain == nodes.DOMAIN) and value in varying:
                self._inner[editing.name(value)] = Tally(node=node)
        self._nan_on_given: set[str] = set()

    def _is_useless(self, tally: Tally) -> bool:
        return tally.flaw is not None and not tally.is_one_number

    def _unproven(self) -> dict[str, Tally]:
        return {name: tally for name, tally in (self.tallies | self._inner).items() if tally.flaw}

    def trial(self, label: str, feed: Feed) -> Trial:
        inner = [name for name, tally in self._inner.items() if tally.flaw]
        shown = [name for name in inner if name not in feed and name not in self._outputs]
        found = {**feed, **self.reference.run(feed, shown)}
        for name in inner:
            self._inner[name].add(found[name])
        self.add(expected := {name: found[name] for name in self._outputs})
        return Trial(label, feed, expected, origin=None)

    def further_trials(
        self,
        inputs: CheckInputs,
        *,
        fruitless_too: bool = False,
        evaluate: Callable[[Feed], Outputs] | None = None,
    ) -> Iterator[Trial]:
        """Try other values while something is unproven.

        Args:
            fruitless_too: yield those on which the reference stays constant, as a wrong one may.
            evaluate: gives the expected results in place of the reference.
        """
        if inputs.is_given:
            self._nan_on_given = {name for name, one in self.tallies.items() if one.has_only_nan}
        others = inputs.other_values()
        while (before := self._unproven()) and (other := next(others, None)):
            try:
                given = Trial(*other, evaluate(other[1])) if evaluate else None
            except Exception:  # generated inputs may not suit the user's code
                continue
            with contextlib.suppress(OpgraftError):
                own = self.trial(*other)
                still = self._unproven()
                # Such inputs may be far from real ones, so they judge only what needs them.
                judged = self._reached({n: one for n, one in before.items() if n not in still})
                judged = judged or (self._reached(before) if fruitless_too else [])
                trial = given or own
                if expected := {n: trial.expected[n] for n in judged if n in trial.expected}:
                    yield replace(trial, expected=expected, is_realistic=False)

    def _reached(self, tallies: Mapping[str, Tally]) -> list[str]:
        results = (value for one in tallies.values() if one.node for value in one.node.outputs)
        after = self._flow.downstream(results)
        return [name for name, value in self._outputs.items() if name in tallies or value in after]

    def _gaps(self) -> list[str]:
        unproven = self._unproven()
        return [unproven[name].gap(name) for name in sorted(unproven)] + [
            f"output {name!r} is NaN or infinite on the inputs given, so only generated ones count"
            for name in sorted(self._nan_on_given - unproven.keys())
        ]
