"""The inputs on which a model is verified or timed when the user gives none."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from opgraft import files
from opgraft.checking import samples
from opgraft.engine import profiles
from opgraft.engine.manifest import Manifest
from opgraft.errors import ArgumentError, FileError
from opgraft.graph.limits import Limits
from opgraft.graph.storage import Source, read_model
from opgraft.graph.tensors import Shape, TensorSpec
from opgraft.ops.arrays import Array
from opgraft.runtime.array_files import InputNames, find_samples
from opgraft.runtime.engine_model import EngineModel
from opgraft.runtime.model import Model, check_shape

_LEVELS = ("min", "opt", "max")
_GIVEN = "given inputs"

Inputs = Mapping[str, Any] | files.PathLike | Sequence[Mapping[str, Any] | files.PathLike]


class Signature(Protocol):
    """What a model takes, whether or not it is loaded."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def input_names(self) -> InputNames: ...

    @property
    def limits(self) -> Limits: ...


def source_of(
    engine: files.PathLike, manifest: Manifest | None, given: files.PathLike | None
) -> Source:
    """Find the ONNX model that an engine was built from."""
    if given is None and manifest and manifest.source.path:
        recorded = files.as_path(engine, "engine").resolve().parent / manifest.source.path
        given = recorded if recorded.is_file() else None
    if given is None:
        raise FileError(
            f"cannot find the ONNX model that {engine} was built from; name it with --onnx"
        )
    source = read_model(given)
    if manifest and source.digest() != manifest.source.sha256:
        raise FileError(
            f"{given} is not the model that {engine} was built from; name that one with --onnx, or "
            "rebuild the engine"
        )
    return source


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


def _inputs(
    model: Signature, source: Source | None, extents: dict[str, Shape], attempt: int
) -> dict[str, Array]:
    by_value = model.value_inputs if isinstance(model, EngineModel) else set()
    specs = [spec for spec in model.inputs if spec.name not in by_value]
    shapes = samples.default_shapes(source.model, extents) if source else {}
    for spec in specs:
        if spec.name in extents:
            check_shape(spec, extents[spec.name])
    inputs = samples.make_inputs(
        specs, shapes | extents, source.model if source else None, attempt=attempt
    )
    for spec in model.inputs:
        if spec.name in by_value:
            inputs[spec.name] = np.array(extents[spec.name], spec.dtype).reshape(
                () if spec.shape == () else -1
            )
    return inputs


def generate(
    model: Signature,
    source: Source | None,
    shapes: profiles.Shapes,
    levels: tuple[str, ...] = _LEVELS,
    *,
    attempt: int = 0,
) -> Iterator[tuple[str, dict[str, Array]]]:
    """Yield (label, inputs) at each distinct point of the given profiles, or the engine's own."""
    wanted = profiles.read_profiles(shapes)
    if isinstance(model, EngineModel):
        wanted = [model.profiles[0] | p for p in wanted] if shapes else model.profiles
    seen = []
    for number, profile in enumerate(wanted):
        profiles.check_names(profile, model.inputs)
        for level in levels:
            extents = _point(profile, level, model.limits)
            if extents in seen:
                continue
            seen.append(extents)
            ranged = any(span.min != span.max for span in profile.values())
            label = level if ranged else "generated inputs"
            yield (
                f"profile {number} {label}" if len(wanted) > 1 else label,
                _inputs(model, source, extents, attempt),
            )


def given(inputs: Inputs, model: Signature) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (label, inputs) for each of the user's samples. Files are read one at a time."""
    listed: Sequence[Any] = inputs if isinstance(inputs, list | tuple) else [inputs]
    if listed and all(isinstance(entry, Mapping) for entry in listed):
        for number, entry in enumerate(listed):
            yield f"sample {number}" if len(listed) > 1 else _GIVEN, dict(entry)
    elif listed and all(isinstance(entry, str | os.PathLike) for entry in listed):
        names = model.input_names
        found, _ = find_samples([os.fspath(entry) for entry in listed], names)
        distinct = len({sample.path.name for sample in found}) == len(found)
        for sample in found:
            label = sample.path.name if distinct else str(sample.path)
            yield label if len(found) > 1 else _GIVEN, sample.read(names)
    else:
        names_text = ", ".join(f"{spec.name!r}: ..." for spec in model.inputs)
        raise ArgumentError(
            f"inputs must be a dict such as {{{names_text}}}, a list of such dicts, or the paths "
            f"of NumPy files, got {'an empty list' if not listed else type(inputs).__name__}"
        )


def refuse_both(inputs: object, shapes: profiles.Shapes) -> None:
    if inputs is not None and shapes:
        raise ArgumentError("--shape sizes generated inputs; give either it or --inputs")


def _takes(model: Model, shapes: Mapping[str, Shape]) -> bool:
    if isinstance(model, EngineModel):
        first = model.profiles[0]
        fits = not model.value_inputs and all(first[n].holds(shapes.get(n, (-1,))) for n in first)
    else:
        fits = all(
            s.is_plain and s.name in shapes and s.accepts(shapes[s.name]) for s in model.inputs
        )
    return fits and len(shapes) == len(model.inputs) and model.limits.allows(shapes)


def typical_inputs(
    model: Model,
    path: files.PathLike,
    shapes: profiles.Shapes,
    like: Mapping[str, Shape] | None = None,
) -> dict[str, Array]:
    """Make up inputs at the first profile's optimum, or `like` these if the model takes them."""
    if like and _takes(model, like) and max(map(len, like.values())) <= profiles.MAX_RANK:
        shapes = like
    source = None
    if isinstance(model, EngineModel):
        # The ONNX model only makes the values more lifelike.
        with contextlib.suppress(FileError):
            source = source_of(path, model.manifest, None)
    else:
        source = read_model(path)
    return next(generate(model, source, shapes, ("opt",)))[1]
