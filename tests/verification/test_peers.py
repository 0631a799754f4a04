"""`verify --expect` and `--against`. Engines run on the doubles."""

import json
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import ArgumentError, MismatchError, OpgraftWarning
from tests.helpers import models
from tests.helpers.checks import normal
from tests.helpers.images import echo, photograph

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")

X, WEIGHTS = normal(4, 8), normal(8, 6, seed=1)
SHAPES = {"x": ((1, 8), (4, 8), (5, 8))}


def product(name, gain=1.0):
    model = models.parse(
        "(float[n, 8] x) => (float[n, 6] y) { y = MatMul(x, w) }", w=WEIGHTS * gain
    )
    return models.save(model, f"{name}.onnx")


def built(path, shapes=SHAPES, **options):
    opgraft.build(path, engine := path.replace(".onnx", ".engine"), shapes=shapes, **options)
    return engine


@pytest.fixture
def save(cli):
    def save(model, inputs="in.npz", output="out.npz", *flags):
        assert cli("run", model, "-i", inputs, "-o", output, *flags).code == 0
        return output

    np.savez("in.npz", x=X)
    return save


def kind(result):
    assert result.code == 1
    return json.loads(result.out)["error"]["kind"]


def test_a_model_is_held_to_saved_results(cli, save):
    flags = "-i", "in.npz", "--expect", save(product("a")), "--json"
    assert list(np.load("out.npz")) == ["y"]
    assert (
        "out.npz, computed in fp32 on ONNX Runtime"
        in cli("verify", "a.onnx", *flags).json()["reference"]
    )
    assert kind(cli("verify", product("b", 1.002), *flags)) == "mismatch"
    assert cli("verify", "b.onnx", *flags, "--tolerance", 0.01).code == 0
    Path("out.npz").unlink()
    assert kind(cli("verify", "a.onnx", *flags)) == "missing_file"


def test_a_folder_names_the_wrong_and_the_missing_results(cli, save):
    Path("in").mkdir()
    for seed in range(3):
        np.save(f"in/{seed}.npy", normal(2, 8, seed=seed))
    assert opgraft.verify("a.onnx", "in", expect=save(product("a"), "in", "out")).passed
    Path("out/0.npz").replace("out/1.npz")
    report = opgraft.verify("a.onnx", "in", expect="out")
    assert {c.label: not c.failures for c in report.cases} == {"1.npy": False, "2.npy": True}
    assert [(u.input, u.kind) for u in report.unchecked] == [("in/0.npy", "missing_file")]
    cli("verify", "a.onnx", "-i", "in", "--expect", "out/2.npz").fails(
        "the folder that `opgraft run`"
    )
    assert cli("verify", "a.onnx", "-i", "in/2.npy", "--expect", "out").code == 0


def test_results_from_numpy_and_from_python():
    model, y = product("a"), X @ WEIGHTS
    np.save("scores.npy", y.astype(np.float64))
    np.savez("scores.npz", y)
    for expect in ("scores.npy", Path("scores.npz"), {"y": y.tolist()}):
        assert opgraft.verify(model, {"x": X}, expect=expect).passed
    report = opgraft.verify(model, [{"x": X}] * 3, expect=[{"y": y}, {"y": -y}, {"y": y[:1]}])
    assert [not case.failures for case in report.cases] == [True, False, False]
    assert not opgraft.verify(model, {"x": X}, expect={"y": y, "lost": y}).passed
    for wrong in ({}, {"z": y}, {"y": np.array(["text"])}):
        with pytest.raises(MismatchError):
            opgraft.verify(model, {"x": X}, expect=wrong)
    with pytest.raises(ArgumentError, match="for each of the 2 runs"):
        opgraft.verify(model, [{"x": X}] * 2, expect={"y": y})


def test_sequences_and_outputs_that_were_not_saved(save):
    text = """(float[n, 8] x) => (seq(float[1, 8]) rows, optional(float[1]) none, float[n, 8] y) {
        rows = SplitToSequence(x) none = Optional<type = float[1]>() y = Neg(x) }"""
    model = models.save(models.parse(text))
    assert opgraft.verify(model, "in.npz", expect=save(model)).passed
    assert not opgraft.verify(model, {"x": X[::-1]}, expect="out.npz").passed
    with pytest.warns(OpgraftWarning, match="'rows' is not in the results"):
        assert opgraft.verify(model, {"x": X}, expect={"y": -X}).passed


def test_equal_nan_is_no_pass(save):
    with pytest.warns(OpgraftWarning, match="all NaN"):
        assert not opgraft.verify("a.onnx", "in.npz", expect=save(product("a", np.nan))).passed


def test_the_coarser_side_sets_the_standard(save):
    opgraft.graph.convert(product("a"), "h.onnx", precision="fp16", inputs="in.npz")
    for model, reference in (
        ("a.onnx", {"expect": save("h.onnx", output="h.npz")}),
        ("h.onnx", {"expect": save("a.onnx")}),
        ("a.onnx", {"against": "h.onnx"}),
    ):
        report = opgraft.verify(model, "in.npz", **reference)
        assert report.passed and report.cases[0].outputs[0].precision == "fp16"
    assert not opgraft.verify(product("b", 1.2), "in.npz", expect="h.npz").passed


