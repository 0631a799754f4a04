"""The inputs on which a model is verified or timed: generated, or varied from given ones."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.engine import profiles
from opgraft.errors import ArgumentError, OpgraftError, RunError, reworded
from opgraft.inputs.generated.shapes import default_shapes
from opgraft.inputs.generated.values import Ranges, make_inputs, read_ranges
from opgraft.inputs.samples import InputSource, Signature
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base.arrays import Array
from opgraft.runtime.model import check_input_names
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.verification.compare.comparison import Trial
from opgraft.verification.reports import Feed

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

_LEVELS = ("min", "opt", "max")
_GENERATED = "generated inputs"
GENERATED_ADVICE = "The inputs were generated; pass real ones as `inputs`"


def _point(profile: profiles.Profile, level: str, limits: Limits) -> dict[str, Shape]:
    """Return a profile's min, opt or max, or the nearest shapes in it that the model allows."""
    wanted: dict[str, Shape] = {name: getattr(span, level) for name, span in profile.items()}
    # The nearest allowed size may lie just outside the profile, so start further and further in.
    for step in (0, *(sign * 2**power for power in range(12) for sign in (-1, 1))):
        start = {
            name: np.clip(np.add(wanted[name], step), span.min, span.max).astype(int).tolist()
            for name, span in profile.items()
        }
        moved = limits.nearest(start, keep=[n for n, s in profile.items() if s.min == s.max])
        if limits.allows(moved) and all(profile[name].holds(moved[name]) for name in moved):
            return moved
    return wanted


def check_shapes(specs: Iterable[TensorSpec], shapes: Mapping[str, Shape]) -> None:
    for spec in specs:
        if spec.name in shapes and not spec.accepts(shapes[spec.name]):
            raise ArgumentError(
                f"input {spec.name!r} must have shape {spec.shape_text}, got {shapes[spec.name]}; "
                "in `shapes`, give every axis, and change only the dynamic ones"
            )


def made_of_values(
    specs: Sequence[TensorSpec], extents: Mapping[str, Shape], ranges: Collection[str]
) -> dict[str, Array]:
    """Make the inputs that decide an engine's shapes. Their "shape" in a profile is their value."""
    for spec in specs:
        if spec.name in ranges:
            raise ArgumentError(
                f"{spec.name!r} decides a shape, so set its values in `shapes`, not `ranges`"
            )
    return {
        spec.name: np.array(extents[spec.name], spec.dtype).reshape(() if spec.shape == () else -1)
        for spec in specs
    }


def points(
    wanted: Sequence[profiles.Profile],
    limits: Limits,
    levels: Sequence[str] = _LEVELS,
) -> Iterator[tuple[str, dict[str, Shape]]]:
    """Yield (label, shapes) at each distinct point of the profiles."""
    seen = []
    for number, profile in enumerate(wanted):
        for level in levels:
            if (extents := _point(profile, level, limits)) not in seen:
                seen.append(extents)
                ranged = any(span.min != span.max for span in profile.values())
                label = level if ranged else _GENERATED
                yield f"profile {number} {label}" if len(wanted) > 1 else label, extents


def _tensor_inputs(model: Signature) -> list[TensorSpec]:
    by_value = model.value_inputs if isinstance(model, EngineModel) else ()
    return [spec for spec in model.inputs if spec.name not in by_value]


def refuse_both(inputs: object, shapes: profiles.Shapes, ranges: Ranges = None) -> None:
    if inputs is not None and shapes:
        raise ArgumentError("`shapes` sizes generated inputs; give either it or `inputs`")
    if inputs is not None and ranges:
        raise ArgumentError("`ranges` is for generated inputs; give either it or `inputs`")


@contextlib.contextmanager
def blaming_made_up_inputs(made_up: bool) -> Iterator[None]:
    """Add to an error that the inputs may be its cause."""
    try:
        yield
    except RunError as error:
        if made_up:
            advice = f"{GENERATED_ADVICE}, or change them with `shapes` and `ranges`"
            raise reworded(error, f"{error}\n{advice}") from error
        raise


def check_fit(model: Signature, extents: Mapping[str, Shape]) -> None:
    """Refuse shapes for all of a model's inputs, if it is known not to take them."""
    check_input_names(model.inputs, extents)
    specs = [spec for spec in _tensor_inputs(model) if spec.name in extents]
    check_shapes(specs, extents)
    model.limits.check({spec.name: extents[spec.name] for spec in specs})
    if isinstance(model, EngineModel):
        profiles.check_shared_dimensions(specs, extents)
        profiles.choose_profile(model.profiles, extents)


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

    def generated(self, attempt: int = 0, shapes: profiles.Shapes = None) -> Feeds:
        """Yield inputs at each distinct point of the given profiles, or the engine's own."""
        signature, images, shapes = self.signature, self.source(), shapes or self.shapes
        wanted, ends = profiles.read_profiles(shapes), read_ranges(self.ranges)
        if isinstance(signature, EngineModel):
            wanted = [signature.profiles[0] | p for p in wanted] if shapes else signature.profiles
        profiles.check_names([*ends, *(name for one in wanted for name in one)], signature.inputs)
        specs = _tensor_inputs(signature)
        for label, extents in points(wanted, signature.limits):
            check_shapes(specs, extents)
            sizes = default_shapes(self.model, extents) | extents
            inputs = make_inputs(specs, sizes, self.model, attempt=attempt, ranges=ends)
            if images:
                label = label.replace(_GENERATED, images.label)
                inputs |= images.fill({name: np.shape(v) for name, v in inputs.items()}, attempt)
            by_value = [spec for spec in signature.inputs if spec not in specs]
            yield label, inputs | made_of_values(by_value, extents, ends)

    def default(self) -> Feeds:
        """The inputs to use when the user gives none."""
        source = self.source()
        if source and not self.shapes and not isinstance(self.signature, EngineModel):
            return source.samples()
        return self.generated()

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
                    check_fit(self.signature, shapes)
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
