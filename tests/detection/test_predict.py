"""`opgraft.predict` and `opgraft.Prediction`."""

import itertools
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import opgraft
from tests.helpers import colour_detector as colours
from tests.helpers import models
from tests.helpers.colour_detector import confident_boxes, scene

FILES = [("crops", True), ("crops", False), ("soft", False), ("binary", False), ("soft", True)]


def pasted(boxes, size):
    crops = np.broadcast_to(colours.CROP, (1, len(boxes), 4, 4))
    return opgraft.paste_masks(crops, boxes[None], size, binarize=0.5)[0]


def assert_is_the_scene(found, size=(40, 60)):
    assert (found.size, found.names, len(found)) == (size, ["green", "red"], 2)
    np.testing.assert_array_equal(found.boxes, confident_boxes(), strict=True)
    np.testing.assert_array_equal(found.labels, [2, 1])
    np.testing.assert_allclose(found.scores, [1, 0.8], rtol=1e-6)
    np.testing.assert_array_equal(found.masks, pasted(found.boxes, size), strict=True)
    encoded = coco_masks.encode(np.asfortranarray(found.masks.transpose(1, 2, 0), np.uint8))
    assert found.rle() == [{"size": [*size], "counts": e["counts"].decode()} for e in encoded]


@pytest.mark.parametrize(("masks", "uint8"), FILES)
def test_every_kind_of_file_gives_the_same_prediction(masks, uint8):
    path = colours.save(masks=masks, uint8=uint8)
    with opgraft.load(path) as loaded:
        for model in (path, loaded, loaded):
            (found,) = opgraft.predict(model, scene())
            assert_is_the_scene(found)
        assert (found.source, found.frame, found.keypoints) == (None, None, None)
        assert loaded.detections.mask_kind == masks
    assert_is_the_scene(pickle.loads(pickle.dumps(found)))


@pytest.mark.parametrize(("masks", "uint8"), FILES)
def test_an_engine_gives_it_too(machine, masks, uint8):
    sizes = [(1, n, n, 3) if uint8 else (1, 3, n, n) for n in (8, 32, 64)]
    opgraft.build(colours.save(masks=masks, uint8=uint8), "m.engine", shapes={"images": sizes})
    for found in opgraft.predict("m.engine", [scene(), scene(height=64), scene()]):
        assert_is_the_scene(found, found.size)


def test_sources_of_every_kind_and_size_come_in_order():
    scene("in/b.png", 50, 70), scene("in/more/a.bmp"), scene("c.tif", 41, 61)
    sources = ["in", Path("c.tif"), Image.fromarray(scene(None, 45)).convert("RGBA"), scene()]
    found = list(opgraft.predict(colours.save(), iter(sources)))
    assert [f.source for f in found] == [
        *map(Path, ("in/b.png", "in/more/a.bmp", "c.tif")),
        None,
        None,
    ]
    for one, size in zip(found, [(50, 70), (40, 60), (41, 61), (45, 60), (40, 60)], strict=True):
        assert_is_the_scene(one, size)
    assert len(list(opgraft.predict("m.onnx", np.stack([scene()] * 3)))) == 3


def test_bgr_is_for_arrays_only():
    scene("a.png")
    for found in opgraft.predict(colours.save(), [scene()[..., ::-1], "a.png"], bgr=True):
        assert_is_the_scene(found)


def test_a_turned_photograph_is_upright_as_a_file_and_as_a_pil_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(scene())).save("a.png", exif=exif)
    with Image.open("a.png") as image:
        for found in opgraft.predict(colours.save(), ["a.png", image]):
            assert_is_the_scene(found)


@pytest.mark.parametrize(
    ("min_score", "names"), [(0, ["green", "red", "blue"]), (0.8, ["green", "red"]), (1, ["green"])]
)
def test_min_score_is_the_lowest_that_is_kept(min_score, names):
    with opgraft.load(colours.save()) as loaded:
        for model in ("m.onnx", loaded):
            (found,) = opgraft.predict(model, scene(), min_score=min_score)
            assert found.names == names and found.masks.shape == (len(names), 40, 60)
        assert loaded.run({"images": scene()[None]})["counts"] == [3]


@pytest.mark.parametrize("masks", ["crops", "soft", None])
def test_an_image_with_no_objects(masks):
    (found,) = opgraft.predict(colours.save(masks=masks), np.zeros((5, 7, 3), np.uint8))
    assert (found.boxes.shape, found.names, found.rle()) == ((0, 4), [], masks and [])
    assert found.masks.shape == (0, 5, 7) if masks else found.masks is None
    assert not np.asarray(found.draw()).any()


