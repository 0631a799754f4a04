"""The one reader of the inputs that users give: arrays, images, and folders of any size."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from opgraft.engine.profiles import check_names
from opgraft.errors import ArgumentError, FileError, MismatchError, OpgraftError, about, reworded
from opgraft.inputs.files.arrays import assemble
from opgraft.inputs.files.paths import Sample, find_samples, is_image, read_part
from opgraft.inputs.images import options
from opgraft.inputs.images.preprocessing import Preprocessing, image_score
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.runtime.model import check_input_names, prepare_value
from opgraft.support import files

Feed = dict[str, Any]
Inputs = Mapping[str, Any] | files.PathLike | Sequence[Mapping[str, Any] | files.PathLike]

_GIVEN = "given inputs"


class Signature(Protocol):
    """What a model takes, whether or not it is loaded."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def defaults(self) -> tuple[TensorSpec, ...]: ...

    @property
    def limits(self) -> Limits: ...


class InputSource(Protocol):
    """A few realistic inputs, which can be brought to any shape that the model takes."""

    @property
    def label(self) -> str:
        """What the inputs are, such as "sample photographs"."""

    def samples(self) -> Iterator[tuple[str, Feed]]:
        """Yield each input with its label, at its own size or the nearest that the model takes."""

    def variations(self) -> Iterator[tuple[str, Feed]]:
        """Yield inputs of other sizes, and a batch above one, as far as the model takes them."""

    def fill(self, shapes: Mapping[str, Shape], attempt: int = 0) -> Feed:
        """Return inputs of exactly these shapes. Each attempt gives other values."""


@dataclass(frozen=True)
class Run:
    """The inputs of one run, and the files that they came from."""

    label: str
    feed: Feed
    number: int = 0
    members: list[Sample] = field(default_factory=list)
    # If each member is one row of a batch, its size. The last member fills the rows left over.
    rows: int | None = None
    error: OpgraftError | None = None  # why its files cannot be used


