"""The note that `run` leaves in a file of results, on how they were computed.

It is a line of the archive's comment, so NumPy sees nothing but the outputs.
"""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from opgraft.onnx_model.analysis.precisions import Precision
from opgraft.onnx_model.metadata import versioned
from opgraft.runtime.model import Model
from opgraft.runtime.tensorrt.model import EngineModel

_LINE = re.compile(rb"^opgraft results ([0-9]{1,9}) (.*)$", re.MULTILINE)


class Origin(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Annotated[Literal[1], Field(exclude=True)] = 1  # it stands before the JSON
    runtime: str = ""
    precision: Precision = "fp32"
    tf32: bool = False
    images: tuple[str, ...] = ()  # how they were prepared

    def encode(self) -> bytes:
        return b"opgraft results %d %s" % (self.format_version, self.model_dump_json().encode())


def origin_of(model: Model, images: Sequence[str] = ()) -> Origin:
    manifest = model.manifest if isinstance(model, EngineModel) else None
    return Origin(
        runtime=model.runtime,
        precision=manifest.precision if manifest else model.precision,
        tf32=manifest.tf32 if manifest else model.device != "cpu",
        images=tuple(images),
    )


def read_origin(path: Path) -> Origin:
    """Results with no note, such as those that NumPy writes, count as float32."""
    if not zipfile.is_zipfile(path):
        return Origin()
    with zipfile.ZipFile(path) as archive:
        line = _LINE.search(archive.comment)
    if not line:
        return Origin()
    text = b'{"format_version": %d, %s' % (int(line[1]), line[2].removeprefix(b"{"))
    return versioned.parse(Origin, text, f"the note in {path}", "write it again with `opgraft run`")
