"""A client of a real Triton server gets the predictions of `opgraft.predict`."""

from pathlib import Path

import numpy as np
import pytest

import opgraft
from tests.helpers import colour_detector as colours
from tools import local_triton

grpc = pytest.importorskip("tritonclient.grpc")
pytestmark = pytest.mark.skipif(bool(reason := local_triton.why_unavailable()), reason=str(reason))


def test_one_call_turns_a_servers_outputs_into_a_prediction(cli, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    kinds, image = ("crops", "soft"), colours.scene()
    for masks in kinds:
        cli("triton", colours.save(f"{masks}.onnx", masks), "-o", "models", "--json").json()
    request = grpc.InferInput("images", (1, *image.shape), "UINT8")
    request.set_data_from_numpy(image[None])
    with (
        local_triton.serving(local_triton.as_python_backend(Path("models"), Path("r"))) as server,
        grpc.InferenceServerClient(server.url) as client,
    ):
        replies = [client.infer(masks, [request]) for masks in kinds]
    for masks, reply in zip(kinds, replies, strict=True):
        outputs = {out.name: reply.as_numpy(out.name) for out in reply.get_response().outputs}
        found = opgraft.Prediction.from_outputs(outputs, image.shape[:2], class_names=colours.NAMES)
        (expected,) = opgraft.predict(f"{masks}.onnx", image)
        assert (found.names, found.rle()) == (["green", "red"], expected.rle())
        np.testing.assert_array_equal(found.boxes, colours.confident_boxes())
        np.testing.assert_array_equal(found.draw(image), expected.draw())
