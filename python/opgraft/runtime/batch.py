"""Runs a model over many input files, where one bad file must not lose the others' results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opgraft import files
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.runtime.array_files import Sample, write_arrays
from opgraft.runtime.model import InputConversion, Model
from opgraft.runtime.values import describe


@dataclass
class Outcome:
    input: str
    output: str
    conversions: list[InputConversion] = field(default_factory=list)
    tensors: dict[str, str] = field(default_factory=dict)
    error: str | None = None


def destinations(
    samples: Sequence[Sample], output: Path, many: bool, *protected: Path
) -> list[Path]:
    """Name each run's output file, and refuse any that would replace an input or another output."""
    paths = [output / f"{sample.path.stem}.npz" for sample in samples] if many else [output]
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise ArgumentError(
            f"{twice[0]} would replace an input or another result; give the input files "
            "different names"
        )
    with files.job():
        files.protect(*protected, *(path for sample in samples for _, path in sample.parts))
        files.check_outputs(*paths)
    return paths


def run_samples(
    model: Model, samples: Sequence[Sample], paths: Sequence[Path]
) -> Iterator[Outcome]:
    names = model.input_names
    for sample, path in zip(samples, paths, strict=True):
        outcome = Outcome(str(sample.path), str(path))
        try:
            outputs = model.run(sample.read(names), on_conversion=outcome.conversions.append)
            write_arrays(path, outputs)
            outcome.tensors = {name: describe(value) for name, value in outputs.items()}
        except OpgraftError as error:
            if len(samples) == 1:
                raise
            outcome.error = str(error)
        yield outcome
