"""What each output of a model is held to, from the nodes on the way to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.errors import ArgumentError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, Flow, only_moves
from opgraft.onnx_model.metadata.conversion import read_note
from opgraft.onnx_model.metadata.detector import Detections, read_detections
from opgraft.operators.base import nodes
from opgraft.operators.base.record import Record
from opgraft.support.numbers import real_number
from opgraft.verification.comparison import TOLERANCES, Difference, compare_output, is_finite
from opgraft.verification.noise import excusing_noise

_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")


def check_tolerance(given: float | None) -> None:
    if given is not None and not 0 <= real_number("tolerance", given) < math.inf:
        raise ArgumentError(f"tolerance must be a number of 0 or more, got {given!r}")


@dataclass(frozen=True)
class Standard:
    precision: str
    tolerance: float
    floor: float  # the least scale on which it is judged
    stored: np.dtype[Any] | None
    random_node: str | None
    detections: Detections | None = None  # if it is one of a detector's outputs
    noise: float = 0.0  # the error as a whole that its INT8 conversion accepted

    def judge(
        self,
        name: str,
        actual: Any,
        expected: Any,
        shifted: Sequence[Any] = (),
        nudged: Sequence[Any] = (),
    ) -> Difference:
        if self.random_node:
            sound = is_finite(actual) or not is_finite(expected)
            problem = None if sound else "it holds NaN or infinity"
            found = Difference(name, sound, problem=problem, compared=False)
        else:
            # A tolerance of the user's own is meant as it is written.
            own = self.tolerance == TOLERANCES[self.precision]
            whole = own and self.precision in ("fp32", "fp16") and self.stored == np.float32
            given = self.tolerance, self.floor, shifted, self.stored, nudged if own else ()
            found = compare_output(name, actual, expected, *given, integers=whole)
            if own and self.noise:
                found = excusing_noise(found, actual, expected, self.noise)
        return replace(found, precision=self.precision, tolerance=self.tolerance)


Standards = dict[str, Standard]


def _is_random(node: ir.Node) -> bool:
    if node.op_type != "Dropout":
        return node.op_type.startswith(_RANDOM_OPS) and not node.domain

    def is_zero(value: ir.Value | None) -> bool:
        constant = value and ir.convenience.get_const_tensor(value)
        return isinstance(constant, ir.Tensor | ir.TensorProtoTensor) and not constant.numpy().any()

    ratio, training = (*node.inputs, None, None)[1:3]
    return training is not None and not is_zero(training) and not is_zero(ratio)


def detections_of(model: ir.Model) -> Detections | None:
    return read_detections(model.metadata_props, list(map(editing.name, model.graph.outputs)))


def standards_of(model: ir.Model, tolerance: float | None = None, tf32: bool = False) -> Standards:
    """`tf32`: a GPU may round the float32 products, which our standard forms have too."""
    flow, every = Flow(model), list(model.graph.all_nodes())
    lowest = precisions.of_values(model, flow)
    ours = [node for node in every if node.domain == nodes.DOMAIN]
    products = [node for node in every if node.op_type in HEAVY_OPS] + ours if tf32 else []
    rounded = flow.downstream(node.outputs[0] for node in products)
    random = flow.downstream(v for node in every if _is_random(node) for v in editing.outputs(node))
    least = {
        v: nodes.record_of(ir.to_proto(node)).least_scale for node in ours for v in node.outputs
    }
    # A node's own scale holds for its results, and not for what is computed from them.
    direct = flow.downstream((v for v in least if least[v] > Record.least_scale), only_moves)

    detections, note = detections_of(model), read_note(model.metadata_props)

    def standard(value: ir.Value) -> Standard:
        precision = "tf32" if lowest[value] == "fp32" and value in rounded else lowest[value]
        source = random[value].producer() if value in random else None
        return Standard(
            precision,
            TOLERANCES[precision] if tolerance is None else tolerance,
            least[direct[value]] if value in direct else 0.0,
            value.dtype.numpy() if value.dtype else None,
            f"{source.name!r} ({source.op_type})" if source else None,
            detections if detections and value.name in detections.outputs else None,
            note.noise.get(editing.name(value), 0.0) if note else 0.0,
        )

    return {editing.name(value): standard(value) for value in model.graph.outputs}


def random_outputs(standards: Standards) -> list[str]:
    return [
        f"output {name!r} depends on the random node {standard.random_node}, so its values were "
        "not compared; pass the random numbers as an input to check them"
        for name, standard in standards.items()
        if standard.random_node
    ]
