"""`convert --detector yolo`, held to the same steps in plain PyTorch."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn import functional

import opgraft
from tests.helpers import models

torchvision = pytest.importorskip("torchvision")

from tests.helpers.detectors import layers_of_engine, photos  # noqa: E402

NAMES = ["cat", "dog", "traffic light"]
HEIGHT, WIDTH, STRIDE = 64, 96, 8


def save_yolo(objectness=False, boxes_first=False, batch=1, size=None, opset=17, last="", **notes):
    """It gives a box for each cell. Its inner names are a detector's usual ones."""
    rng, columns = np.random.default_rng(0), 4 + objectness + len(NAMES)
    cells = np.mgrid[: HEIGHT // STRIDE, : WIDTH // STRIDE].reshape(2, -1)[::-1] * STRIDE
    offsets = np.zeros((columns, cells.shape[1]), np.float32)
    offsets[:2], offsets[2:4] = cells, 16
    weights = {
        "stem": rng.normal(0, 0.2, (16, 3, STRIDE, STRIDE)).astype(np.float32),
        "neck": rng.normal(0, 0.3, (16, 16, 1, 1)).astype(np.float32),
        "w": rng.normal(0, 0.4, (columns, 16, 1, 1)).astype(np.float32),
        "flat": [0, 0, -1],
        "spread": np.float32([8, 8, 60, 60, *[1] * (columns - 4)])[:, None],
        "offsets": offsets,
        "half": np.float32(0.5),
    }
    last = last or ("Transpose<perm = [0, 2, 1]>(head)" if boxes_first else "Identity(head)")
    text = f"""(float[{batch}, 3, {size or f"{HEIGHT}, {WIDTH}"}] images) => (float[?, ?, ?] out) {{
        centred = Sub(images, half)
        features = Conv<strides = [{STRIDE}, {STRIDE}]>(centred, stem)
        positive = Relu(features)
        hidden = Conv(positive, neck)
        logits = Conv(hidden, w)
        labels = Reshape(logits, flat)
        scores = Sigmoid(labels)
        boxes = Mul(scores, spread)
        head = Add(boxes, offsets)
        out = {last}
    }}"""
    model = models.parse(text, **weights)
    model.opset_import[0].version = opset
    notes = {"names": str(dict(enumerate(NAMES)))} | notes
    onnx.helper.set_model_props(model, {key: value for key, value in notes.items() if value})
    return models.save(model, "yolo.onnx")


def frame(height, width, seed=0):
    return (photos(1, height, width, seed)[0] * 255).byte().permute(1, 2, 0).contiguous().numpy()


def in_pytorch(pixels, objectness=False, boxes_first=False, iou=0.7, least=0.05, most=300):
    height, width = pixels.shape[:2]
    scale = min(HEIGHT / height, WIDTH / width)
    rows, columns = max(round(height * scale), 1), max(round(width * scale), 1)
    top, left = (HEIGHT - rows) // 2, (WIDTH - columns) // 2
    image = torch.tensor(pixels).permute(2, 0, 1)[None].float()
    image = functional.interpolate(image, (rows, columns), mode="bilinear")
    image = functional.pad(
        image, (left, WIDTH - columns - left, top, HEIGHT - rows - top), value=114
    )
    (head,) = onnxruntime.InferenceSession("yolo.onnx").run(None, {"images": image.numpy() / 255})
    head = torch.tensor(head[0] if boxes_first else head[0].T)
    scores, labels = (head[:, 5:] * head[:, 4:5] if objectness else head[:, 4:]).max(1)
    boxes = torchvision.ops.box_convert(head[:, :4], "cxcywh", "xyxy")
    kept = torchvision.ops.batched_nms(boxes, scores, labels, iou)
    kept = kept[scores[kept] > least][:most]
    boxes = (boxes[kept] - torch.tensor([left, top] * 2)) / scale
    return torchvision.ops.clip_boxes_to_image(boxes, (height, width)), scores[kept], labels[kept]


def assert_as_in_pytorch(pixels, **options):
    (found,) = opgraft.predict("m.onnx", pixels, min_score=0)
    boxes, scores, labels = in_pytorch(pixels, **options)
    assert 3 < len(found) == len(scores) < HEIGHT * WIDTH // STRIDE**2
    apart = (boxes[:, None] - torch.tensor(found.boxes)).abs().amax(2)
    apart += 1e3 * (scores[:, None] - torch.tensor(found.scores)).abs()
    apart += labels[:, None] != torch.tensor(found.labels)
    assert apart.amin(0).max() < 0.02 and apart.amin(1).max() < 0.02
    assert found.names == [NAMES[label] for label in found.labels]


def convert(cli, *options):
    return cli("convert", "yolo.onnx", "-o", "m.onnx", "--detector", "yolo", "--json", *options)


@pytest.mark.parametrize("objectness", [False, True])
@pytest.mark.parametrize("boxes_first", [False, True])
def test_each_layout_gives_pytorchs_detections(cli, objectness, boxes_first):
    save_yolo(objectness, boxes_first, opset=12 if objectness else 19)
    assert convert(cli).json()["cases"]
    # In the last two, the shorter side comes to a whole number and a half.
    for size in ((64, 96), (480, 640), (333, 111), (20, 51), (85, 192), (87, 192)):
        assert_as_in_pytorch(frame(*size), objectness=objectness, boxes_first=boxes_first)
    onnx.checker.check_model("m.onnx", full_check=True)


def kinds(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(("objectness", "boxes_first"), [(False, False), (True, True)])
def test_a_cpu_runs_one_kernel_after_the_head(cli, objectness, boxes_first):
    save_yolo(objectness, boxes_first)
    convert(cli).json()
    opgraft.convert("m.onnx", "cpu.onnx", target="cpu", verify=False)
    assert "YoloDetections" in kinds("cpu.onnx") and "FixedNms" not in kinds("cpu.onnx")
    feed = {"images": frame(85, 192)[None]}
    expected = onnxruntime.InferenceSession("m.onnx").run(None, feed)
    with opgraft.load("m.onnx", device="cpu") as model:
        assert "fused YOLO decoding and NMS" in model.implementations.values()
        with_kernel = model.run(feed).values()
    for outputs in (with_kernel, onnxruntime.InferenceSession("cpu.onnx").run(None, feed)):
        for found, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-3)
    assert cli("verify", "cpu.onnx", "--json").json()["passed"]
    (sure,) = opgraft.predict("cpu.onnx", feed["images"][0], min_score=0.6)
    assert len(sure) == (expected[1] >= 0.6).sum()
    opgraft.convert("cpu.onnx", "half.onnx", precision="fp16", verify=False)
    assert "FixedNms" in kinds("half.onnx") and "YoloDetections" not in kinds("half.onnx")


def test_steps_that_were_edited_are_not_given_to_the_kernel(cli):
    save_yolo()
    convert(cli).json()
    model = onnx.load("m.onnx")
    (decoding,) = (n for n in model.graph.node if n.op_type == "Add" and "Mul" in n.input[1])
    decoding.input[1] = decoding.input[0]
    onnx.save(model, "edited.onnx")
    opgraft.convert("edited.onnx", "cpu.onnx", target="cpu", verify=False)
    assert "FixedNms" in kinds("cpu.onnx") and "YoloDetections" not in kinds("cpu.onnx")


def test_it_is_a_detector_like_any_other(cli):
    save_yolo(batch="b", size="h, w", imgsz="[64, 96]")
    convert(cli).json()
    frames = np.stack([frame(90, 70, seed) for seed in range(3)])
    with opgraft.load("m.onnx") as model:
        outputs = model.run({"images": frames})
        assert model.detections.class_names == tuple(NAMES)
    plain = onnxruntime.InferenceSession("m.onnx").run(None, {"images": frames})
    for (name, ours), theirs in zip(outputs.items(), plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3, err_msg=name)
    for index, count in enumerate(outputs["counts"]):
        scores = in_pytorch(frames[index])[1]
        np.testing.assert_allclose(outputs["scores"][index, :count], scores, atol=1e-5)
        assert not any(outputs[name][index, count:].any() for name in ("boxes", "scores", "labels"))
    assert cli("verify", "m.onnx", "--json").json()["passed"]
    assert cli("convert", "m.onnx", "-o", "again.onnx", "--detector", "yolo").code == 1


@pytest.mark.parametrize(
    "precision",
    [
        "fp32",
        pytest.param("fp16", marks=pytest.mark.stress),
        pytest.param("int8", marks=pytest.mark.stress),
    ],
)
def test_it_converts_and_builds_with_no_wait_for_a_size(cli, precision):
    pytest.importorskip("tensorrt_rtx")
    save_yolo()
    Path("photos").mkdir()
    for seed in range(8):
        Image.fromarray(frame(700 + seed, 900, seed)).save(f"photos/{seed}.png")
    assert convert(cli, "--precision", precision, "-i", "photos").json()["precision"] == precision
    assert "DeviceToShapeHost" not in layers_of_engine("m.onnx")
    report = opgraft.verify("m.onnx", "photos/0.png")
    assert report.passed and "yolo.onnx" in report.reference


def test_settings_and_names_replace_the_files_own(cli):
    save_yolo(size="h, w", names=None)
    convert(cli, "--classes", "a,b,c").fails("leaves its size open", "--arg")
    convert(cli, "--arg", "size=64x96").fails("ambiguous", "--classes")
    convert(cli, "--arg", "nms_tresh=1").fails("did you mean 'nms_thresh'")
    Path("names.json").write_text(json.dumps(NAMES))
    settings = "size=64x96", "nms_thresh=0.3", "score_thresh=0.6", "detections_per_img=9"
    convert(cli, "--classes", "names.json", *(f"--arg={text}" for text in settings)).json()
    assert_as_in_pytorch(frame(100, 120), iou=0.3, least=0.6, most=9)
    assert "yolo.onnx" in opgraft.verify("m.onnx").reference


def test_a_list_that_is_one_short_does_not_turn_a_class_into_objectness(cli):
    save_yolo()
    convert(cli, "--classes", "cat,dog").fails("2 names, but the file has 3 classes")


def test_two_axes_that_fit_are_asked_about(cli):
    save_yolo(last="Gather<axis = 2>(head, some)")
    model = onnx.load("yolo.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(8) * 11, "some"))
    onnx.save(model, "yolo.onnx")
    convert(cli).fails("(1, 7, 8) is ambiguous", "boxes_axis=2")
    convert(cli, "--arg", "boxes_axis=1").fails("scores from 0 to 1")
    convert(cli, "--arg", "boxes_axis=2").json()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "['a']"}, "for 1 classes, a box has 5 numbers"),
        ({"objectness": True, "task": "obb"}, "the task 'obb' is not supported"),
        ({"end2end": "True"}, "already chooses its detections"),
        ({"last": "Identity(labels)"}, "scores from 0 to 1"),
        ({"last": "Identity(scores)"}, "boxes in pixels"),
        ({"last": "Identity(logits)"}, "one output with three axes"),
    ],
)
def test_other_heads_are_refused(cli, options, message):
    save_yolo(**options)
    convert(cli).fails(message)
    assert not Path("m.onnx").exists()
