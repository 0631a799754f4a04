"""The interface of a loaded model, and how every runtime checks and converts its inputs."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from opgraft.engine.profiles import check_names
from opgraft.errors import ArgumentError, OpgraftError, check_choice
from opgraft.onnx_model.analysis.precisions import Precision
from opgraft.onnx_model.metadata.detector import Detections
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import arrays
from opgraft.operators.base.arrays import Array
from opgraft.runtime import interruption


def _string(name: str, item: object) -> str:
    if not isinstance(item, str | bytes):
        raise ArgumentError(f"{name} must be text, got {type(item).__name__}; convert it yourself")
    try:
        return (item if isinstance(item, bytes) else item.encode()).decode()
    except UnicodeError:
        raise ArgumentError(
            f"{name} holds {item!a:.60}, which is not UTF-8; decode it yourself"
        ) from None


def _wrong_kind(spec: TensorSpec, value: object, wanted: str) -> ArgumentError:
    return ArgumentError(
        f"input {spec.name!r} is a {spec.type_text}; give a {wanted}, not {type(value).__name__}"
    )


def _as_map(spec: TensorSpec, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise _wrong_kind(spec, value, "dict")

    def column(name: str, items: list[Any], dtype: np.dtype[Any]) -> Any:
        if dtype.kind == "O":
            return [_string(name, item) for item in items]
        return arrays.convert(name, arrays.as_array(name, items), dtype).tolist()

    keys = column(f"a key of {spec.name}", list(value), np.dtype(spec.key_dtype))
    return dict(zip(keys, column(spec.name, list(value.values()), spec.dtype), strict=True))


def shape_of(value: object) -> tuple[int, ...]:
    """The shape of a sequence or a map is its length."""
    return (len(value),) if isinstance(value, list | dict) else tuple(getattr(value, "shape", ()))


def describe(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return f"{value.dtype} {value.shape}"


@dataclass(frozen=True)
class InputConversion:
    """A change of an input's type. It prints as a sentence."""

    name: str  # the input
    given: str  # the type that it had
    used: str  # the type that the model takes

    def __str__(self) -> str:
        given, used = np.dtype(self.given), np.dtype(self.used)
        are_floats = arrays.is_float(given) and arrays.is_float(used)
        how = "rounded" if are_floats and given.itemsize >= used.itemsize else "no value changed"
        return f"converted {self.name} from {self.given} to {self.used} ({how})"


@dataclass(frozen=True)
class Timing:
    """One run, in seconds."""

    total: float  # the whole run
    compute: float  # the computation
    copies: float  # the copies between the host and the GPU


OnConversion = Callable[[InputConversion], None] | None


def check_input_names(
    specs: Sequence[TensorSpec], inputs: Mapping[str, Any], defaults: Sequence[TensorSpec] = ()
) -> Sequence[TensorSpec]:
    """Return the specs of the given inputs."""
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        names = ", ".join(f"{spec.name!r}: ..." for spec in specs)
        raise ArgumentError(
            f"inputs must be a dict such as {{{names}}}, got {type(inputs).__name__}"
        )
    missing = [spec for spec in specs if spec.name not in inputs]
    if not missing and len(inputs) == len(specs):
        return specs
    check_names(inputs, [*specs, *defaults])
    if needed := [spec for spec in missing if not spec.optional]:
        listed = ", ".join(f"{s.name!r} ({s.type_text} {s.shape_text})" for s in needed)
        raise ArgumentError(f"missing input {listed}; add it")
    return [spec for spec in (*specs, *defaults) if spec.name in inputs]


def check_sizes(limits: Limits, inputs: Mapping[str, Any]) -> None:
    if limits.rules:
        limits.check({name: getattr(value, "shape", ()) for name, value in inputs.items()})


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
        check_choice("the model has no output", name, names)
    return out


def check_out(spec: TensorSpec, array: object, shape: tuple[int, ...]) -> None:
    if not spec.is_plain:
        raise ArgumentError(f"{spec.name!r} is a {spec.type_text}; leave it out of `out`")
    arrays.check_out(f"out[{spec.name!r}]", array, shape, spec.dtype)


def closed() -> OpgraftError:
    return OpgraftError("the model is closed; load it again")


