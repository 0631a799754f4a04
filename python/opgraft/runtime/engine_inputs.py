"""Whether an engine takes a run's shapes, and with which profile."""

import math
from collections.abc import Mapping, Sequence

from opgraft.engine.profiles import Profile, shape_text
from opgraft.errors import ArgumentError
from opgraft.graph.tensors import Shape, TensorSpec


def check_shared_dimensions(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape]) -> None:
    seen: dict[str, tuple[str, int]] = {}
    for spec in specs:
        for name, extent in zip(spec.shape or (), shapes[spec.name], strict=False):
            if isinstance(name, str) and seen.setdefault(name, (spec.name, extent))[1] != extent:
                raise ArgumentError(
                    f"dimension {name!r} is {seen[name][1]} in {seen[name][0]!r} but {extent} in "
                    f"{spec.name!r}; they must be equal"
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
        "inputs, or rebuild with a wider --shape"
    )
