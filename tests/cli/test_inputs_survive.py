"""No command replaces or deletes an input, or a file that an input refers to."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import opgraft
from opgraft import graph
from opgraft.engine.plan import read_plan
from opgraft.onnx_model.io import storage
from opgraft.onnx_model.io.storage import load_model
from opgraft.onnx_model.metadata import versioned
from opgraft.support import files
from tests.helpers import cases, models

X = {"x": np.ones((2, 64), np.float32)}
BUILD = "build m.onnx --shape x=2x64 --backend rtx"
FACTORY = """
import torch
def make():
    open("notes.onnx").read()
    return torch.nn.ReLU(), torch.ones(2)
"""
# A command, the file that it writes if `{}` does not say, and the files that it must spare.
WRITERS = {
    "run": ("run m.onnx -i in.npz -o {}", "out.npz", ["m.onnx", "w.bin", "in.npz"]),
    "run many": ("run m.onnx -i many -o out", "out/b.npz", ["w.bin", "many/a.npz"]),
    "convert": ("convert m.onnx --ops standard -o {}", "out.onnx", ["w.bin"]),
    "build": (BUILD + " -o {}", "out.engine", ["m.onnx", "w.bin"]),
    "manifest": (BUILD + " -o out.engine", "out.engine.json", ["m.onnx", "w.bin"]),
    "timing cache": (BUILD + " -o e --timing-cache {}", "cache", ["m.onnx", "w.bin"]),
    "bench": ("bench m.onnx -i in.npz --runs 1 --plot out.png", "out.png", ["w.bin", "in.npz"]),
    "verify": ("verify m.onnx -i in.npz --plot out.png", "out.png", ["w.bin", "in.npz"]),
    "triton": ("triton m.onnx -o out", "out/m/1/model.onnx", ["w.bin"]),
    "demo": ("demo -i masks.npz -o out", "out/targets.png", ["masks.npz"]),
    "export": ("export factory.py:make -o {}", "out.onnx", ["factory.py", "notes.onnx"]),
}
NEEDS = {"build": "tensorrt_rtx", "triton": "tritonclient", "export": "torch"}


def contents():
    return {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and p.suffix != ".pyc"}


def results(path):
    with opgraft.load(path, device="cpu") as model:
        return model.run(X)["y"]


@pytest.fixture
def given():
    onnx.save(models.linear(), "m.onnx", save_as_external_data=True, location="w.bin")
    Path("many").mkdir()
    for name in ("in", "many/a", "many/b"):
        np.savez(name, **X)
    np.savez("masks.npz", **cases.make_inputs())
    Path("factory.py").write_text(FACTORY)
    Path("notes.onnx").write_text("read by the factory")
    Path("here").symlink_to(".")


def prepared(writer):
    command, output, victims = WRITERS[writer]
    pytest.importorskip(NEEDS.get(command.split()[0], "opgraft"))
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    return command, Path(output), victims


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("writer", WRITERS)
def test_an_output_that_is_a_link_to_an_input(cli, given, writer, link):
    command, output, victims = prepared(writer)
    for victim in victims:
        link(output, Path(victim).absolute())
        before = contents()
        cli(*command.format(output).split()).fails("would be lost")
        assert contents() == before
        output.unlink()


@pytest.mark.parametrize("writer", [name for name in WRITERS if "{}" in WRITERS[name][0]])
def test_an_output_that_is_an_input_by_any_spelling(cli, given, writer):
    command, _, victims = prepared(writer)
    before = contents()
    for victim in victims:
        for folder in ("", "here/", "many/../", "absent/../", f"{Path.cwd()}/"):
            cli(*command.format(folder + victim).split()).fails("would be lost")
    assert contents() == before


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_protected_output(cli, given, writer):
    command, output, _ = prepared(writer)
    output.write_text("precious")
    output.chmod(0o444)
    before = contents()
    cli(*command.format(output).split()).fails("write-protected")
    assert contents() == before


def test_an_export_replaces_only_a_model_that_opgraft_wrote(cli):
    pytest.importorskip("torch")
    Path("factory.py").write_text(FACTORY.replace(".read()", ".close()"))
    before = Path(models.relu("notes.onnx")).read_bytes()
    cli("export", "factory.py:make", "-o", "notes.onnx").fails("would be lost", "delete it first")
    assert Path("notes.onnx").read_bytes() == before
    Path("out.onnx").touch()
    for _ in ("an empty file", "its own export"):
        assert cli("export", "factory.py:make", "-o", "out.onnx", "--no-verify").code == 0


def test_the_functions_keep_the_rule_without_the_command_line(given):
    with pytest.raises(opgraft.OpgraftError, match="would be lost"):
        graph.convert("m.onnx", "w.bin", ops="standard")
    with pytest.raises(opgraft.OpgraftError, match="would be lost"):
        opgraft.build("m.onnx", "w.bin")
    # A job that has ended protects nothing.
    files.write_bytes("w.bin", b"mine")
    assert Path("w.bin").read_bytes() == b"mine"


def test_an_engine_refers_to_its_manifest_and_its_source(cli, given, machine):
    opgraft.build("m.onnx", "m.engine", shapes={"x": ((2, 64),) * 3})
    for victim in ("m.engine.json", "m.onnx", "w.bin"):
        cli("run", "m.engine", "-i", "in.npz", "-o", victim).fails("would be lost")
    flags = "--shape", "x=2x64", "--timing-cache", "e.json"
    cli("build", "m.onnx", "-o", "e", *flags).fails("the same file")


def test_a_converted_model_refers_to_its_original(cli, given):
    graph.convert("m.onnx", "half.onnx", precision="fp16")
    for victim in ("m.onnx", "w.bin"):
        cli("run", "half.onnx", "-i", "in.npz", "-o", victim).fails("would be lost")


@pytest.mark.parametrize("output", ["m.onnx", "here/m.onnx", "many/soft.onnx", "many/hard.onnx"])
def test_converting_in_place_keeps_the_original(cli, given, output):
    Path("many/soft.onnx").symlink_to("../m.onnx")
    Path("many/hard.onnx").hardlink_to("m.onnx")
    Path("m.original.onnx").write_text("someone else's")
    Path("m.onnx").chmod(0o600)
    original, expected = Path("m.onnx").read_bytes(), results("m.onnx")
    said = cli("convert", "m.onnx", "-o", output, "--precision", "fp16")
    assert said.code == 0 and "m.original-2.onnx" in said.out + said.err
    assert Path("m.original-2.onnx").read_bytes() == original != Path(output).read_bytes()
    assert Path("m.original-2.onnx").stat().st_mode & 0o777 == 0o600
    assert Path("m.original.onnx").read_text() == "someone else's"
    cases.assert_same(results("m.original-2.onnx"), expected)
    origin = versioned.read_origin(ir.load(output), output)
    assert origin.find(Path(output)).samefile("m.original-2.onnx")
    if output.startswith("many"):
        assert Path("m.onnx").read_bytes() == original


def test_of_two_conversions_in_place_the_second_cannot_replace_the_kept_original(given):
    original = Path("m.onnx").read_bytes()
    first, second = (storage.place_for_original("m.onnx", "m.onnx") for _ in "ab")
    storage.save_model(load_model(models.linear(8)), "m.onnx", keep_original_as=first)
    with pytest.raises(opgraft.OpgraftError, match="another command"):
        storage.save_model(load_model(models.linear(4)), "m.onnx", keep_original_as=second)
    assert first.read_bytes() == original


@pytest.fixture
def weights(monkeypatch):
    """The data file of big/m.onnx, which counts as a large model."""
    monkeypatch.setattr(storage, "EXTERNAL_FROM_BYTES", 1000)
    storage.save_model(load_model(models.linear()), "big/m.onnx")
    Path("big/below").mkdir()
    return next(Path("big").glob("*.data"))


def from_above(data):
    model = onnx.load("big/m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(data)
    Path("above.onnx").write_bytes(model.SerializeToString())


OTHER_USERS = {
    "copy": lambda data: shutil.copy("big/m.onnx", "big/backup.old"),
    "copy below": lambda data: shutil.copy("big/m.onnx", "big/below"),
    "hard link": lambda data: os.link("big/m.onnx", "elsewhere"),
    "link to the data": lambda data: Path("big/below/w").symlink_to(data.absolute()),
    "model above": from_above,
    "write-protected": lambda data: data.chmod(0o444),
    "nobody": lambda data: None,
}


@pytest.mark.parametrize("user", OTHER_USERS)
def test_old_weights_always_stay_and_are_named(weights, user):
    OTHER_USERS[user](weights)
    with pytest.warns(opgraft.OpgraftWarning, match=f"{weights.name} holds .* It was kept"):
        storage.save_model(load_model(models.linear(32)), "big/m.onnx")
    assert weights.exists()


def test_a_large_model_converted_in_place_keeps_both_sets_of_weights(weights):
    expected = results("big/m.onnx")
    graph.convert("big/m.onnx", "big/m.onnx", ops="standard")
    cases.assert_same(results("big/m.original.onnx"), expected)
    np.testing.assert_allclose(results("big/m.onnx"), expected, atol=1e-5)


def interrupt_after_the_first_rename(monkeypatch, name):
    rename = files.PendingFile.rename

    def interrupted(pending):
        rename(pending)
        if pending.path.name == name:
            monkeypatch.setattr(files.PendingFile, "rename", rename)
            raise KeyboardInterrupt

    monkeypatch.setattr(files.PendingFile, "rename", interrupted)


def test_ctrl_c_does_not_part_files_that_belong_together(monkeypatch, weights):
    interrupt_after_the_first_rename(monkeypatch, "a")
    with pytest.raises(KeyboardInterrupt):
        files.write_together({Path("a"): b"1", Path("b"): b"2"})
    assert Path("b").read_bytes() == b"2"
    interrupt_after_the_first_rename(monkeypatch, "m.onnx")
    with pytest.raises(KeyboardInterrupt):
        storage.save_model(load_model(models.linear()), "big/m.onnx")
    assert results("big/m.onnx").shape == (2, 64)


def test_a_failed_write_leaves_no_empty_folder():
    with pytest.raises(opgraft.OpgraftError):
        files.write_together({Path("r/2/a"): b"1", Path("r/2/b"): Path("absent")})
    assert not list(Path().iterdir())


def test_a_second_writer_and_a_reader_wait_for_a_plan_to_join_its_manifest(monkeypatch):
    pytest.importorskip("tensorrt_rtx")

    def build(threshold):
        model = graph.thresholded_relu_model(rank=2, threshold=threshold)
        return opgraft.build(model, "m.engine", shapes=models.RELU_SHAPES, backend="rtx")

    build(1.0)
    rename, wait_for_lock = files.PendingFile.rename, files._wait_for_lock
    waiting, others = threading.Semaphore(0), []

    def announced(*arguments):
        if threading.current_thread() is not threading.main_thread():
            waiting.release()
        wait_for_lock(*arguments)

    def let_others_in(pending):
        monkeypatch.setattr(files.PendingFile, "rename", rename)
        rename(pending)
        for job in ((read_plan, "m.engine"), (build, 3.0)):
            others.append(pool.submit(*job))
            assert waiting.acquire(timeout=60)

    monkeypatch.setattr(files, "_wait_for_lock", announced)
    monkeypatch.setattr(files.PendingFile, "rename", let_others_in)
    with ThreadPoolExecutor(2) as pool:
        second = build(2.0)
    read, third = (job.result() for job in others)
    assert read.manifest in (second, third) and read_plan("m.engine").manifest == third


def test_a_lock_that_is_never_given_up_ends_in_an_error(monkeypatch):
    monkeypatch.setattr(files, "LOCK_TIMEOUT_SECONDS", 0.05)
    with files.locked(Path()), ThreadPoolExecutor(1) as pool:
        other = pool.submit(files.write_together, {Path("a"): b"1", Path("b"): b"2"})
        assert "locked" in str(other.exception())
    assert not list(Path().iterdir())
