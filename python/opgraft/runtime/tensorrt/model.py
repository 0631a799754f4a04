"""Runs a TensorRT engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opgraft.engine.file.plan import PlanFile, read_plan
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.runtime import processes
from opgraft.runtime.cuda.driver import Device, Stream
from opgraft.runtime.cuda.runner import GpuRunner
from opgraft.runtime.model import Model, OnConversion, Timing
from opgraft.runtime.tensorrt import loading
from opgraft.runtime.tensorrt.session import EngineSession, OnLayer

_IMPLEMENTATIONS = {"plugin": "TensorRT plugin", "standard": "standard form"}


class EngineModel(Model):
    """Threads take turns on one execution context. For runs that overlap, load the engine twice."""

    def __init__(
        self,
        plan: PlanFile,
        libraries: Sequence[Path] = (),
        allow_host_code: bool = False,
        cuda_graph: bool = False,
        *,
        on_layer: OnLayer | None = None,
    ) -> None:
        """`on_layer` gets each layer's name and milliseconds in every run, which slows it."""
        backend = loading.backend_for(plan)
        loading.check_card(plan, backend)
        loading.check_manifest(plan, backend, libraries, allow_host_code)
        self.limits = plan.manifest.limits() if plan.manifest else Limits()
        self._arguments = (
            plan.path.absolute(),
            [path.absolute() for path in libraries],
            allow_host_code,
            cuda_graph,
        )
        self._stamps = processes.stamp([plan.path])
        device = Device()
        loading.load_plugins(plan, backend, libraries)
        with device.current():
            stream = Stream(device)
            session = EngineSession(device, stream, backend, cuda_graph)
            try:
                session.open(plan, allow_host_code, on_layer)
                self.layers = session.describe_layers() if on_layer else []
                self._runner = GpuRunner(device, stream, session, cuda_graph, self.limits)
            except BaseException:
                session.close()
                raise

        self.manifest = manifest = plan.manifest
        self.device, self.runtime = "tensorrt", f"{backend.title} {backend.version}"
        self.detections = manifest.detections if manifest else None
        self.profiles, self.value_inputs = session.profiles, session.value_inputs
        self.inputs, self.outputs = session.inputs, session.outputs
        self.implementations = {
            n.name: _IMPLEMENTATIONS[n.implementation] for n in (manifest.nodes if manifest else ())
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_again, (processes.VERSION, self._stamps, *self._arguments)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        on_conversion: OnConversion = None,
        device_outputs: bool = False,
        out: Mapping[str, Any] | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        if self.detections:
            self.detections.check_pixels(inputs)
        return self._runner.run(inputs, on_conversion, device_outputs, out, stream)

    def time(self, inputs: Mapping[str, Any]) -> Timing:
        return self._runner.time(inputs)

    def close(self) -> None:
        self._runner.close()


def _load_again(version: int, stamps: processes.Stamps, path: Path, *options: Any) -> EngineModel:
    processes.check_version(version)
    processes.check_unchanged(stamps)
    return EngineModel(read_plan(path), *options)
