"""Sorts models into tables. All in one table get the same made-up inputs, value for value."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from opgraft.benchmark.signatures import Entrant, Extents
from opgraft.engine import profiles
from opgraft.errors import ArgumentError, reworded
from opgraft.inputs.generated.ranges import Ends
from opgraft.inputs.generated.uses import InputUses, Use
from opgraft.inputs.generated.values import make_inputs, stored_images
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base.arrays import is_float, is_real
from opgraft.verification import cases

Item = TypeVar("Item")


def _alike(a: TensorSpec, b: TensorSpec) -> bool:
    numbers = all(spec.is_plain and is_real(spec.dtype) for spec in (a, b))
    return numbers or a.type_text == b.type_text


@dataclass(frozen=True)
class Member:
    entrant: Entrant
    names: dict[str, str]  # its name for each input of the table's first model

    def own(self, values: Mapping[str, Item]) -> dict[str, Item]:
        return {self.names[name]: value for name, value in values.items()}

    def common(self, values: Mapping[str, Item]) -> dict[str, Item]:
        return {name: values[own] for name, own in self.names.items() if own in values}


def member_beside(first: Entrant, entrant: Entrant) -> Member | None:
    """Pair two models' inputs by name, and those that are left over by their order."""
    firsts, seconds = ({spec.name: spec for spec in e.inputs} for e in (first, entrant))
    if len(firsts) != len(seconds):
        return None
    left_over = iter([name for name in seconds if name not in firsts])
    names = {name: name if name in seconds else next(left_over) for name in firsts}
    alike = all(_alike(firsts[name], seconds[own]) for name, own in names.items())
    return Member(entrant, names) if alike else None


class Table:
    """Raises `ArgumentError` if there are no inputs that all the members take."""

    def __init__(
        self,
        members: Sequence[Member],
        wanted: Sequence[profiles.Profile],
        ranges: Mapping[str, Ends],
    ) -> None:
        self.members, self._first = members, members[0].entrant
        self._by_value = {
            name for m in members for name in m.common(dict.fromkeys(m.entrant.value_inputs))
        }
        self._ranges = self._in_common(ranges)
        sweep = cases.points([self._in_common(p) for p in wanted], self._first.limits)
        self.sizes = [self._complete(given) for _, given in sweep]

    def _in_common(self, values: Mapping[str, Item]) -> dict[str, Item]:
        """A flag may call an input by any member's name for it."""
        merged: dict[str, Item] = {}
        for name, value in (item for m in self.members for item in m.common(values).items()):
            if merged.setdefault(name, value) != value:
                raise ArgumentError(f"{name!r} is set twice, under different names")
        return merged

    def _for(self, member: Member, extents: Mapping[str, Shape]) -> Extents:
        """An ONNX model sees an ordinary vector where its engine sees the values of a shape."""
        own, specs = member.own(extents), member.entrant.inputs
        vectors = set(member.own(dict.fromkeys(self._by_value & extents.keys())))
        return own | {
            spec.name: () if spec.shape == () else (len(own[spec.name]),)
            for spec in specs
            if spec.name in vectors - member.entrant.value_inputs
        }

    def _complete(self, given: Extents) -> Extents:
        """Try each member's own favourite shapes, moved towards what the others take."""
        for member in (member for member in self.members if not member.entrant.engine):
            cases.check_shapes(member.entrant.inputs, self._for(member, given))
        refusal = ArgumentError("no engine has all the inputs that decide shapes")
        for proposer in self.members:
            if len(proposer.entrant.value_inputs) < len(self._by_value):
                continue
            extents = proposer.common(proposer.entrant.typical(self._for(proposer, given)))
            for member in self.members:
                moved = member.entrant.nearest(self._for(member, extents), self._for(member, given))
                extents |= {
                    n: s for n, s in member.common(moved).items() if n not in self._by_value
                }
            try:
                for member in self.members:
                    member.entrant.check(self._for(member, extents))
            except ArgumentError as error:
                refusal = error
            else:
                return extents
        raise refusal

    def _narrowest(self, spec: TensorSpec) -> TensorSpec:
        """Values of the narrowest type reach every member unchanged."""
        same = (s for m in self.members for s in m.entrant.inputs if s.name == m.names[spec.name])
        dtype = min((s.dtype for s in same), key=lambda t: (is_float(t), t.itemsize, t.kind))
        return replace(spec, dtype=dtype)

    def inputs(self, extents: Extents, attempt: int = 0) -> dict[str, Any]:
        """Make up values that suit every member's nodes, such as the smallest vocabulary."""
        maker, *others = sorted(self.members, key=lambda member: member.entrant.graph is None)
        uses: dict[str, list[Use]] = {name: [] for name in extents}
        for member in others:
            if member.entrant.graph:
                sketch = InputUses(member.entrant.graph, self.shapes(member, extents))
                for name, own in member.names.items():
                    uses[name] += sketch.uses(own)
        specs = list(map(self._narrowest, self._first.inputs))
        made = make_inputs(
            [replace(s, name=maker.names[s.name]) for s in specs if s.name not in self._by_value],
            self.shapes(maker, extents),
            maker.entrant.graph,
            attempt=attempt,
            ranges=maker.own(self._ranges),
            other_uses=maker.own(uses),
        )
        by_value = [spec for spec in specs if spec.name in self._by_value]
        return maker.common(made) | cases.made_of_values(by_value, extents, self._ranges)

    def shapes(self, member: Member, extents: Extents) -> Extents:
        return member.own({n: shape for n, shape in extents.items() if n not in self._by_value})

    @property
    def is_pictured(self) -> bool:
        """Whether its inputs are the example images that a detector's file holds."""
        maker = next((member for member in self.members if member.entrant.graph), None)
        graph = maker and maker.entrant.graph
        return bool(maker and graph and stored_images(graph, maker.own(self._ranges)))


def arrange(
    entrants: Sequence[Entrant], wanted: Sequence[profiles.Profile], ranges: Mapping[str, Ends]
) -> list[Table]:
    """Put each model into the first table whose inputs it can share, or else into a new one."""
    specs = list({spec.name: spec for entrant in entrants for spec in entrant.inputs}.values())
    profiles.check_names([*ranges, *(name for profile in wanted for name in profile)], specs)
    tables: list[Table] = []
    for entrant in entrants:
        for number, table in enumerate(tables):
            if member := member_beside(table.members[0].entrant, entrant):
                with contextlib.suppress(ArgumentError):
                    tables[number] = Table([*table.members, member], wanted, ranges)
                    break
        else:
            alone = Member(entrant, {spec.name: spec.name for spec in entrant.inputs})
            try:
                tables.append(Table([alone], wanted, ranges))
            except ArgumentError as error:
                raise reworded(error, f"{entrant.path}: {error}") from error
    return tables
