"""Each family of torchvision's goes the whole way, with a dynamic batch and size."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import opgraft
import opgraft.torch
from tests.helpers import coco
from tools import local_triton

pytest.importorskip("torchvision")

from tests.helpers import detectors

pytestmark = pytest.mark.stress

FAMILIES = {"MaskRCNN": lambda: detectors.tiny(strides=(8,)), **detectors.FAMILIES}
NAMES = "background", "ant", "bee", "cat"


def frames(count, height, width, seed=0):
    images = (detectors.photos(count, height, width, seed) * 255).byte()
    return images.permute(0, 2, 3, 1).contiguous()


def as_floats(batch):
    return batch.permute(0, 3, 1, 2) / 255


@pytest.fixture(scope="module", params=FAMILIES)
def exported(request, tmp_path_factory):
    """Return the model, its file, and a folder of photographs."""
    model, folder = FAMILIES[request.param](), tmp_path_factory.mktemp("photos")
    for number, frame in enumerate(frames(12, 60, 80).numpy(), 1):
        Image.fromarray(frame).save(folder / f"{number}.png")
    detector = opgraft.torch.Detector(model, masks="crops", pixels="uint8", class_names=NAMES)
    path = tmp_path_factory.mktemp("model") / "fp32.onnx"
    assert not opgraft.export(detector, frames(4, 60, 80), path).warnings
    return model, path, folder


def test_any_batch_and_size_gives_torchvisions_detections(exported):
    model, path, _ = exported
    with opgraft.load(path) as loaded:
        for batch in (frames(3, 49, 75, 1), frames(1, 200, 90, 2)):
            found = loaded.run({"images": batch.numpy()})
            if "masks" in found:
                found["masks"] = opgraft.paste_masks(
                    found["masks"], found["boxes"], batch.shape[1:3]
                )
            assert detectors.assert_torchvisions(found, model, as_floats(batch))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_it_converts_and_builds_with_no_wait_for_a_size(exported, precision):
    pytest.importorskip("tensorrt_rtx")
    _, path, folder = exported
    assert (
        opgraft.convert(path, "m.onnx", precision=precision, inputs=folder).precision == precision
    )
    assert "DeviceToShapeHost" not in detectors.layers_of_engine("m.onnx")


def test_evaluate_equals_pycocotools_on_torchvisions_results(exported):
    model, path, folder = exported
    with torch.no_grad():
        found = model(list(as_floats(frames(12, 60, 80))))
    results = [entry for n, one in enumerate(found, 1) for entry in coco.results_of(one, n)]
    # Every other detection is taken for the truth. A one-stage model also finds label 0.
    truth = [{key: entry[key] for key in ("image_id", "category_id", "bbox")} for entry in results]
    truth = [entry for entry in truth[::2] if entry["category_id"]]
    sizes = {f"{number}.png": (60, 80) for number in range(1, 13)}
    coco.write_annotations("val.json", sizes, truth, dict(enumerate(NAMES[1:], 1)))
    expected = coco.average_precision("val.json", results, "bbox")
    assert 0.2 < expected < 0.9
    assert opgraft.evaluate(path, "val.json", folder).box_ap == pytest.approx(expected, abs=0.002)


@pytest.mark.skipif(bool(reason := local_triton.why_unavailable()), reason=str(reason))
def test_triton_gives_the_predictions(exported, cli, monkeypatch):
    grpc = pytest.importorskip("tritonclient.grpc")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path, batch = exported[1], frames(2, 70, 50).numpy()
    cli("triton", path, "-o", "models", "--name", "m", "--json").json()
    request = grpc.InferInput("images", batch.shape, "UINT8")
    request.set_data_from_numpy(batch)
    with (
        local_triton.serving(local_triton.as_python_backend(Path("models"), Path("r"))) as server,
        grpc.InferenceServerClient(server.url) as client,
    ):
        reply = client.infer("m", [request])
    outputs = {out.name: reply.as_numpy(out.name) for out in reply.get_response().outputs}
    for index, expected in enumerate(opgraft.predict(path, batch, min_score=0)):
        found = opgraft.Prediction.from_outputs(outputs, (70, 50), index=index, min_score=0)
        assert found.labels.tolist() == expected.labels.tolist() != []
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
        if expected.keypoints is not None:
            np.testing.assert_allclose(found.keypoints, expected.keypoints, atol=0.01)
        if expected.masks is not None:
            assert (found.masks != expected.masks).mean() < 1e-4
