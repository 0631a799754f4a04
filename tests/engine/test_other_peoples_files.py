"""Models as other tools write and store them, on the real TensorRT-RTX."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opgraft
from tests.helpers import models
from tests.helpers.parsed import assert_same_results, build_and_keep

pytest.importorskip("tensorrt_rtx")

LINEAR = "--shape=x=1x64", "--backend=rtx"


def with_a_default(ir_version=9):
    text = "(float[2] x, float[2] gain) => (float[2] y) { y = Mul(x, gain) }"
    model = models.parse(text, gain=np.float32([2, 3]))
    model.ir_version = ir_version
    return model


@pytest.mark.parametrize("ir_version", [3, 9])
def test_an_input_with_a_default_becomes_a_constant(ir_version):
    manifest, parsed = build_and_keep(with_a_default(ir_version))
    assert [tensor.name for tensor in manifest.inputs] == ["x"]
    assert_same_results(parsed, with_a_default(), {"x": np.float32([1, 5])})


def test_an_input_with_a_default_stays_one_if_it_is_named():
    manifest, parsed = build_and_keep(with_a_default(), shapes={"gain": (2,)})
    assert [tensor.name for tensor in manifest.inputs] == ["x", "gain"]
    assert_same_results(
        parsed, with_a_default(), {"x": np.float32([1, 5]), "gain": np.float32([7, 8])}
    )


def test_an_output_with_no_type():
    model = models.parse("(float[3] x) => (float[3] y) { t = Greater(x, x) y = Neg(x) }")
    model.graph.output.add(name="t")
    with warnings.catch_warnings(action="error", category=opgraft.OpgraftWarning):
        outputs = build_and_keep(model)[0].outputs
    assert [(t.name, t.dtype, t.shape) for t in outputs] == [
        ("y", "float32", [3]),
        ("t", "bool", [3]),
    ]


@pytest.mark.parametrize("unknown", ["?", "None", -1])
def test_dimensions_of_any_size_need_not_be_equal(unknown):
    x, y = (helper.make_tensor_value_info(name, 1, [3, unknown, unknown]) for name in "xy")
    model = helper.make_model(
        helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y]),
        opset_imports=[helper.make_opsetid("", 18)],
    )
    manifest, _ = build_and_keep(model, shapes={"x": ((3, 1, 2), (3, 48, 64), (3, 48, 99))})
    assert manifest.inputs[0].shape == [3, None, None]


def test_sparse_weights():
    model = models.parse("(float[3] x) => (float[3] y) { y = Add(x, w) }")
    values, places = (
        numpy_helper.from_array(np.float32([5]), "w"),
        numpy_helper.from_array(np.array([1])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3]))
    assert_same_results(build_and_keep(model)[1], model, {"x": np.float32([1, 2, 3])})


def manifest_of(engine):
    return json.loads(Path(f"{engine}.json").read_text())


def save_with_data(folder):
    Path(folder).mkdir()
    onnx.save(models.linear(), f"{folder}/m.onnx", save_as_external_data=True, location="w.bin")


def test_folders_whose_names_are_not_utf_8(cli):
    save_with_data("plain")
    folder = Path("plain").rename(os.fsdecode(b"caf\xe9"))
    assert cli("build", folder / "m.onnx", "-o", "m.engine", *LINEAR, "--json").code == 0
    assert Path(manifest_of("m.engine")["source"]["path"]) == folder / "m.onnx"
    assert cli("build", folder / "m.onnx", "-o", folder / "m.engine", *LINEAR).code == 0
    assert manifest_of(folder / "m.engine")["plan"]["bytes"] > 2 * 64 * 64 * 4


def test_a_cache_of_links(cli):
    save_with_data("blobs")
    Path("snapshot").mkdir()
    for name, blob in (("m.onnx", "1"), ("w.bin", "2")):
        Path("snapshot", name).symlink_to(".." / Path("blobs", name).rename(f"blobs/{blob}"))
    assert cli("build", "snapshot/m.onnx", "-o", "m.engine", *LINEAR).code == 0
    assert manifest_of("m.engine")["plan"]["bytes"] > 2 * 64 * 64 * 4


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("output", ["m.engine", "m.engine.json"])
@pytest.mark.parametrize("victim", ["in/m.onnx", "in/w.bin"])
def test_no_input_is_replaced(cli, link, output, victim):
    save_with_data("in")
    before = Path(victim).read_bytes()
    link(Path(output), victim)
    cli("build", "in/m.onnx", "-o", "m.engine", *LINEAR).fails("would be lost")
    assert Path(victim).read_bytes() == before
