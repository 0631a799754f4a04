"""The one reader of opgraft's versioned JSON records, and those that a conversion writes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import quote, unquote

import onnx_ir as ir
from pydantic import BaseModel, Field, ValidationError

from opgraft.errors import FileError
from opgraft.support import files

Schema = TypeVar("Schema", bound=BaseModel)


def parse(schema: type[Schema], text: str | bytes, what: str, remedy: str) -> Schema:
    """Read a record. Its schema has `format_version: Literal[...]`, the versions that it reads.

    Errors say that `what` is damaged, followed by `remedy`, or that it needs a newer release.
    """
    try:
        # json, unlike pydantic, takes the byte order marks and the UTF-16 that editors write.
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise FileError(f"{what} is damaged (it is not JSON); {remedy}") from None
    return validate(schema, document, what, remedy)


def validate(schema: type[Schema], document: Any, what: str, remedy: str) -> Schema:
    """Do what `parse` does, for a record that is part of a larger JSON document."""
    field = schema.model_fields["format_version"]
    newest = max(get_args(field.annotation))
    version = document.get(field.alias or "format_version") if isinstance(document, dict) else None
    if type(version) is int and version > newest:
        raise FileError(
            f"{what} has format version {version}, and this release reads up to {newest}; "
            "upgrade opgraft"
        )
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "top level"
        raise FileError(f"{what} is damaged ({where:.80}: {first['msg']}); {remedy}") from None


def read(
    schema: type[Schema], metadata: Mapping[str, str], key: str, what: str, remedy: str
) -> Schema | None:
    """Read the record under `key` in a model's metadata, if there is one."""
    return parse(schema, metadata[key], what, remedy) if key in metadata else None


CALIBRATION_KEY = "opgraft.calibration"
SOURCE_KEY = "opgraft.source"


class CalibrationNote(BaseModel):
    format_version: Literal[1] = 1
    method: str
    # By output: the root mean square of the error that the conversion accepted for one sample.
    noise: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}


class Origin(BaseModel):
    format_version: Literal[1] = 1
    sha256: str  # of the model, followed by its external data
    # Relative to the converted model. None: the source was in memory.
    path: Annotated[str, Field(pattern=r"^[^\x00]+$")] | None
    recipe: dict[str, Any] | None = None  # of the steps that were put around the source, if any

    def find(self, converted: Path) -> Path | None:
        relative = unquote(self.path or "", errors="surrogateescape")
        return converted.resolve().parent / relative if relative else None


def describe_origin(
    digest: str, source: Path | None, converted: Path, recipe: dict[str, Any] | None = None
) -> str:
    """The path is percent-encoded, since a file's name need not be UTF-8."""
    relative = files.relative_to_file(source, converted)
    origin = Origin(sha256=digest, path=relative and quote(os.fsencode(relative)), recipe=recipe)
    return origin.model_dump_json(exclude=None if recipe else {"recipe"})


def read_origin(model: ir.Model, name: str) -> Origin | None:
    what = f"the record of where {name} came from"
    return read(Origin, model.metadata_props, SOURCE_KEY, what, "convert the model again")
