"""Values and declarations beyond plain tensors: in Python, in files and on the command line."""

import json
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import opgraft
from opgraft import ArgumentError
from tests.helpers import models, rigs
from tests.helpers.npz import flattened

rig = rigs.fixture(rigs.DOUBLES)

ONES = np.ones(2, np.float32)


def parse(text, **weights):
    model = models.parse(text, opset=21, **weights)
    model.ir_version = 10
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model


def identity(kind):
    return parse(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")


CLASSIFIER = parse("""(map(string, float) x) => (seq(map(string, float)) y) {
    row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
    y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(row)
}""")
GAIN = parse("(float[n] x, float[1] gain) => (float[n] y) { y = Mul(x, gain) }", gain=ONES[:1] * 2)


@pytest.mark.parametrize(
    ("model", "given", "expected", "shown"),
    [
        (identity("seq(float[n])"), [ONES, ONES[:1]], [ONES, ONES[:1]], "sequence of float32"),
        (identity("seq(float[n])"), [], [], "sequence of float32"),
        (identity("seq(int32[n])"), np.eye(2), list(np.eye(2, dtype=int)), "sequence of int32"),
        (identity("optional(float[2])"), None, None, "optional float32"),
        (identity("optional(seq(float[2]))"), [ONES], [ONES], "optional sequence of float32"),
        (identity("string[n]"), np.array(["é".encode(), b"c"]), ["é", "c"], "string"),
        (identity("string"), np.array("a b"), "a b", "string"),
        (CLASSIFIER, {"b": 3}, [{"no": 0, "yes": 3}], "sequence of map from string to float32"),
    ],
)
def test_a_value_passes_through_python_and_files(cli, model, given, expected, shown):
    np.testing.assert_equal(opgraft.load(model).run({"x": given})["y"], expected)
    np.savez("in.npz", **flattened({"x": given}))
    assert cli("run", models.save(model), "-i", "in.npz", "-o", "out.npz").code == 0
    np.testing.assert_equal(dict(np.load("out.npz")), flattened({"y": expected}))
    assert shown in cli("inspect", "m.onnx").out
    assert cli("bench", "m.onnx", "--runs", 1, "--seconds", 0).code == 0


def test_numpy_alone_writes_and_reads_the_files(cli):
    np.savez("in.npz", **{f"x[{i}]": np.full(i, i, np.float32) for i in reversed(range(12))})
    cli("run", models.save(identity("seq(float[n])")), "-i", "in.npz", "-o", "out.npz")
    assert np.load("out.npz")["y[10]"].tolist() == [10] * 10
    np.savez("in.npz", x=np.array([("a", 1.5)], [("key", "U1"), ("value", "f4")]))
    cli("run", models.save(CLASSIFIER), "-i", "in.npz", "-o", "out.npz")
    assert np.load("out.npz")["y"]["value"].tolist() == [[1.5, 0]]


def test_files_that_cannot_be_read_as_a_sequence(cli):
    command = "run", models.save(identity("seq(float[n])")), "-i", "in.npz", "-o", "out.npz"
    np.savez("in.npz", **{"x[0]": ONES, "x[2]": ONES})
    cli(*command).fails("with no gap")
    with zipfile.ZipFile("in.npz", "a") as archive:
        archive.comment = b"opgraft values 2"
    cli(*command).fails("upgrade opgraft")


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (identity("seq(float[2])"), 1.0, "sequence of float32; give a list"),
        (identity("seq(float[2])"), [ONES, ONES[:1]], r"'x\[1\]' must have shape \(2\)"),
        (identity("string[n]"), ["a", None], "must be text, got NoneType"),
        (identity("string[n]"), [b"\xe9"], "not UTF-8"),
        (parse("(int4[n] x) => (float[n] y) { y = Cast<to = 1>(x) }"), [8], "int4 cannot hold"),
        (identity("float8e4m3fn[n]"), [1e3], "float8_e4m3fn cannot hold"),
        (CLASSIFIER, ONES, "give a dict"),
        (CLASSIFIER, {1: 1.0}, "a key of x must be text"),
    ],
)
def test_a_wrong_value_is_named(model, given, message):
    with pytest.raises(ArgumentError, match=message):
        opgraft.load(model).run({"x": given})


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_types_that_numpy_lacks_keep_their_values(cli, name):
    dtype, x = np.dtype(getattr(ml_dtypes, name)), np.array([1, 2, 6], np.float32)
    kind, code = name.replace("_", ""), onnx.helper.np_dtype_to_tensor_dtype(dtype)
    narrowing = parse(f"(float[n] x) => ({kind}[n] y) {{ y = Cast<to = {code}>(x) }}")
    widening = parse(f"({kind}[n] x) => (float[n] y) {{ y = Cast<to = 1>(x) }}")
    narrow = opgraft.load(narrowing).run({"x": x})["y"]
    np.save("x.npy", x)
    cli("run", models.save(narrowing), "-i", "x.npy", "-o", "out.npz")
    assert narrow.dtype == dtype and np.load("out.npz")["y"].tolist() == [1, 2, 6]
    for given in (narrow, x):
        assert opgraft.load(widening).run({"x": given})["y"].tolist() == [1, 2, 6]


