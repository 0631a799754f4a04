"""A detector from torchvision to a file, against torchvision, and on to an engine."""

import json
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

import opgraft
from opgraft.torch import Detector
from tests.helpers.processes import ROOT

detection = pytest.importorskip("torchvision.models.detection")

from tests.helpers.detectors import (  # noqa: E402
    assert_torchvisions,
    one_stage,
    photos,
    tiny,
)

PROFILE = "images=1x3x32x32:1x3x60x80:4x3x270x480"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    model, images = tiny(), [*photos(2, 60, 80), photos(1, 90, 50)[0]]
    detector = Detector(model, class_names=list("-abc"))
    report = opgraft.export(detector, (images,), folder / "m.onnx", store_images=True)
    assert [case.label for case in report.cases] == [
        "example",
        "check_inputs[0]",
        "the images, a batch of 2 at 48x71",
        "the images, a batch of 1 at 91x48",
    ]
    assert report.stored_images == 3 and not report.warnings and report.custom_nodes == 5
    return folder / "m.onnx"


@pytest.mark.parametrize("shape", [(1, 60, 80), (3, 49, 75), (1, 200, 90), (2, 30, 41)])
def test_the_file_gives_torchvisions_detections_with_our_library_and_without(exported, shape):
    images, session = photos(*shape, seed=1), onnxruntime.InferenceSession(exported)
    with opgraft.load(exported, device="cpu") as model:
        found = model.run({"images": images.numpy()})
        assert model.detections.class_names == tuple("-abc")
    plain = dict(zip(found, session.run(None, {"images": images.numpy()}), strict=True))
    assert assert_torchvisions(found, tiny(), images) == assert_torchvisions(plain, tiny(), images)
    assert found["counts"].all()


def test_verify_pairs_the_detections_of_the_stored_images(exported, cli):
    report = cli("verify", exported, "--json").json()
    boxes = report["cases"][0]["outputs"][0]
    assert report["passed"] and not report["warnings"] and boxes["paired"] > 10


def reordered(exported, order):
    """Return the model with the rows of every image picked by `order`."""
    model = onnx.load(exported)
    model.graph.initializer.append(numpy_helper.from_array(np.array(order), "order"))
    for name in ("boxes", "scores", "labels", "masks"):
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = [f"{name}_before" if own == name else own for own in names]
        model.graph.node.append(
            helper.make_node("Gather", [f"{name}_before", "order"], [name], axis=1)
        )
    return model


@pytest.mark.stress
def test_verify_names_a_lost_object(exported, cli):
    onnx.save(reordered(exported, [0, 0, *range(2, 30)]), "wrong.onnx")
    failed = cli("verify", "wrong.onnx", "--against", exported)
    assert failed.code == 1 and "is lost" in " ".join((failed.out + failed.err).split())


def test_a_detector_that_finds_nothing_proves_nothing(exported):
    model = onnx.load(exported)
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "score_threshold" and attribute.f > 0:
            attribute.f = 1.0
    with pytest.warns(opgraft.OpgraftWarning, match="detected nothing"):
        opgraft.verify(model)


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.stress), "fp16"])
def test_it_builds_with_dynamic_sizes(exported, cli, precision):
    pytest.importorskip("tensorrt_rtx")
    report = cli("convert", exported, "-o", "m.onnx", "--precision", precision, "--json").json()
    boxes = report["cases"][0]["outputs"][0]
    assert boxes["paired"] >= 19 * boxes["unpaired"] and boxes["precision"] == precision
    if precision == "fp16":
        kept = {(node["op_type"], node["module"]) for node in report["kept_fp32"]}
        assert not [one for one in kept if one[0] == "PyramidRoiAlign" or "backbone" in str(one)]
    assert (
        cli("build", "m.onnx", "-o", "m.engine", "--shape", PROFILE, "--backend", "rtx").code == 0
    )


def test_a_model_is_wrapped_and_held_to_torchvisions_own_code(workdir, monkeypatch):
    model = tiny(masks=False, strides=(8,), fixed_size=(64, 64)).train()
    usual = detection.transform.resize_boxes
    monkeypatch.setattr(detection.transform, "resize_boxes", lambda *given: usual(*given) + 1)
    with pytest.raises(opgraft.MismatchError, match="30 of 30 detections differ"):
        opgraft.export(model, photos(1, 60, 80), "m.onnx", dynamic_shapes={})
    assert model.training and not list(workdir.iterdir())


