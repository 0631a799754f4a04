"""An ONNX Runtime session on tensors that are on the GPU already, perhaps as a CUDA graph."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import onnx_ir as ir
from onnx import helper

from opgraft.errors import warn
from opgraft.operators.base import nodes
from opgraft.runtime import interruption
from opgraft.runtime.cuda.driver import ORDINAL, Stream, cannot_capture, capturing
from opgraft.runtime.cuda.memory import DeviceArray, DeviceBlock
from opgraft.runtime.cuda.runner import Destination, Tensors
from opgraft.runtime.model import Model
from opgraft.runtime.ort.session import SessionCache, explain
from opgraft.support.libraries import import_ort

# ONNX Runtime frees a graph only with its session.
MAX_GRAPHS = 64
_UNCAPTURED = -1

_Arrays = Mapping[str, DeviceArray]

_CANNOT_REPLAY = {
    "If|Loop|Scan": "is control flow, which the host runs",
    "Compress|NonMaxSuppression|NonZero|Unique": "has an output whose size depends on the data",
    "Bernoulli|Multinomial|Random.*": "would draw the same numbers in every replay",
}


def check_capturable(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for op_types, reason in _CANNOT_REPLAY.items():
            if not node.domain and re.fullmatch(op_types, node.op_type):
                raise cannot_capture(f"its {node.op_type} node {nodes.label(node)!r} {reason}")


class _Replay(NamedTuple):
    binding: Any
    options: Any
    outputs: _Arrays


class GpuSession:
    host_inputs: frozenset[str] = frozenset()

    def __init__(self, stream: Stream, cache: SessionCache, model: Model, cuda_graph: bool) -> None:
        self._inputs, self._outputs = model.inputs, model.outputs
        self._stream, self._cuda_graph = stream, cuda_graph
        self._cache: SessionCache | None = cache
        specs = model.inputs + model.defaults + model.outputs
        self._codes = {spec.name: helper.np_dtype_to_tensor_dtype(spec.dtype) for spec in specs}
        self._addresses: list[int] = []
        self._failure: str | None = None
        self._use(cache.only)

    def _use(self, session: Any) -> None:
        self._session: Any = session
        self._replays: dict[tuple[object, ...], _Replay] = {}
        self._captures = 0
        if session and self._cuda_graph:
            self._check_inputs_stay_on_device()

    def _check_inputs_stay_on_device(self) -> None:
        """A replay would keep the values that the host saw during the capture."""
        if not hasattr(self._session, "get_input_memory_infos"):
            raise cannot_capture("that needs ONNX Runtime 1.23 or later")
        places = self._session.get_input_memory_infos()
        for value, place in zip(self._session.get_inputs(), places, strict=False):
            if place is not None and place.name != "Cuda":
                raise cannot_capture(f"the host reads input {value.name!r}, as it does a shape")

    def accept(self, inputs: Tensors) -> None:
        if self._failure:
            raise cannot_capture(self._failure)
        if self._cuda_graph and len(inputs) > len(self._inputs):
            raise cannot_capture("a replay keeps the inputs' default values")
        if self._cache and (session := self._cache.for_inputs(inputs)) is not self._session:
            self._use(session)

    def _bind(self, inputs: _Arrays, places: _Arrays) -> Any:
        binding = self._session.io_binding()
        for name, t in inputs.items():
            binding.bind_input(name, "cuda", ORDINAL, self._codes[name], t.shape, t.address)
        for name in (spec.name for spec in self._outputs):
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

    def _run(self, inputs: _Arrays, places: _Arrays) -> _Arrays:
        try:
            binding = self._bind(inputs, places)
            options = self._options(_UNCAPTURED) if self._cuda_graph else interruption.run_options()
            self._session.run_with_iobinding(binding, options)
        except Exception as error:
            if places:
                # An array of `out` may have the wrong shape. The collector will report that.
                return self._run(inputs, {})
            raise explain(error) from error
        if len(places) == len(self._outputs):
            return places
        results = {}
        for spec, value in zip(self._outputs, binding.get_outputs(), strict=True):
            shape = tuple(value.shape())
            address = value.data_ptr() if all(shape) else 0
            results[spec.name] = DeviceArray(self._stream.device, address, shape, spec.dtype, value)
        return results

    def _capture(self, inputs: _Arrays, like: _Arrays) -> _Replay:
        # Not in ONNX Runtime's arena, where another shape's graph keeps its intermediate values.
        device = self._stream.device
        outputs = {n: DeviceBlock(device, a.nbytes).view(a.shape, a.dtype) for n, a in like.items()}
        self._captures += 1
        replay = _Replay(self._bind(inputs, outputs), self._options(self._captures), outputs)
        with capturing:
            try:
                self._session.run_with_iobinding(replay.binding, replay.options)
            except Exception as error:
                self._stream.abandon_capture()
                self._failure = str(explain(error))
                raise cannot_capture(self._failure) from error
        return replay

    def _replay(self, inputs: _Arrays) -> _Arrays:
        if (addresses := [t.address for t in inputs.values()]) != self._addresses:
            self._addresses, self._replays = addresses, {}  # a buffer has grown
        shapes = tuple(t.shape for t in inputs.values())
        if replay := self._replays.get(shapes):
            try:
                # The first run on a thread captures again.
                with capturing:
                    self._session.run_with_iobinding(replay.binding, replay.options)
            except Exception as error:
                raise explain(error) from error
            return replay.outputs
        results = self._run(inputs, {})
        if self._captures == MAX_GRAPHS:
            warn(
                f"the model has been captured {MAX_GRAPHS} times, so further shapes run without a "
                "CUDA graph; pad the inputs to fewer shapes"
            )
            return results
        self._replays[shapes] = self._capture(inputs, results)
        return self._replays[shapes].outputs

    def execute(self, inputs: Tensors, destination: Destination) -> Tensors:
        resident = cast(_Arrays, inputs)
        # ONNX Runtime fetches an input that the host needs as it is bound, on no stream of ours.
        self._stream.synchronize()
        if self._cuda_graph:
            return self._replay(resident)
        places = {s.name: place for s in self._outputs if (place := destination(s, None))}
        return self._run(resident, places)

    def close(self) -> None:
        self._replays.clear()
        self._session = self._cache = None
