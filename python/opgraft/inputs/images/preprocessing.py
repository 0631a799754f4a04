"""Prepares images for a model's inputs, and records what was done to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opgraft.engine.profiles import Profile, check_names
from opgraft.errors import ArgumentError, FileError, MismatchError, OpgraftError
from opgraft.inputs.images.decoding import COLOURS, Size, read_pixels
from opgraft.inputs.images.options import (
    Normalization,
    Normalize,
    Resize,
    read_normalize,
    read_resize,
    refuse_without_images,
)
from opgraft.onnx_model.metadata.detector import ImageInput
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Extent, TensorSpec
from opgraft.operators.base.arrays import Array, is_float

_MOST_ROWS_FOR_A_LIMIT = 64


def _is_channels(extent: Extent) -> bool:
    return isinstance(extent, str) and (extent.lower() == "c" or "chan" in extent.lower())


def _axes_of(shape: Sequence[Extent]) -> str | None:
    """Name the axes with the letters N, C, H and W, if an image fits them."""
    fixed = [isinstance(extent, int) for extent in shape]
    if len(shape) == 2:
        # One open axis is a batch of vectors, and so is a single row.
        return "HW" if fixed[0] == fixed[1] and 1 not in shape else None
    if len(shape) not in (3, 4):
        return None
    batch = "N" * (len(shape) - 3)
    for channels in COLOURS:
        if channels in (shape[-3], shape[-1]):
            return f"{batch}CHW" if shape[-3] == channels else f"{batch}HWC"
    if not fixed[-1] and (_is_channels(shape[-1]) or fixed[-3:-1] == [True, True]):
        return f"{batch}HWC"
    if not batch and fixed[1:] == [True, True] and not _is_channels(shape[0]):
        return "NHW"
    return f"{batch}CHW" if not fixed[-3] and (batch or not any(fixed)) else None


def _declared(spec: TensorSpec, profiles: Sequence[Profile]) -> list[Extent]:
    """An engine also fixes each axis to which all of its profiles give one size."""
    shape = list((None,) * 4 if spec.shape is None else spec.shape)
    ends = [end for profile in profiles for end in profile.get(spec.name, ())]
    for axis, sizes in enumerate(zip(*ends, strict=True)):
        if len(set(sizes)) == 1 and len(ends[0]) == len(shape):
            shape[axis] = sizes[0]
    return shape


def _image_score(spec: TensorSpec) -> int:
    """2 if the input declares an image's channels, 1 if it could take an image, and else 0."""
    holds_pixels = is_float(spec.dtype) or (spec.dtype.kind in "iu" and spec.dtype != np.int8)
    shape = _declared(spec, ())
    if spec.kind != "tensor" or not holds_pixels or 0 in shape or not (axes := _axes_of(shape)):
        return 0
    if "C" in axes and shape[axes.index("C")] in COLOURS:
        return 2
    # Wide integers with no channels are token ids or indices.
    return int(is_float(spec.dtype) or spec.dtype.itemsize <= 2)


