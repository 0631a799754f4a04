"""What every runner offers, and the one rule by which all of them take inputs."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from opgraft.engine.profiles import check_names
from opgraft.errors import ArgumentError, OpgraftError, choices
from opgraft.graph.tensors import TensorSpec
from opgraft.ops import arrays
from opgraft.ops.arrays import Array


@dataclass(frozen=True)
class InputConversion:
    name: str
    given: str
    used: str

    def __str__(self) -> str:
        rounded = (
            arrays.is_float(np.dtype(self.given))
            and np.dtype(self.given).itemsize >= np.dtype(self.used).itemsize
        )
        how = "rounded" if rounded and arrays.is_float(np.dtype(self.used)) else "no value changed"
        return f"converted {self.name} from {self.given} to {self.used} ({how})"


@dataclass(frozen=True)
class Timing:
    """One run, in seconds."""

    total: float
    compute: float
    copies: float


Conversion = InputConversion
OnConversion = Callable[[InputConversion], None] | None


def check_input_names(specs: Sequence[TensorSpec], inputs: Mapping[str, Any]) -> None:
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        names = ", ".join(f"{spec.name!r}: ..." for spec in specs)
        raise ArgumentError(
            f"inputs must be a dict such as {{{names}}}, got {type(inputs).__name__}"
        )
    missing = [spec for spec in specs if spec.name not in inputs]
    if missing or len(inputs) != len(specs):
        check_names(inputs, specs)
        listed = ", ".join(f"{s.name!r} ({s.dtype} {s.shape_text})" for s in missing)
        raise ArgumentError(f"missing input {listed}; add it")


def check_out_names(
    specs: Sequence[TensorSpec], out: Mapping[str, Any] | None
) -> Mapping[str, Any]:
    if out is None:
        return {}
    names = [spec.name for spec in specs]
    if not isinstance(out, Mapping):
        raise ArgumentError(
            f"out must be a dict such as {{{names[0]!r}: ...}}, got {type(out).__name__}"
        )
    for name in out:
        if name not in names:
            raise ArgumentError(f"the model has no output {name!r}; {choices(name, names)}")
    return out


def check_out(spec: TensorSpec, array: object, shape: tuple[int, ...]) -> None:
    arrays.check_out(f"out[{spec.name!r}]", array, shape, spec.dtype)


def closed() -> OpgraftError:
    return OpgraftError("the model is closed; load it again")


def check_shape(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if not spec.accepts(shape):
        raise ArgumentError(f"input {spec.name!r} must have shape {spec.shape_text}, got {shape}")


def prepare_input(spec: TensorSpec, value: object, on_conversion: OnConversion = None) -> Array:
    """Return a dense array of the input's type. One that is right already is not copied."""
    if type(value) is np.ndarray and value.dtype == spec.dtype:
        array = value
    else:
        given = arrays.as_array(spec.name, value)
        if spec.dtype == object and given.dtype.kind in "OU":
            array = given
        else:
            array = arrays.convert(spec.name, given, spec.dtype)
        if on_conversion and array is not given:
            on_conversion(InputConversion(spec.name, given.dtype.name, spec.dtype.name))
    check_shape(spec, array.shape)
    return arrays.dense(array)


class Model(abc.ABC):
    """A loaded model. It may be run from several threads at once."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    device: str  # "cpu", "cuda" or "tensorrt"
    runtime: str  # in words, with the version
    implementations: dict[str, str]  # what runs each of our nodes

    @abc.abstractmethod
    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        on_conversion: OnConversion = None,
        device_outputs: bool = False,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        """Return the outputs by name, complete, as arrays that the caller owns.

        Args:
            inputs: arrays by name. A model on a GPU reads torch and CuPy arrays where they are.
            on_conversion: called for each input whose type had to be converted.
            device_outputs: leave the outputs on the GPU, as `DeviceArray`s.
            out: arrays of your own for some or all outputs, on the host or the GPU.
            stream: the CUDA stream that is still writing the inputs, or its handle.
        """

    @abc.abstractmethod
    def time(self, inputs: Mapping[str, Any]) -> Timing:
        """Run once, and measure the copies apart from the computation."""

    @abc.abstractmethod
    def close(self) -> None:
        """Free the model's memory now. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