def test_an_input_with_a_default_may_be_given(cli):
    model = opgraft.load(GAIN)
    assert [[spec.name for spec in s] for s in (model.inputs, model.defaults)] == [["x"], ["gain"]]
    assert model.run({"x": ONES})["y"][0] == 2
    assert model.run({"x": ONES, "gain": [5]})["y"][0] == 5
    with pytest.raises(ArgumentError, match="did you mean 'gain'"):
        model.run({"x": ONES, "gian": [5]})
    Path("sample").mkdir()
    np.save("sample/x.npy", ONES)
    np.save("sample/gain.npy", [7])
    for words in (["-i", "sample"], ["-i", "sample/gain.npy", "-i", "sample/x.npy"]):
        assert cli("run", models.save(GAIN), *words, "-o", "out.npz").code == 0
        assert np.load("out.npz")["y"][0] == 7
    assert "input with a default" in cli("inspect", "m.onnx").out


def test_a_default_is_replaced_on_a_gpu_too(machine):
    machine.install_cuda_provider()
    with opgraft.load(GAIN, device="cuda") as model:
        assert model.run({"x": ONES, "gain": machine.upload(ONES[:1] * 5)})["y"][0] == 5
        assert model.run({"x": ONES})["y"][0] == 2


@pytest.mark.parametrize(
    ("operator", "shown"), [("Relu", "float32"), ("com.microsoft.Inverse", "unknown")]
)
def test_an_output_that_is_only_a_name(cli, operator, shown):
    model = parse(f"(float[1, 1] x) => (float[1, 1] y) {{ t = {operator}(x) y = Neg(t) }}")
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.output.add(name="t")
    assert cli("inspect", models.save(model), "--json").json()["outputs"][1]["dtype"] == shown
    with opgraft.load("m.onnx") as loaded:
        results = loaded.run({"x": [[2]]})
        assert loaded.outputs[1].dtype == np.float32
    np.testing.assert_array_equal(results["t"], -results["y"])


@pytest.mark.parametrize("name", ["?", "None", "-1", "*"])
def test_placeholder_dimensions_need_not_be_equal(rig, name):
    model = parse("(float[a, a] x) => (float[a, a] y) { y = Relu(x) }")
    for value in (*model.graph.input, *model.graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            dimension.dim_param = name
    with rig.load(model, {"x": (2, 3)}) as loaded:
        assert loaded.run({"x": np.ones((2, 3), np.float32)})["y"].shape == (2, 3)


def limited():
    model = models.parse("(float[b, t] x) => (float[b, t] y) { y = Neg(x) }")
    rules = [">=", "b", 3], ["!=", ["%", "t", 8], 0]
    return models.with_limits(model, {"b": [["x", 0]], "t": [["x", 1]]}, rules)


def check_limits(loaded):
    assert loaded.run({"x": np.ones((3, 9), np.float32)})["y"].shape == (3, 9)
    for _ in range(2):
        with pytest.raises(ArgumentError, match="t is 16 .* only for t % 8 != 0"):
            loaded.run({"x": np.ones((3, 16), np.float32)})


def test_size_limits_are_enforced_shown_and_respected(cli):
    check_limits(opgraft.load(models.save(limited())))
    assert "limits: b >= 3, t % 8 != 0" in cli("inspect", "m.onnx").out
    for words in ([], ["--shape", "x=1x8:4x16:4x32"]):
        assert cli("verify", "m.onnx", *words).code == 0
        assert cli("bench", "m.onnx", "--runs", 1, "--seconds", 0, *words).code == 0
    cli("bench", "m.onnx", "--shape", "x=1x9").fails("b is 1", "b >= 3")


def test_size_limits_hold_on_a_gpu(rig, cli):
    path = rig.prepare(models.save(limited()), {"x": ((3, 1), (3, 9), (4, 31))})
    with opgraft.load(path) as loaded:
        check_limits(loaded)
    assert json.loads(cli("inspect", path, "--json").out)["limits"] == ["b >= 3", "t % 8 != 0"]


@pytest.mark.parametrize("name", [b"xxxx", b"yyyy", b"dddd", b"tttt", b"neg0"])
def test_names_that_are_not_utf8(cli, name):
    text = "(float[dddd] xxxx) => (float[dddd] yyyy) { tttt = Neg(xxxx) yyyy = Abs(tttt) }"
    Path("m.onnx").write_bytes(parse(text).SerializeToString().replace(name, b"caf\xe9"))
    np.save("x.npy", -ONES)
    assert cli("run", "m.onnx", "-i", "x.npy", "-o", "out.npz").code == 0
    assert [array.tolist() for array in np.load("out.npz").values()] == [[1, 1]]
    for words in (["inspect"], ["verify"], ["bench", "--seconds", 0]):
        assert cli(*words, "m.onnx").code == 0


def test_inputs_like_the_last_ones_are_still_checked_when_they_differ():
    model, x = opgraft.load(identity("float[2]")), np.arange(4, dtype=np.float32)
    for given in (x[:2], x[2:], x[::2], x[:2].astype(">f4"), x[:2].astype(int), x[:2]):
        assert model.run({"x": given})["y"].tolist() == given.tolist()
    with pytest.raises(ArgumentError, match="must have shape"):
        model.run({"x": x[:3]})
