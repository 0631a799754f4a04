"""What `verify` compares a model with, and what that comparison can show."""

import abc
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import ArgumentError, MismatchError, MissingFileError, OpgraftError
from opgraft.inputs.files.arrays import assemble, owner, read_arrays
from opgraft.inputs.results import Origin, origin_of, read_origin
from opgraft.inputs.samples import Run, Samples
from opgraft.onnx_model import custom_nodes, editing, tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io.storage import digest, load_model, name_of, path_of
from opgraft.onnx_model.metadata import versioned
from opgraft.onnx_model.passes import cleanup, opset
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import arrays, nodes
from opgraft.runtime.loader import ModelLike
from opgraft.runtime.model import Model
from opgraft.support import files
from opgraft.verification.compare.comparison import Trial
from opgraft.verification.coverage import Coverage, GraphCoverage
from opgraft.verification.judge import Judge
from opgraft.verification.reports import Outputs
from opgraft.verification.runnable import ModelCopy
from opgraft.verification.subjects import Subject, cpu_runtime

# Puts the steps of a recorded recipe around an original again.
Rebuild = Callable[[ir.Model, dict[str, Any]], ir.Model]
Expect = Outputs | Sequence[Outputs] | files.PathLike


def _fits(a: TensorSpec, b: TensorSpec) -> bool:
    names = {a.dtype.name, b.dtype.name}
    converted = names <= {"float32", "float16", "bfloat16"} or tensors.UNKNOWN in (a.dtype, b.dtype)
    if a.kind != b.kind or (len(names) > 1 and not converted):
        return False
    if a.shape is None or b.shape is None:
        return True
    return len(a.shape) == len(b.shape) and all(
        x == y or not (isinstance(x, int) and isinstance(y, int))
        for x, y in zip(a.shape, b.shape, strict=True)
    )


def _check_same_tensors(tested: ir.Model, reference: ir.Model) -> None:
    found, ours, theirs = [], name_of(tested), name_of(reference)
    for role, read in (("input", tensors.input_specs), ("output", tensors.output_specs)):
        own, other = ({spec.name: spec for spec in read(side)} for side in (tested, reference))
        for name in own | other:
            a, b = own.get(name), other.get(name)
            if a is None or b is None:
                found.append(f"{role} {name!r} is only in {ours if a else theirs}")
            elif not _fits(a, b):
                found.append(
                    f"{role} {name!r} is {a.type_text} {a.shape_text} in {ours}, and "
                    f"{b.type_text} {b.shape_text} in {theirs}"
                )
    if found:
        raise ArgumentError(
            f"the tensors of {ours} differ from those of {theirs}:\n  "
            + "\n  ".join(found)
            + "\nName a model with the same inputs and outputs"
        )


def find_original(model: ir.Model, rebuild: Rebuild) -> tuple[ir.Model, str | None]:
    """Follow the conversions back as far as their files are there. Also say why that ended."""
    name, place = name_of(model), path_of(model)
    try:
        if (origin := versioned.read_origin(model, name)) is None:
            return model, None
        if (path := origin.find(place) if place else None) is None:
            return model, f"the place of the model that {name} came from is not known"
        if not path.exists():
            return model, f"{path}, the original of {name}, does not exist"
        if digest(source := load_model(path)) != origin.sha256:
            return model, f"{path} has changed since {name} was converted from it"
        if origin.recipe:
            return rebuild(source, origin.recipe), None
    except OpgraftError as error:
        return model, str(error)
    return find_original(source, rebuild)


@dataclass(frozen=True)
class ReferenceModel:
    source: ir.Model  # as stored
    graph: ir.Model
    is_other_file: bool = False
    warnings: Sequence[str] = ()


def find_reference(subject: Subject, named: ModelLike | None, rebuild: Rebuild) -> ReferenceModel:
    """Take the named model, or else the original, or else the model itself."""
    source = subject.source
    found, obstacle = find_original(source, rebuild) if named is None else (load_model(named), None)
    is_copy = named is not None and not subject.is_engine and digest(found) == digest(source)
    if found is source or is_copy:
        remedy = "Put it back, or name it with `against`"
        notes = [f"the model was not compared with its original: {obstacle}. {remedy}"]
        return ReferenceModel(source, subject.graph, warnings=notes if obstacle else [])
    found = cleanup.cut_like(found, source) if named is None else found
    _check_same_tensors(source, found)
    return ReferenceModel(found, editing.normalized(found), is_other_file=True)


def clipped_like(original: ir.Model, quantised: ir.Model) -> ir.Model:
    """Clip the values that the layers read to the ranges that INT8 was calibrated for.

    Generated inputs lie outside those, so they could not show whether the rest is right.
    """
    copy = ModelCopy(opset.at_opset(original, 13))
    layers = {node.name: node for node in copy.graph}
    for node in (node for node in quantised.graph if node.op_type == "DequantizeLinear"):
        integers, scale, zero = map(editing.constant, (*node.inputs, None)[:3])
        if integers is None and scale is not None and zero is not None and scale.size == 1:
            steps = np.iinfo(zero.dtype.numpy())
            ends = (np.array([steps.min, steps.max], np.float32) - zero.numpy()) * scale.numpy()
            for user, slot in node.outputs[0].uses():
                if layer := layers.get(user.name):
                    clipped = copy.add("Clip", layer.inputs[slot], *ends, before=layer)
                    layer.replace_input_with(slot, clipped)
                    clipped.dtype = ir.DataType.FLOAT
    return copy.model


