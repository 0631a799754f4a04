"""Finds what a model should be compared with, and says what that comparison can show."""

from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from opgraft.errors import ArgumentError, FileError, OpgraftError
from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.io.loading import Source, read_model
from opgraft.onnx_model.metadata import conversion
from opgraft.onnx_model.passes import cutting, rounding
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.support import files
from opgraft.verification.runnable import Runnable


@dataclass(frozen=True)
class Reference:
    runnable: Runnable
    name: str
    is_other_file: bool
    widened: bool  # its half precision is computed in float32
    warnings: list[str] = field(default_factory=list)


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


def check_same_tensors(tested: Source, reference: Source) -> None:
    found = []
    for role, read in (("input", tensors.input_specs), ("output", tensors.output_specs)):
        ours, theirs = ({spec.name: spec for spec in read(s.model)} for s in (tested, reference))
        for name in ours | theirs:
            a, b = ours.get(name), theirs.get(name)
            if a is None or b is None:
                found.append(f"{role} {name!r} is only in {(tested if a else reference).name}")
            elif not _fits(a, b):
                found.append(
                    f"{role} {name!r} is {a.type_text} {a.shape_text} in {tested.name}, and "
                    f"{b.type_text} {b.shape_text} in {reference.name}"
                )
    if found:
        raise ArgumentError(
            f"the tensors of {tested.name} differ from those of {reference.name}:\n  "
            + "\n  ".join(found)
            + "\nName a model with the same inputs and outputs"
        )


def _origin(converted: Source) -> Source | None:
    """Return the model that this one was converted from. It raises if that cannot be had."""
    origin = conversion.read_origin(converted.model, converted.name)
    if origin is None:
        return None
    path = origin.find(converted.path) if converted.path else None
    if path is None:
        raise FileError(f"the place of the model that {converted.name} came from is not known")
    source = read_model(files.check_readable(path, "original"))
    if source.digest() != origin.sha256:
        raise FileError(f"{path} has changed since {converted.name} was converted from it")
    return source


def _original(source: Source) -> tuple[Source, list[str]]:
    """Follow the conversions back as far as their files are there."""
    found = source
    try:
        while earlier := _origin(found):
            found = Source(cutting.cut_like(earlier.model, source.model), earlier.path)
    except OpgraftError as error:
        if found is source:
            cause = str(error).partition(";")[0]
            return source, [
                f"{cause}, so it was not compared with that; put it back, or name it with --against"
            ]
    return found, []


def _is_same(a: Source, b: Source) -> bool:
    return a.model == b.model and (not a.data_files() or a.digest() == b.digest())


def find_reference(
    source: Source, graph: ir.Model, named: files.PathLike | onnx.ModelProto | None, kernels: bool
) -> Reference:
    """`source` and `graph` are the tested model, or the one that an engine was built from."""
    found, warnings = (read_model(named), []) if named is not None else _original(source)
    if named is not None and _is_same(found, source):
        found = source
    if found is not source:
        check_same_tensors(source, found)
        graph = editing.from_proto(found.model)
    halves = rounding.has_halves(graph)
    graph = rounding.widened(graph, rounded=False) if halves else graph
    runnable = Runnable(graph, found.path, kernels=kernels)
    return Reference(runnable, found.name, found is not source, halves, warnings)
