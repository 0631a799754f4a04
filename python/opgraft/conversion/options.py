"""Refuses the options of a conversion that make no sense, before any work is done."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from opgraft.errors import ArgumentError, choices
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io.loading import name_of
from opgraft.support.numbers import real_number

PRECISIONS = ("fp32", "fp16", "bf16", "int8")
OPS = ("standard", "custom")
TARGETS = ("cpu",)
MIN_COSINE = 0.99


def check_choice(option: str, given: str | None, known: Sequence[str]) -> None:
    if given is not None and given not in known:
        raise ArgumentError(f"unknown {option} {given!r}; {choices(given, known)}")


def check_precision(precision: str) -> None:
    """Check the precision of an export."""
    if precision == "int8":
        raise ArgumentError(
            "INT8 is calibrated on real inputs; export in fp32, and then run `opgraft convert "
            "MODEL -o int8.onnx --precision int8 --inputs FOLDER`"
        )
    check_choice("precision", precision or "", [name for name in PRECISIONS if name != "int8"])


def read_outputs(outputs: str | Sequence[str]) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(names, Iterable) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"`outputs` must be a list of the names of values, got {outputs!r}")
    return list(names)


def check_inputs(precision: str | None, has_inputs: bool, verify: bool) -> None:
    if precision == "int8" and not has_inputs:
        raise ArgumentError(
            "INT8 is calibrated on real inputs, and generated ones would give it wrong ranges; "
            "pass `inputs`, with a folder of arrays or images such as the model will see"
        )
    if precision != "int8" and has_inputs and not verify:
        raise ArgumentError("`inputs` are for the check that `verify=False` skips; give only one")


def read_min_cosine(
    given: float | None, precision: str | None, verify: bool, tolerance: float | None
) -> float:
    if precision == "int8" and tolerance is not None:
        raise ArgumentError("INT8 is checked by its cosine; give `min_cosine`, not `tolerance`")
    if given is None:
        return MIN_COSINE
    if precision != "int8":
        raise ArgumentError('`min_cosine` needs `precision="int8"`; the others take `tolerance`')
    if not verify:
        raise ArgumentError(
            "`min_cosine` is for the check that `verify=False` skips; give only one"
        )
    if not 0 <= (cosine := real_number("min_cosine", given)) <= 1:
        raise ArgumentError(f"`min_cosine` must be from 0 to 1, such as 0.99, got {given!r}")
    return cosine


def check_source(source: ir.Model, precision: str | None) -> None:
    found = precisions.precision(source)
    if precision == "fp32" and found in ("fp16", "bf16"):
        raise ArgumentError(
            f"{name_of(source)} is in {found}, and its lost digits cannot be restored; export "
            "it again in fp32"
        )
    other_half = {precision, found} == {"fp16", "bf16"}
    if other_half or (precision == "int8" and found != "fp32"):
        raise ArgumentError(
            f"{name_of(source)} is in {found} already; convert the float32 model that it came "
            "from, or export it again in fp32"
        )
