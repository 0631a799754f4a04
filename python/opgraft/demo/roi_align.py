"""MaskTarget as people write it with standard operators: the peer in our timings."""

import onnx

from opgraft.graph import mask_target_model
from opgraft.graph.functions import remove_standard_forms
from opgraft.operators.mask_target.options import INPUT_NAMES, OUTPUT_NAMES
from opgraft.ops.writer import FLOAT, Value, Writer


def roi_align_model(num_classes: int, mask_dtype: str = "uint8", size: int = 28) -> onnx.ModelProto:
    """Return Cast + RoiAlign + Expand for the `gluoncv` preset. Only for ordinary boxes."""
    op = Writer("peer/")
    rois, masks, matches, classes = (Value(op, name) for name in INPUT_NAMES)
    shape = op.Shape(masks)
    planes = op.Reshape(masks.to(FLOAT), op.Concat([-1, 1], op.Shape(masks, start=2), axis=0))
    plane = op.Range(0, shape[0], 1).unsqueeze(1) * shape[1] + op.Max(matches, 0)
    crops = op.RoiAlign(
        planes,
        op.Reshape(rois, [-1, 4]),
        op.Reshape(plane, [-1]),
        output_height=size,
        output_width=size,
        sampling_ratio=2,
        coordinate_transformation_mode="output_half_pixel",
    )
    crops = op.Reshape(crops, op.Concat(op.Shape(matches), [1, size, size], axis=0))
    hot = classes.unsqueeze(2).equals(op.Range(1, num_classes + 1, 1)).to(FLOAT).unsqueeze(3, 4)
    full = op.Concat(op.Shape(matches), [num_classes, size, size], axis=0)

    model = mask_target_model(mask_dtype=mask_dtype, num_classes=num_classes, mask_size=size)
    del model.graph.node[:]
    model.graph.node.extend(op.finish([op.Expand(crops, full), op.Expand(hot, full)], OUTPUT_NAMES))
    remove_standard_forms(model)
    return model