def _reshape_advice(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    """Recognise the usual mistakes: no batch axis, and channels at the wrong end."""
    batch = "" if len(shape) == len(spec.shape or ()) else "[None]"
    whole = (1, *shape) if batch else shape
    if batch and spec.accepts(whole):
        return "; add the batch axis, as in array[None]"
    for order in ((0, 3, 1, 2), (0, 2, 3, 1)) if len(whole) == 4 else ():
        if spec.accepts([whole[axis] for axis in order]):
            return f"; if it holds images, move their channels with array{batch}.transpose{order}"
    return ""


def check_shape(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if not spec.accepts(shape):
        raise ArgumentError(
            f"input {spec.name!r} must have shape {spec.shape_text}, got {shape}"
            f"{_reshape_advice(spec, shape)}"
        )


def prepare_input(spec: TensorSpec, value: object, on_conversion: OnConversion = None) -> Array:
    """Return a dense array of the input's type. An array that already fits is not copied."""
    if type(value) is np.ndarray and value.dtype == spec.dtype and not spec.dtype.hasobject:
        array = value
    elif spec.dtype.kind == "O":
        # ONNX Runtime misreads bytes, and prints anything else.
        given = np.asarray(value, object)
        array = np.array([_string(spec.name, s) for s in given.flat], object).reshape(given.shape)
    else:
        given = arrays.as_array(spec.name, value)
        array = arrays.convert(spec.name, given, spec.dtype)
        if on_conversion and array is not given:
            on_conversion(InputConversion(spec.name, given.dtype.name, spec.dtype.name))
    check_shape(spec, array.shape)
    return arrays.dense(array)


def prepare_value(spec: TensorSpec, value: object, on_conversion: OnConversion = None) -> Any:
    """As `prepare_input`, for an input that may also be a list, a dict or None."""
    if value is None and spec.optional:
        return None
    if spec.sequence:
        # An array is a sequence along its first axis, which is how NumPy saves a list.
        if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)):
            raise _wrong_kind(spec, value, "list")
        item = replace(spec, sequence=False, optional=False)
        return [
            prepare_value(replace(item, name=f"{spec.name}[{index}]"), entry, on_conversion)
            for index, entry in enumerate(value)
        ]
    if spec.key_dtype is not None:
        return _as_map(spec, value)
    return prepare_input(spec, value, on_conversion)


class Feeder:
    """Checks and converts host inputs. Those with the last valid layout skip the checks.

    Pickles of release 0.1 name this class, in this module.
    """

    def __init__(
        self, inputs: Sequence[TensorSpec], defaults: Sequence[TensorSpec], limits: Limits
    ) -> None:
        self._inputs, self._defaults, self._limits = inputs, defaults, limits
        self._valid_layout: list[object] | None = None

    def feed(self, inputs: Mapping[str, Any], on_conversion: OnConversion) -> dict[str, Any]:
        layout: list[object] | None = None
        if type(inputs) is dict:
            layout = [
                type(value) is np.ndarray and (name, value.dtype, value.shape, value.flags.num)
                for name, value in inputs.items()
            ]
            if layout == self._valid_layout:
                return inputs
        specs = check_input_names(self._inputs, inputs, self._defaults)
        feed = {s.name: prepare_value(s, inputs[s.name], on_conversion) for s in specs}
        check_sizes(self._limits, feed)
        if layout and all(layout) and all(feed[name] is inputs[name] for name in feed):
            self._valid_layout = layout
        return feed


class Runner(Protocol):
    """What does the work of a `Model`, on the host or on a GPU."""

    def run(self, *arguments: Any, **options: Any) -> dict[str, Any]: ...
    def stage(self, array: Array) -> Any: ...
    def time(self, inputs: Mapping[str, Any]) -> Timing: ...


class Model(abc.ABC):
    """An ONNX model or an engine, as `opgraft.load` returns it. A `with` block closes it.

    It may be run from several threads at once, copied and pickled.
    """

    inputs: tuple[TensorSpec, ...]  # what `run` takes
    outputs: tuple[TensorSpec, ...]  # what it returns
    defaults: tuple[TensorSpec, ...] = ()  # further inputs, for which the model holds values
    precision: Precision = "fp32"  # the narrowest in its graph, such as "fp16"
    detections: Detections | None = None  # for a detector: its outputs' roles, and its class names
    limits: Limits = Limits()  # the limits on the inputs' sizes, which `describe()` lists
    device: str  # "cpu", "cuda" or "tensorrt"
    runtime: str  # what runs it, in words, with the version
    implementations: dict[str, str]  # what computes each custom node, and each Conv that is ours

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs if not spec.optional]

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        on_conversion: OnConversion = None,
        device_outputs: bool = False,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        """Run the model to the end, and return its outputs by name, as arrays that are yours.

        An ONNX sequence comes back as a list, a map as a dict, and an empty optional as None.

        Args:
            inputs: arrays by name. A model on a GPU reads torch, CuPy and pycuda arrays in place.
            on_conversion: called with an `InputConversion` for each input whose type is changed.
            device_outputs: leave the outputs on the GPU, as `DeviceArray`s.
            out: arrays of your own for some or all outputs, on the host or the GPU.
            stream: the CUDA stream that is still writing the inputs, or its handle.
        """
        if self.detections:
            self.detections.check_pixels(inputs)
        run = self._runner().run
        return interruption.call(run, inputs, on_conversion, device_outputs, out, stream)

    def stage(self, array: Array) -> Any:
        """Upload `array` now, while another thread runs the model. On a CPU, return it as is."""
        return self._runner().stage(array)

    def time(self, inputs: Mapping[str, Any]) -> Timing:
        """Run once on `inputs`, and measure the copies apart from the computation."""
        return self._runner().time(inputs)

    @abc.abstractmethod
    def _runner(self) -> Runner: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Free the model's memory now. Closing twice is harmless."""

    @abc.abstractmethod
    def _load_arguments(self) -> dict[str, Any]:
        """Return what `load` needs to make this model again, as plain values."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