@dataclass(frozen=True)
class Preprocessing:
    """How images are prepared for one input."""

    spec: TensorSpec
    axes: str
    channels: int
    size: Size
    rows: int  # the smallest batch that the model takes
    normalization: Normalization | None
    stated: ImageInput | None  # what the model's file says about this input

    def __str__(self) -> str:
        sides = "x".join(str(side or "?") for side in self.size)
        size = f" at {sides}" if any(self.size) else " at their own size"
        values = self.normalization or f"from 0 to {self._white}"
        form = f"{self.spec.dtype.name} {self.axes}"
        colours = "BGR" if self.stated and self.stated.bgr else COLOURS[self.channels]
        return f"{colours} images{size}, {values}, as {form}"

    @property
    def _white(self) -> int:
        if self.stated:
            return self.stated.white
        if is_float(self.spec.dtype):
            return self.normalization.white if self.normalization else 1
        return 65535 if self.spec.dtype == np.uint16 else 255

    def read(self, path: Path) -> tuple[Array, list[str]]:
        """Return the tensor, with a batch of one, and what this file needed."""
        pixels, steps = read_pixels(path, self.channels, self.size)
        # Each level is worked out once, in float64, and then looked up.
        brightest = np.iinfo(pixels.dtype).max
        levels = np.arange(brightest + 1)[:, None] * self._white / brightest
        if self.normalization:
            levels = (levels - self.normalization.mean) / self.normalization.std
        table = (levels if is_float(self.spec.dtype) else levels.round()).astype(self.spec.dtype)
        planes = [table[:, c % table.shape[1]][pixels[..., c]] for c in range(self.channels)]
        if self.stated and self.stated.bgr:
            planes.reverse()
        tensor = np.stack(planes, -1 if self.axes.endswith("C") else 0)
        tensor = tensor if "C" in self.axes else tensor[0]
        return tensor[None] if "N" in self.axes else tensor, steps


def _check_normalization(spec: TensorSpec, channels: int, given: Normalization) -> None:
    if not is_float(spec.dtype):
        raise ArgumentError(
            f"input {spec.name!r} is {spec.dtype}, which takes pixels as they are; leave out "
            "`normalize`"
        )
    if wrong := {len(given.mean), len(given.std)} - {1, channels}:
        raise ArgumentError(
            f"`normalize` has numbers for {max(wrong)} channels, and input {spec.name!r} is "
            f"{COLOURS[channels]}; give one for each of its channels or one for all, as in 0.5:0.5"
        )


def _plan_preprocessing(
    spec: TensorSpec,
    limits: Limits,
    profiles: Sequence[Profile],
    normalization: Normalization | None,
    resize: tuple[int, int] | None,
    stated: ImageInput | None,
) -> Preprocessing:
    shape = _declared(spec, profiles)
    if not _image_score(spec) or not (axes := _axes_of(shape)):
        raise ArgumentError(
            f"input {spec.name!r} is {spec.type_text} {spec.shape_text}, which does not hold an "
            "image of 1, 3 or 4 channels; save an array of that type and shape with np.save, and "
            "give that file"
        )
    fixed = {axis: n for axis, n in zip(axes, shape, strict=True) if isinstance(n, int)}
    channels, size = fixed.get("C", 3 if "C" in axes else 1), (fixed.get("H"), fixed.get("W"))
    if normalization and stated:
        raise ArgumentError(
            "a detector normalises its images itself, so `normalize` would do it twice; leave it "
            "out. `opgraft predict` is the easiest way to run a detector on photographs"
        )
    if normalization:
        _check_normalization(spec, channels, normalization)
    if resize and any(own not in (None, asked) for own, asked in zip(size, resize, strict=True)):
        raise ArgumentError(
            f"input {spec.name!r} has shape {spec.shape_text}, which fixes another size than "
            f"{resize[0]}x{resize[1]}; leave out `resize`"
        )
    rows = fixed.get("N", 1)
    if "N" in axes and "N" not in fixed:
        least = max(min((profile[spec.name].min[0] for profile in profiles), default=1), 1)
        counts = range(least, least + _MOST_ROWS_FOR_A_LIMIT)
        rows = next((n for n in counts if limits.allows({spec.name: (n,)})), least)
    return Preprocessing(spec, axes, channels, resize or size, rows, normalization, stated)


