"""A trained detector passes `verify` while it is sound, and fails once damage costs it AP."""

import runpy

import onnx
import pytest

import opgraft
from tests.helpers import damage, work
from tests.helpers.processes import ROOT

pytestmark = [pytest.mark.stress, pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")]

PRECISIONS = "fp32", "fp16", "int8"
SEEDS_PER_DAMAGE, MAX_DROP = 3, 0.01


@pytest.fixture(scope="module")
def folder(shapes_checkpoint, tmp_path_factory):
    """The model in each precision, and annotated images that none of them has seen."""
    shapes = runpy.run_path(str(ROOT / "export/shapes.py"))
    folder = tmp_path_factory.mktemp("damage")
    shapes["write_dataset"](folder / "unseen", 200).rename(folder / "unseen.json")
    shapes["write_dataset"](folder / "calibration", 48, seed=5).unlink()
    opgraft.export(*shapes["make"](shapes_checkpoint), source := folder / "fp32.onnx")
    images = sorted((folder / "calibration").iterdir())
    opgraft.convert(source, folder / "fp16.onnx", precision="fp16", inputs=images[:4])
    opgraft.convert(source, folder / "int8.onnx", precision="int8", inputs=images)
    return folder


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_sound_file_passes_on_unseen_images(folder, precision):
    report = opgraft.verify(folder / f"{precision}.onnx", folder / "unseen", device="cpu")
    assert report.passed and len(report.cases) > 200


@pytest.mark.parametrize("precision", PRECISIONS)
def test_damage_that_costs_ap_fails(folder, precision):
    def evaluated(model):
        return opgraft.evaluate(model, folder / "unseen.json", folder / "unseen")

    def passes(images):
        return opgraft.verify("damaged.onnx", images, onnx_path=source, device="cpu").passed

    source, images = folder / "fp32.onnx", sorted((folder / "unseen").iterdir())
    model, drops = onnx.load(path := folder / f"{precision}.onnx"), {}
    sound, seeds = evaluated(path), 1000 * PRECISIONS.index(precision)
    for seed, kind in enumerate(damage.DAMAGES * SEEDS_PER_DAMAGE, seeds):
        onnx.save(damage.damaged(model, kind, seed), "damaged.onnx")
        # Most fail on one image, which saves time. Only a pass needs its cost measured.
        if passes(images[:1]) and passes(images[:16]):
            drops[kind.__name__, seed] = sound.drop_to(evaluated("damaged.onnx"))
    print(precision, sound.box_ap, sound.mask_ap, "passed:", drops)
    assert max(drops.values(), default=0) <= MAX_DROP


def test_trained_detr_in_fp16_passes_on_every_sample_photograph():
    work.require_download("facebook/detr-resnet-50")
    photographs = sorted((ROOT / "python/opgraft/detection/samples").glob("*.jpg"))
    opgraft.export("hf:facebook/detr-resnet-50", None, "detr.onnx", verify=False)
    opgraft.convert("detr.onnx", "half.onnx", precision="fp16", inputs=photographs[:1])
    report = opgraft.verify("half.onnx", photographs, device="cpu")
    assert report.passed and len(report.cases) >= len(photographs) >= 4
