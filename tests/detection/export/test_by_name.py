"""Detectors by name: checkpoints, settings, BatchNorm's epsilon and class names."""

import argparse
import collections
import datetime
import json
import pathlib
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import opgraft
from opgraft.torch import load_detector
from tests.helpers.processes import ROOT

models = pytest.importorskip("torchvision.models")

from tests.helpers.detectors import assert_torchvisions, livened, photos, tiny  # noqa: E402

NAME = "fasterrcnn_mobilenet_v3_large_320_fpn"
SMALL = {"min_size": 96, "max_size": 128}


def built(name, **settings):
    torch.manual_seed(0)
    return models.get_model(name, weights=None, weights_backbone=None, num_classes=3, **settings)


def calibrated(model):
    """Without statistics for its normalisation, the features grow until no box is left."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.backbone.train()(model.transform.eval()(list(photos(2, 60, 80)))[0].tensors)
    return model.eval()


@pytest.fixture(scope="module")
def model():
    # A narrow box head keeps the checkpoints small.
    head = models.detection.faster_rcnn.TwoMLPHead(256 * 49, 8)
    predictor = models.detection.faster_rcnn.FastRCNNPredictor(8, 3)
    model = built(NAME, **SMALL)
    model.roi_heads.box_head, model.roi_heads.box_predictor = head, predictor
    return calibrated(livened(model))


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    torch.save(model.state_dict(), path := tmp_path_factory.mktemp("weights") / "best.pt")
    return path


def load(checkpoint, **settings):
    return load_detector(f"torchvision:{NAME}", checkpoint=checkpoint, **SMALL | settings)


def has_weights_of(detector, model):
    return all(map(torch.equal, detector.model.state_dict().values(), model.state_dict().values()))


def prefixed(weights, prefix):
    return {prefix + name: tensor for name, tensor in weights.items()}


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, output=pathlib.Path("runs")),
    "ap": np.float64(0.4),
    "losses": np.arange(3.0),
    "history": collections.defaultdict(list, loss=[1.0]),
    "window": collections.deque([1.0]),
    "date": datetime.date(2024, 1, 1),
}


@pytest.mark.parametrize(
    "saved",
    [
        lambda weights: {"model": weights, **EXTRAS},
        lambda weights: {"state_dict": prefixed(weights, "net.") | {"loss.w": torch.ones(1)}},
        lambda weights: ({"model_state_dict": prefixed(weights, "module._orig_mod.")}, 3),
    ],
)
def test_checkpoints_are_read_as_training_scripts_save_them(model, workdir, saved):
    torch.save(saved(model.state_dict()), "c.pt")
    assert has_weights_of(load("c.pt"), model)


def test_safetensors_and_the_old_format(model, workdir):
    pytest.importorskip("safetensors.torch").save_file(model.state_dict(), "c.safetensors")
    saved = {"model": model.state_dict(), "ap": np.float32(1), "args": argparse.Namespace(a=1)}
    torch.save(saved, "old.pth", _use_new_zipfile_serialization=False)
    assert has_weights_of(load("c.safetensors"), model) and has_weights_of(load("old.pth"), model)


class Touches:
    def __reduce__(self):
        return open, ("touched", "w")


def test_no_code_of_a_checkpoint_runs(model, workdir):
    torch.save({"model": model.state_dict(), "logger": Touches()}, "c.pt")
    assert has_weights_of(load("c.pt"), model) and not (workdir / "touched").exists()


def test_a_file_with_several_models(model, workdir):
    weights = model.state_dict()
    other = weights | {"rpn.head.cls_logits.bias": weights["rpn.head.cls_logits.bias"] + 1}
    torch.save({"model_ema": other, "model": weights}, "c.pt")
    assert has_weights_of(usual := load("c.pt"), model)
    assert usual.assumed["checkpoint_key"] == "model"
    assert not has_weights_of(load("c.pt", checkpoint_key="model_ema"), model)
    torch.save({"teacher": other, "student": weights}, "c.pt")
    with pytest.raises(opgraft.ArgumentError, match="checkpoint_key=NAME.* teacher, student"):
        load("c.pt")


def test_files_that_hold_no_weights_for_the_model(checkpoint, workdir):
    torch.save({"model": tiny()}, "c.pt")
    lines = r"model = torch.load\('c.pt'.*\)\['model'\]\n  opgraft.export\(model"
    with pytest.raises(opgraft.ArgumentError, match=lines):
        load("c.pt")
    torch.save({"a": torch.ones(1)}, "c.pt")
    with pytest.raises(opgraft.ArgumentError, match="has no weights of"):
        load("c.pt")
    for damaged in (b"", b"version https://git-lfs", checkpoint.read_bytes()[:5000]):
        (workdir / "c.pt").write_bytes(damaged)
        with pytest.raises(opgraft.FileError, match="c.pt"):
            load("c.pt")
    with pytest.raises(opgraft.ArgumentError, match="does not fit ssdlite320"):
        load_detector("torchvision:ssdlite320_mobilenet_v3_large", checkpoint=checkpoint)


def test_it_takes_frames_and_says_what_it_assumed(model, checkpoint):
    detector, frames = load(checkpoint), (photos(1, 60, 80) * 255).byte()
    assert assert_torchvisions(detector(frames.permute(0, 2, 3, 1)), model, frames / 255)
    assumed = detector.assumed
    assert (assumed["eps"], assumed["box_score_thresh"]) == (1e-5, 0.05)
    assert assumed["anchor_sizes"][0] == (32, 64, 128, 256, 512) and "min_size" not in assumed


def test_other_anchors(workdir):
    trained = built("ssdlite320_mobilenet_v3_large")
    trained.anchor_generator = models.detection.anchor_utils.DefaultBoxGenerator(
        [[2]] * 6, scales=(sizes := [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])
    )
    widths = [layer[1].in_channels for layer in trained.head.regression_head.module_list]
    norm = lambda width: torch.nn.BatchNorm2d(width, eps=1e-3)  # noqa: E731
    trained.head = models.detection.ssdlite.SSDLiteHead(widths, [4] * 6, 3, norm)
    torch.save(calibrated(livened(trained)).state_dict(), "c.pt")
    name, images = "torchvision:ssdlite320_mobilenet_v3_large", photos(1, 60, 80)
    with pytest.raises(opgraft.ArgumentError, match="trained with other anchor_sizes"):
        load_detector(name, checkpoint="c.pt")
    settings = {"anchor_sizes": sizes, "aspect_ratios": [2], "pixels": "float"}
    detector = load_detector(name, checkpoint="c.pt", **settings)
    assert assert_torchvisions(detector(images), trained, images)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_szie": 320}, "no setting 'min_szie'; did you mean 'min_size'"),
        ({"score_thresh": 0.5}, "did you mean 'box_score_thresh'"),
        ({"box_score_thresh": "high"}, "box_score_thresh cannot be 'high'"),
        ({"anchor_sizes": [8, 16]}, "anchor_sizes needs 3 entries"),
        ({"num_classes": 5}, "the weights are for 3"),
        ({"classes": ["cat"]}, "1 class names, but the model has 2 classes"),
    ],
)
def test_wrong_settings(checkpoint, settings, message):
    with pytest.raises(opgraft.ArgumentError, match=message):
        load(checkpoint, **settings)


def coco(**names):
    return json.dumps({"categories": [{"id": id, "name": name} for name, id in names.items()]})


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("c.txt", "\ufeffcat, small \r\n\r\ndog\r\n", ("cat, small", "dog")),
        ("c.csv", "sep=;\r\n# Exported today\r\ncat\r\ndog", ("cat", "dog")),
        ("c.txt", "cat, dog", ("cat", "dog")),
        ("c.csv", '"cat";;\ndog;;\n;;\n', ("cat", "dog")),
        ("c.json", '["__background__", "cat", "dog"]', ("cat", "dog")),
        ("c.json", coco(dog=2, cat=1), ("cat", "dog")),
        ("c.json", coco(dog=1, cat=0), ("cat", "dog")),
        ("c.json", coco(dog=18, cat=17), ("cat", "dog")),
        ("c.json", coco(dog=2), ("N/A", "dog")),
    ],
)
def test_class_names_from_a_file(checkpoint, workdir, name, text, expected):
    (workdir / name).write_text(text)
    assert load(checkpoint, classes=name).class_names == ("__background__", *expected)


def test_weights_that_cannot_be_downloaded(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.models.get_model", offline)
    with pytest.raises(opgraft.OpgraftError, match="pass it as `checkpoint`"):
        load_detector("torchvision:maskrcnn_resnet50_fpn")


def test_wrong_usage(cli):
    assert "did you mean 'maskrcnn_resnet50_fpn'" in cli(
        "export", "torchvision:mask_rcnn_resnet50_fpn", "-o", "m.onnx"
    ).err.replace("\n", " ")
    assert cli("export", "model.py:make", "-o", "m.onnx", "--checkpoint", "c.pt").code == 2


def test_the_epsilon_is_that_of_fine_tuning_unless_it_matters(workdir):
    model = calibrated(built("fasterrcnn_resnet50_fpn", **SMALL))
    model.roi_heads.box_predictor.cls_score.weight.data *= 5
    # torchvision's own weights come with frozen normalisations.
    weights = {n: t for n, t in model.state_dict().items() if "num_batches_tracked" not in n}
    small = SMALL | {"rpn_post_nms_top_n_test": 10, "inputs": photos(1, 60, 80), "pixels": "float"}
    torch.save(weights, "own.pt")
    detector = load_detector(None, checkpoint="own.pt", **small)
    assert detector.assumed["model"] == "fasterrcnn_resnet50_fpn"
    assert detector.assumed["eps"] == detector.model.backbone.body.bn1.eps == 0
    for name, power in (("conv1.weight", 1), ("bn1.running_mean", 1), ("bn1.running_var", 2)):
        weights[f"backbone.body.{name}"][:8] *= 1e-3**power  # channels that are almost dead
    torch.save(weights, "own.pt")
    with pytest.raises(opgraft.ArgumentError, match="depend on it.* --arg eps=0.* eps=1e-05"):
        load_detector(None, checkpoint="own.pt", **small)
    detector = load_detector(None, checkpoint="own.pt", eps=1e-5, **small)
    assert detector.model.backbone.body.bn1.eps == 1e-5 and "eps" not in detector.assumed


@pytest.mark.stress
@pytest.mark.parametrize("name", models.list_models(models.detection))
def test_every_model_from_a_checkpoint(workdir, name):
    settings = {} if "ssd" in name else SMALL
    few = {"rpn_post_nms_top_n_test": 10, "box_detections_per_img": 4}
    settings = settings | (few if "rcnn" in name else {"score_thresh": 0.0, "topk_candidates": 5})
    model, images = calibrated(built(name, **settings)), photos(1, 60, 80)
    torch.save(model.state_dict(), "own.pt")
    # The example's factory tells these from their weights.
    is_told = "rcnn_resnet50" in name
    make = runpy.run_path(str(ROOT / "export/mask_rcnn.py"))["make"]
    eps = 1e-3 if "ssdlite" in name else 1e-5
    detector, _ = make("own.pt", model=None if is_told else name, eps=eps, **settings)
    assert assert_torchvisions(detector(images), model, images)


@pytest.mark.stress
def test_the_command(model, checkpoint, workdir, cli):
    (workdir / "photos/more").mkdir(parents=True)
    frames = [(photos(1, *size)[0] * 255).byte() for size in ((60, 80), (90, 50))]
    for name, frame in zip(("a.png", "more/b.bmp"), frames, strict=True):
        Image.fromarray(frame.permute(1, 2, 0).numpy()).save(f"photos/{name}")
    words = ["export", f"torchvision:{NAME}", "--checkpoint", checkpoint, "-i", "photos"]
    words += ["--classes", "cat,dog", "--arg", "min_size=96", "--arg", "max_size=128"]
    for source in (checkpoint, "photos/a.png"):
        assert cli(*words, "-o", source).code == 1
    done = cli(*words, "-o", "m.onnx", "--json")
    report = done.json()
    assert report["assumed"]["box_nms_thresh"] == 0.5 and "box_nms_thresh=0.5" in done.err
    assert len(report["cases"]) == 4 and not report["warnings"] and not report["stored_images"]
    with opgraft.load("m.onnx") as loaded:
        assert loaded.detections.class_names == ("__background__", "cat", "dog")
        found = loaded.run({"images": frames[1].permute(1, 2, 0).numpy()[None]})
    assert assert_torchvisions(found, model, frames[1][None] / 255)
