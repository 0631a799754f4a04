"""The one reader of the inputs that users give: arrays, images, and folders of any size."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from opgraft.errors import ArgumentError, OpgraftError, about, reworded
from opgraft.inputs.files.paths import Sample, find_samples, is_image
from opgraft.inputs.images.options import Normalize, Resize
from opgraft.inputs.images.preprocessing import ImageReader
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.runtime.model import InputNames, check_input_names, prepare_value
from opgraft.support import files

Feed = dict[str, Any]
Inputs = Mapping[str, Any] | files.PathLike | Sequence[Mapping[str, Any] | files.PathLike]
OnError = Callable[[Sample, OpgraftError], None]

_GIVEN = "given inputs"


class Signature(Protocol):
    """What a model takes, whether or not it is loaded."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def defaults(self) -> tuple[TensorSpec, ...]: ...

    @property
    def input_names(self) -> InputNames: ...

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
        normalize: Normalize = None,
        resize: Resize = None,
        outputs: Sequence[TensorSpec] = (),
    ) -> None:
        self._model, self._names = model, model.input_names
        self._detections = getattr(model, "detections", None)
        self.images = ImageReader(
            model.inputs,
            model.defaults,
            model.limits,
            getattr(model, "profiles", ()),
            normalize,
            resize,
            self._detections and self._detections.input,
        )
        self.files: list[Sample] = []
        self.many = False  # whether the results belong in a folder
        self._given: list[Feed] = []
        listed: Sequence[Any] = inputs if isinstance(inputs, list | tuple) else [inputs]
        if listed and all(isinstance(entry, Mapping) for entry in listed):
            self._given = [dict(entry) for entry in listed]
        elif listed and all(isinstance(entry, str | os.PathLike) for entry in listed):
            paths = [os.fspath(entry) for entry in listed]
            self.files, self.many = find_samples(paths, self._names, self.images.are_expected)
        else:
            names = ", ".join(f"{spec.name!r}: ..." for spec in model.inputs)
            raise ArgumentError(
                f"inputs must be a dict such as {{{names}}}, a list of such dicts, or the paths of "
                f"NumPy files or images, got {type(inputs).__name__ if listed else 'an empty list'}"
            )
        self._names_differ = len({sample.path.name for sample in self.files}) == len(self.files)
        self.images.plan(
            name for s in self.files for name, path in s.targets(self._names) if is_image(path)
        )
        rows = self.images.rows
        by_row = rows > 1 and all(map(self.images.has_a_row_each, outputs))
        self._rows = rows if by_row else None
        self._groups = list(self._grouped(self._rows or 1))

    def _grouped(self, size: int) -> Iterator[list[Sample]]:
        yield from ([sample] for sample in self.files if not is_image(sample.path))
        images = [sample for sample in self.files if is_image(sample.path)]
        yield from (images[start : start + size] for start in range(0, len(images), size))

    def __len__(self) -> int:
        """Count the runs, those of broken files too."""
        return len(self._given or self._groups)

    def __iter__(self) -> Iterator[tuple[str, Feed]]:
        return self.take(range(len(self)))

    def take(self, numbers: Iterable[int]) -> Iterator[tuple[str, Feed]]:
        """Read only the runs with these numbers, in this order."""
        return ((run.label, run.feed) for run in self.runs(self._raise, numbers))

    def check(self) -> None:
        """Read every file once, and raise one error that names all the bad ones."""
        errors: list[OpgraftError] = []
        for _ in self.runs(lambda sample, error: errors.append(self._with_path(sample, error))):
            pass
        if errors:
            raise reworded(errors[0], "\n".join(map(str, errors)))

    def _raise(self, sample: Sample, error: OpgraftError) -> None:
        raise self._with_path(sample, error)

    def runs(self, on_error: OnError, numbers: Iterable[int] | None = None) -> Iterator[Run]:
        """Like `take`, for callers that need each run's files and deal with bad ones themselves."""
        for number in range(len(self)) if numbers is None else numbers:
            if self._given:
                label = f"sample {number}" if len(self) > 1 else _GIVEN
                yield Run(label, dict(self._given[number]), number)
                continue
            read: dict[Sample, Feed] = {}
            for sample in self._groups[number]:
                try:
                    read[sample] = sample.read(self._names, self.images.read)
                except OpgraftError as error:
                    on_error(sample, _without_traceback(error) if len(self.files) > 1 else error)
            for members in _grouped_by_size(read):
                try:
                    run = self._run(number, members, [read[sample] for sample in members])
                except OpgraftError as error:
                    for sample in members:
                        on_error(sample, _without_traceback(error))
                else:
                    yield run

    def _run(self, number: int, members: list[Sample], feeds: list[Feed]) -> Run:
        first, model = members[0].path, self._model
        feed = self.images.batch(feeds) if is_image(first) else feeds[0]
        if self._detections:
            self._detections.check_pixels(feed)
        for spec in check_input_names(model.inputs, feed, model.defaults):
            prepare_value(spec, feed[spec.name])
        label = first.name if self._names_differ else str(first)
        label += f" and {len(members) - 1} more" * (len(members) > 1)
        rows = self._rows if is_image(first) else None
        return Run(label if len(self.files) > 1 else _GIVEN, feed, number, members, rows)

    def _with_path(self, sample: Sample, error: OpgraftError) -> OpgraftError:
        """Among many files, an error must say which one it is about."""
        return error if len(self.files) == 1 else reworded(error, about(sample.path, error))

    @property
    def preparation(self) -> list[str]:
        """Say what was done to the images that have been read."""
        return self.images.describe(shared=self._rows is not None)


def _without_traceback(error: OpgraftError) -> OpgraftError:
    """A traceback would keep the file's arrays alive."""
    return reworded(error, str(error))


def _grouped_by_size(read: Mapping[Sample, Feed]) -> Iterable[list[Sample]]:
    """Images that keep their own sizes cannot share a batch."""
    alike: dict[object, list[Sample]] = {}
    for sample, feed in read.items():
        shapes = tuple(value.shape for value in feed.values() if isinstance(value, np.ndarray))
        alike.setdefault(shapes, []).append(sample)
    return alike.values()
