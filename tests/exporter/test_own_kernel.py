"""The example of docs/extending.md, with its C++ kernel, through every command."""

import importlib.util
import pickle
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import opgraft
from opgraft import ArgumentError, FileError, MismatchError, OpgraftError, OpgraftWarning
from tests.doubles.machine import plugin_library
from tests.helpers import models
from tests.helpers.processes import ROOT, python, run

EXAMPLE = runpy.run_path(str(ROOT / "export/snake.py"))
NEGATION = "(float[2] x) => (float[2] y) { y = Neg(x) }"
X = np.linspace(-2, 2, 48, dtype="float32").reshape(3, 16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the example's model and its library, and one whose kernel is off by 2%."""
    folder, source = tmp_path_factory.mktemp("snake"), (ROOT / "export/snake.cpp").read_text()
    for name, text in {
        "snake": source,
        "wrong": source.replace("/ alpha;", "/ alpha * 1.02f;"),
    }.items():
        flags = ["-std=c++17", "-shared", "-fPIC", "-I", opgraft.ort_include(), "-xc++", "-"]
        run("c++", *flags, "-o", folder / f"lib{name}.so", input=text)
    opgraft.export(**EXAMPLE["make"](), path=folder / "snake.onnx", plugins=folder / "libsnake.so")
    return folder


@pytest.fixture(autouse=True)
def example(folder, workdir):
    shutil.copytree(folder, workdir, dirs_exist_ok=True)
    np.save("x.npy", X)
    bare = onnx.load("snake.onnx")
    del bare.functions[:]
    onnx.save(bare, "bare.onnx")


def result(path, *plugins):
    with opgraft.load(path, plugins=plugins) as model:
        return model.run({"x": X})["output"], set(model.implementations.values())


def test_the_kernel_runs_only_when_its_library_is_named():
    expected = EXAMPLE["make"]()["module"](torch.from_numpy(X)).detach().numpy()
    for path, plugins, name in [
        ("snake.onnx", ["libsnake.so"], "kernel of libsnake.so"),
        ("bare.onnx", ["libsnake.so", opgraft.ort_library()], "kernel of libsnake.so"),
        ("snake.onnx", [], "standard form"),
    ]:
        actual, implementations = result(path, *plugins)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        assert implementations == {name}
    assert np.abs(result("snake.onnx", "libwrong.so")[0] - expected).max() > 1e-3
    with pytest.raises(OpgraftError, match=r"nothing implements node 'node_snake' \(com.acme::"):
        opgraft.load("bare.onnx")
    assert b"libsnake" not in Path("snake.onnx").read_bytes()


def test_a_copy_of_the_model_keeps_its_library():
    copy = pickle.loads(pickle.dumps(opgraft.load("bare.onnx", plugins="libsnake.so")))
    assert np.array_equal(copy.run({"x": X})["output"], result("bare.onnx", "libsnake.so")[0])


def test_verify_compares_the_kernel_with_the_standard_form(cli):
    good = cli("verify", "snake.onnx", "--plugin", "libsnake.so")
    assert good.code == 0 and "agrees with its standard form" in good.out
    assert (
        "agrees with its standard form;"
        in cli("verify", "snake.onnx").out.partition("not shown")[2]
    )
    report = opgraft.verify("snake.onnx", plugins=["libwrong.so"])
    assert not report.passed and "node_snake" in str(report.culprit)


def test_export_checks_the_kernel():
    with pytest.raises(MismatchError, match=r"kernel of com\.acme::Snake in libwrong\.so"):
        opgraft.export(
            **EXAMPLE["make"]() | {"dynamic_shapes": None, "standard_forms": None},
            path="m.onnx",
            plugins=["libwrong.so"],
        )


@pytest.mark.parametrize("name", ["snake.onnx", "bare.onnx"])
def test_the_other_commands(cli, name):
    def report(*arguments):
        return cli(*arguments, "--plugin", "libsnake.so", "--json").json()

    report("run", name, "--inputs", "x.npy", "-o", "y.npz")
    assert np.array_equal(np.load("y.npz")["output"], result(name, "libsnake.so")[0])
    assert "'Snake'" in str(report("bench", name, "--runs", 2, "--layers"))
    Path("samples").mkdir()
    for seed in range(12):
        np.save(f"samples/{seed}.npy", np.random.default_rng(seed).normal(size=X.shape).astype("f"))
    for precision in ("fp16", "int8"):
        report("convert", name, "-o", "c.onnx", "--precision", precision, "--inputs", "samples")
        assert result("c.onnx", "libsnake.so")[1] == {"kernel of libsnake.so"}
        assert report("verify", "c.onnx", "--inputs", "x.npy")["passed"]


def test_ops_standard_inlines_the_form():
    opgraft.convert("snake.onnx", "plain.onnx", ops="standard")
    model = onnx.load("plain.onnx")
    assert not model.functions and [opset.domain for opset in model.opset_import] == [""]


def test_triton_is_given_the_library(cli):
    pytest.importorskip("tritonclient")
    shutil.copy("libsnake.so", "lib;snake.so")
    report = cli("triton", "bare.onnx", "-o", "models", "--plugin", "lib;snake.so", "--json").json()
    assert (report["max_batch_size"], report["notes"]) == (8, [])
    assert '"/models/bare/lib_snake.so"' in Path("models/bare/config.pbtxt").read_text()
    assert Path("models/bare/lib_snake.so").read_bytes() == Path("libsnake.so").read_bytes()


def test_each_kind_of_library_goes_to_its_own_runtime(cli, machine):
    both = [plugin_library("Snake"), "libsnake.so"]
    assert result("snake.onnx", *both)[1] == {"kernel of libsnake.so"}
    with pytest.raises(ArgumentError, match="is not a library for ONNX Runtime"):
        opgraft.load("snake.onnx", plugins=both[:1])
    manifest = opgraft.build(models.save(models.parse(NEGATION)), "m.engine", plugins=both)
    assert manifest.plugin_libraries == ["libSnake.so"]
    with pytest.raises(ArgumentError, match="for ONNX Runtime, which an engine cannot use"):
        opgraft.load("m.engine", plugins=both[1:])
    opgraft.load("m.engine", plugins=both).close()
    if importlib.util.find_spec("tritonclient"):
        report = cli("triton", "m.engine", "-o", "models", "--plugin", both[0], "--json").json()
        assert report["command"].endswith("tensorrt,plugins=/models/m/libSnake.so")


def test_a_library_that_serves_no_node():
    with pytest.warns(OpgraftWarning, match="libsnake.so has no kernel for any node of m.onnx"):
        opgraft.load(models.relu(), plugins=["libsnake.so"])


def test_bad_libraries():
    Path("cut.so").write_bytes(Path("libsnake.so").read_bytes()[:20000])
    source = "void absent(void); void RegisterCustomOps(void) { absent(); }"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", "needy.so", input=source)
    for plugins, error, message in [
        (["absent.so"], FileError, "absent.so does not exist"),
        (["x.npy"], FileError, "x.npy is not a shared library"),
        (["cut.so"], FileError, "it is truncated"),
        (["needy.so"], FileError, "cannot load .*needy.so.*undefined symbol: absent"),
        (["libsnake.so", "libwrong.so"], ArgumentError, "operators in one domain"),
    ]:
        with pytest.raises(error, match=message):
            opgraft.load("snake.onnx", plugins=plugins)


@pytest.mark.stress
def test_the_manuals_page():
    pytest.importorskip("tensorrt_rtx")
    pytest.importorskip("tritonclient")
    page = (ROOT / "docs/extending.md").read_text()
    source, commands = (
        "".join(re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S))
        for language in ("python", "sh")
    )
    Path("export").symlink_to(ROOT / "export")
    python(source)
    run("bash", "-euc", commands)