class Samples:
    """A user's inputs, divided into runs. Files are read one run at a time, on every pass.

    Iterating gives (label, inputs by name). A file that is broken, or does not suit the model, is
    an error.

    Args:
        inputs: arrays by name, a list of those, or the paths of files and folders.
        normalize: for images, "imagenet", "MEAN:STD" or (mean, std).
        resize: for images, the (height, width) to use where the model leaves them open.
        outputs: the model's outputs, if each image needs results of its own. Images then share a
            batch only if the batch is the first axis of every output.
    """

    def __init__(
        self,
        inputs: Inputs,
        model: Signature,
        *,
        normalize: options.Normalize = None,
        resize: options.Resize = None,
        outputs: Sequence[TensorSpec] = (),
    ) -> None:
        self._model, self._detections = model, getattr(model, "detections", None)
        self._specs = {spec.name: spec for spec in (*model.inputs, *model.defaults)}
        self._needed = [spec.name for spec in model.inputs if not spec.optional]
        self._scores = {n: image_score(self._specs[n]) for n in self._needed or self._specs}
        self._normalization = options.read_normalize(normalize)
        self._size = options.read_resize(resize)
        self.files: list[Sample] = []
        self.many = False  # whether the results belong in a folder
        self.steps: dict[Path, list[str]] = {}  # what single images needed
        self._given: list[Feed] = []
        listed: Sequence[Any] = inputs if isinstance(inputs, list | tuple) else [inputs]
        if listed and all(isinstance(entry, Mapping) for entry in listed):
            self._given = [dict(entry) for entry in listed]
        elif listed and all(isinstance(entry, str | os.PathLike) for entry in listed):
            paths, known = [os.fspath(entry) for entry in listed], list(self._specs)
            takes_images = bool(normalize or resize) or 2 in self._scores.values()
            self.files, self.many = find_samples(paths, self._needed, known, takes_images)
        else:
            names = ", ".join(f"{spec.name!r}: ..." for spec in model.inputs)
            raise ArgumentError(
                f"inputs must be a dict such as {{{names}}}, a list of such dicts, or the paths of "
                f"NumPy files or images, got {type(inputs).__name__ if listed else 'an empty list'}"
            )
        self._names_differ = len({sample.path.name for sample in self.files}) == len(self.files)

        # By the name that the user gave, if any.
        named = dict.fromkeys(name for s in self.files for name, path in s.parts if is_image(path))
        if not named:
            options.refuse_without_images(normalize, resize)
        check_names(filter(None, named), list(self._specs.values()))
        self._images = {name: self._plan(name or self._likeliest(named)) for name in named}
        self._batch = max((target.rows for target in self._images.values()), default=1)
        self._is_shared = self._batch > 1 and all(map(self._has_a_row_each, outputs))
        size = self._batch if self._is_shared else 1
        images = [sample for sample in self.files if is_image(sample.path)]
        self._groups = [[sample] for sample in self.files if not is_image(sample.path)]
        self._groups += [images[start : start + size] for start in range(0, len(images), size)]

    def _likeliest(self, taken: Collection[str | None]) -> str:
        scores = self._scores
        if not (free := [name for name in scores if name not in taken] or list(scores)):
            raise ArgumentError("the model has no inputs; give an empty file from np.savez(path)")
        best = max(scores[name] for name in free)
        first, *others = (name for name in free if scores[name] == best)
        if best and others:
            raise ArgumentError(
                f"both {first!r} and {others[0]!r} could take an image; say which gets which, by "
                f"giving `inputs` both {first}=FILE and {others[0]}=FILE"
            )
        return first

    def _plan(self, name: str) -> Preprocessing:
        limits, profiles = self._model.limits, getattr(self._model, "profiles", ())
        form = self._detections and self._detections.input
        stated = form if form and form.name == name else None
        spec = self._specs[name]
        return Preprocessing(spec, limits, profiles, self._normalization, self._size, stated)

    def _has_a_row_each(self, output: TensorSpec) -> bool:
        """Whether an output declares the images' batch as its first axis."""
        names = [target.spec.shape[0] for target in self._images.values() if target.spec.shape]
        first = output.shape[0] if output.is_plain and output.shape else None
        return first is not None and first in (self._batch, *names)

    def __len__(self) -> int:
        """Count the runs, those of broken files too."""
        return len(self._given or self._groups)

    def __iter__(self) -> Iterator[tuple[str, Feed]]:
        return self.take(range(len(self)))

    def take(self, numbers: Iterable[int]) -> Iterator[tuple[str, Feed]]:
        """Read only the runs with these numbers, in this order."""
        for run in self.runs(numbers):
            if run.error:
                raise reworded(run.error, about(run.members[0].path, run.error))
            yield run.label, run.feed

    def check(self) -> None:
        """Read every file once, and raise one error that names all the bad ones."""
        errors = [(s.path, run.error) for run in self.runs() if run.error for s in run.members]
        if errors:
            raise reworded(errors[0][1], "\n".join(about(*pair) for pair in errors))

    def runs(self, numbers: Iterable[int] | None = None) -> Iterator[Run]:
        """Like `take`, but a bad file among many gives a run with an `error`."""
        for number in range(len(self)) if numbers is None else numbers:
            if self._given:
                label = f"sample {number}" if len(self) > 1 else _GIVEN
                yield Run(label, dict(self._given[number]), number)
                continue
            # Images that keep their own sizes cannot share a batch.
            by_size: dict[object, dict[Sample, Feed]] = {}
            for sample in self._groups[number]:
                try:
                    feed = self._read(sample)
                except OpgraftError as error:
                    yield Run(sample.path.name, {}, number, [sample], error=self._set_aside(error))
                else:
                    shapes = tuple(getattr(value, "shape", None) for value in feed.values())
                    by_size.setdefault(shapes, {})[sample] = feed
            yield from (self._run(number, alike) for alike in by_size.values())

    def _read(self, sample: Sample) -> Feed:
        arrays: Feed = {}
        for name, path in sample.parts:
            if is_image(path):
                tensor, self.steps[path] = self._images[name].read(path)
                found = {self._images[name].spec.name: tensor}
            else:
                found = read_part((name, path), self._needed, list(self._specs))
            if twice := arrays.keys() & found.keys():
                raise ArgumentError(
                    f"input {min(twice)!r} is given twice; for many runs, save the inputs of each "
                    "in one .npz file, and give the folder of those files"
                )
            arrays |= found
        return assemble(arrays, self._specs, sample.path)

    def _run(self, number: int, read: Mapping[Sample, Feed]) -> Run:
        """Join samples that differ only in their images, and repeat the last to fill the batch."""
        members, feeds = list(read), list(read.values())
        first, feed = members[0].path, dict(feeds[0])
        for target in self._images.values() if is_image(first) else ():
            if target.rows > 1:
                filled = [*feeds, *[feeds[-1]] * target.rows][: target.rows]
                feed[target.spec.name] = np.concatenate([f[target.spec.name] for f in filled])
        label = _and_more(first.name if self._names_differ else str(first), len(members))
        try:
            if self._detections:
                self._detections.check_pixels(feed)
            for spec in check_input_names(self._model.inputs, feed, self._model.defaults):
                prepare_value(spec, feed[spec.name])
        except OpgraftError as error:
            return Run(label, {}, number, members, error=self._set_aside(error))
        rows = self._batch if self._is_shared and is_image(first) else None
        return Run(label if len(self.files) > 1 else _GIVEN, feed, number, members, rows)

    def _set_aside(self, error: OpgraftError) -> OpgraftError:
        """One bad file does not keep others from being used. A traceback would keep its arrays."""
        if len(self.files) < 2:
            raise error
        return reworded(error, str(error))

    def failure(self, error: OpgraftError) -> OpgraftError:
        """Return the error to record for a run that has failed. With no other files, raise it."""
        # Many models declare any size, and work at only one.
        own_size = self._images and not any(any(one.size) for one in self._images.values())
        if own_size and not isinstance(error, FileError | MismatchError):
            advice = "The image was not resized; if the model needs another size, pass `resize`"
            error.args = (f"{error}\n{advice}",)
        return self._set_aside(error)

    @property
    def recipes(self) -> tuple[str, ...]:
        """Say what is done to every image."""
        return tuple(f"{target.spec.name}: {target}" for target in self._images.values())

    @property
    def preparation(self) -> list[str]:
        """Say what was done to single images that have been read, and then to all of them."""
        needed_by: dict[str, list[Path]] = {}
        for path, steps in self.steps.items():
            for step in steps:
                needed_by.setdefault(step, []).append(path)
        lines = [
            f"{_and_more(paths[0].name, len(paths))}: {step}"
            for step, paths in sorted(needed_by.items(), key=lambda s: s[0].startswith("resized"))
        ] + list(self.recipes)
        if self._batch > 1:
            shared = "the last of a short one is repeated"
            how = shared if self._is_shared else "each image fills one alone"
            lines.append(f"the model takes batches of {self._batch} images, so {how}")
        return lines


def _and_more(first: str, count: int) -> str:
    return f"{first} and {count - 1} more" if count > 1 else first
