"""Runs a model over many input files, where one bad file must not lose the others' results."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.inputs.files.arrays import write_arrays
from opgraft.inputs.files.paths import Sample
from opgraft.inputs.files.results import origin_of
from opgraft.inputs.samples import Samples
from opgraft.runtime.model import InputConversion, Model, describe
from opgraft.support import files


@dataclass
class Outcome:
    input: str
    output: str
    conversions: list[InputConversion] = field(default_factory=list)
    tensors: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    kind: str | None = None  # of the error
    preparation: list[str] = field(default_factory=list)  # what this image needed


def result_paths(samples: Samples, output: Path) -> list[Path]:
    """Name each run's output file, and refuse any that would replace an input or another output."""
    paths = [sample.results_in(output) for sample in samples.files] if samples.many else [output]
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise ArgumentError(
            f"{twice[0]} would replace an input or another result; give the input files "
            "different names"
        )
    files.check_outputs(*paths)
    return paths


def run_samples(model: Model, samples: Samples, paths: Sequence[Path]) -> Iterator[Outcome]:
    """Write each sample's results to its path. Images that share a batch each get their own row."""
    places = dict(zip(samples.files, paths, strict=True))
    note, ready = origin_of(model, samples.images.recipes).encode(), deque[Outcome]()

    def finish(sample: Sample) -> Outcome:
        steps = [step for _, path in sample.parts for step in samples.images.steps.get(path, ())]
        ready.append(Outcome(str(sample.path), str(places[sample]), preparation=steps))
        return ready[-1]

    def fail(sample: Sample, error: OpgraftError) -> None:
        if len(places) == 1:
            raise error
        outcome = finish(sample)
        outcome.error, outcome.kind = str(error), error.kind

    for run in samples.runs(fail):
        conversions: list[InputConversion] = []
        waiting = deque(enumerate(run.members))
        try:
            outputs = model.run(run.feed, on_conversion=conversions.append)
            while waiting:
                row, sample = waiting[0]
                own = {n: v[row : row + 1] for n, v in outputs.items()} if run.rows else outputs
                write_arrays(places[sample], own, note)
                outcome = finish(waiting.popleft()[1])
                outcome.conversions = conversions
                outcome.tensors = {name: describe(value) for name, value in own.items()}
        except OpgraftError as error:
            advised = samples.images.advising(error)
            for _, sample in waiting:
                fail(sample, advised)
        yield from ready
        ready.clear()
    yield from ready
