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


def read_outputs(outputs: str | Sequence[str]) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(names, Iterable) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"`outputs` must be a list of the names of values, got {outputs!r}")
    return list(names)


def read_share(option: str, given: float | None, default: float) -> float:
    if not 0 <= (share := default if given is None else real_number(option, given)) <= 1:
        raise ArgumentError(f"`{option}` must be from 0 to 1, such as {default}, got {given!r}")
    return share


def check_int8(
    precision: str | None, inputs: object, min_cosine: object, tolerance: object
) -> None:
    if precision != "int8" and min_cosine is not None:
        raise ArgumentError('`min_cosine` needs `precision="int8"`; the others take `tolerance`')
    if precision == "int8" and inputs is None:
        raise ArgumentError(
            "INT8 is calibrated on real inputs, and generated ones would give it wrong ranges; "
            "pass `inputs`, with a folder of arrays or images such as the model will see"
        )
    if precision == "int8" and tolerance is not None:
        raise ArgumentError("INT8 is checked by its cosine; give `min_cosine`, not `tolerance`")


def refuse_unchecked(**given: object) -> None:
    for option in (option for option in given if given[option] is not None):
        raise ArgumentError(f"`verify=False` skips the check that uses `{option}`; give only one")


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