@pytest.mark.parametrize("masks", ["crops", "binary"])
@pytest.mark.parametrize("batch", ["b", 2])
def test_a_model_of_fixed_size_gives_results_in_the_images_own_pixels(masks, batch):
    path = colours.save(masks=masks, size="30, 30", batch=batch, keypoints=True)
    with pytest.warns(opgraft.OpgraftWarning, match="padded to 30x30") as warned:
        found, _ = opgraft.predict(path, [scene()] * 2)
    assert len(warned) == 1 and (found.size, found.names) == ((40, 60), ["green", "red"])
    np.testing.assert_allclose(found.boxes, confident_boxes(), atol=2)
    np.testing.assert_array_equal(found.keypoints[..., :2].reshape(2, 4), found.boxes)
    assert (found.masks != pasted(found.boxes, (40, 60))).mean() < 0.02


@pytest.mark.parametrize("masks", ["crops", "soft"])
def test_an_image_beyond_an_engines_profile_is_shrunk(machine, masks):
    shapes = {"images": [(1, 8, 8, 3), (1, 20, 20, 3), (2, 30, 30, 3)]}
    opgraft.build(colours.save(masks=masks), "m.engine", shapes=shapes)
    with pytest.warns(opgraft.OpgraftWarning, match="20x30"):
        (found,) = opgraft.predict("m.engine", scene())
    np.testing.assert_allclose(found.boxes, confident_boxes(), atol=2)
    expected = pasted(found.boxes, (40, 60))
    assert (found.masks & expected).sum() > 0.8 * (found.masks | expected).sum()


@pytest.mark.parametrize("loaded", [False, True])
def test_the_model_pastes_nothing_and_drops_low_scores_itself(monkeypatch, loaded):
    seen, make = [], opgraft.Prediction.from_outputs

    def spy(outputs, *arguments, **options):
        seen.append((outputs["counts"].tolist(), outputs["masks"].shape))
        return make(outputs, *arguments, **options)

    monkeypatch.setattr(opgraft.Prediction, "from_outputs", spy)
    opgraft.convert(colours.save(masks="soft"), "half.onnx", precision="fp16", verify=False)
    for path in ("m.onnx", "half.onnx"):
        model = opgraft.load(path) if loaded else path
        for min_score in (0.9, 0.5, 0):
            next(opgraft.predict(model, scene(), min_score=min_score))
    assert seen == [([count], (1, 3, 4, 4)) for count in (1, 2, 3)] * 2


def test_a_file_whose_pasting_is_inlined_still_predicts():
    opgraft.convert(colours.save(masks="soft"), "plain.onnx", ops="standard", verify=False)
    assert_is_the_scene(*opgraft.predict("plain.onnx", scene()))


def test_a_closed_model_predicts_no_more():
    with opgraft.load(colours.save(masks="soft")) as model:
        next(opgraft.predict(model, scene()))
    with pytest.raises(opgraft.OpgraftError, match="closed"):
        next(opgraft.predict(model, scene()))


def test_the_next_image_is_read_meanwhile_and_a_reused_buffer_is_safe():
    buffer, asked = scene(), [threading.Event() for _ in range(4)]

    def camera():
        for shift in itertools.count():
            buffer[:] = scene(shift=shift)
            asked[shift].set()
            yield buffer

    predictions = opgraft.predict(colours.save(masks=None), camera())
    first = next(predictions)
    assert asked[1].wait(10) and not asked[2].is_set()
    np.testing.assert_array_equal(first.draw(), first.draw(scene()))
    np.testing.assert_array_equal(next(predictions).boxes, confident_boxes(1))
    predictions.close()
    for thread in threading.enumerate():
        if thread.name == "opgraft reader":
            thread.join(10)
            assert not thread.is_alive()


def test_broken_files_are_named_after_all_others_are_done():
    scene("in/a.png"), scene("in/c.png")
    Path("in/b.png").write_bytes(Path("in/a.png").read_bytes()[:60])
    seen = []
    with (
        pytest.warns(opgraft.OpgraftWarning, match="left out: in/b.png"),
        pytest.raises(opgraft.FileError, match=r"(?s)b\.png is a truncated.*gone.png does not"),
    ):
        for found in opgraft.predict(colours.save(), ["in", "gone.png"]):
            seen.append(found.source.name)
    assert seen == ["a.png", "c.png"]


@pytest.mark.parametrize(
    "source", [scene() / 255, scene()[..., 0], scene().transpose(2, 0, 1), scene()[:0], None, b"a"]
)
def test_an_array_of_another_form_is_refused(source):
    with pytest.raises(opgraft.ArgumentError, match=r"uint8 \(height, width, 3\)"):
        list(opgraft.predict(colours.save(), source))


def test_wrong_arguments_are_refused_at_the_call():
    for min_score in (50, -1, float("nan"), "0.5"):
        with pytest.raises(opgraft.ArgumentError, match="min_score"):
            opgraft.predict(colours.save(), scene(), min_score=min_score)
    with pytest.raises(opgraft.ArgumentError, match="not a detector"):
        opgraft.predict(models.relu(), scene())
    with pytest.raises(opgraft.ArgumentError, match="unknown way"):
        opgraft.predict(colours.save(input=None), scene())


