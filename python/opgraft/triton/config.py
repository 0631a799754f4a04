"""Writes a model's config.pbtxt, and fits one that has other versions or hand edits to a model."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from opgraft.errors import ArgumentError, FileError, OpgraftError, install_extra, require
from opgraft.onnx_model.tensors import TensorSpec, describe_shape
from opgraft.support import files
from opgraft.triton.batching import Batching
from opgraft.triton.served_model import MODEL_FILES, TYPES, ServedModel, read_served_model

FILE_NAME = "config.pbtxt"
# A JSON list of the tensors that travel as one element but have no axis in the model.
SCALARS_PARAMETER = "opgraft.scalars.v1"

_HEADER = "# Written by opgraft, which keeps your edits. Format 1, source {}, content {}\n"
_HEADER_PATTERN = re.compile(_HEADER.format(r"(\w+)", r"(\w+)").replace("\n", "\r?\n"))
_TOKEN = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.+-]+|\S""", re.DOTALL)
_NESTING = {"{": 1, "[": 1, "<": 1, "}": -1, "]": -1, ">": -1}
_PLATFORMS = {"onnxruntime": "onnxruntime_onnx", "tensorrt": "tensorrt_plan"}
REMEDY = "serve it under another `name`, or remove the other versions first"


def _to_text(message: Any) -> str:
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
    return _to_text(alone)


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


def schema() -> Any:
    return require("tritonclient.grpc.model_config_pb2", install_extra("triton"))


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def new_config(name: str, served: ServedModel) -> Any:
    """Return a configuration that only names the model's tensors. `fit` fills in the rest."""
    config = schema().ModelConfig(name=name)
    for spec in served.inputs:
        config.input.add(name=spec.name, is_shape_tensor=spec.name in served.value_inputs)
    for spec in served.outputs:
        config.output.add(name=spec.name)
    return config


def text_with_checksum(config: Any, source_name: str) -> str:
    body = _to_text(config)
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
            return text_format.Parse(self.text, schema().ModelConfig(), allow_unknown_field=True)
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
    facts = {"the backend": served.backend, "the number of profiles": str(len(served.profiles))}
    for role, specs in (("input", served.inputs), ("output", served.outputs)):
        for spec in specs:
            # Triton does not see the names of axes.
            shape = spec.shape and [e if isinstance(e, int) else None for e in spec.shape]
            facts[f"{role} {spec.name!r}"] = f"{spec.dtype} {describe_shape(shape)}"
    return facts


def check_same_tensors(served: ServedModel, others: Sequence[Path]) -> bool:
    """Refuse a model that differs from the other versions. Return whether any could be read."""
    for folder, name in itertools.product(others, MODEL_FILES.values()):
        try:
            other = read_served_model(files.check_readable(folder / name, "model"))
        except OpgraftError:
            continue
        new, old = _interface(served), _interface(other)
        differences = [
            f"\n  {what}: {new.get(what, 'absent')} here, {old.get(what, 'absent')} there"
            for what in new | old
            if new.get(what) != old.get(what)
        ]
        if differences:
            raise ArgumentError(
                f"all versions of a model share one configuration, and this one differs from "
                f"{folder}:{''.join(differences[:10])}\nTo go on, {REMEDY}"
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


def _fit_tensor(entry: Any, spec: TensorSpec, is_input: bool, was: bool, batched: bool) -> bool:
    """Return whether it had to be corrected. `was` is whether there was a batch axis before."""
    data_type = schema().DataType.Value(f"TYPE_{TYPES[spec.dtype.name]}")
    # Triton has no scalars: clients send one element.
    wanted = [extent if isinstance(extent, int) else -1 for extent in spec.shape or (1,)]
    dims = [-1] * was + list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)
    # Follow the backends: an input may be narrower than the model's, and an output may not.
    fits = (entry.data_type, len(dims)) == (data_type, len(wanted)) and all(
        have == want or (is_input and want == -1) for have, want in zip(dims, wanted, strict=True)
    )
    if not fits or was != batched:
        row = (dims if fits else wanted)[batched:]  # the dims leave out the batch axis
        entry.ClearField("reshape")
        entry.data_type, entry.dims[:] = data_type, row or [1]
        if not row:
            entry.reshape.SetInParent()
    return not fits


def _fit_tensors(config: Any, served: ServedModel, batched: bool) -> Iterator[str]:
    was, named = config.max_batch_size > 0, new_config("", served)
    for role, specs in (("input", served.inputs), ("output", served.outputs)):
        entries, wanted = getattr(config, role), {spec.name: spec for spec in specs}
        # The user may list no tensors, fewer outputs than the model has, or optional inputs.
        stale = [e for e in entries if e.name not in wanted and not getattr(e, "optional", False)]
        if stale or (role == "input" and entries):
            listed = {entry.name for entry in entries}
            entries.extend(entry for entry in getattr(named, role) if entry.name not in listed)
        for entry in stale:
            yield entry.name
            entries.remove(entry)
        for entry in (entry for entry in entries if entry.name in wanted):
            if _fit_tensor(entry, wanted[entry.name], role == "input", was, batched):
                yield entry.name


def _fit_batching(config: Any, size: int) -> None:
    if config.max_batch_size and not size:
        config.ClearField("dynamic_batching")
    elif size and not (config.max_batch_size or config.WhichOneof("scheduling_choice")):
        config.dynamic_batching.SetInParent()
    if config.HasField("dynamic_batching"):
        preferred = config.dynamic_batching.preferred_batch_size
        preferred[:] = [count for count in preferred if count <= size]
    config.max_batch_size = size


def fit(config: Any, served: ServedModel, size: int, libraries: Sequence[str]) -> list[str]:
    """Change no more than the model needs, and return the names of the tensors that did not fit.

    `size` is the largest batch, and `libraries` are the server's paths.
    """
    corrected = list(_fit_tensors(config, served, size > 0))
    _fit_batching(config, size)
    if config.backend != served.backend and config.platform != _PLATFORMS[served.backend]:
        config.backend, config.platform = served.backend, ""
    for library in libraries if served.backend == "onnxruntime" else ():
        listed = config.model_operations.op_library_filename
        if Path(library).name not in (Path(other).name for other in listed):
            listed.append(library)
    profiles = list(map(str, range(len(served.profiles)))) if served.profiles[1:] else []
    if not config.instance_group and (served.on_cpu or profiles):
        config.instance_group.add(kind="KIND_GPU")
    for group in config.instance_group:
        if served.on_cpu:
            group.kind, group.gpus[:] = group.KIND_CPU, []
        if not group.profile or not set(group.profile) <= set(profiles or ["0"]):
            group.profile[:] = profiles
    config.parameters.pop(SCALARS_PARAMETER, None)
    if scalars := [spec.name for spec in served.tensors if spec.shape == ()]:
        config.parameters[SCALARS_PARAMETER].string_value = json.dumps(scalars)
    return corrected
