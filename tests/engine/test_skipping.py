"""`build` skips its work only when the engine is the one that it would make."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from tests.doubles.machine import plugin_library
from tests.helpers import models

SHAPES = "x=1x64:2x64:4x64"


@pytest.fixture
def builds(machine):
    """Build once. The returned function builds again, and says whether TensorRT was called."""
    onnx.save(models.linear(), "m.onnx", save_as_external_data=True, location="w.bin")
    shutil.copy(plugin_library("Twirl"), "libTwirl.so")

    def build(path="m.onnx", **options):
        machine.card.built = None
        usual = {"shapes": SHAPES, "plugins": ["libTwirl.so"], "workspace": "1G"}
        assert opgraft.build(path, "e", **usual | options).encode() == Path("e.json").read_bytes()
        return machine.card.built is not None

    assert build()
    return build


def append(path):
    with Path(path).open("ab") as file:
        file.write(b"\0")


def flip_last_byte(path):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def manifest():
    return json.loads(Path("e.json").read_text())


def edit_manifest(change):
    document = manifest()
    change(document)
    Path("e.json").write_text(json.dumps(document))


def test_the_same_request_in_other_words_is_skipped(builds):
    stamps = [Path(name).stat().st_mtime_ns for name in ("e", "e.json")]
    Path("m.onnx").touch()
    assert not builds()
    assert not builds(workspace=np.int64(1 << 30), shapes={"x": ((1, 64), (2, 64), (4.0, 64))})
    assert stamps == [Path(name).stat().st_mtime_ns for name in ("e", "e.json")]
    assert builds(force=True)


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": "x=1x64:3x64:4x64"},
        {"shapes": f"{SHAPES},x=9x64"},
        {"workspace": "2G"},
        {"optimization_level": 0},
        {"tf32": False},
        {"hardware_compatible": True},
        {"version_compatible": True},
        {"allow_standard": True},
        {"layer_details": True},
        {"plugins": []},
        {"timing_cache": "times"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_any_other_option_builds(builds, options):
    assert [builds(**options), builds(**options), builds()] == [True, False, True]


CHANGES = {
    "weights": lambda _: flip_last_byte("w.bin"),
    "model": lambda _: models.save(models.linear()),
    "plugin": lambda _: append("libTwirl.so"),
    "tensorrt": lambda machine: machine.restart(tensorrt_version="10.16.1.12"),
    "gpu": lambda machine: machine.restart(capability="9.0"),
    "damaged plan": lambda _: flip_last_byte("e"),
    "empty plan": lambda _: Path("e").write_bytes(b""),
    "no plan": lambda _: Path("e").unlink(),
    "no manifest": lambda _: Path("e.json").unlink(),
    "damaged manifest": lambda _: Path("e.json").write_text("{"),
    "older manifest": lambda _: edit_manifest(lambda m: m.pop("recipe")),
    "opgraft": lambda _: edit_manifest(lambda m: m["versions"].update(opgraft="0.0.1")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_file_or_version_builds(builds, machine, change):
    CHANGES[change](machine)
    assert [builds(), builds()] == [True, False]


def test_our_own_library_counts_too(builds, machine):
    append(shutil.copy(plugin_library("opgraft"), "libopgraft.so"))
    machine.plugins = "libopgraft.so"
    assert builds()


def test_a_lost_timing_cache_is_written_again(builds):
    builds(timing_cache="times")
    Path("times").unlink()
    assert builds(timing_cache="times") and Path("times").exists()


def test_a_moved_model_is_not_built_but_is_found(builds):
    Path("m.onnx").rename("moved.onnx")
    assert not builds("moved.onnx") and manifest()["source"]["path"] == "moved.onnx"


def test_the_command_says_so_on_the_real_builder(cli):
    pytest.importorskip("tensorrt_rtx")
    path = models.relu(threshold=-np.inf)
    words = "build", path, "-o", "e", "--backend=rtx", *models.RELU_FLAGS
    assert "wrote e" in cli(*words).out
    said = cli(*words).out
    assert "up to date" in said and "--force" in said and "wrote" not in said
    assert cli(*words, "--json").json()["skipped"]
    assert not cli(*words, "--force", "--json").json()["skipped"]
    assert "Infinity" not in Path("e.json").read_text(), "which is not JSON"
    skipped = opgraft.build(path, "e", shapes=models.RELU_SHAPES, backend="rtx")
    assert skipped.nodes[0].options["threshold"] == -np.inf


@pytest.mark.parametrize("size", ["2048", "2 GG", "0G", -1, 1.5])
def test_a_workspace_that_cannot_be_read(size):
    with pytest.raises(opgraft.ArgumentError, match="workspace"):
        opgraft.build(models.linear(), "e", workspace=size)
