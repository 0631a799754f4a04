"""An ONNX Runtime session on tensors that are on the GPU already, perhaps as a CUDA graph."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import onnx
from onnx import helper

from opgraft.errors import OpgraftWarning
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import nodes
from opgraft.runtime import interruption
from opgraft.runtime.cuda.arrays import OnDevice
from opgraft.runtime.cuda.buffers import DeviceBlock
from opgraft.runtime.cuda.driver import ORDINAL, Device, Stream, cannot_capture, capturing
from opgraft.runtime.cuda.runner import FinalPlace, Tensors
from opgraft.runtime.ort.session import Sessions, explain
from opgraft.support.libraries import import_ort

# ONNX Runtime frees a graph only with its session.
MAX_GRAPHS = 64
_UNCAPTURED = -1

_CANNOT_REPLAY = {
    **dict.fromkeys(("If", "Loop", "Scan"), "is control flow, which the host runs"),
    **dict.fromkeys(
        ("Compress", "NonMaxSuppression", "NonZero", "Unique"),
        "has an output whose size depends on the data",
    ),
    **dict.fromkeys(
        (
            "Bernoulli",
            "Multinomial",
            "RandomNormal",
            "RandomNormalLike",
            "RandomUniform",
            "RandomUniformLike",
        ),
        "would draw the same numbers in every replay",
    ),
}


def check_capturable(model: onnx.ModelProto) -> None:
    for node in nodes.all_nodes(model):
        if node.domain in nodes.STANDARD_DOMAINS and node.op_type in _CANNOT_REPLAY:
            raise cannot_capture(
                f"its {node.op_type} node {nodes.label(node)!r} {_CANNOT_REPLAY[node.op_type]}"
            )


@dataclass(frozen=True)
class _Replay:
    binding: Any
    options: Any
    outputs: dict[str, OnDevice]


class OrtOnGpu:
    host_inputs: frozenset[str] = frozenset()

    def __init__(
        self,
        device: Device,
        stream: Stream,
        sessions: Sessions,
        inputs: tuple[TensorSpec, ...],
        outputs: tuple[TensorSpec, ...],
        cuda_graph: bool,
        defaults: tuple[TensorSpec, ...] = (),
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._device, self._stream = device, stream
        self._session: Any = sessions.only
        self._sessions: Sessions | None = sessions
        self._cuda_graph = cuda_graph
        self._codes = {
            s.name: helper.np_dtype_to_tensor_dtype(s.dtype) for s in inputs + defaults + outputs
        }
        self._replays: dict[tuple[object, ...], _Replay] = {}
        self._addresses: list[int] = []
        self._captures = 0
        self._failure: str | None = None
        if cuda_graph:
            self._check_inputs_stay_on_device()

    def _check_inputs_stay_on_device(self) -> None:
        """A replay would keep the values that the host saw during the capture."""
        if not hasattr(self._session, "get_input_memory_infos"):
            raise cannot_capture("that needs ONNX Runtime 1.23 or later")
        places = zip(
            self._session.get_inputs(), self._session.get_input_memory_infos(), strict=False
        )
        for value, place in places:
            if place is not None and place.name != "Cuda":
                raise cannot_capture(f"the host reads input {value.name!r}, as it does a shape")

    def accept(self, inputs: Tensors) -> None:
        if self._failure:
            raise cannot_capture(self._failure)
        if self._cuda_graph and len(inputs) > len(self.inputs):
            raise cannot_capture("a replay keeps the inputs' default values")
        if self._sessions:
            self._session = self._sessions.for_inputs(inputs)

    def _bind(self, inputs: Mapping[str, OnDevice], places: Mapping[str, OnDevice]) -> Any:
        binding = self._session.io_binding()
        for name, t in inputs.items():
            binding.bind_input(name, "cuda", ORDINAL, self._codes[name], t.shape, t.address)
        for name in (spec.name for spec in self.outputs):
            if name in places:
                t = places[name]
                binding.bind_output(name, "cuda", ORDINAL, self._codes[name], t.shape, t.address)
            else:
                binding.bind_output(name, "cuda", ORDINAL)
        return binding

    def _options(self, graph: int) -> Any:
        options = import_ort().RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph))
        return options

    def _run(
        self, inputs: Mapping[str, OnDevice], places: Mapping[str, OnDevice]
    ) -> dict[str, OnDevice]:
        try:
            binding = self._bind(inputs, places)
            options = (
                self._options(_UNCAPTURED)
                if self._cuda_graph
                else interruption.run_options(import_ort().RunOptions)
            )
            self._session.run_with_iobinding(binding, options)
        except Exception as error:
            if places:
                # One may have the wrong shape. With the right one known, the collector says so.
                return self._run(inputs, {})
            raise explain(error, "to run the model") from error
        results = dict(places)
        if len(places) < len(self.outputs):
            for spec, value in zip(self.outputs, binding.get_outputs(), strict=True):
                shape = tuple(value.shape())
                size = spec.nbytes(shape)
                results[spec.name] = OnDevice(value.data_ptr() if size else 0, shape, size, value)
        return results

    def _capture(self, inputs: Mapping[str, OnDevice], like: Mapping[str, OnDevice]) -> _Replay:
        # Not in ONNX Runtime's arena, where another shape's graph keeps its intermediate values.
        outputs = {}
        for name, t in like.items():
            block = DeviceBlock(self._device, t.nbytes)
            outputs[name] = OnDevice(block.address, t.shape, t.nbytes, block)
        replay = _Replay(self._bind(inputs, outputs), self._options(self._captures + 1), outputs)
        self._captures += 1
        with capturing:
            try:
                self._session.run_with_iobinding(replay.binding, replay.options)
            except Exception as error:
                self._stream.abandon_capture()
                self._failure = str(explain(error, "to capture it"))
                raise cannot_capture(self._failure) from error
        return replay

    def _replay(self, inputs: Mapping[str, OnDevice]) -> dict[str, OnDevice]:
        if (addresses := [t.address for t in inputs.values()]) != self._addresses:
            self._addresses, self._replays = addresses, {}  # a buffer has grown
        shapes = tuple(t.shape for t in inputs.values())
        if replay := self._replays.get(shapes):
            try:
                # The first run on a thread captures again.
                with capturing:
                    self._session.run_with_iobinding(replay.binding, replay.options)
            except Exception as error:
                raise explain(error, "to run the model") from error
            return replay.outputs
        results = self._run(inputs, {})
        if self._captures == MAX_GRAPHS:
            warnings.warn(
                f"the model has been captured {MAX_GRAPHS} times, so further shapes run without a "
                "CUDA graph; pad the inputs to fewer shapes",
                OpgraftWarning,
                stacklevel=1,
            )
            return results
        self._replays[shapes] = self._capture(inputs, results)
        return self._replays[shapes].outputs

    def execute(self, inputs: Tensors, final_place: FinalPlace) -> Tensors:
        resident = cast(Mapping[str, OnDevice], inputs)
        # ONNX Runtime fetches an input that the host needs as it is bound, on no stream of ours.
        self._stream.synchronize()
        if self._cuda_graph:
            return self._replay(resident)
        places = {s.name: place for s in self.outputs if (place := final_place(s, None))}
        return self._run(resident, places)

    def close(self) -> None:
        self._replays.clear()
        self._session = self._sessions = None
