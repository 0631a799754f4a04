"""The input sizes at which a model is right, where its declared shapes allow more than that."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from opgraft.errors import ArgumentError, FileError
from opgraft.graph import size_terms
from opgraft.graph.size_terms import Term

KEY = "opgraft.size_limits"
VERSION = 1

_MOST_TERMS = 10_000

Axis = tuple[str, int]  # an input's name, and one of its axes
Shapes = Mapping[str, Sequence[int]]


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
        return [rule for rule in self.rules if not size_terms.holds(rule, sizes)]

    def allows(self, shapes: Shapes) -> bool:
        return not self._broken(self.sizes(shapes))

    def check(self, shapes: Shapes) -> None:
        sizes = self.sizes(shapes)
        if broken := self._broken(sizes):
            given = " and ".join(
                f"{name} is {sizes[name]} (axis {axis} of {tensor!r})"
                for name in size_terms.names(broken[0])
                if name in sizes
                for tensor, axis in self.axes[name][:1]
            )
            raise ArgumentError(
                f"{given}, but the model was exported only for {size_terms.text(broken[0])}; give "
                "sizes within that limit, or export the module again with an example of this size"
            )

    def describe(self) -> list[str]:
        return [size_terms.text(rule) for rule in self.rules]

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
                (len(self._broken(move)), name != size_terms.names(rule)[0], order, move)
                for name in size_terms.names(rule)
                if name in current and name not in fixed
                for order, size in enumerate(self._values(name, current))
                if size_terms.holds(rule, move := current | {name: size}) and move not in seen
            ]
            if not moves:
                break
            current = min(moves, key=lambda move: move[:3])[3]
            seen.append(current)
        return None

    def _values(self, name: str, sizes: Mapping[str, int]) -> list[int]:
        rules = ("and", *(rule for rule in self.rules if name in size_terms.names(rule)))
        values = size_terms.nearby_values(rules, name, sizes)
        # A far bound and a multiple are met together only by a value near that bound.
        for start in [n for n in values if abs(n - sizes[name]) > 32][:8]:
            values += size_terms.nearby_values(rules, name, {**sizes, name: start})
        return sorted(set(values), key=lambda n: (abs(n - sizes[name]), -n))

    def to_json(self) -> dict[str, Any]:
        stored = {"version": VERSION, "sizes": dict(self.axes), "rules": self.rules}
        return dict(json.loads(json.dumps(stored)))

    @classmethod
    def from_json(cls, data: Any, source: str = "the model") -> "Limits":
        """Read what `to_json` wrote. None stands for no limits."""
        if data is None:
            return cls()
        version = data.get("version") if isinstance(data, dict) else None
        if type(version) is int and version > VERSION:
            raise FileError(
                f"{source} stores its size limits in version {version} of their format, and this "
                f"release reads version {VERSION}; upgrade opgraft"
            )
        try:
            if version != VERSION:
                raise ValueError("they have no version")
            return _parse(data.get("sizes"), data.get("rules"))
        except ValueError as error:
            raise _damaged(source, str(error)) from None


def _damaged(source: str, cause: str) -> FileError:
    return FileError(f"the size limits in {source} are damaged ({cause}); export it again")


def _is_axis(place: Any) -> bool:
    return isinstance(place, list) and list(map(type, place)) == [str, int] and place[1] >= 0


def _parse(sizes: Any, rules: Any) -> Limits:
    if not isinstance(sizes, dict) or not isinstance(rules, list):
        raise ValueError("they lack the sizes or the rules")
    for name, places in sizes.items():
        if not (isinstance(places, list) and places and all(map(_is_axis, places))):
            raise ValueError(f"{name[:40]!r} is no axis of an input")
    parsed = tuple(map(size_terms.parse, rules))
    if sum(1 for rule in parsed for _ in size_terms.parts(rule)) > _MOST_TERMS:
        raise ValueError(f"they have more than {_MOST_TERMS} terms")
    for rule in parsed:
        if not isinstance(rule, tuple) or rule[0] not in size_terms.CONDITIONS:
            raise ValueError("a rule is no condition")
        if not (used := size_terms.names(rule)) or not sizes.keys() >= set(used):
            raise ValueError("a rule is not about the listed sizes")
    axes = {name: tuple((tensor, axis) for tensor, axis in at) for name, at in sizes.items()}
    return Limits(axes, parsed)


def read_limits(model: onnx.ModelProto, source: str = "the model") -> Limits:
    stored = next((entry.value for entry in model.metadata_props if entry.key == KEY), "null")
    try:
        data = json.loads(stored)
    except (ValueError, RecursionError):
        raise _damaged(source, "they are not JSON") from None
    return Limits.from_json(data, source)


def record_limits(model: onnx.ModelProto, limits: Limits) -> None:
    """Store the limits in the model, in place of any earlier ones."""
    for entry in [entry for entry in model.metadata_props if entry.key == KEY]:
        model.metadata_props.remove(entry)
    if limits:
        model.metadata_props.add(key=KEY, value=json.dumps(limits.to_json()))
