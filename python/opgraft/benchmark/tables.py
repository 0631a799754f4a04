"""Sorts models into tables. All models in one table get exactly the same generated inputs."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from opgraft.benchmark.models import Extents, ModelInfo
from opgraft.detection.inputs import input_source
from opgraft.engine.profiles import Profile, check_names
from opgraft.errors import ArgumentError, reworded
from opgraft.inputs.generated.uses import InputUses, Use
from opgraft.inputs.generated.values import Ends, make_inputs
from opgraft.onnx_model.metadata.detector import FLOAT_INPUT
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base.arrays import is_float, is_real
from opgraft.verification import cases

Item = TypeVar("Item")


def _takes_same_values(a: TensorSpec, b: TensorSpec) -> bool:
    numbers = all(spec.is_plain and is_real(spec.dtype) for spec in (a, b))
    return numbers or a.type_text == b.type_text


@dataclass(frozen=True)
class Member:
    info: ModelInfo
    names: dict[str, str]  # its name for each input of the table's first model

    def own(self, values: Mapping[str, Item]) -> dict[str, Item]:
        return {self.names[name]: value for name, value in values.items()}

    def common(self, values: Mapping[str, Item]) -> dict[str, Item]:
        return {name: values[own] for name, own in self.names.items() if own in values}


def _paired_with(first: ModelInfo, info: ModelInfo) -> Member | None:
    """Pair two models' inputs by name, and those that are left over by their order."""
    firsts, seconds = ({spec.name: spec for spec in e.inputs} for e in (first, info))
    # Two layouts of an image would agree only on a meaningless shape, such as (1, 3, 480, 3).
    layouts = {(m.detections and m.detections.input) or FLOAT_INPUT for m in (first, info)}
    if len(firsts) != len(seconds) or len(layouts) > 1:
        return None
    left_over = iter([name for name in seconds if name not in firsts])
    names = {name: name if name in seconds else next(left_over) for name in firsts}
    alike = all(_takes_same_values(firsts[name], seconds[own]) for name, own in names.items())
    return Member(info, names) if alike else None


class Table:
    """Raises `ArgumentError` if there are no inputs that all the members take."""

    def __init__(
        self, members: Sequence[Member], wanted: Sequence[Profile], ranges: Mapping[str, Ends]
    ) -> None:
        self.members, self._first = members, members[0].info
        self._by_value = {
            name for m in members for name in m.common(dict.fromkeys(m.info.value_inputs))
        }
        self._ranges = self._in_common(ranges)
        # The model whose graph guides the generated values.
        self._guide = next((member for member in members if member.info.graph), members[0])
        info = self._guide.info
        images = info.detections.input if info.detections else None
        has_range = images and images.name in self._guide.own(self._ranges)
        metadata = info.graph.metadata_props if info.graph else {}
        self.source = None if has_range else input_source(info, metadata, form=images)
        sweep = cases.points([self._in_common(p) for p in wanted], self._first.limits)
        self.sizes = [self._complete(given) for _, given in sweep]

    def _in_common(self, values: Mapping[str, Item]) -> dict[str, Item]:
        """The user may call an input by the name that it has in any of the models."""
        merged: dict[str, Item] = {}
        for name, value in (item for m in self.members for item in m.common(values).items()):
            if merged.setdefault(name, value) != value:
                raise ArgumentError(f"{name!r} is set twice, under different names")
        return merged

    def _extents_for(self, member: Member, extents: Mapping[str, Shape]) -> Extents:
        """An ONNX model sees an ordinary vector where its engine sees the values of a shape."""
        own, specs = member.own(extents), member.info.inputs
        vectors = set(member.own(dict.fromkeys(self._by_value & extents.keys())))
        return own | {
            spec.name: () if spec.shape == () else (len(own[spec.name]),)
            for spec in specs
            if spec.name in vectors - member.info.value_inputs
        }

    def _complete(self, given: Extents) -> Extents:
        """Try each member's typical shapes, moved towards what the others accept."""
        for member in (member for member in self.members if not member.info.engine):
            cases.check_shapes(member.info.inputs, self._extents_for(member, given))
        refusal = ArgumentError("no engine has all the inputs that decide shapes")
        for proposer in self.members:
            if len(proposer.info.value_inputs) < len(self._by_value):
                continue
            extents = proposer.common(proposer.info.typical(self._extents_for(proposer, given)))
            for member in self.members:
                own, fixed = self._extents_for(member, extents), self._extents_for(member, given)
                moved = member.common(member.info.nearest(own, fixed))
                extents |= {n: shape for n, shape in moved.items() if n not in self._by_value}
            try:
                for member in self.members:
                    model = member.info.engine or member.info
                    cases.check_fit(model, self._extents_for(member, extents))
            except ArgumentError as error:
                refusal = error
            else:
                return extents
        raise refusal

    def _narrowest(self, spec: TensorSpec) -> TensorSpec:
        """Values of the narrowest type reach every member unchanged."""
        same = (s for m in self.members for s in m.info.inputs if s.name == m.names[spec.name])
        dtype = min((s.dtype for s in same), key=lambda t: (is_float(t), t.itemsize, t.kind))
        return replace(spec, dtype=dtype)

    def inputs(self, receiver: Member, extents: Extents, attempt: int = 0) -> dict[str, Any]:
        """Make up values that suit every member's nodes, such as the smallest vocabulary."""
        guide, shapes = self._guide, self.shapes(self._guide, extents)
        uses: dict[str, list[Use]] = {name: [] for name in extents}
        for member in self.members:
            if member.info.graph and member is not guide:
                found = InputUses(member.info.graph, self.shapes(member, extents))
                for name, own in member.names.items():
                    uses[name] += found.uses(own)
        specs = list(map(self._narrowest, self._first.inputs))
        made = make_inputs(
            [replace(s, name=guide.names[s.name]) for s in specs if s.name not in self._by_value],
            shapes,
            guide.info.graph,
            attempt=attempt,
            ranges=guide.own(self._ranges),
            other_uses=guide.own(uses),
        )
        made |= self.source.fill(shapes, attempt) if self.source else {}
        by_value = [spec for spec in specs if spec.name in self._by_value]
        values = cases.made_of_values(by_value, extents, self._ranges)
        return receiver.own(guide.common(made) | values)

    def shapes(self, member: Member, extents: Extents) -> Extents:
        return member.own({n: shape for n, shape in extents.items() if n not in self._by_value})


def arrange(
    infos: Sequence[ModelInfo], wanted: Sequence[Profile], ranges: Mapping[str, Ends]
) -> list[Table]:
    """Put each model into the first table whose inputs it can share, or else into a new one."""
    specs = list({spec.name: spec for info in infos for spec in info.inputs}.values())
    check_names([*ranges, *(name for profile in wanted for name in profile)], specs)
    tables: list[Table] = []
    for info in infos:
        for number, table in enumerate(tables):
            if member := _paired_with(table.members[0].info, info):
                with contextlib.suppress(ArgumentError):
                    tables[number] = Table([*table.members, member], wanted, ranges)
                    break
        else:
            alone = Member(info, {spec.name: spec.name for spec in info.inputs})
            try:
                tables.append(Table([alone], wanted, ranges))
            except ArgumentError as error:
                raise reworded(error, f"{info.path}: {error}") from error
    return tables
