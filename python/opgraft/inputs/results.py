"""Runs a model over many input files, and saves the results with a note on how they were computed.

The note is a line of the archive's comment, so NumPy sees nothing but the outputs.
"""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.inputs.files.arrays import write_arrays
from opgraft.inputs.files.paths import Sample
from opgraft.inputs.samples import Samples
from opgraft.onnx_model.analysis.precisions import Precision
from opgraft.onnx_model.metadata import versioned
from opgraft.runtime.model import InputConversion, Model, describe
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support import files

_LINE = re.compile(rb"^opgraft results ([0-9]{1,9}) (.*)$", re.MULTILINE)


class Origin(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Annotated[Literal[1], Field(exclude=True)] = 1  # it stands before the JSON
    runtime: str = ""
    precision: Precision = "fp32"
    tf32: bool = False
    images: tuple[str, ...] = ()  # how they were prepared

    def encode(self) -> bytes:
        return b"opgraft results %d %s" % (self.format_version, self.model_dump_json().encode())


def origin_of(model: Model, images: Sequence[str] = ()) -> Origin:
    manifest = model.manifest if isinstance(model, EngineModel) else None
    return Origin(
        runtime=model.runtime,
        precision=model.precision,
        tf32=manifest.tf32 if manifest else model.device != "cpu",
        images=tuple(images),
    )


def read_origin(path: Path) -> Origin:
    """Results with no note, such as those that NumPy writes, count as float32."""
    if not zipfile.is_zipfile(path):
        return Origin()
    with zipfile.ZipFile(path) as archive:
        line = _LINE.search(archive.comment)
    if not line:
        return Origin()
    text = b'{"format_version": %d, %s' % (int(line[1]), line[2].removeprefix(b"{"))
    return versioned.parse(Origin, text, f"the note in {path}", "write it again with `opgraft run`")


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
    note = origin_of(model, samples.recipes).encode()

    def outcome(sample: Sample, **fields: Any) -> Outcome:
        steps = [step for _, path in sample.parts for step in samples.steps.get(path, ())]
        return Outcome(str(sample.path), str(places[sample]), preparation=steps, **fields)

    for run in samples.runs():
        waiting, conversions = list(run.members), list[InputConversion]()
        try:
            if run.error:
                raise run.error
            outputs = model.run(run.feed, on_conversion=conversions.append)
            for row, sample in enumerate(run.members):
                own = {n: v[row : row + 1] for n, v in outputs.items()} if run.rows else outputs
                write_arrays(places[sample], own, note)
                tensors = {name: describe(value) for name, value in own.items()}
                yield outcome(waiting.pop(0), conversions=conversions, tensors=tensors)
        except OpgraftError as failed:
            error = run.error or samples.failure(failed)
            yield from (outcome(sample, error=str(error), kind=error.kind) for sample in waiting)
