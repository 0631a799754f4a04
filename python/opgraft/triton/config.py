"""Writes a model's config.pbtxt, and fits one that has other versions or hand edits to a model."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from opgraft.errors import ArgumentError, FileError, install_extra, require
from opgraft.onnx_model.tensors import TensorSpec, describe_shape
from opgraft.triton.batching import Batching
from opgraft.triton.served_model import ServedModel, read_version

FILE_NAME = "config.pbtxt"
# A JSON list of the tensors that travel as one element but have no axis in the model.
SCALARS_PARAMETER = "opgraft.scalars.v1"

_HEADER = "# Written by opgraft, which keeps your edits. Format 1, source {}, content {}\n"
_HEADER_PATTERN = re.compile(_HEADER.format(r"(\w+)", r"(\w+)").replace("\n", "\r?\n"))
_TYPE_NAMES = {
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
    "float64": "FP64",
    "object": "STRING",
}
_TOKEN = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.+-]+|\S""", re.DOTALL)
_NESTING = {"{": 1, "[": 1, "<": 1, "}": -1, "]": -1, ">": -1}
_PLATFORMS = {"onnxruntime": "onnxruntime_onnx", "tensorrt": "tensorrt_plan"}
_REMEDY = "serve it under another `name`, or remove the other versions first"


def to_text(message: Any) -> str:
    return text_format.MessageToString(message, use_short_repeated_primitives=True)


def _fields(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield the name, start and end of each top-level field of a text that parses."""
    name, start, end, depth, has_value = "", 0, 0, 0, False
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word[0] == "#":
            continue
        if not depth and (word[0].isalpha() or word[0] == "_") and (has_value or not name):
            if name:
                yield name, start, end
            name, start, has_value = word, token.start(), False
        elif word != ":":
            depth, has_value = depth + _NESTING.get(word, 0), True
        end = token.end()
    if name:
        yield name, start, end


def _field_text(message: Any, name: str) -> str:
    alone = type(message)()
    alone.CopyFrom(message)
    for field, _ in message.ListFields():
        if field.name != name:
            alone.ClearField(field.name)
    return to_text(alone)


def rewrite(text: str, before: Any, after: Any) -> str:
    """Turn `text`, which parses as `before`, into one that parses as `after`."""
    names = dict.fromkeys(field.name for m in (after, before) for field, _ in m.ListFields())
    changed = {
        name: new
        for name in names
        if (new := _field_text(after, name)) != _field_text(before, name)
    }
    missing, pieces, position = dict(changed), [], 0
    for name, start, end in _fields(text):
        if name in changed:
            new = missing.pop(name, "").rstrip("\n")
            pieces += [text[position:start], new]
            position = end + (not new and text.startswith("\n", end))
    text = "".join([*pieces, text[position:]])
    if missing and not text.endswith("\n"):
        text += "\n"
    return text + "".join(missing.values())


def _schema() -> Any:
    return require("tritonclient.grpc.model_config_pb2", install_extra("triton"))


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _describe(entry: Any, spec: TensorSpec, batched: bool) -> None:
    types = _schema().DataType
    type_name = f"TYPE_{_TYPE_NAMES.get(spec.dtype.name, spec.dtype.name.upper())}"
    if spec.shape is None or 0 in spec.shape or type_name not in types.keys():  # noqa: SIM118 (not a dict)
        raise ArgumentError(
            f"Triton cannot serve {spec.name!r} ({spec.dtype}, {spec.shape_text}); export the "
            "model with a known rank, a common type and no axis that is always empty"
        )
    entry.name, entry.data_type = spec.name, types.Value(type_name)
    dims = [extent if isinstance(extent, int) else -1 for extent in spec.shape[batched:]]
    entry.dims.extend(dims or [1])  # Triton has no scalars: clients send one element
    if batched and not dims:
        entry.reshape.SetInParent()


def generate(name: str, served: ServedModel, max_batch: int, libraries: Sequence[str]) -> Any:
    """Return the configuration of a model that has none. `libraries` are the server's paths."""
    config = _schema().ModelConfig(name=name, backend=served.backend, max_batch_size=max_batch)
    for spec in served.inputs:
        entry = config.input.add(is_shape_tensor=spec.name in served.value_inputs)
        _describe(entry, spec, max_batch > 0)
    for spec in served.outputs:
        _describe(config.output.add(), spec, max_batch > 0)
    if scalars := [spec.name for spec in (*served.inputs, *served.outputs) if spec.shape == ()]:
        config.parameters[SCALARS_PARAMETER].string_value = json.dumps(scalars)
    if max_batch:
        config.dynamic_batching.SetInParent()
    if served.on_cpu:
        config.instance_group.add(kind="KIND_CPU")
    if served.profiles > 1:
        config.instance_group.add(kind="KIND_GPU", profile=map(str, range(served.profiles)))
    if libraries and served.backend == "onnxruntime":
        config.model_operations.op_library_filename.extend(libraries)
    return config


def text_with_checksum(config: Any, source_name: str) -> str:
    body = to_text(config)
    return _HEADER.format(short_hash(source_name), short_hash(body)) + body


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    text: str

    @classmethod
    def read(cls, folder: Path) -> "ConfigFile | None":
        # Not through `check_readable`: this file is there to be updated, and is no input.
        path = folder / FILE_NAME
        if not path.is_file():
            return None
        return cls(path, path.read_bytes().decode("utf-8-sig", "surrogateescape"))

    def is_for(self, source_name: str) -> bool:
        """Whether it was written for a file of this name, as far as anything says."""
        if header := _HEADER_PATTERN.search(self.text):
            return header[1] == short_hash(source_name)
        return self.path.parent.name == source_name

    @property
    def edited(self) -> bool:
        header = _HEADER_PATTERN.match(self.text)
        return not header or header[2] != short_hash(self.text[header.end() :])

    @property
    def is_for_cpu(self) -> bool:
        groups = self.parse().instance_group
        return bool(groups) and all(group.kind == group.KIND_CPU for group in groups)

    def parse(self) -> Any:
        try:
            # A newer server may have fields that this schema lacks.
            return text_format.Parse(self.text, _schema().ModelConfig(), allow_unknown_field=True)
        except (text_format.ParseError, ValueError, RecursionError) as error:
            raise FileError(
                f"cannot read {self.path} ({str(error)[:200]!r}), so nothing was written; correct "
                "it and save it as UTF-8, or delete it to get a new one"
            ) from None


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
