"""`bench` gives models the same inputs, obeys every option, and says what it made up."""

import base64
import json
from pathlib import Path

import matplotlib.image
import numpy as np
import onnx
import pytest
from PIL import Image

import opgraft
from tests.helpers import colour_detector, models

ONCE = "--runs", 1


def negation(path, declared, name="x", example=None):
    model = models.parse(f"({declared} {name}) => ({declared} y) {{ y = Neg({name}) }}")
    if example:
        model.metadata_props.add(key="opgraft.example_shapes", value=json.dumps({name: example}))
    return models.save(model, path)


@pytest.fixture
def fed(monkeypatch):
    """The first inputs that each model was timed on."""
    timed, seen = [], []

    def spying(time):
        def spy(model, inputs):
            if model not in timed:
                timed.append(model)
                seen.append(inputs)
            return time(model, inputs)

        return spy

    assert opgraft.load  # which defines the kinds of model
    for kind in (opgraft.Model, *opgraft.Model.__subclasses__()):
        monkeypatch.setattr(kind, "time", spying(kind.time))
    return seen


def results(cli, *words):
    return cli("bench", *words, *ONCE, "--json").json()["results"]


@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [
        (("float[b, 3]", "x", (2, 3)), ("float[b, 3]", "x", (16, 3)), (2, 3)),
        (("float[b, 3]", "x", (2, 3)), ("float[b, 3]", "input", (16, 3)), (2, 3)),
        (("float[b, 3]",), ("float[5, 3]",), (5, 3)),
        (("float[7, w]",), ("float[h, 9]",), (7, 9)),
        (("float[4, 3]",), ("float16[b, 3]",), (4, 3)),
        (("float[4, 3]",), ("int32[4, 3]",), (4, 3)),
    ],
)
def test_models_in_one_table_get_the_same_values(cli, fed, first, second, shape):
    report = cli("bench", negation("a.onnx", *first), negation("b.onnx", *second), *ONCE, "--json")
    (a,), (b,) = (feed.values() for feed in fed)
    assert a.shape == shape and np.array_equal(a, b) and a.any()
    assert [r["table"] for r in report.json()["results"]] == [0, 0] and not report.err


def test_shared_values_suit_every_model(cli, fed):
    text = "(int64[2, 99] ids) => (float[2, 99] y) { y = Gather(table, ids) }"
    for path, words in (("large.onnx", 5000), ("small.onnx", 20)):
        models.save(models.parse(text, table=np.ones(words, np.float32)), path)
    assert len(results(cli, "large.onnx", "small.onnx")) == 2
    assert fed[0]["ids"].max() == 19


def test_models_that_cannot_share_inputs_get_no_ratio(cli):
    paths = negation("a.onnx", "float[1, 3]"), negation("b.onnx", "float[8, 3]")
    report = cli("bench", *paths, *ONCE, "--plot", "p.png")
    assert "×" not in report.out and report.out.count("p50 ms") == 2
    assert "separate tables" in report.err
    third = negation("c.onnx", "float[b, 3]")
    assert [(r["model"], r["table"]) for r in results(cli, *paths, third)] == [
        ("a.onnx", 0),
        ("c.onnx", 0),
        ("b.onnx", 1),
    ]


def test_an_engine_and_its_model_meet_inside_the_profile(cli, machine, fed):
    opgraft.build(models.relu(), "m.engine", shapes="x:3x1:3x8:4x16")
    assert [r["table"] for r in results(cli, "m.onnx", "m.engine")] == [0, 0]
    assert np.array_equal(fed[0]["x"], fed[1]["x"]) and fed[0]["x"].shape == (3, 16)
    cli("bench", "m.onnx", "m.engine", "--shape", "x=9x9").fails("m.engine", "outside every")
    assert len(fed) == 2, "nothing is timed before that refusal"


def test_an_input_that_decides_a_shape_is_shared_too(cli, machine, fed):
    text = "(float[n] x, int64[2] size) => (float[a, b] y) { y = Reshape(x, size) }"
    opgraft.build(models.save(models.parse(text)), "m.engine", shapes="x=6,size=2x3")
    assert [r["table"] for r in results(cli, "m.onnx", "m.engine")] == [0, 0]
    assert [feed["size"].tolist() for feed in fed] == [[2, 3]] * 2
    cli("bench", "m.engine", "--range", "size=1:2").fails("--shape, not --range")


def test_images_of_unlike_sizes_are_not_compared(cli):
    Image.new("RGB", (9, 9), "red").save("a.png")
    paths = [negation(f"{n}.onnx", f"float[1, 3, {n}, {n}]") for n in (8, 16)]
    found = results(cli, *paths, "-i", "a.png", "--normalize", "imagenet")
    assert [(r["table"], r["made_up"]) for r in found] == [(0, False), (1, False)]
    assert "0.485" in " ".join(found[0]["preparation"])
    cli("bench", paths[0], "--normalize", "imagenet").fails("is for image files")


