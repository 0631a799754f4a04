"""`opgraft.evaluate` and its command, held to pycocotools."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import opgraft
from tests.helpers import colour_detector as colours

IDS = {"blue": 3, "red": 17, "green": 40}  # not the model's labels
SIGMAS = [0.05, 0.1]
FLAGS = "--annotations", "val.json", "--images", "val"


@pytest.fixture
def dataset():
    """Annotations that are a little off, by different amounts, so that no AP is 0 or 1."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for shift, image_id in enumerate((50, 7, 1000, 8)):
        colours.scene(f"val/é{shift}.png", shift=shift)
        images.append({"id": image_id, "file_name": f"é{shift}.png", "height": 40, "width": 60})
        for name, box in colours.BOXES.items():
            x1, y1, x2, y2 = (np.add(box, [shift, 0] * 2) + rng.integers(-2, 3, 4)).tolist()
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": IDS[name],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": int(len(annotations) == 4),
                    "segmentation": [[x1, y1, x2, y1, x1, y2]],
                    "keypoints": [x1, y1, 2, x2, y2, 2],
                    "num_keypoints": 2,
                }
            )
    categories = [{"id": key, "name": name, "sigmas": SIGMAS} for name, key in IDS.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    Path("val.json").write_text(json.dumps(document))
    colours.save(keypoints=True)
    return document


def evaluate(document, model="m.onnx", encoding="utf-8"):
    Path("other.json").write_text(json.dumps(document), encoding)
    return opgraft.evaluate(model, "other.json", "val")


def figures(found):
    return found.box_ap, found.mask_ap, found.keypoint_ap


def by_pycocotools(results, kind, category=None):
    truth = COCO("val.json")
    job = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), kind)
    job.params.kpt_oks_sigmas = np.array(SIGMAS)
    job.params.catIds = [category] if category else job.params.catIds
    job.evaluate(), job.accumulate(), job.summarize()
    return job.stats[0]


def known_results(document):
    """What the model must find, worked out without it."""
    for shift, image in enumerate(document["images"]):
        for name, box in colours.BOXES.items():
            x1, y1, x2, y2 = box = np.add(box, [shift, 0] * 2).tolist()
            mask = opgraft.paste_masks([[colours.CROP]], [[box]], (40, 60), binarize=0.5)[0, 0]
            yield {
                "image_id": image["id"],
                "category_id": IDS[name],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": colours.LEVELS[name] / 255,
                "segmentation": coco_masks.encode(np.asfortranarray(mask, np.uint8)),
                "keypoints": [x1, y1, 1, x2, y2, 1],
            }


@pytest.mark.parametrize(("masks", "uint8"), [("crops", True), ("soft", False)])
def test_the_figures_are_those_of_pycocotools(dataset, capsys, masks, uint8):
    found = opgraft.evaluate(
        colours.save(masks=masks, uint8=uint8, keypoints=True), "val.json", "val"
    )
    assert capsys.readouterr().out == "" and found.images == 4 and found.ms_per_image > 0
    results, kinds = list(known_results(dataset)), ("bbox", "segm", "keypoints")
    assert all(0.1 < figure < 0.95 for figure in figures(found))
    assert figures(found) == pytest.approx([by_pycocotools(results, kind) for kind in kinds])
    for name, key in IDS.items():
        expected = [by_pycocotools(results, kind, key) for kind in kinds]
        assert figures(found.per_class[name]) == pytest.approx(expected)


