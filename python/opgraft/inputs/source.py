"""The protocol for inputs that replace generated values, on which some models show nothing."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from opgraft.inputs.samples import Feed
from opgraft.onnx_model.tensors import Shape


class InputSource(Protocol):
    """A few realistic inputs, which can be brought to any shape that the model takes."""

    @property
    def label(self) -> str:
        """What the inputs are, such as "sample photographs"."""

    def samples(self) -> Iterator[tuple[str, Feed]]:
        """Yield each input with its label, at its own size or the nearest that the model takes."""

    def variations(self) -> Iterator[tuple[str, Feed]]:
        """Yield inputs of other sizes, and a batch above one, as far as the model takes them."""

    def fill(self, shapes: Mapping[str, Shape], attempt: int = 0) -> Feed:
        """Return inputs of exactly these shapes. Each attempt gives other values."""
