"""`opgraft predict`, with files as cameras and people make them."""

import json
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

import opgraft
from tests.helpers import colour_detector as colours
from tests.helpers.colour_detector import confident_boxes, scene


def lines(folder="out"):
    return [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]


def written(folder="out"):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def video(path, frames, turn=0, times=None, codec="h264", **options):
    with av.open(str(Path(path).absolute()), "w", options=options) as container:
        stream = container.add_stream(codec, 10, {"crf": "0"} if codec == "h264" else {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuvj444p" if codec == "mjpeg" else "yuv444p"
        if turn:
            stream.set_display_rotation(turn)
        for time, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def played(path):
    with av.open(str(Path(path).absolute())) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode()]


def test_each_image_gets_a_line_and_a_drawn_copy(cli):
    for name in ("in/a.png", "in/a.bmp", "in/sub/a.png", "in/猫 1.ppm", "b.webp"):
        scene(name, lossless=True)
    ran = cli("predict", colours.save(keypoints=True), "in", "b.webp", "-o", "out")
    assert ran.code == 0 and "5 green, 5 red" in ran.out and not ran.err
    assert written() == ["a.bmp", "a.png", "b.webp", "results.jsonl", "sub/a.png", "猫 1.ppm.png"]
    (found,) = opgraft.predict("m.onnx", scene())
    assert len(lines()) == 5 and lines()[1] == {
        "format_version": 1,
        "source": "in/a.png",
        "frame": None,
        "size": [40, 60],
        "drawn": "out/a.png",
        "boxes": confident_boxes().tolist(),
        "scores": found.scores.tolist(),
        "labels": [2, 1],
        "names": ["green", "red"],
        "masks": found.rle(),
        "keypoints": [[[30, 4, 1], [50, 20, 1]], [[6, 10, 1], [22, 34, 1]]],
        "keypoints_scores": None,
    }
    with Image.open("out/a.png") as copy:
        np.testing.assert_array_equal(copy, found.draw())
    report = cli("predict", "m.onnx", "b.webp", "-o", "out", "--min-score", 0.3, "--json").json()
    assert report["objects"] == {"green": 1, "red": 1, "blue": 1} and report["frames"] == 1


def test_equal_names_in_different_folders_stay_apart(cli):
    scene("day/1.png"), scene("night/1.png", shift=2)
    assert cli("predict", colours.save(), "day", "night", "day/1.png", "-o", "out").code == 0
    assert written() == ["day/1.png", "night/1.png", "results.jsonl"]
    assert [line["boxes"][0][0] for line in lines()] == [30, 32]


def test_an_output_folder_inside_the_source_is_not_read_back(cli):
    scene("in/a.png")
    for _ in range(2):
        assert cli("predict", colours.save(), "in", "-o", "in/found").code == 0
        assert written("in") == ["a.png", "found/a.png", "found/results.jsonl"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in -o in", "would replace an input"),
        ("in/a.png -o in", "would replace an input"),
        ("in -o link", "would replace an input"),
        ("in -o in/cats", "holds images that are sources"),
        ("in/a.png in/cats/b.png -o in/cats", "would replace an input"),
        ("in/cats -o in", "would replace in/a.png"),
        ("in -o m.onnx", "cannot write"),
        ("in gone.png -o out", "gone.png does not exist"),
        ("empty -o out", "holds no images or videos"),
    ],
)
def test_nothing_is_written_unless_all_can_be(cli, arguments, message):
    scene("in/a.png"), scene("in/cats/a.png", shift=1), scene("in/cats/b.png"), colours.save()
    Path("link").symlink_to("in"), Path("empty").mkdir()
    before = {name: Path(name).read_bytes() for name in written(".")}
    cli("predict", "m.onnx", *arguments.split()).fails(message)
    assert {name: Path(name).read_bytes() for name in written(".")} == before


def test_a_broken_file_loses_no_other_result(cli):
    scene("in/a.png"), scene("in/d.png")
    Path("in/b.jpg").write_text("<html>"), Path("in/c.mp4").write_text("<html>")
    ran = cli("predict", colours.save(), "in", "-o", "out")
    ran.fails("in/b.jpg is not an image", "in/c.mp4 is a truncated or damaged video")
    assert written() == ["a.png", "d.png", "results.jsonl"] and "2 of 4 files" in ran.out
    ran = cli("predict", "m.onnx", "in/b.jpg", "-o", "out", "--json")
    assert ran.code == 1 and json.loads(ran.out)["error"]["kind"] == "file"
    assert [line["source"] for line in lines()] == ["in/a.png", "in/d.png"]


