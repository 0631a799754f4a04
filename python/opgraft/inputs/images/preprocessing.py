"""Prepares images for one of a model's inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opgraft.engine.profiles import Profile
from opgraft.errors import ArgumentError
from opgraft.inputs.images.decoding import COLOURS, Size, read_pixels
from opgraft.inputs.images.options import Normalization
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


def image_score(spec: TensorSpec) -> int:
    """2 if the input declares an image's channels, 1 if it could take an image, and else 0."""
    holds_pixels = is_float(spec.dtype) or (spec.dtype.kind in "iu" and spec.dtype != np.int8)
    shape = _declared(spec, ())
    if spec.kind != "tensor" or not holds_pixels or 0 in shape or not (axes := _axes_of(shape)):
        return 0
    if "C" in axes and shape[axes.index("C")] in COLOURS:
        return 2
    # Wide integers with no channels are token ids or indices.
    return int(is_float(spec.dtype) or spec.dtype.itemsize <= 2)


class Preprocessing:
    """How images are prepared for one input. `stated` is what the model's file says about it."""

    def __init__(
        self,
        spec: TensorSpec,
        limits: Limits,
        profiles: Sequence[Profile],
        normalization: Normalization | None,
        resize: tuple[int, int] | None,
        stated: ImageInput | None,
    ) -> None:
        shape = _declared(spec, profiles)
        if not image_score(spec) or not (axes := _axes_of(shape)):
            raise ArgumentError(
                f"input {spec.name!r} is {spec.type_text} {spec.shape_text}, which does not hold "
                "an image of 1, 3 or 4 channels; save an array of that type and shape with "
                "np.save, and give that file"
            )
        self.spec, self.axes, self.normalization, self.stated = spec, axes, normalization, stated
        fixed = {axis: n for axis, n in zip(axes, shape, strict=True) if isinstance(n, int)}
        self.channels = fixed.get("C", 3 if "C" in axes else 1)
        if normalization:
            self._check(normalization)
        own: Size = fixed.get("H"), fixed.get("W")
        self.size = resize or own
        if any(side not in (None, asked) for side, asked in zip(own, self.size, strict=True)):
            raise ArgumentError(
                f"input {spec.name!r} has shape {spec.shape_text}, which fixes another size than "
                f"{self.size[0]}x{self.size[1]}; leave out `resize`"
            )
        self.rows = fixed.get("N", 1)  # the smallest batch that the model takes
        if "N" in axes and "N" not in fixed:
            least = max(min((profile[spec.name].min[0] for profile in profiles), default=1), 1)
            counts = range(least, least + _MOST_ROWS_FOR_A_LIMIT)
            self.rows = next((n for n in counts if limits.allows({spec.name: (n,)})), least)

    def _check(self, given: Normalization) -> None:
        if self.stated:
            raise ArgumentError(
                "a detector normalises its images itself, so `normalize` would do it twice; leave "
                "it out. `opgraft predict` is the easiest way to run a detector on photographs"
            )
        if not is_float(self.spec.dtype):
            raise ArgumentError(
                f"input {self.spec.name!r} is {self.spec.dtype}, which takes pixels as they are; "
                "leave out `normalize`"
            )
        if wrong := {len(given.mean), len(given.std)} - {1, self.channels}:
            raise ArgumentError(
                f"`normalize` has numbers for {max(wrong)} channels, and input {self.spec.name!r} "
                f"is {COLOURS[self.channels]}; give one for each of its channels or one for all, "
                "as in 0.5:0.5"
            )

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
