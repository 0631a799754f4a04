"""Each test meets an error about inputs, and then does what the message says."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import models
from tests.helpers.images import echo, photograph, planar

X = np.array([[0, 2]], np.float32)


@pytest.fixture
def run(cli):
    def run(*inputs, flags=(), output="out.npz"):
        return cli("run", "m.onnx", *(f"-i{given}" for given in inputs), "-o", output, *flags)

    return run


def add(a="float[n, 2]", b="float[n, 2]"):
    models.save(models.parse(f"({a} a, {b} b) => ({a} y) {{ y = Add(a, b) }}"))


@pytest.mark.parametrize("name", ["name", "input", "arr_0", "y", "data[0]"])
@pytest.mark.parametrize("given", ["in.npz", "x=in.npz"])
def test_a_model_with_one_input_takes_one_array_of_any_name(run, name, given):
    models.relu()
    np.savez("in.npz", **{name: X})
    assert run(given).code == 0 and np.load("out.npz")["y"].tolist() == X.tolist()


def test_arrays_under_other_names(run):
    add()
    np.savez("in.npz", X, X)
    run("in.npz").fails("no input 'arr_0'", "a, b", "under its input's name", "NAME=FILE.npy")
    run("a=in.npz").fails("none is called 'a'", "np.save")
    np.savez("in.npz", a=X, b=X)
    np.save("x.npy", X)
    assert (
        run("in.npz").code == run("a=x.npy", "b=x.npy").code == run("a=in.npz", "b=x.npy").code == 0
    )


def test_many_runs(run):
    add()
    np.save("x.npy", X)
    run("a=x.npy", "a=x.npy", "b=x.npy").fails("one .npz file", "folder of those")
    photograph("left/1.png")
    run("a=left", "b=left").fails("one .npz file", "folder of those")
    Path("runs").mkdir()
    for name in "12":
        np.savez(f"runs/{name}.npz", a=X, b=X)
    assert "wrote 2 of 2" in run("runs", output="out").out


@pytest.mark.parametrize(
    ("declared", "shape"),
    [("[n, 3, 4, 5]", (3, 4, 5)), ("[n, 3, 4, 5]", (4, 5, 3)), ("[1, h, w, 3]", (1, 3, 4, 5))],
)
def test_a_missing_batch_axis_and_channels_at_the_wrong_end(run, declared, shape):
    echo(f"float{declared}")
    np.save("in.npy", array := np.ones(shape, np.float32))
    np.save(
        "in.npy",
        eval(re.search(r" (array\S*(?: \d\S*)*)$", run("in.npy").err)[1], {"array": array}),
    )
    assert run("in.npy").code == 0


def test_a_missing_input_can_be_added_to_a_folder_of_images(run):
    add("float[n, 3, h, w]", "float")
    image = photograph("in/1.png")
    run("in", output="out").fails("missing input 'b'", "add it")
    np.save("shift.npy", np.float32(2))
    assert run("in", "b=shift.npy", output="out").code == 0
    np.testing.assert_allclose(np.load("out/1.npz")["y"], planar(image) / 255 + 2, atol=1e-6)


def test_a_model_that_declares_any_size_and_needs_one(cli, run):
    text = "(float[n, c, h, w] x) => (float[n, c, h, w] y) { y = Add(x, position) }"
    models.save(models.parse(text, position=np.ones((4, 4), np.float32)))
    photograph("a.png")
    run("a.png").fails("pass --resize")
    cli("verify", "m.onnx", "-i", "a.png").fails("pass --resize")
    assert run("a.png", flags=["--resize", "4x4"]).code == 0


def test_two_inputs_that_take_images(run):
    add("float[n, 3, h, w]", "float[n, 3, h, w]")
    left, right = photograph("l.png"), photograph("r.png", seed=1)
    run("l.png", "r.png").fails("--inputs both a=FILE and b=FILE")
    assert run("a=l.png", "b=r.png").code == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], planar(left / 255 + right / 255), atol=1e-6)


@pytest.mark.parametrize(
    ("declared", "given", "flags", "advice", "followed"),
    [
        ("uint8[n, h, w, 3]", "a.png", "--normalize imagenet", "leave out --normalize", ""),
        ("float[n, 1, h, w]", "a.png", "--normalize imagenet", "0.5:0.5", "--normalize 0.5:0.5"),
        ("float[n, 3, 4, 4]", "a.png", "--resize 5", "leave out --resize", ""),
        ("float[n, 2]", "x.npy", "--normalize imagenet", "leave it out", ""),
        ("float[n, 2]", "x.npy", "--resize 5", "leave it out", ""),
    ],
)
def test_options_that_do_not_apply(run, declared, given, flags, advice, followed):
    echo(declared)
    photograph("a.png")
    np.save("x.npy", X)
    run(given, flags=flags.split()).fails(advice)
    assert run(given, flags=followed.split()).code == 0


@pytest.mark.parametrize(
    ("declared", "shape"),
    [("float[n, 2]", (1, 2)), ("int64[n, length]", (1, 5)), ("float[n, 7, 9, 9]", (1, 7, 9, 9))],
)
def test_a_model_that_takes_no_image(run, declared, shape):
    echo(declared)
    photograph("a.png")
    run("a.png").fails("does not hold an image", "np.save")
    np.save("in.npy", np.ones(shape))
    assert run("in.npy").code == 0


def test_a_file_of_another_kind(run):
    models.relu()
    Path("in.csv").write_text("0,2\n")
    run("in.csv").fails("np.savez", "name of its tensor")
    np.savez("in.npz", x=X)
    assert run("in.npz").code == 0
