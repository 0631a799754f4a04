"""What a converted model records: the file that it was made from, and its INT8 calibration."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote, unquote

import onnx_ir as ir
from pydantic import BaseModel, Field

from opgraft.onnx_model.metadata import versioned

_REMEDY = "convert the model again"

CALIBRATION_KEY = "opgraft.calibration"


class CalibrationNote(BaseModel):
    format_version: Literal[1] = 1
    method: str
    # By output: the root mean square of the error that the conversion accepted for one sample.
    noise: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}


def read_note(metadata: Mapping[str, str]) -> CalibrationNote | None:
    what = "the model's record of its INT8 calibration"
    return versioned.read(CalibrationNote, metadata, CALIBRATION_KEY, what, _REMEDY)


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


def record_origin(model: ir.Model, description: str) -> None:
    model.metadata_props[SOURCE_KEY] = description


def read_origin(model: ir.Model, name: str) -> Origin | None:
    what = f"the record of where {name} came from"
    return versioned.read(Origin, model.metadata_props, SOURCE_KEY, what, _REMEDY)