class ImageReader:
    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        defaults: Sequence[TensorSpec],
        limits: Limits,
        profiles: Sequence[Profile],
        normalize: Normalize,
        resize: Resize,
        stated: ImageInput | None,
    ) -> None:
        self._stated = stated
        self._specs, self._limits, self._profiles = [*inputs, *defaults], limits, profiles
        self._needed = [spec for spec in inputs if not spec.optional] or self._specs
        self._normalization, self._size = read_normalize(normalize), read_resize(resize)
        self._inputs: dict[str | None, Preprocessing] = {}  # by the name that the user gave, if any
        self.steps: dict[Path, list[str]] = {}  # what single files needed

    @property
    def are_expected(self) -> bool:
        """Whether the options or the model's shapes show that it takes images."""
        return bool(self._normalization or self._size) or 2 in map(_image_score, self._needed)

    def plan(self, names: Iterable[str | None]) -> None:
        """Decide how to prepare images for these inputs. None means the most likely input."""
        given = dict.fromkeys(names)
        if not given:
            refuse_without_images(self._normalization, self._size)
        check_names(filter(None, given), self._specs)
        for name in given:
            named = (spec for spec in self._specs if spec.name == name)
            spec = next(named) if name else self._likeliest(given)
            stated = self._stated if self._stated and self._stated.name == spec.name else None
            self._inputs[name] = _plan_preprocessing(
                spec, self._limits, self._profiles, self._normalization, self._size, stated
            )

    def _likeliest(self, taken: Iterable[str | None]) -> TensorSpec:
        free = [spec for spec in self._needed if spec.name not in taken] or self._needed
        if not free:
            raise ArgumentError("the model has no inputs; give an empty file from np.savez(path)")
        best = max(map(_image_score, free))
        first, *others = (spec for spec in free if _image_score(spec) == best)
        if best and others:
            raise ArgumentError(
                f"both {first.name!r} and {others[0].name!r} could take an image; say which gets "
                f"which, by giving `inputs` both {first.name}=FILE and {others[0].name}=FILE"
            )
        return first

    @property
    def rows(self) -> int:
        """How many images the model takes at once."""
        return max((target.rows for target in self._inputs.values()), default=1)

    def has_a_row_each(self, output: TensorSpec) -> bool:
        """Whether an output declares the images' batch as its first axis."""
        names = [target.spec.shape[0] for target in self._inputs.values() if target.spec.shape]
        first = output.shape[0] if output.is_plain and output.shape else None
        return first is not None and first in (self.rows, *names)

    @property
    def recipes(self) -> list[str]:
        """Say what is done to every image."""
        return [f"{target.spec.name}: {target}" for target in self._inputs.values()]

    def read(self, name: str | None, path: Path) -> dict[str, Array]:
        target = self._inputs[name]
        tensor, self.steps[path] = target.read(path)
        return {target.spec.name: tensor}

    def advising(self, error: OpgraftError) -> OpgraftError:
        """Many models declare any size and work at only one, so a failed run may be due to that."""
        own_size = self._inputs and not any(any(t.size) for t in self._inputs.values())
        if not own_size or isinstance(error, FileError | MismatchError):
            return error
        advice = "The image was not resized; if the model needs another size, pass `resize`"
        error.args = (f"{error}\n{advice}",)
        return error

    def batch(self, feeds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Join runs that differ only in their images, and repeat the last to fill the batch."""
        filled = [*feeds, *[feeds[-1]] * self.rows]
        return dict(feeds[0]) | {
            target.spec.name: np.concatenate([f[target.spec.name] for f in filled[: target.rows]])
            for target in self._inputs.values()
            if target.rows > 1
        }

    def describe(self, shared: bool) -> list[str]:
        """List the steps that single files needed, and then those of all files."""
        needed_by: dict[str, list[Path]] = {}
        for path, steps in self.steps.items():
            for step in steps:
                needed_by.setdefault(step, []).append(path)
        lines = [
            f"{paths[0].name}{f' and {len(paths) - 1} more' * (len(paths) > 1)}: {step}"
            for step, paths in sorted(needed_by.items(), key=lambda s: s[0].startswith("resized"))
        ] + self.recipes
        if self.rows > 1:
            how = "the last of a short one is repeated" if shared else "each image fills one alone"
            lines.append(f"the model takes batches of {self.rows} images, so {how}")
        return lines
