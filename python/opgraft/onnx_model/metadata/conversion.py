"""The note in a converted model that says which file it was made from."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote, unquote

import onnx
from pydantic import BaseModel, Field, ValidationError

from opgraft.errors import FileError

CALIBRATION_KEY = "opgraft.calibration"


class CalibrationNote(BaseModel):
    format_version: Literal[1] = 1
    method: str
    # By output: the root mean square of the error that the conversion accepted for one sample.
    noise: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}


def read_note(metadata: Mapping[str, str]) -> CalibrationNote | None:
    try:
        return (
            CalibrationNote.model_validate_json(metadata[CALIBRATION_KEY])
            if CALIBRATION_KEY in metadata
            else None
        )
    except ValidationError:
        raise FileError(
            "the model's note of its INT8 calibration is damaged, or from a newer release of "
            "opgraft; upgrade opgraft, or convert the model again"
        ) from None


SOURCE_KEY = "opgraft.source"


class Origin(BaseModel):
    format_version: Literal[1] = 1
    sha256: str  # of the model, followed by its external data
    # Relative to the converted model. None: the source was in memory.
    path: Annotated[str, Field(pattern=r"^[^\x00]+$")] | None

    def find(self, converted: Path) -> Path | None:
        return (
            converted.resolve().parent / unquote(self.path, errors="surrogateescape")
            if self.path
            else None
        )


def describe_origin(digest: str, source: Path | None, converted: Path) -> str:
    """The path is percent-encoded, since a file's name need not be UTF-8."""
    if source is None:
        return Origin(sha256=digest, path=None).model_dump_json()
    relative = os.path.relpath(source.parent.resolve() / source.name, converted.resolve().parent)
    return Origin(sha256=digest, path=quote(os.fsencode(relative))).model_dump_json()


def record_origin(model: onnx.ModelProto, description: str) -> None:
    entry = next((entry for entry in model.metadata_props if entry.key == SOURCE_KEY), None)
    (entry or model.metadata_props.add(key=SOURCE_KEY)).value = description


def read_origin(model: onnx.ModelProto, name: str) -> Origin | None:
    text = next((entry.value for entry in model.metadata_props if entry.key == SOURCE_KEY), None)
    try:
        return None if text is None else Origin.model_validate_json(text)
    except ValidationError:
        raise FileError(
            f"the note of where {name} came from is damaged, or from a newer release of opgraft"
        ) from None
