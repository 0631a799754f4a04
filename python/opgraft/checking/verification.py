"""`opgraft.verify`: checks a model against an independent implementation of itself."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgraft import files
from opgraft.checking import cases
from opgraft.checking.comparison import TOLERANCES, Difference, Outputs, compare
from opgraft.engine import profiles
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.graph import functions, nodes, rewrites, tensors
from opgraft.graph.flow import HEAVY_OPS
from opgraft.graph.storage import Source, read_model
from opgraft.ops.arrays import Array
from opgraft.ops.numbers import real_number
from opgraft.ops.record import Record
from opgraft.runtime.array_files import read_one_sample
from opgraft.runtime.engine_model import EngineModel
from opgraft.runtime.loader import ModelLike, load
from opgraft.runtime.model import Model, OnConversion
from opgraft.runtime.ort_model import OrtModel


@dataclass(frozen=True)
class Case:
    label: str
    shapes: dict[str, tuple[int, ...]]
    outputs: list[Difference]


@dataclass(frozen=True)
class Report:
    passed: bool
    tested: str
    reference: str
    tolerance: float
    cases: list[Case]


def on_cpu(source: Source, *, kernels: bool = True) -> OrtModel:
    """Load a copy of a model on the CPU. Without the kernels, the optimiser is off too."""
    model = copy.deepcopy(source.model)
    present = {function.name for function in model.functions if function.domain == nodes.DOMAIN}
    # The file's own functions are what other runtimes run, so they are the ones to check.
    if not kernels and any(node.op_type not in present for node in nodes.custom_nodes(model)):
        functions.add_standard_forms(model)
    return OrtModel(Source(model, source.path), "cpu", kernels=kernels, optimize=kernels)


def compare_with_ties(
    source: Source, inputs: Mapping[str, Any], actual: Outputs, expected: Outputs, tolerance: float
) -> list[Difference]:
    """Compare outputs of `source`, allowing for values that rest on one of its thresholds."""

    def shifted() -> list[Outputs]:
        runs: list[Outputs] = []
        for amount in (tolerance / 4, -tolerance / 4):
            model = copy.deepcopy(source.model)
            if rewrites.shift_thresholds(model, amount):
                with OrtModel(Source(model, source.path), "cpu") as nudged:
                    runs.append(nudged.run(inputs))
        return runs

    scales = (nodes.record_of(node).least_scale for node in nodes.custom_nodes(source.model))
    return compare(actual, expected, tolerance, max(scales, default=Record.least_scale), shifted)


def check_tolerance(given: float | None) -> None:
    if given is not None and not 0 <= real_number("tolerance", given) < math.inf:
        raise ArgumentError(f"tolerance must be a number of 0 or more, got {given!r}")


def _tolerance(model: Model, source: Source) -> float:
    precision: str = tensors.precision(source.model)
    exact = model.device == "cpu" or (
        isinstance(model, EngineModel) and model.manifest and not model.manifest.tf32
    )
    rounds = "standard form" in model.implementations.values() or any(
        node.op_type in HEAVY_OPS for node in nodes.all_nodes(source.model)
    )
    return TOLERANCES["tf32" if precision == "fp32" and rounds and not exact else precision]


def _describe(model: Model) -> str:
    kinds = sorted(set(model.implementations.values()))
    return f"{model.runtime}{' with ' if kinds else ''}{' and '.join(kinds)}"


def verify(
    model: ModelLike,
    inputs: Mapping[str, Any] | list[str] | None = None,
    *,
    device: str = "auto",
    onnx_path: files.PathLike | None = None,
    shapes: profiles.Shapes = None,
    tolerance: float | None = None,
    plugins: Sequence[files.PathLike] = (),
    allow_host_code: bool = False,
    on_conversion: OnConversion = None,
) -> Report:
    """Compare a model with a reference, and report the worst error of each output.

    On the CPU, our kernels are compared with the standard forms. An engine or a GPU provider is
    compared with ONNX Runtime on the CPU. Without `inputs`, valid ones are made up: for an engine,
    at each profile's minimum, optimum and maximum.

    Args:
        inputs: arrays by name, or a list of files as for `--inputs`.
        onnx_path: the engine's ONNX model, if its manifest does not lead to it.
        shapes: the shapes of made-up inputs, as for `opgraft.build`.
        tolerance: replaces the one that suits the model's precision.
    """
    cases.refuse_both(inputs, shapes)
    check_tolerance(tolerance)
    with load(model, device=device, plugins=plugins, allow_host_code=allow_host_code) as tested:
        if isinstance(tested, EngineModel):
            source = cases.source_of(files.as_path(model, "engine"), tested.manifest, onnx_path)
        else:
            source = read_model(onnx_path or model)
        tolerance = _tolerance(tested, source) if tolerance is None else tolerance
        if isinstance(inputs, list):
            inputs = read_one_sample(inputs, [spec.name for spec in tested.inputs])
        results = []
        with on_cpu(source, kernels=tested.device != "cpu") as reference:
            listed = (
                [("given inputs", inputs)]
                if inputs is not None
                else cases.generate(tested, source, shapes)
            )
            for label, feed in listed:
                try:
                    actual: dict[str, Array] = tested.run(feed, on_conversion=on_conversion)
                    expected = reference.run(feed)
                except OpgraftError as error:
                    if inputs is not None:
                        raise
                    raise OpgraftError(
                        f"{error}\nThe inputs were made up; pass --shape or --inputs"
                    ) from error
                differences = compare_with_ties(source, feed, actual, expected, tolerance)
                results.append(
                    Case(
                        label,
                        {n: tuple(getattr(v, "shape", ())) for n, v in feed.items()},
                        differences,
                    )
                )
        passed = all(output.passed for case in results for output in case.outputs)
        plain = ", optimiser off" if tested.device == "cpu" else ""
        return Report(passed, _describe(tested), _describe(reference) + plain, tolerance, results)
