"""The one reader of the versioned JSON records that opgraft stores in files."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from opgraft.errors import FileError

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
