"""Pickles that release 0.1 wrote still open, and new ones name only public paths."""

import gzip
import os
import pickle
import pickletools
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from tests.helpers import models
from tests.helpers.processes import python

RELEASE = Path(__file__).parent / "release_0.1"
X = {"x": np.linspace(-2, 2, 16, dtype=np.float32).reshape(2, 8)}
Y = np.load(RELEASE / "results.npz")["y"]


def stored(name):
    path = RELEASE / name
    return path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())


def our_names(data):
    """List what a pickle of protocol 3 or less imports from opgraft."""
    named = {text for code, text, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    return {name for name in named if name.startswith("opgraft")}


def test_a_model_opens_in_a_process_that_has_not_imported_opgraft():
    script = """
        import pickle, sys, numpy as np
        model = pickle.load(open(sys.argv[1], "rb"))
        np.save("y.npy", model.run({"x": np.load("x.npy")})["y"])
        import opgraft
        assert isinstance(model, opgraft.Model) and "torch" not in sys.modules
    """
    np.save("x.npy", X["x"])
    python(script, RELEASE / "model.pickle")
    np.testing.assert_allclose(np.load("y.npy"), Y, atol=1e-6)


def test_a_detector_keeps_its_record_and_its_limits():
    model, expected = (
        pickle.loads(stored("detector.pickle")),
        dict(np.load(RELEASE / "detector.npz")),
    )
    assert (model.detections.masks, model.detections.mask_size) == ("masks", 8)
    assert model.limits.describe() == ["batch >= 1", "height >= 1", "width >= 1"]
    assert model.inputs[0].shape == ("batch", 3, "height", "width")
    for copy in (model, pickle.loads(pickle.dumps(model))):
        for name, array in copy.run({"images": expected["images"]}).items():
            np.testing.assert_allclose(array, expected[name], atol=1e-4)


def test_a_model_with_winograd_convolutions():
    model = pickle.loads(stored("winograd.pickle"))
    weights = (np.arange(64 * 64 * 9) % 7 - 3).reshape(64, 64, 3, 3) / 64
    x = np.random.default_rng(0).normal(size=(1, 64, 6, 7)).astype(np.float32)
    padded = np.pad(x[0], ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("chwij,ocij->ohw", windows, weights).clip(0)
    np.testing.assert_allclose(model.run({"x": x})["y"][0], expected, atol=1e-4)
    assert model.implementations == {"conv0": "Winograd convolution"}


def test_a_closed_model_stays_closed():
    with pytest.raises(opgraft.OpgraftError, match="closed"):
        pickle.loads(stored("closed.pickle")).run(X)


def test_an_engine(machine, workdir):
    # The pickle is text. Its path was changed to /stored/by/release/m.engine.
    data = stored("engine.pickle").replace(b"V/\n", f"V{workdir}\n".encode())
    (folder := Path("stored/by/release")).mkdir(parents=True)
    for suffix in ("engine", "engine.json"):
        shutil.copy(RELEASE / f"imaginary.{suffix}", folder / f"m.{suffix}")
    with pytest.raises(opgraft.FileError, match="m.engine has changed"):
        pickle.loads(data)
    os.utime(folder / "m.engine", ns=(int(re.search(rb"L(\d+)L", data)[1]),) * 2)
    with pickle.loads(data) as model:
        np.testing.assert_allclose(model.run(X)["y"], Y, atol=1e-6)
        assert machine.card.counts["captures"] == 1
        assert our_names(pickle.dumps(model, 2)) == {"opgraft load"}


def test_a_new_pickle_holds_what_load_needs_and_a_version():
    onnx.save(models.linear(), "m.onnx", save_as_external_data=True, location="w.bin")
    with opgraft.load("m.onnx", threads=1) as model:
        data = pickle.dumps(model, 2)
    assert our_names(data) == {"opgraft load"} and b"pathlib" not in data and b"numpy" not in data
    assert pickle.loads(data).implementations == model.implementations
    newer = re.sub(rb"(pickle_versionq.K)\x02", b"\\1\x03", data, flags=re.DOTALL)
    with pytest.raises(opgraft.FileError, match="newer release.*upgrade opgraft"):
        pickle.loads(newer)


def test_pytorch_modules():
    pytest.importorskip("torchvision")
    Path("detector.pt").write_bytes(stored("detector.pt"))
    # Before release 0.1, the two small modules and their options had these paths.
    with zipfile.ZipFile(RELEASE / "modules.pt") as old, zipfile.ZipFile("older.pt", "w") as older:
        for name in old.namelist():
            data = re.sub(rb"operators\.\w+\.torch", b"torch.modules", old.read(name))
            older.writestr(name, data.replace(b"operators.mask_target.options", b"ops.options"))
    script = """
        import sys, numpy as np, torch

        detector = torch.load("detector.pt", weights_only=False)  # before any import of opgraft
        expected = np.load(sys.argv[1] + "/detector.npz")
        import opgraft.torch as ours
        found = detector(torch.from_numpy(expected["images"]))
        assert type(detector) is ours.Detector and detector.class_names[1] == "a"
        np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=1e-3)
        np.testing.assert_array_equal(found["masks"], expected["masks"] >= 0.5)

        options = dict(num_classes=3, mask_size=(4, 5), sample_ratio=3, aligned=True, clip=True)
        same = ours.MaskTarget(**options, binarize=0.4, first_class=2, check=True)
        index = torch.tensor([[0]])
        given = torch.tensor([[[1.0, 2, 9, 7]]]), torch.rand(1, 1, 9, 9), index, index + 2
        for path in (sys.argv[1] + "/modules.pt", "older.pt"):
            modules = torch.load(path, weights_only=False)
            assert modules["relu"](torch.tensor([0.25, 0.5])).tolist() == [-2, 0.5]
            assert repr(modules["targets"]) == repr(same) and modules["targets"].check
            torch.testing.assert_close(modules["targets"](*given), same(*given))

        torch.save(modules, "modules.pt")
        with torch.serialization.safe_globals([ours.MaskTarget, ours.ThresholdedRelu]):
            assert repr(torch.load("modules.pt")) == repr(modules)
        torch.save([detector, modules], "new.pt")
    """
    python(script, RELEASE)
    assert our_names(zipfile.ZipFile("new.pt").read("new/data.pkl")) == {
        f"opgraft.torch {name}" for name in ("Detector", "MaskTarget", "ThresholdedRelu")
    }
