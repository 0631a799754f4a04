"""A folder per operator. The rest of opgraft reaches them through this list and their records.

In a folder, `record.py` has RECORD and `torch.py` has the PyTorch side.
"""

import functools
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opgraft.operators.base.record import Record

# By ONNX op type.
FOLDERS = {
    "MaskTarget": "mask_target",
    "ThresholdedReluEx": "thresholded_relu",
    "PyramidRoiAlign": "pyramid_roi_align",
    "FixedNms": "fixed_nms",
    "PasteMasks": "paste_masks",
}


@functools.cache
def records() -> Mapping[str, "Record"]:
    """Return every operator's record, by its ONNX op type."""
    folders = (importlib.import_module(f"{__name__}.{name}.record") for name in FOLDERS.values())
    cpu_only = importlib.import_module(f"{__name__}.cpu_only").RECORDS
    found = *(folder.RECORD for folder in folders), *cpu_only
    return {record.description.op_type: record for record in found}
