"""A folder per operator. The rest of opgraft reaches them through this list and their records.

In a folder, `record.py` has RECORD and `torch.py` has the PyTorch side.
"""

import functools
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opgraft.operators.base.record import Record

FOLDERS = (
    "mask_target",
    "thresholded_relu",
    "pyramid_roi_align",
    "fixed_nms",
    "paste_masks",
)


@functools.cache
def records() -> Mapping[str, "Record"]:
    """Return every operator's record, by its ONNX op type."""
    found = (importlib.import_module(f"{__name__}.{folder}.record").RECORD for folder in FOLDERS)
    return {record.description.op_type: record for record in found}
