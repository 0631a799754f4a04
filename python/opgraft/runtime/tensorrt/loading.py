"""Gets TensorRT ready for a plan, or names the mismatch that stands in the way."""

import re
from collections.abc import Sequence
from pathlib import Path

from opgraft.engine.backend import REMEDIES, Backend, get_backend, quote, version_tuple
from opgraft.engine.file.plan import PlanFile
from opgraft.errors import ArgumentError, DependencyError, FileError, OpgraftError
from opgraft.support import gpu

_REBUILD = "rebuild it here from its ONNX model"
_HOST_CODE = (
    "holds host code, which runs with your rights; if you trust the file, pass --allow-host-code"
)
_FIRST_AMPERE = (8, 0)


def _other_version(plan: PlanFile, backend: Backend) -> FileError:
    return FileError(
        f"{plan.path} was built with {backend.title} {plan.version}, and {backend.version} is "
        f"installed; {_REBUILD}, or install that version"
    )


def check_card(plan: PlanFile, backend: Backend) -> None:
    if reason := backend.unsupported_card():
        raise OpgraftError(
            f"{plan.path} cannot run here: {reason}; {REMEDIES['tensorrt']}, and build with "
            "--backend tensorrt. ONNX Runtime runs the ONNX model on this card without either"
        )


def check_manifest(
    plan: PlanFile, backend: Backend, libraries: Sequence[Path], allow_host_code: bool
) -> None:
    if (manifest := plan.manifest) is None:
        return
    target = manifest.target
    built, installed = version_tuple(manifest.versions.builder), version_tuple(backend.version)
    if built[:3] > installed[:3] or (built[:3] != installed[:3] and not target.version_compatible):
        raise _other_version(plan, backend)
    if target.version_compatible and not allow_host_code:
        raise OpgraftError(f"{plan.path} {_HOST_CODE}")
    # A manifest never chooses which code is loaded, so other libraries must be named again.
    if manifest.plugin_libraries and not libraries and not target.version_compatible:
        names = ", ".join(manifest.plugin_libraries)
        raise ArgumentError(
            f"{plan.path} was built with the plugin library {names}; pass it with --plugin"
        )
    if target.capability and gpu.driver().gpus:
        card = gpu.driver().gpus[0]
        portable = target.hardware_compatible and version_tuple(card.capability) >= _FIRST_AMPERE
        if card.capability != target.capability and not portable:
            raise FileError(
                f"{plan.path} was built for another GPU, {target.gpu} (SM {target.capability}), "
                f"and this one is {card.name} (SM {card.capability}); {_REBUILD}"
            )


def backend_for(plan: PlanFile) -> Backend:
    try:
        return get_backend(plan.backend)
    except DependencyError as error:
        raise DependencyError(
            f"{plan.path} needs the runtime that built it, {plan.version}: {error}"
        ) from None


def load_plugins(plan: PlanFile, backend: Backend, libraries: Sequence[Path]) -> None:
    if backend.name == "rtx":
        if libraries:
            raise ArgumentError("TensorRT-RTX takes no plugin libraries; leave out --plugin")
        return
    for library in libraries:
        backend.load_library(library)
    if plan.manifest and (
        plan.manifest.target.version_compatible or not plan.manifest.uses_plugins
    ):
        return
    try:
        backend.load_opgraft_plugins()
    except DependencyError:
        # A plan with no manifest may not need them. If it does, loading it says so.
        if plan.manifest:
            raise


def explain_refusal(
    plan: PlanFile, backend: Backend, errors: Sequence[str], allow_host_code: bool
) -> OpgraftError:
    """Say why TensorRT gave no engine for a plan."""
    log = " ".join(errors)
    if re.search(r"host ?code|lean runtime", log, re.IGNORECASE) and not allow_host_code:
        return OpgraftError(f"{plan.path} {_HOST_CODE}")
    if version_tuple(plan.version)[:3] != version_tuple(backend.version)[:3]:
        return _other_version(plan, backend)
    if truncated := plan.truncation():
        return truncated
    if re.search("plugin|creator", log, re.IGNORECASE):
        remedy = "pass its plugin library with --plugin; `opgraft doctor` checks opgraft's own"
    elif re.search("compute|device|architecture", log, re.IGNORECASE):
        remedy = f"it is for another GPU than {gpu.driver().gpus[0].name}, so {_REBUILD}"
    else:
        remedy = _REBUILD
    return FileError(f"{backend.title} cannot load {plan.path}{quote(errors)}; {remedy}")