def test_a_float_detector_refuses_bytes_and_normalising(cli, machine):
    image = scene("a.png").transpose(2, 0, 1)[None]
    opgraft.build(colours.save(uint8=False), "m.engine", shapes={"images": image.shape})
    np.save("bytes.npy", image)
    for path in ("m.onnx", "m.engine"):
        with opgraft.load(path) as model, pytest.raises(opgraft.ArgumentError, match="predict"):
            model.run({"images": image})
    for command in (
        "run m.onnx -o out.npz",
        "run m.engine -o out.npz",
        "verify m.onnx",
        "bench m.onnx --runs 1",
        "convert m.onnx -o h.onnx --precision fp16",
    ):
        cli(*command.split(), "-i", "bytes.npy").fails("uint8 pixels", "predict")
        cli(*command.split(), "-i", "a.png", "--normalize", "imagenet").fails("twice", "predict")


def test_the_other_commands_feed_photographs_to_a_uint8_detector(cli):
    scene("in/a.png"), scene("in/b.png", 50, 70)
    assert cli("run", colours.save(), "-i", "in", "-o", "out").code == 0
    np.testing.assert_array_equal(np.load("out/b.npz")["boxes"][0, :2], confident_boxes())
    for command in ("verify m.onnx", "bench m.onnx --runs 2", "convert m.onnx -o h.onnx --fold"):
        ran = cli(*command.split(), "-i", "in")
        assert ran.code == 0 and "from 0 to 255, as uint8 NHWC" in ran.out, ran


def test_a_detector_that_takes_bgr_gets_it_from_run_and_predict(cli):
    scene("a.png")
    colours.save(input={"dtype": "uint8", "channels_last": True, "white": 255, "bgr": True})
    assert "BGR images" in cli("run", "m.onnx", "-i", "a.png", "-o", "out.npz").out
    assert np.load("out.npz")["labels"][0].tolist() == [2, 3, 1]
    assert next(opgraft.predict("m.onnx", "a.png")).labels.tolist() == [2, 3]


@pytest.mark.parametrize("masks", ["crops", "soft", "binary"])
def test_a_prediction_from_outputs_alone(masks):
    with opgraft.load(colours.save(masks=masks)) as model:
        outputs = model.run({"images": np.stack([scene(shift=3), scene()])})
    make = opgraft.Prediction.from_outputs
    found = make(outputs, (40, 60), index=1, class_names=colours.NAMES)
    assert_is_the_scene(found)
    assert make(outputs, (40, 60), min_score=0).names == ["2", "1", "3"]
    np.testing.assert_array_equal(
        found.draw(scene()), next(opgraft.predict("m.onnx", scene())).draw()
    )
    with pytest.raises(opgraft.ArgumentError, match="pass the `image`"):
        found.draw()
    with pytest.raises(opgraft.ArgumentError, match="the batch has 2 images"):
        make(outputs, (40, 60), index=2)
    with pytest.raises(opgraft.ArgumentError, match="lacks 'boxes'"):
        make({"scores": outputs["scores"]}, (40, 60))
    with pytest.raises(opgraft.OpgraftError, match="NaN"):
        make(outputs | {"scores": outputs["scores"] * np.nan}, (40, 60))
    if masks != "crops":
        with pytest.raises(opgraft.ArgumentError, match=r"pass \(height, width\)"):
            make(outputs, (60, 40))


def drawn(name="red", **outputs):
    """One object on a black image of 100 by 200."""
    one = {"boxes": [[[20, 40, 120, 90]]], "scores": [[0.9]], "labels": [[1]], "counts": [1]}
    found = opgraft.Prediction.from_outputs(one | outputs, (100, 200), class_names=["", name])
    return np.asarray(found.draw(np.zeros((100, 200, 3), np.uint8))).any(axis=2), found


def test_the_picture_shows_the_box_the_mask_and_the_keypoints():
    plain, _ = drawn()
    assert plain[40:91, [20, 120]].all() and plain[[40, 90], 20:121].all()
    assert not plain[42:89, 22:119].any() and plain[30:39, 20:50].all()
    with_mask, found = drawn(masks=colours.CROP[None, None])
    np.testing.assert_array_equal(with_mask, plain | found.masks[0])
    with_points, _ = drawn(keypoints=[[[[50, 60, 1], [90, 70, 0]]]])
    np.testing.assert_allclose(np.argwhere(with_points & ~plain).mean(axis=0), [60, 50])


def test_names_in_other_scripts_are_drawn_and_not_shown_as_empty_boxes():
    def picture(name):
        return drawn(name)[1].draw(np.zeros((100, 200, 3), np.uint8)).tobytes()

    names = "кошка", "мышка", "γάτα", "ζώον", "قطة", "كلب", "חתול", "דגים", "two\nlines"
    assert len(set(map(picture, names))) == len(names)
    with pytest.warns(opgraft.OpgraftWarning, match="no font on this system"):
        assert picture("\U0010fffd") == picture("1")
