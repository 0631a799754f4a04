"""What the C++ core says about an operator. Python repeats none of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from opgraft import _native

T = TypeVar("T")


class InputRule(NamedTuple):
    name: str
    types: tuple[str, ...]
    sizes: int  # not 0: it is this many int64 sizes, read on the host
    may_be_channels_last: bool = False


class OutputRule(NamedTuple):
    name: str
    type: str | None
    like_input: int | None  # it has this input's type
    type_option: str | None  # this option holds its ONNX type


class OptionRule(NamedTuple):
    name: str
    kind: str  # a NumPy type's name
    is_list: bool
    required: bool
    fallback: list[float]

    def unwrap(self, values: Sequence[float]) -> Any:
        typed = list(map(int if self.kind == "int64" else float, values))
        return typed if self.is_list else typed[0]


class Description:
    def __init__(self, op_type: str) -> None:
        inputs, outputs, options, self._repeatable, self.memory_remedy = _native.describe(op_type)
        self.op_type = op_type
        self.inputs = tuple(InputRule(*rule) for rule in inputs)
        self.outputs = tuple(OutputRule(*rule) for rule in outputs)
        self.options = tuple(OptionRule(*rule) for rule in options)
        self.input_names = tuple(rule.name for rule in self.inputs)
        self.output_names = tuple(rule.name for rule in self.outputs)
        self.defaults = {rule.name: rule.unwrap(rule.fallback) for rule in self.options}
        self.size_inputs = [i for i, rule in enumerate(self.inputs) if rule.sizes]
        # The input whose type the outputs take, if there is one.
        self.typed_by = next((o.like_input for o in self.outputs if o.like_input is not None), None)

    def node(self, attributes: Mapping[str, Any]) -> _native.Node:
        """Check the attributes, and return the operator with them."""
        lists = {n: v if isinstance(v, list | tuple | str) else [v] for n, v in attributes.items()}
        return _native.Node(self.op_type, lists)

    def read(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Check the attributes, and fill in the defaults."""
        full = self.node(attributes).options()
        return {rule.name: rule.unwrap(full[rule.name]) for rule in self.options}

    def completed(self, inputs: Sequence[T]) -> list[T]:
        """A node has a fixed number of inputs. Where fewer are allowed, the last tensor repeats."""
        missing, end = len(self.inputs) - len(inputs), len(inputs) - len(self.size_inputs)
        copies = missing if 0 < missing <= self._repeatable else 0
        return [*inputs[:end], *list(inputs[end - 1 : end]) * copies, *inputs[end:]]
