import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import opgraft
from tests.helpers.processes import ROOT, Result, run

rle = pytest.importorskip("pycocotools.mask")

SQUARE = np.zeros((8, 10), np.uint8, order="F")
SQUARE[2:6, 1:5] = 1
SHAPES = [
    [[1, 2, 5, 2, 5, 6, 1, 6], [0, 0, 9, 7]],
    {"size": [8, 10], "counts": [10, 4, 4, 4, 4, 4, 4, 4, 42]},
    {"size": [8, 10], "counts": rle.encode(SQUARE)["counts"].decode()},
]
BASE = {"image_id": 7, "bbox": [1, 2, 4, 4], "category_id": 90}
DATASET = {
    "images": [{"id": 7, "height": 8, "width": 10}, {"id": 9, "height": 12, "width": 6}],
    "categories": [{"id": 90}, {"id": 3}],
    "annotations": [
        *(BASE | {"segmentation": shape} for shape in SHAPES),
        BASE | {"segmentation": SHAPES[1], "iscrowd": 1, "category_id": 3},
    ],
}


SCRIPT = ROOT / "export/coco_inputs.py"
main = runpy.run_path(SCRIPT)["main"]


def convert(document, *flags, encoding="utf-8"):
    Path("coco.json").write_text(json.dumps(document), encoding)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main(["coco.json", "-o", "in.npz", *map(str, flags)])
        except SystemExit as stop:
            return Result(1, "", stop.code)
    return Result(0, "", said.getvalue())


def convert_square(*flags, categories=({"id": 1},), **change):
    """Convert two annotations of the square. The one with the id 5 is changed."""
    plain = BASE | {"id": 4, "segmentation": SHAPES[1], "category_id": 1}
    annotations = [plain, plain | {"id": 5} | change]
    document = DATASET | {"annotations": annotations, "categories": categories}
    result = convert(document, "--images", 7, *flags)
    assert result.code == 0, result.err
    return {name: array[0] for name, array in np.load("in.npz").items()}, result.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_kind_of_mask_and_an_empty_image(workdir, encoding):
    assert convert(DATASET, encoding=encoding).code == 0
    inputs = dict(np.load("in.npz"))
    assert inputs["gt_masks"].shape == (2, 3, 12, 10)
    np.testing.assert_array_equal(inputs["gt_masks"][0, :, :8], [SQUARE] * 3)
    targets, weights = opgraft.mask_target(**inputs, num_classes=2, mask_size=4, aligned=True)
    assert weights.sum(axis=(1, 3, 4)).tolist() == [[0, 48], [0, 0]]
    assert (targets[0, :, :, 1:3, 1:3] == 1).all()


def test_crowds_on_request_and_no_instances_at_all(workdir):
    convert(DATASET, "--crowds", "--images", 7)
    assert np.load("in.npz")["cls_targets"].tolist() == [[2, 2, 2, 1]]
    convert(DATASET, "--images", 9)
    assert opgraft.mask_target(**np.load("in.npz"), num_classes=2)[0].shape == (1, 0, 2, 28, 28)


def test_bad_files(workdir):
    convert(DATASET, "--images", 8).fails("no image with id 8")
    convert(DATASET["annotations"]).fails("not a COCO instances file")
    convert(DATASET | {"images": [{"id": 7, "height": 9, "width": 10}]}).fails("has size [8, 10]")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bbox": [np.nan, 0, 1, 1]}, "not four finite numbers"),
        ({"bbox": [None, 0, 1, 1]}, "not four finite numbers"),
        ({"category_id": 4}, "4 is missing"),
        ({"segmentation": {"size": [8, 10], "counts": [10, 4]}}, "do not add up"),
        ({"segmentation": [[1, 2, 5, 2, 5, 6, 1]]}, "odd number of coordinates"),
        ({"segmentation": [[1, 2, 5, 2, 1e12, 6]]}, "far outside the image"),
        ({"segmentation": "mask.png"}, "neither polygons nor run lengths"),
    ],
)
def test_a_bad_annotation_is_named(workdir, change, cause):
    annotations = [BASE | {"id": 5, "segmentation": SHAPES[0]} | change]
    convert(DATASET | {"annotations": annotations}).fails("annotation 5 of image 7", cause)