@pytest.mark.stress
@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({"v2": True}, "binary"),
        ({"strides": (4, 16), "fixed_size": (80, 48)}, "crops"),
        (
            {"masks": False, "min_size": 160, "max_size": 200, "rpn_pre_nms_top_n_test": 4000},
            "soft",
        ),
    ],
)
def test_other_kinds_export_and_build(cli, settings, masks):
    detector = Detector(tiny(**settings), masks=masks)
    report = opgraft.export(detector, photos(2, 60, 80), "m.onnx", precision="fp16")
    assert not report.warnings and report.cases[0].outputs[0].paired
    pytest.importorskip("tensorrt_rtx")
    assert (
        cli("build", "m.onnx", "-o", "m.engine", "--shape", PROFILE, "--backend", "rtx").code == 0
    )


@pytest.mark.stress
def test_a_whole_resnet50_gives_torchvisions_detections_by_winograd(workdir, monkeypatch):
    from benchmarks.detector import busy_model, photograph

    monkeypatch.setenv("OPGRAFT_WINOGRAD", "1")  # the default, except with the portable kernels
    model, images = busy_model(), photograph()
    assert not opgraft.export(model, images, "m.onnx").warnings
    with opgraft.load("m.onnx", device="cpu") as loaded:
        assert list(loaded.implementations.values()).count("Winograd convolution") == 26
        assert assert_torchvisions(loaded.run({"images": images.numpy()}), model, images) == 100


class Holder(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, frames):
        found = self.inner(frames.flip(1) / 255)
        return {"best": found["scores"][:, 0], "rows": found}


def test_a_module_that_returns_a_detectors_outputs_is_a_detector(workdir):
    frames, model = (photos(1, 60, 80) * 255).byte(), one_stage("SSD")
    with pytest.raises(opgraft.OpgraftError, match="wrap that in opgraft.torch.Detector"):
        opgraft.export(Holder(model), frames, "m.onnx")
    holder = Holder(Detector(model, class_names=list("abc")))
    report = opgraft.export(holder, frames.flip(1), "m.onnx")
    assert any(output.paired for output in report.cases[0].outputs)
    with opgraft.load("m.onnx") as loaded:
        assert loaded.detections.boxes == "rows_boxes" and loaded.detections.input.bgr
    (found,) = opgraft.predict("m.onnx", frames[0].permute(1, 2, 0).numpy(), min_score=0)
    (expected,) = model(list(frames / 255))
    assert found.names[0] == " abc"[expected["labels"][0]]
    assert found.boxes == pytest.approx(expected["boxes"].detach().numpy(), abs=0.01)


def test_a_forward_of_ones_own_that_runs_torchvisions_steps_is_refused_by_name(workdir):
    class Mine(detection.MaskRCNN):
        def forward(self, images):
            return super().forward(list(images))[0]["boxes"]

    model = tiny()
    model.__class__ = Mine
    with pytest.raises(opgraft.ArgumentError, match=r"the model \(Mine\): it overrides `forward"):
        opgraft.export(model, photos(1, 60, 80), "m.onnx")
    assert not model.rpn._forward_pre_hooks


@pytest.mark.stress
def test_a_module_around_a_detector_keeps_dynamic_sizes(workdir):
    frames, sizes = (photos(2, 60, 80) * 255).byte(), {"frames": {0: "b", 2: "h", 3: "w"}}
    opgraft.export(Holder(Detector(tiny())), frames, "m.onnx", dynamic_shapes=sizes)
    other = (photos(1, 49, 75) * 255).byte()
    with opgraft.load("m.onnx") as model:
        outputs = model.run({"frames": other.flip(1).numpy()})
    found = {name.removeprefix("rows_"): value for name, value in outputs.items() if name != "best"}
    assert assert_torchvisions(found, tiny(), other / 255)


def test_wrong_images_are_refused_at_once(workdir):
    images = photos(1, 60, 80)
    for wrong, remedy in ((images.byte(), "/ 255"), (images[:0], "no images"), ([], "got list")):
        with pytest.raises(opgraft.ArgumentError, match=remedy):
            opgraft.export(tiny(), wrong, "m.onnx")


