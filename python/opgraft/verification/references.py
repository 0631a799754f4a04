"""What `verify` compares a model with, and what that comparison can show."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.inputs.files.results import Origin, origin_of
from opgraft.inputs.samples import Run
from opgraft.onnx_model import custom_nodes, editing, tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.io.loading import digest, load_model, name_of, path_of
from opgraft.onnx_model.metadata import conversion
from opgraft.onnx_model.passes import cutting, opset, rounding
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import nodes
from opgraft.runtime.loader import ModelLike
from opgraft.runtime.model import Model
from opgraft.verification.compare.comparator import Comparator
from opgraft.verification.coverage import Coverage, GraphCoverage
from opgraft.verification.expectations import Expectations
from opgraft.verification.judge import Trial
from opgraft.verification.reports import Outputs
from opgraft.verification.runnable import Runnable
from opgraft.verification.subjects import Subject, cpu_runtime
from opgraft.verification.variations import CheckInputs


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


def _earlier(converted: ir.Model) -> ir.Model | str | None:
    """Return the model that this one was converted from, if any, or why that cannot be had."""
    name, place = name_of(converted), path_of(converted)
    if (origin := conversion.read_origin(converted, name)) is None:
        return None
    if (path := origin.find(place) if place else None) is None:
        return f"the place of the model that {name} came from is not known"
    if not path.exists():
        return f"{path}, the original of {name}, does not exist"
    if digest(source := load_model(path)) != origin.sha256:
        return f"{path} has changed since {name} was converted from it"
    return source


def find_original(model: ir.Model) -> tuple[ir.Model, str | None]:
    """Follow the conversions back as far as their files are there. Also say why that ended."""
    try:
        while isinstance(earlier := _earlier(model), ir.Model):
            model = earlier
    except OpgraftError as error:
        return model, str(error)
    return model, earlier


@dataclass(frozen=True)
class ReferenceModel:
    source: ir.Model  # as stored
    graph: ir.Model
    is_other_file: bool = False
    warnings: Sequence[str] = ()


def find_reference(subject: Subject, named: ModelLike | None) -> ReferenceModel:
    """Take the named model, or else the original, or else the model itself."""
    source = subject.source
    found, obstacle = find_original(source) if named is None else (load_model(named), None)
    if found is source or (named is not None and digest(found) == digest(source)):
        remedy = "Put it back, or name it with `against`"
        notes = [f"the model was not compared with its original: {obstacle}. {remedy}"]
        return ReferenceModel(source, subject.graph, warnings=notes if obstacle else [])
    found = cutting.cut_like(found, source) if named is None else found
    _check_same_tensors(source, found)
    return ReferenceModel(found, editing.normalized(found), is_other_file=True)


def clipped_like(original: ir.Model, quantised: ir.Model) -> ir.Model:
    """Clip the values that the layers read to the ranges that INT8 was calibrated for.

    Generated inputs lie outside those, so they could not show whether the rest is right.
    """
    model = serde.copy(opset.at_opset(original, 13))
    editor, layers = editing.Editor(model), {node.name: node for node in model.graph}
    for node in quantised.graph:
        for slot, value in enumerate(node.inputs if node.name in layers else ()):
            maker = value.producer() if value else None
            if not maker or maker.op_type != "DequantizeLinear":
                continue
            integers, scale, zero = (
                *map(ir.convenience.get_const_tensor, editing.inputs(maker)),
                None,
            )[:3]
            if integers is not None or scale is None or zero is None:
                continue
            steps = np.iinfo(zero.dtype.numpy())
            ends = (np.float32([steps.min, steps.max]) - zero.numpy()) * np.float32(scale.numpy())
            bounds = [ir.node("Constant", [], {"value_float": float(end)}) for end in ends]
            layer = layers[node.name]
            clip = ir.node("Clip", [layer.inputs[slot], *(bound.outputs[0] for bound in bounds)])
            for added in (*bounds, clip):
                added.name = added.outputs[0].name = editor.fresh("calibrated")
                added.outputs[0].dtype = ir.DataType.FLOAT
            model.graph.insert_before(layer, [*bounds, clip])
            layer.replace_input_with(slot, clip.outputs[0])
    return model


class Reference(abc.ABC):
    description: str
    coverage: Coverage
    is_independent = True  # of the tested file
    takes_any_inputs = True

    @abc.abstractmethod
    def trial(self, run: Run) -> Trial: ...

    def further_trials(self, inputs: CheckInputs) -> Iterator[Trial]:
        """Look for inputs that show what those so far have not."""
        return iter(())

    @property
    def showed_nothing(self) -> bool:
        return self.coverage.showed_nothing

    @abc.abstractmethod
    def warnings(self, failed: bool) -> list[str]: ...

    @abc.abstractmethod
    def scope(self) -> tuple[list[str], list[str]]:
        """Return what a pass shows, and what it does not."""


class GraphReference(Reference):
    """An ONNX graph, run on the CPU in float32."""

    coverage: GraphCoverage

    def __init__(
        self,
        subject: Subject,
        model: ReferenceModel,
        runnable: Runnable,
        comparator: Comparator | None,
    ) -> None:
        self._subject, self._model, self.is_independent = subject, model, model.is_other_file
        self.coverage = GraphCoverage(runnable, comparator)
        which = (
            name_of(model.source) if model.is_other_file or subject.is_engine else "its own graph"
        )
        which += " in float32" if rounding.has_halves(model.graph) else ""
        ours = "CPU kernel" if runnable.kernels else "standard form"
        ours = f" with {ours}" if nodes.custom_nodes(model.graph) else ""
        self.description = f"{which}, on {cpu_runtime()}{ours}, optimiser off"

    def trial(self, run: Run) -> Trial:
        return self.coverage.trial(run.label, run.feed)

    def further_trials(self, inputs: CheckInputs) -> Iterator[Trial]:
        return self.coverage.further_trials(inputs, fruitless_too=self._subject.rounding is None)

    @property
    def _is_int8_against_itself(self) -> bool:
        is_ours = conversion.CALIBRATION_KEY in self._subject.graph.metadata_props
        return is_ours and self._subject.on_cpu and not self.is_independent

    @property
    def showed_nothing(self) -> bool:
        return super().showed_nothing or self._is_int8_against_itself

    def warnings(self, failed: bool) -> list[str]:
        found = [*self._model.warnings, *self.coverage.warnings()]
        if self._is_int8_against_itself:
            found.append(
                "an INT8 model was compared with itself, which proves nothing; pass `against`"
            )
        return found

    def scope(self) -> tuple[list[str], list[str]]:
        if self.is_independent:
            return [f"it gives the results of {name_of(self._model.source)}"], []
        subject, shown, unknown = self._subject, [], []
        if not subject.on_cpu:
            shown.append("it gives the same results on the GPU as on the CPU")
        elif nodes.custom_nodes(subject.source):
            shown.append("our kernels agree with the file's standard forms")
        for op in custom_nodes.own_operators(subject.source) if subject.on_cpu else ():
            if not op.has_function:
                unknown.append(f"whether the kernel of {op} is right: it has no standard form")
            elif op.library:
                shown.append(
                    f"the kernel of {op} in {op.library.name} agrees with its standard form"
                )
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
        return shown or [
            "it runs, and ONNX Runtime's optimiser does not change its results"
        ], unknown


class _Results(Reference):
    """A reference that has outputs and no inner values."""

    def __init__(self, subject: Subject, name: str, comparator: Comparator | None) -> None:
        self._subject, self._name, self.description = subject, name, name
        self.coverage = Coverage(comparator)

    def _trial(self, run: Run, expected: Outputs, origin: Origin) -> Trial:
        own = {spec.name for spec in self._subject.outputs}
        self.coverage.add({name: value for name, value in expected.items() if name in own})
        return Trial(run.label, run.feed, expected, origin=origin)

    def warnings(self, failed: bool) -> list[str]:
        found = [
            f"output {name!r} is {tally.flaw} in {self._name}, which proves nothing; check it with "
            "other inputs"
            for name, tally in self.coverage.tallies.items()
            if tally.has_only_nan
        ]
        found += filter(None, [self.coverage.why_empty])
        if failed and self._subject.is_opaque:
            found.append(
                "the engine's ONNX model was not found, so no witness could run; name it with "
                "`onnx_path`"
            )
        return found

    def scope(self) -> tuple[list[str], list[str]]:
        unknown = [
            f"whether output {name!r} follows the inputs: it was {tally.flaw}"
            for name, tally in self.coverage.tallies.items()
            if tally.flaw
        ]
        return [f"it agrees with {self._name}"], unknown


class EngineReference(_Results):
    def __init__(
        self, subject: Subject, engine: Model, name: str, comparator: Comparator | None
    ) -> None:
        super().__init__(subject, name, comparator)
        self._engine, self.description = engine, f"{name}, on {engine.runtime}"
        ours, theirs = ({spec.name for spec in side.outputs} for side in (subject, engine))
        if ours != theirs:
            raise ArgumentError(
                f"only one of the model and {name} has the output {min(ours ^ theirs)!r}; name an "
                "engine with the same inputs and outputs"
            )

    def trial(self, run: Run) -> Trial:
        return self._trial(run, self._engine.run(run.feed), origin_of(self._engine))


class SavedReference(_Results):
    """`images` says how they are prepared now."""

    takes_any_inputs = False

    def __init__(
        self,
        subject: Subject,
        saved: Expectations,
        images: list[str],
        comparator: Comparator | None,
    ) -> None:
        super().__init__(subject, saved.name, comparator)
        self._saved, self._images, self._origins = saved, tuple(images), set[Origin]()

    def trial(self, run: Run) -> Trial:
        expected, origin = self._saved.read(run)
        if origin.runtime and not self._origins:
            self.description += f", computed in {origin.precision} on {origin.runtime}"
        self._origins.add(origin)
        return self._trial(run, expected, origin)

    def warnings(self, failed: bool) -> list[str]:
        found = super().warnings(failed) + [
            f"output {name!r} is not in {self._name}, so it was not compared; save it with "
            "`opgraft run`"
            for name in sorted(self._saved.absent)
        ]
        earlier = {origin.images for origin in self._origins} - {self._images, ()}
        if failed and earlier:
            found.append(
                f"{self._name} came from images that were prepared otherwise "
                f"({'; '.join(min(earlier))}); give the same `normalize` and `resize`"
            )
        return found
