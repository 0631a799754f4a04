"""Reads from the graph where one output joins different things, such as boxes and scores.

Each element gets a label. A copy of the graph moves the labels as it moves the elements, and gives
other labels to the inputs of a Concat, the branches of a Where and the places that a mask fills.
"""

import contextlib
import enum
import random
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from opgraft.errors import OpgraftError
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis.dataflow import HEAVY_OPS, MOVING_OPS, Flow
from opgraft.operators.base.arrays import Array
from opgraft.verification.compare.statistics import as_rows
from opgraft.verification.reports import Feed
from opgraft.verification.runnable import ModelCopy, Runnable, holds_floats

_FLOAT = ir.DataType.FLOAT
# The inputs that each of these joins. None stands for all.
_JOINING = {"Concat": None, "Where": (1, 2), "ScatterND": (0, 2), "ScatterElements": (0, 2)}
_MOVING = MOVING_OPS - {"Pad", *_JOINING} | {"Compress"}
_IN_PLACE = {"Abs", "Cast", "Clip", "LogSoftmax", "Neg", "Relu"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Max", "Min"}
# A constant with this few values is a mask or a list of units. One with more is a learned weight.
_MOST_LEVELS = 8


class Kind(enum.IntEnum):
    """What a part holds: its label modulo 4."""

    NUMBERS = 0
    PROBABILITIES = 1
    INTEGERS = 2


Labels = Array | float  # one for each element, or one for all


class _Labeller:
    """Adds the nodes that compute the labels of some values."""

    def __init__(self, copy: ModelCopy, values: Collection[ir.Value]) -> None:
        self._copy, self._add, self._random = copy, copy.add, random.Random(0)
        model, flow = copy.model, Flow(copy.model)
        layers = (node.outputs[0] for node in model.graph if node.op_type in HEAVY_OPS)
        self._learned = flow.downstream(layers, lambda _, result, __: holds_floats(result))
        needed = flow.upstream(values, lambda source, _, node: source in self._carried(node))
        self._rescaled = flow.upstream(
            value for value in needed if getattr(value.producer(), "op_type", "") in _ARITHMETIC
        )
        self.labels: dict[ir.Value, ir.Value | float] = {}
        for node in list(model.graph):
            if any(value in needed for value in node.outputs):
                self.labels.update(zip(node.outputs, self._label(node), strict=False))

    def _carried(self, node: ir.Node | None) -> list[ir.Value]:
        """Return the inputs whose elements become those of the result."""
        if node is None or node.domain:
            return []
        given = editing.inputs(node)
        if node.op_type in _JOINING:
            return [given[slot] for slot in _JOINING[node.op_type] or range(len(given))]
        if node.op_type in _MOVING | _IN_PLACE:
            return given[:1] if holds_floats(given[0]) else []
        if node.op_type not in _ARITHMETIC or len(given) != 2:
            return []
        data = [value for value in given if editing.constant(value) is None]
        is_sum = node.op_type in ("Add", "Sub")
        data = [value for value in data if value in self._learned] or data[: 1 if is_sum else 2]
        return data if len(data) == 1 else []

    def _fresh(self) -> float:
        return 4.0 * self._random.randrange(1, 1 << 16)

    def _expanded(self, labels: ir.Value | float, like: ir.Value) -> ir.Value:
        return self._add("Expand", labels, self._add("Shape", like))

    def _mask_labels(self, operand: ir.Value) -> ir.Value | Array | None:
        """A mask that is added to scores is zero where it keeps them."""
        if (constant := editing.constant(operand)) is None:
            filled = self._add("Cast", operand, to=int(ir.DataType.BOOL))
            return self._add("Mul", self._add("Cast", filled, to=int(_FLOAT)), self._fresh())
        levels, places = np.unique(constant.numpy(), return_inverse=True)
        if 1 < len(levels) <= min(_MOST_LEVELS, constant.size // 2):
            return np.array([self._fresh() for _ in levels])[places].reshape(constant.shape.numpy())
        return None

    def _label(self, node: ir.Node) -> list[ir.Value | float]:
        carried = self._carried(node)
        if not carried:
            exact = node.op_type == "Cast" and node.outputs[0] not in self._rescaled
            bounded = node.op_type in ("Exp", "Sigmoid", "Softmax")
            return [Kind.INTEGERS if exact else Kind.PROBABILITIES if bounded else Kind.NUMBERS]
        first = self.labels.get(carried[0], Kind.NUMBERS)
        if node.op_type in _ARITHMETIC:
            other = node.inputs[node.inputs[0] is carried[0]]
            if other is None or (mask := self._mask_labels(other)) is None:
                return [first]
            return [self._expanded(self._add("Add", first, mask), node.outputs[0])]
        joins = node.op_type in _JOINING
        if node.op_type in _IN_PLACE or not (joins or isinstance(first, ir.Value)):
            return [first] * len(node.outputs)

        inputs = list(node.inputs)
        for slot, value in enumerate(inputs):
            if value is not None and value in carried:
                own = self.labels.get(value, Kind.NUMBERS)
                own = self._add("Add", own, self._fresh()) if joins else own
                inputs[slot] = self._expanded(own, value)
        results = [ir.Value(name=self._copy.fresh("part")) for _ in node.outputs]
        attributes = {name: a for name, a in node.attributes.items() if name != "reduction"}
        self._copy.graph.append(ir.node(node.op_type, inputs, attributes, outputs=results))
        return list(results)


class Parts:
    """Labels the elements of these values, or of the outputs. It runs only where parts meet."""

    def __init__(self, source: Runnable, names: Collection[str] = ()) -> None:
        self._source, self._names = source, names
        self._known: tuple[object, Mapping[str, Labels]] = None, {}

    @cached_property
    def _labelled(self) -> tuple[Runnable, dict[str, float], dict[str, str], bool]:
        copy = ModelCopy(self._source.graph)
        model, values, before = copy.model, copy.values, len(copy.graph)
        names = self._names or map(editing.name, copy.graph.outputs)
        wanted = {n: values[n] for n in names if n in values and holds_floats(values[n])}
        labels = _Labeller(copy, wanted.values()).labels
        found = {name: labels.get(value, Kind.NUMBERS) for name, value in wanted.items()}
        fixed = {n: one for n, one in found.items() if not isinstance(one, ir.Value)}
        computed = {n: editing.name(one) for n, one in found.items() if isinstance(one, ir.Value)}
        added = {node.op_type for node in list(model.graph)[before:]}
        by_shape = not any(
            op.startswith(("Cast", "Compress", "Gather", "Scatter", "Where")) for op in added
        )
        return self._source.like(model), fixed, computed, by_shape

    def labels(self, feed: Feed, name: str, shape: tuple[int, ...]) -> Labels:
        runnable, fixed, computed, by_shape = self._labelled
        if name not in computed:
            return fixed.get(name, Kind.NUMBERS)
        shapes = [getattr(value, "shape", None) for value in feed.values()]
        known_for, labels = self._known
        if not (known_for is feed or (by_shape and known_for == shapes)):
            labels = {}
            with contextlib.suppress(OpgraftError):
                found = runnable.values(feed, computed.values())
                labels = {value: found[label] for value, label in computed.items()}
            self._known = shapes if by_shape else feed, labels
        return labels[name] if np.shape(labels.get(name, ())) == shape else Kind.NUMBERS


def split(labels: Labels, *arrays: Array) -> Iterator[tuple[int, Array | None, list[Array]]]:
    """Yield each part's label, its elements' places in the output, and the arrays' rows for it.

    Where the rows also hold another part, that is NaN in every array, and so compares equal.
    """
    if not isinstance(labels, np.ndarray):
        yield int(labels), None, [as_rows(array) for array in arrays]
        return
    label_rows = as_rows(labels)
    for label in np.unique(labels):
        member = label_rows == label
        rows, columns = np.ix_(member.any(axis=1), member.any(axis=0))
        places, member = rows * label_rows.shape[1] + columns, member[rows, columns]
        pieces = [np.where(member, as_rows(array)[rows, columns], np.nan) for array in arrays]
        yield int(label), places.ravel(), [as_rows(piece) for piece in pieces]