def test_photographs_are_checked_on_and_not_kept(workdir):
    (workdir / "photos").mkdir()
    frames = (photos(18, 60, 80) * 255).byte().permute(0, 2, 3, 1).numpy()
    for index, frame in enumerate(frames):
        size = (2400, 1800) if index == 1 else (60, 80)
        Image.fromarray(frame).resize(size).save(f"photos/{index}.jpg")
    with pytest.warns(opgraft.OpgraftWarning, match="only 16 of the 18 photographs"):
        report = opgraft.export(Detector(one_stage("SSD"), pixels="uint8"), "photos", "m.onnx")
    assert len(report.cases) == 16 + 2 and report.inputs[0].shape == ("batch", "height", "width", 3)
    assert not report.stored_images
    assert "opgraft.example_images" not in {e.key for e in onnx.load("m.onnx").metadata_props}
    (workdir / "photos/5.jpg").write_bytes(b"broken")
    with pytest.raises(opgraft.FileError, match="5.jpg"):
        opgraft.export(one_stage("SSD"), "photos", "m.onnx")


def test_a_model_that_finds_nothing_in_the_samples_needs_inputs(workdir):
    with pytest.raises(opgraft.ArgumentError, match="nothing in the sample photo.* as `inputs`"):
        opgraft.export(one_stage("SSD", score_thresh=1.0), None, "m.onnx")
    assert not list(workdir.iterdir())


class Branching(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, images):
        return self.inner(images if images.shape[2] > 32 else -images)


@pytest.mark.stress
def test_a_branch_on_the_resized_size_limits_the_file(workdir):
    model = tiny(masks=False, strides=(8,))
    model.backbone = Branching(model.backbone).eval()
    with pytest.warns(opgraft.OpgraftWarning, match="takes another branch"):
        opgraft.export(model, photos(1, 60, 80), "m.onnx")
    with opgraft.load("m.onnx") as loaded:
        # It is the proportions that count.
        for images in (photos(1, 20, 30), photos(1, 200, 40), photos(2, 170, 500)):
            assert assert_torchvisions(loaded.run({"images": images.numpy()}), model, images)
        for size in ((20, 70), (200, 700)):
            with pytest.raises(opgraft.ArgumentError, match="exported only for"):
                loaded.run({"images": photos(1, *size).numpy()})


@pytest.mark.stress
def test_a_thin_strip_as_the_example(workdir):
    model = tiny(masks=False, strides=(8,), max_size=64)
    assert opgraft.export(model, photos(1, 40, 128), "m.onnx").cases[0].outputs[0].paired
    assert model.roi_heads.box_roi_pool.scales is None


def test_the_recipe_draws_and_writes_coco_results(exported, workdir, capsys):
    from pycocotools import mask

    pixels = (photos(1, 70, 90)[0] * 255).byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save("000000000139.png")
    main = runpy.run_path(str(ROOT / "export/mask_rcnn.py"))["main"]
    main(
        [
            str(exported),
            "000000000139.png",
            "-o",
            "out.png",
            "--json",
            "out.json",
            "--min-score",
            "0",
        ]
    )
    results, expected = json.loads((workdir / "out.json").read_text()), tiny()([pixels / 255])[0]
    assert [r["category_id"] for r in results] == expected["labels"].tolist() != []
    x, y, width, height = results[0]["bbox"]
    assert [x, y, x + width, y + height] == pytest.approx(expected["boxes"][0].tolist(), abs=0.01)
    decoded = mask.decode([result["segmentation"] for result in results]).transpose(2, 0, 1)
    assert decoded.any() and (decoded != (expected["masks"][:, 0] >= 0.5).numpy()).sum() <= 2
    assert results[0]["image_id"] == 139
    drawn = np.asarray(Image.open("out.png"))
    assert drawn.shape == (70, 90, 3) and (drawn != pixels.permute(1, 2, 0).numpy()).any()
    main([str(exported), "000000000139.png", "--json"])
    assert json.loads(capsys.readouterr().out) == results
    with pytest.raises(opgraft.OpgraftError, match="000000000139.png"):
        main([str(exported), "000000000139.png", "-o", "000000000139.png"])