def test_a_stopped_job_keeps_its_lines_and_the_earlier_results(cli, monkeypatch):
    scene("in/a.png"), scene("in/b.png", shift=1), scene("in/c.png")
    cli("predict", colours.save(), "in/c.png", "-o", "out")
    draw = opgraft.Prediction.draw

    def interrupted(found):
        if found.source.name == "b.png":
            raise KeyboardInterrupt
        return draw(found)

    monkeypatch.setattr(opgraft.Prediction, "draw", interrupted)
    assert cli("predict", "m.onnx", "in", "-o", "out").code == 130
    assert written() == ["a.png", "c.png", "results.jsonl", "results.jsonl.partial"]
    assert [line["source"] for line in lines()] == ["in/c.png"]
    assert len(Path("out/results.jsonl.partial").read_text().splitlines()) == 2


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.tif"])
def test_each_frame_of_an_animation_or_page_of_a_document(cli, name):
    first, *others = (Image.fromarray(scene(shift=shift)) for shift in range(3))
    first.save(name, save_all=True, append_images=others, duration=70, lossless=True)
    assert cli("predict", colours.save(), name, "-o", "out").code == 0
    assert [(n["frame"], n["boxes"]) for n in lines()] == [
        (shift, confident_boxes(shift).tolist()) for shift in range(3)
    ]
    with Image.open(f"out/{name}") as copy:
        pages = [page.copy() for page in ImageSequence.Iterator(copy)]
    assert [page.info.get("duration", 70) for page in pages] == [70] * 3


def test_the_preview_in_a_cameras_file_is_no_frame():
    preview = Image.new("RGB", (8, 8))
    scene("a.jpg", format="MPO", save_all=True, append_images=[preview])
    assert [(f.frame, f.size) for f in opgraft.predict(colours.save(), "a.jpg")] == [
        (None, (40, 60))
    ]


@pytest.mark.parametrize(
    ("name", "copy", "size", "turn", "codec"),
    [
        ("12:30.mp4", "12:30.mp4", (40, 60), 0, "h264"),
        ("odd.mkv", "odd.mkv", (41, 63), 0, "h264"),
        ("phone.MOV", "phone.MOV", (40, 60), -90, "h264"),
        ("old.avi", "old.avi.mp4", (40, 60), 0, "ffv1"),
    ],
)
def test_a_video_gets_a_line_for_each_frame_and_a_drawn_copy(cli, name, copy, size, turn, codec):
    times = [0, 1, 2, 6]  # a phone's frame rate varies
    frames = [np.rot90(scene(None, *size, shift), -turn // 90) for shift in range(4)]
    video(name, frames, turn, times, codec)
    ran = cli("predict", colours.save(), name, "-o", "out")
    assert (ran.code, ran.err, written()) == (0, "", sorted([copy, "results.jsonl"]))
    assert [(n["frame"], n["size"], n["boxes"]) for n in lines()] == [
        (shift, [*size], confident_boxes(shift).tolist()) for shift in range(4)
    ]
    shown = played(f"out/{copy}")
    np.testing.assert_allclose([time for time, _ in shown], np.divide(times, 10), atol=1e-3)
    for (_, pixels), found in zip(shown, opgraft.predict("m.onnx", name), strict=True):
        assert np.abs(pixels - np.asarray(found.draw(), float)).mean() < 16


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_video_that_is_cut_off_keeps_its_first_frames(cli, name, options):
    noise = np.random.default_rng(0).integers(0, 20, (30, 40, 60, 3), np.uint8)
    video(name, list(scene() | noise), **options), scene("z.png")
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])
    cli("predict", colours.save(), name, "z.png", "-o", "out").fails(f"{name} is a truncated")
    *frames, last = lines()
    assert 10 < len(frames) == len(played(f"out/{name}")) < 20 and last["source"] == "z.png"


def test_a_video_goes_on_after_a_damaged_frame(cli):
    video("a.mkv", [scene(shift=shift) for shift in range(4)], codec="mjpeg")
    data = Path("a.mkv").read_bytes()
    with av.open("a.mkv") as container:
        second = bytes(list(container.demux())[1])
    Path("a.mkv").write_bytes(data.replace(second, bytes(len(second))))
    cli("predict", colours.save(), "a.mkv", "-o", "out").fails("(3 frames could be read)")
    assert [line["boxes"][0][0] for line in lines()] == [30, 32, 33]


def test_video_without_pyav_names_the_extra_before_any_work(cli, monkeypatch):
    video("b.mp4", [scene()]), scene("a.png")
    monkeypatch.setitem(sys.modules, "av", None)
    cli("predict", colours.save(), "a.png", "b.mp4", "-o", "out").fails("opgraft[video]")
    assert not Path("out").exists()
