import io
import pickle
from pathlib import Path

import numpy as np
import pytest

from opgraft import graph
from opgraft.runtime import loader
from tests.helpers import cases, models

X = np.array([[0, 2]], np.float32)


def assert_targets(path, inputs):
    outputs = np.load(path)
    pair = outputs["mask_targets"], outputs["mask_weights"]
    cases.assert_matches_reference(pair, inputs, num_classes=3, mask_size=4)


@pytest.mark.parametrize("form", ["npz", "compressed", "named", "by file name", "folder"])
def test_each_way_to_give_one_run(cli, form):
    inputs = cases.make_inputs()
    np.savez("a.npz", **inputs)
    np.savez_compressed("b.npz", **{n: np.asfortranarray(a) for n, a in inputs.items()})
    Path("one").mkdir()
    for name, array in inputs.items():
        np.save(f"one/{name}.npy", array.astype(array.dtype.newbyteorder(">")))
    given = {
        "npz": ["a.npz"],
        "compressed": ["b.npz"],
        "named": [f"{name}=one/{name}.npy" for name in inputs],
        "by file name": [f"one/{name}.npy" for name in inputs],
        "folder": ["one"],
    }[form]
    result = cli("run", models.mask_target(), *(f"--inputs={g}" for g in given), "-o", "out.npz")
    assert (result.code, result.err) == (0, "")
    assert_targets("out.npz", inputs)


def test_one_bad_file_loses_no_other_result_and_the_model_loads_once(cli, monkeypatch):
    loads, load = [], loader.load
    monkeypatch.setattr(loader, "load", lambda *a, **k: loads.append(a) or load(*a, **k))
    Path("in").mkdir()
    for seed in (0, 3):
        np.savez(f"in/{seed}.npz", **cases.make_inputs(seed))
    Path("in/1.npz").write_bytes(Path("in/0.npz").read_bytes()[:-50])
    np.savez("in/2.npz", x=X)
    result = cli("run", models.mask_target(), "--inputs", "in", "-o", "out")
    result.fails("in/1.npz is a truncated", "in/2.npz: the model has no input 'x'")
    assert "wrote 2 of 4" in result.out and len(loads) == 1
    for seed in (0, 3):
        assert_targets(f"out/{seed}.npz", cases.make_inputs(seed))


@pytest.mark.parametrize("name", ["input:0", "a/b.c", "file", "a.npy", "é [b]"])
def test_odd_names(cli, name):
    model = models.rename(graph.thresholded_relu_model(), "x", name)
    models.save(models.rename(model, "y", f"{name}/y:0"))
    np.savez("in.npz", **{name: X}) if name != "file" else np.savez("in.npz", X)
    np.save("in.npy", X)
    for given in ("in.npz", f"{name}=in.npy"):
        assert cli("run", "m.onnx", "--inputs", given, "-o", "out.npz").code == 0
        cases.assert_same(np.load("out.npz")[f"{name}/y:0"], X)
    assert name in cli("inspect", "m.onnx").out


def test_each_conversion_is_reported(cli):
    np.savez("in.npz", **cases.make_inputs(dtype="bool", index="int32"))
    result = cli("run", models.mask_target(), "-i", "in.npz", "-o", "out.npz", "--json")
    assert "converted gt_masks from bool to uint8 (no value changed)" in result.err
    assert len(result.json()["runs"][0]["conversions"]) == 3


class Marker:
    def __reduce__(self):
        return open, ("unpickled", "w")


def saved(save, *arguments, **keywords):
    save(buffer := io.BytesIO(), *arguments, **keywords)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(np.savez, x=np.array([Marker()])), "pickled"),
        (saved(np.save, {"x": Marker()}), "pickled"),
        (pickle.dumps(Marker()), "pickled"),
        (saved(np.save, X)[:-1], "truncated or damaged"),
        (saved(np.save, X).replace(b"(1, 2), }" + b" " * 12, b"(1, 2000000000000), }"), "shorter"),
        (b"1,2\n", "not a NumPy file"),
        (saved(np.savez), "missing input 'x'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_file_leaves_the_earlier_output(cli, content, message):
    Path("in.npz").write_bytes(content)
    Path("out.npz").write_text("earlier")
    cli("run", models.relu(), "--inputs", "in.npz", "-o", "out.npz").fails(message)
    assert Path("out.npz").read_text() == "earlier" and not Path("unpickled").exists()


@pytest.mark.parametrize("output", ["in.npz", "m.onnx"])
def test_an_input_is_never_overwritten(cli, output):
    np.savez("in.npz", x=X)
    cli("run", models.relu(), "-i", "in.npz", "-o", output).fails("would replace an input")
