import os
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import graph
from tests.helpers import cases, models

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


@pytest.fixture
def small_limit(monkeypatch):
    """Models of a few kilobytes are then saved as those above 2 GB are."""
    monkeypatch.setattr("opgraft.onnx_model.io.storage.EXTERNAL_FROM_BYTES", 1000)


def test_a_copy_of_a_replaced_model_keeps_its_weights(small_limit):
    expected = opgraft.load(models.linear()).run(X)["y"]
    graph.convert(models.linear(), "m.onnx", ops="standard")
    (weights,) = Path().glob("*.data")
    shutil.copy("m.onnx", "backup.onnx")
    with pytest.warns(opgraft.OpgraftWarning, match=f"{weights.name} holds the weights"):
        graph.convert(models.linear(32), "m.onnx", ops="standard")
    cases.assert_same(opgraft.load("backup.onnx").run(X)["y"], expected)
    assert opgraft.load("m.onnx").inputs[0].shape == ("batch", 32)


def test_a_failed_write_leaves_the_earlier_model_and_no_new_weights(small_limit, monkeypatch):
    def fail(*_):
        raise opgraft.FileError("the disk is full")

    graph.convert(models.linear(), "m.onnx", ops="standard")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr("opgraft.support.files.write_bytes", fail)
    with pytest.raises(opgraft.FileError, match="disk is full"):
        graph.convert(models.linear(32), "m.onnx", ops="standard")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_external_weights_survive_a_change_of_opset(small_limit):
    text = "(float[1, 64] x) => (float[1, 64] y) { a = MatMul(x, w) y = ThresholdedRelu(a) }"
    model = models.parse(text, opset=11, w=np.eye(64, dtype=np.float32) * 3)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin")
    graph.convert("m.onnx", "elsewhere/c.onnx", ops="custom")
    Path("w.bin").unlink()
    assert opgraft.load("elsewhere/c.onnx").run(X)["y"].tolist() == [[3] * 64]


def test_nodes_may_come_in_any_order():
    model = models.parse("(float[2] x) => (float[2] y) { y = Neg(a) a = Abs(x) }")
    graph.convert(model, "c.onnx", precision="fp16")
    for each in (model, "c.onnx"):
        assert opgraft.load(each).run({"x": [-1, 2]})["y"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, lost)", "no node computes 'lost'"),
        ("y = Add(x, a) a = Neg(y)", "cycle"),
        ("y = Neg(x) y = Abs(x)", "'y' is redeclared"),
    ],
)
def test_a_broken_graph_is_explained(cli, body, message):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) {{ {body} }}'
    )
    cli("convert", models.save(model), "-o", "c.onnx", "--fold").fails("graph is invalid", message)


def test_a_model_in_memory_is_left_as_it_was():
    model = models.parse('(float["?"] x) => (float["?"] y) { y = Add(x, w) }', w=np.ones(1, "f4"))
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "?"
    before = model.SerializeToString()
    assert opgraft.load(model).inputs[0].shape == (None,)
    graph.convert(model, "c.onnx", precision="fp16")
    assert model.SerializeToString() == before


def test_our_node_inside_someone_elses_function_is_found():
    model = models.parse("(float[2] x) => (float[2] y) { y = acme.Block(x) }")
    header = '<domain: "acme", opset_import: ["opgraft": 1]>'
    body = "Block (a) => (b) { b = opgraft.ThresholdedReluEx<value = 9.0>(a) }"
    model.functions.append(onnx.parser.parse_function(header + body))
    with opgraft.load(graph.add_standard_forms(model), device="cpu") as loaded:
        assert loaded.run({"x": [0, 2]})["y"].tolist() == [9, 2]
        assert len(loaded.implementations) == 1


def with_functions(body, *functions):
    model = models.parse(f"(float[2] x) => (float[2] y) {{ {body} }}")
    header = '<domain: "acme", opset_import: ["": 18, "acme": 1, "opgraft": 1]>'
    model.functions.extend(onnx.parser.parse_function(header + text) for text in functions)
    return graph.add_standard_forms(model)


def test_only_functions_around_our_nodes_are_inlined(cli):
    model = with_functions(
        "a = acme.Outer(x) y = acme.Plain(a)",
        "Inner (a) => (b) { b = opgraft.ThresholdedReluEx<value = 9.0>(a) }",
        "Outer (a) => (c) { b = acme.Inner(a) c = acme.Plain(b) }",
        "Plain (a) => (b) { b = Add(a, a) }",
    )
    assert opgraft.load(model).run({"x": [0, 2]})["y"].tolist() == [36, 8]
    facts = cli("inspect", models.save(model), "--json").json()
    assert (facts["local_functions"], facts["other_custom_operators"]) == (["acme::Plain"], [])


