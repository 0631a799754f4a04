"""Checks that a model can run at the minimum, optimum and maximum of each profile."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from opgraft.engine.profiles import Profile, shape_text
from opgraft.engine.shape_trial import ShapeTrial
from opgraft.errors import ArgumentError
from opgraft.graph import nodes, tensors
from opgraft.graph.limits import Limits
from opgraft.graph.storage import Source
from opgraft.graph.tensors import Shape, TensorSpec

_ENDS = ("minimum", "optimum", "maximum")


def _ends(
    profiles: Sequence[Profile], specs: Sequence[TensorSpec]
) -> Iterator[tuple[str, dict[str, Shape]]]:
    """Yield each different set of the dynamic inputs' shapes, with its name."""
    seen: list[dict[str, Shape]] = [{}]
    for number, profile in enumerate(profiles, 1):
        owner = f"profile {number}'s" if len(profiles) > 1 else "the profile's"
        dynamic = [
            spec.name
            for spec in specs
            if spec.is_dynamic
            and spec.name in profile
            and all(map(spec.accepts, profile[spec.name]))
        ]
        for end in (2, 0, 1):
            if (shapes := {name: profile[name][end] for name in dynamic}) not in seen:
                seen.append(shapes)
                yield f"{owner} {_ENDS[end]}", shapes


def enforce(limits: Limits, profiles: Sequence[Profile], specs: Sequence[TensorSpec]) -> None:
    for name, shapes in _ends(profiles, specs):
        try:
            limits.check(shapes)
        except ArgumentError as error:
            raise ArgumentError(f"at {name}, {error}") from None


def impossible(source: Source, profiles: Sequence[Profile]) -> list[str]:
    """Describe the ends at which a node cannot run. TensorRT accepts many of them."""
    folder = source.path.parent if source.path else Path()
    found: dict[tuple[str, ...], str] = {}
    regardless: set[tuple[str, ...]] | None = None
    for name, shapes in _ends(profiles, tensors.input_specs(source.model)):
        for node, cause in ShapeTrial(source.model, folder, shapes).faults():
            # ONNX is stricter than the runtimes. A fault at any size is no fault of the profile.
            if regardless is None:
                trial = ShapeTrial(source.model, folder, {})
                regardless = {tuple(fault.node.output) for fault in trial.faults()}
            if tuple(node.output) not in regardless:
                sizes = ", ".join(f"{tensor}={shape_text(s)}" for tensor, s in shapes.items())
                found.setdefault(
                    tuple(node.output),
                    f"the model cannot run at {name}, {sizes}: node {nodes.label(node)!r} "
                    f"({node.op_type}) fails, as {cause}",
                )
                break
    return list(found.values())
