"""MaskTarget's record."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opgraft.operators.mask_target import reference
from opgraft.operators.mask_target.form import mask_target_form
from opgraft.operators.mask_target.options import DESCRIPTION, MaskTargetOptions
from opgraft.ops import samples
from opgraft.ops.arrays import Array
from opgraft.ops.record import Example, Options, Record, Use
from opgraft.ops.samples import Maker, Shape
from opgraft.ops.writer import Value, Writer


def _example(rois: int, masks: Shape, mask_type: str, index: str, **attributes: Any) -> Example:
    indices = (masks[0], rois), index
    return Example(
        attributes, [((masks[0], rois, 4), "float32"), (masks, mask_type), indices, indices]
    )


class _MaskTarget(Record):
    description = DESCRIPTION
    examples = (
        _example(5, (2, 3, 23, 37), "uint8", "int64", num_classes=3, mask_size=[4, 6]),
        _example(
            3,
            (1, 2, 60, 200),
            "float16",
            "int32",
            num_classes=0,
            mask_size=[7],
            sample_ratio=0,
            aligned=1,
        ),
    )
    typical = _example(128, (2, 17, 800, 1216), "uint8", "int64", num_classes=80)
    tolerance = 2e-4
    least_scale = 1.0  # a crop's error follows its mask's values, however faint the crop is
    float32_inputs = ("rois",)

    def standard_form(
        self, op: Writer, inputs: Sequence[Value], options: Mapping[str, Value], use: Use | None
    ) -> list[Value]:
        return mask_target_form(op, inputs, options, use.options["sample_ratio"] if use else None)

    def reference(self, inputs: Sequence[Array], options: Options) -> Sequence[Array]:
        return reference.mask_target(*inputs, **vars(MaskTargetOptions.from_attributes(options)))

    def makers(self, options: Options, shapes: Sequence[Shape]) -> Mapping[str, Maker]:
        instances, *size = (1, 64, 64, *shapes[1])[-3:]
        first, channels = options["first_class"], max(options["num_classes"], 1)
        return {
            "rois": samples.boxes(size),
            "gt_masks": samples.masks,
            "matches": samples.indices(0, instances),
            "cls_targets": samples.indices(max(first - 1, 0), first + channels),
        }

    def options(self, attributes: Mapping[str, Any]) -> Options:
        return MaskTargetOptions.from_attributes(attributes).attributes()

    def shifted(self, options: Options, amount: float, computed_input: bool) -> Options | None:
        if not options["binarize"]:
            return None
        threshold = options["binarize_threshold"]
        shift = float(np.sign(amount)) * self.tolerance * max(1, abs(threshold))
        return options | {"binarize_threshold": threshold + shift}


RECORD = _MaskTarget()
