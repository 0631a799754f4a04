"""Generates the inputs on which a model is verified or timed when the user gives none."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opgraft.engine import profiles
from opgraft.engine.plan import Manifest
from opgraft.errors import ArgumentError, FileError, MissingFileError, RunError, reworded
from opgraft.inputs.generated.shapes import default_shapes
from opgraft.inputs.generated.values import Ranges, make_inputs, read_ranges
from opgraft.inputs.samples import InputSource, Signature
from opgraft.onnx_model.io.storage import digest, load_model
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base.arrays import Array
from opgraft.runtime.model import check_input_names
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support import files

_LEVELS = ("min", "opt", "max")
_GENERATED = "generated inputs"
GENERATED_ADVICE = "The inputs were generated; pass real ones as `inputs`"


def source_of(
    engine: files.PathLike, manifest: Manifest | None, given: files.PathLike | None
) -> ir.Model:
    """Find the ONNX model that an engine was built from."""
    if given is None and manifest and manifest.source.path:
        recorded = files.as_path(engine, "engine").resolve().parent / manifest.source.path
        given = recorded if recorded.is_file() else None
    if given is None:
        raise MissingFileError(
            f"cannot find the ONNX model that {engine} was built from; name it with `onnx_path`"
        )
    source = load_model(given)
    if manifest and digest(source) != manifest.source.sha256:
        raise FileError(
            f"{given} is not the model that {engine} was built from; name that one with "
            "`onnx_path`, or rebuild the engine"
        )
    return source


def findable_source(engine: EngineModel, path: files.PathLike) -> ir.Model | None:
    with contextlib.suppress(FileError):
        return source_of(path, engine.manifest, None)
    return None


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
    wanted: Sequence[profiles.Profile], limits: Limits, levels: Sequence[str] = _LEVELS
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


def generate(
    model: Signature,
    source: ir.Model,
    shapes: profiles.Shapes,
    *,
    attempt: int = 0,
    ranges: Ranges = None,
    images: InputSource | None = None,
) -> Iterator[tuple[str, dict[str, Array]]]:
    """Yield (label, inputs) at each distinct point of the given profiles, or the engine's own."""
    wanted, ends, specs = profiles.read_profiles(shapes), read_ranges(ranges), _tensor_inputs(model)
    if isinstance(model, EngineModel):
        wanted = [model.profiles[0] | p for p in wanted] if shapes else model.profiles
    profiles.check_names([*ends, *(name for profile in wanted for name in profile)], model.inputs)
    for label, extents in points(wanted, model.limits):
        check_shapes(specs, extents)
        sizes = default_shapes(source, extents) | extents
        inputs = make_inputs(specs, sizes, source, attempt=attempt, ranges=ends)
        if images:
            label = label.replace(_GENERATED, images.label)
            inputs |= images.fill({name: np.shape(v) for name, v in inputs.items()}, attempt)
        by_value = [spec for spec in model.inputs if spec not in specs]
        yield label, inputs | made_of_values(by_value, extents, ends)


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
