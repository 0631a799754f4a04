"""Trained models pass in fp32 and fp16 with default flags, and raise no false alarm."""

import pytest

import opgraft
from tests.helpers import work

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.stress, pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def classifier(name):
    model = pytest.importorskip("timm").create_model(name.removeprefix("timm/"), pretrained=True)
    return model, noise(2, 3, 224, 224), {"x": {0: "batch"}}


def text_encoder(name):
    texts = ["The quick brown fox jumps over the lazy dog by the river.", "A short one."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False))
    dynamic = {key: {0: "batch", 1: "length"} for key in tokens}
    return transformers.AutoModel.from_pretrained(name), tokens, dynamic


def speech_encoder(name):
    return transformers.WhisperModel.from_pretrained(name).encoder, noise(1, 80, 3000), None


def detector(name):
    return transformers.DetrForObjectDetection.from_pretrained(name), noise(1, 3, 320, 320), None


MODELS = {
    "timm/resnet50.a1_in1k": classifier,
    "distilbert/distilbert-base-uncased": text_encoder,
    "sentence-transformers/all-MiniLM-L6-v2": text_encoder,
    "openai/whisper-tiny": speech_encoder,
    "facebook/detr-resnet-50": detector,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_trained_model(name, workdir):
    work.require_download(name)
    module, example, dynamic = MODELS[name](name)
    opgraft.export(module, example, "m.onnx", dynamic_shapes=dynamic)
    assert opgraft.verify("m.onnx", device="cpu").passed
    result = opgraft.graph.convert("m.onnx", "h.onnx", precision="fp16")
    assert opgraft.verify("h.onnx", device="cpu").passed
    share = work.share_in_float16("h.onnx")
    print(name, f"{share:.1%} in float16, {len(result.kept_fp32)} nodes kept")
    assert share >= 0.95