def test_the_command_compares_models_and_saves_results(cli, dataset):
    models = "m.onnx", colours.save("worse.onnx", shift=3, keypoints=True)
    first, second = cli("evaluate", *models, *FLAGS, "--results", "r.json", "--json").json()[
        "models"
    ]
    for row, path in ((first, "r.json"), (second, "r-2.json")):
        saved = json.loads(Path(path).read_text())
        assert row["mask_ap"] == pytest.approx(by_pycocotools(saved, "segm"))
    drop = max(first[name] - second[name] for name in ("box_ap", "mask_ap", "keypoint_ap"))
    assert (first["drop"], second["drop"]) == (0, drop) and drop > 0.1
    ran = cli("evaluate", *models, *FLAGS, "--max-drop", drop - 1e-6)
    ran.fails(f"worse.onnx loses {drop:.4f}")
    assert f"{first['box_ap']:.4f}" in ran.out and "ms per image" in ran.out
    assert f"{second['per_class']['red']['mask_ap']:.4f}" in ran.out
    assert cli("evaluate", *models, *FLAGS, "--max-drop", drop).code == 0
    assert cli("evaluate", *reversed(models), *FLAGS, "--max-drop", 0).code == 0
    cli("evaluate", "m.onnx", *FLAGS, "--max-drop", 0.1).fails("two models", code=2)
    boxes_only = colours.save("boxes.onnx", masks=None)
    cli("evaluate", "m.onnx", boxes_only, *FLAGS, "--max-drop", 0.1).fails("boxes.onnx loses")


@pytest.mark.parametrize("path", ["val.json", "m.onnx", "val/é1.png"])
def test_results_never_replace_an_input(cli, dataset, path):
    cli("evaluate", "m.onnx", *FLAGS, "--results", path).fails("would replace an input")


def each(part, **changes):
    def change(document):
        for entry in document[part]:
            entry |= {key: make(entry) for key, make in changes.items()}

    return change


def run_lengths(annotation, compressed):
    encoded = coco_masks.frPyObjects(annotation["segmentation"], 40, 60)[0]
    edges = np.flatnonzero(np.diff(coco_masks.decode(encoded).ravel("F"), prepend=0, append=2))
    runs = np.diff(edges, prepend=0).tolist()
    return {"size": [40, 60], "counts": encoded["counts"].decode() if compressed else runs}


