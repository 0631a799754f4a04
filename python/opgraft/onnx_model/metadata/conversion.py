"""What a converted model records: the file that it was made from, and its INT8 calibration."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote

import onnx_ir as ir
from pydantic import BaseModel, Field

from opgraft.onnx_model.metadata import versioned
from opgraft.support import files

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
    return versioned.read(Origin, model.metadata_props, SOURCE_KEY, what, "convert the model again")
