"""From a wheel and outside the checkout: export, build, predict and evaluate trained detectors."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import coco, work
from tests.helpers.processes import ROOT, run

av = pytest.importorskip("av")
pytest.importorskip("tensorrt_rtx")
pytest.importorskip("torchvision")

pytestmark = pytest.mark.stress

DETR = "facebook/detr-resnet-50"
# Model-labelled on the sample photographs: the image, the category, and x, y, width and height.
PHOTOGRAPHS = "astronaut.jpg", "cameraman.jpg", "cat.jpg", "coffee.jpg"
CATEGORIES = {1: "person", 17: "cat", 47: "cup", 50: "spoon"}
OBJECTS = [
    (1, 1, [20, 15, 345, 497]),
    (2, 1, [0, 62, 330, 448]),
    (3, 17, [0, 0, 410, 300]),
    (4, 47, [170, 18, 240, 288]),
    (4, 50, [322, 65, 103, 262]),
]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Return a function that runs a command of the installed wheel, and reads its report."""
    folder = tmp_path_factory.mktemp("wheel")
    options = "--no-deps", "--no-build-isolation", f"-Cbuild-dir={Path(sys.prefix, 'build')}"
    run(sys.executable, "-m", "pip", "wheel", *options, "--wheel-dir", folder, ROOT)
    run(sys.executable, "-m", "venv", folder / "env")
    # It borrows our dependencies, but not the hook that points at the checkout.
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(np.__file__).parents[1]))
    run(folder / "env/bin/pip", "install", "--no-deps", "--ignore-installed", *folder.glob("*.whl"))
    place = run(folder / "env/bin/python", "-c", "import opgraft; print(opgraft.__file__)").out
    assert place.startswith(str(packages))
    return lambda *words: run(folder / "env/bin/opgraft", *words, "--json").json()


def write_clip(picture, count):
    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("h264", 25)
        stream.width, stream.height = picture.size
        for _ in range(count):
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())


def predicted_names(installed, model, *sources):
    installed("predict", model, *sources, "-o", "found")
    lines = list(map(json.loads, Path("found/results.jsonl").read_text().splitlines()))
    assert all(Path(line["drawn"]).is_file() for line in lines)
    return {(Path(line["source"]).name, line["frame"]): line["names"] for line in lines}


def test_trained_detr_on_real_photographs(installed):
    work.require_download(DETR)
    from tests.helpers.transformers_models import pipeline_results

    shutil.copytree(ROOT / "python/opgraft/detection/samples", "photos")
    frames = {name: np.array(Image.open(f"photos/{name}").convert("RGB")) for name in PHOTOGRAPHS}
    write_clip(Image.open("photos/coffee.jpg"), 2)
    assert not installed("export", f"hf:{DETR}", "-o", "detr.onnx")["warnings"]
    installed("build", "detr.onnx", "-o", "detr.engine")
    names = predicted_names(installed, "detr.onnx", "photos", "clip.mp4")
    assert "cat" in names["cat.jpg", None] and "person" in names["astronaut.jpg", None]
    assert "cup" in names["clip.mp4", 1]

    sizes = {name: frame.shape[:2] for name, frame in frames.items()}
    truth = [dict(zip(("image_id", "category_id", "bbox"), one, strict=True)) for one in OBJECTS]
    coco.write_annotations("val.json", sizes, truth, CATEGORIES)
    found = enumerate(pipeline_results(DETR, frames.values()), 1)
    results = [entry for number, one in found for entry in coco.results_of(one, number)]
    expected = coco.average_precision("val.json", results, "bbox")
    (ours,) = installed("evaluate", "detr.onnx", "--annotations=val.json", "--images=photos")[
        "models"
    ]
    print("DETR", expected, ours["box_ap"])
    assert expected > 0.5 and ours["box_ap"] == pytest.approx(expected, abs=0.002)


def test_the_shapes_model(installed, shapes_checkpoint):
    shapes = runpy.run_path(shutil.copy(ROOT / "export/shapes.py", "."))
    annotations = shapes["write_dataset"](Path("val"))
    shapes["write_dataset"](Path("photos"), 16, seed=4)
    write_clip(Image.open("val/scene1.jpg"), 5)
    settings = f"checkpoint={shapes_checkpoint}", "pixels=uint8", "masks=crops"
    installed(
        "export",
        "shapes.py:make",
        "-i",
        "photos",
        "-o",
        "m.onnx",
        *(f"--arg={s}" for s in settings),
    )
    installed("convert", "m.onnx", "-o", "half.onnx", "--precision=fp16", "-i", "photos")
    installed("convert", "m.onnx", "-o", "int8.onnx", "--precision=int8", "-i", "photos")
    installed("build", "half.onnx", "-o", "m.engine")
    assert "CPU kernel" in json.dumps(
        installed("run", "m.onnx", "-i", "val/scene1.jpg", "-o", "a.npz")
    )
    names = predicted_names(installed, "m.onnx", "val", "clip.mp4")
    assert len(names) == 105 and sorted(names["clip.mp4", 4]) == sorted(names["scene1.jpg", None])

    model, results = shapes["make"](shapes_checkpoint)[0].model.eval(), []
    for number in range(1, 101):
        image = torch.tensor(np.array(Image.open(f"val/scene{number}.jpg"))).permute(2, 0, 1)
        with torch.no_grad():
            results += coco.results_of(*model([image / 255]), number)
    options = "--annotations", annotations, "--images=val", "--max-drop=0.01"
    found = installed("evaluate", "m.onnx", "half.onnx", "int8.onnx", *options)["models"]
    for kind in ("bbox", "segm"):
        expected = coco.average_precision(annotations, results, kind)
        ours = [one[coco.FIELDS[kind]] for one in found]
        print("shapes", kind, expected, ours)
        assert expected > 0.7 and ours[0] == pytest.approx(expected, abs=0.002)