def test_results_of_a_later_release(cli, save):
    with zipfile.ZipFile(save(product("a")), "a") as archive:
        archive.comment = b'opgraft results 2 {"new": 1}'
    cli("verify", "a.onnx", "-i", "in.npz", "--expect", "out.npz").fails("upgrade opgraft")


def test_a_failure_recalls_how_the_images_were_prepared(save):
    photograph("a.png")
    save(echo(), "a.png", "out.npz", "--normalize", "imagenet")
    with pytest.warns(OpgraftWarning, match="0.485.*give the same `normalize`"):
        assert not opgraft.verify("m.onnx", "a.png", expect="out.npz").passed
    assert opgraft.verify("m.onnx", "a.png", expect="out.npz", normalize="imagenet").passed


@pytest.mark.parametrize("shipped", [[".onnx", ".engine.json"], [".engine.json"], []])
def test_engines_on_another_machine(machine, save, shipped):
    Path("there").mkdir()
    save(product("true"))
    for name, gain in (("a", 1), ("b", 1), ("wrong", 1.1)):
        built(product(name, gain))
        for suffix in (".engine", *shipped):
            shutil.move(name + suffix, "there")
    for reference in (
        {"expect": "out.npz"},
        {"against": "true.onnx"},
        {"against": "there/b.engine"},
    ):
        inputs = "in.npz" if "expect" in reference else None
        report = opgraft.verify("there/a.engine", inputs, **reference)
        assert report.passed and report.cases[0].outputs[0].precision == "tf32"
        assert next(iter(reference.values())) in report.reference
        with warnings.catch_warnings(action="ignore"):
            wrong = opgraft.verify("there/wrong.engine", inputs, **reference)
        blind = ".onnx" not in shipped and reference != {"against": "true.onnx"}
        assert not wrong.passed and ("name it with `onnx_path`" in str(wrong.warnings)) == blind


def test_a_model_is_held_to_an_engine_within_its_profiles(cli, machine, save):
    report = cli("verify", product("a"), "--against", built(product("b")), "--json").json()
    assert [case["shapes"]["x"] for case in report["cases"]] == [[1, 8], [4, 8], [5, 8]]
    assert kind(cli("verify", product("c", 1.1), "--against", "b.engine", "--json")) == "mismatch"
    models.save(models.rename(onnx.load("a.onnx"), "y", "z"))
    cli("verify", "m.onnx", "--against", "b.engine").fails("has the output 'y'")
    near = product("near", 1.002)
    assert opgraft.verify(near, "in.npz", expect=save("b.engine")).passed
    assert not opgraft.verify(near, "in.npz", expect=save(built("a.onnx", tf32=False))).passed


@pytest.mark.parametrize("as_engine", [False, True])
def test_a_tie_may_have_gone_the_other_way_when_it_was_saved(machine, as_engine):
    text = "(float[2, 3] x) => (int64[2, 1] y) { s = Neg(x) y = ArgMin<axis = 1>(s) }"
    model = models.save(models.parse(text))
    model = built(model, None) if as_engine else model
    inputs = {"x": np.array([[5, 5, 1], [0, 1, 2]], np.float32)}
    tied = opgraft.verify(model, inputs, expect={"y": [[1], [2]]})
    assert tied.passed and tied.cases[0].outputs[0].ties == 1
    assert not opgraft.verify(model, inputs, expect={"y": [[1], [0]]}).passed


@pytest.mark.parametrize("as_engine", [False, True])
def test_saved_detections_are_paired_whatever_their_order(machine, as_engine):
    text = """(float[1, 3, 4] b, float[1, 3] s, int64[1, 3] l, int64[1] c)
        => (float[1, 3, 4] boxes, float[1, 3] scores, int64[1, 3] labels, int64[1] counts) {
        boxes = Identity(b) scores = Identity(s) labels = Identity(l) counts = Identity(c) }"""
    detector = models.parse(text)
    detector.metadata_props.add(key="opgraft.detections", value='{"input": null}')
    model = models.save(detector)
    if as_engine:
        model = built(model, None)
        Path("m.onnx").unlink()
    boxes = np.array([[[0, 0, 9, 9], [20, 20, 50, 60], [70, 0, 90, 9]]], np.float32)
    scores, order = [[0.9, 0.9, 0.3]], [1, 0, 2]
    inputs = {"b": boxes, "s": scores, "l": [[1, 2, 3]], "c": [3]}
    swapped = {"boxes": boxes[:, order], "scores": scores, "labels": [[2, 1, 3]], "counts": [3]}
    report = opgraft.verify(model, inputs, expect=swapped)
    assert report.passed and report.cases[0].outputs[0].paired == 3
    with warnings.catch_warnings(action="ignore"):
        assert not opgraft.verify(model, inputs, expect=swapped | {"boxes": boxes}).passed


@pytest.mark.parametrize(
    ("flags", "message", "code"),
    [
        ("--expect out.npz", "add the --inputs", 2),
        ("-i in.npz --expect out.npz --against a.onnx", "either it or --against", 2),
        ("--onnx a.onnx --against a.onnx", "give only one", 1),
        ("-i in.npz --expect out.npz --layers", "need inner values", 1),
        ("--normalize imagenet", "leave it out", 1),
    ],
)
def test_no_option_is_dropped(cli, save, flags, message, code):
    save(product("a"))
    cli("verify", "a.onnx", *flags.split()).fails(message, code=code)