def save_with_data(folder, **options):
    Path(folder).mkdir()
    model = models.linear()
    options = {"location": "w.bin", **options}
    onnx.save(model, f"{folder}/m.onnx", save_as_external_data=True, **options)
    return Path(folder)


def in_a_cache():
    snapshot = save_with_data("snapshot")
    Path("blobs").mkdir()
    for blob, name in enumerate(["m.onnx", "w.bin"]):
        (snapshot / name).rename(f"blobs/{blob}")
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    return snapshot / "m.onnx"


def linked_alone():
    Path("latest.onnx").symlink_to(save_with_data("v1") / "m.onnx")
    return "latest.onnx"


def hard_linked():
    os.link(save_with_data("a") / "w.bin", "backup.bin")
    return "a/m.onnx"


def not_utf8():
    return save_with_data("a").rename(os.fsdecode(b"caf\xe9")) / "m.onnx"


def without_lengths():
    path = save_with_data("a") / "m.onnx"
    model = onnx.load(path, load_external_data=False)
    for weight in model.graph.initializer:
        del weight.external_data[2]
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    "place", [in_a_cache, linked_alone, hard_linked, not_utf8, without_lengths]
)
def test_external_data_is_found_as_people_keep_it(cli, place):
    path, expected = place(), opgraft.load(models.linear()).run(X)["y"]
    for command in (["verify"], ["inspect"], ["convert", "-o", "flat.onnx", "--ops", "standard"]):
        assert cli(*command, path).code == 0
    for model in (path, "flat.onnx"):
        cases.assert_same(opgraft.load(model).run(X)["y"], expected)


def test_data_outside_the_models_folder_is_not_taken_in(cli):
    folder = save_with_data("a")
    (folder / "w.bin").symlink_to((folder / "w.bin").rename("other.bin").absolute())
    cli("convert", "a/m.onnx", "-o", "c.onnx", "--ops", "standard").fails("outside the model's")


def test_more_data_files_than_may_be_open(cli):
    count, limit = 300, resource.getrlimit(resource.RLIMIT_NOFILE)
    body = " ".join(f"v{i + 1} = Add(v{i}, w{i})" for i in range(count))
    weights = {f"w{i}": np.ones(2, np.float32) for i in range(count)} | {"none": np.ones(0)}
    model = models.parse(f"(float[2] v0) => (float[2] v{count}) {{ {body} }}", **weights)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, "m.onnx", save_as_external_data=True, **options)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limit[1]))
    try:
        assert opgraft.load("m.onnx").run({"v0": [0, 1]})[f"v{count}"].tolist() == [300, 301]
        graph.convert("m.onnx", "flat.onnx", ops="standard")
        assert onnx.load("flat.onnx", load_external_data=False).graph.initializer[299].raw_data
        assert "301 files" in cli("inspect", "m.onnx").out
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)


def test_a_weight_in_a_function_may_be_external():
    model = with_functions("y = acme.Shift(x)", "Shift (a) => (b) { w = Constant() b = Add(a, w) }")
    weight = onnx.numpy_helper.from_array(np.array([3, 4], np.float32), "w")
    model.functions[0].node[0].attribute.append(onnx.helper.make_attribute("value", weight))
    options = {"location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, "m.onnx", save_as_external_data=True, **options)
    assert opgraft.load("m.onnx").run({"x": [0, 1]})["y"].tolist() == [3, 5]
    graph.convert("m.onnx", "flat.onnx", ops="standard")
    Path("w.bin").unlink()
    assert opgraft.load("flat.onnx").run({"x": [0, 1]})["y"].tolist() == [3, 5]
    with pytest.raises(opgraft.MissingFileError, match="w.bin"):
        opgraft.load("m.onnx")


def test_the_weights_of_an_old_file_do_not_become_inputs():
    text = "(float[2] x, float[2] w) => (float[2] y) { a = Mul(x, w) y = ThresholdedRelu(a) }"
    model = models.parse(text, w=np.float32([2, 3]))
    model.ir_version = 3
    graph.convert(model, "c.onnx", ops="custom")
    assert [value.name for value in onnx.load("c.onnx").graph.input] == ["x"]
