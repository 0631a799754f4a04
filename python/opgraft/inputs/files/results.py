"""The note that `run` leaves in a file of results, on how they were computed.

It is a line of the archive's comment, so NumPy sees nothing but the outputs.
"""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from opgraft.errors import FileError
from opgraft.onnx_model.analysis.precisions import Precision
from opgraft.runtime.model import Model
from opgraft.runtime.tensorrt.model import EngineModel

VERSION = 1

_LINE = re.compile(rb"^opgraft results ([0-9]{1,9}) (.*)$", re.MULTILINE)


class Origin(BaseModel):
    model_config = ConfigDict(frozen=True)

    runtime: str = ""
    precision: Precision = "fp32"
    tf32: bool = False
    images: tuple[str, ...] = ()  # how they were prepared

    def encode(self) -> bytes:
        return b"opgraft results %d %s" % (VERSION, self.model_dump_json().encode())


def origin_of(model: Model, images: Sequence[str] = ()) -> Origin:
    manifest = model.manifest if isinstance(model, EngineModel) else None
    return Origin(
        runtime=model.runtime,
        precision=manifest.precision if manifest else model.precision,
        tf32=manifest.tf32 if manifest else model.device != "cpu",
        images=tuple(images),
    )


def read_origin(path: Path) -> Origin:
    """Results with no note, as NumPy writes them, count as exact."""
    if not zipfile.is_zipfile(path):
        return Origin()
    with zipfile.ZipFile(path) as archive:
        line = _LINE.search(archive.comment)
    if line and int(line[1]) > VERSION:
        raise FileError(f"{path} was written by a later release; upgrade opgraft")
    try:
        return Origin.model_validate_json(line[2]) if line else Origin()
    except ValidationError:
        raise FileError(f"the note in {path} is damaged; write it again with `run`") from None