def test_a_broken_image_in_a_folder_fails_before_anything_is_timed(cli, fed):
    """Also one in a subfolder, which comes after all the samples that would be timed."""
    Path("photos/more").mkdir(parents=True)
    Image.new("RGB", (9, 9), "red").save("photos/a.png")
    Path("photos/more/z.png").write_bytes(Path("photos/a.png").read_bytes()[:45])
    for path in (negation("a.onnx", "float[1, 3, 8, 8]"), colour_detector.save()):
        cli("bench", path, "-i", "photos", *ONCE).fails("z.png")
    assert not fed


@pytest.mark.parametrize(
    "flags",
    [["x=1x3", "x=4x3", "x=16x3"], ["x:1x3,x:4x3,x:16x3"], ["x=1x3:4x3:16x3"]],
    ids=["repeated", "listed", "range"],
)
def test_several_shapes_are_a_sweep(cli, flags):
    paths = negation("a.onnx", "float[b, 3]"), negation("b.onnx", "float[b, 3]", "input")
    found = results(cli, *paths, *(f"--shape={flag}" for flag in flags))
    assert [(r["model"], *r["shapes"].values()) for r in found] == [
        (path, [batch, 3]) for batch in (1, 4, 16) for path in paths
    ]
    for first, second, batch in zip(found[::2], found[1::2], (1, 4, 16), strict=True):
        assert second["speed"] == pytest.approx(first["p50_ms"] / second["p50_ms"])
        assert second["items_per_second"] == pytest.approx(batch * second["runs_per_second"])


def test_a_sweep_is_in_the_table_and_the_plot(cli):
    words = "--shape", "x=1x3", "--shape", "x=64x3", "--plot", "p.png"
    rows = cli("bench", models.relu(), *words, *ONCE).out.splitlines()
    assert "items/s" in rows[0] and [row.split()[1] for row in rows[2:4]] == ["1x3", "64x3"]
    assert matplotlib.image.imread("p.png").std() > 0


def test_inputs_that_share_a_dimension_follow_the_sweep(cli, machine):
    text = "(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Add(a, b) }"
    opgraft.build(models.save(models.parse(text)), "m.engine", shapes="a:1x3:2x3:9x3,b:1x3:2x3:9x3")
    for path in ("m.onnx", "m.engine"):
        found = results(cli, path, "--shape", "a=1x3,a=9x3")
        assert [r["shapes"]["b"] for r in found] == [[1, 3], [9, 3]]


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("m.engine --threads 1", "--threads has no effect"),
        ("m.engine --device cuda", "--device cuda has no effect"),
        ("m.onnx --allow-host-code", "--allow-host-code has no effect"),
        ("m.onnx --seconds 1", "--seconds has no effect"),
        ("m.onnx -i many", "only the first 1 of 2 samples"),
        ("m.onnx m.engine --threads 1 --allow-host-code", None),
    ],
)
def test_no_option_is_dropped_in_silence(cli, machine, workdir, words, warning):
    opgraft.build(models.relu(), "m.engine", shapes=models.RELU_SHAPES)
    (workdir / "many").mkdir()
    for name in "ab":
        np.save(f"many/{name}.npy", np.ones((1, 1), np.float32))
    report = cli("bench", *words.split(), *ONCE, "--json")
    assert [warning in line for line in report.json()["warnings"]] == [True] * bool(warning)
    assert (warning or "") in report.err and report.json()["results"][0]["samples"] == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("i = NonZero(x) y = Cast<to = 1>(i)", "nonzero0"),
        (
            "d = Ceil(x) s = ReduceSumSquare<keepdims = 0>(d) r = Range(zero, s, one) y = Sin(r)",
            "range2",
        ),
        ("s = Shape(x) y = ConstantOfShape(s)", None),
        ("i = NonZero(x) f = Cast<to = 1>(i) s = ReduceSum<keepdims = 0>(f) y = Add(x, s)", None),
    ],
)
def test_a_size_that_depends_on_made_up_values_is_warned_of(cli, body, cause):
    model = models.parse(f"(float[n] x) => (y) {{ {body} }}", zero=np.float32(0), one=np.float32(1))
    report = cli("bench", models.save(model), *ONCE)
    assert "The inputs were made up" in report.out
    assert f"values, through node {cause!r}" in report.err if cause else not report.err
    np.save("x.npy", np.ones(3, np.float32))
    report = cli("bench", "m.onnx", *ONCE, "-i", "x.npy")
    assert report.code == 0 and "made up" not in report.out + report.err


