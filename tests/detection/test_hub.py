"""`hf:FOLDER`, held to transformers' own pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import opgraft
import opgraft.torch

transformers = pytest.importorskip("transformers")

from tests.helpers.detectors import layers_of_engine  # noqa: E402
from tests.helpers.transformers_models import (  # noqa: E402
    NAMES,
    RELATIVES,
    assert_same_detections,
    photograph,
    pipeline_results,
    save_tiny,
)

# Shrunk by much and by little, enlarged, and limited by the longer side in either direction.
SIZES = (1500, 2000), (130, 101), (40, 55), (200, 700), (611, 187)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("detr"))


@pytest.fixture(scope="module")
def exported(folder):
    result = opgraft.export(f"hf:{folder}", None, folder / "detr.onnx")
    assert not result.warnings
    return result.path


def assert_equals_the_pipeline(path, folder, sizes=SIZES):
    photographs = [photograph("coffee", *size) for size in sizes]
    predictions = opgraft.predict(path, photographs, min_score=0)
    for found, expected in zip(predictions, pipeline_results(folder, photographs), strict=True):
        assert_same_detections(vars(found), expected, found.size)
        assert list(found.names) == [NAMES[label] for label in found.labels]


@pytest.mark.stress
def test_the_file_gives_the_pipelines_results_at_any_size(exported, folder):
    assert_equals_the_pipeline(exported, folder)


@pytest.mark.stress
def test_the_images_of_a_batch_do_not_touch_each_other(exported):
    frames = np.stack([photograph(name, 120, 170) for name in ("coffee", "cat", "astronaut")])
    with opgraft.load(exported) as model:
        together = model.run({"images": frames})
        alone = [model.run({"images": frame[None]}) for frame in frames]
    for name in ("scores", "counts"):
        np.testing.assert_allclose(together[name], [one[name][0] for one in alone], atol=1e-5)
    assert np.ptp(together["scores"][:, 0]) > 1e-3


@pytest.mark.stress
def test_the_file_builds_for_any_photograph(exported, workdir):
    pytest.importorskip("tensorrt_rtx")
    assert "DeviceToShapeHost" not in layers_of_engine(exported)
    (profile,) = json.loads(Path("m.engine.json").read_text())["profiles"]
    assert profile["images"]["max"][1:] == [4096, 4096, 3]


@pytest.mark.parametrize("kind", RELATIVES)
def test_each_relative_is_decoded_as_its_processor_does_it(kind, workdir):
    detector = opgraft.torch.load_detector(f"hf:{save_tiny('model', kind)}")
    frame = photograph("coffee", 150, 210)
    found = {name: rows[0].numpy() for name, rows in detector(torch.tensor(frame)[None]).items()}
    (expected,) = pipeline_results("model", [frame])
    assert found["counts"] == len(expected["scores"]) and detector.class_names == tuple(NAMES)
    assert_same_detections(found, expected, frame.shape[:2])


PADDED = {"size": {"max_height": 128, "max_width": 160}, "pad_size": {"height": 128, "width": 160}}


@pytest.mark.stress
@pytest.mark.parametrize(("kind", "settings"), [("rt_detr", {}), ("conditional_detr", PADDED)])
def test_a_relative_exports(kind, settings, workdir):
    opgraft.export(f"hf:{save_tiny('model', kind, **settings)}", None, "model.onnx")
    assert_equals_the_pipeline("model.onnx", "model")


def test_a_setting_replaces_the_processors_own(folder, workdir):
    size = {"height": 64, "width": 96}
    frames = torch.tensor(photograph("cat", 90, 120))[None]
    changed = opgraft.torch.load_detector(f"hf:{folder}", size=size)(frames)
    saved_so = opgraft.torch.load_detector(f"hf:{save_tiny('model', size=size)}")(frames)
    torch.testing.assert_close(changed, saved_so)
    with pytest.raises(opgraft.ArgumentError, match="did you mean 'size'"):
        opgraft.torch.load_detector(f"hf:{folder}", sizes=size)


def edit(name, **changes):
    path = Path("model", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without_heads():
    transformers.AutoModel.from_pretrained("model").save_pretrained("model")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: transformers.BertConfig().save_pretrained("model"), "is a bert model"),
        (lambda: Path("model/preprocessor_config.json").unlink(), "cannot read the image proc"),
        (lambda: Path("model/model.safetensors").write_bytes(b"cut"), "cannot read the weights"),
        (without_heads, "weights of a DetrForObjectDetection"),
        (lambda: edit("preprocessor_config.json", resample=3), "must resize bilinearly"),
        (
            lambda: transformers.ViTImageProcessor().save_pretrained("model"),
            "with ViTImageProcessor is not supported",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(damage, message, cli):
    save_tiny("model")
    damage()
    cli("export", "hf:model", "-o", "m.onnx").fails(message)
    assert not Path("m.onnx").exists()


def test_a_models_own_code_is_not_run(cli):
    save_tiny("model")
    Path("model/own.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w')\n")
    edit("config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    cli("export", "hf:model", "-o", "m.onnx").fails("its own code")
    assert not Path("ran").exists()