SAME = {
    "ids as text": each("annotations", image_id=lambda a: str(a["image_id"])),
    "ids as floats": each("images", id=lambda i: float(i["id"]), width=lambda i: 60.0),
    "annotation ids from 0": each("annotations", id=lambda a: a["id"] - 1),
    "one annotation id for all": each("annotations", id=lambda a: 1),
    "numbers as text": each("annotations", bbox=lambda a: list(map(str, a["bbox"]))),
    "no iscrowd": each("annotations", iscrowd=lambda a: a["iscrowd"] or None),
    "no sizes": each("images", height=lambda i: None, width=lambda i: None),
    "windows folders": each("images", file_name=lambda i: "C:\\data\\" + i["file_name"]),
    "another folder": each("images", file_name=lambda i: "images/val/" + i["file_name"]),
    "macOS accents": each("images", file_name=lambda i: i["file_name"].replace("é", "e\u0301")),
    "capitals": each("categories", name=lambda c: f" {c['name'].title()} "),
    "flat polygon": each("annotations", segmentation=lambda a: a["segmentation"][0]),
    "points": each(
        "annotations", segmentation=lambda a: np.reshape(a["segmentation"], (1, 3, 2)).tolist()
    ),
    "a speck": each("annotations", segmentation=lambda a: [[1, 1, 2, 2], *a["segmentation"]]),
    "listed runs": each("annotations", segmentation=lambda a: run_lengths(a, False)),
    "compressed runs": each("annotations", segmentation=lambda a: run_lengths(a, True)),
    "unused parent": lambda d: d["categories"].insert(0, {"id": 0, "name": "red"}),
    "repeated image": lambda d: d["images"].append(d["images"][0]),
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_of_the_file_give_the_same_figures(dataset, form):
    expected = evaluate(dataset)
    SAME[form](dataset)
    found = evaluate(dataset, encoding="utf-16" if "windows" in form else "utf-8-sig")
    assert figures(found) == figures(expected)


def test_results_keep_ids_that_are_words(dataset):
    expected = evaluate(dataset)
    each("images", id=lambda i: f"a{i['id']:04}")(dataset)
    each("annotations", image_id=lambda a: f"a{a['image_id']:04}")(dataset)
    found = evaluate(dataset)
    assert figures(found) == figures(expected) and found.results[0]["image_id"] == "a0007"


WRONG = {
    "['annotations'][0]['bbox'][0]": each("annotations", bbox=lambda a: ["x"] * 4),
    "bbox is not x, y": each("annotations", bbox=lambda a: [1, 2, 3]),
    "odd number of coordinates": each("annotations", segmentation=lambda a: [[1] * 7]),
    "far outside the image": each("annotations", segmentation=lambda a: [[1e12] * 6]),
    "do not add up": each("annotations", segmentation=lambda a: {"size": [40, 60], "counts": [1]}),
    "lengths do not": each(
        "annotations", segmentation=lambda a: {"size": [40, 60], "counts": "55"}
    ),
    "size [60, 40]": each("annotations", segmentation=lambda a: {"size": [60, 40], "counts": "0"}),
    "category_id 9, which": each("annotations", category_id=lambda a: 9),
    "but crowd regions": each("annotations", iscrowd=lambda a: 1),
    "has 1; give": each("annotations", keypoints=lambda a: [1, 1, 1]),
    "several images": each("images", id=lambda i: 1),
    "4 of 4 annotated images": each("images", file_name=lambda i: f"{i['id']}.jpg"),
    "lists (80, 60)": each("images", height=lambda i: 80),
    "if it means 'red'": each("categories", name=lambda c: c["name"].replace("red", "reds")),
    "no category in": each("categories", name=lambda c: f"class {c['id']}"),
    "all called 'red'": each("categories", name=lambda c: "red"),
    "['categories'], field required": lambda d: d.pop("categories"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_file_is_refused_with_the_cause(cli, dataset, message):
    WRONG[message](dataset)
    Path("val.json").write_text(json.dumps(dataset))
    cli("evaluate", "m.onnx", *FLAGS).fails(message)


def test_a_broken_image_fails_the_evaluation(cli, dataset):
    Path("val/é2.png").write_text("<html>")
    cli("evaluate", "m.onnx", *FLAGS).fails("2.png is not an image")


def test_a_category_that_the_model_lacks_counts_as_missed(dataset):
    dataset["categories"][0]["name"] = "purple"
    with pytest.warns(opgraft.OpgraftWarning, match="no class 'purple'"):
        found = evaluate(dataset)
    assert found.per_class["purple"].box_ap == 0 < found.per_class["red"].box_ap


def test_parts_that_are_not_annotated_have_no_figure(dataset):
    expected = evaluate(dataset)
    each("annotations", segmentation=lambda a: [], keypoints=lambda a: None)(dataset)
    assert figures(evaluate(dataset)) == (expected.box_ap, None, None)


def test_a_model_that_finds_nothing_has_an_ap_of_zero(dataset):
    for image in dataset["images"]:
        Image.new("RGB", (60, 40)).save(f"val/{image['file_name']}")
    assert figures(evaluate(dataset)) == (0, 0, 0)


@pytest.mark.parametrize(
    ("ids", "classes", "message"),
    [
        ((1, 2, 3), 4, None),
        ((1, 2, 3), None, None),
        ((0, 1, 2), None, "no class 0"),
        ((1, 2, 9), 4, "no class 9"),
        ((1, 5, 9), None, "finds the label 2"),
    ],
)
def test_without_names_the_numbers_must_fit(dataset, ids, classes, message):
    expected, new = evaluate(dataset), dict(zip((17, 40, 3), ids, strict=True))
    each("categories", id=lambda c: new[c["id"]])(dataset)
    each("annotations", category_id=lambda a: new[a["category_id"]])(dataset)
    model = colours.save(class_names=[], classes=classes, keypoints=True)
    if message is None:
        assert figures(evaluate(dataset, model)) == pytest.approx(figures(expected))
    else:
        with pytest.raises(opgraft.ArgumentError, match=message):
            evaluate(dataset, model)


@pytest.mark.parametrize("annotated_upright", [True, False])
def test_the_listed_sizes_tell_whether_the_annotator_turned_the_images(dataset, annotated_upright):
    expected = evaluate(dataset)
    # Turned upside down, the image with the lowest id keeps its size. The other one decides.
    for shift, orientation, turns in ((1, 3, 2), (2, 6, 1)):
        exif = Image.Exif()
        exif[0x0112] = orientation
        pixels = np.rot90(colours.scene(shift=shift), turns * annotated_upright)
        Image.fromarray(pixels).save(f"val/é{shift}.png", exif=exif)
    assert figures(evaluate(dataset)) == figures(expected)
