"""Writes a model's config.pbtxt, and tells whether someone has edited it since."""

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
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.triton.served_model import ServedModel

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