@pytest.mark.parametrize("uint8", [True, False])
def test_a_detector_is_timed_on_photographs(cli, fed, uint8):
    shape = "images=1x40x60x3" if uint8 else "images=1x3x40x60"
    report = cli("bench", colour_detector.save(uint8=uint8), "--shape", shape, *ONCE)
    assert "sample photographs" in report.out and not report.err
    image = fed[0]["images"][0] / 255 if uint8 else np.moveaxis(fed[0]["images"][0], 0, 2)
    assert image.std() > 0.1 and np.abs(np.diff(image, axis=0)).mean() < 0.1, "it is not noise"
    assert results(cli, "m.onnx", "--range", "images=1")[0]["inputs"] == "made up"
    assert np.unique(fed[1]["images"]).tolist() == [1]


def test_images_that_the_file_holds_come_first(cli, fed):
    Image.new("L", (4, 12), 255).save("white.png")
    png = base64.urlsafe_b64encode(Path("white.png").read_bytes()).decode()
    stored = {"input": "images", "pictures": [{"channels": 3, "black": 0, "white": 1, "png": png}]}
    model = onnx.load(colour_detector.save(uint8=False))
    model.metadata_props.add(key="opgraft.example_images", value=json.dumps(stored))
    assert results(cli, models.save(model))[0]["inputs"] == "example images"
    assert np.unique(fed[0]["images"]).tolist() == [1]


def test_an_engine_without_its_model_is_still_timed_on_photographs(cli, machine):
    opgraft.build(colour_detector.save(), "m.engine", shapes={"images": (1, 40, 60, 3)})
    Path("m.onnx").unlink()
    assert results(cli, "m.engine")[0]["inputs"] == "sample photographs"


def test_detectors_with_other_layouts_share_only_real_images(cli):
    paths = colour_detector.save("a.onnx"), colour_detector.save("b.onnx", uint8=False)
    assert [r["table"] for r in results(cli, *paths)] == [0, 1]
    colour_detector.scene("a.png")
    assert [r["table"] for r in results(cli, *paths, "-i", "a.png")] == [0, 0]


def test_a_loop_that_the_values_end_is_warned_of(cli):
    text = """(float x) => (float y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float s) => (bool d, float t) {
            t = Add(s, one)
            d = Less(t, one)
        }>
    }"""
    path = models.save(models.parse(text, one=np.float32(1), go=True))
    assert "iterations of 'loop0' depends" in cli("bench", path, *ONCE).err


def test_a_bare_engine_shows_its_dependence_by_running(cli, machine):
    text = "(float[99] x) => (int64[1, k] y) { r = Relu(x) y = NonZero(r) }"
    opgraft.build(models.parse(text), "m.engine")
    assert "size of output 'y' depends" in cli("bench", "m.engine", *ONCE).err


@pytest.mark.parametrize(
    ("declared", "text", "least", "most"),
    [
        ("float", "-3:-1e-1", -3, -0.1),
        ("float", "0.667", np.float32(0.667), np.float32(0.667)),
        ("float16", "0.1:0.1003", 0.1, 0.1003),
        ("int64", "-2:2.5", -2, 2),
        ("int64", f"{2**62 + 1}:{2**62 + 2}", 2**62 + 1, 2**62 + 2),
        ("uint8", "250:255", 250, 255),
        ("bool", "1:1", 1, 1),
    ],
)
def test_a_range_sets_the_values(cli, fed, declared, text, least, most):
    text_of_model = f"({declared}[999] x) => ({declared}[999] y) {{ y = Identity(x) }}"
    model = models.rename(models.parse(text_of_model), "x", "in:0")
    results(cli, models.save(model), "--range", f"in:0={text}")
    low, high = fed[0]["in:0"].min().item(), fed[0]["in:0"].max().item()
    assert least <= low and high <= most and high - low >= 0.5 * (most - least)


@pytest.mark.parametrize("command", ["bench", "verify"])
@pytest.mark.parametrize(
    ("words", "message", "code"),
    [
        ("--range x", "write NAME=LOW:HIGH", 2),
        ("--range x=2:1", "low end first", 2),
        ("--range x=0:inf", "finite", 2),
        ("--range x=0:1,x=0:2", "two ranges", 2),
        ("--range z=0:1", "no input 'z'", 1),
        ("--range x=0:300", "holds only -128 to 127", 1),
        ("--range x=0.2:0.8", "whole numbers", 1),
        ("--range x=0:1 -i x.npy", "either it or --inputs", 1),
    ],
)
def test_a_bad_range_is_refused(cli, command, words, message, code):
    np.save("x.npy", np.ones(3, np.int8))
    cli(command, negation("m.onnx", "int8[3]"), *words.split()).fails(message, code=code)


def test_verify_keeps_to_a_range_in_all_of_its_trials(cli):
    """Only 1 and above is a valid divisor, and the output proves nothing, so it tries more."""
    text = "(int64[1] d) => (int64[1] y) { e = Abs(d) q = Div(d, e) y = Sub(q, q) }"
    path = models.save(models.parse(text))
    report = cli("verify", path, "--range", "d=1", "--json").json()
    assert [case["label"] for case in report["cases"]] == ["generated inputs"]
    cli("verify", path, "--range", "d=0").fails("were generated", "--range")
