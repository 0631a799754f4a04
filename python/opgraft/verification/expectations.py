"""The reference that `expect` names: results that were saved earlier."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opgraft.errors import ArgumentError, MismatchError, MissingFileError
from opgraft.inputs.files import arrays as array_layout
from opgraft.inputs.files.arrays import read_arrays
from opgraft.inputs.files.results import Origin, read_origin
from opgraft.inputs.samples import Run, Samples
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import arrays
from opgraft.support import files
from opgraft.verification.coverage import Coverage
from opgraft.verification.judge import Trial
from opgraft.verification.references import Reference
from opgraft.verification.reports import Outputs
from opgraft.verification.subjects import Subject

Expect = Outputs | Sequence[Outputs] | files.PathLike


def _as_output(spec: TensorSpec, value: Any, source: str) -> Any:
    if spec.sequence and isinstance(value, np.ndarray) and value.ndim:
        return list(value)
    if spec.kind != "tensor" or value is None:
        return value
    array = arrays.as_array(f"{spec.name!r} in {source}", value)
    if not (array.dtype.kind in "OU" if spec.dtype.kind == "O" else arrays.is_real(array.dtype)):
        raise MismatchError(
            f"output {spec.name!r} is {spec.type_text}, and {source} has {array.dtype} for it; "
            "give the results of this model"
        )
    # Whole numbers written for a float output are not meant to be met exactly.
    return (
        array.astype(np.float64)
        if arrays.is_float(spec.dtype) and array.dtype.kind in "biu"
        else array
    )


class SavedReference(Reference):
    """They are read for one run at a time."""

    takes_any_inputs = False

    def __init__(
        self, subject: Subject, expect: Expect, samples: Samples, coverage: Coverage
    ) -> None:
        self._specs, self._samples = {spec.name: spec for spec in subject.outputs}, samples
        self._path = Path(expect) if isinstance(expect, str | os.PathLike) else None
        self._given: Sequence[Any] = expect if isinstance(expect, list | tuple) else [expect]
        self._name = f"the results in {self._path}" if self._path else "the results given"
        super().__init__(self._name, coverage)
        if self._path and not self._path.is_dir():
            files.check_readable(self._path, "file of expected results")
            if (count := len(samples.files) or len(samples)) > 1:
                raise ArgumentError(
                    f"{self._path} holds the results of one run, and there are inputs for {count}; "
                    "pass as `expect` the folder that `opgraft run` wrote for them"
                )
        elif self._path and not samples.files:
            raise ArgumentError(
                "a folder of results goes with input files of the same names; give those files"
            )
        elif not self._path and not (
            len(self._given) == len(samples) and all(isinstance(e, Mapping) for e in self._given)
        ):
            raise ArgumentError(
                f"`expect` must be a path, or a dict of outputs for each of the {len(samples)} runs"
            )

    def trial(self, run: Run) -> Trial:
        if self._path:
            expected, origin = self._read(run, self._path)
        else:
            expected, origin = self._outputs(self._given[run.number], self._name), Origin()
        if origin.runtime:
            self.description = f"{self._name}, computed in {origin.precision} on {origin.runtime}"
        if origin.images not in (tuple(self._samples.images.recipes), ()):
            self.hints = [
                f"{self._name} came from images that were prepared otherwise "
                f"({'; '.join(origin.images)}); give the same `normalize` and `resize`"
            ]
        self.coverage.add({name: expected[name] for name in expected if name in self._specs})
        return Trial(run.label, run.feed, expected, origin=origin)

    def _read(self, run: Run, place: Path) -> tuple[dict[str, Any], Origin]:
        paths = [sample.results_in(place) for sample in run.members] if place.is_dir() else [place]
        each, origin = [self._read_file(path) for path in paths], read_origin(paths[0])
        if not run.rows:
            return each[0], origin
        rows = [*each, *[each[-1]] * run.rows][: run.rows]
        try:
            return {name: np.concatenate([row[name] for row in rows]) for name in each[0]}, origin
        except (KeyError, ValueError):
            raise MismatchError(
                f"{paths[0]} and the files after it are not rows of one batch; write them again "
                "with `opgraft run`"
            ) from None

    def _read_file(self, path: Path) -> dict[str, Any]:
        if not path.exists():
            raise MissingFileError(f"{path} does not exist; save these results with `opgraft run`")
        found = read_arrays(path)
        named = any(array_layout.owner(key, self._specs) for key in found)
        if len(found) == len(self._specs) == 1 and not named:
            found = dict(zip(self._specs, found.values(), strict=True))
        return self._outputs(array_layout.assemble(found, self._specs, path), str(path))

    def _outputs(self, values: Outputs, source: str) -> dict[str, Any]:
        # `run` leaves out an optional that holds nothing.
        found = {name: None for name, spec in self._specs.items() if spec.optional} | dict(values)
        if not found.keys() & self._specs.keys():
            raise MismatchError(
                f"none of the model's outputs ({', '.join(self._specs)}) is in {source}; give the "
                "results that `opgraft run` saved for these inputs"
            )
        self.warnings += [
            f"output {name!r} is not in {self._name}, so it was not compared; save it with "
            "`opgraft run`"
            for name in self._specs
            if name not in found
        ]
        return {
            name: _as_output(self._specs[name], value, source) if name in self._specs else value
            for name, value in found.items()
        }