def test_numbers_saved_as_text(workdir):
    convert(DATASET | {"categories": [{"id": 90}, {"id": 100}]})
    expected = dict(np.load("in.npz"))
    document = json.dumps(DATASET | {"categories": [{"id": 90}, {"id": 100}]})
    assert convert(json.loads(document, parse_int=str)).code == 0
    np.testing.assert_equal(dict(np.load("in.npz")), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"segmentation": [SHAPES[1]]},
        {"segmentation": [SHAPES[2], [1, 2, 3, 2, 3, 4]]},
        {"segmentation": [[[1, 2], [5, 2], [5, 6], [1, 6]]]},
        {"segmentation": [[1, 2], [5, 2], [5, 6], [1, 6]]},
        {"segmentation": [1, 2, 5, 2, 5, 6, 1, 6]},
        {"segmentation": [[5, 6, 1, 2]]},
        {"segmentation": {"size": [8.0, 10.0], "counts": list(map(float, SHAPES[1]["counts"]))}},
        {"image_id": 7.0, "category_id": "1.0", "iscrowd": "False"},
        {"bbox": []},
        {"bbox": [5, 6, -4, -4]},
    ],
    ids=str,
)
def test_what_labelling_tools_write_is_read_without_a_word(workdir, change):
    inputs, said = convert_square(**change)
    np.testing.assert_array_equal(inputs["gt_masks"], [SQUARE] * 2)
    assert inputs["rois"].tolist() == [[1, 2, 5, 6]] * 2
    assert (inputs["cls_targets"].tolist(), said) == ([1, 1], "")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"segmentation": []}, "covers no pixel"),
        ({"segmentation": [[0.1, 0.2, 0.3, 0.2, 0.3, 0.4]]}, "covers no pixel"),
        ({"iscrowd": True}, "--crowds keeps"),
        ({"image_id": 8}, "no image with their image_id"),
    ],
)
def test_what_is_left_out_is_named(workdir, change, reason):
    inputs, said = convert_square(**change)
    assert inputs["cls_targets"].tolist() == [1] and f"{reason}: annotation 5" in said


def test_a_box_that_misses_its_mask_is_named(workdir):
    assert (
        "annotation 5 has the bbox [0.1, 0.2, 0.4" in convert_square(bbox=[0.1, 0.2, 0.4, 0.5])[1]
    )


def test_a_file_of_crowds_alone_is_read(workdir):
    crowds = [annotation | {"iscrowd": 1} for annotation in DATASET["annotations"]]
    assert "all are kept" in convert(DATASET | {"annotations": crowds}).err
    assert np.load("in.npz")["cls_targets"][0].tolist() == [2, 2, 2, 1]


@pytest.mark.parametrize(
    "categories",
    [
        [{"id": 0, "name": "pets"}, {"id": 1, "supercategory": "pets"}],
        [{"id": 0, "name": "_background_"}, {"id": 1}],
        [{"id": 1}, {"id": 1.0}],
    ],
)
def test_a_category_that_is_none_shifts_no_class(workdir, categories):
    inputs, said = convert_square(categories=categories)
    assert (inputs["cls_targets"].tolist(), said) == ([1, 1], "")


def test_classes_that_differ_from_their_ids_are_reported(workdir):
    change = {"categories": [{"id": 0}, {"id": 1}], "category_id": 0}
    inputs, said = convert_square(**change)
    assert inputs["cls_targets"].tolist() == [2, 1] and "0 is class 1, 1 is class 2" in said
    inputs, said = convert_square("--keep-ids", **change)
    assert (inputs["cls_targets"].tolist(), said) == ([1, 0], "")


def test_the_script_does_not_write_over_the_annotations(workdir):
    Path("coco.json").write_text(json.dumps(DATASET))
    Path("in.npz").symlink_to("coco.json")
    run(sys.executable, SCRIPT, "coco.json", "-o", "in.npz", check=False).fails("would be lost")
    assert json.loads(Path("coco.json").read_text()) == DATASET
