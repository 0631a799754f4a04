"""Loads and runs a TensorRT engine, or says why it does not fit this machine."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opgraft.engine.backend import REMEDIES, TURING, Backend, get_backend, quote, version_tuple
from opgraft.engine.plan import Manifest, PlanFile
from opgraft.errors import ArgumentError, DependencyError, FileError, OpgraftError
from opgraft.runtime.cuda.driver import Device, Stream
from opgraft.runtime.cuda.runner import GpuRunner
from opgraft.runtime.model import Model
from opgraft.runtime.tensorrt.session import EngineSession, OnLayer
from opgraft.support import files, gpu

_IMPLEMENTATIONS = {"plugin": "TensorRT plugin", "standard": "standard form"}
_REBUILD = "rebuild it here from its ONNX model"
_HOST_CODE = (
    "holds host code, which runs with your rights; if you trust the file, pass "
    "`allow_host_code=True`"
)


def _backend_for(plan: PlanFile) -> Backend:
    try:
        backend = get_backend(plan.backend)
    except DependencyError as error:
        raise DependencyError(
            f"{plan.path} needs the runtime that built it, {plan.version}: {error}"
        ) from None
    if reason := backend.unsupported_card():
        raise OpgraftError(
            f"{plan.path} cannot run here: {reason}; {REMEDIES['tensorrt']}, and build the engine "
            "again. ONNX Runtime can run the ONNX model on this card"
        )
    return backend


def _other_version(plan: PlanFile, backend: Backend) -> FileError:
    return FileError(
        f"{plan.path} was built with {backend.title} {plan.version}, and {backend.version} is "
        f"installed; {_REBUILD}, or install that version"
    )


def _check_target(
    plan: PlanFile, manifest: Manifest, backend: Backend, allow_host_code: bool
) -> None:
    target = manifest.target
    built, installed = version_tuple(plan.version)[:3], version_tuple(backend.version)[:3]
    if built > installed or (built != installed and not target.version_compatible):
        raise _other_version(plan, backend)
    if target.version_compatible and not allow_host_code:
        raise OpgraftError(f"{plan.path} {_HOST_CODE}")
    for card in gpu.driver().gpus[:1]:
        is_ampere_or_later = version_tuple(card.capability) > version_tuple(TURING)
        is_compatible = target.hardware_compatible and is_ampere_or_later
        if is_compatible or card.capability == target.capability:
            return
        other = f"{target.gpu} (SM {target.capability})" if target.gpu else "Ampere or later"
        raise FileError(
            f"{plan.path} was built for another GPU, {other}, and this one is {card.name} "
            f"(SM {card.capability}); {_REBUILD}"
        )


def _load_plugins(plan: PlanFile, backend: Backend, libraries: Sequence[Path]) -> None:
    if backend.name == "rtx":
        if libraries:
            raise ArgumentError("TensorRT-RTX takes no plugin libraries; leave out `plugins`")
        return
    for library in libraries:
        backend.load_library(library)
    if (manifest := plan.manifest) is None:
        # The plan may not need our plugins. If it does, TensorRT says so.
        with contextlib.suppress(DependencyError):
            backend.load_opgraft_plugins()
    elif not manifest.target.version_compatible:  # which would have its libraries inside
        # A manifest never chooses which code is loaded, so the caller must name them again.
        if manifest.plugin_libraries and not libraries:
            names = ", ".join(manifest.plugin_libraries)
            raise ArgumentError(
                f"{plan.path} was built with the plugin library {names}; pass it with `plugins`"
            )
        if manifest.uses_plugins:
            backend.load_opgraft_plugins()


def _explain_refusal(
    plan: PlanFile, backend: Backend, errors: Sequence[str], allow_host_code: bool
) -> OpgraftError:
    log = " ".join(errors)
    if re.search(r"host ?code|lean runtime", log, re.IGNORECASE) and not allow_host_code:
        return OpgraftError(f"{plan.path} {_HOST_CODE}")
    if version_tuple(plan.version)[:3] != version_tuple(backend.version)[:3]:
        return _other_version(plan, backend)
    if truncated := plan.truncation():
        return truncated
    if re.search("plugin|creator", log, re.IGNORECASE):
        remedy = "pass its plugin library with `plugins`; `opgraft doctor` checks opgraft's own"
    elif re.search("compute|device|architecture", log, re.IGNORECASE):
        remedy = f"it is for another GPU than {gpu.driver().gpus[0].name}, so {_REBUILD}"
    else:
        remedy = _REBUILD
    return FileError(f"{backend.title} cannot load {plan.path}{quote(errors)}; {remedy}")


class EngineModel(Model):
    """Threads share one execution context. For runs that overlap, load the engine twice."""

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
        backend, manifest = _backend_for(plan), plan.manifest
        if manifest:
            _check_target(plan, manifest, backend, allow_host_code)
            self.limits, self.detections = manifest.limits(), manifest.detections
            self.precision = manifest.precision
        device = Device()
        _load_plugins(plan, backend, libraries)
        with device.current(), backend.showing_warnings():
            stream = Stream(device)
            session = EngineSession(stream, backend, cuda_graph)
            try:
                with backend.errors() as errors:
                    if not session.deserialize(plan, allow_host_code):
                        raise _explain_refusal(plan, backend, errors, allow_host_code)
                session.prepare(plan, on_layer)
                self.layers = session.describe_layers() if on_layer else []
                self.inputs, self.outputs = session.inputs, session.outputs
                self._on_gpu = GpuRunner(stream, session, self, cuda_graph)
            except BaseException:
                session.close()
                raise

        self.manifest = manifest
        self.device, self.runtime = "tensorrt", f"{backend.title} {backend.version}"
        self.profiles, self.value_inputs = session.profiles, session.value_inputs
        self.implementations = {
            n.name: _IMPLEMENTATIONS[n.implementation] for n in (manifest.nodes if manifest else ())
        }
        self._arguments = {
            "engine": str(plan.path.absolute()),
            "stamps": files.stamps([plan.path]),
            "plugins": [str(path.absolute()) for path in libraries],
            "options": {"allow_host_code": allow_host_code, "cuda_graph": cuda_graph},
        }

    def _load_arguments(self) -> dict[str, Any]:
        return self._arguments

    def _runner(self) -> GpuRunner:
        return self._on_gpu

    def close(self) -> None:
        self._on_gpu.close()
