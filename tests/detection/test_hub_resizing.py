"""The file resizes to transformers' very pixels. That needs the step alone, so inner names."""

import numpy as np
import onnx_ir as ir
import pytest

import opgraft
from opgraft.detection.models.families.detr import write_resize, write_size
from opgraft.onnx_model.io.serde import to_proto
from opgraft.operators.base.writer import FLOAT, INT64, Writer

transformers = pytest.importorskip("transformers")


def loaded(op, result, dtype, rank):
    result.raw.dtype, result.raw.shape = ir.DataType(dtype), ir.Shape([None] * rank)
    model = ir.Model(op.finish([result], ["y"]), ir_version=10)
    return opgraft.load(to_proto(model), device="cpu")


def sizes_to_try():
    rng = np.random.default_rng(0)
    # The last are the sizes around those that are left as they are, and a tie in the rounding.
    edges = [(300, 1333), (300, 1334), (300, 1336), (800, 1333), (800, 800), (801, 2666)]
    sizes = np.array([*rng.integers(100, 4097, (1500, 2)), *rng.integers(500, 30000, (300, 2))])
    return [*sizes.tolist(), *edges, *(size[::-1] for size in edges)]


@pytest.mark.parametrize("rule", ["shortest_edge", "yolos", "max_height"])
def test_the_size_is_the_one_that_float64_gives(rule):
    from transformers.image_transforms import get_size_with_aspect_ratio
    from transformers.image_utils import get_image_size_for_max_height_width
    from transformers.models.yolos.image_processing_yolos import get_size_with_aspect_ratio_yolos

    theirs = {
        "shortest_edge": get_size_with_aspect_ratio,
        "yolos": get_size_with_aspect_ratio_yolos,
        "max_height": get_image_size_for_max_height_width,
    }[rule]
    op, yolos = Writer(""), rule == "yolos"
    given = op.input("x", INT64, 1)
    sides = write_size(
        op, [given[0], given[1]], "shortest_edge" if yolos else rule, 800, 1333, yolos
    )
    with loaded(op, op.Concat(*(side.unsqueeze(0) for side in sides), axis=0), INT64, 1) as model:
        found = [tuple(model.run({"x": size})["y"].tolist()) for size in sizes_to_try()]
    assert found == [theirs(size, 800, 1333) for size in sizes_to_try()]
    assert yolos or 1332 in {max(size) for size in found}  # which only rounding can give


def test_the_pixels_are_the_processors():
    limits = {"shortest_edge": 96, "longest_edge": 150}
    processor = transformers.DetrImageProcessor(size=limits, do_rescale=False, do_normalize=False)
    op, rng = Writer(""), np.random.default_rng(0)
    frames = op.input("x", ir.DataType.UINT8, 4)
    with loaded(op, *write_resize(op, frames, "shortest_edge", 96, 150, False), FLOAT, 4) as model:
        for size in [(96, 120), (1, 1), (1700, 2100), *rng.integers(8, 400, (30, 2))]:
            noise = rng.integers(0, 256, (2, *size, 3), np.uint8)
            expected = processor(
                list(noise), input_data_format="channels_last", return_tensors="np"
            )
            np.testing.assert_array_equal(model.run({"x": noise})["y"], expected["pixel_values"])
