import os
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import graph
from opgraft.graph import saving
from support import cases, models

pytestmark = pytest.mark.usefixtures("workdir")

WHOLE = models.linear().SerializeToString()
X = {"x": np.ones((1, 64), np.float32)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (WHOLE[:-7], "truncated or damaged ONNX model"),
        (WHOLE[:2], "truncated or damaged ONNX model"),
        (b"<!doctype html>", "not an ONNX model"),
        (pickle.dumps({}), "PyTorch checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_bad_file_has_its_own_message(cli, content, message):
    if content is not None:
        Path("m.onnx").write_bytes(content)
    for command in (
        ["verify"],
        ["inspect"],
        ["bench"],
        ["build", "-o", "e"],
        ["triton", "-o", "r"],
    ):
        cli(*command, "m.onnx").fails("m.onnx", message)


def test_a_folder_or_a_pipe_is_refused_at_once(cli):
    os.mkfifo("pipe.onnx")
    cli("inspect", "pipe.onnx").fails("not a regular file")
    cli("inspect", ".").fails("is a folder")


def test_a_newer_operator_version_asks_for_an_upgrade():
    model = graph.thresholded_relu_model()
    model.opset_import[-1].version = 2
    with pytest.raises(opgraft.OpgraftError, match="version 2 .* upgrade opgraft"):
        opgraft.load(model)


def test_external_data_is_read_and_checked():
    Path("deep").mkdir()
    onnx.save(models.linear(), "deep/m.onnx", save_as_external_data=True, location="w.bin")
    expected = opgraft.load(models.linear()).run(X)["y"]
    cases.assert_same(opgraft.load("deep/m.onnx").run(X)["y"], expected)
    assert opgraft.verify("deep/m.onnx").passed
    graph.convert("deep/m.onnx", "flat.onnx", ops="standard")
    cases.assert_same(opgraft.load("flat.onnx").run(X)["y"], expected)
    os.truncate("deep/w.bin", 100)
    with pytest.raises(opgraft.OpgraftError, match="w.bin is truncated"):
        opgraft.load("deep/m.onnx")


def test_large_weights_are_replaced_only_with_their_model(monkeypatch):
    def refuse(source):
        raise opgraft.OpgraftError("no")

    monkeypatch.setattr(saving, "EXTERNAL_FROM_BYTES", 1000)
    for size in (32, 64):
        saving.save_model(models.linear(size), "m.onnx")
    with pytest.raises(opgraft.OpgraftError):
        saving.save_model(models.linear(32), "m.onnx", refuse)
    assert sorted(path.suffix for path in Path().iterdir()) == [".data", ".onnx"]
    cases.assert_same(opgraft.load("m.onnx").run(X)["y"], opgraft.load(models.linear()).run(X)["y"])


def test_our_node_inside_someone_elses_function_is_found():
    model = models.parse("(float[2] x) => (float[2] y) { y = acme.Block(x) }")
    header = '<domain: "acme", opset_import: ["opgraft": 1]>'
    body = "Block (a) => (b) { b = opgraft.ThresholdedReluEx<value = 9.0>(a) }"
    model.functions.append(onnx.parser.parse_function(header + body))
    with opgraft.load(graph.add_standard_forms(model), device="cpu") as loaded:
        assert loaded.run({"x": [0, 2]})["y"].tolist() == [9, 2]
        assert len(loaded.implementations) == 1
