"""The recipes for Mask R-CNN: checkpoints, the README's commands, and a model that is trained."""

import argparse
import re
import runpy
import sys
from pathlib import Path

import onnx
import pytest
import torch

import opgraft
from opgraft.onnx_model.io.loading import read_model
from opgraft.onnx_model.passes import rewrites
from opgraft.verification.trials import Judge
from tests.helpers.activations import activation_bytes
from tests.helpers.processes import ROOT, run

detection = pytest.importorskip("torchvision.models.detection")

from tests.helpers.detectors import assert_torchvisions, photos, tiny  # noqa: E402


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "export")
    return lambda name: runpy.run_path(str(ROOT / "export" / f"{name}.py"))


@pytest.mark.parametrize(
    "saved",
    [
        lambda weights: weights,
        lambda weights: {"model": weights, "args": argparse.Namespace(lr=1)},
        lambda weights: {"state_dict": {f"module.{name}": t for name, t in weights.items()}},
    ],
)
def test_checkpoints_are_read_as_training_scripts_save_them(recipe, workdir, saved):
    read, weights = recipe("checkpoints")["read_weights"], tiny().state_dict()
    torch.save(saved(weights), "c.pt")
    read("c.pt").load_into(other := tiny(seed=1))
    assert all(map(torch.equal, other.state_dict().values(), weights.values()))
    with pytest.raises(opgraft.ArgumentError, match="does not fit this FasterRCNN"):
        read("c.pt").load_into(tiny(masks=False))
    for wrong, message in ((tiny(), "more than weights"), ({"a": 1}, "no weights")):
        torch.save(wrong, "c.pt")
        with pytest.raises(opgraft.ArgumentError, match=message):
            read("c.pt")


@pytest.mark.stress
@pytest.mark.parametrize("name", ["maskrcnn_resnet50_fpn_v2", "fasterrcnn_resnet50_fpn"])
def test_a_checkpoint_tells_its_model(recipe, workdir, name):
    settings = {"min_size": 96, "rpn_post_nms_top_n_test": 10, "box_detections_per_img": 4}
    torch.manual_seed(0)
    model = getattr(detection, name)(weights_backbone=None, num_classes=3, **settings)
    # Without statistics for its normalisation, the features grow until no box is left.
    for _ in range(30):
        model.backbone(model.transform(list(photos(1, 60, 80)))[0].tensors)
    model.eval()
    torch.save(model.state_dict(), "own.pt")
    detector, (photo,) = recipe("mask_rcnn")["make"]("own.pt", **settings)
    assert photo.shape == (3, 600, 512)
    assert assert_torchvisions(detector(photos(1, 60, 80)), model, photos(1, 60, 80))


def test_weights_that_cannot_be_downloaded(recipe, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.models.get_model", offline)
    with pytest.raises(opgraft.OpgraftError, match="pass --arg checkpoint=FILE"):
        recipe("mask_rcnn")["make"]()


def _pastes_inputs(path):
    (paste,) = (node for node in onnx.load(path).graph.node if node.op_type == "PasteMasks")
    return list(paste.input[:2])


def _bytes_per_image(path):
    rewrites.inline_standard_forms(model := onnx.load(path))
    shapes = {"images": ((1, 3, 320, 320), (1, 3, 480, 640), (4, 3, 1080, 1920))}
    return activation_bytes(model, shapes) / 4


@pytest.mark.stress
def test_the_readmes_commands(workdir):
    """Random weights lie where torchvision keeps the pretrained ones."""
    pytest.importorskip("tensorrt_rtx")
    from PIL import Image

    from benchmarks.detector import busy_model, photograph

    cached = (
        workdir / "hub/checkpoints" / Path(detection.MaskRCNN_ResNet50_FPN_Weights.DEFAULT.url).name
    )
    cached.parent.mkdir(parents=True)
    torch.save(busy_model().state_dict(), cached)
    Image.fromarray((photograph()[0] * 255).byte().permute(1, 2, 0).numpy()).save("photo.jpg")
    (workdir / "export").symlink_to(ROOT / "export")
    pattern = r"^(?:opgraft export|opgraft build|python export/).*rcnn.*"
    commands = re.findall(pattern, (ROOT / "README.md").read_text(), re.M)
    done = run("bash", "-euc", "\n".join(commands), env={"TORCH_HOME": str(workdir)})
    assert len(commands) == 3 and "warning" not in done.err
    assert (workdir / "rcnn.engine").is_file() and Image.open("result.png").size == (640, 480)
    opgraft.convert("rcnn.onnx", "unpasted.onnx", outputs=_pastes_inputs("rcnn.onnx"), verify=False)
    # The network with two kinds of form in it, and then what the third kind adds.
    unpasted, whole = map(_bytes_per_image, ("unpasted.onnx", "rcnn.onnx"))
    print(f"per image: {unpasted:,.0f} bytes without pasting, {whole:,.0f} with it")
    assert unpasted < 1e9 and whole - unpasted < 1e9
    assert whole < 1.1e9  # the manual gives 1.08 GB


@pytest.mark.stress
def test_a_trained_model_keeps_its_accuracy(recipe, cli):
    script, shapes = ROOT / "export/shapes.py", recipe("shapes")
    run(sys.executable, script, "train", "-o", "shapes.pt")
    model = shapes["make"]()[0].model.eval()

    @torch.no_grad()
    def torchvisions(images):
        (found,) = model(list(torch.from_numpy(images)))
        found["masks"] = found["masks"][:, 0]
        return {name: value[None] for name, value in found.items()} | {
            "counts": [len(found["boxes"])]
        }

    expected = shapes["mask_ap"](torchvisions)
    assert expected >= 0.75
    for precision, allowed in (("fp32", 0.002), ("fp16", 0.01)):
        report = cli("export", f"{script}:make", "-o", "m.onnx", "--precision", precision, "--json")
        assert report.json()["precision"] == precision and not report.json()["warnings"]
        rounding = Judge(read_model("m.onnx")).runnable
        found = shapes["mask_ap"](lambda images, file=rounding: file.run({"images": images}))
        print(f"mask AP: {expected:.4f} in torchvision, {found:.4f} in {precision}")
        assert found == pytest.approx(expected, abs=allowed)
    assert float(run(sys.executable, script, "score", "m.onnx").out.split()[-1]) >= 0.75
