"""Trained models meet INT8's default cosine on real inputs, and keep most of their work in it."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import opgraft
from benchmarks import trained
from tests.helpers import quantised, work

pytestmark = [pytest.mark.stress, pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")]

UNSEEN = 8
# How to get it, the least share of its convolutions' work in INT8, and the least shrinking.
MODELS = {
    "timm/resnet18.a1_in1k": (partial(trained.resnet, "resnet18", samples=32 + UNSEEN), 0.9, 3),
    "timm/resnet50.a1_in1k": (partial(trained.resnet, "resnet50", samples=16 + UNSEEN), 0.7, 3),
    "sentence-transformers/all-MiniLM-L6-v2": (partial(trained.minilm, samples=32 + UNSEEN), 0, 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_trained_model(name, workdir):
    for module in ("skimage", "timm", "transformers", "tensorrt_rtx"):
        pytest.importorskip(module)
    work.require_download(name)
    make, least_share, least_shrinking = MODELS[name]
    source, folder = make(workdir)
    paths = sorted(folder.iterdir())
    unseen = [dict(np.load(path)) for path in paths[-UNSEEN:]]

    result = opgraft.graph.convert(source, "q.onnx", precision="int8", inputs=paths[:-UNSEEN])
    assert min(output.cosine for output in result.cases[0].outputs) >= 0.99
    cosine = quantised.centred_cosine("q.onnx", source, unseen)
    shrinking = source.stat().st_size / Path("q.onnx").stat().st_size
    print(name, result.calibration, result.cases[0].outputs, cosine, shrinking)
    assert cosine >= 0.985
    assert shrinking > least_shrinking
    if least_share:
        assert work.share_of_convolutions(source, quantised.layers_in_int8("q.onnx")) >= least_share

    assert opgraft.verify("q.onnx", unseen, device="cpu").passed
    assert opgraft.verify("q.onnx", device="cpu").passed
    shapes = {key: array.shape for key, array in unseen[0].items()}
    opgraft.build("q.onnx", "q.engine", backend="rtx", shapes=shapes)