class Reference(abc.ABC):
    """Gives the expected results. Its lists go into the report."""

    is_independent = True  # of the tested file
    takes_any_inputs = True
    proves_nothing = False

    def __init__(self, name: str, coverage: Coverage) -> None:
        self.description, self.coverage = name, coverage
        self.shown, self.not_shown = [f"it agrees with {name}"], list[str]()
        self.warnings: list[str] = []
        self.hints: list[str] = []  # warnings for a check that fails

    @abc.abstractmethod
    def trial(self, run: Run) -> Trial: ...


class GraphReference(Reference):
    """An ONNX graph, run on the CPU in float32."""

    coverage: GraphCoverage

    def __init__(self, subject: Subject, model: ReferenceModel, judge: Judge) -> None:
        is_named = model.is_other_file or subject.is_engine
        name = name_of(model.source) if is_named else "its own graph"
        super().__init__(name, GraphCoverage(judge.reference, judge.comparator))
        self.is_independent, self.warnings = model.is_other_file, list(model.warnings)
        halves = " in float32" if precisions.has_halves(model.graph) else ""
        ours = "CPU kernel" if judge.reference.kernels else "standard form"
        ours = f" with {ours}" if nodes.custom_nodes(model.graph) else ""
        self.description = f"{name}{halves}, on {cpu_runtime()}{ours}, optimiser off"
        self.shown = [f"it gives the results of {name}"]
        if not self.is_independent:
            self.shown, self.not_shown = _scope_of_a_lone_file(subject)
        if subject.is_calibrated and subject.on_cpu and not self.is_independent:
            self.proves_nothing = True
            self.warnings.append(
                "an INT8 model was compared with itself, which proves nothing; pass `against`"
            )

    def trial(self, run: Run) -> Trial:
        return self.coverage.trial(run.label, run.feed)


def _scope_of_a_lone_file(subject: Subject) -> tuple[list[str], list[str]]:
    """Return what a pass shows, and what it does not."""
    shown, unknown = [], []
    if not subject.on_cpu:
        shown.append("it gives the same results on the GPU as on the CPU")
    elif nodes.custom_nodes(subject.source):
        shown.append("our kernels agree with the file's standard forms")
    for op in custom_nodes.own_operators(subject.source) if subject.on_cpu else ():
        if not op.has_function:
            unknown.append(f"whether the kernel of {op} is right: it has no standard form")
        elif op.library:
            shown.append(f"the kernel of {op} in {op.library.name} agrees with its standard form")
        else:
            unknown.append(
                f"whether your kernel of {op} agrees with its standard form; name its library "
                "in `plugins`"
            )
    if subject.rounding:
        shown.append("rounding each node's result keeps its outputs within the tolerance")
    is_narrow = precisions.precision(subject.source) != "fp32"
    lost = ", or what rounding its weights has cost" if is_narrow else ""
    unknown.append(
        f"whether the graph itself is right{lost}: there is no independent model to compare "
        "it with; name one with `against`"
    )
    return shown or ["it runs, and ONNX Runtime's optimiser does not change its results"], unknown


class EngineReference(Reference):
    def __init__(self, subject: Subject, engine: Model, name: str, judge: Judge) -> None:
        super().__init__(name, Coverage(judge.comparator))
        self._engine, self.description = engine, f"{name}, on {engine.runtime}"
        ours, theirs = ({spec.name for spec in side.outputs} for side in (subject, engine))
        if ours != theirs:
            raise ArgumentError(
                f"only one of the model and {name} has the output {min(ours ^ theirs)!r}; name an "
                "engine with the same inputs and outputs"
            )

    def trial(self, run: Run) -> Trial:
        self.coverage.add(expected := self._engine.run(run.feed))
        return Trial(run.label, run.feed, expected, origin=origin_of(self._engine))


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
    is_whole = arrays.is_float(spec.dtype) and array.dtype.kind in "biu"
    return array.astype(np.float64) if is_whole else array


class SavedReference(Reference):
    """They are read for one run at a time."""

    takes_any_inputs = False

    def __init__(self, subject: Subject, expect: Expect, samples: Samples, judge: Judge) -> None:
        self._specs, self._samples = {spec.name: spec for spec in subject.outputs}, samples
        self._path = Path(expect) if isinstance(expect, str | os.PathLike) else None
        self._given: Sequence[Any] = expect if isinstance(expect, list | tuple) else [expect]
        self._name = f"the results in {self._path}" if self._path else "the results given"
        super().__init__(self._name, Coverage(judge.comparator))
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
        if origin.images not in (self._samples.recipes, ()):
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
        named = any(owner(key, self._specs) for key in found)
        if len(found) == len(self._specs) == 1 and not named:
            found = dict(zip(self._specs, found.values(), strict=True))
        return self._outputs(assemble(found, self._specs, path), str(path))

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
