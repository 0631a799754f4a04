import os
import pickle
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import graph
from opgraft.onnx_model.io import saving
from opgraft.onnx_model.io.loading import read_model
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


def test_large_weights_are_replaced_only_with_their_model(monkeypatch):
    def refuse(source):
        raise opgraft.OpgraftError("no")

    monkeypatch.setattr(saving, "EXTERNAL_FROM_BYTES", 1000)
    for size in (32, 64):
        saving.save_model(models.linear(size), "m.onnx")
    with pytest.raises(opgraft.OpgraftError):
        saving.save_model(models.linear(32), "m.onnx", refuse)
    assert sorted(path.suffix for path in Path().iterdir()) == [".data", ".data", ".onnx"]
    cases.assert_same(opgraft.load("m.onnx").run(X)["y"], opgraft.load(models.linear()).run(X)["y"])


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
    kept = read_model(model).model
    assert [node.op_type for node in kept.graph.node] == ["ThresholdedReluEx", "Plain", "Plain"]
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
        assert read_model("m.onnx").with_weights().graph.initializer[299].raw_data
        assert "301 files" in cli("inspect", "m.onnx").out
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)


def test_a_weight_in_a_function_may_be_external():
    model = with_functions("y = acme.Shift(x)", "Shift (a) => (b) { w = Constant() b = Add(a, w) }")
    weight = onnx.numpy_helper.from_array(np.array([3, 4], np.float32), "w")
    model.functions[0].node[0].attribute.append(onnx.helper.make_attribute("value", weight))
    options = {"location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, "m.onnx", save_as_external_data=True, **options)
    source = read_model("m.onnx")
    assert source.data_files() == [Path("w.bin")]
    for model in ("m.onnx", source.with_weights()):
        assert opgraft.load(model).run({"x": [0, 1]})["y"].tolist() == [3, 5]
