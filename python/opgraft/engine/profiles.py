"""Shape profiles: reading them from text or Python, and checking them against a model."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from opgraft.errors import ArgumentError, check_choice
from opgraft.onnx_model.analysis.shapes import ShapeWalker
from opgraft.onnx_model.metadata.detector import Detections
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec, example_shapes, guess_shapes, input_specs
from opgraft.operators.base import nodes
from opgraft.support.numbers import whole_number

MAX_RANK = 8
MAX_EXTENT = 2**31 - 1
MAX_PROFILES = 64
MAX_IMAGE_SIDE = 4096  # in a detector's default profile

_POINTS = ("minimum", "optimum", "maximum")
_ORDER = "the order is min:opt:max"

Value = TypeVar("Value")

# Shapes may be written as for us, trtexec or Polygraphy. A tensor's name can hold any character,
# so an entry is read backwards from its value.
_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(\.[0-9]{0,30})?([eE][-+]?[0-9]{1,3})?")
_QUOTED = re.compile(r"""\s*(['"])(.+)\1\s*[:=]([^'"]*)""", re.DOTALL)
_MOST_COMMAS_IN_AN_ENTRY = 64


def read_entries(text: str, read: Callable[[str], Value | None]) -> list[Value] | None:
    """Read a list with commas. A comma ends an entry only if what precedes it is one."""
    found: list[Value] = []
    pending: list[str] = []
    for part in text.split(","):
        pending.append(part.lstrip() if found and not pending else part)
        if len(pending) > _MOST_COMMAS_IN_AN_ENTRY:
            return None
        if (entry := read(",".join(pending))) is not None:
            found.append(entry)
            pending = []
    return found if found and pending in ([], [""]) else None


def name_and_value(entry: str) -> tuple[str, str] | None:
    """Split NAME=VALUE, or either 'NAME'=VALUE or 'NAME':VALUE."""
    if quoted := _QUOTED.fullmatch(entry):
        return quoted[2], quoted[3]
    name, _, value = entry.rpartition("=")
    return (name, value) if name else None


def _extents(text: str) -> list[float] | None:
    text = text.strip()
    if text in ("", "scalar", "[]"):
        return []
    in_brackets = text[0] + text[-1] in ("[]", "()")
    words = text[1:-1].split(",") if in_brackets else re.split("[xX×]", text)
    stripped = [word.strip() for word in words]
    return list(map(float, stripped)) if all(map(_NUMBER.fullmatch, stripped)) else None


def _split_at_colon(entry: str) -> tuple[str, str] | None:
    """TensorFlow's names end in a colon and a number, which could be taken for a shape."""
    if len(entry) > 1 and entry.endswith(":"):
        return entry[:-1], ""  # a scalar
    for count in (3, 2, 1):
        name, *texts = entry.rsplit(":", count)
        shapes = [_extents(text) for text in texts if text.strip()]
        if name and len(shapes) == count and None not in shapes:
            is_range = count == 3 and len({len(shape or ()) for shape in shapes}) == 1
            if count == 1 or is_range or not texts[0].isdigit():
                return name, ":".join(texts)
    return None


def shape_entry(entry: str) -> tuple[str, list[list[float]]] | None:
    """Read a name with one shape or several."""
    if (split := name_and_value(entry) or _split_at_colon(entry)) is None:
        return None
    shapes = [_extents(part) for part in split[1].split(":")]
    return None if None in shapes else (split[0], [shape or [] for shape in shapes])


def write_entry(name: str, value: object) -> str:
    """Write NAME=VALUE, with the name in quotes if it would be misread without."""
    spellings = (name, f"'{name}'", f'"{name}"')
    readable = (s for s in spellings if read_entries(f"{s}=", shape_entry) == [(name, [[]])])
    return f"{next(readable, name)}={value}"


class Range(NamedTuple):
    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min) and all(
            low <= extent <= high
            for low, extent, high in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        return ":".join(map(shape_text, self))


Profile = dict[str, Range]
Shapes = Mapping[str, Any] | Sequence[Mapping[str, Any]] | str | None


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _shape(name: str, extents: Any) -> Shape:
    if not _is_sequence(extents) or len(extents) > MAX_RANK:
        raise ArgumentError(
            f"a shape of {name!r} must be up to {MAX_RANK} numbers, got {extents!r:.80}"
        )
    shape = tuple(whole_number(f"dimension {i} of {name!r}", e) for i, e in enumerate(extents))
    for axis, extent in enumerate(shape):
        if not 0 <= extent <= MAX_EXTENT:
            raise ArgumentError(
                f"dimension {axis} of {name!r} must be from 0 to {MAX_EXTENT}, got {extent}"
            )
    return shape


def make_range(name: str, value: Any) -> Range:
    """Read (min, opt, max), or one shape that stands for all three."""
    nested = _is_sequence(value) and any(map(_is_sequence, value))
    if nested and len(value) not in (1, 3):
        raise ArgumentError(f"{name!r} needs one shape or three (min, opt, max), got {len(value)}")
    shapes = [_shape(name, extents) for extents in (value if nested else [value])]
    result = Range(*(shapes * 3)[:3])
    if len({len(shape) for shape in result}) > 1:
        raise ArgumentError(f"the min, opt and max of {name!r} must have one rank, got {result}")
    for axis, (low, best, high) in enumerate(zip(*result, strict=True)):
        where = f"in dimension {axis} of {name!r}"
        if low > high:
            raise ArgumentError(f"{where}, the minimum {low} is above the maximum {high}; {_ORDER}")
        if not low <= best <= high:
            raise ArgumentError(f"{where}, the optimum {best} is outside {low} to {high}; {_ORDER}")
    return result


def parse_flags(texts: Iterable[str]) -> list[Profile]:
    """Read `--shape` values. Naming an input again starts another profile.

    An input that is named only once has that range in every profile.
    """
    ranges: dict[str, list[Range]] = {}
    for text in texts:
        if (entries := read_entries(text, shape_entry)) is None:
            raise ArgumentError(
                f"cannot read the shape {text!r:.120}; write NAME=1x3x224x224, or NAME=MIN:OPT:MAX "
                "with three such shapes. Join several inputs with commas"
            )
        for name, shapes in entries:
            ranges.setdefault(name, []).append(make_range(name, shapes))
    count = max(map(len, ranges.values()), default=0)
    for name, listed in ranges.items():
        if len(listed) not in (1, count):
            raise ArgumentError(
                f"{name!r} has {len(listed)} shapes for {count} profiles; give it 1 or {count}"
            )
    return [
        {name: listed[i % len(listed)] for name, listed in ranges.items()} for i in range(count)
    ]


def read_profiles(shapes: Shapes) -> list[Profile]:
    """Read one mapping from input names to shapes, a list of them, or the text of `--shape`."""
    shapes = parse_flags([shapes]) if isinstance(shapes, str) else shapes
    given = [shapes] if isinstance(shapes, Mapping) else shapes or [{}]
    if not isinstance(given, list | tuple) or not all(isinstance(p, Mapping) for p in given):
        raise ArgumentError("shapes must be {name: (min, opt, max)}, or a list of these")
    if len(given) > MAX_PROFILES:
        raise ArgumentError(f"there may be up to {MAX_PROFILES} profiles, got {len(given)}")
    return [{name: make_range(name, value) for name, value in p.items()} for p in given]


def check_names(names: Iterable[str], specs: Sequence[TensorSpec]) -> None:
    known = [spec.name for spec in specs]
    for name in names:
        check_choice("the model has no input", name, known)


def check_shared_dimensions(
    specs: Sequence[TensorSpec], sizes: Mapping[str, Sequence[Any]]
) -> None:
    """`sizes` has an extent or a range for each axis of each input."""
    seen: dict[str, tuple[str, object]] = {}
    for spec in specs:
        for name, size in zip(spec.shape or (), sizes[spec.name], strict=False):
            if isinstance(name, str) and seen.setdefault(name, (spec.name, size))[1] != size:
                raise ArgumentError(
                    f"dimension {name!r} is {seen[name][1]} in {seen[name][0]!r} but {size} in "
                    f"{spec.name!r}; dimensions that share a name must be equal"
                )


def choose_profile(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> int:
    """Of the profiles that hold the shapes, return the one tuned for the nearest size."""

    def misfits(profile: Profile) -> list[str]:
        return [name for name, shape in shapes.items() if not profile[name].holds(shape)]

    def distance(index: int) -> float:
        return sum(
            abs(math.log1p(extent) - math.log1p(best))
            for name, shape in shapes.items()
            for extent, best in zip(shape, profiles[index][name].opt, strict=True)
        )

    fitting = [index for index, profile in enumerate(profiles) if not misfits(profile)]
    if fitting:
        return fitting[0] if len(fitting) == 1 else min(fitting, key=distance)
    lines = [
        f"profile {index} takes {name!r} from {shape_text(profile[name].min)} to "
        f"{shape_text(profile[name].max)}, got {shape_text(shapes[name])}"
        for index, profile in enumerate(profiles)
        for name in misfits(profile)[:1]
    ]
    raise ArgumentError(
        f"the inputs are outside every profile of the engine: {'; '.join(lines)}. Resize the "
        "inputs, or build it again with wider `shapes`"
    )


def _clipped(shape: Shape, low: Shape, high: Shape) -> Shape:
    return tuple(np.clip(shape, low, high).tolist())


def _suggested(
    profile: Profile, specs: Sequence[TensorSpec], examples: Mapping[str, Shape], limits: Limits
) -> Profile:
    """Make up ranges that agree with the profile, from a batch of one to the examples' sizes."""

    def shapes_at(point: int, *sources: Mapping[str, Shape]) -> dict[str, Shape]:
        given = {name: shapes[point] for name, shapes in profile.items()}
        return limits.nearest(guess_shapes(specs, given, *sources, typical), keep=profile)

    typical = guess_shapes(specs, examples)
    batched = (spec.name for spec in specs if spec.shape and not isinstance(spec.shape[0], int))
    low = shapes_at(0, {name: (1, *typical[name][1:]) for name in batched})
    best, high = shapes_at(1), shapes_at(2)
    return {n: Range(low[n], _clipped(best[n], low[n], high[n]), high[n]) for n in low}


def default_profile(model: ir.Model, detections: Detections | None, limits: Limits) -> Profile:
    """Return a range for a detector's input that takes one photograph of any usual size."""
    if detections is None:
        return {}
    specs = input_specs(model)
    names = [detections.input.name] if detections.input else [spec.name for spec in specs]
    images = [s for s in specs if s.name in names and s.is_dynamic and len(s.shape or ()) == 4]

    def shapes_with(side: int) -> dict[str, Shape]:
        wanted = {}
        for spec in images:
            pairs = zip(spec.shape or (), (1, side, side, side), strict=True)
            wanted[spec.name] = tuple(n if isinstance(n, int) else new for n, new in pairs)
        return limits.nearest(wanted)

    low, high = shapes_with(1), shapes_with(MAX_IMAGE_SIDE)
    typical = guess_shapes(images, example_shapes(model), shapes_with(640))
    best = limits.nearest({n: _clipped(typical[n], low[n], high[n]) for n in low})
    return {name: Range(low[name], best[name], high[name]) for name in low}


def complete_profile(
    profile: Profile,
    specs: Sequence[TensorSpec],
    examples: Mapping[str, Shape],
    value_inputs: Collection[str] = (),
    limits: Limits | None = None,
) -> Profile:
    """Check a profile against the inputs, and add the static ones.

    `value_inputs` are inputs whose values decide shapes. Their range is one of values.
    """
    check_names(profile, specs)
    for name in value_inputs:
        if name not in profile:
            raise ArgumentError(
                f"the values of input {name!r} decide a shape, so it needs a range of values; add "
                f"`shapes={write_entry(name, 'MIN:OPT:MAX')!r}` with those values, joined by x"
            )
    shaped = [spec for spec in specs if spec.name not in value_inputs]
    for spec in shaped:
        if spec.name in profile and not all(map(spec.accepts, profile[spec.name])):
            raise ArgumentError(
                f"input {spec.name!r} has shape {spec.shape_text}, which {profile[spec.name]} does "
                "not fit; change only its dynamic dimensions, or export it with more of them"
            )
    if missing := [spec for spec in shaped if spec.is_dynamic and spec.name not in profile]:
        listed = ", ".join(f"{spec.name!r} {spec.shape_text}" for spec in missing)
        ranges = _suggested(profile, shaped, examples, limits or Limits())
        example = ",".join(write_entry(spec.name, ranges[spec.name]) for spec in missing)
        raise ArgumentError(
            f"the dynamic input {listed} has no shape profile; add this, with your own "
            f"min:opt:max:\n  `shapes={example!r}`"
        )
    fixed = guess_shapes(shaped)
    full = {s.name: profile.get(s.name) or make_range(s.name, fixed[s.name]) for s in specs}
    spans = {name: list(map("{}:{}:{}".format, *shapes)) for name, shapes in full.items()}
    check_shared_dimensions(shaped, spans)
    return full


def profile_points(
    profiles: Sequence[Profile], specs: Sequence[TensorSpec]
) -> Iterator[tuple[str, dict[str, Shape]]]:
    """Yield each different set of the dynamic inputs' shapes, with its name."""
    seen: list[dict[str, Shape]] = [{}]
    for number, profile in enumerate(profiles, 1):
        owner = f"profile {number}'s" if len(profiles) > 1 else "the profile's"
        given = [spec for spec in specs if spec.is_dynamic and spec.name in profile]
        dynamic = [spec.name for spec in given if all(map(spec.accepts, profile[spec.name]))]
        for point in (2, 0, 1):
            if (shapes := {name: profile[name][point] for name in dynamic}) not in seen:
                seen.append(shapes)
                yield f"{owner} {_POINTS[point]}", shapes


def check_limits(limits: Limits, profiles: Sequence[Profile], specs: Sequence[TensorSpec]) -> None:
    for name, shapes in profile_points(profiles, specs):
        try:
            limits.check(shapes)
        except ArgumentError as error:
            raise ArgumentError(f"at {name}, {error}") from None


def find_shape_errors(model: ir.Model, profiles: Sequence[Profile]) -> list[str]:
    """Describe the profiles' shapes at which a node cannot run. TensorRT accepts many of them."""
    found: dict[ir.Node, str] = {}
    at_any_size: set[ir.Node] | None = None
    for name, shapes in profile_points(profiles, input_specs(model)):
        for node, cause in ShapeWalker(model, shapes).faults():
            # ONNX is stricter than the runtimes. An error at every size is not the profile's.
            if at_any_size is None:
                at_any_size = {failed for failed, _ in ShapeWalker(model, {}).faults()}
            if node not in at_any_size:
                sizes = ", ".join(f"{tensor}={shape_text(s)}" for tensor, s in shapes.items())
                fault = f"node {nodes.label(node)!r} ({node.op_type}) fails, as {cause}"
                found.setdefault(node, f"the model cannot run at {name}, {sizes}: {fault}")
                break
    return list(found.values())
