"""Fits a model into a folder that has other versions, or a configuration with hand edits."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opgraft.errors import ArgumentError
from opgraft.onnx_model.tensors import describe_shape
from opgraft.triton.batching import Batching
from opgraft.triton.config import SCALARS_PARAMETER
from opgraft.triton.served_model import ServedModel, read_version

_PLATFORMS = {"onnxruntime": "onnxruntime_onnx", "tensorrt": "tensorrt_plan"}
_REMEDY = "serve it under another `name`, or remove the other versions first"


def other_versions(folder: Path, version: int) -> list[Path]:
    """Return the folders of a model's other versions, the newest first."""
    found = [
        path
        for path in (folder.iterdir() if folder.is_dir() else ())
        if path.name.isdecimal() and int(path.name) != version
    ]
    filled = [path for path in found if path.is_dir() and any(path.iterdir())]
    return sorted(filled, key=lambda path: -int(path.name))


def _interface(served: ServedModel) -> dict[str, str]:
    facts = {"the backend": served.backend, "the number of profiles": str(served.profiles)}
    for role, specs in (("input", served.inputs), ("output", served.outputs)):
        for spec in specs:
            # Triton does not see the names of axes.
            shape = spec.shape and [e if isinstance(e, int) else None for e in spec.shape]
            facts[f"{role} {spec.name!r}"] = f"{spec.dtype} {describe_shape(shape)}"
    return facts


def check_same_tensors(served: ServedModel, others: Sequence[Path]) -> bool:
    """Refuse a model that differs from the other versions. Return whether any could be read."""
    for folder in others:
        if other := read_version(folder):
            new, old = _interface(served), _interface(other)
            differences = [
                f"\n  {what}: {new.get(what, 'absent')} here, {old.get(what, 'absent')} there"
                for what in new | old
                if new.get(what) != old.get(what)
            ]
            if differences:
                raise ArgumentError(
                    f"all versions of a model share one configuration, and this one differs from "
                    f"{folder}:{''.join(differences[:10])}\nTo go on, {_REMEDY}"
                )
            return True
    return False


def batch_size(config: Any, batching: Batching, path: Path) -> int:
    """Return the configuration's own largest batch, unless it is unsafe for the new model."""
    size = int(config.max_batch_size)
    if size > batching.limit:
        raise ArgumentError(
            f"{path} has batches of up to {size}, too many for this model because "
            f"{batching.why_limit}; pass `max_batch_size={batching.limit}`, or another `name`"
        )
    if size > 1 and batching.risk and config.WhichOneof("scheduling_choice"):
        raise ArgumentError(
            f"{path} lets the server join requests, but in this model {batching.risk}; pass "
            f"`max_batch_size=0` to stop that, or `max_batch_size={size}` if it is safe"
        )
    return size


def _model_dims(entry: Any) -> list[int]:
    return list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)


def _fits(entry: Any, fresh: Any, is_input: bool) -> bool:
    """Follow the backends: an input may be narrower than the model's, and an output may not."""
    have, want = _model_dims(entry), _model_dims(fresh)
    return (
        entry.data_type == fresh.data_type
        and len(have) == len(want)
        and all(h == w or (is_input and w == -1) for h, w in zip(have, want, strict=True))
    )


def _rebatch(config: Any, fresh: Any) -> None:
    """Change the largest batch. The dims leave out the batch axis only while there is one."""
    was, size = config.max_batch_size, fresh.max_batch_size
    config.max_batch_size = size
    if bool(was) != bool(size):
        for entry in (*config.input, *config.output):
            dims = _model_dims(entry)
            dims = dims[1:] if size else [-1, *dims]
            entry.ClearField("reshape")
            entry.dims[:] = dims or [1]
            if not dims:
                entry.reshape.SetInParent()
        if not size:
            config.ClearField("dynamic_batching")
        elif not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    if config.HasField("dynamic_batching"):
        preferred = config.dynamic_batching.preferred_batch_size
        preferred[:] = [count for count in preferred if count <= size]


def _fit_tensors(config: Any, fresh: Any) -> list[str]:
    """Correct the tensors that do not fit, and return their names."""
    corrected = []
    for role in ("input", "output"):
        entries, wanted = getattr(config, role), {e.name: e for e in getattr(fresh, role)}
        # The user may list no tensors, fewer outputs than the model has, or optional inputs.
        stale = [e for e in entries if e.name not in wanted and not getattr(e, "optional", False)]
        if stale or (role == "input" and entries):
            listed = {entry.name for entry in entries}
            added = [entry for name, entry in wanted.items() if name not in listed]
            corrected += [entry.name for entry in (*stale, *added)]
            for entry in stale:
                entries.remove(entry)
            entries.extend(added)
        for entry in entries:
            if (new := wanted.get(entry.name)) and not _fits(entry, new, role == "input"):
                corrected.append(entry.name)
                entry.ClearField("reshape")
                entry.data_type, entry.dims[:] = new.data_type, new.dims
                if new.HasField("reshape"):
                    entry.reshape.SetInParent()
    return corrected


def _fit_runtime(config: Any, fresh: Any) -> None:
    if config.backend != fresh.backend and config.platform != _PLATFORMS[fresh.backend]:
        config.backend = fresh.backend
        config.ClearField("platform")
    if config.name:
        config.name = fresh.name
    for library in fresh.model_operations.op_library_filename:
        listed = config.model_operations.op_library_filename
        if Path(library).name not in (Path(other).name for other in listed):
            listed.append(library)
    profiles = list(fresh.instance_group[0].profile) if fresh.instance_group else []
    if not config.instance_group:
        config.instance_group.extend(fresh.instance_group)
    on_cpu = [group for group in fresh.instance_group if group.kind == group.KIND_CPU]
    for group in config.instance_group:
        if on_cpu:
            group.kind, group.gpus[:] = group.KIND_CPU, []
        if not group.profile or not set(group.profile) <= set(profiles or ["0"]):
            group.profile[:] = profiles
    if SCALARS_PARAMETER in fresh.parameters:
        config.parameters[SCALARS_PARAMETER].CopyFrom(fresh.parameters[SCALARS_PARAMETER])
    else:
        config.parameters.pop(SCALARS_PARAMETER, None)


def merge(existing: Any, fresh: Any, path: Path, unread_versions: bool) -> tuple[Any, list[str]]:
    """Change no more of `existing` than the model needs. Returns it with notes on the changes.

    `unread_versions`: only `existing` says what the other versions are like.
    """
    config = copy.deepcopy(existing)
    _rebatch(config, fresh)
    corrected = _fit_tensors(config, fresh)
    _fit_runtime(config, fresh)
    if unread_versions and (corrected or config.backend != existing.backend):
        what = ", ".join(map(repr, corrected)) or "its backend"
        raise ArgumentError(f"the model does not fit {path}, because of {what}; {_REMEDY}")
    if not corrected:
        return config, []
    return config, [
        f"changed {', '.join(map(repr, corrected))} in {path} to fit the model; check the clients "
        "and any of your own settings that name them"
    ]
