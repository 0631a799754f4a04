"""The tolerance of each output, which follows from the nodes on the way to it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import ArgumentError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, Flow, only_moves
from opgraft.operators.base import nodes
from opgraft.operators.base.record import Record
from opgraft.support.numbers import real_number

# An element may be off by tolerance * (its own size + the typical size in its part of the output).
TOLERANCES = {"fp32": 2e-4, "tf32": 5e-3, "fp16": 3e-2, "bf16": 1.5e-1, "int8": 0.3, "fp8": 0.4}

_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")


def coarsest(*names: str) -> str:
    return max(names, key=TOLERANCES.__getitem__)


def check_tolerance(given: float | None) -> None:
    if given is not None and not 0 <= real_number("tolerance", given) < math.inf:
        raise ArgumentError(f"`tolerance` must be a number of 0 or more, got {given!r}")


@dataclass(frozen=True)
class OutputTolerance:
    precision: str
    tolerance: float
    least_scale: float = 0.0  # the output is judged as if its values were at least this large
    dtype: np.dtype[Any] | None = None  # as stored; a simulation returns a wider type
    random_node: str | None = None  # the node that makes its values random

    @property
    def factor(self) -> float:
        """The tolerance, as a multiple of the usual one for its precision."""
        return self.tolerance / TOLERANCES[self.precision]

    @property
    def is_8_bit(self) -> bool:
        return self.precision in ("int8", "fp8")

    @property
    def is_float32(self) -> bool:
        return self.precision in ("fp32", "tf32")


Tolerances = dict[str, OutputTolerance]  # by output


def _is_zero(value: ir.Value | None) -> bool:
    return (constant := editing.constant(value)) is not None and not constant.numpy().any()


def _is_random(node: ir.Node) -> bool:
    if node.op_type != "Dropout":
        return node.op_type.startswith(_RANDOM_OPS) and not node.domain
    ratio, training = (*node.inputs, None, None)[1:3]
    return training is not None and not _is_zero(training) and not _is_zero(ratio)


def _random_nodes(model: ir.Model, flow: Flow) -> dict[str, str]:
    """Name the random node behind each output that has one."""
    sources = {
        v: node for node in model.graph.all_nodes() if _is_random(node) for v in node.outputs
    }
    reached = flow.downstream(sources)
    behind = {editing.name(v): sources[reached[v]] for v in model.graph.outputs if v in reached}
    return {name: f"{node.name!r} ({node.op_type})" for name, node in behind.items()}


def _least_scales(model: ir.Model, flow: Flow) -> dict[str, float]:
    """An operator's own scale holds for its results, and not for what is computed from them."""
    scales = {
        value: scale
        for node in nodes.custom_nodes(model)
        if (scale := nodes.record_of(node).least_scale) > Record.least_scale
        for value in node.outputs
    }
    reached = flow.downstream(scales, only_moves)
    return {editing.name(v): scales[reached[v]] for v in model.graph.outputs if v in reached}


def tolerances_of(
    model: ir.Model,
    reference: ir.Model,
    tolerance: float | None = None,
    tf32: bool = False,
    other_precision: str = "fp32",
) -> Tolerances:
    """Only the precisions come from the tested `model`, so that it cannot set its own limits.

    Args:
        tf32: a GPU may round the float32 products, which our standard forms have too.
        other_precision: that of the other side. It counts if it is coarser than all of `model`.
    """
    flow, reference_flow = Flow(model), Flow(reference)
    lowest = precisions.of_values(model, flow)
    products = [n for n in model.graph.all_nodes() if n.op_type in HEAVY_OPS]
    products += nodes.custom_nodes(model)
    rounded = flow.downstream(node.outputs[0] for node in products if tf32)
    random = _random_nodes(reference, reference_flow)
    scales = _least_scales(reference, reference_flow)

    outputs, found = model.graph.outputs, Tolerances()
    own = [coarsest(lowest[value], "tf32" if value in rounded else "fp32") for value in outputs]
    if coarsest(*own, other_precision) not in own:
        own = [other_precision] * len(own)
    for value, precision in zip(outputs, own, strict=True):
        name, dtype = editing.name(value), value.dtype.numpy() if value.dtype else None
        limit = TOLERANCES[precision] if tolerance is None else tolerance
        found[name] = OutputTolerance(
            precision, limit, scales.get(name, 0), dtype, random.get(name)
        )
    return found


def random_output_warnings(tolerances: Tolerances) -> list[str]:
    return [
        f"output {name!r} depends on the random node {one.random_node}, so its values were not "
        "compared; pass the random numbers as an input to check them"
        for name, one in tolerances.items()
        if one.random_node
    ]
