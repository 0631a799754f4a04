"""The other files that release 0.1 wrote: a detector, an INT8 model, and the results of `run`."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

import opgraft

RELEASE = Path(__file__).parent / "release_0.1"


@pytest.fixture
def detector():
    path = Path("detector.onnx")
    path.write_bytes(gzip.decompress((RELEASE / "detector.onnx.gz").read_bytes()))
    return path


@pytest.fixture
def linear():
    for name in ("linear.onnx", "int8.onnx", "results.npz"):
        shutil.copy(RELEASE / name, name)
    np.save("x.npy", np.linspace(-2, 2, 16, dtype=np.float32).reshape(2, 8))


def test_a_detector_gives_the_same_results(detector):
    expected = dict(np.load(RELEASE / "detector.npz"))
    with opgraft.load(detector, device="cpu") as model:
        found = model.run({"images": expected.pop("images")})
    assert found.keys() == expected.keys() and found["counts"] == 1
    for name, array in found.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-4)
    assert (model.detections.mask_kind, model.detections.score_threshold) == ("soft", 0.3)
    assert model.limits.describe() == ["batch >= 1", "height >= 1", "width >= 1"]


def test_a_detector_is_verified_on_the_image_that_it_holds(detector):
    report = opgraft.verify(detector, device="cpu")
    assert report.passed and tuple(report.cases[0].shapes["images"]) == (1, 3, 40, 56)


def test_a_detector_with_soft_masks_builds_for_any_photograph(detector):
    pytest.importorskip("tensorrt_rtx")
    # That release computed the resized size in a way that TensorRT moves to the GPU.
    with pytest.warns(opgraft.OpgraftWarning, match="shape is computed on the GPU") as warned:
        manifest = opgraft.build(detector, "m.engine", backend="rtx")
    assert manifest.shape_profiles() == [
        {"images": ((1, 3, 1, 1), (1, 3, 40, 56), (1, 3, 4096, 4096))}
    ]
    assert len(warned) == 1 and manifest.detections.mask_kind == "soft"


def test_an_int8_model_finds_its_original(linear, cli):
    report = cli("verify", "int8.onnx", "-i", "x.npy", "--json").json()
    assert report["passed"] and "linear.onnx" in report["reference"]


def test_saved_results_are_compared(linear, cli):
    command = "verify", "linear.onnx", "-i", "x.npy", "--expect"
    assert cli(*command, "results.npz").code == 0
    np.savez("other.npz", y=np.load("results.npz")["y"] + 0.5)
    assert cli(*command, "other.npz").code == 1
