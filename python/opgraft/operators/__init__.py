"""A folder per operator. The rest of opgraft reaches them through this list and their records.

In a folder, `record.py` has RECORD and `torch.py` has the PyTorch side.
"""

import importlib
from collections.abc import Iterator, Mapping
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
# These have folders in C++ and in the tests. Their records are in `cpu_only.py`.
_CPU_ONLY = {
    "WinogradConv": "winograd_conv",
    "GemmConv": "gemm_conv",
    "FastTopK": "fast_top_k",
    "YoloDetections": "yolo_detections",
}
ALL_FOLDERS = FOLDERS | _CPU_ONLY


class _Records(Mapping[str, "Record"]):
    """An operator's folder is imported only when its record is read."""

    def __getitem__(self, op_type: str) -> "Record":
        name = "cpu_only" if op_type in _CPU_ONLY else f"{FOLDERS[op_type]}.record"
        module = importlib.import_module(f"{__name__}.{name}")
        record: Record = module.RECORDS[op_type] if op_type in _CPU_ONLY else module.RECORD
        return record

    def __iter__(self) -> Iterator[str]:
        return iter(ALL_FOLDERS)

    def __len__(self) -> int:
        return len(ALL_FOLDERS)


def records() -> Mapping[str, "Record"]:
    """Return every operator's record, by its ONNX op type."""
    return _Records()
