"""Photographs as inputs: the model decides their form, and the report says what was done."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import opgraft
from tests.helpers import models
from tests.helpers.images import echo, photograph, pixels, planar
from tests.helpers.memory import peak_bytes

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def result(cli, model, *flags):
    cli("run", model, "-i", "a.png", "-o", "out.npz", "--json", *flags).json()
    return np.load("out.npz")["y"]


def resized(image, height, width, mode="RGB"):
    return np.asarray(Image.fromarray(image).convert(mode).resize((width, height), Image.BILINEAR))


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("float[n, 3, h, w]", lambda a: planar(a) / 255),
        ("float[n, c, h, w]", lambda a: planar(a) / 255),
        ("float[n, h, w, channels]", lambda a: a[None] / 255),
        ("float[1, 3, 5, 4]", lambda a: planar(resized(a, 5, 4)) / 255),
        ("float[1, 3, 12, w]", lambda a: planar(resized(a, 12, 16)) / 255),
        ("uint8[1, 4, 5, 3]", lambda a: resized(a, 4, 5)[None]),
        ("int32[n, h, w, 3]", lambda a: a[None]),
        ("uint16[h, w, 3]", lambda a: a.astype(int) * 257),
        ("float16[3, h, w]", lambda a: (planar(a)[0] / 255).astype(np.float16)),
        ("float[n, 1, 7, 7]", lambda a: resized(a, 7, 7, "L")[None, None] / 255),
        ("float[n, 7, 7]", lambda a: resized(a, 7, 7, "L")[None] / 255),
        ("uint8[n, h, w, 4]", lambda a: resized(a, 6, 8, "RGBA")[None]),
    ],
)
def test_layout_type_and_size_come_from_the_model(cli, declared, expected):
    image = expected(photograph("a.png"))
    found = result(cli, echo(declared))
    assert found.shape == image.shape
    np.testing.assert_allclose(found, image, atol=1e-7)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("imagenet", lambda a: (a / 255 - MEAN) / STD),
        ("[0.485, 0.456, 0.406]:[0.229, 0.224, 0.225]", lambda a: (a / 255 - MEAN) / STD),
        ("123.675,116.28,103.53:58.395,57.12,57.375", lambda a: (a / 255 - MEAN) / STD),
        ("0.5:0.25", lambda a: (a / 255 - 0.5) / 0.25),
        ("127.5:127.5", lambda a: a / 127.5 - 1),
        ("0:1/255", lambda a: a),
    ],
)
def test_normalize(cli, flag, expected):
    image = expected(photograph("a.png"))
    found = result(cli, echo("float[n, h, w, 3]"), "--normalize", flag)
    np.testing.assert_allclose(found[0], image, atol=1e-6)


@pytest.mark.parametrize(
    "flag",
    [
        *(f"--normalize={text}" for text in ("", "0.5", "0:0", "nan:1", "1:2:3", "0:1/0", "coco")),
        *(f"--resize={text}" for text in ("0", "3x", "1x2x3", "99999")),
    ],
)
def test_an_unreadable_option_is_wrong_usage(cli, flag):
    cli("run", echo(), "-i", "a.png", "-o", "o.npz", flag).fails(flag.partition("=")[0], code=2)


def test_the_report_says_what_was_done(cli):
    photograph("in/a.png", 4, 5)
    Image.fromarray(pixels(9, 9)).save("in/b.png")
    command = "run", echo(), "-i", "in", "-o", "out", "--resize", "4x5", "--normalize", "0.5:2"
    steps = [
        "grey copied to R, G and B",
        "resized to 4 high and 5 wide, with no crop, by Pillow's bilinear filter",
    ]
    report = cli(*command, "--json").json()
    assert [run["preparation"] for run in report["runs"]] == [[], steps]
    assert report["preparation"] == [
        *(f"b.png: {step}" for step in steps),
        "x: RGB images at 4x5, from 0 to 1, minus the mean (0.5), divided by the std (2), as "
        "float32 NCHW",
    ]
    assert all(line in cli(*command).out for line in report["preparation"])


@pytest.mark.parametrize(
    "declared", ["float[n, 3, h, w]", "float[3, 3, 6, 8]", "float[3, 3, h, w]"]
)
def test_each_image_gets_its_own_result_and_a_broken_one_is_named(cli, declared):
    names = {"a.jpg": "a.jpg", "a.png": "a.png", "b.JPEG": "b", "d.1.png": "d.1", "e.png": "e"}
    images = {
        out: photograph(f"in/{name}", 6, 8 + (seed == 1 and "h" in declared), seed)
        for seed, (name, out) in enumerate(names.items())
    }
    Path("in/c.jpg").write_bytes(Path("in/a.jpg").read_bytes()[:-30])
    for litter in ("._a.jpg", "Thumbs.db", "labels.txt"):
        Path("in", litter).write_text("litter")
    ran = cli("run", echo(declared), "-i", "in", "-o", "out")
    ran.fails("in/c.jpg is a truncated or damaged image")
    assert "wrote 5 of 6" in ran.out
    for name, image in images.items():
        np.testing.assert_allclose(np.load(f"out/{name}.npz")["y"], planar(image) / 255, atol=1e-7)
    verified = cli("verify", "m.onnx", "-i", "in", "--expect", "out", "--json")
    report = json.loads(verified.out)
    assert (verified.code, report["error"]["kind"]) == (1, "file")
    assert [entry["input"] for entry in report["unchecked"]] == ["in/c.jpg"]
    assert report["cases"] and all(o["passed"] for c in report["cases"] for o in c["outputs"])


def test_images_do_not_share_a_batch_that_the_outputs_mix(cli):
    images = [photograph(f"in/{seed}.png", seed=seed) for seed in range(2)]
    text = "(float[2, 3, 6, 8] x) => (float y) { y = ReduceMean<keepdims = 0>(x) }"
    assert "alone" in cli("run", models.save(models.parse(text)), "-i", "in", "-o", "out").out
    for seed, image in enumerate(images):
        assert np.load(f"out/{seed}.npz")["y"] == pytest.approx(image.mean() / 255, rel=1e-5)


def test_an_engines_profile_fixes_the_size_and_the_least_batch(cli, machine):
    image = photograph("a.png")
    shapes = {"x": ((2, 3, 5, 4), (2, 3, 5, 4), (4, 3, 5, 4))}
    opgraft.build(echo(), "m.engine", shapes=shapes)
    found = result(cli, "m.engine")
    np.testing.assert_allclose(found[:1], planar(resized(image, 5, 4)) / 255, atol=1e-7)


def test_a_folder_for_each_class_is_mirrored(cli):
    images = {name: photograph(f"in/{name}/1.png", seed=len(name)) for name in ("cat", "horse")}
    Path("in/cat/loop").symlink_to("..")
    assert cli("run", echo("uint8[h, w, 3]"), "-i", "in", "-o", "out").code == 0
    for name, image in images.items():
        np.testing.assert_array_equal(np.load(f"out/{name}/1.npz")["y"], image)


def test_plots_beside_the_arrays_of_another_kind_of_model_are_ignored(cli):
    photograph("in/plot.png")
    np.save("in/a.npy", np.ones((2, 2), np.float32))
    assert "wrote 1 of 1" in cli("run", models.relu(), "-i", "in", "-o", "out").out


def test_no_result_replaces_a_photograph(cli):
    photograph("a.png")
    cli("run", echo(), "-i", "a.png", "-o", "a.png").fails("would replace an input")


@pytest.mark.parametrize(
    "command", ["bench m.onnx --runs 1 --seconds 0", "convert m.onnx -o h.onnx --precision fp16"]
)
def test_other_commands_take_images_and_fail_on_broken_ones(cli, command):
    photograph("in/a.png")
    echo()
    ran = cli(*command.split(), "-i", "in", "--normalize", "imagenet", "--resize", 4)
    assert ran.code == 0 and "at 4x4, from 0 to 1, minus the mean (0.485" in ran.out
    Path("h.onnx").unlink(missing_ok=True)
    for name in ("in/b.jpg", "in/c.png"):
        Path(name).write_text("<html>")
    cli(*command.split(), "-i", "in").fails("in/b.jpg is not an image", "in/c.png is not an image")
    assert not Path("h.onnx").exists()


def test_every_image_in_a_folder_and_its_subfolders_is_read(cli):
    names = "cover.png", "a.webp", "b.BMP", "cats/c.tif", "cats/young/d.ppm", "dogs/e.tga"
    images = [photograph(f"in/{name}", seed=seed) for seed, name in enumerate(names)]
    photograph("in/.thumbnails/f.png")
    Path("in/download").write_bytes(Path("in/cover.png").read_bytes())
    Path("in/LICENSE").write_text("All rights reserved")
    assert "wrote 7 of 7" in cli("run", echo("uint8[h, w, 3]"), "-i", "in", "-o", "out").out
    for name, image in zip((*names, "download"), (*images, images[0]), strict=True):
        np.testing.assert_array_equal(np.load(Path("out", name).with_suffix(".npz"))["y"], image)
    Path("in/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    cli("run", "m.onnx", "-i", "in", "-o", "out").fails("phone.HEIC is not an image that Pillow")


def test_a_folder_is_read_one_run_at_a_time(cli):
    for number in range(30):
        photograph(f"in/{number:02}.png", seed=number)
    command = "run", echo("float[1, 3, 256, 256]"), "-i", "in", "-o", "out"
    assert peak_bytes(lambda: cli(*command)) < 8 * (3 * 256 * 256 * 4)
    assert len(list(Path("out").iterdir())) == 30


def test_normalize_takes_numbers_in_python():
    photograph("a.png")
    report = opgraft.verify(echo(), "a.png", normalize=([0.5] * 3, 0.25))
    assert "mean (0.5, 0.5, 0.5), divided by the std (0.25)" in report.preparation[0]
